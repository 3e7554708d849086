"""S3's temporary credentials, from a MinIO that verifies tokens and lets keys expire. Every endpoint is on loopback."""

import json
import threading
import time
import urllib.parse
from datetime import datetime

import pytest

from harness import images
from harness.client import unique
from harness.gateway import Gateway
from harness.machine import free_port, wait_until
from harness.monitoring import http, probe
from harness.servers.container_agent import ContainerAgent
from harness.servers.issuer import Issuer
from harness.servers.s3 import S3

BRIEF_S = 12
AGENT_TOKEN = "agent-t0ken"


@pytest.fixture(scope="module")
def s3():
    with Issuer() as issuer, S3(issuer=issuer) as server:
        yield server


@pytest.fixture
def fleet(new_fleet, s3, tmp_path):
    """It has no credentials."""
    env = s3.environment | {"SANDFLEET_STORE": f"s3://{s3.bucket}/{unique('keys')}", "SANDFLEET_LOG_LEVEL": "debug"}
    env |= {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    env |= {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials", "AWS_CONFIG_FILE": tmp_path / "config"}
    return new_fleet("bwrap", image=images.minimal(), env=env, listen="127.0.0.1:0")


def replace(file, text):
    """In one step, as the kubelet does."""
    (new := file.with_suffix(".new")).write_text(text)
    new.rename(file)


def as_variables(keys):
    names = {"AWS_ACCESS_KEY_ID": "AccessKeyId", "AWS_SECRET_ACCESS_KEY": "SecretAccessKey"}
    return {variable: keys[name] for variable, name in (names | {"AWS_SESSION_TOKEN": "Token"}).items()}


def as_profile(keys):
    return "[default]\n" + "".join(f"{name.lower()} = {value}\n" for name, value in as_variables(keys).items())


def await_expiry(moment):
    wait_until(lambda: time.time() > datetime.fromisoformat(moment).timestamp() + 2, "the keys to expire")


class WebIdentity:
    """Keeps the token file fresh. MinIO's keys last as long as the token that got them."""

    name = "web identity"
    refusal = "the server answered 400"

    def __init__(self, s3, folder, private):
        self._issuer, self._file, self._lock = s3.issuer, folder / "token", threading.Lock()
        self._broken, self._ended = False, threading.Event()
        self.env = {"AWS_WEB_IDENTITY_TOKEN_FILE": self._file, "AWS_ROLE_ARN": s3.role}
        self.set_broken(False)
        self._thread = threading.Thread(target=self._rotate, daemon=True)
        private(self)

    def _rotate(self):
        while not self._ended.wait(1):
            self.set_broken(None)

    def set_broken(self, broken):
        with self._lock:
            self._broken = self._broken if broken is None else broken
            replace(self._file, self._issuer.token("pod", -60 if self._broken else BRIEF_S) + "\n")

    def secrets(self):
        return self._issuer.tokens

    def __enter__(self):
        self._thread.start()

    def __exit__(self, *exception):
        self._ended.set()
        self._thread.join()


class Container:
    name = "the container endpoint"
    refusal = "the server answered 401"

    def __init__(self, s3, folder, private):
        self.agent, self._file = private(ContainerAgent(s3, AGENT_TOKEN, BRIEF_S)), folder / "token"
        self.env = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.agent.url}/v1/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": self._file,
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "the file wins",
        }
        self.set_broken(False)

    def set_broken(self, broken):
        replace(self._file, f"old-{AGENT_TOKEN}" if broken else AGENT_TOKEN)

    def secrets(self):
        return [AGENT_TOKEN, *(keys["SecretAccessKey"] for keys in self.agent.given)]


@pytest.fixture(params=[WebIdentity, Container])
def source(request, s3, tmp_path, private):
    return request.param(s3, tmp_path, private)


def round_trip(session):
    """Stores a new artifact, reads it back as an input, and returns it."""
    text = unique("text")
    [artifact] = session.ok(f"open('out', 'w').write({text!r})")["artifacts"]
    assert artifact.get("uri"), artifact
    assert session.ok("open('in').read()", files=[{"path": "in", "uri": artifact["uri"]}])["value"] == text
    return artifact


def await_readiness(worker, gateway, status, reason=""):
    def told(answer):
        return answer[0] == status and reason in answer[1]

    wait_until(lambda: told(probe(worker, "/ready")), f"the worker's /ready to be {status} {reason}")
    wait_until(lambda: told(http(f"{gateway.url}/ready")), f"the gateway's /ready to be {status} {reason}")


def store_finding(fleet, env):
    env = {"SANDFLEET_BROKERS": None, "SANDFLEET_REDIS": None} | env
    done = fleet.command("doctor", "--json", f"--run-dir={fleet.run_dir}", "--image=/nonexistent", env=env)
    assert AGENT_TOKEN not in done.stdout + done.stderr and "eyJ" not in done.stdout + done.stderr
    [finding] = [each for each in map(json.loads, done.stdout.splitlines()) if each["check"] == "store"]
    return finding["verdict"], finding["detail"]


@pytest.mark.timeout(400)
def test_credentials_are_renewed_and_ready_says_when_they_cannot_be(fleet, source):
    worker, gateway = fleet.start_worker(env=source.env), Gateway(fleet, env=source.env)
    client = fleet.client()
    session = client.session()
    first = worker.wait_for("store_credentials", source=source.name)
    artifact = round_trip(session)
    assert int(urllib.parse.parse_qs(artifact["url"])["X-Amz-Expires"][0]) <= BRIEF_S

    worker.wait_for("store_credentials", count=3)  # With no job to prompt it.
    await_expiry(first["expires_at"])
    artifact = round_trip(session)
    wait_until(lambda: http(session.ok(op="read_file", path="out")["artifacts"][0]["url"])[0] == 200, "a signed URL")
    with gateway.http() as caller:
        assert caller.get("/v1/artifacts", params={"uri": artifact["uri"]}).text.startswith("text")
    await_readiness(worker, gateway, 200)
    assert store_finding(fleet, source.env) == (
        "ok",
        f"wrote, read and deleted an object on S3, with credentials from {source.name}",
    )

    source.set_broken(True)
    await_readiness(worker, gateway, 503, "credentials have expired")
    cause = f"get S3's credentials from {source.name}: {source.refusal}"
    assert any(cause in line["error"] for line in worker.logs("store_credentials_failed"))
    failed = session.run("1", files=[{"path": "in", "uri": artifact["uri"]}])
    assert (failed["status"], failed["error"]["name"]) == ("unavailable", "StoreFailed")
    assert cause in failed["error"]["message"] and probe(worker, "/health")[0] == 200
    verdict, detail = store_finding(fleet, source.env)
    assert verdict == "fail" and cause in detail

    source.set_broken(False)
    await_readiness(worker, gateway, 200)
    round_trip(session)
    files = [str(value) for name, value in source.env.items() if name.endswith("_FILE")]
    inside = session.ok(f"import os\n[list(os.environ), [name for name in {files} if os.path.exists(name)]]")["value"]
    assert not [name for name in inside[0] if name.startswith("AWS_")] and not inside[1]
    seen = worker.output() + gateway.process.output() + str([record.value for record in client.replies.read_all()])
    assert not [secret for secret in source.secrets() if secret in seen]
    assert "eyJ" not in worker.output() + gateway.process.output()  # Nor a session token, which signed URLs must hold.


def test_keys_that_still_last_are_used_while_their_source_is_down(fleet, s3, private):
    agent = private(ContainerAgent(s3, AGENT_TOKEN, 3600))
    keys = s3.temporary_keys(3600)
    del keys["Expiration"]
    agent.fault = lambda request: request.answer(503, {})
    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": agent.url, "AWS_CONTAINER_AUTHORIZATION_TOKEN": AGENT_TOKEN}
    worker = fleet.start_worker(env=env)
    assert probe(worker, "/ready")[0] == 503 and "waiting for the store's credentials" in probe(worker, "/ready")[1]

    # Keys that S3 does not know are replaced long before their time.
    agent.fault = lambda request: request.answer(200, keys | {"AccessKeyId": "REVOKED"})
    wait_until(lambda: "the store refuses its credentials" in probe(worker, "/ready")[1], "the refusal")
    agent.fault, agent.lifetime_s = None, 40
    wait_until(lambda: probe(worker, "/ready")[0] == 200, "new keys")
    session = fleet.client().session()
    round_trip(session)

    agent.fault = lambda request: request.answer(503, {})
    failures = len(worker.logs("store_credentials_failed"))
    worker.wait_for("store_credentials_failed", count=failures + 1)
    [artifact] = session.ok("open('late', 'w').write('late')")["artifacts"]
    ready = probe(worker, "/ready")[0]
    ran_out = time.time() > datetime.fromisoformat(agent.given[-1]["Expiration"]).timestamp() - 3
    assert (artifact.get("uri") and ready == 200) or ran_out

    asked = threading.Event()  # Nor does a source that never answers hold up the worker's end.
    agent.fault = lambda request: asked.set() or agent.closed.wait()
    assert asked.wait(60)
    worker.stop()


def test_a_credentials_file_is_read_again(fleet, s3, tmp_path):
    replace(tmp_path / "credentials", as_profile(first := s3.temporary_keys(5)))
    worker = fleet.start_worker()
    session = fleet.client().session()
    await_expiry(first["Expiration"])
    replace(tmp_path / "credentials", as_profile(s3.temporary_keys(3600)))
    round_trip(session)
    assert worker.logs("store_credentials", source="the AWS profile") and probe(worker, "/ready")[0] == 200


def test_temporary_keys_in_variables_get_a_warning_and_then_end_readiness(fleet, s3):
    verdict, detail = store_finding(fleet, as_variables(s3.temporary_keys(3600)))
    assert verdict == "warn" and "nothing can renew them" in detail
    env = as_variables(keys := s3.temporary_keys(5))
    worker = fleet.start_worker(env=env)
    await_expiry(keys["Expiration"])
    gateway = Gateway(fleet, env=env)  # It finds out by itself, and the worker from a job.
    [artifact] = fleet.client().run("open('a', 'w').write('a')")["artifacts"]
    assert "the credentials from AWS_ACCESS_KEY_ID were refused" in artifact["error"]["message"]
    await_readiness(worker, gateway, 503, "the store refuses its credentials")
    assert store_finding(fleet, env)[0] == "fail"


def test_each_fault_of_a_source_is_named(fleet, s3, private, tmp_path):
    agent = private(ContainerAgent(s3, AGENT_TOKEN, 3600))
    other = private(ContainerAgent(s3, AGENT_TOKEN, 3600))
    keys = s3.temporary_keys(3600)
    container = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": agent.url, "AWS_CONTAINER_AUTHORIZATION_TOKEN": AGENT_TOKEN}

    def redirect(request):
        request.send_response(307)
        request.send_header("Location", other.url)
        request.send_header("Content-Length", 0)
        request.end_headers()

    answers = {
        "AccessKeyId is missing": lambda request: request.answer(200, f"<p>{AGENT_TOKEN}</p>"),
        "Token holds a space, a line break": lambda request: request.answer(200, keys | {"Token": "a\r\nb: c"}),
        "Expiration is not": lambda request: request.answer(200, keys | {"Expiration": "soon"}),
        "have expired": lambda request: request.answer(200, keys | {"Expiration": "2020-01-01T00:00:00Z"}),
        "the answer is over": lambda request: request.answer(200, " " * 100_000),
        "the server answered 307": redirect,
    }
    for cause, agent.fault in answers.items():
        verdict, detail = store_finding(fleet, container)
        assert verdict == "fail" and cause in detail
    assert not other.given

    # A proxy must not see the agent's token. S3 is exempt here, by its name.
    agent.fault = None
    proxied = {"http_proxy": other.url, "no_proxy": "localhost", "AWS_ENDPOINT_URL": f"http://localhost:{s3.port}"}
    assert store_finding(fleet, container | proxied)[0] == "ok" and not other.given

    for name, text in {"good": s3.issuer.token("pod"), "empty": "\n", "lines": "a\nb", "large": "a" * 40_000}.items():
        (tmp_path / name).write_text(text)
    web = {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "good", "AWS_ROLE_ARN": s3.role}
    settings = {
        "An instance's own role is never used": {},
        "needs AWS_ROLE_ARN": web | {"AWS_ROLE_ARN": None},
        "open AWS_WEB_IDENTITY_TOKEN_FILE: No such file": web | {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "absent"},
        "is empty": web | {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "empty"},
        "is not one line": web | {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "lines"},
        "is over 32768 bytes": web | {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "large"},
        "400 InvalidParameterValue": web | {"AWS_ROLE_ARN": s3.role + "x"},
        "connect to server": web | {"AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{free_port()}"},
    }
    for cause, env in settings.items():
        verdict, detail = store_finding(fleet, env)
        assert verdict == "fail" and cause in detail

    assert "from web identity" in store_finding(fleet, web | container)[1]
    assert "from AWS_ACCESS_KEY_ID" in store_finding(fleet, web | s3.environment)[1]
    config = tmp_path / "config"
    config.write_text(f"[profile pod]\nrole_arn = {s3.role}\nweb_identity_token_file = {tmp_path / 'good'}\n")
    assert "from web identity" in store_finding(fleet, {"AWS_PROFILE": "pod"})[1]
    keys = (f"{name.lower()} = {s3.environment[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    config.write_text("[default]\n" + "".join(keys))
    assert "profile" in store_finding(fleet, web)[1]
    config.write_text("[default]\ncredential_process = /bin/false\n")
    assert "by credential_process, which is not supported" in store_finding(fleet, container)[1]
