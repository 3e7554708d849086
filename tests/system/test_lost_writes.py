"""Redis loses its last writes, and the guests' journals make up for them."""

import pytest

from harness.client import outcome, unique
from harness.gate import Gate
from harness.machine import wait_until
from harness.releases import release_prefix
from harness.servers.proxy import Proxy
from harness.servers.redis import Redis
from harness.servers.redis_groups import SentinelGroup

COUNT = "n = globals().get('n', 0) + 1; n"
DURABLE = {"sandbox": {"durable": True}}


class ForgetfulRedis(Redis):
    """It keeps only what it had at the last `save`."""

    def __init__(self):
        super().__init__(settings={"appendonly": "no"})

    def save(self):
        self.ask("SAVE")

    def go_back(self):
        self.restart(kill=True)


@pytest.fixture
def redis(private):
    return private(ForgetfulRedis())


def send(session, code=COUNT, **fields):
    """Runs a job, and returns it in a form that can be sent again, with its result."""
    job = {"id": unique("job"), "session": session.name, "code": code, **session.defaults, **fields}
    return job, session.client.call(job)


def wait_until_noted(fleet):
    """Until Redis has the note of every reply."""
    wait_until(lambda: not [key for key in fleet.redis_keys() if ":pins:" in key], "the replies to be noted")


def test_sessions_outlive_lost_jobs_and_a_resent_id_gets_its_first_result(new_fleet, backend, redis):
    fleet = new_fleet(backend, redis=redis, lease="2s", sweep_interval="200ms")
    worker = fleet.start_worker()
    client = fleet.client()
    known, unknown, forked = client.session(), client.session(), client.session()
    known.ok(COUNT)
    redis.save()
    sent = [send(known), send(known, "print('x' * 50000); " + COUNT), send(unknown, user="ann")]
    known.ok(op="fork", into=[forked.name])
    gate = Gate(client.session(), COUNT, "n")
    redis.go_back()

    assert [client.call(job) for job, _ in sent] == [result for _, result in sent]
    assert gate.finish()["value"] == 1
    after = [known.ok(COUNT), unknown.ok(COUNT, continues=True, user="ann"), forked.ok(COUNT, continues=True)]
    assert [(result["value"], result["session_state"]) for result in after] == [
        (4, "kept"),
        (2, "kept"),
        (4, "restored"),
    ]
    assert [entry.get("value") for entry in known.ok(op="history")["value"]] == [1, 2, 3, None, 4]
    assert outcome(unknown.run("n", user="bob")) == ("rejected", "WrongUser")
    assert worker.logs("redis_changed")
    assert {known.name, unknown.name} <= {entry["session"] for entry in worker.logs("recovered")}


@pytest.mark.parametrize("backend", ["docker", "bwrap"])
def test_the_worker_may_die_with_redis(new_fleet, backend, redis):
    fleet = new_fleet(backend, redis=redis, lease="2s")
    first = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    redis.save()
    job, result = send(session)
    gate = Gate(session, COUNT, "n")
    queued = session.send(COUNT, continues=True)
    first.kill()
    redis.go_back()
    fleet.start_worker()

    assert gate.finish()["value"] == 2
    assert client.result(queued)["value"] == 3
    client.replies.read_all()
    assert all(copy == result for copy in client.replies.results[job["id"]])
    assert client.call(job) == result


def test_a_replica_that_lags_is_promoted(new_fleet, private):
    group = private(SentinelGroup(replicas=1, sentinels=1))
    fleet = new_fleet("bwrap", redis=group, lease="3s")
    worker = fleet.start_worker()
    client = fleet.client()
    old, new = client.session(), client.session()
    old.ok(COUNT)
    group.stall_replication()
    sent = [send(old), send(new)]
    group.fail_over(rejoin=False)

    assert [client.call(job) for job, _ in sent] == [result for _, result in sent]
    assert [old.ok(COUNT)["value"], new.ok(COUNT, continues=True)["value"]] == [3, 2]
    assert {old.name, new.name} == {entry["session"] for entry in worker.logs("recovered")}


def test_a_redis_that_comes_back_empty_learns_its_sessions_again(new_fleet, redis):
    fleet = new_fleet("bwrap", redis=redis, lease="2s", sweep_interval="200ms")
    fleet.start_worker()
    session = fleet.client().session()
    job, result = send(session)
    redis.go_back()
    assert session.ok(COUNT, continues=True)["value"] == 2
    assert session.client.call(job) == result
    session.ok(op="close")
    assert not fleet.bwrap_sandboxes()


def test_a_result_that_the_journal_has_dropped_still_says_that_the_job_ran(new_fleet, redis):
    fleet = new_fleet("bwrap", redis=redis, lease="2s")
    fleet.start_worker()
    session = fleet.client().session()
    redis.save()
    sent = [send(session, "print('x' * 15000); " + COUNT) for _ in range(40)]
    redis.go_back()
    assert outcome(session.client.call(sent[0][0])) == ("interrupted", "ResultLost")
    assert session.client.call(sent[-1][0]) == sent[-1][1]
    assert session.ok("n")["value"] == 40


def test_a_durable_session_gets_its_latest_checkpoint_back_or_else_the_one_that_redis_names(new_fleet, redis):
    fleet = new_fleet("bwrap", redis=redis, lease="5s")
    fleet.start_worker()
    client = fleet.client()
    gone = client.session(**DURABLE)
    gone.ok(COUNT)
    wait_until_noted(fleet)
    redis.save()
    gone.ok(COUNT)
    fleet.destroy_sandboxes()
    alive = client.session(**DURABLE)
    alive.ok(COUNT)
    alive.ok(COUNT)
    redis.go_back()

    assert gone.ok("n")["value"] == 1
    assert alive.ok(op="list_files")["session_state"] == "kept"
    fleet.destroy_sandboxes()
    result = alive.ok("n")
    assert (result["value"], result["session_state"]) == (2, "restored")


def test_a_job_is_not_said_to_have_been_refused_while_its_sandbox_is_out_of_reach(new_fleet, redis):
    fleet = new_fleet("bwrap", redis=redis, lease="2s", unreachable_timeout="3s")
    first = fleet.start_worker()
    session = fleet.client().session()
    session.ok(COUNT)
    redis.save()
    job, result = send(session)
    wait_until_noted(fleet)
    first.stop()
    redis.go_back()
    far = fleet.start_worker(run_dir=fleet.directory / "far")
    assert outcome(session.client.call(job)) == ("interrupted", "SandboxUnreachable")

    far.stop()
    fleet.start_worker()
    assert session.client.call(job) == result
    assert session.ok("n")["value"] == 2


def test_a_claim_whose_refusal_was_lost_does_not_cost_the_session(new_fleet, private, services, redis):
    engine = private(Proxy(services.docker.socket))
    fleet = new_fleet("docker", redis=redis, lease="2s", unreachable_timeout="5s", docker_direct=False)
    first = fleet.start_worker(env={"DOCKER_HOST": f"tcp://{engine.address}"})
    client = fleet.client()
    session = client.session()
    session.ok(COUNT)
    first.kill()
    fleet.start_worker(env={"DOCKER_HOST": f"tcp://{engine.address}"})  # It has no link, so the job is never sent.
    engine.cut()
    job = session.send(COUNT)
    wait_until(lambda: redis.ask("HGET", f"{fleet.namespace}:session:{session.name}", "job") == job, "the claim")
    redis.save()
    assert outcome(client.result(job)) == ("unavailable", "SandboxUnreachable")
    engine.restore()
    redis.go_back()
    result = session.ok(COUNT)
    assert (result["value"], result["session_state"]) == (2, "kept")


@pytest.mark.timeout(1200)  # Its first run builds the old release.
def test_a_guest_of_the_first_release_is_kept_unless_it_is_ahead(new_fleet, redis):
    fleet = new_fleet("bwrap", redis=redis, lease="2s", unreachable_timeout="10m")  # No survey may end by that.
    old = fleet.start_worker(prefix=release_prefix("0.1.0"))
    client = fleet.client()
    quiet, ahead = client.session(), client.session()
    quiet.ok(COUNT)
    ahead.ok(COUNT)
    fleet.start_worker()
    old.stop()
    redis.save()
    ahead.ok(COUNT)
    redis.go_back()
    assert quiet.ok(COUNT)["value"] == 2
    assert ahead.run(COUNT)["error"]["name"] == "StateMismatch"
    assert client.run("6 * 7")["value"] == 42
