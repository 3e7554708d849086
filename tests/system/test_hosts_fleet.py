"""`hosts` across workers, with the operator's settings, and from each client. Every server is the test's own."""

import base64
import hashlib
import json

import httpx
import pytest

from harness import images
from harness.egress import SECRET, Network
from harness.examples import examples
from harness.gateway import Gateway
from harness.machine import free_port, run, wait_until
from harness.program import sandfleet
from harness.servers.egress import NO_PROXIES, SITE_IP, OutboundProxy


@pytest.fixture
def network(private, tmp_path):
    network = private(Network(tmp_path))
    yield network
    assert network.decoy.connections == []


def test_another_worker_adopts_the_job_with_its_record_and_its_bytes(network, new_fleet, backend):
    fleet = new_fleet(backend, egress_mb=3)
    first, client = network.start_worker(fleet), fleet.client()
    session = network.open(client.session())
    code = f"""
fetch('http://{network.plain}/blocks?2'), get('http://decoy.test:{network.site.port}/')
link = tunnel('{network.plain}')[0]
link.sendall(b'GET /waiting HTTP/1.1\\r\\n\\r\\n')
try:
    rest_of(link)
except ConnectionResetError:
    print(fetch('https://{network.secure}/after').decode())
"""
    job = session.send(code, timeout_s=150)
    wait_until(lambda: "/waiting" in [seen.path for seen in network.site.seen], "the job's connection")
    second = network.start_worker(fleet, wait=False)
    first.kill()
    result = client.result(job)
    assert (result["stdout"], result["ran_on"]["worker"]) == ("hello\n", second.id), result
    assert result["reached_hosts"] == [network.plain, network.secure]
    assert result["refused_hosts"] == [f"decoy.test:{network.site.port}"]

    result = session.run(f"fetch('http://{network.plain}/blocks?2')")
    assert (result["error"]["name"], result["refused_hosts"]) == ("ConnectionResetError", [network.plain])
    assert "has used the 3 MB of --egress-mb" in session.ok(f"get('http://{network.plain}/')")["value"]


def test_a_program_outlives_its_worker_and_the_next_applies_its_own_list(network, new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    first = network.start_worker(fleet)
    session = network.open(fleet.client().session())
    code = f"import urllib.request; input(); print(urllib.request.urlopen('http://{network.plain}/').read().decode())"
    session.ok(op="spawn", process="p", argv=["python3", "-c", code])
    first.stop()
    network.start_worker(fleet, allowed_hosts=[network.plain, f"{SITE_IP}:{network.site.port}"])
    assert session.ok(op="process", process="p", stdin="\n", wait_s=60)["stdout"].startswith("hello")
    assert "--allowed-hosts does not cover it" in session.ok(f"tunnel('{network.secure}')[1]")["value"]


def test_a_job_with_hosts_never_runs_twice(network, new_fleet):
    fleet = new_fleet("bwrap", images.minimal(), hosts=network.plain, pool_size=1)
    network.start_worker(fleet)
    client = fleet.client()
    code = f"import time, urllib.request; urllib.request.urlopen('http://{network.plain}/'); time.sleep(100)"
    job = client.send({"id": "once", "code": code, "timeout_s": 150})
    wait_until(lambda: network.site.seen, "the job's request")
    fleet.destroy_sandboxes()
    assert (client.result(job)["status"], len(network.site.seen)) == ("interrupted", 1)
    assert fleet.processes[0].logs("egress", host=network.plain, outcome="reached")
    assert client.run("import os; 'https_proxy' in os.environ", sandbox={"hosts": []})["value"] is False


@pytest.mark.parametrize("resolves", [False, True])
def test_the_operators_proxy_carries_every_connection(network, new_fleet, private, resolves):
    proxy, site = private(OutboundProxy(network.site)), network.site
    url = f"http://operator:{SECRET}@{proxy.address}"
    fleet = new_fleet("bwrap", images.minimal())
    if resolves:
        worker = network.start_worker(fleet, {"no_proxy": "site.test"}, egress_proxy=url, egress_proxy_resolves=True)
    else:
        worker = network.start_worker(fleet, {"HTTPS_PROXY": url})
    hosts = [network.plain, network.secure, "mirror.internal", "local.internal", f"*:{network.decoy.port}"]
    session = network.open(fleet.client().session(), hosts)
    urls = [f"http://{network.plain}/", f"https://{network.secure}/", "http://local.internal/"]
    assert session.ok(f"[fetch(url).decode() for url in {urls}]")["value"] == ["hello"] * 3
    assert "is not public" in session.ok(f"tunnel('{SITE_IP}:{network.decoy.port}')[1]")["value"]
    host = "site.test" if resolves else SITE_IP
    assert [head.split()[1] for head in proxy.heads] == [f"{host}:{site.port}", f"{host}:{site.tls_port}"]
    assert all(base64.b64encode(f"operator:{SECRET}".encode()).decode() in head for head in proxy.heads)
    assert network.resolver.asked == ([] if resolves else ["site.test"] * 2)

    assert session.ok("fetch('http://mirror.internal/').decode()")["value"] == "hello"
    assert [head.split()[1] for head in proxy.heads[2:]] == ([] if resolves else [network.secure])
    assert SECRET not in worker.output()


def test_apt_installs_from_an_allowed_host(network, new_fleet, tmp_path):
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@site.test>\nDescription: x\n"
    (tmp_path / "package/DEBIAN").mkdir(parents=True)
    (tmp_path / "package/DEBIAN/control").write_text(control)
    (tmp_path / "package/greeting").write_text("installed\n")
    (package := network.site.folder / "greeting.deb").parent.mkdir()
    run("dpkg-deb", "--root-owner-group", "--build", tmp_path / "package", package)
    digest, size = hashlib.sha256(package.read_bytes()).hexdigest(), package.stat().st_size
    package.with_name("Packages").write_text(f"{control}Filename: greeting.deb\nSize: {size}\nSHA256: {digest}\n")
    network.site.otherwise = 404
    fleet = new_fleet("bwrap", images.base(), allow_writable=True)
    network.start_worker(fleet)
    script = f"""rm -rf /etc/apt/sources.list.d
        echo 'deb [trusted=yes] http://{network.plain} ./' >/etc/apt/sources.list
        apt-get update >&2 && apt-get install -y greeting >&2 && cat /greeting"""
    sandbox = {"writable": True, "hosts": [network.plain]}
    result = fleet.client().run(script, language="bash", sandbox=sandbox, timeout_s=150)
    assert (result["stdout"], result["refused_hosts"]) == ("installed\n", []), result["stderr"]


def test_each_client_takes_hosts_and_shows_refusals(network, new_fleet):
    fleet, port = new_fleet("bwrap"), free_port()
    network.start_worker(fleet, listen=f"127.0.0.1:{port}")
    refused = f"decoy.test:{network.site.port}"
    code = f"curl -s http://{network.plain}/; curl -s http://{refused}/ >/dev/null"
    done = fleet.command("run", "--hosts", network.plain, "-l", "bash", "-c", code)
    assert done.stdout == "hello" and f"the sandbox was refused {refused}" in done.stderr

    gateway = Gateway(fleet)
    with gateway.http() as http:
        job = {"language": "bash", "code": code, "sandbox": {"hosts": [network.plain]}}
        assert http.post("/v1/jobs", json=job).json()["refused_hosts"] == [refused]

    calls = [("open_session", {"hosts": [network.plain]}), ("execute_code", {"language": "bash", "code": code})]
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": {"name": name, "arguments": given}})
        for name, given in calls
    ]
    said = fleet.command("mcp", stdin="\n".join(lines) + "\n").stdout
    assert "hello" in said and f"The sandbox was refused these hosts:] {refused}" in said

    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert all(f'sandfleet_egress_requests_total{{outcome="{it}"}} 3\n' in metrics for it in ("reached", "refused"))


def test_the_embedded_stack_allows_what_its_owner_names(network, tmp_path):
    host = f"{SITE_IP}:{network.site.port}"
    env = NO_PROXIES | {"SANDFLEET_IMAGE": images.minimal().root, "XDG_CACHE_HOME": tmp_path}
    code = f"import urllib.request; print(urllib.request.urlopen('http://{host}/').read().decode())"
    assert sandfleet("run", "--hosts", host, "-c", code, env=env).stdout == "hello\n"
    result = sandfleet("submit", "--hosts", host, env=env, stdin=json.dumps({"code": code}))
    assert json.loads(result.stdout)["reached_hosts"] == [host]
    narrower = sandfleet("run", "--hosts", host, "--allowed-hosts", "site.test", "-c", code, env=env)
    assert narrower.returncode == 125 and "--allowed-hosts: site.test" in narrower.stderr


def test_the_host_image_has_the_machines_authorities(network, new_fleet):
    fleet = new_fleet("bwrap", "host")
    network.start_worker(fleet)
    code = "import ssl; ssl.create_default_context().cert_store_stats()['x509_ca']"
    assert fleet.client().run(code, sandbox={"hosts": [network.secure]})["value"] > 0


def test_bad_settings_stop_a_worker_and_the_doctor_says_why(new_fleet, tmp_path):
    fleet, file = new_fleet("bwrap", images.minimal()), tmp_path / "upstreams.json"

    def finding(*flags):
        lines = fleet.command("doctor", "--json", "--run-dir", fleet.run_dir, *flags).stdout.splitlines()
        return next((it["verdict"], it["detail"]) for it in map(json.loads, lines) if it["check"] == "egress")

    file.write_text(f'{{"a": {{"headers": {{"Authorization": {SECRET}}}}}}}')
    for flags, words in [
        (["--upstreams-file", file], "--upstreams-file: line 1 is not valid JSON"),
        (["--upstreams-file", tmp_path / "absent"], "No such file"),
        (["--allowed-hosts", "http://site.test"], "--allowed-hosts: expected a name"),
        (["--hosts", "a.test", "--allowed-hosts", "b.test"], "a.test is more than --allowed-hosts allows"),
        (["--hosts", "a.test", "--network"], "must not come with --network"),
        (["--egress-proxy", f"http://me:{SECRET}@[/"], "--egress-proxy: expected a URL"),
        (["--egress-proxy", f"ftp://me:{SECRET}@site.test"], "--egress-proxy: expected a URL"),
        (["--egress-proxy", "none", "--egress-proxy-resolves"], "needs --egress-proxy"),
        (["--egress-proxy", "socks5://site.test", "--egress-proxy-resolves"], "needs socks5h"),
    ]:
        done = fleet.command("worker", *flags)
        assert done.returncode != 0 and words in done.stderr and SECRET[:6] not in done.stderr
    assert finding("--upstreams-file", file)[0] == "fail"
    file.write_text('{"a": {"url": "https://site.test"}}')
    assert finding("--upstreams-file", file) == ("warn", "no job may name the upstream a.internal")
    assert finding("--upstreams-file", file, "--allowed-hosts", "a.internal")[0] == "ok"
    text = examples("docs/using/network.md", "json")[-1].code
    file.write_text(text.replace("/etc/corp/ca.pem", "/etc/ssl/certs/ca-certificates.crt"))
    assert finding("--upstreams-file", file) == ("warn", "no job may name the upstream mirror.internal")
    text = '{"a": {"url": "https://site.test"}}\r\n'
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding=encoding)
        assert finding("--upstreams-file", file, "--allowed-hosts", "a.internal")[0] == "ok"


@pytest.mark.parametrize("example", examples("docs/using/network.md"), ids=str)
def test_the_manuals_examples(example, tmp_path):
    env = {"SANDFLEET_IMAGE": images.standard().root, "XDG_CACHE_HOME": tmp_path, "PORT": free_port()}
    example.run(tmp_path, NO_PROXIES | env)
