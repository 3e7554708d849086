"""What crosses a forwarded port, in each direction, and who may use one."""

import contextlib
import hashlib
import http.client
import os
import socket
import ssl
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from conftest import BACKENDS
from harness.examples import examples
from harness.fleet import Fleet
from harness.gateway import Gateway, answer_on, key_of
from harness.machine import wait_until
from harness.ports import BLOCK, PORT, WebSocket, connect, path_of, start_server

ALICE = {"Authorization": f"Bearer {key_of('alice')}"}
NO_QUARANTINE = {"ASAN_OPTIONS": "quarantine_size_mb=0:thread_local_quarantine_size_kb=0"}
PATIENT = {"request_timeout": "150s"}  # Some clients here pause in the middle of a body.
LARGE_BLOCKS = 1600  # 100 MiB.


@pytest.fixture(scope="module")
def sites(services):
    """sites(backend) has a worker, a gateway with keys, and a session of alice's with the server in it."""
    made = {}
    with contextlib.ExitStack() as stack:

        def get(backend):
            if backend not in made:
                fleet = stack.enter_context(Fleet(services, backend, env=NO_QUARANTINE))
                worker = fleet.start_worker(listen="127.0.0.1:0")
                gateway = Gateway(fleet, ["alice", "bob"], **PATIENT)
                client = stack.enter_context(gateway.http("alice"))
                name = start_server(client, "a/b é")
                made[backend] = SimpleNamespace(
                    fleet=fleet, worker=worker, gateway=gateway, http=client, name=name, path=path_of(name)
                )
            made[backend].fleet.check()
            return made[backend]

        yield get


@pytest.fixture
def site(sites):
    """For what no backend changes."""
    return sites(BACKENDS[-1])


def raw(site, response, method="POST"):
    """What a client gets when the server writes exactly that."""
    if method == "POST":
        return site.http.post(f"{site.path}/raw", content=response)
    return site.http.request(method, f"{site.path}/raw?{urllib.parse.quote(response)}")


def with_headers(*lines, status=200):
    return "\r\n".join([f"HTTP/1.1 {status} X", *lines, "Content-Length: 0", "", ""]).encode()


def error_of(response):
    return response.status_code, response.json()["error"]["name"]


def request_head(line, *headers):
    lines = [f"{line} HTTP/1.1", "Host: localhost", f"Authorization: {ALICE['Authorization']}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def test_requests_and_websockets_reach_an_offline_sandbox(sites, backend):
    site, body = sites(backend), os.urandom(300_000)
    for method in "GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND":
        response = site.http.request(method, f"{site.path}/a%2Fb/%ff//c?x=1+2&&y&z=%00", content=body)
        seen = response.json()
        assert (seen["method"], seen["target"]) == (method, "/a%2Fb/%ff//c?x=1+2&&y&z=%00")
        assert (seen["sha256"], response.headers["via"]) == (hashlib.sha256(body).hexdigest(), "1.1 sandfleet")
    assert site.http.post(f"{site.path}?q", content=iter([body, b"!"])).json()["size"] == len(body) + 1
    head = site.http.head(f"{site.path}/")
    assert (head.status_code, head.content, int(head.headers["content-length"]) > 0) == (200, b"", True)
    with WebSocket(site.gateway.url, f"{site.path}/socket", ALICE) as ws:
        for message in b"", b"x", os.urandom(3_000_000):
            assert ws.echo(message) == message
        assert site.http.post("/v1/jobs", json={"session": site.name, "code": "6 * 7"}).json()["value"] == 42
        ws.send(b"\x03\xe8", opcode=8)
        assert [ws.receive(), ws.receive()] == [b"\x03\xe8", None]
    assert error_of(site.http.get(f"{path_of(site.name, 8999)}/")) == (502, "PortClosed")
    site.gateway.wait_for_metric("port_connections", 0)


def test_100_mb_pass_each_way_in_flat_memory(sites, backend):
    site = sites(backend)
    expected = hashlib.sha256()
    for _ in range(LARGE_BLOCKS):
        expected.update(BLOCK)
    site.http.get(f"{site.path}/blocks?64")
    programs = site.worker, site.gateway.process
    before = [program.resident_mb(peak=True) for program in programs]
    sent = site.http.put(f"{site.path}/", content=(BLOCK for _ in range(LARGE_BLOCKS))).json()
    assert sent["sha256"] == expected.hexdigest()
    with site.http.stream("GET", f"{site.path}/blocks?{LARGE_BLOCKS}") as response:
        # While this client reads nothing, the server is made to wait, and nothing else is.
        counts = [-1]

        def is_stalled():
            counts.append(site.http.get(f"{site.path}/").json()["sent"])
            return counts[-1] == counts[-2]

        wait_until(is_stalled, "the server to be held up", interval=0.3)
        assert counts[-1] - sent["sent"] < LARGE_BLOCKS * len(BLOCK) / 2
        assert site.http.post("/v1/jobs", json={"session": site.name, "code": "1"}).json()["value"] == 1
        got = hashlib.sha256()
        for piece in response.iter_raw():
            got.update(piece)
    assert got.hexdigest() == expected.hexdigest()
    growth = [program.resident_mb(peak=True) - then for program, then in zip(programs, before, strict=True)]
    assert max(growth) < 20, growth


def echo_while_sending(url, site, tls=None):
    """More than every buffer on the way holds, so the response must flow before the request has ended."""
    with connect(url, tls) as connection, contextlib.closing(http.client.HTTPResponse(connection)) as response:
        connection.sendall(request_head(f"POST {site.path}/echo", f"Content-Length: {200 * len(BLOCK)}"))
        for number in range(200):
            connection.sendall(BLOCK)
            if not number:
                response.begin()
            assert response.read(len(BLOCK)) == BLOCK
        assert response.read() == b""


def test_a_response_streams_and_need_not_wait_for_the_request(site):
    with site.http.stream("GET", f"{site.path}/hold") as response:
        pieces = response.iter_raw()
        assert next(pieces) == b"first"
        assert site.http.get(f"{site.path}/release").status_code == 204
        assert b"".join(pieces) == b"second"
    echo_while_sending(site.gateway.url, site)
    refusal = urllib.parse.quote(b'HTTP/1.1 413 X\r\nContent-Length: 4\r\n\r\n"no"')
    early = site.gateway.raw(request_head(f"PUT {site.path}/raw?{refusal}", "Content-Length: 1000000000"))
    assert answer_on(early) == (413, "no")


def test_all_of_it_works_through_tls(site, certificates):
    tls = {"tls_cert": certificates.server_cert, "tls_key": certificates.server_key}
    gateway = Gateway(site.fleet, ["alice"], drain_timeout="150s", **tls, **PATIENT)
    trust = ssl.create_default_context(cafile=certificates.ca)
    with gateway.http("alice", verify=trust) as client:
        assert client.get(f"{site.path}/blocks?20").content == BLOCK * 20
    echo_while_sending(gateway.url, site, trust)
    with WebSocket(gateway.url, f"{site.path}/socket", ALICE, trust) as ws:
        message = os.urandom(8_000_000)
        assert ws.echo(message) == message
        gateway.process.terminate()  # The first signal waits for open connections, and the second does not.
        gateway.process.wait_for("draining")
        assert ws.echo(b"still") == b"still"
        gateway.process.stop()


def test_a_server_on_the_ipv6_loopback_is_found(site):
    code = "import socket; socket.create_server(('::1', 0), family=socket.AF_INET6).close()"
    if site.http.post("/v1/jobs", json={"session": site.name, "code": code}).json()["status"] == "ok":
        start_server(site.http, site.name, "::1", PORT + 1)
        assert site.http.get(f"{path_of(site.name, PORT + 1)}/").status_code == 200
    else:  # The kernel has no IPv6, which must look like any closed port.
        assert error_of(site.http.get(f"{path_of(site.name, PORT + 1)}/")) == (502, "PortClosed")


def test_every_framing_of_a_response_is_read_and_a_bad_one_is_named(site):
    for response in (
        b"HTTP/1.0 200 OK\n\nbody",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 X\r\nA: b\r\n\r\nHTTP/1.1 200\r\nContent-Length: 4\r\n\r\nbody",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\nb\r\n3\r\nody\r\n0\r\nSet-Cookie: a=b\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbodyHTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged",
    ):
        assert raw(site, response).content == b"body", response
    for status in 204, 304:
        for framing in b"", b"Content-Length: 6\r\n":
            response = raw(site, b"HTTP/1.1 %d X\r\n%s\r\nforged" % (status, framing), "GET")
            assert (response.status_code, response.content) == (status, b"")
    assert raw(site, b"HTTP/1.1 200 OK\r\n\r\nforged", "HEAD").content == b""
    assert site.http.get("/health").json()["status"] == "ok", "the client's connection is still in step"

    for response in (
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nA: b",
        with_headers(status=999),
        with_headers("A: b\rSet-Cookie: c=d"),
        with_headers("A: b", " Set-Cookie: c=d"),
        with_headers("Set-Cookie : c=d"),
        with_headers("A: \0"),
        with_headers("Content-Length: 1"),
        with_headers("Transfer-Encoding: chunked"),
        with_headers("A: " + "b" * 13_000),
        with_headers(*["A: b"] * 128),
        b"HTTP/1.1 100 Continue\r\n\r\n" * 1000,
        with_headers("Upgrade: websocket", status=101),
    ):
        assert error_of(raw(site, response)) == (502, "BadResponse"), response[:80]
    assert raw(site, with_headers("A: " + "b" * 12_000)).headers["a"] == "b" * 12_000
    assert error_of(site.http.get(f"{site.path}/reset")) == (502, "ConnectionLost")
    for cut_short in b"Content-Length: 9\r\n\r\nbody", b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\nzz\r\n":
        with pytest.raises(httpx.TransportError):
            raw(site, b"HTTP/1.1 200 OK\r\n" + cut_short)


def test_only_the_sessions_user_reaches_its_ports(site):
    with site.gateway.http("bob") as bob, site.gateway.http() as nobody:
        assert error_of(nobody.get(f"{site.path}/")) == (401, "Unauthorized")
        for name in site.name, f"alice/{site.name}", f"../alice/{site.name}":
            assert error_of(bob.get(f"{path_of(name)}/")) == (404, "SessionUnknown")
        with WebSocket(site.gateway.url, f"{site.path}/socket") as ws:
            assert ws.status == 401
        site.fleet.client().session("bob/planted", user="eve").ok("1")
        assert error_of(bob.get(f"{path_of('planted')}/")) == (404, "SessionUnknown")
    for port in "0", "65536", "08123", "-1", "8123x", "9" * 30:
        assert error_of(site.http.get(f"{path_of(site.name, port)}/")) == (400, "BadRequest")
    assert answer_on(site.gateway.raw(request_head(f"CONNECT {site.path}/")))[0] == 400


def test_the_gateways_credentials_and_origin_stay_its_own(site):
    headers = {"X-API-Key": key_of("alice"), "Cookie": "sso=secret", "Proxy-Authorization": "Basic secret"}
    headers |= {"X-Forwarded-For": "secret", "Connection": "X-Hop", "X-Hop": "secret", "X-Mine": "kept"}
    response = site.http.get(f"{site.path}/", headers=headers)
    seen = response.json()["headers"]
    assert "secret" not in response.text
    assert (seen["host"], seen["x-mine"], seen["x-forwarded-prefix"]) == (f"localhost:{PORT}", "kept", site.path)

    hostile = """Set-Cookie Clear-Site-Data Strict-Transport-Security Alt-Svc Access-Control-Allow-Origin Refresh NEL
        Service-Worker-Allowed WWW-Authenticate X-Accel-Redirect X-Sendfile CDN-Cache-Control Cache-Control
        Content-Security-Policy X-Content-Type-Options""".split()
    got = raw(site, with_headers(*(f"{name.swapcase()}: hostile" for name in hostile), "X-Mine: kept")).headers
    assert "hostile" not in str(got.raw)
    assert (got["x-mine"], got["content-security-policy"], got["cache-control"]) == ("kept", "sandbox", "no-store")

    # A client that follows a redirect takes its key along.
    for location, expected in {
        "/login?next=/a#b": "/login?next=/a#b",
        "next": "/next",
        f"http://localhost:{PORT}/a": "/a",
        "/v1/sessions": "/v1/sessions",
        "../../../../sessions": "/sessions",
    }.items():
        assert raw(site, with_headers(f"Location: {location}", status=307)).headers["location"] == site.path + expected
    for location in (
        f"{site.gateway.url}/v1/sessions",
        "//example.invalid/",
        "/%2e%2E/%2e%2E/x",
        "/.%2e/x",
        "/a\\..\\..\\..\\x",
        "/..;/x",
        "/.\t./x",
        "javascript:1",
    ):
        got = raw(site, with_headers(f"Location: {location}", status=307)).headers.get("location")
        assert got in {None, f"{site.path}/x"}, location

    # What a sandboxed page sends, and what a page sends when it loads a script or an image.
    for headers in {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}:
        assert error_of(site.http.get(f"{site.path}/", headers=headers)) == (403, "Forbidden")


class Browser:
    """Sends a link's Host to the gateway, as a wildcard name in DNS would make it."""

    def __init__(self, site, client, gateway=None, port=PORT, **fields):
        self.link = client.post(site.path.rpartition("/")[0], json={"port": port} | fields).json()
        self.url = urllib.parse.urlsplit(self.link["url"])
        self.gateway = gateway or site.gateway
        self.headers = {"Host": self.url.netloc}
        self.entered = self.request("GET", f"{self.url.path}?{self.url.query}")
        self.headers["Cookie"] = self.entered.headers["set-cookie"].partition(";")[0]

    def request(self, method, path, headers=None, **options):
        with self.gateway.http() as client:
            return client.request(method, path, headers=self.headers | (headers or {}), **options)


def test_a_browser_gets_an_origin_for_one_port_and_nothing_else(site):
    page, other = Browser(site, site.http), Browser(site, site.http, port=PORT + 2)
    origin = page.link["origin"]
    assert origin == f"http://{page.url.netloc}" and page.url.netloc.endswith(f".localhost:{site.gateway.port}")
    assert (page.entered.status_code, page.entered.headers["location"]) == (303, "/")
    assert "HttpOnly" in page.entered.headers["set-cookie"]

    headers = {"Cookie": f"a=1; {page.headers['Cookie']}; b=2", "Origin": origin, "Authorization": "Bearer the-app's"}
    response = page.request("POST", "/v1/sessions", headers | {"X-API-Key": key_of("bob")})
    seen = response.json()["headers"]
    assert response.json()["target"] == "/v1/sessions", "no route of the gateway is served there"
    assert (seen["cookie"], seen["authorization"]) == ("a=1; b=2", "Bearer the-app's")
    assert seen["origin"] == f"http://{seen['host']}" and "content-security-policy" not in response.headers
    assert "secret-of" not in response.text + page.request("GET", "/", ALICE).text
    with WebSocket(site.gateway.url, "/socket", page.headers | {"Origin": origin}) as ws:
        assert ws.echo(b"x") == b"x"

    lines = ["Set-Cookie: a=1; DOMAIN = localhost; Path=/", f"Set-Cookie: {other.headers['Cookie']}"]
    lines += ['Clear-Site-Data: "*"', "Cache-Control: public, max-age=5", f"Location: http://127.0.0.1:{PORT}/a"]
    got = page.request("POST", "/raw", content=with_headers(*lines)).headers
    assert (got.get_list("set-cookie"), got["location"]) == (["a=1; Path=/"], "/a")
    assert (got["cache-control"], got.get("clear-site-data")) == ("private, max-age=5", None)

    version, expiry, owner, signature = page.headers["Cookie"].split(".")
    with site.gateway.http("bob") as bob:
        bobs = Browser(site, bob)
    assert error_of(bobs.request("GET", "/")) == (404, "SessionUnknown")
    for cookie in (
        "",
        other.headers["Cookie"],
        bobs.headers["Cookie"],
        f"{version}.{int(expiry) + 1}.{owner}.{signature}",
    ):
        assert error_of(page.request("GET", "/", {"Cookie": cookie} | ALICE)) == (401, "Unauthorized")
    for headers in {"Origin": other.link["origin"]}, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}:
        assert error_of(page.request("GET", "/", headers)) == (403, "Forbidden")
    assert page.request("GET", "/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}).status_code == 200
    assert error_of(site.http.get("/v1/sessions", headers={"Origin": origin})) == (403, "Forbidden")
    with site.gateway.http() as nobody:
        assert nobody.get("/v1/sessions", headers={"Cookie": page.headers["Cookie"]}).status_code == 401


def test_a_link_opens_at_any_gateway_of_the_domain_until_it_expires(site):
    place = site.path.rpartition("/")[0]
    for body in {}, {"port": 0}, {"port": "80"}, {"port": 80, "ttl_s": 86401}, {"port": 80, "other": 1}:
        assert error_of(site.http.post(place, json=body)) == (400, "BadRequest")
    assert error_of(site.http.post(place, json={"port": 80}, headers={"Host": "a.invalid"})) == (501, "NoPortsOrigin")
    assert "--ports-origin" in site.fleet.command("serve", "--ports-origin=ports.invalid").stderr

    first, second = (Gateway(site.fleet, ["alice"], ports_origin="https://*.ports.invalid") for _ in "12")
    with first.http("alice") as client:
        page = Browser(site, client, second)
        assert page.link["origin"].startswith(f"https://{PORT}-") and page.url.netloc.endswith(".ports.invalid")
        assert page.headers["Cookie"].startswith("__Host-") and "; Secure" in page.entered.headers["set-cookie"]
        assert "cookie" not in page.request("GET", "/").json()["headers"]
        brief = urllib.parse.urlsplit(client.post(place, json={"port": PORT, "ttl_s": 1}).json()["url"])
    cookie = {"Cookie": page.headers["Cookie"].partition("=")[0] + brief.query.removeprefix("grant")}
    wait_until(lambda: page.request("GET", "/", cookie).status_code == 401, "the grant to expire")
    assert page.request("GET", "/").status_code == 200
    for gateway in first, second:
        gateway.process.stop()


def test_a_user_has_a_share_of_the_gateways_connections(site):
    gateway = Gateway(site.fleet, ["alice", "bob"], max_requests=16)
    with contextlib.ExitStack() as stack, gateway.http("alice") as alice, gateway.http("bob") as bob:
        sockets = [stack.enter_context(WebSocket(gateway.url, f"{site.path}/socket", ALICE)) for _ in range(4)]
        assert [ws.status for ws in sockets] == [101, 101, 101, 429]
        assert error_of(bob.get(f"{site.path}/")) == (404, "SessionUnknown")
        assert alice.post("/v1/jobs", json={"session": site.name, "code": "1"}).json()["value"] == 1
        sockets[0].close()
        wait_until(lambda: alice.get(f"{site.path}/").status_code == 200, "the place to be given back")
    gateway.process.stop()


def test_a_sandbox_full_of_stalled_connections_still_runs_jobs(site):
    name = start_server(site.http, sandbox={"max_processes": 200})
    head = request_head(f"PUT {path_of(name)}/hold", "Content-Length: 1000000000")

    def hold(_):
        connection = site.gateway.raw(head)
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        connection.setblocking(False)
        connection.send(BLOCK * 16)
        return connection

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        for connection in pool.map(hold, range(128)):
            stack.enter_context(connection)
        refused = site.http.get(f"{path_of(name)}/")
        assert error_of(refused) == (429, "TooManyRequests") and "128" in refused.text
        assert site.http.post("/v1/jobs", json={"session": name, "code": "1"}).json()["value"] == 1
        assert site.http.get(f"{site.path}/").status_code == 200
    wait_until(lambda: site.http.get(f"{path_of(name)}/").status_code == 200, "the connections to be closed")
    site.gateway.wait_for_metric("port_connections", 0)
    site.http.delete(f"/v1/sessions/{name}")


def test_the_manuals_examples_work(site, tmp_path):
    gateway = Gateway(site.fleet)
    for example in examples("docs/using/ports.md"):
        example.run(tmp_path, {"SANDFLEET_URL": gateway.url})
    gateway.process.stop()
