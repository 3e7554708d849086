"""The control plane of E2B's API and its routing, through the official Python SDK."""

import socket
import socketserver
import threading
import urllib.parse
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    Template,
    TimeoutException,
    Volume,
)

from harness.certificates import Certificates
from harness.client import unique
from harness.examples import Example, examples
from harness.gateway import E2BGateway
from harness.machine import wait_until

SERVER = "python3 -m http.server --bind 127.0.0.1 8000"
SHOW_HEADERS = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(418, "-", str(self.headers))

HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def headers_for(sandbox, port=49983, **more):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port), **more}


def left_s(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_sandbox_has_what_it_was_created_with_and_says_that_it_is_offline(new_sandbox):
    sandbox = new_sandbox("standard", timeout=900, metadata={"é &": "a=b"}, envs={"A": "1"}, memory_mb=512)
    assert sandbox.commands.run("id -un; pwd; echo $HOME $USER $A").stdout == "user\n/home/user\n/home/user user 1\n"
    info = sandbox.get_info()
    assert (info.template_id, info.metadata, info.memory_mb) == ("standard", {"é &": "a=b"}, 512)
    assert (info.state, info.allow_internet_access) == (SandboxState.RUNNING, False)
    assert abs(info.end_at - info.started_at - timedelta(seconds=900)) < timedelta(seconds=120)
    assert sandbox.is_running() and sandbox.kill()
    assert not sandbox.is_running() and not sandbox.kill()
    with pytest.raises(TimeoutException, match="was killed"):
        sandbox.commands.run("true")
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def test_a_list_is_filtered_ordered_and_paged(e2b_gateway, new_sandbox):
    group = {"group": unique("a b+%&=é")}
    made = [new_sandbox(template, metadata=group) for template in ("base", "standard", "base")]
    new_sandbox(metadata={"group": "other"})
    made[0].pause()

    def pages(order=None, **query):
        paginator = Sandbox.list(SandboxQuery(metadata=group, **query), limit=2, order=order, **e2b_gateway.options())
        found = []
        while paginator.has_next:
            found.append([[each.sandbox_id for each in made].index(item.sandbox_id) for item in paginator.next_items()])
        return [page for page in found if page]

    assert (pages(), pages("asc")) == ([[2, 1], [0]], [[0, 1], [2]])
    assert (pages(state=[SandboxState.PAUSED]), pages(state=[SandboxState.RUNNING])) == ([[0]], [[2, 1]])
    assert pages(state=[SandboxState.PAUSED, SandboxState.RUNNING], template="base") == [[2, 0]]
    assert pages(started_after=made[2].get_info().started_at) == [[2]]


def test_a_timeout_can_be_moved_and_ends_the_sandbox_and_its_commands(new_sandbox):
    sandbox = new_sandbox(timeout=5000)
    sandbox.connect(timeout=1000)
    assert left_s(sandbox) > 4000
    sandbox.set_timeout(1000)
    assert left_s(sandbox) <= 1000
    command = sandbox.commands.run("sleep 600", background=True, timeout=0)
    sandbox.set_timeout(0)
    with pytest.raises(TimeoutException, match="was killed"):
        command.wait()
    wait_until(lambda: not sandbox.is_running(), "the sandbox to end")
    with pytest.raises(SandboxException, match="400.*limit"):
        new_sandbox(timeout=10**8)


def test_a_paused_sandbox_runs_nothing_until_it_is_resumed(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()
    sandbox.files.write("kept", "1")
    assert (sandbox.pause(), sandbox.pause()) == (True, False)
    assert (sandbox.get_info().state, sandbox.is_running()) == (SandboxState.PAUSED, False)
    for refused in lambda: sandbox.files.read("kept"), lambda: sandbox.commands.run("true"), sandbox.commands.list:
        with pytest.raises(TimeoutException, match="paused"):
            refused()
    with pytest.raises(SandboxException, match="409"):
        sandbox.fork()
    resumed = Sandbox.connect(sandbox.sandbox_id, timeout=2000, **e2b_gateway.options())
    assert resumed.commands.run("cat kept; stat -c %U kept").stdout == "1user\n"
    assert left_s(resumed) > 1000


def test_a_sandbox_pauses_at_its_timeout_and_resumes_by_itself(new_sandbox):
    sandbox = new_sandbox(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "1")
    for wake in lambda: sandbox.commands.run("cat kept").stdout == "1", sandbox.is_running:
        sandbox.set_timeout(0)
        wait_until(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the sandbox to pause")
        assert wake() and sandbox.get_info().state == SandboxState.RUNNING


def test_forks_have_the_files_and_their_own_timeouts(new_sandbox):
    sandbox = new_sandbox(metadata={"a": "b"})
    sandbox.files.write("count", "1")
    first, second = sandbox.fork(count=2, timeout=2000)
    with first, second:
        first.files.write("count", "2")
        assert [each.files.read("count") for each in (sandbox, first, second)] == ["1", "2", "1"]
        assert (second.get_info().metadata, left_s(second) > 1000, left_s(sandbox) <= 300) == ({"a": "b"}, True, True)


def test_forks_that_the_caller_does_not_get_are_closed(e2b_gateway, new_sandbox):
    group = {"group": unique("forks")}
    sandbox = new_sandbox(metadata=group)

    def is_alone():
        listed = Sandbox.list(SandboxQuery(metadata=group), **e2b_gateway.options()).next_items()
        return [item.sandbox_id for item in listed] == [sandbox.sandbox_id]

    assert ["limit" in str(failure) for failure in sandbox.fork(count=2, timeout=10**8)] == [True, True]
    wait_until(is_alone, "the copies that did not start to be closed")

    with e2b_gateway.http("alice", {"X-API-Key": e2b_gateway.key_of("alice")}) as http:
        code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
        http.post("/v1/jobs?wait=0", json={"session": sandbox.sandbox_id, "code": code}).raise_for_status()
        with pytest.raises(httpx.ReadTimeout):  # The fork waits for that cell.
            http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"timeout": 3000}, timeout=1)
        wait_until(lambda: e2b_gateway.metric("open_requests") == 1, "the gateway to see that the caller has left")
        sandbox.files.write("go", "")
        steps = http.post("/v1/jobs", json={"op": "history", "session": sandbox.sandbox_id}).json()["value"]
    assert [step["status"] for step in steps[-3:]] == ["ok"] * 3  # The first fork, the cell and the second fork.
    wait_until(is_alone, "the copy whose caller had left to be closed")


def test_an_idempotency_key_creates_one_sandbox(new_sandbox):
    key = unique("key")
    assert new_sandbox(idempotency_key=key).sandbox_id == new_sandbox(idempotency_key=key).sandbox_id


def test_keys_stay_apart(e2b_gateway, new_sandbox):
    alices, bobs, as_bob = new_sandbox(), new_sandbox(**e2b_gateway.options("bob")), e2b_gateway.options("bob")
    assert [item.sandbox_id for item in Sandbox.list(**as_bob).next_items()] == [bobs.sandbox_id]
    for method in Sandbox.get_info, Sandbox.connect, Sandbox.pause, Sandbox.fork:
        with pytest.raises(SandboxNotFoundException):
            method(alices.sandbox_id, **as_bob)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.set_timeout(alices.sandbox_id, 1, **as_bob)
    assert not Sandbox.kill(alices.sandbox_id, **as_bob)
    with pytest.raises(AuthenticationException):
        Sandbox.create(**e2b_gateway.options("mallory"))

    alices.files.write("secret", "1")
    with e2b_gateway.http("bob") as http:
        for token in "", bobs._envd_access_token, alices.traffic_access_token, alices._envd_access_token:
            answer = http.get("/files?path=secret", headers=headers_for(alices, **{"X-Access-Token": token}))
            assert answer.status_code == (200 if token == alices._envd_access_token else 401)
        assert http.get(bobs.download_url("secret"), headers=headers_for(alices)).status_code == 401
        assert http.get(bobs.download_url("secret")).status_code == 404
        assert http.post("/execute", headers=headers_for(alices, 49999), json={"code": "1"}).status_code == 403


def test_the_traffic_token_runs_no_code(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()
    headers = headers_for(sandbox, 49999, **{"E2B-Traffic-Access-Token": sandbox.traffic_access_token})
    with e2b_gateway.http(headers=headers) as http:
        answer = http.post("/execute", json={"code": "1"})
        assert answer.status_code == 403 and "X-Access-Token" in answer.json()["message"]
        assert http.get("/contexts").status_code == 200


def test_no_key_token_or_signature_is_logged(served):
    gateway = E2BGateway(served, log_level="debug")
    with Sandbox.create(**gateway.options()) as sandbox, gateway.http() as http:
        sandbox.files.write("a", "1")
        url = sandbox.download_url("a")
        headers = headers_for(sandbox, 49999, **{"E2B-Traffic-Access-Token": sandbox.traffic_access_token})
        assert (http.get(url).text, http.get("/contexts", headers=headers).status_code) == ("1", 200)
    gateway.process.stop()
    assert {"/v2/sandboxes", "/files", "/contexts"} <= {line["route"] for line in gateway.process.logs("request")}
    signature = httpx.URL(url).params["signature"]
    secrets = gateway.key_of("alice"), sandbox._envd_access_token, sandbox.traffic_access_token
    for secret in *secrets, signature, urllib.parse.quote(signature, safe=""):
        assert secret not in gateway.process.output()


def test_without_keys_tokens_count_only_under_localhost(served):
    gateway = E2BGateway(served, users=(), ports_origin="http://*.ports.test")
    with (
        Sandbox.create(**gateway.options()) as public,
        Sandbox.create(network={"allow_public_traffic": False}, **gateway.options()) as private,
        gateway.http() as http,
    ):

        def status(sandbox, port, domain):
            tokens = {"X-Access-Token": sandbox._envd_access_token}
            tokens["E2B-Traffic-Access-Token"] = sandbox.traffic_access_token
            return http.get("/health", headers={"Host": f"{port}-{sandbox.sandbox_id}.{domain}", **tokens}).status_code

        domains = "localhost", "e2b.localhost:80", "ports.test", "localhost.test", "notlocalhost"
        assert [status(public, 49983, domain) for domain in domains] == [204, 204, 403, 403, 403]
        assert [status(public, 8000, domain) for domain in domains] == [502, 502, 502, 403, 403]  # Nothing listens.
        assert [status(private, 8000, domain) for domain in domains] == [502, 502, 403, 403, 403]
        public.files.write("a", "1")
        signed = [http.get(public.download_url("a"), headers={"Host": host}) for host in ("localhost", "other.test")]
        assert [answer.status_code for answer in signed] == [200, 403]
    gateway.process.stop()


def test_a_port_needs_its_token_without_a_domain_for_ports(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()
    sandbox.files.write("show.py", SHOW_HEADERS)
    sandbox.commands.run("python3 show.py", background=True, timeout=0)
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    with e2b_gateway.http() as http:
        wait_until(lambda: http.get("/", headers=headers_for(sandbox, 8000, **token)).status_code == 418, "the server")
        answer = http.get("/v1/jobs", headers={"Host": sandbox.get_host(8000), **token})
        assert answer.status_code == 418 and sandbox.traffic_access_token not in answer.text
        for headers in headers_for(sandbox, 8000), {"Host": sandbox.get_host(8000)}:
            assert http.get("/", headers=headers).json()["code"] == 403


class Tunnel(socketserver.BaseRequestHandler):
    """A proxy that stands in for wildcard DNS: every host leads to the gateway."""

    def handle(self):
        self.server.hosts.add(self.request.recv(4096).split()[1].decode())
        with socket.create_connection(("127.0.0.1", self.server.gateway_port)) as gateway:
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=(gateway, self.request), daemon=True).start()
            self.copy(self.request, gateway)

    @staticmethod
    def copy(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            return


BY_DOMAIN = f"""
import os, time, httpx
from e2b import Sandbox

proxy = os.environ["PROXY"]
with Sandbox.create(proxy=proxy) as public, httpx.Client(proxy=proxy) as http:
    public.files.write("page", "hello")
    print(public.commands.run("cat page").stdout, http.get(public.download_url("page")).text)
    public.commands.run("{SERVER}", background=True, timeout=0)
    while (page := http.get(f"https://{{public.get_host(8000)}}/page")).status_code == 502:
        time.sleep(0.1)
    with Sandbox.create(proxy=proxy, network={{"allow_public_traffic": False}}) as private:
        print(page.text, http.get(f"https://{{private.get_host(8000)}}/").status_code)
"""


def test_the_sdk_needs_only_a_domain(served, tmp_path):
    certificates = Certificates(tmp_path, ["DNS:*.e2b.localhost"])
    tls = {"tls_cert": certificates.server_cert, "tls_key": certificates.server_key}
    gateway = E2BGateway(served, ports_origin="https://*.e2b.localhost", **tls)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads, proxy.hosts, proxy.gateway_port = True, set(), gateway.port
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        env = {"E2B_DOMAIN": "e2b.localhost", "E2B_API_KEY": gateway.key_of("alice"), "SSL_CERT_FILE": certificates.ca}
        env["PROXY"] = f"http://127.0.0.1:{proxy.server_address[1]}"
        try:
            Example("by domain", "python", BY_DOMAIN, "hello hello\nhello 403\n").run(tmp_path, env)
        finally:
            proxy.shutdown()
            gateway.process.stop()
    assert {host.split("-")[0] for host in proxy.hosts} == {"api.e2b.localhost:443", "49983", "8000"}


def test_what_is_not_offered_says_so(e2b_gateway, new_sandbox):
    sandbox, paused, options = new_sandbox(), new_sandbox(), e2b_gateway.options()
    paused.pause()
    on_timeout = {"action": "pause", "mode": "filesystem"}
    attempts = {
        "template builds": lambda: Template.build(Template().from_image("debian"), "mine", **options),
        "volumes": lambda: Volume.create("mine", **options),
        "volumeMounts": lambda: new_sandbox(volume_mounts={"/data": "mine"}),
        "snapshots": sandbox.create_snapshot,
        "a sandbox's metrics": sandbox.get_metrics,
        "changes to a sandbox's network": lambda: sandbox.update_network({"allow_out": ["a.test"]}),
        "network.maskRequestHost": lambda: new_sandbox(network={"mask_request_host": "a.test"}),
        "network.exposeLocalhostPorts": lambda: new_sandbox(network={"expose_localhost_ports": False}),
        "a pause without memory": lambda: sandbox.pause(mode="filesystem"),
        "a pause .*autoPauseMemory": lambda: new_sandbox(lifecycle={"on_timeout": on_timeout}),
        "a resume without memory": lambda: paused.connect(on_resume="reboot"),
    }
    for feature, attempt in attempts.items():
        with pytest.raises(Exception, match=f"501: sandfleet does not offer {feature}"):
            attempt()
    with pytest.raises(SandboxException, match="404: template 'desktop' not found.*this fleet has"):
        new_sandbox("desktop")
    with pytest.raises(SandboxException, match=r"400: sandbox\.hosts"):
        new_sandbox(network={"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]})
    assert Template.exists("standard", **options) and not Template.exists("desktop", **options)
    with e2b_gateway.http(headers={"X-API-Key": options["api_key"]}) as http:
        assert "does not offer secrets" in http.post("/secrets", json={}).json()["message"]


def test_the_network_is_the_operators_to_allow(new_fleet):
    fleet = new_fleet("docker", allow_writable=True, allow_network=True, allowed_hosts="*.a.test")
    fleet.start_worker()
    options = E2BGateway(fleet).options()
    only = {"allow_out": ["x.a.test"], "deny_out": ["0.0.0.0/0"]}
    for asked, internet, hosts in (
        ({}, True, None),
        ({"allow_internet_access": False}, False, None),
        ({"network": only}, False, ["x.a.test"]),
    ):
        with Sandbox.create(**asked, **options) as sandbox:
            info = sandbox.get_info()
            assert (info.allow_internet_access, info.network.get("allow_out")) == (internet, hosts)


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "/v2/sandboxes", b"[", "the body"),
        ("POST", "/v2/sandboxes", b"{}", "templateID"),
        ("POST", "/sandboxes", b'{"templateID": "base", "timeout": "1"}', "timeout"),
        ("POST", "/sandboxes", b'{"templateID": "base", "metadata": []}', "metadata"),
        ("POST", "/sandboxes", b'{"templateID": "base", "metadata": {"sandfleet.e2b.template": "x"}}', "reserved"),
        ("POST", "/sandboxes", b'{"templateID": "base", "envVars": {"A": []}}', "env"),
        ("GET", "/v2/sandboxes?state=gone", None, "state"),
        ("GET", "/v2/sandboxes?metadata=a", None, "metadata"),
        ("GET", "/v2/sandboxes?nextToken=a", None, "nextToken"),
    ],
)
def test_bad_input_is_named_in_e2bs_form_of_error(e2b_gateway, method, path, body, cause):
    key = {"X-API-Key": e2b_gateway.key_of("alice")}
    answer = httpx.request(method, e2b_gateway.url + path, content=body, headers=key, timeout=90, trust_env=False)
    assert (answer.status_code, answer.json()["code"]) == (400, 400) and cause in answer.json()["message"]


@pytest.mark.parametrize("example", examples("docs/using/e2b-api.md", "python"), ids=str)
def test_the_manuals_examples(example, e2b_gateway, tmp_path):
    example.run(tmp_path, e2b_gateway.env())
