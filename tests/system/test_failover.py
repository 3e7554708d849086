"""Workers die, freeze, come and go, and sessions carry on."""

import shutil

import pytest

from harness.gate import Gate
from harness.machine import wait_until
from harness.monitoring import probe

LEASE = "2s"
on_bwrap = pytest.mark.parametrize("backend", ["bwrap"])
on_this_machine = pytest.mark.parametrize("backend", ["docker", "bwrap"])


def sandboxes(fleet):
    return fleet.containers() if fleet.backend == "docker" else list(fleet.bwrap_sandboxes())


def join(fleet, earlier, **options):
    """Starts a worker, and waits until the earlier one has its new share too."""
    assignments = len(earlier.logs("assigned"))
    worker = fleet.start_worker(**options)
    earlier.wait_for("assigned", assignments + 1)
    return worker


def session_on_each_partition(client):
    """Sessions with `x` set to their names, so that any reader of any partition has one."""
    found = {}
    while len(found) < 4:
        session = client.session()
        found.setdefault(session.ok(f"x = {session.name!r}").record.partition, session)
    return list(found.values())


@on_this_machine
def test_a_killed_workers_job_is_collected_whole_and_not_run_again(new_fleet, backend):
    fleet = new_fleet(backend, lease=LEASE)
    first = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    before = session.ok("import time; runs = 0")
    code = "runs += 1\nfor n in range(100): print(n, flush=True); time.sleep(0.02)\nopen('f', 'a').write('once')"
    job = session.send(code, stream=True)
    queued = session.send("runs, open('f').read()")
    client.event(job, "stdout")
    first.kill()
    second = fleet.start_worker()

    result = client.result(job)
    assert (result["status"], result["session_state"]) == ("ok", "kept")
    assert result["stdout"] == "".join(f"{n}\n" for n in range(100))
    assert [artifact["path"] for artifact in result["artifacts"]] == ["f"]
    assert (result["ran_on"]["worker"], result["ran_on"]["sandbox"]) == (second.id, before["ran_on"]["sandbox"])
    assert client.result(queued)["value"] == [1, "once"]
    assert second.logs("adopted", id=job)


@on_bwrap
def test_scaling_out_to_another_machine_hands_jobs_over(new_fleet, backend):
    fleet = new_fleet(backend, log_level="debug")
    first = fleet.start_worker()
    sessions = session_on_each_partition(fleet.client())
    second = join(fleet, first, run_dir=fleet.directory / "far")
    for session in sessions:
        result = session.ok("x")
        assert (result["value"], result["session_state"], result["ran_on"]["worker"]) == (
            session.name,
            "kept",
            first.id,
        )
    assert first.logs("handed_over", reader=second.id)

    gates = [Gate(session, after="x") for session in sessions]
    second.stop()  # The reader leaves, and the owner goes on.
    assert [gate.finish()["value"] for gate in gates] == [session.name for session in sessions]


@on_bwrap
def test_a_frozen_worker_comes_back_and_harms_nothing(new_fleet, backend):
    fleet = new_fleet(backend, lease=LEASE, sweep_interval="1s")
    first = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    gate = Gate(session, "n = 1", "n += 1")
    queued = session.send("n *= 10; n")
    first.freeze()
    second = fleet.start_worker()
    assert gate.finish()["ran_on"]["worker"] == second.id
    assert client.result(queued)["value"] == 20

    first.thaw()
    first.wait_for("fenced")
    first.wait_for("assigned", 2)
    assert session.ok("n += 1; n")["value"] == 21
    second.stop()
    again = session.ok("n")
    assert (again["value"], again["session_state"], again["ran_on"]["worker"]) == (21, "kept", first.id)
    client.replies.read_all()
    for copies in client.replies.results.values():
        assert all(copy == copies[0] for copy in copies)


@on_bwrap
def test_a_drain_finishes_and_commits_the_running_job_and_starts_no_other(new_fleet, backend):
    fleet = new_fleet(backend)
    first = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    gate = Gate(session, "n = 1", "n += 1")
    queued = session.send("n")
    first.terminate()
    first.wait_for("draining")
    assert gate.finish()["ran_on"]["worker"] == first.id
    assert first.wait() == 0

    second = fleet.start_worker()
    result = client.result(queued)
    assert (result["value"], result["session_state"], result["ran_on"]["worker"]) == (2, "kept", second.id)
    assert not second.logs("result", id=gate.id)


@on_bwrap
def test_a_job_that_outlasts_every_drain_is_adopted_each_time(new_fleet, backend):
    fleet = new_fleet(backend, drain_timeout="500ms")
    worker = fleet.start_worker()
    gate = Gate(fleet.client().session(), "n = 1", "n + 1")
    for _ in range(4):  # More than a job may kill.
        worker.stop()
        assert worker.logs("drain_incomplete", unfinished_jobs=1)
        worker = fleet.start_worker()
        worker.wait_for("adopted", id=gate.id)
    assert gate.finish()["value"] == 2


@on_bwrap
def test_a_job_that_seems_to_kill_its_workers_is_given_up(new_fleet, backend):
    fleet = new_fleet(backend, lease="1s", kafka_options="group.instance.id=only")  # Spares the session timeouts.
    worker = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    gate = Gate(session)
    for _ in range(2):
        worker.kill()
        worker = fleet.start_worker()
        worker.wait_for("adopted", id=gate.id)
    assert worker.logs("last_attempt", id=gate.id)
    worker.kill()
    fleet.start_worker()
    result = client.result(gate.id)
    assert (result["status"], result["error"]["name"]) == ("interrupted", "TooManyAttempts")
    assert session.run("1")["status"] == "session_lost"


@on_bwrap
def test_jobs_on_their_last_attempt_hold_up_no_other(new_fleet, backend):
    fleet = new_fleet(backend, lease=LEASE, kafka_options="group.instance.id=only")
    worker = fleet.start_worker()
    client = fleet.client()
    gates = [Gate(client.session(), f"n = {number}", "n") for number in range(3)]
    for death in range(2):
        for gate in gates if death else []:
            worker.wait_for("adopted", id=gate.id)
        worker.kill()
        worker = fleet.start_worker()
    first = worker.wait_for("adopted")["id"]
    assert all(worker.wait_for("last_attempt", id=gate.id) for gate in gates)

    assert client.session().ok("1 + 1")["value"] == 2
    for gate in sorted(gates, key=lambda gate: gate.id == first):  # The one that had the first turn ends last.
        result = gate.finish()
        assert (result["value"], result["ran_on"]["attempt"]) == (gates.index(gate), 1)


@on_bwrap
def test_a_worker_whose_consumer_has_failed_for_good_says_so_and_exits(new_fleet, backend):
    fleet = new_fleet(backend, kafka_options="group.instance.id=only", drain_timeout="3m")
    first = fleet.start_worker(listen="127.0.0.1:0")
    gate = Gate(fleet.client().session(), after="6 * 7")  # It keeps the worker from exiting at once.
    assert probe(first, "/health")[0] == 200
    first.expect_exit()
    fleet.start_worker(run_dir=fleet.directory / "far")  # The broker fences the first.
    first.wait_for("draining")
    assert probe(first, "/health")[0] == 503
    assert gate.finish()["value"] == 42
    assert first.wait() == 1
    assert "has failed for good" in first.output()


@on_bwrap
@pytest.mark.parametrize("cause", ["time", "store"])
def test_a_drain_that_leaves_sessions_unsaved_says_how_many_and_fails(new_fleet, backend, cause):
    fleet = new_fleet(backend)
    worker = fleet.start_worker(drain_timeout="8s" if cause == "time" else "2m")
    client = fleet.client()
    saved, stuck = client.session(), client.session()
    saved.ok("x = 1")
    if cause == "time":
        stuck.ok("import time\nclass Slow:\n    def __reduce__(self): time.sleep(100)\nslow = Slow()")
    else:
        stuck.ok("x = 2")
        shutil.rmtree(fleet.store)
        fleet.store.touch()
    worker.terminate()
    assert worker.wait() == 1
    left = worker.wait_for("drain_incomplete")["unsaved_sessions"]
    assert left == 2 - len(worker.logs("rescued")) > 0
    assert f"left {left} of the sessions" in worker.output()


@on_this_machine
def test_another_worker_reaps_a_dead_ones_sessions_and_sweeps_its_pool(new_fleet, backend):
    fleet = new_fleet(backend, lease=LEASE, sweep_interval="500ms")
    first = fleet.start_worker(pool_size=1, pool_growth=1)
    client = fleet.client()
    idle, kept = client.session(), client.session()
    kept.ok("x = 1")
    idle.ok("1", sandbox={"idle_timeout_s": 3})
    wait_until(lambda: len(sandboxes(fleet)) == 3, "the pool to fill")
    first.kill()
    second = fleet.start_worker(wait=False)
    second.wait_for("reaped", session=idle.name)
    second.wait_for("swept")
    wait_until(lambda: len(sandboxes(fleet)) == 1, "two sandboxes to go")
    assert idle.run("1")["error"]["name"] == "SessionIdle"
    assert kept.ok("x")["value"] == 1


@on_this_machine
def test_a_sandbox_ends_itself_when_the_whole_fleet_is_gone(new_fleet, backend):
    fleet = new_fleet(backend, idle_timeout="2s", guest_grace="500ms")
    worker = fleet.start_worker()
    fleet.client().session().ok("import subprocess; subprocess.Popen(['sleep', '120'])")
    worker.kill()
    assert sandboxes(fleet)
    wait_until(lambda: not sandboxes(fleet), "the sandbox to end itself")
