"""An upgrade from the first release, under load, keeps every job, session and checkpoint, and its clients go on."""

import collections
import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from harness import images
from harness.gateway import Gateway
from harness.load import Load
from harness.machine import ROOT, free_port, run, wait_until
from harness.program import BINARY, Process
from harness.releases import built_release, release_prefix
from harness.servers.effects import Effects

pytestmark = pytest.mark.timeout(1200)  # The first run builds the old release.
PROGRAMS = Path(__file__).with_name("programs")


class Callers(contextlib.ExitStack):
    """Programs that each count up in a session of their own, check every answer, and print a line for it."""

    def __init__(self, fleet):
        super().__init__()
        self.fleet, self.processes = fleet, []

    def start(self, name, *argv, **env):
        log = self.fleet.directory / f"{name}.log"
        self.processes.append(Process([*argv, name], log, self.fleet.env | env, stdin=subprocess.PIPE))
        self.callback(self.processes[-1].popen.stdin.close)
        self.callback(self.processes[-1].kill)

    def _steps(self):
        for process in self.processes:
            process.check()
        return [len(process.logs("step")) for process in self.processes]

    def go_on(self):
        before = self._steps()
        wait_until(lambda: all(now > then + 2 for now, then in zip(self._steps(), before, strict=True)), "the callers")

    def finish(self):
        for process in self.processes:
            process.popen.stdin.close()
        for process in self.processes:
            assert process.wait() == 0, process.output()[-4000:]


def test_programs_written_for_the_first_release_run_through_an_upgrade(new_fleet, private, tmp_path):
    old, prefix = built_release("0.1.0"), release_prefix("0.1.0")
    in_c, in_python = tmp_path / "counting_caller", [sys.executable, PROGRAMS / "counting_caller.py"]
    # Today's library may be a sanitized one, which only a sanitized program can load.
    options = [f"-iquote{old}/source", f"-L{old}", "-lsandfleet", "-fsanitize=address,undefined"]
    run("cc", PROGRAMS / "counting_caller.c", "-o", in_c, *options)

    fleet = new_fleet("docker", images.minimal(), drain_timeout="120s")
    old_workers = [fleet.start_worker(prefix=prefix) for _ in range(2)]
    address = f"127.0.0.1:{free_port()}"
    old_gateway = Gateway(fleet, prefix=prefix, listen=address)
    client = fleet.client()
    sleeper = client.session(sandbox={"durable": True})
    sleeper.ok("def twice(n): return 2 * n\nopen('kept', 'w').write('text')")

    callers, old_package = private(Callers(fleet)), old / "source/common/python"
    callers.start("old-python-on-kafka", *in_python, PYTHONPATH=old_package)
    callers.start("old-python-on-http", *in_python, PYTHONPATH=old_package, SANDFLEET_URL=old_gateway.url)
    callers.start("new-python", *in_python, PYTHONPATH=ROOT / "common/python")
    callers.start("old-library", in_c, LD_LIBRARY_PATH=old)
    callers.start("new-library", in_c, LD_LIBRARY_PATH=BINARY.parent)
    callers.go_on()

    for worker in old_workers:
        fleet.start_worker()
        callers.go_on()
        worker.stop()
        callers.go_on()
    old_gateway.process.stop()
    Gateway(fleet, listen=address)
    callers.go_on()
    callers.finish()

    client.replies.read_all()
    cells = [copies[0] for copies in client.replies.results.values() if copies and copies[0].get("stdout")]
    for process in callers.processes:
        own = [result for result in cells if result["session"] == process.log.stem]
        assert len({result["ran_on"]["sandbox"] for result in own}) == 1
        assert {result["ran_on"]["worker"] for result in own} - {worker.id for worker in old_workers}
    assert not client.dead.read_all()

    fleet.destroy_sandboxes()  # The only checkpoint of this session is the one that an old worker wrote.
    result = sleeper.ok("twice(open('kept').read())")
    assert (result["value"], result["session_state"]) == ("texttext", "restored")


def test_a_rolling_upgrade_from_the_first_release_loses_nothing(new_fleet, private):
    first_release = release_prefix("0.1.0")
    fleet = new_fleet("bwrap", images.minimal(), allow_network=True, drain_timeout="120s")
    client = fleet.client()
    load = Load(client, private(Effects()))

    def open_sessions(*names):
        """The names fall on one partition each, so every reader gets some. Every second session is durable."""
        load.open([client.session(name, sandbox={"durable": n % 2 == 1}) for n, name in enumerate(names)])

    def start(site, prefix=()):
        worker = fleet.start_worker(run_dir=fleet.directory / site, prefix=prefix, wait=False)
        if load.sessions:
            load.until(lambda: worker.logs("ready"), "a worker to be ready")
        worker.wait_for("ready")
        return worker

    def stop(worker):
        worker.terminate()
        load.until(lambda: not worker.alive, "an old worker to exit")
        assert worker.wait() == 0

    def workers_since(count):
        found = (client.replies.results[job] for job in list(load.expected)[count:])
        return {copies[0]["ran_on"]["worker"] for copies in found if copies and copies[0].get("ran_on")}

    old_a = start("a", first_release)
    open_sessions("s0", "s1", "s16", "s5")  # The workers that come later can only hand these over.
    old_b, new_c = start("b", first_release), start("c")
    open_sessions("s2", "s4", "s8", "s18")
    count, everyone = len(load.expected), {old_a.id, old_b.id, new_c.id}
    load.until(lambda: workers_since(count) == everyone, "old and new workers to serve together")

    start("a")  # One machine is upgraded in place, and the other is retired.
    stop(old_a)
    stop(old_b)
    start("d")

    load.assert_nothing_lost_or_doubled()
    states = collections.defaultdict(set)
    for job in load.expected:
        states[client.result(job).get("session")].add(client.result(job).get("session_state"))
    assert [states[session.name] for session in load.sessions[:4]] == [{"kept"}] * 4
    assert any("restored" in states[session.name] for session in load.sessions[4:])
    assert not [entry for worker in fleet.processes for entry in worker.logs("sandbox_lost")]


def test_what_the_first_release_would_misunderstand_is_kept_from_it(new_fleet):
    first_release = release_prefix("0.1.0")
    fleet = new_fleet("bwrap", images.minimal(), partitions=2)
    client = fleet.client()
    old = fleet.start_worker(prefix=first_release)
    early = client.session()
    early.ok("x = 1")
    new = fleet.start_worker()

    def refusal_by_new_worker(**fields):
        """The old worker rejects the fields that it does not know, so this tries sessions until the new one reads."""
        while True:
            result = client.session().job(**fields)
            if result["status"] != "rejected":
                return result["status"], result["error"]["name"]

    assert refusal_by_new_worker(code="1", collect=[]) == ("unavailable", "FleetNotUpgraded")
    assert refusal_by_new_worker(code="1", sandbox={"env": {"A": "b"}}) == ("unavailable", "FleetNotUpgraded")
    old.stop()

    assert early.run("x", collect=[])["error"]["name"] == "NotAllowed"  # Its guest would ignore the field.
    early.ok(op="fork", into=["copy"])
    assert client.session("copy").ok("x", collect=[])["value"] == 1
    fleet.start_worker(prefix=first_release).stop()  # So far, the upgrade can be rolled back.

    assert client.session().ok("import os; os.environ['A']", sandbox={"env": {"A": "b"}})["value"] == "b"
    late = fleet.start_worker(prefix=first_release, wait=False)
    late.expect_exit()
    assert late.wait() != 0 and "needs a later release" in str(late.logs())
    assert new.alive


def test_the_manuals_steps_lead_back_to_the_first_release(new_fleet, backend):
    fleet = new_fleet(backend, images.minimal(), partitions=2)
    client = fleet.client()
    new = fleet.start_worker()
    live, durable, labelled = client.session(), client.session(sandbox={"durable": True}), client.session()
    live.ok("x = 1")
    live.ok(op="fork", into=["copy"])
    durable.ok("x = 2")
    held = live.send("release() + x", tools=["release"], timeout_s=170)
    call = client.event(held, "tool_call")["call"]
    labelled.ok(op="open", labels={"team": "search"})
    redis, key = fleet.redis_client(), f"{fleet.namespace}:fleet"
    assert int(redis.hget(key, "format")) == 2

    labelled.ok(op="close")
    redis.hset(key, "format", 1)
    old = fleet.start_worker(prefix=release_prefix("0.1.0"))
    new.kill()

    client.call({"op": "tool_result", "target": held, "call": call, "value": 10})
    result = client.result(held)
    assert (result["value"], result["session_state"], result["ran_on"]["worker"]) == (11, "kept", old.id)
    assert durable.ok("x += 1")["session_state"] == "kept"
    fleet.destroy_sandboxes()
    assert (durable.ok("x")["value"], client.session("copy").ok("x")["value"]) == (3, 1)
