"""`sandfleet dev` through many jobs, half over HTTP and half over Kafka. It must get neither slower nor larger.

Its last tenth takes turns with the second tenth of another stack, so that a change in the machine affects both alike.
"""

import contextlib
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from harness.machine import wait_until
from harness.program import BINARY, Process

from .. import system
from ..contenders import check, question
from ..driver import Driver
from ..report import NOISE
from .gateway import Connection

SESSIONS = 25


class Stack:
    def __init__(self, bench):
        folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
        argv = [BINARY, "dev", "--listen=127.0.0.1:0", "--namespace=bench", "--image", bench.image.root]
        dev = bench.keep(Process([*argv, "--idle-timeout=1h", "--store", folder / "store"], folder / "dev.log"))
        wait_until(lambda: dev.check() or "Try:" in dev.output(), "the stack's addresses")
        printed = dict(re.findall(r"^  (HTTP|Kafka) +(\S+)", dev.output(), re.MULTILINE))
        fleet = SimpleNamespace(kafka=SimpleNamespace(brokers=printed["Kafka"]), namespace="bench", check=dev.check)
        self.driver = bench.keep(Driver(fleet))
        self.url, self.sessions = printed["HTTP"], self.driver.open(SESSIONS)
        # The command, its stack and Redis. A sandbox's kernel keeps the source of each cell, as it must.
        self.pids = [pid for pid in system.family(dev.pid) if system.name(pid) in (BINARY.name, "redis-server")]
        check(len(self.pids), 3)

    def post(self, jobs):
        with contextlib.ExitStack() as stack:  # The gateway would close those that are idle during another's turn.
            connections = [stack.enter_context(contextlib.closing(Connection(self.url))) for _ in self.sessions]
            for _ in range(jobs // SESSIONS):
                questions = [question() for _ in self.sessions]
                for connection, session, (code, _) in zip(connections, self.sessions, questions, strict=True):
                    connection.send(session=session, code=code)
                for connection, (_, expected) in zip(connections, questions, strict=True):
                    check(connection.result().get("stdout"), expected)

    def run(self, jobs):
        """Returns the microseconds of CPU time for each."""
        before = sum(map(system.cpu_seconds, self.pids))
        self.post(jobs // 2)
        self.driver.run(self.sessions, jobs // 2, in_flight=SESSIONS)
        return (sum(map(system.cpu_seconds, self.pids)) - before) / jobs * 1e6


def run(bench):
    tenth, rounds = bench.size((10_000, 20), (1_000, 5), (50, 1))
    old = Stack(bench)
    for _ in range(9 * rounds):
        old.run(tenth // rounds)
    young = Stack(bench)
    for _ in range(rounds):
        young.run(tenth // rounds)
    turns = {
        "CPU time for each job of the second tenth": lambda: young.run(tenth // rounds),
        "CPU time for each job of the last tenth": lambda: old.run(tenth // rounds),
    }
    early_us, late_us = bench.figures(bench.interleave(turns, rounds, warm_up=False, settle_s=0), "µs")
    early_mb = bench.figure("Memory after the second tenth (PSS)", system.pss_mb(young.pids), "MB")
    late_mb = bench.figure("Memory after the last tenth (PSS)", system.pss_mb(old.pids), "MB")
    for what, growth in ("CPU time for a job", late_us / early_us), ("memory", late_mb / early_mb):
        name = f"Embedded stack's {what}: last tenth of {10 * tenth:,} jobs against the second"
        bench.target(name, growth, "at most", NOISE)
