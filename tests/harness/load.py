"""A steady stream of jobs whose every answer is known, for tests that replace workers under it."""

import collections

from .client import unique

IN_FLIGHT = 3
STEP = "import time; time.sleep(0.02); steps.append({}); len(steps)"


class Load:
    """Keeps a few jobs in flight on each session, and one without a session, which `effects` may count."""

    def __init__(self, client, effects=None):
        self.client, self.effects = client, effects
        self.sessions, self.sessionless = [], []
        self.steps = collections.Counter()
        self.expected = {}
        self.in_flight = collections.defaultdict(list)

    def open(self, sessions):
        results = [self.client.result(job) for job in [session.send("steps = []") for session in sessions]]
        assert {result["status"] for result in results} == {"ok"}, results
        self.sessions += sessions

    def _has_room(self, session, limit):
        self.in_flight[session] = [job for job in self.in_flight[session] if not self.client.replies.results[job]]
        return len(self.in_flight[session]) < limit

    def _add(self, session, job, value):
        self.in_flight[session].append(job)
        self.expected[job] = value

    def top_up(self):
        for session in self.sessions:
            while self._has_room(session, IN_FLIGHT):
                self.steps[session] += 1
                self._add(session, session.send(STEP.format(self.steps[session]), continues=True), self.steps[session])
        if self._has_room(None, 1):
            job = {"id": unique("job"), "code": str(len(self.expected))}
            if self.effects:
                job |= {"code": self.effects.code(job["id"]) + job["code"], "sandbox": {"network": True}}
            self.sessionless.append(job["id"])
            self._add(None, self.client.send(job), len(self.expected))

    def until(self, condition, what):
        """And then until every session has been answered again."""
        self.client.replies.until(lambda: self.top_up() or condition(), what)
        before = self.steps.copy()
        moved = lambda: all(self.steps[each] > before[each] + IN_FLIGHT for each in self.sessions)  # noqa: E731
        self.client.replies.until(lambda: self.top_up() or moved(), f"the sessions to go on after {what}")

    def assert_nothing_lost_or_doubled(self):
        client = self.client
        results = {job: client.result(job) for job in self.expected}
        assert [result for job, result in results.items() if result.get("value") != self.expected[job]] == []
        for session in self.sessions:
            assert session.ok("steps")["value"] == list(range(1, self.steps[session] + 1))
        if self.effects:
            assert self.effects.counts() == dict.fromkeys(self.sessionless, 1)
        client.replies.read_all()
        assert all(copy == copies[0] for copies in client.replies.results.values() for copy in copies)
        client.audit.until(lambda: {r.body["id"] for r in client.audit.records} >= set(results), "every audit record")
        assert not client.dead.read_all()
