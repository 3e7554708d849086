"""Judges a run from its topics, and from the effects that were seen outside the sandboxes.

It knows what a job of the workload does, and nothing of the faults.

Each record has a `serial` header, which its result carries back. So results are matched to records, not only to ids.
"""

import collections
import zlib
from dataclasses import dataclass

NOTHING_RAN = {"rejected", "expired", "unavailable", "session_lost"}
# The counter lives in the interpreter and the log on the disk, so the value shows both histories.
CELL = """\
import time, zlib
counter = globals().get("counter", 0) + 1
time.sleep({pause_s})
with open("log", "a") as log:
    log.write("{id}\\n")
del log
time.sleep({pause_s})
[counter, open("log").read().count("\\n"), zlib.crc32(open("log", "rb").read())]
"""


@dataclass
class History:
    """Lists of (serial, body). Jobs are in partition order. `outside` counts each id's effects, if any were watched."""

    jobs: list
    results: list
    dead: int
    outside: dict | None = None

    @classmethod
    def read(cls, client, effects=None):
        def entries(name):
            # One producer sends them all, so this is each partition's order, in an earlier topic too.
            records = sorted(client.reader(name).read_all(), key=lambda record: int(record.headers["serial"]))
            return [(record.headers["serial"], record.body) for record in records]

        return cls(entries("jobs"), entries("replies"), len(client.dead.read_all()), effects and effects.counts())


class _Session:
    """What the jobs so far must have left."""

    def __init__(self):
        self.count, self.checksum, self.sandbox = 0, 0, None

    def judge(self, job, result):
        first, sandbox = self.sandbox is None, self.sandbox
        self.count += 1
        self.checksum = zlib.crc32(f"{job['id']}\n".encode(), self.checksum)
        self.sandbox = result["ran_on"]["sandbox"]
        state, (counter, lines, checksum) = result["session_state"], result["value"]
        if not first and (state not in ("kept", "restored") or min(counter, lines) == 1):
            return "blank", f"found {result['value']} and said {state}"
        if max(counter, lines) > self.count:
            return "doubled", f"{result['value']} after {self.count} jobs"
        if [counter, lines, checksum] != [self.count, self.count, self.checksum]:
            return "out of order", f"{result['value']}, and not {[self.count, self.count, self.checksum]}"
        if state != ("new" if first else "kept" if sandbox == self.sandbox else "restored") or result.get("lost"):
            return "misreported", f"{state} from {sandbox} to {self.sandbox}, without {result.get('lost')}"
        return None


def _outside_violations(history, firsts):
    """`firsts` has the result of each id that is said to have run."""
    statuses = collections.defaultdict(set)
    for _, result in history.results:
        statuses[result["id"]].add(result["status"])
    for name in sorted({job["id"] for _, job in history.jobs if "code" in job}):
        count = history.outside.get(name, 0)
        if count > 1:
            yield "doubled outside", f"{name}: {count} effects"
        elif count and statuses[name] and statuses[name] <= NOTHING_RAN:
            yield "ran unreported", f"{name}: had its effect, and got only {sorted(statuses[name])}"
        elif not count and name in firsts:
            yield "no effect", f"{name}: is said to have run"


def violations(history):
    """A list of (kind, detail). After a session's first wrong value, its later values are not judged."""
    found = [("dead letter", f"{history.dead} records")] if history.dead else []
    copies = collections.defaultdict(list)
    for serial, result in history.results:
        copies[serial].append(result)
    found += [("unasked", serial) for serial in copies.keys() - {serial for serial, _ in history.jobs}]
    sessions, firsts, spoiled = collections.defaultdict(_Session), {}, set()
    for serial, job in history.jobs:
        name, problem = job["session"], None
        result, *others = copies[serial] or [None]
        if result is None or result["id"] != job["id"]:
            problem = "no result", f"record {serial}"
            spoiled.add(name)
        elif any(other != result for other in others):
            problem = "copies differ", copies[serial]
        elif job["id"] in firsts and result != firsts[job["id"]]:
            problem = "repeat differs", [firsts[job["id"]], result]
        elif result["status"] not in ("ok", "unavailable") or result.get("checkpoint_error"):
            problem = "lost", result
        if result and result["status"] == "ok" and job["id"] not in firsts:
            firsts[job["id"]] = result
            if "code" in job and name not in spoiled and (wrong := sessions[name].judge(job, result)):
                found.append((wrong[0], f"{job['id']}: {wrong[1]}"))
                spoiled.add(name)
        if problem:
            found.append((problem[0], f"{job['id']}: {problem[1]}"))
    return found if history.outside is None else found + list(_outside_violations(history, firsts))


def figures(history):
    results = dict(history.results).values()
    effects = {result["id"]: result for result in results if result["status"] == "ok" and result.get("value")}.values()
    return {
        "records": len(history.jobs),
        "results": len(history.results),
        "effects": len(effects),
        "unavailable": sum(result["status"] == "unavailable" for result in results),
        "restored": sum(result["session_state"] == "restored" for result in effects),
        "ran again": sum(result["ran_on"]["attempt"] > 1 for result in effects),
        "workers": len({result["ran_on"]["worker"] for result in effects}),
    }
