"""What a section is given: fleets, sizes, turns and a place for its figures."""

import contextlib
import subprocess
import time

from harness.fleet import Fleet
from harness.releases import release_prefix
from harness.servers.redis import Redis

from . import system
from .driver import PROGRAMS, Driver

PARTITIONS = 16  # The product's default.


class Bench:
    """Whatever it starts ends with the section."""

    def __init__(self, services, section, stack):
        self.services, self.stack = services, stack
        self.image = services.images["standard"]
        self.figure, self.figures, self.target = section.figure, section.figures, section.target
        self.data = section.data
        self.redis = stack.enter_context(Redis())  # Its own, so that its memory and CPU time are the section's.

    def size(self, full, quick, smoke):
        return {"full": full, "quick": quick, "smoke": smoke}[self.data["size"]]

    def keep(self, closable):
        return self.stack.enter_context(contextlib.closing(closable))

    def fleet(self, backend="docker", workers=1, **settings):
        settings = {"partitions": PARTITIONS, "redis": self.redis} | settings
        fleet = self.keep(Fleet(self.services, backend, **settings))
        for _ in range(workers):
            fleet.start_worker()
        return fleet

    def driver(self, backend="docker", **settings):
        """A load generator on a new fleet."""
        return self.keep(Driver(self.fleet(backend, **settings)))

    def driver_on_release(self, version):
        """A load generator on a new fleet of an earlier release, which has a Redis of its own."""
        fleet = self.fleet(workers=0, redis=self.stack.enter_context(Redis()))
        fleet.start_worker(prefix=release_prefix(version))
        return self.keep(Driver(fleet))

    def echo(self, sessions):
        """A load generator on the bare echo, after enough records to have the broker's code compiled."""
        fleet = self.fleet(workers=0)
        fleet.create_topic("jobs", PARTITIONS)
        for topic in ("replies", "control"):
            fleet.create_topic(topic, PARTITIONS // 4)  # As a worker makes them.
        process = subprocess.Popen([PROGRAMS / "bench_echo", fleet.kafka.brokers, fleet.namespace])
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        driver = self.keep(Driver(fleet, echo=True))
        driver.run(sessions, self.size(3000, 300, 2), in_flight=len(sessions))
        return driver

    def settle(self, limit_s=1):
        """Lets background work end, such as a pool's refill, so that the next contender does not pay for it."""
        deadline = time.monotonic() + self.size(limit_s, limit_s / 4, 0)
        while time.monotonic() < deadline and system.busy_share() > 0.15:
            pass

    def interleave(self, turns, rounds, warm_up=True, settle_s=1):
        """Calls each turn once a round, starting with another each time. Returns each one's samples, by name."""
        samples, order = {name: [] for name in turns}, list(turns)
        for number in range(-1 if warm_up else 0, rounds):
            for name in order:
                self.settle(settle_s)
                taken = turns[name]()
                if number >= 0:
                    samples[name] += taken if isinstance(taken, list) else [taken]
            order = order[1:] + order[:1]
        return samples
