"""Order, repeated ids, idleness, cancelling and sharing, while nothing is broken."""

import datetime

import pytest
from confluent_kafka import Consumer, TopicPartition

from harness.client import outcome, unique
from harness.gate import Gate
from harness.machine import wait_until

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])  # None of this depends on the backend.


def in_seconds(seconds):
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)).isoformat()


def test_jobs_run_in_order_and_a_failed_one_stops_none(session, client):
    session.send("seen = []")
    ids = [session.send(f"seen.append({n}); 1 / ({n} % 7)") for n in range(60)]
    assert session.ok("seen")["value"] == list(range(60))
    assert [client.result(job)["status"] for job in ids] == ["ok" if n % 7 else "error" for n in range(60)]


def test_a_slow_session_holds_up_no_other_and_pins_the_commit(fleet, client, new_session):
    slow, other = new_session(), new_session()
    slow_id = client.send({"session": slow.name, "code": "gate()", "tools": ["gate"]}, partition=0)
    call = client.event(slow_id, "tool_call")["call"]
    assert client.call({"session": other.name, "code": "6 * 7"}, partition=0)["value"] == 42

    offset = client.reader("jobs").wait(lambda record: slow_id.encode() in (record.value or b"")).offset
    group = Consumer({"bootstrap.servers": fleet.kafka.brokers, "group.id": f"{fleet.namespace}.workers"})

    def committed():
        return group.committed([TopicPartition(f"{fleet.namespace}.jobs", 0)], timeout=30)[0].offset

    try:
        wait_until(lambda: offset == 0 or committed() >= offset, "the earlier offsets to be committed")
        assert committed() <= offset
        client.send({"op": "tool_result", "target": slow_id, "call": call, "value": 1})
        wait_until(lambda: committed() >= offset + 2, "both offsets to be committed")
    finally:
        group.close()


def test_a_repeated_id_takes_effect_once_even_while_it_runs(session, client):
    session.ok("n = 0")
    job = {"id": unique("twice"), "session": session.name, "code": "n += 1; gate(); n", "tools": ["gate"]}
    client.send(job)
    call = client.event(job["id"], "tool_call")["call"]
    client.send(job | {"meta": {"copy": 2}})
    client.send({"op": "tool_result", "target": job["id"], "call": call, "value": None})
    first, second = client.replies.result(job["id"], 1), client.replies.result(job["id"], 2)
    assert (first["value"], second["meta"]) == (1, {"copy": 2})
    assert second | {"meta": None} == first | {"meta": None}
    assert client.call(job) == first
    assert outcome(client.call(job | {"code": "n += 1"})) == ("rejected", "IdConflict")
    assert session.ok("n")["value"] == 1


def test_a_session_that_is_not_there_is_never_silently_blank(session, client):
    job = {"id": unique("again"), "session": session.name, "code": "1", "continues": True}
    assert outcome(client.call(job)) == ("session_lost", "SessionUnknown")
    assert outcome(session.run("1")) == ("session_lost", "SessionUnknown")
    assert session.ok("x = 1", if_lost="restart")["session_state"] == "restarted"
    assert client.call(job)["session_state"] == "kept"  # The refusal did not use up the id.
    session.ok(op="close")
    assert session.ok("1")["session_state"] == "new"


def test_user_and_options_stay_with_a_session(new_session):
    session = new_session(user="ada")
    session.ok("x = 1", sandbox={"memory_mb": 300})
    assert outcome(session.run("x", user="bob")) == ("rejected", "WrongUser")
    assert outcome(session.job(op="close", user=None)) == ("rejected", "WrongUser")
    session.ok(op="reset")
    conflict = session.run("1", sandbox={"memory_mb": 400})
    assert outcome(conflict) == ("rejected", "OptionConflict")
    assert "memory_mb" in conflict["error"]["message"]
    session.ok("1", sandbox={"memory_mb": 300})


def test_a_job_expires_in_the_queue_but_not_once_it_runs(session, client):
    deadline = in_seconds(2)
    session.ok("x = 1")
    gate = Gate(session, expires_at=in_seconds(60))
    late = session.send("x = 2", expires_at=deadline)
    wait_until(lambda: in_seconds(0) > deadline, "the deadline")
    assert gate.finish()["status"] == "ok"
    assert outcome(client.result(late)) == ("expired", "Expired")
    assert session.ok("x")["value"] == 1


def test_cancel_stops_a_job_wherever_it_is(session, client):
    done = session.ok("x = 1")
    gate = Gate(session, "print('so far')", "x = 2")
    queued, unread = session.send("x = 3"), unique("unread")
    for target in (done["id"], queued, unread):
        assert client.call({"op": "cancel", "target": target})["status"] == "ok"
    assert client.result(queued)["status"] == "cancelled"  # Without waiting for its turn.
    client.send({"op": "cancel", "target": gate.id})
    stopped = client.result(gate.id)
    assert (stopped["status"], stopped["stdout"]) == ("cancelled", "so far\n")
    assert session.run("x = 4", id=unread)["status"] == "cancelled"
    assert session.run("x = 1", id=done["id"]) == done
    assert session.ok("x")["value"] == 1


def test_cancel_overtakes_a_large_backlog_and_nothing_in_it_is_lost(new_fleet, backend):
    fleet = new_fleet(backend, backlog_mb=1, partitions=1)
    fleet.start_worker()
    client = fleet.client()
    session = client.session()
    gate = Gate(session, "n = 0")
    for _ in range(40):
        session.send("n += 1 #" + "x" * 100_000)
    assert client.run("1")["status"] == "ok"
    client.send({"op": "cancel", "target": gate.id})
    assert client.result(gate.id)["status"] == "cancelled"
    assert session.ok("n")["value"] == 40


def test_an_idle_session_is_reaped_and_says_so_but_a_busy_one_is_not(new_fleet, backend):
    fleet = new_fleet(backend, idle_timeout="1s", lease="2s")
    worker = fleet.start_worker()
    client = fleet.client()
    busy, idle = client.session(), client.session()
    gate = Gate(busy, "x = 1", "x")
    idle.ok("x = 1")
    worker.wait_for("reaped", session=idle.name)
    wait_until(lambda: len(fleet.bwrap_sandboxes()) == 1, "the idle sandbox to go")
    assert gate.finish()["value"] == 1
    assert outcome(idle.run("x")) == outcome(idle.run("x")) == ("session_lost", "SessionIdle")
    assert idle.ok(op="reset")["session_state"] == "restarted"


def test_the_wait_for_a_sandbox_is_bounded_and_close_makes_room(new_fleet, backend):
    fleet = new_fleet(backend, max_sandboxes=1, slot_timeout="1s")
    fleet.start_worker()
    client = fleet.client()
    first = client.session()
    first.ok("1")
    job = {"id": "patient", "session": "second", "code": "1"}
    assert outcome(client.call(job)) == ("unavailable", "NoSandboxSlot")
    first.ok(op="close")
    wait_until(lambda: not fleet.sandboxes(), "the closed session's sandbox to go")
    assert client.call(job)["session_state"] == "new"


def test_a_job_that_needs_no_slot_is_answered_while_a_long_one_has_the_last(new_fleet, backend):
    """Its turn comes while slots have been coming free fast, so it first waits for the next."""
    fleet = new_fleet(backend, concurrency=1, partitions=1)
    fleet.start_worker()
    client = fleet.client()
    quick, slow = client.session(), client.session()
    slow.ok("import time")
    for _ in range(60):
        quick.ok("1")
    long_job = slow.send("time.sleep(170)", timeout_s=175)
    refused = quick.send("1", sandbox={"memory_mb": 777})
    assert outcome(client.result(refused)) == ("rejected", "OptionConflict")
    client.send({"op": "cancel", "target": long_job})
    assert client.result(long_job)["status"] == "cancelled"


def test_a_batch_leaves_slots_for_another_namespace(new_fleet, backend):
    fleet = new_fleet(backend, concurrency=4)
    names = [fleet.namespace, f"{fleet.namespace}-live"]
    fleet.start_worker(namespace=names)
    batch, live = (fleet.client(namespace=name) for name in names)
    slow = {"code": "import time; time.sleep(170)", "timeout_s": 175, "stream": True}
    jobs = [batch.send({"session": f"s{n}", **slow}) for n in range(8)]
    batch.replies.until(lambda: sum(bool(batch.events(job)) for job in jobs) >= 3, "three jobs to start")

    same_names = live.call({"id": jobs[0], "session": "s0", "code": "6 * 7"})
    assert (same_names["value"], same_names["session_state"]) == (42, "new")
    batch.replies.read_all()
    assert sum(bool(batch.events(job)) for job in jobs) == 3
    for job in jobs:
        batch.send({"op": "cancel", "target": job})
    assert {batch.result(job)["status"] for job in jobs} == {"cancelled"}
