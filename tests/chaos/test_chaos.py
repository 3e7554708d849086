"""The promises, on real services, under seeded faults. docs/internals/testing.md describes the two sizes."""

import contextlib
import os
import random
import time

import faults
import pytest
from checker import History, figures, violations
from workload import Workload, leftovers

from harness.machine import wait_until
from harness.servers.docker import Docker
from harness.servers.effects import Effects
from harness.servers.kafka import Kafka, KafkaCluster
from harness.servers.redis import Redis
from harness.servers.redis_groups import SentinelGroup

SIZE = os.environ.get("SFTEST_CHAOS") or "short"
SEED = int(os.environ.get("SFTEST_CHAOS_SEED") or 1)
JOBS, SESSIONS, LAPS = {"short": (600, 10, 1), "full": (10_000, 50, 2)}[SIZE]


def schedule(form, dice):
    full = SIZE == "full"
    others = {
        "plain": faults.OF_SERVICES,
        "durable": faults.OF_SANDBOXES + faults.OF_SERVICES * full,
        "replicated": [faults.lose_redis_writes] * (5 if full else 2) + [faults.kill_broker] * (2 if full else 1),
    }
    kinds = faults.OF_WORKERS + others[form]
    return dice.sample(kinds * LAPS, len(kinds) * LAPS)


def assert_sound(history, fleet):
    """On failure, shows what the workers logged beside their results, in the order of time."""
    if found := violations(history):
        entries = [(entry["time"], process.log.stem, entry) for process in fleet.processes for entry in process.logs()]
        for _, name, entry in sorted(entries, key=lambda row: row[0]):
            if entry["event"] != "result" or entry["status"] != "ok":
                print(name, *entry.values())
    assert not found, "\n".join(f"{kind}: {detail}" for kind, detail in found[:20])


@pytest.mark.timeout(3600 if SIZE == "full" else 900)
@pytest.mark.parametrize("form", ["plain", "durable", "replicated"])
def test_the_promises_hold(new_fleet, private, form):
    dice, durable, replicated = random.Random(SEED), form == "durable", form == "replicated"
    engines = [private(Docker()), private(Docker())]
    kafka = private(KafkaCluster() if replicated else Kafka(proxies=faults.ROUTES))
    # On a busy machine, a second Sentinel can follow a failover with one of its own, which the harness cannot track.
    redis = private(SentinelGroup(sentinels=1) if replicated else Redis())
    effects = private(Effects(*engines)) if replicated else None
    settings = {"durable": {"unreachable_timeout": "10s"}, "replicated": {"allow_network": True}}.get(form, {})
    fleet = new_fleet(
        "docker", kafka=kafka, redis=redis, docker=engines[0], partitions=12, sweep_interval="5s", **settings
    )
    cluster = faults.Cluster(fleet, engines, dice, private, wipes=SIZE == "full", proxied=not replicated)
    work = cluster.work = Workload(fleet.client(), dice, SESSIONS, durable, effects)
    began = time.monotonic()
    work.visit_all()
    work.wait()
    assert all(map(fleet.containers, engines)), "the sessions should start on both engines"

    plan = schedule(form, dice)
    share = -(-(JOBS - 2 * SESSIONS) // (2 * len(plan)))

    def busy():
        before = work.records
        work.send(share, slow=SESSIONS // 2)
        work.wait(before + 1)
        time.sleep(dice.uniform(0, 0.3))

    for fault in plan:
        print(f"{time.monotonic() - began:6.1f} s  {time.strftime('%T', time.gmtime())}  {fault.__name__}", flush=True)
        earlier = work.records
        with fault(cluster, busy):
            work.send(share)
        cluster.settle()
        if not work.wait(earlier + share):  # Some are still under way when the next fault comes.
            break
    if work.wait():
        if effects:  # Now, because sending a job again would hide that it had run.
            assert_sound(History.read(work.client, effects), fleet)
        work.send_refused_again()
        work.visit_all()
        work.wait()
    history = History.read(work.client, effects)
    assert_sound(history, fleet)
    assert leftovers(fleet, engines, history).keys() == {"containers", "processes", "keys"}, "the search is blind"

    work.close_all()
    work.wait()
    history = History.read(work.client)
    assert_sound(history, fleet)
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not leftovers(fleet, engines, history), "nothing to be left", timeout=120, interval=0.5)
    assert leftovers(fleet, engines, history) == {}

    seen = figures(history) | {"adopted": sum(len(process.logs("adopted")) for process in fleet.processes)}
    print(f"seed {SEED}, {len(plan)} faults, {time.monotonic() - began:.0f} s: {seen}")
    assert seen["effects"] == len(work.jobs) >= JOBS
    assert seen["workers"] > faults.WORKERS
    assert bool(seen["restored"]) == durable
