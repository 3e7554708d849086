"""An offset names no record across a topic that is created again, cut short or written in transactions."""

import json
import shutil
import time

import confluent_kafka
import pytest

from harness.gate import Gate
from harness.machine import wait_until
from harness.servers.kafka import Kafka

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])
COUNT = "n = globals().get('n', 0) + 1; n"


def send(client, session, count, **record):
    ids = [client.send({"session": session, "code": COUNT}, flush=False, **record) for _ in range(count)]
    client.flush()
    return ids


def values(client, ids):
    return [client.result(job)["value"] for job in ids]


def counted(first, last):
    return list(range(first, last + 1))


def group(fleet):
    config = {"bootstrap.servers": fleet.kafka.brokers, "group.id": f"{fleet.namespace}.workers"}
    return confluent_kafka.Consumer(config), confluent_kafka.TopicPartition(f"{fleet.namespace}.jobs", 0)


def wait_until_all_is_committed(fleet):
    consumer, partition = group(fleet)
    end = fleet.offsets("jobs")[0]
    wait_until(lambda: consumer.committed([partition], timeout=60)[0].offset == end, f"a commit of {end}")
    consumer.close()


def commit(fleet, offset):
    consumer, partition = group(fleet)
    partition.offset = offset
    consumer.commit(offsets=[partition], asynchronous=False)
    consumer.close()


@pytest.mark.parametrize("later", [10, 45, 120], ids=["fewer", "as many", "more"])
def test_no_job_is_skipped_when_the_topic_is_created_again_under_a_worker(new_fleet, backend, later):
    fleet = new_fleet(backend, partitions=1)
    worker = fleet.start_worker("-X", "session.timeout.ms=60000")
    client = fleet.client()
    assert values(client, send(client, "s", 45)) == counted(1, 45)
    wait_until_all_is_committed(fleet)
    worker.freeze()  # So that it sees nothing of the deletion.
    fleet.recreate_topic("jobs")
    ids = send(client, "s", later)
    worker.thaw()
    assert values(client, ids) == counted(46, 45 + later)
    assert worker.logs("partition_replaced", topic="jobs", partition=0, restart_at=0)
    wait_until_all_is_committed(fleet)


@pytest.mark.parametrize("stamps", ["one ahead", "all equal"])
def test_no_job_is_skipped_when_the_topic_is_created_again_between_two_workers(new_fleet, backend, stamps):
    fleet = new_fleet(backend, partitions=1)
    worker = fleet.start_worker()
    client = fleet.client()
    ahead = {"time_ms": int(time.time() + 50 * 60) * 1000}
    others = ahead if stamps == "all equal" else {}
    assert values(client, send(client, "s", 1, **ahead) + send(client, "s", 30, **others)) == counted(1, 31)
    worker.stop()
    fleet.recreate_topic("jobs")
    ids = send(client, "s", 40, **others)
    commit(fleet, 31)  # As if the last commit had arrived late.
    fleet.start_worker()
    assert values(client, ids) == counted(32, 71)


def test_jobs_that_were_read_are_answered_though_their_topic_is_deleted(new_fleet, backend):
    fleet = new_fleet(backend, partitions=1)
    worker = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    gate = Gate(session, after=COUNT)
    queued = session.send(COUNT)
    client.session().ok("1")  # It is behind that one in the partition.
    fleet.recreate_topic("jobs")
    assert values(client, send(client, "other", 5)) == counted(1, 5)
    worker.wait_for("partition_replaced")
    wait_until_all_is_committed(fleet)
    later = session.send(COUNT)
    assert [gate.finish()["value"], *values(client, [queued, later])] == [1, 2, 3]


def test_a_cancel_is_not_skipped_when_the_control_topic_is_created_again(new_fleet, backend):
    fleet = new_fleet(backend, partitions=1)
    fleet.start_worker()
    client = fleet.client()
    client.call({"op": "cancel", "target": "nothing"})
    gate = Gate(client.session())
    fleet.recreate_topic("control")
    client.send({"op": "cancel", "target": gate.id})
    assert client.result(gate.id)["status"] == "cancelled"


def test_a_partition_that_loses_its_newest_records_is_read_again_only_from_there(new_fleet, private, backend, tmp_path):
    kafka = private(Kafka())
    fleet = new_fleet(backend, kafka=kafka, partitions=1)
    worker = fleet.start_worker()
    client = fleet.client()
    kept = []
    for _ in range(4):  # Each round leaves an anchor.
        kept += values(client, send(client, "s", 5))
        wait_until_all_is_committed(fleet)
    kafka.stop()
    (partition,) = kafka.directory.rglob(f"{fleet.namespace}.jobs-0")
    shutil.copytree(partition, tmp_path / "backup")
    kafka.start()
    assert kept + values(client, send(client, "s", 10)) == counted(1, 30)
    wait_until_all_is_committed(fleet)
    worker.stop()
    with fleet.redis_client() as redis:  # As if the results had expired: a job that is offered again would now run.
        redis.delete(*redis.keys(f"{fleet.namespace}:job:*"))

    kafka.stop()
    shutil.rmtree(partition)
    shutil.copytree(tmp_path / "backup", partition)
    kafka.start()
    client.forget_topic(f"{fleet.namespace}.jobs")
    ids = send(client, "s", 15)
    worker = fleet.start_worker()
    assert values(client, ids) == counted(31, 45)
    assert worker.wait_for("partition_replaced")["restart_at"] == 20


def test_retention_is_not_taken_for_a_new_topic(new_fleet, backend):
    fleet = new_fleet(backend, partitions=1)
    first = fleet.start_worker()
    client = fleet.client()
    assert values(client, send(client, "s", 5)) == counted(1, 5)
    first.stop()
    fleet.truncate_topic("jobs")
    second = fleet.start_worker()
    assert values(client, send(client, "s", 5)) == counted(6, 10)
    wait_until_all_is_committed(fleet)
    assert not second.logs("partition_replaced")


def test_records_that_an_operator_skipped_do_not_count_as_answered(new_fleet, backend):
    fleet = new_fleet(backend, partitions=1)
    fleet.start_worker().stop()
    client = fleet.client()
    skipped = send(client, "skipped", 3)
    commit(fleet, 3)
    worker = fleet.start_worker()
    assert values(client, send(client, "s", 2)) == [1, 2]
    worker.stop()
    assert not any(worker.logs("result", id=job) for job in skipped)
    commit(fleet, 0)
    worker = fleet.start_worker()
    assert values(client, skipped + send(client, "s", 1)) == [1, 2, 3, 3]
    assert len(worker.logs("result")) <= 4


def test_the_commit_passes_markers_and_aborted_records(new_fleet, backend):
    fleet = new_fleet(backend, partitions=1)
    worker = fleet.start_worker()
    client = fleet.client()
    with client.transaction():
        ids = send(client, "s", 3)
    with client.transaction(commit=False):
        send(client, "s", 3)
    assert values(client, ids) == [1, 2, 3]
    wait_until_all_is_committed(fleet)
    assert json.loads(fleet.command("status", "--json").stdout)["lag"] == 0

    worker.stop()
    worker = fleet.start_worker()
    with client.transaction():
        ids = send(client, "s", 1)
    assert values(client, ids) == [4]
    wait_until_all_is_committed(fleet)
    assert not worker.logs("partition_replaced")
