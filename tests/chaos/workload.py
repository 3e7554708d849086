"""Seeded jobs for the checker to judge, and a search for what they leave behind."""

import contextlib
import re
from pathlib import Path

from checker import CELL

REPEAT_CHANCE = 0.03


class Workload:
    def __init__(self, client, dice, sessions, durable=False, effects=None):
        """With `effects`, each job has one outside its sandbox, and every second session is durable."""
        self.client, self.dice, self.effects = client, dice, effects
        self.sessions = [f"s{number}" for number in range(sessions)]
        self.fields = {"sandbox": {"durable": durable}, "timeout_s": 600}
        self.jobs = []
        self.records = 0

    def produce(self, job):
        """Does not wait, as Kafka may be down."""
        self.records += 1
        self.client.send(job, headers={"serial": str(self.records)}, flush=False)

    def add(self, session, pause_s=0):
        name = f"{session}-{len(self.jobs)}"
        job = {"id": name, "session": session, "code": CELL.format(id=name, pause_s=pause_s)} | self.fields
        if self.effects:
            job["code"] = self.effects.code(name) + job["code"]
            job["sandbox"] = {"network": True, "durable": self.sessions.index(session) % 2 == 1}
        self.jobs.append(job)
        self.produce(job)

    def send(self, count, slow=0):
        """The first `slow` last long enough to be running when a fault comes. Now and then an id is sent again."""
        for number in range(count):
            pause_s = round(self.dice.uniform(0.5, 1.5), 2) if number < slow else self.dice.choice([0, 0, 0, 0.02])
            self.add(self.dice.choice(self.sessions), pause_s)
            if self.dice.random() < REPEAT_CHANCE:
                self.produce(self.dice.choice(self.jobs[-200:]))

    def send_in_transactions(self, count):
        """Between two that commit, one is aborted. Its jobs must not run, and have no serial of a record."""
        self.client.flush()
        with self.client.transaction():
            self.send(count // 2)
        with self.client.transaction(commit=False):
            for session in self.sessions:
                job = {"session": session, "code": CELL.format(id="aborted", pause_s=0)} | self.fields
                self.client.send(job, headers={"serial": "0"}, flush=False)
        with self.client.transaction():
            self.send(count - count // 2)

    def visit_all(self):
        for session in self.sessions:
            self.add(session)

    def send_refused_again(self):
        """As a caller does after `unavailable`, which an engine's outage rightly causes."""
        for job in self.jobs:
            if all(result["status"] == "unavailable" for result in self.client.replies.results[job["id"]]):
                self.produce(job)

    def close_all(self):
        for session in self.sessions:
            self.produce({"id": f"{session}-close", "session": session, "op": "close"})

    def wait(self, records=None, timeout=240):
        """Until so many records, by default all, have a result. It gives up silently: that is for the checker."""
        replies = self.client.replies
        self.client.flush()
        with contextlib.suppress(TimeoutError):
            wanted = self.records if records is None else records
            return replies.until(
                lambda: len({record.headers["serial"] for record in replies.records}) >= wanted, "results", timeout
            )
        return False


def leftovers(fleet, engines, history):
    """Maps each kind of thing that is left to a list of them."""
    sandboxes = {result["ran_on"].get("sandbox") for _, result in history.results if result.get("ran_on")}
    processes = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            named = re.search(r"--socket\0([^\0]+)", file.read_text(errors="replace"))
            processes += [file.parent.name] if named and named[1] in sandboxes else []
    found = {
        "containers": [container for engine in engines for container in fleet.containers(engine)],
        "processes": processes,
        "keys": [key for key in fleet.redis_keys() if re.search(r":(session:|site:|doomed:|(idle|sandboxes)$)", key)],
    }
    return {kind: things for kind, things in found.items() if things}
