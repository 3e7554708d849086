"""Malformed, oversized, slow and too many requests, clients that leave, and a fleet that is not there."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from http.client import IncompleteRead
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.client import unique
from harness.gateway import SHORT_WAIT_S, Gateway, answer_on, key_of
from harness.machine import ROOT, free_port, wait_until

POST = b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\n"
SLEEP = {"code": "import time; time.sleep(150)", "timeout_s": 150}
# Nothing in it is escaped in JSON, which would make hundreds of copies slow to encode under the sanitizers.
LONG_OUTPUT = "import os; os.write(1, b'x' * 60_000); os.write(2, b'x' * 60_000); 'x' * 240_000"


def test_malformed_requests_get_a_status_and_a_json_error(served):
    def body(data):
        return POST + b"Content-Length: %d\r\n\r\n%s" % (len(data), data)

    def get(target, method=b"GET"):
        return b"%s %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % (method, target)

    bodies = [b"", b"{", b"[]", b"null", b'{"code": "\xff"}', b'{"id": []}', b"[" * 100_000, b"\xdf\xff\xff\xff\xff"]
    targets = [b"sessions/%00", b"sessions/%ff", b"sessions/a%0Ab", b"sessions/" + b"n" * 129, b"sessions?limit=1.5"]
    targets += [b"sessions?limit=nan", b"jobs/j?ticket=1", b"artifacts", b"sessions/s/files?recursive=maybe"]
    cases = [(400, body(data)) for data in bodies] + [(400, get(b"/v1/" + target)) for target in targets]
    cases += [
        (400, POST + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n"),
        (404, get(b"/v2")),
        (405, get(b"/v1/jobs", b"PATCH")),
        (413, POST + b"Content-Length: 99999999999\r\n\r\n"),
        (413, POST + b"Transfer-Encoding: chunked\r\n\r\n100000\r\n" + b" " * 0x100000),
        (413, b"PUT /v1/sessions/s/files/f HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"),
        (431, POST + b"X: " + b"x" * 20_000 + b"\r\n\r\n"),
    ]
    for expected, request in cases:
        status, answer = answer_on(served.open.raw(request))
        assert (status, bool(answer["error"]["name"] and answer["error"]["message"])) == (expected, True), request[:99]


def test_slow_requests_are_timed_out_and_hold_up_nobody(served):
    gateway = Gateway(served, request_timeout="5s")
    slow = [gateway.raw(part) for part in [b"", b"POST /v1", POST, POST + b"Content-Length: 9\r\n\r\n{"] * 20]
    assert answer_on(gateway.send({"code": "import time; time.sleep(5.5); 1"}))[1]["value"] == 1
    assert {(status, answer["error"]["name"]) for status, answer in map(answer_on, slow)} == {(408, "RequestTimeout")}
    gateway.wait_for_metric("connections", 1)
    gateway.process.stop()


def test_too_many_are_refused_and_those_who_leave_leak_nothing(new_fleet):
    fleet = new_fleet("bwrap")
    fleet.start_worker()
    gateway = Gateway(fleet, max_requests=300)
    with gateway.http() as http:
        assert http.put("/v1/sessions/s/files/large", content=b"x" * 30_000_000).status_code == 200
        uri = http.post("/v1/jobs", json={"session": "s", "op": "read_file", "path": "large"}).json()["artifacts"][0][
            "uri"
        ]
        descriptors = Path(f"/proc/{gateway.process.pid}/fd")
        before = len(list(descriptors.iterdir()))
        held = [gateway.send({"id": "slow", "session": "s", **SLEEP})]
        wait_until(lambda: http.get("/v1/sessions/s").json()["state"] == "busy", "the job to start")
        accept = ["", "Accept: text/event-stream\r\n"]
        held += [
            gateway.send({"session": "s", "code": "n = globals().get('n', 0) + 1"}, accept[n % 2]) for n in range(299)
        ]
        gateway.wait_for_metric("waiting_jobs", 300)
        refused = http.post("/v1/jobs", json={"code": "1"})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert http.post("/v1/jobs/other/cancel").status_code == 200

        upload = b"PUT /v1/sessions/s/files/f HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n"
        held += [gateway.raw(upload + b"x" * 600_000)]
        held += [
            gateway.raw(f"GET /v1/artifacts?uri={uri} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()) for _ in range(63)
        ]
        gateway.wait_for_metric("transfers", 64)
        assert http.get("/v1/artifacts", params={"uri": uri}).status_code == 429

        for connection in held:
            connection.close()
        for metric, value in {"waiting_jobs": 0, "transfers": 0, "open_requests": 1}.items():
            gateway.wait_for_metric(metric, value)
        wait_until(lambda: len(list(descriptors.iterdir())) <= before + 2, "the descriptors to be closed")
        assert http.post("/v1/jobs/slow/cancel").status_code == 200
        assert http.post("/v1/jobs", json={"session": "s", "code": "n"}).json()["value"] == 299


def post_narrowly(gateway, job, headers=""):
    """On a connection for which the kernel buffers as little as over a real network, and not a whole result."""
    connection, body = socket.socket(), json.dumps(job).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    connection.settimeout(90)
    connection.connect(("127.0.0.1", gateway.port))
    connection.sendall(POST + headers.encode() + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    return connection


def result_bytes(http):
    with http:
        return len(http.post("/v1/jobs", json={"code": LONG_OUTPUT}).content)


def test_those_who_leave_results_unread_cannot_take_more_than_the_room(served):
    gateway, session, blocker = Gateway(served), unique("s"), unique("j")
    job = {"id": unique("j"), "session": session, "code": LONG_OUTPUT}
    with gateway.http() as http, contextlib.ExitStack() as stack:
        assert http.post("/v1/jobs?wait=0", json={"id": blocker, "session": session, **SLEEP}).status_code == 202
        unread = []
        for count in 1, 198, 1:  # So that it is known which is first and which is last.
            unread += [stack.enter_context(post_narrowly(gateway, job)) for _ in range(count)]
            gateway.wait_for_metric("waiting_jobs", len(unread))
        http.post(f"/v1/jobs/{blocker}/cancel")
        gateway.wait_for_metric("waiting_jobs", 0)
        fitting = (64 << 20) // result_bytes(served.open.http())
        wait_until(lambda: fitting - 1 <= gateway.metric("open_requests") - 1 <= fitting, "the rest to be cut off")
        assert http.post("/v1/jobs", json=job).status_code == 429
        assert len(answer_on(unread[-1])[1]["stderr"]) == 60_000
        with pytest.raises((IncompleteRead, ConnectionError)):
            answer_on(unread[0])
        stack.close()
        gateway.wait_for_metric("open_requests", 1)
        assert len(http.post("/v1/jobs", json=job).json()["stderr"]) == 60_000
        http.delete(f"/v1/sessions/{session}")
    gateway.process.stop()


ALICE = f"Authorization: Bearer {key_of('alice')}\r\n"


@pytest.fixture
def two_users(served):
    """A gateway on which jobs of Alice's session `s` wait, until the test cancels her job `blocker`."""
    names = {"session": unique("s"), "blocker": unique("j")}
    gateway = Gateway(served, ["alice", "bob"], max_requests=200)
    with gateway.http("alice") as alice, gateway.http("bob") as bob, contextlib.ExitStack() as stack:
        job = {"id": names["blocker"], "session": names["session"], **SLEEP}
        assert alice.post("/v1/jobs?wait=0", json=job).status_code == 202
        yield SimpleNamespace(gateway=gateway, alice=alice, bob=bob, keep=stack.enter_context, **names)
        stack.close()
        gateway.wait_for_metric("open_requests", 1)
        alice.post(f"/v1/jobs/{names['blocker']}/cancel")
        assert alice.delete(f"/v1/sessions/{names['session']}").status_code == 204
    gateway.process.stop()


def refusal_of(response):
    assert response.status_code == 429
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("padding", "sent", "admitted", "limit"),
    [(0, 220, 150, "150 waiting jobs"), (800_000, 45, 31, "bytes of waiting jobs")],
    ids=["count", "bytes"],
)
def test_one_users_waiting_jobs_leave_room_for_another(two_users, padding, sent, admitted, limit):
    rig, code = two_users, "1 #" + "x" * padding
    job = {"id": unique("j"), "session": rig.session, "code": code}
    for count in range(1, sent + 1):
        connection = rig.keep(rig.gateway.send(job, ALICE))
        if count > admitted:
            assert answer_on(connection)[0] == 429
        elif padding or count == admitted:
            rig.gateway.wait_for_metric("waiting_jobs", count)
    assert limit in refusal_of(rig.alice.post("/v1/jobs", json=job))
    assert rig.bob.post("/v1/jobs?wait=0", json={"code": code}).status_code == 202
    assert rig.alice.post("/v1/jobs/other/cancel").status_code == 200


def test_one_users_connections_and_transfers_leave_room_for_another(served):
    gateway, large = Gateway(served, ["alice", "bob"], max_requests=4, request_timeout="150s"), b"x" * 300_000
    upload = f"PUT /v1/sessions/s/files/f HTTP/1.1\r\nHost: localhost\r\n{ALICE}Content-Length: 9000000\r\n\r\n"
    unfinished = POST + ALICE.encode() + b"Content-Length: 9\r\n\r\n{"
    with gateway.http("alice") as alice, gateway.http("bob") as bob, contextlib.ExitStack() as stack:
        for _ in range(48):
            stack.enter_context(gateway.raw(upload.encode() + large))
        gateway.wait_for_metric("transfers", 48)
        assert "48 transfers" in refusal_of(alice.put("/v1/sessions/s/files/f", content=large))
        for _ in range(400):  # Far more than the 260 connections that it keeps.
            stack.enter_context(gateway.raw(unfinished))
        with gateway.http("alice") as anew:
            assert "195 open requests" in refusal_of(anew.get("/v1/sessions"))
        session = unique("s")
        assert bob.put(f"/v1/sessions/{session}/files/f", content=large).status_code == 200
        assert bob.get(f"/v1/sessions/{session}/files/f").content == large
        bob.delete(f"/v1/sessions/{session}")
    gateway.process.stop()


def test_one_users_unread_results_cost_only_that_user(two_users):
    rig = two_users
    job = {"id": unique("j"), "session": rig.session, "code": LONG_OUTPUT}
    fitting = (48 << 20) // result_bytes(rig.gateway.http("bob"))
    bobs = rig.keep(post_narrowly(rig.gateway, {"code": LONG_OUTPUT}, ALICE.replace("alice", "bob")))
    bobs.recv(1, socket.MSG_PEEK)  # So his is the one that has been unread for longest.
    for _ in range(140):
        rig.keep(post_narrowly(rig.gateway, job, ALICE))
    rig.gateway.wait_for_metric("waiting_jobs", 140)
    rig.alice.post(f"/v1/jobs/{rig.blocker}/cancel")
    rig.gateway.wait_for_metric("waiting_jobs", 0)
    wait_until(lambda: fitting - 2 <= rig.gateway.metric("open_requests") - 2 <= fitting, "the rest to be cut off")
    assert "this user's bodies" in refusal_of(rig.alice.post("/v1/jobs", json=job))
    assert len(answer_on(bobs)[1]["stderr"]) == 60_000
    assert rig.bob.post("/v1/jobs", json={"code": "1 #" + "x" * 800_000}).json()["value"] == 1


def test_callers_are_told_when_there_is_no_worker(new_fleet):
    fleet = new_fleet("bwrap", lease=SHORT_WAIT_S)
    gateway, blind = (Gateway(fleet, wait=SHORT_WAIT_S, env=env) for env in ({}, {"SANDFLEET_REDIS": None}))

    def fault(connection):
        status, answer = answer_on(connection)
        return status, answer["error"]["name"], answer["sent"], answer["error"]["message"].rpartition("; ")[2]

    with gateway.http() as http:
        for each in gateway, blind:
            assert fault(each.send({"code": "1"})) == (503, "NoWorker", False, "the job was not sent")
        assert (http.get("/health").status_code, http.get("/ready").status_code) == (200, 503)
        worker = fleet.start_worker()
        assert http.post("/v1/jobs", json={"session": "s", "code": "1"}).json()["value"] == 1
        wait_until(lambda: http.get("/ready").status_code == 200, "readiness")
        waiting = gateway.send({"session": "s", **SLEEP})
        wait_until(lambda: http.get("/v1/sessions/s").json()["state"] == "busy", "the job to start")
        worker.kill()
        assert fault(waiting) == (503, "NoWorker", True, "the job may still run")
        wait_until(lambda: http.get("/ready").status_code == 503, "unreadiness")
    with blind.http() as http:
        assert http.get("/v1/sessions").status_code == 501


def test_an_absent_kafka_is_not_blamed_on_the_workers(served):
    env = {"SANDFLEET_BROKERS": f"127.0.0.1:{free_port()}", "SANDFLEET_REDIS": None}
    gateway = Gateway(served, wait="0.1s", env=env)
    status, answer = answer_on(gateway.send({"code": "1"}))
    assert (status, answer["error"]["name"]) == (503, "QueueUnavailable")
    gateway.process.stop()


def test_a_drain_finishes_what_it_can_and_names_the_rest(served):
    gateway, ended, job = Gateway(served, drain_timeout="150s"), unique("j"), unique("j")
    short, long = (gateway.send({"id": each, **SLEEP}) for each in (ended, job))
    gateway.wait_for_metric("waiting_jobs", 2)
    gateway.process.terminate()
    gateway.process.wait_for("draining")
    with served.open.http() as http:
        http.post(f"/v1/jobs/{ended}/cancel")
        assert answer_on(short)[1]["status"] == "cancelled"
        gateway.process.stop()
        status, answer = answer_on(long)
        assert (status, answer["error"]["name"], answer["id"], answer["sent"]) == (503, "QueueUnavailable", job, True)
        http.post(f"/v1/jobs/{job}/cancel")
        assert http.post("/v1/jobs", json={"id": job, **SLEEP}).json()["status"] == "cancelled"


def split_by_op(job):
    """The job's schema as one whole choice for each op. With all of its conditions, schemathesis gives up.

    The fields that any op takes are tried with two ops, and only the default op is given those that it refuses.
    test_protocol.py tries each field with each op.
    """
    ruled = {
        name for rule in job["allOf"] for case in ("then", "else") for name in rule.get(case, {}).get("properties", {})
    }
    general = job["properties"].keys() - ruled - {"id", "session", "op"}

    def for_op(rule, op):
        if set(rule.get("if", {}).get("properties", {})) != {"op"}:
            return {}  # It then makes some jobs that are rejected, which schemathesis.toml allows.
        return rule.get("then" if op in rule["if"]["properties"]["op"]["enum"] else "else", {})

    def choice(op):
        properties, required = job["properties"] | {"op": {"const": op}}, {*job.get("required", []), *["op"] * bool(op)}
        unwanted = set() if op in (None, "open") else set(general)
        for rule in (for_op(it, op) for it in job["allOf"]):
            required.update(rule.get("required", []))
            for name, limit in rule.get("properties", {}).items():
                refused = limit == {"type": "null"}
                properties[name] = limit if refused else {"allOf": [properties[name], limit]}
                if refused and op:
                    unwanted.add(name)
        properties = {name: schema for name, schema in properties.items() if name not in unwanted}
        return {"type": "object", "additionalProperties": False, "properties": properties, "required": sorted(required)}

    return {"anyOf": [choice(op) for op in job["properties"]["op"]["enum"]]}


@pytest.mark.timeout(900)
def test_schemathesis_finds_nothing(new_fleet, tmp_path):
    fleet = new_fleet("bwrap", timeout="2s", max_sandboxes=1000, idle_timeout="10s", allowed_packages="none")
    fleet.start_worker()
    gateway = Gateway(fleet, ["alice"])
    with gateway.http() as http:
        description = http.get("/openapi.json").json()
    job = description["components"]["schemas"]["Job"]
    description["components"]["schemas"]["JobByOp"] = split_by_op(job)
    if os.environ.get("SFTEST_LENGTHY") != "1":  # It would spend most of its time on a body of 266 MB, to get a 413.
        del job["$defs"]["argument"]["maxLength"]
    job["$defs"]["sandbox"]["properties"]["cpus"]["minimum"] = 0.5  # With less, searching a workdir of / takes minutes.
    (tmp_path / "openapi.json").write_text(json.dumps(description).replace('/schemas/Job"', '/schemas/JobByOp"'))
    argv = [Path(sys.executable).with_name("schemathesis"), "--config-file", ROOT / "tests/system/schemathesis.toml"]
    argv += ["run", "openapi.json", "--url", gateway.url, "-H", f"Authorization: Bearer {key_of('alice')}"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, "\n".join(line[:600] for line in (done.stdout + done.stderr).splitlines())
