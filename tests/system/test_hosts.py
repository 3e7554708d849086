"""A sandbox with `hosts`, as docs/using/network.md describes it. Every server, and the resolver, is the test's own."""

import hashlib
import threading
import urllib.parse

import pytest

from harness.egress import SECRET, Network
from harness.fleet import Fleet, any_backend
from harness.machine import program, run, wait_until
from harness.servers.egress import BLOCK, DECOY_IP, SITE_IP
from harness.servers.package_index import make_wheel

WHEEL = {"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}
TRUST = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), "/tmp/ca.pem")
bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])
as_both_users = pytest.mark.parametrize("writable", [False, True], ids=["default", "root"])


def publish(files):
    for name in "one", "two", "three":
        (project := files / "simple" / name).mkdir(parents=True)
        wheel = make_wheel(project, name, "1", files=WHEEL)
        (project / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    git = [program("git", "git"), "-C", files / "project", "-c", "user.name=Test", "-c", "user.email=test@site.test"]
    (files / "project").mkdir()
    (files / "project/README").write_text("cloned\n")
    for argv in ["init"], ["add", "."], ["commit", "--message=Begin"], ["update-server-info"]:
        run(*git, *argv)


@pytest.fixture(scope="module")
def shared_network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        publish(network.site.folder)
        make_wheel(network.folder, "fleets", "1")
        yield network


@pytest.fixture
def network(shared_network):
    shared_network.site.seen.clear()
    shared_network.resolver.asked.clear()
    yield shared_network
    assert shared_network.decoy.connections == []


@pytest.fixture(scope="module")
def shared_fleets(services, shared_network):
    """In place of the usual ones, whose workers allow no host."""
    fleets = {}

    def get(backend):
        if backend not in fleets:
            settings = {"allow_writable": True, "wheelhouse": shared_network.folder, "allowed_packages": "fleets"}
            fleet = fleets[backend] = shared_network.enter_context(Fleet(services, backend, **settings))
            shared_network.start_worker(fleet)
            fleet.shared_client = fleet.client()
        return fleets[backend]

    return get


def value(session, code):
    return session.ok(code)["value"]


def bash(session, code, **env):
    return session.ok(code, language="bash", env=TRUST | env, timeout_s=170)


def raw(response):
    return f"/raw?{urllib.parse.quote(response)}"


@as_both_users
def test_curl_git_pip_and_python_reach_the_allowed_hosts(network, session, client, writable):
    network.open(session, writable=writable)
    secure = f"https://{network.secure}"
    script = f"""set -e
        curl -fsS http://{network.plain}/plain {secure}/secure; echo
        git clone -q {secure}/project/.git && cat project/README
        pip install -q --break-system-packages one 2>&1 | grep -v -e WARNING -e '^$' || true
        python3 -c 'import one; print(one.version)'"""
    result = bash(session, script, PIP_INDEX_URL=f"{secure}/simple")
    assert result["stdout"] == "hellohello\ncloned\n1\n"
    assert (result["reached_hosts"], result["refused_hosts"]) == ([network.plain, network.secure], [])
    audit = client.audit.wait(lambda record: record.body["id"] == result["id"]).body
    assert (audit["hosts"], audit["refused_hosts"]) == ([network.plain, network.secure], [])

    assert session.ok("1")["reached_hosts"] == []
    digest = hashlib.sha256(BLOCK * 8).hexdigest()
    for url in f"http://{network.plain}", secure:
        assert value(session, f"import hashlib; hashlib.sha256(fetch('{url}/blocks?8')).hexdigest()") == digest
    result = session.run(f"%pip install -q -i {secure}/simple two\nimport two\ntwo.version", env=TRUST)
    assert result.get("value") == "1", (result["stderr"], result["error"])


@as_both_users
def test_nothing_else_is_reached(network, session, client, backend, writable):
    site, decoy = network.site, network.decoy
    network.open(session, [network.plain, network.secure, f"*.site.test:{site.port}"], writable=writable)
    network.resolver.asked.clear()
    unlisted = [f"{name}:{site.port}" for name in ("decoy.test", "evilsite.test", "site.test.decoy.test", DECOY_IP)]
    unlisted += [f"site.test:{decoy.port}", f"{SITE_IP}:{decoy.port}", f"[::ffff:{DECOY_IP}]:{site.port}"]
    result = session.ok(f"[[get(f'http://{{host}}/'), tunnel(host)[1]] for host in {unlisted}]")
    for host, answers in zip(unlisted, result["value"], strict=True):
        assert all(it.startswith(f"HTTP/1.1 403 sandfleet: {host} is refused: it is not among") for it in answers)
    assert (result["reached_hosts"], result["refused_hosts"]) == ([], unlisted)
    assert client.audit.wait(lambda record: record.body["id"] == result["id"]).body["refused_hosts"] == unlisted

    odd = ["2130706434", "0x7f.2", "127.2", "0177.0.0.2", f"{DECOY_IP}.", "decoy.test\0.site.test", "site.test.."]
    odd += ["site.test@decoy.test", "decoy.test#.site.test", "decoy.test\\.site.test", "decoy.test%00.site.test"]
    odd += ["decoy.test .site.test", "*.site.test", "\xe9.site.test"]
    code = f"[[get(f'http://{{n}}:{site.port}/')[9:12], tunnel(f'{{n}}:{site.port}')[1][9:12]] for n in {odd}]"
    assert value(session, code) == [["400", "400"]] * len(odd)
    assert network.resolver.asked == []  # So no name that is refused can carry data to a DNS server.

    direct = f"[socket.socket().connect_ex((ip, {decoy.port})) > 0 for ip in {[SITE_IP, DECOY_IP]}]"
    assert value(session, direct) == [True, True]
    interfaces = value(session, "[name for _, name in socket.if_nameindex() if name.startswith(('eth', 'en'))]")
    assert interfaces == (["eth0"] if backend == "kubernetes" else [])  # A NetworkPolicy closes a pod's.
    moved = raw(f"HTTP/1.1 302 Found\r\nLocation: http://decoy.test:{site.port}/\r\nContent-Length: 0\r\n\r\n")
    result = bash(session, f"curl -sL 'http://{network.plain}{moved}'")
    assert "is refused" in result["stdout"] and result["refused_hosts"] == [f"decoy.test:{site.port}"]

    # Each connection serves one request, whose Host is the one that was checked.
    site.seen.clear()
    second = f"GET http://decoy.test:{site.port}/second HTTP/1.1\r\nHost: decoy.test\r\n\r\n"
    first = f"GET http://SITE.test.:{site.port}/first HTTP/1.1\r\nHost: decoy.test\r\n\r\n"
    assert value(session, f"ask({first + second!r})").count("HTTP/1.1 ") == 1
    framed_twice = f"POST http://{network.plain}/ HTTP/1.1\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert "both Content-Length and Transfer-Encoding" in value(session, f"ask({framed_twice!r})")
    assert [(it.path, it.headers.get_all("Host")) for it in site.seen] == [("/first", [network.plain])]


@as_both_users
@any_backend
def test_a_name_is_resolved_once_and_only_a_permitted_address_is_dialled(network, session, writable):
    port, answers = network.site.port, iter([[SITE_IP], [DECOY_IP]])
    network.resolver.names |= {"moving.test": lambda: next(answers), "both.test": [DECOY_IP, SITE_IP]}
    network.open(session, [f"*:{port}", f"*:{network.decoy.port}"], writable=writable)
    assert value(session, f"get('http://moving.test:{port}/')").endswith("hello")
    assert network.resolver.asked == ["moving.test"]
    assert value(session, f"get('http://both.test:{port}/')").endswith("hello")
    inner = [f"{name}:{port}" for name in ("moving.test", "decoy.test", DECOY_IP, f"[::ffff:{DECOY_IP}]")]
    inner += [f"{name}:{network.decoy.port}" for name in ("site.test", SITE_IP)]
    result = session.ok(f"[tunnel(host)[1] for host in {inner}]")
    assert all("403" in answer and "its address is not public" in answer for answer in result["value"])
    assert result["refused_hosts"] == inner and DECOY_IP not in result["value"][0]
    result = session.ok(f"get('http://absent.test:{port}/')")
    assert "502 sandfleet: absent.test" in result["value"] and result["refused_hosts"] == []


@as_both_users
@any_backend
def test_the_tls_server_name_must_be_the_tunnels(network, session, writable):
    network.open(session, writable=writable)
    session.ok(f"""
def greet(name):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        return context.wrap_socket(tunnel('{network.secure}')[0], server_hostname=name).version()
    except ssl.SSLError as error:
        return error.reason
""")
    result = session.ok("[greet(name) for name in ('SITE.test', 'decoy.test', None)]")
    assert result["value"] == ["TLSv1.3", *["TLSV1_ALERT_ACCESS_DENIED"] * 2]
    assert result["refused_hosts"] == [f"decoy.test:{network.site.tls_port}", network.secure]


@bwrap_only
def test_plain_http_keeps_its_meaning(network, session):
    site, url = network.site, f"http://{network.plain}"
    network.open(session, [network.plain, f"{SITE_IP}:{site.port}"])
    upload = "head -c 3000000 /dev/zero | curl -fsS {} -H 'Proxy-Authorization: x' " + url + "/"
    assert (
        bash(session, upload.format("--data-binary @-") + "; " + upload.format("-T -") + "up")["stdout"] == "hello" * 2
    )
    assert [(len(it.body), it.headers["Proxy-Authorization"]) for it in site.seen] == [(3000000, None)] * 2
    assert bash(session, f"curl -fsS {site.url}/")["reached_hosts"] == [f"{SITE_IP}:{site.port}"]
    assert value(session, f"ask('HEAD {url}/ HTTP/1.1\\r\\n\\r\\n')").endswith("5\r\nConnection: close\r\n\r\n")

    chunks = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n"
    assert bash(session, f"curl -fsS '{url}{raw(chunks + '0' + chr(10) * 2)}'")["stdout"] == "abc"
    assert session.run(f"curl -fs '{url}{raw(chunks)}'", language="bash")["exit_code"] == 18  # It was cut short.
    cut = f"link = proxy(); link.sendall(b'GET {url}/reset HTTP/1.1\\r\\n\\r\\n'); head_on(link)"
    session.ok(cut)
    site.released.set()
    assert session.run("rest_of(link)")["error"]["name"] == "ConnectionResetError"
    assert "longer than 256" in value(session, f"get('{url}/', 'Connection: ' + 'a,' * 200 + '\\r\\n')")
    for response in "", "nonsense\r\n", "HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n":
        assert value(session, f"get('{url}{raw(response)}')").startswith("HTTP/1.1 502 sandfleet: the server")
    switch = raw("HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
    request = f"GET {url}{switch} HTTP/1.1\r\nUpgrade: websocket\r\n\r\nearly".encode()
    assert value(session, f"link = proxy(); link.sendall({request}); head_on(link); link.recv(5).decode()") == "EARLY"
    half = f"link = tunnel('{network.plain}')[0]; link.sendall(b'GET / HTTP/1.1\\r\\n\\r\\n'); link.shutdown(1)"
    assert value(session, f"{half}; rest_of(link)").endswith("hello")


@as_both_users
def test_an_upstream_gets_the_secret_and_code_does_not(network, session, fleet, writable):
    site = network.site
    network.open(session, ["mirror.internal", "local.internal", network.plain], writable=writable)
    own = "-H 'Authorization: mine' -H 'Connection: Authorization' -H 'X-Forwarded-Host: decoy.test' -H 'Host: x.test'"
    script = f"curl -fsS {own} http://mirror.internal/a?b http://local.internal/c; curl -fsp http://mirror.internal/d"
    result = bash(session, script)
    assert (result["stdout"], result["reached_hosts"]) == ("hello" * 3, ["mirror.internal:80", "local.internal:80"])
    hosts = [("/base/a?b", network.secure), ("/c", f"{SITE_IP}:{site.port}"), ("/base/d", network.secure)]
    assert [(it.path, it.headers["Host"]) for it in site.seen] == hosts
    for seen in site.seen:
        assert (seen.headers.get_all("Authorization"), seen.headers["X-Forwarded-Host"]) == ([f"Bearer {SECRET}"], None)

    site.seen.clear()
    for location in f"https://{network.secure}/base/inside", f"http://{network.plain}/outside":
        moved = raw(f"HTTP/1.1 302 Found\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n")
        assert bash(session, f"curl -fsSL 'http://mirror.internal{moved}'")["stdout"] == "hello"
    followed = [(it.path, it.headers["Authorization"]) for it in site.seen[1::2]]
    assert followed == [("/base/inside", f"Bearer {SECRET}"), ("/outside", None)]

    moved = raw("HTTP/1.1 302 Found\r\nLocation: /outside\r\n\r\n")
    assert f"Location: https://{network.secure}/outside" in value(session, f"get('http://mirror.internal{moved}')")

    site.seen.clear()
    requests = ["TRACE http://mirror.internal/", "CONNECT mirror.internal:443"]
    requests += [f"GET http://mirror.internal/{up}/x" for up in ("..", "%2e%2E", "a/%252e%252e", "a%5c..")]
    assert value(session, f"[ask(line + ' HTTP/1.1\\r\\n\\r\\n')[9:12] for line in {requests}]") == ["403"] * 6
    assert site.seen == []
    found = bash(session, f"cat /proc/[0-9]*/environ 2>/dev/null | grep -ac {SECRET[:8]}[{SECRET[8]}] || true")
    assert found["stdout"] == "0\n" and SECRET not in fleet.processes[0].output()


@bwrap_only
def test_an_upstream_must_be_named_and_must_prove_itself(network, new_session, fleet):
    assert "without a wildcard" in value(network.open(new_session(), ["*.internal"]), "get('http://mirror.internal/')")
    session = network.open(new_session(), ["untrusted.internal", "local.internal"])
    answer = value(session, "get('http://untrusted.internal/')")
    assert "502 sandfleet: untrusted.internal:80 could not be reached" in answer and "site.test" not in answer
    assert "certificate" in fleet.processes[0].wait_for("egress", host="untrusted.internal:80")["reason"]
    assert network.site.seen == []
    echo = raw(
        f"HTTP/1.1 401 Not {SECRET}\r\nA: {SECRET}\r\nB: an0ther-s3cr3t\r\nSet-Cookie: a\r\nC: text/plain\r\n\r\n"
    )
    assert value(session, f"get('http://local.internal{echo}')") == (
        "HTTP/1.1 401 \r\nC: text/plain\r\nConnection: close\r\n\r\n"
    )


@bwrap_only
def test_pip_uses_the_fleets_packages_unless_hosts_covers_its_index(network, new_session):
    elsewhere = {"PIP_INDEX_URL": f"http://decoy.test:{network.site.port}/simple"}
    session = network.open(new_session(), ["mirror.internal"], env=elsewhere)
    result = bash(session, "pip install -r <(echo fleets); pip install one || true")
    assert result["stdout"] == "Successfully installed fleets-1\n" and "allowlist" in result["stderr"]
    assert result["reached_hosts"] == result["refused_hosts"] == []
    bash(session, "printf -- '-i http://mirror.internal/simple\\none' >needs.txt; pip install -r needs.txt")
    configure = "mkdir ~/.pip; printf '[global]\\nindex-url = http://mirror.internal/simple' >~/.pip/pip.conf"
    bash(session, f"{configure}; env -u PIP_INDEX_URL pip install three")
    assert value(session, "import fleets, one, three; one.version") == "1"

    # Only the choice is asked for, so nothing is sent to pip's usual index.
    choose = "from _sandfleet import pip_index; os.environ.pop('PIP_INDEX_URL'); os.remove(os.path.expanduser("
    choose += "'~/.pip/pip.conf')); [pip_index.is_within(hosts, ['x']) for hosts in (['*'], ['*:8443'], ['*.test'])]"
    assert value(session, choose) == [True, False, False]


def test_a_spawned_program_has_the_hosts_between_jobs(network, session):
    network.open(session)
    urls = f"http://{network.plain}/late http://decoy.test:{network.site.port}/"
    session.ok(op="spawn", process="late", argv=["sh", "-c", f"read go; curl -fs {urls} -o /dev/null"])
    results = [session.ok(op="process", process="late", stdin="\n")]
    while results[-1]["value"]["running"]:
        results.append(session.ok(op="process", process="late", wait_s=1))
    assert {host for result in results for host in result["reached_hosts"]} == {network.plain}
    assert [host for result in results for host in result["refused_hosts"]] == [f"decoy.test:{network.site.port}"]

    session.ok(f"link = tunnel('{network.plain}')[0]")
    result = session.ok("link.sendall(b'GET / HTTP/1.1\\r\\n\\r\\n'); head_on(link)")
    assert result["reached_hosts"] == [network.plain]  # Though an earlier job made the connection.


def test_connections_are_bounded_and_stalled_ones_hold_up_nothing(network, session):
    site, released = network.site, threading.Event()
    network.resolver.names["slow.site.test"] = lambda: released.wait(120) and [SITE_IP]
    network.open(session, [network.plain, f"slow.{network.plain}"])
    site.sent_bytes = 0
    site.abandoned.clear()
    stall = f"stalled = proxy(); stalled.sendall(b'GET http://{network.plain}/blocks?1000 HTTP/1.1\\r\\n\\r\\n')"
    session.ok(f"{stall}; head_on(stalled)")
    session.ok(f"slow = proxy(); slow.sendall(b'GET http://slow.{network.plain}/ HTTP/1.1\\r\\n\\r\\n')")
    assert value(session, f"len(fetch('http://{network.plain}/blocks?4'))") == 4 * len(BLOCK)
    assert site.sent_bytes < 64 * len(BLOCK)
    released.set()
    assert value(session, "rest_of(slow)").endswith("hello")
    session.ok("stalled.close(); slow.close()")
    assert site.abandoned.wait(60)

    heads = value(session, f"links = [tunnel('{network.plain}') for _ in range(70)]; [head for _, head in links]")
    assert 60 <= sum(" 200 " in head for head in heads) <= 64
    assert "429 sandfleet: a sandbox may have 64 connections at once" in heads[-1]
    session.ok("[link.close() for link, _ in links]")
    wait_until(lambda: value(session, f"tunnel('{network.plain}')[1][9:12]") == "200", "room for a connection")


def test_hosts_must_be_allowed_and_stay_with_the_session(network, session, client):
    for hosts, words in [
        (["site.test"], '"site.test" is not allowed on this fleet (--allowed-hosts'),
        ([f"http://{network.plain}"], "sandbox.hosts[0]: must be a name"),
        (["0x7f.1"], "sandbox.hosts[0]: must be a name"),
    ]:
        result = client.run("1", sandbox={"hosts": hosts})
        assert result["status"] == "rejected" and words in result["error"]["message"]
    network.open(session)
    session.ok("1", sandbox={"hosts": [network.secure.upper(), network.plain]})
    assert session.run("1", sandbox={"hosts": [network.plain]})["error"]["name"] == "OptionConflict"
    session.ok(op="reset")
    assert bash(session, f"curl -fsS http://{network.plain}/")["stdout"] == "hello"
    own = "python3 -m http.server -b 127.0.0.1 8000 & until curl -fs localhost:8000 >/dev/null; do sleep 0.1; done"
    assert bash(session, f"{own}; kill $!")["refused_hosts"] == []
    result = client.run("import os; 'https_proxy' in os.environ")
    assert result["value"] is False and "refused_hosts" not in result
