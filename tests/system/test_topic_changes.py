"""Producers, reply readers and the lag, when a topic vanishes for a while, is made again or is truncated.

A restarting broker with stale metadata says "unknown topic" just as one does whose topic was deleted, so these tests
delete the topic and create it again.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from harness.client import TIMEOUT_S
from harness.gateway import Gateway, answer_on
from harness.machine import ROOT, wait_until
from harness.monitoring import metric
from harness.program import Process

PROPAGATION = "topic.metadata.propagation.max.ms"
PATIENT = f"{PROPAGATION}=30000"
GAPLESS = "enable.gapless.guarantee=true"  # Makes a record that the broker refuses a fatal error of its producer.
REPLY_EXAMPLES = ROOT / "schemas/examples/reply.json"
SMALL = {"max.message.bytes": "20000"}


class PipeCaller:
    """`sandfleet submit`, or the Python client, as a process that a test can freeze."""

    def __init__(self, fleet, kind, options, wait_s):
        self.fleet, self.taken = fleet, 0
        env = {"SANDFLEET_KAFKA_OPTIONS": options}
        if kind == "submit":
            argv = ["submit", "-", f"--wait={wait_s}s", "--log-level=warn"]
            self.process = fleet.spawn(*argv, env=env, stdin=subprocess.PIPE)
        else:
            argv = [sys.executable, Path(__file__).with_name("programs") / "python_submit.py", wait_s]
            env |= fleet.env | {"PYTHONPATH": ROOT / "common/python"}
            self.process = Process(argv, fleet.directory / "python.log", env, stdin=subprocess.PIPE)
            fleet.processes.append(self.process)

    def send(self, **job):
        self.process.popen.stdin.write(json.dumps(job).encode() + b"\n")
        self.process.popen.stdin.flush()

    def result(self):
        def printed():
            self.fleet.check()
            return self.process.logs(type="result")[self.taken :]

        result = wait_until(printed, "the caller to print a result", TIMEOUT_S)[0]
        self.taken += 1
        return result

    def wait_for_failure(self, text):
        wait_until(lambda: text in self.process.output(), f"the caller to say {text!r}", TIMEOUT_S)

    def close(self):
        self.process.thaw()
        self.process.popen.stdin.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:  # A test failed with a job outstanding.
            self.process.kill()


class GatewayCaller:
    def __init__(self, fleet, options, wait_s):
        # With Redis, a gateway refuses jobs while no worker is alive, and they would never reach its producer.
        self.gateway = Gateway(fleet, env={"SANDFLEET_REDIS": None}, kafka_options=options, wait=f"{wait_s}s")
        self.process, self.connections = self.gateway.process, []

    def send(self, **job):
        self.connections.append(self.gateway.send(job, "Content-Type: application/json\r\n"))

    def result(self):
        return answer_on(self.connections.pop(0))[1]

    def wait_for_failure(self, text):
        assert text in self.result()["error"]["message"]

    def close(self):
        for connection in self.connections:
            connection.close()


@pytest.fixture
def fleet(new_fleet):
    return new_fleet("bwrap", partitions=1)


@pytest.fixture(params=["submit", "gateway", "python"])
def new_caller(request, fleet):
    callers = []

    def make(options=None, wait_s=120):
        kind = request.param
        # The Python client waits for a topic by its patience, once its own librdkafka has stopped waiting.
        options = options or (f"{PROPAGATION}=100" if kind == "python" else PATIENT)
        callers.append(
            GatewayCaller(fleet, options, wait_s) if kind == "gateway" else PipeCaller(fleet, kind, options, wait_s)
        )
        return callers[-1]

    yield make
    for caller in callers:
        caller.close()


def call(caller, code, **fields):
    caller.send(code=code, **fields)
    result = caller.result()
    assert result.get("status") == "ok", result
    return result.get("value")


def wait_for_refusal(process, topic):
    """Until the process has been told that the topic is unknown."""
    wait_until(lambda: re.search(rf"send to \S+\.{topic}: ", process.output()), f"a send to {topic} to be refused")


def test_a_reply_waits_for_a_topic_that_is_unknown_for_a_while(fleet):
    worker, client = fleet.start_worker(kafka_options=PATIENT), fleet.client()
    session = client.session()
    session.ok("x = 42")
    fleet.delete_topic("replies")
    job = session.send("x")
    wait_for_refusal(worker, "replies")
    fleet.create_topic("replies", 1)
    assert worker.logs("dead_letter") == []
    assert (client.result(job)["value"], session.ok("x + 1")["value"]) == (42, 43)
    assert client.dead.read_all() == []


def test_a_reply_whose_topic_stays_deleted_becomes_a_dead_letter(fleet):
    fleet.start_worker(kafka_options=f"{PROPAGATION}=1000")
    client = fleet.client()
    session = client.session()
    session.ok("x = 42")
    fleet.delete_topic("replies")
    session.send("x")
    letter = client.dead.wait()
    assert (letter.body["value"], b"does not exist" in letter.headers["sandfleet-reason"]) == (42, True)


def test_a_worker_replaces_a_producer_that_failed_for_good(fleet):
    fleet.create_topic("replies", 1, SMALL)
    worker, client = fleet.start_worker(kafka_options=GAPLESS), fleet.client()
    client.send({"code": "print('x' * 40_000)"})
    worker.wait_for("producer_renewed")
    assert client.run("6 * 7")["value"] == 42


def test_jobs_wait_in_order_for_a_topic_that_is_unknown_for_a_while(fleet, new_caller):
    worker, caller = fleet.start_worker(), new_caller()
    call(caller, "seen = []", session="s")
    worker.stop()
    fleet.delete_topic("jobs")
    count = 1 if isinstance(caller, GatewayCaller) else 20  # Requests on separate connections have no order.
    for number in range(count):
        caller.send(session="s", code=f"seen.append({number})")
    wait_for_refusal(caller.process, "jobs")
    fleet.create_topic("jobs", 1)
    fleet.start_worker()
    assert [caller.result().get("status") for _ in range(count)] == ["ok"] * count
    assert call(caller, "seen", session="s") == list(range(count))


def test_a_job_whose_topic_stays_deleted_fails_and_says_so(fleet, new_caller):
    worker, caller = fleet.start_worker(), new_caller(f"{PROPAGATION}=1000", wait_s=20)
    call(caller, "1")
    worker.stop()
    fleet.delete_topic("jobs")
    caller.send(code="2")
    caller.wait_for_failure("does not exist")


def test_a_caller_replaces_a_producer_that_failed_for_good(fleet, new_caller):
    fleet.create_topic("jobs", 1, SMALL)
    fleet.start_worker()
    caller = new_caller(GAPLESS)
    caller.send(code="1", stdin="x" * 40_000)
    caller.wait_for_failure("too large")
    assert call(caller, "6 * 7") == 42


@pytest.mark.parametrize("change", ["truncated", "made again", "made again and refilled"])
def test_a_caller_gets_a_result_that_was_deleted_before_it_was_read(fleet, new_caller, change):
    fleet.start_worker()
    caller, client = new_caller(), fleet.client()
    call(caller, "import time; runs = 0", session="s")
    session = client.reader("jobs").wait().body["session"]  # As the gateway has named it.
    blocker = client.send({"session": session, "code": "time.sleep(600)", "stream": True})
    client.event(blocker, "started")
    # The pause outlasts the fetch that the frozen caller has left with the broker, which would deliver the reply.
    caller.send(session="s", code="time.sleep(0.5); runs += 1; f'ran {runs}'")
    client.reader("jobs").wait(lambda record: b"runs += 1" in record.value)
    caller.process.freeze()
    client.call({"op": "cancel", "target": blocker})
    client.replies.wait(lambda record: record.body.get("value") == "ran 1")
    if change == "truncated":
        fleet.truncate_topic("replies")
    else:
        fleet.recreate_topic("replies")
    if change == "made again and refilled":  # The caller's offset is then inside the new log, so no fetch fails.
        for _ in range(20):
            client.send_raw(b"{}", topic="replies")
    caller.process.thaw()
    assert caller.result().get("value") == "ran 1"
    assert call(caller, "runs", session="s") == 1


def test_a_refusal_of_an_earlier_copy_does_not_end_a_call(fleet, new_caller):
    """The later copy may still run, so "nothing ran" would be false. The test answers in a worker's place."""
    for name in "jobs", "control", "replies":
        fleet.create_topic(name, 1)
    caller, client = new_caller(), fleet.client()
    jobs = client.reader("jobs")
    client.send_raw(b"{}", topic="replies")
    caller.send(id="j", code="1")
    jobs.wait()
    caller.process.freeze()
    fleet.recreate_topic("replies")
    caller.process.thaw()
    example = next(reply for reply in json.loads(REPLY_EXAMPLES.read_text()) if reply.get("status") == "ok")
    jobs.wait(lambda record: record.offset == 1)
    for record, status in zip(jobs.records, ("unavailable", "ok"), strict=False):
        result = example | {"id": record.body["id"], "status": status}
        client.send_raw(json.dumps(result), headers=record.headers, topic="replies")
    assert caller.result()["status"] == "ok"


def test_a_caller_follows_its_replies_topic_to_fewer_and_to_more_partitions(fleet, new_caller):
    fleet.create_topic("replies", 3)
    fleet.start_worker(kafka_options=PATIENT)
    caller = new_caller()
    assert call(caller, "0") == 0
    for partitions in 1, 4:
        fleet.recreate_topic("replies", partitions)
        assert [call(caller, f"{number}", session=f"s{number}") for number in range(4)] == [0, 1, 2, 3]


def commit(fleet, offset):
    place = TopicPartition(f"{fleet.namespace}.jobs", 0, offset)
    admin = fleet.admin()
    request = ConsumerGroupTopicPartitions(f"{fleet.namespace}.workers", [place])
    [answer] = admin.alter_consumer_group_offsets([request], request_timeout=TIMEOUT_S).values()
    assert answer.result().topic_partitions[0].error is None


def test_the_lag_counts_what_a_worker_would_read(fleet):
    fleet.create_topic("jobs", 1)
    fleet.create_topic("dead", 1)
    client = fleet.client()

    def lag():
        return json.loads(fleet.command("status", "--json").stdout)["lag"]

    for _ in range(5):
        client.send({"code": "1"})
    commit(fleet, 1)
    assert lag() == 4
    fleet.truncate_topic("jobs", {0: 3})
    assert lag() == 2

    commit(fleet, 5)
    with client.transaction():
        client.send({"code": "1"})
        assert lag() == 0
    assert lag() == 2  # The job, and the marker that ends its transaction.
    commit(fleet, 7)
    assert lag() == 0

    fleet.recreate_topic("jobs")
    commit(fleet, 7)  # As a worker does that has not yet noticed.
    for _ in range(3):
        client.send({"code": "1"})
    assert lag() == 3


def test_a_workers_lag_metric_follows_a_topic_that_is_made_again(new_fleet):
    fleet = new_fleet("bwrap", partitions=3, drain_timeout="1s")
    worker, client = fleet.start_worker(listen="127.0.0.1:0"), fleet.client()
    wait_until(lambda: metric(worker, "sandfleet_fleet_lag_records") == 0, "no lag", interval=0.5)
    fleet.recreate_topic("jobs", 1)
    client.send({"code": "import time; time.sleep(600)"})
    wait_until(lambda: metric(worker, "sandfleet_fleet_lag_records") == 1, "a lag of one", interval=0.5)
    worker.stop()  # librdkafka may never finish closing a consumer that has lost partitions.


def test_a_running_worker_reads_a_partition_that_is_added(fleet):
    never = "topic.metadata.refresh.interval.ms=3600000"  # So the consumer cannot be the one that notices.
    worker, client = fleet.start_worker("-X", never, log_level="debug"), fleet.client()
    client.session("s").ok("x = 42")
    topic, admin = f"{fleet.namespace}.jobs", fleet.admin()
    worker.wait_for("partitions_counted", topic=topic)
    admin.create_partitions([NewPartitions(topic, 2)])[topic].result(TIMEOUT_S)
    wait_until(lambda: len(admin.list_topics(topic, timeout=TIMEOUT_S).topics[topic].partitions) == 2, "the partition")
    client.forget_topic(topic)
    assert client.call({"session": "s", "code": "x"}, partition=1)["value"] == 42
    assert [entry["partitions"] for entry in worker.logs("partitions_added")] == [2]
