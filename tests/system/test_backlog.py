"""Jobs that do not fit in --backlog-mb stay in Kafka, hold up nobody else, and run in their turn."""

import contextlib

import confluent_kafka
import pytest

from harness.gate import Gate
from harness.machine import wait_until
from harness.monitoring import metric

MIB = 1 << 20


@pytest.fixture
def fleet(new_fleet):
    return new_fleet("bwrap", partitions=1, backlog_mb=1, listen="127.0.0.1:0")


def send(client, session, number, padding=0, **fields):
    job = {"session": session, "code": f"seen.append({number}) #" + "x" * padding, **fields}
    return client.send(job, flush=False)


def block(client, name):
    return Gate(client.session(name), "seen = []")


def seen(client, name):
    return client.session(name).ok("seen")["value"]


def committed(fleet):
    config = {"bootstrap.servers": fleet.kafka.brokers, "group.id": f"{fleet.namespace}.workers"}
    with contextlib.closing(confluent_kafka.Consumer(config)) as consumer:
        return consumer.committed([confluent_kafka.TopicPartition(f"{fleet.namespace}.jobs", 0)], timeout=60)[0].offset


def wait_until_all_is_committed(fleet):
    wait_until(lambda: committed(fleet) == fleet.offsets("jobs")[0], "a commit of all")


def answered_ranges(fleet):
    with fleet.redis_client() as redis:
        return redis.zcard(f"{fleet.namespace}:answered:jobs:0")


def test_other_sessions_go_on_and_each_blocked_one_keeps_its_order(fleet, encoding):
    # With so short a queue, the worker must often wake an older librdkafka, and may skip no record as it does.
    worker, client = fleet.start_worker("-X", "queued.min.messages=5"), fleet.client(encoding)
    gates = {name: block(client, name) for name in ("large", "small")}
    other = client.session()
    for round_number in range(3):
        if round_number == 2:
            with client.transaction(commit=False):
                send(client, "small", -1)
        for number in range(round_number * 20, round_number * 20 + 20):
            send(client, "small", number, 8000)
            if number % 10 == 0:
                send(client, "large", number, 800_000)
        assert other.ok(f"{round_number}")["value"] == round_number
    assert metric(worker, "sandfleet_backlog_bytes") < MIB

    assert gates["small"].finish()["status"] == "ok"
    assert seen(client, "small") == list(range(60))
    assert committed(fleet) <= 0
    assert gates["large"].finish()["status"] == "ok"
    assert seen(client, "large") == list(range(0, 60, 10))
    wait_until_all_is_committed(fleet)
    assert answered_ranges(fleet) == 1


def test_a_session_is_fetched_from_between_the_many_jobs_of_another(fleet):
    worker, client = fleet.start_worker(drain_timeout="1s"), fleet.client()
    gates = {name: block(client, name) for name in ("few", "many")}
    for number in range(4):
        send(client, "few", number, 300_000)
        for _ in range(5000):
            send(client, "many", 0)
    client.session().ok("1")
    assert metric(worker, "sandfleet_backlog_bytes") < MIB
    gates["few"].finish()
    assert seen(client, "few") == [0, 1, 2, 3]
    gates["many"].finish()


def test_a_job_outside_memory_is_cancelled_or_expires_and_never_runs(fleet):
    fleet.start_worker()
    client = fleet.client()
    gate = block(client, "s")
    ids = [send(client, "s", number, 300_000) for number in range(3)]
    expired = send(client, "s", 3, expires_at="2001-01-01T00:00:00Z")
    client.session().ok("1")
    assert client.call({"op": "cancel", "target": ids[1]})["status"] == "ok"
    gate.finish()
    assert [client.result(job)["status"] for job in [*ids, expired]] == ["ok", "cancelled", "ok", "expired"]
    assert seen(client, "s") == [0, 2]


def test_a_cancel_waits_longer_than_results_last_for_a_job_outside_memory(fleet):
    fleet.start_worker(result_ttl="1s")
    client = fleet.client()
    gate = block(client, "s")
    job = send(client, "s", 0, 300_000)
    client.flush()
    wait_until(lambda: f"{fleet.namespace}:deferring" in fleet.redis_keys(), "Redis to hear of the deferred job")
    cancel = client.call({"op": "cancel", "target": job})["id"]
    wait_until(lambda: f"{fleet.namespace}:job:{cancel}" not in fleet.redis_keys(), "the cancel's result to expire")
    gate.finish()
    assert (client.result(job)["status"], seen(client, "s")) == ("cancelled", [])
    wait_until(lambda: f"{fleet.namespace}:deferring" not in fleet.redis_keys(), "Redis to hear that none is left")


@pytest.mark.parametrize("sessions", [False, True], ids=["sessionless", "a session each"])
def test_a_flood_fills_most_of_the_memory_and_leaves_room_for_another_user(fleet, sessions):
    worker, client = fleet.start_worker(concurrency=1, drain_timeout="1s"), fleet.client()
    for number in range(3000):
        job = {"user": "heavy", "code": "import time; time.sleep(600)", "timeout_s": 170}
        client.send(job | ({"session": f"s{number}"} if sessions else {}), flush=False)
    # Neither needs a slot, so they show what has become a task however the slots are shared.
    assert client.call({"user": "light", "op": "close", "session": "other"})["status"] == "ok"
    assert client.call({"user": "light", "code": "1", "expires_at": "2001-01-01T00:00:00Z"})["status"] == "expired"
    assert MIB / 2 < metric(worker, "sandfleet_backlog_bytes") < MIB
    worker.kill()


def test_sessions_that_find_no_room_keep_their_order_and_sessionless_jobs_run_once(fleet):
    worker, client = fleet.start_worker(concurrency=1), fleet.client()
    slow = client.send({"code": "import time; time.sleep(600)", "timeout_s": 170, "stream": True})
    client.event(slow, "started")
    names, ids = [f"s{number}" for number in range(6)], []
    for number in range(3):
        code = f"seen = globals().get('seen', []) + [{number}] #" + "x" * 300_000
        ids += [client.send({"session": name, "code": code}) for name in [*names, None]]
    assert client.call({"user": "light", "op": "close", "session": "other"})["status"] == "ok"
    assert metric(worker, "sandfleet_backlog_bytes") < 2 * MIB
    client.send({"op": "cancel", "target": slow})
    assert [seen(client, name) for name in names] == [[0, 1, 2]] * len(names)
    wait_until_all_is_committed(fleet)
    assert [len(worker.logs("result", id=job, status="ok")) for job in ids] == [1] * len(ids)


@pytest.mark.parametrize("end", ["drained", "killed"])
def test_the_next_reader_runs_what_was_outside_memory_and_nothing_twice(fleet, end):
    first, client = fleet.start_worker(), fleet.client()
    gate = block(client, "s")
    other = client.session()
    other.ok("seen = []")
    for number in range(5):
        send(client, "s", number, 300_000)
        other.ok(f"seen.append({number})")
    if end == "killed":
        first.kill()
    else:
        first.terminate()
        first.wait_for("draining")
    assert end == "killed" or gate.finish()["status"] == "ok"
    fleet.start_worker()
    assert seen(client, other.name) == list(range(5))
    assert end == "drained" or gate.finish()["status"] == "ok"
    assert seen(client, "s") == list(range(5))
    wait_until_all_is_committed(fleet)


def test_jobs_that_retention_removed_are_logged_and_the_rest_run(fleet):
    worker, client = fleet.start_worker(), fleet.client()
    gate = block(client, "s")
    for number in range(5):
        send(client, "s", number, 300_000)
    client.session().ok("1")
    fleet.truncate_topic("jobs", {0: 3})
    gate.finish()
    assert seen(client, "s") == [2, 3, 4]
    assert sum(entry["count"] for entry in worker.logs("jobs_lost")) == 2
    assert not worker.logs("partition_replaced")
    wait_until_all_is_committed(fleet)


def test_the_records_of_a_new_topic_are_not_taken_for_those_outside_memory(fleet):
    worker, client = fleet.start_worker("-X", "session.timeout.ms=60000", lease="60s"), fleet.client()
    gate = block(client, "s")
    for _ in range(4):
        send(client, "s", -1, 300_000)
    client.session().ok("1")
    worker.freeze()  # So that it sees nothing of the deletion.
    fleet.recreate_topic("jobs")
    for number in range(6):  # As many as the old one had, so that the consumer gets none.
        send(client, "s", number)
    gate.release()
    worker.thaw()
    worker.wait_for("partition_replaced")
    assert seen(client, "s") == list(range(6))
