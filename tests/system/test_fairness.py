"""Shares among the users of a namespace, and their caps."""

import pytest

from harness import images
from harness.client import outcome
from harness.gate import Gate
from harness.machine import wait_until
from harness.monitoring import metric

HOLD = {"code": "import time; time.sleep(170)", "stream": True, "timeout_s": 175}


@pytest.fixture
def small_fleet(new_fleet):
    return lambda **settings: new_fleet("bwrap", image=images.minimal(), listen="127.0.0.1:0", **settings)


def started(client, jobs):
    client.replies.read_all()
    return [job for job in jobs if client.events(job)]


def cancel(client, job):
    client.send({"op": "cancel", "target": job})
    assert client.result(job)["status"] == "cancelled"


def wait_for_waiting(workers, count):
    wait_until(lambda: sum(metric(worker, "sandfleet_waiting_jobs") for worker in workers) == count, "the queue")


@pytest.mark.parametrize("session", [None, "light"])
def test_the_next_slot_goes_to_the_user_who_has_fewest(small_fleet, session):
    fleet = small_fleet(concurrency=2)
    worker = fleet.start_worker()
    client = fleet.client()
    job = {"user": "light", "session": session}
    client.call({"code": "1", **job})
    flood = [client.send({"user": "heavy", **HOLD}) for _ in range(20)]
    running = wait_until(lambda: started(client, flood)[1:], "two of the flood")
    light = client.send(HOLD | job)
    wait_for_waiting([worker], 19)
    wait_until(lambda: metric(worker, "sandfleet_longest_wait_seconds") > 1, "it to have been offered")
    cancel(client, running[0])
    client.event(light, "started")
    assert len(started(client, flood)) == 2
    worker.kill()


def test_a_users_running_jobs_are_capped_across_the_fleet(small_fleet):
    fleet = small_fleet(user_concurrency=2)
    workers = [fleet.start_worker(), fleet.start_worker()]
    client = fleet.client()
    jobs = [client.send({"user": "ann", **HOLD}, partition=number % 4) for number in range(6)]
    for done in range(5):
        running = wait_until(lambda done=done: started(client, jobs)[done + 1 :] and started(client, jobs), "two")
        assert client.call({"user": "bob", "code": "1"})["status"] == "ok"
        wait_for_waiting(workers, 4 - done)
        assert len(started(client, jobs)) == done + 2
        cancel(client, next(job for job in running if not client.replies.results[job]))
    cancel(client, next(job for job in jobs if not client.replies.results[job]))


def test_a_users_sandboxes_are_capped_across_the_fleet(small_fleet):
    fleet = small_fleet(user_sandboxes=2, slot_timeout="2s")
    fleet.start_worker()
    fleet.start_worker()
    client = fleet.client()
    first, second, third = (client.session(user="ann") for _ in range(3))
    first.ok("x = 1")
    assert {client.result(job)["status"] for job in [client.send({"user": "ann", "code": "1"}) for _ in range(5)]} == {
        "ok"
    }
    second.ok("1")
    assert outcome(third.run("1")) == ("unavailable", "UserSandboxLimit")
    assert first.ok("x")["value"] == 1
    client.session(user="bob").ok("1")
    second.ok(op="close")
    client.session(second.name, user="bob").ok("1")  # The name no longer counts against Ann.
    assert third.ok("1")["session_state"] == "new"


@pytest.mark.parametrize("limit", ["concurrency", "user_concurrency"])
def test_a_job_that_waits_for_a_tool_lets_the_tool_run_a_job(small_fleet, limit):
    fleet = small_fleet(**{limit: 1})
    fleet.start_worker()
    client = fleet.client()
    gates = [Gate(client.session(), after=str(number)) for number in range(3)]
    assert client.run("6 * 7")["value"] == 42
    assert [gate.finish()["value"] for gate in gates] == [0, 1, 2]
