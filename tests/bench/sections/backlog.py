"""Jobs that are in Kafka before a worker starts, or before it knows of their partition."""

import time

from confluent_kafka.admin import NewPartitions

from harness.client import TIMEOUT_S
from harness.machine import wait_until

from ..contenders import check
from .scaling import tenfold


def added_partitions(bench):
    fleet = bench.fleet("bwrap", partitions=1)
    client, admin, topic = fleet.client(), fleet.admin(), f"{fleet.namespace}.jobs"
    client.session("s").ok("x = 42")

    def wait_ms(count):
        admin.create_partitions([NewPartitions(topic, count)])[topic].result(TIMEOUT_S)
        started = time.monotonic()
        wait_until(lambda: len(admin.list_topics(topic, timeout=TIMEOUT_S).topics[topic].partitions) == count, topic)
        client.forget_topic(topic)
        check(client.call({"session": "s", "code": "x"}, partition=count - 1)["value"], 42)
        return (time.monotonic() - started) * 1000

    waits = [wait_ms(2 + number) for number in range(bench.size(5, 3, 1))]
    bench.figure("A job on a partition that has just been added", waits, "ms")
    bench.target("A job on a partition that has just been added, longest wait", max(waits) / 1000, "under", 5, "s")
    fleet.processes[-1].stop()


def run(bench):
    added_partitions(bench)
    ours = bench.driver("bwrap")
    sessions = ours.open(bench.size(64, 16, 1))
    fleet = ours.fleet

    def drain(count, answers=None):
        fleet.processes[-1].stop()
        outcome = ours.run(sessions, count, backlog=answers or count, when_queued=fleet.start_worker)
        return outcome.answering_s * 1000

    tenfold(bench, "Backlog", " jobs", bench.size(5000, 1000, 2), drain, bench.size(3, 1, 1))
    count, answers = bench.size((1_000_000, 100_000), (200_000, 10_000), (20, 10))
    elapsed_ms = drain(count, answers)
    bench.figure(f"The first {answers:,} of a backlog of {count:,}", answers / elapsed_ms * 1000, "/s")
    peak = fleet.processes[-1].resident_mb(peak=True)
    bench.target(f"Worker with a backlog of {count:,} jobs, peak", peak, "under", 128, "MB")
