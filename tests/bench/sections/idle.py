"""Thousands of idle Bubblewrap sessions on one worker, and the drain that saves them all."""

import subprocess
import time

from .. import system
from ..contenders import check
from ..driver import CELL, names

OPENING_SHARE, DRAIN_SHARE = 0.7, 0.8  # Of the machine's memory, at which each stops. A save adds a tenth to a session.
BATCH, BATCH_MB = 100, 400  # Sessions that are opened between two looks at that, and the most that they can take.
SAMPLE = 50
DRAIN_BASE_S, DRAIN_EACH_S = 5, 0.004  # The rule of docs/operating/capacity.md.


def has_memory(share, more_mb=0):
    used_mb, total_mb = system.memory_mb()
    return used_mb + more_mb < share * total_mb


def open_sessions(ours, count):
    """Session number N, counted from 1, holds x = N."""
    sessions = []
    while len(sessions) < count and has_memory(OPENING_SHARE, BATCH_MB):
        batch = names(min(BATCH, count - len(sessions)))
        ours.run(batch, len(batch), "x = {n}\nprint(x + 1)", in_flight=min(len(batch), 4))
        sessions += batch
    return sessions


def drain(worker):
    """Returns the seconds that it took, and the most memory that the machine used."""
    began, peak_mb = time.monotonic(), 0
    worker.terminate()
    while True:
        peak_mb = max(peak_mb, system.memory_mb()[0])
        try:
            worker.wait(timeout=0.1)
            return time.monotonic() - began, peak_mb
        except subprocess.TimeoutExpired:
            if not has_memory(DRAIN_SHARE):
                raise RuntimeError(f"the drain was stopped at {DRAIN_SHARE:.0%} of the machine's memory") from None


def count_saved(fleet, sessions):
    with fleet.redis_client() as redis, redis.pipeline(transaction=False) as questions:
        for name in sessions:
            questions.hexists(f"{fleet.redis.key_prefix(fleet.namespace)}session:{name}", "checkpoint")
        return sum(questions.execute())


def run(bench):
    wanted, idle_s = bench.size((5000, 30), (300, 3), (3, 0.1))
    ours = bench.driver("bwrap", max_sandboxes=wanted + 100, idle_timeout="30m", drain_timeout="5m")
    fleet, worker = ours.fleet, ours.fleet.processes[0]
    bench.stack.callback(worker.kill)  # After an error or an interrupt, it must not spend time on a drain.
    empty_mb = system.memory_mb()[0]
    sessions = open_sessions(ours, wanted)
    count = len(sessions)
    bench.target("Idle Bubblewrap sessions on one worker", count, "at least", wanted, "sessions")
    bench.figure(
        "The machine's memory for each, the kernel's included", (system.memory_mb()[0] - empty_mb) / count, "MB"
    )

    before = system.cpu_seconds(worker.pid)
    time.sleep(idle_s)
    bench.figure("Their idle worker's share of a core", (system.cpu_seconds(worker.pid) - before) / idle_s * 100, "%")
    bench.target(f"Worker with {count:,} sessions, peak", worker.resident_mb(peak=True), "under", 128, "MB")

    idle_mb = system.memory_mb()[0]
    seconds, peak_mb = drain(worker)
    bench.target("Of those, saved by a drain", count_saved(fleet, sessions), "at least", count, "sessions")
    check(worker.popen.returncode, 0)
    bench.target(f"Drain of {count:,} sessions", seconds, "under", DRAIN_BASE_S + DRAIN_EACH_S * count, "s")
    bench.figure("The machine's memory that the drain adds for each", (peak_mb - idle_mb) / count, "MB")

    fleet.destroy_sandboxes()
    fleet.start_worker(run_dir=fleet.directory / "elsewhere")
    restores = []
    for index in range(count - 1, -1, -max(count // SAMPLE, 1)):
        code = f"assert x == {index + 1}\n{CELL}"
        restores += ours.run([sessions[index]], 1, code, expect={"session_state": "restored"}).ms
    bench.figure("First cell of a saved session, on another worker", restores, "ms")
