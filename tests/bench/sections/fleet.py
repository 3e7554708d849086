"""Workers as one fleet: bursts under skewed keys, a light user beside a flood, and another worker's sandbox."""

import math
import time

from harness import images
from harness.machine import wait_until

from ..contenders import check
from ..driver import Driver, names

SLEEP = {"op": "command", "argv": ["sleep", "1"]}


def machines(bench, count, **settings):
    """A fleet whose workers do not reach each other's sandboxes."""
    fleet = bench.fleet("bwrap", workers=0, image=images.minimal(), **settings)
    workers = [fleet.start_worker(run_dir=fleet.directory / f"machine{n}", wait=False) for n in range(count)]
    for worker in workers:
        worker.wait_for("ready")
    return fleet


def burst_s(client, count, key):
    """By the records' own timestamps, so that the reader's polling does not count."""
    started_ms = time.time() * 1000
    jobs = [client.send(SLEEP, key=key, flush=False) for _ in range(count)]
    client.flush()
    results = [client.result(job) for job in jobs]
    check({result["status"] for result in results}, {"ok"})
    return (max(result.record.time_ms for result in results) - started_ms) / 1000


def bursts(bench, workers, partitions, slots, limit):
    fleet = machines(bench, workers, partitions=partitions, concurrency=slots)
    client, count = fleet.client(), workers * slots * bench.size(8, 4, 1)
    burst_s(client, workers * slots, None)
    turns = {
        f"{count} one-second jobs on {workers} workers, {name}": lambda key=key: burst_s(client, count, key)
        for name, key in (("no key", None), ("one key", "one"))
    }
    slowest = max(bench.figures(bench.interleave(turns, bench.size(3, 1, 1), warm_up=False), "s"))
    ideal = math.ceil(count / (workers * slots))
    bench.target(f"A burst on {workers} workers: time against the ideal", slowest / ideal, "at most", limit)
    fleet.close()


def light_user(bench):
    fleet = machines(bench, bench.size(3, 3, 1), partitions=1, concurrency=4)
    client, samples = fleet.client(), bench.size(15, 5, 1)
    flood = [client.send(SLEEP | {"user": "heavy"}, flush=False) for _ in range(24 * samples)]
    client.result(flood[0])
    waits = []
    for _ in range(samples):
        result = client.call({"op": "command", "argv": ["true"], "user": "light"})
        waits.append(result["metrics"]["queued_ms"] / 1000)
        time.sleep(0.37)  # Out of step with the flood.
    check(bool(client.replies.results[flood[-1]]) and samples > 1, False)
    wait = bench.figure("A light user's wait beside a flood of one-second jobs", waits, "s")
    bench.target("A light user's wait beside a flood: against one job's length", wait, "at most", 1)
    fleet.close()


def handed_over(bench):
    """The reader has room for one sandbox, so the second session is on the other worker."""
    fleet = machines(bench, 2, partitions=1, max_sandboxes=1)
    client, ours, sessions = fleet.client(), bench.keep(Driver(fleet)), names(2)
    ran_on = [client.session(name).ok("1")["ran_on"]["worker"] for name in sessions]
    reader = wait_until(lambda: next((w.id for w in fleet.processes if len(w.logs("result")) == 2), None), "a reader")
    check(sorted(worker == reader for worker in ran_on), [False, True])
    near, far = sessions if ran_on[0] == reader else reversed(sessions)
    count = bench.size(300, 100, 2)
    turns = {
        "Warm cell, on its reader's sandbox": ours.cells([near], count),
        "Warm cell, on another worker's": ours.cells([far], count),
    }
    own, other = bench.figures(bench.interleave(turns, bench.size(10, 3, 1), settle_s=0), "ms")
    bench.target("Warm cell on another worker's sandbox: time against the reader's own", other / own, "at most", 1.4)


def run(bench):
    bursts(bench, bench.size(3, 3, 2), 16, bench.size(4, 4, 1), 1.15)
    bursts(bench, bench.size(12, 12, 3), 4, bench.size(2, 2, 1), 1.25)
    light_user(bench)
    handed_over(bench)
