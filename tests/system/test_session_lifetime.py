"""A session's labels and deadline, suspending it on request, and finding it again."""

import datetime
import shutil

import pytest

from harness import images
from harness.client import unique
from harness.gate import Gate
from harness.machine import wait_until


@pytest.fixture
def fleet(served):
    if not hasattr(served, "shared_client"):
        served.shared_client = served.client()
    return served


@pytest.fixture
def http(served):
    with served.open.http() as client:
        yield client


@pytest.fixture
def show(http):
    return lambda session: http.get(f"/v1/sessions/{session.name}").json()


def cause(result):
    return result["status"], result["error"] and result["error"]["name"]


def deadline_of(shown):
    return datetime.datetime.fromisoformat(shown["deadline_at"].replace("Z", "+00:00"))


def test_labels_are_merged_and_last_as_long_as_the_session(new_session, show):
    session = new_session(sandbox={"writable": True})
    session.ok(op="open", labels={"a": "1", "b/é": 'say "x"\n', "never": None})
    created_at = show(session)["created_at"]
    session.ok(op="update", labels={"a": None, "c": ""})
    expected = {"b/é": 'say "x"\n', "c": ""}
    copy = new_session()
    for job in {"op": "reset"}, {"op": "suspend"}, {"op": "fork", "into": [copy.name]}:
        session.ok(**job)
        assert (show(session)["labels"], show(session)["created_at"]) == (expected, created_at), job
    assert show(copy)["labels"] == expected
    assert show(copy)["created_at"] > created_at
    session.ok(op="close")
    session.ok(op="open")
    assert "labels" not in show(session)


def test_the_limit_on_labels_counts_those_that_the_session_has(session, show):
    session.ok(op="open", labels={f"a{n}": "" for n in range(64)})
    refused = session.job(op="update", labels={"one more": ""}, deadline_s=60)
    assert cause(refused) == ("rejected", "InvalidJob")
    assert "at most 64" in refused["error"]["message"]
    assert "deadline_at" not in show(session)
    session.ok(op="update", labels={"one more": "", "a0": None})
    large = session.job(op="update", labels={f"a{n}": "x" * 4096 for n in range(1, 6)})
    assert "at most 16384 bytes" in large["error"]["message"]


def test_sessions_are_listed_by_label_in_pages_and_only_to_their_user(served):
    batch = unique("a=b&c")
    with served.keyed.http("alice") as alice, served.keyed.http("bob") as bob:
        parent = unique("s")
        assert alice.post("/v1/sessions", json={"session": parent, "labels": {"batch": batch}}).status_code == 201
        copies = [f"{parent}-{n}" for n in range(6)]
        assert alice.post("/v1/jobs", json={"op": "fork", "session": parent, "into": copies}).json()["status"] == "ok"
        for name in copies[:4]:
            assert alice.patch(f"/v1/sessions/{name}", json={"labels": {"chosen": "yes"}}).status_code == 204
        query = {"label": [f"batch={batch}", "chosen=yes"], "limit": 2}
        first = alice.get("/v1/sessions", params=query).json()
        second = alice.get("/v1/sessions", params=query | {"after": first["next"]}).json()
        assert [each["session"] for each in first["sessions"] + second["sessions"]] == copies[:4]
        assert second["next"] is None
        assert bob.get("/v1/sessions", params=query).json()["sessions"] == []
        assert bob.patch(f"/v1/sessions/{parent}", json={"labels": {"x": "y"}}).status_code == 404
        assert alice.get("/v1/sessions", params={"label": "batch"}).status_code == 400
        assert alice.patch(f"/v1/sessions/{parent}", json={"sandbox": {}}).status_code == 400
        assert alice.post(f"/v1/sessions/{parent}/suspend").status_code == 204
        assert alice.get(f"/v1/sessions/{parent}").json()["suspended_by"] == "request"
        for name in parent, *copies:
            alice.delete(f"/v1/sessions/{name}")


def test_a_suspended_session_has_no_sandbox_and_comes_back(fleet, session, show):
    sandbox = session.ok("x = 41; open('f', 'w').write('kept')")["ran_on"]["sandbox"]
    session.ok(op="spawn", argv=["sleep", "600"], process="sleeper")
    session.ok(op="update", deadline_s=600)
    session.ok(op="suspend")
    wait_until(lambda: sandbox not in str(fleet.sandboxes()), "the sandbox to go")
    shown = show(session)
    assert (shown["state"], shown["suspended_by"]) == ("suspended", "request")
    assert not {"deadline_at", "idle_at"} & set(shown)
    for job in {"code": "x"}, {"op": "suspend"}, {"op": "list_processes"}, {"op": "list_files", "concurrent": True}:
        assert cause(session.job(**job, if_suspended="fail")) == ("rejected", "SessionSuspended"), job
    assert session.ok(op="suspend")["session_state"] is None
    session.ok(op="update", labels={"a": "b"})
    assert show(session)["state"] == "suspended"
    result = session.ok("x + 1, open('f').read()")
    assert (result["value"], result["session_state"], result["lost"]) == ([42, "kept"], "restored", ["process sleeper"])
    session.ok("x", if_suspended="fail")


def test_a_fork_is_not_suspended_on_request_and_has_no_deadline(session, new_session, show):
    copy = new_session()
    session.ok(op="open", deadline_s=600)
    session.ok(op="fork", into=[copy.name])
    assert "deadline_at" not in show(copy)
    assert copy.ok("1", if_suspended="fail")["session_state"] == "restored"


@pytest.mark.parametrize("op", ["update", "suspend"])
def test_they_create_no_session(session, op):
    assert cause(session.job(op=op)) == ("session_lost", "SessionUnknown")
    assert session.ok("1")["session_state"] == "new"


def test_a_deadline_moves_while_a_job_runs(session, show):
    session.ok(op="open", deadline_s=5000)
    assert show(session)["sandbox"]["idle_timeout_s"] == 86400
    gate, first = Gate(session), deadline_of(show(session))
    session.ok(op="update", deadline_s=1000, extend_only=True)
    assert deadline_of(show(session)) == first
    session.ok(op="update", deadline_s=1000)
    assert deadline_of(show(session)) < first
    session.ok(op="update", deadline_s=9000, extend_only=True)
    assert deadline_of(show(session)) > first
    session.ok(op="update", deadline_s=0)
    assert "deadline_at" not in show(session)
    assert "this fleet's limit" in session.job(op="update", deadline_s=86401)["error"]["message"]
    assert gate.finish()["status"] == "ok"


def test_a_deadline_stops_the_running_job_and_closes_the_session(fleet, session):
    sandbox = session.ok(op="open", labels={"a": "b"})["ran_on"]["sandbox"]
    gate, queued = Gate(session), session.send("1")
    session.ok(op="update", deadline_s=0.001)
    assert cause(session.client.result(gate.id)) == ("cancelled", "Cancelled")
    assert cause(session.client.result(queued)) == ("session_lost", "DeadlinePassed")
    assert cause(session.job(op="update", deadline_s=600)) == ("session_lost", "DeadlinePassed")
    wait_until(lambda: sandbox not in str(fleet.sandboxes()), "the sandbox to go")
    assert session.ok("1", if_lost="restart")["session_state"] == "restarted"
    assert session.ok("2")["session_state"] == "kept"


def test_a_deadline_suspends_a_session_that_is_not_durable(session, show):
    session.ok("x = 41")
    session.ok(op="open", deadline_s=0.001, on_deadline="suspend")
    assert cause(session.job(code="x", if_suspended="fail")) == ("rejected", "SessionSuspended")
    assert show(session)["suspended_by"] == "deadline"
    assert session.ok(op="open", deadline_s=600)["session_state"] == "restored"
    assert session.ok("x + 1")["value"] == 42
    assert show(session)["on_deadline"] == "suspend"


def test_a_deadline_closes_a_suspended_session(session, show):
    session.ok(op="open")
    session.ok(op="suspend")
    session.ok(op="update", deadline_s=0.001)
    wait_until(lambda: show(session).get("cause") == "DeadlinePassed", "the deadline")


def test_another_worker_keeps_the_deadline_and_nothing_is_left(new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    first = fleet.start_worker()
    client = fleet.client()
    session, brief = client.session(), client.session(sandbox={"idle_timeout_s": 3})
    session.ok("x = 41")
    session.ok(op="open", deadline_s=600, on_deadline="suspend")
    first.kill()
    second = fleet.start_worker()
    brief.ok("y = 1")
    brief.ok(op="suspend")
    session.ok(op="update", deadline_s=4)  # By then the other would have fallen idle.
    assert second.wait_for("deadline_passed")["action"] == "suspend"
    assert (session.ok("x")["value"], brief.ok("y")["value"]) == (41, 1)
    session.ok(op="update", deadline_s=600)
    session.ok(op="close")
    assert not [key for key in map(str, fleet.redis_keys()) if "deadlines" in key or session.name in key]


def test_a_session_that_cannot_be_saved(session, show):
    session.ok("import os\nfor _ in range(300): os.mkdir('d'); os.chdir('d')\nos.chdir('/tmp')")
    assert cause(session.job(op="suspend")) == ("rejected", "CheckpointFailed")
    assert session.ok("1")["session_state"] == "kept"
    session.ok(op="update", deadline_s=0.001, on_deadline="suspend")
    assert cause(session.job(code="1")) == ("session_lost", "DeadlinePassed")


def test_a_deadline_outlasts_an_outage_of_the_store_and_idleness(new_fleet):
    fleet = new_fleet("bwrap", images.minimal())
    worker = fleet.start_worker()
    session = fleet.client().session(sandbox={"idle_timeout_s": 3})
    obstacle = fleet.store / f"{fleet.namespace}.checkpoints"
    obstacle.parent.mkdir(exist_ok=True)
    shutil.rmtree(obstacle, ignore_errors=True)
    obstacle.touch()
    session.send("x = 41")
    session.ok(op="open", deadline_s=0.001, on_deadline="suspend")
    worker.wait_for("rescue_failed", count=4)
    obstacle.unlink()
    assert session.ok("x")["value"] == 41


def test_an_update_keeps_a_fork_from_falling_idle(session, new_session, show):
    copy = new_session()
    session.ok(op="fork", into=[copy.name])
    before = show(copy)["idle_at"]
    session.ok("import time; time.sleep(0.01)")
    copy.ok(op="update")
    assert show(copy)["idle_at"] > before


def test_a_page_ends_after_a_mebibyte_of_labels(session, http):
    session.ok(op="open", labels=dict.fromkeys("abcd", "x" * 4000))
    copies = [f"{session.name}-{n:03}" for n in range(100)]
    for part in copies[:50], copies[50:]:
        session.ok(op="fork", into=part)
    first = http.get("/v1/sessions", params={"after": session.name, "label": "a=absent"}).json()
    for name in copies:
        session.client.send({"op": "close", "session": name})
    assert (first["sessions"], first["next"] in copies) == ([], True)
