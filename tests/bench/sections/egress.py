"""A download by curl through the proxy of a sandbox with `hosts`, against one in a sandbox that has the network."""

import tempfile

from harness.certificates import Certificates
from harness.servers.egress import BLOCK, NO_PROXIES, SITE_IP, Site

from ..contenders import check


def run(bench):
    folder = bench.stack.enter_context(tempfile.TemporaryDirectory())
    tls = Certificates(folder)
    site = bench.keep(Site(folder, tls))
    hosts = [f"{SITE_IP}:{site.port}", f"{SITE_IP}:{site.tls_port}"]
    client = bench.fleet("bwrap", env=NO_PROXIES, allowed_hosts=hosts, allow_network=True, egress_mb=0).client()
    sessions = {
        "directly": client.session(sandbox={"network": True, "cpus": 2}),
        "through the proxy": client.session(sandbox={"hosts": hosts, "cpus": 2}),
    }
    for session in sessions.values():
        session.ok(op="write_files", files=[{"path": "ca.pem", "text": tls.ca.read_text()}])
    blocks, rounds = bench.size(512, 256, 2), bench.size(7, 3, 1)

    def seconds(session, url, size):
        argv = ["curl", "-fsS", "--cacert", "ca.pem", "-o", "/dev/null", "-w", "%{size_download} %{time_total}", url]
        downloaded, taken = session.ok(op="command", argv=argv)["stdout"].split()
        check(int(downloaded), size)
        return float(taken)

    for scheme, url in {"HTTPS": site.tls_url, "Plain HTTP": site.url}.items():
        size = blocks * len(BLOCK)
        turns = {
            f"{scheme} download of {size / 1e6:.0f} MB, {way}": (
                lambda session=session, url=url, size=size: (
                    size / 1e6 / seconds(session, f"{url}/blocks?{blocks}", size)
                )
            )
            for way, session in sessions.items()
        }
        direct, proxied = bench.figures(bench.interleave(turns, rounds), "MB/s")
        bench.target(
            f"{scheme} download through the proxy: speed against a direct one", proxied / direct, "at least", 0.5
        )
    for way, session in sessions.items():
        times = [seconds(session, site.tls_url, len("hello")) * 1000 for _ in range(bench.size(50, 10, 1))]
        bench.figure(f"Small HTTPS request on a new connection, {way}", times, "ms")
