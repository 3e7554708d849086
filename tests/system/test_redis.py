"""Workers, the gateway and the commands on a Redis that has replicas, is under Sentinel or is a cluster."""

import itertools

import pytest

from harness.gate import Gate
from harness.gateway import Gateway
from harness.machine import free_port, wait_until
from harness.monitoring import probe
from harness.servers.redis import Redis, Valkey
from harness.servers.redis_groups import Cluster, Sentinel, SentinelGroup

KINDS = pytest.mark.parametrize("kind", [Redis, Valkey])


def counter(client):
    session = client.session()
    session.ok("n = 0")
    return session


def count(session):
    result = session.ok("n += 1; n")
    assert result["session_state"] == "kept"
    return result["value"]


def calls(server, command):
    return server.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def listed(gateway):
    with gateway.http() as http:
        response = http.get("/v1/sessions")
    assert response.status_code == 200, response.text
    return [each["session"] for each in response.json()["sessions"]]


def status(fleet):
    done = fleet.command("status", "--json")
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_subscribed(fleet, worker):
    """The scripts publish under the prefix of the keys."""
    common = fleet.redis.key_prefix(fleet.namespace) + "mail"
    server = fleet.redis.primary(fleet.namespace)
    wait_until(lambda: {common, f"{common}:{worker.id}"} <= set(server.ask("PUBSUB", "CHANNELS")), "the subscriptions")


def lone_sentinel(private, server):
    """A Sentinel that names that server whatever happens, like one that is cut off from the others."""
    sentinel = Sentinel(Redis.executable, None, None)
    sentinel.lines = [f"sentinel monitor {SentinelGroup.NAME} 127.0.0.1 {server.port} 9"]
    for command in ("SUBSCRIBE", "PUBLISH", "SLAVEOF"):
        sentinel.lines.append(f"sentinel rename-command {SentinelGroup.NAME} {command} NO-{command}")
    return private(sentinel)


def sentinel_url(*ports, name=SentinelGroup.NAME):
    return f"redis+sentinel://{','.join(f'127.0.0.1:{port}' for port in ports)}/{name}"


@pytest.mark.parametrize(("group", "kind"), [(SentinelGroup, Redis), (Cluster, Redis), (Cluster, Valkey)])
def test_everything_goes_on_after_a_failover(new_fleet, private, certificates, group, kind):
    """With TLS and passwords. On a cluster, the node that dies is the only one in the URL."""
    extra = {"sentinel_password": "other&hunter2"} if group is SentinelGroup else {}
    redis = private(group(kind=kind, user="fleet", password="p@ss,hunter2", tls=certificates, **extra))
    fleet = new_fleet("bwrap", redis=redis, log_level="debug")
    if group is Cluster:
        fleet.env["SANDFLEET_REDIS"] = redis.url_of(redis.primary(fleet.namespace))
    worker, gateway = fleet.start_worker(), Gateway(fleet)
    busy, idle = counter(fleet.client()), counter(fleet.client())
    gate = Gate(busy, "n += 1", "n")
    assert listed(gateway) == sorted([busy.name, idle.name])

    redis.fail_over(fleet.namespace, rejoin=False)
    assert (gate.finish()["value"], count(busy), count(idle)) == (1, 2, 1)
    assert listed(gateway) == sorted([busy.name, idle.name])
    assert_subscribed(fleet, worker)
    if group is Cluster:
        dead = fleet.env["SANDFLEET_REDIS"]
        fleet.env["SANDFLEET_REDIS"] = dead.replace("?", f",127.0.0.1:{redis.port_of(redis.live_nodes()[0])}?")
    assert worker.id in status(fleet)
    assert "hunter2" not in worker.output() + gateway.process.output()


@KINDS
def test_a_worker_leaves_an_old_primary_that_still_answers(new_fleet, private, kind):
    """The first Sentinel in the URL is down, and the second goes on naming the old primary."""
    redis = private(SentinelGroup(replicas=1, sentinels=1, kind=kind))
    old = redis.primary()
    stale = lone_sentinel(private, old)
    url = sentinel_url(free_port(), stale.port, redis.sentinels[0].port) + "/3"
    fleet = new_fleet("bwrap", redis=redis, env={"SANDFLEET_REDIS": url})
    worker = fleet.start_worker()
    session = counter(fleet.client())
    new = redis.switch_over()
    assert f"has made 127.0.0.1:{new.port} the primary" in worker.wait_for("dependency_error")["error"]
    assert count(session) == 1
    assert list(new.info("keyspace")) == ["db3"]
    assert worker.id in status(fleet)
    assert stale.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", redis.NAME)[1] == str(old.port)


def test_a_worker_connects_again_when_its_one_address_leads_to_a_replica(new_fleet, private):
    """As it does for a moment when a managed service fails over."""
    redis = private(Redis())
    fleet = new_fleet("bwrap", redis=redis)
    worker = fleet.start_worker()
    session = counter(fleet.client())
    redis.ask("REPLICAOF", "127.0.0.1", free_port())
    assert "is a replica" in worker.wait_for("dependency_error", dependency="redis")["error"]
    loads = calls(redis, "script|load")
    wait_until(lambda: calls(redis, "script|load") > loads, "a new connection")
    redis.ask("REPLICAOF", "NO", "ONE")
    assert count(session) == 1


def test_a_fleet_needs_no_sentinel_while_its_primary_lives(new_fleet, private):
    redis = private(SentinelGroup(replicas=0, sentinels=1))
    fleet = new_fleet("bwrap", redis=redis)
    worker = fleet.start_worker()
    session = counter(fleet.client())
    redis.sentinels[0].kill()
    late = fleet.start_worker(wait=False)
    assert "no Sentinel names the primary" in late.wait_for("dependency_error", dependency="redis")["error"]
    assert count(session) == 1
    assert not worker.logs("dependency_error", dependency="redis")
    redis.sentinels[0].start()
    late.wait_for("ready")


def test_a_wrong_url_is_named(new_fleet, private):
    redis = private(SentinelGroup(replicas=1, sentinels=1, sentinel_password="hunter2"))
    fleet = new_fleet("bwrap", redis=redis)
    guarded, primary = redis.sentinels[0].port, redis.primary().port
    mistaken = lone_sentinel(private, redis.replicas()[0]).port
    for url, text in [
        (sentinel_url(guarded), "sentinel_password"),
        (sentinel_url(guarded) + "?sentinel_password=hunter2x", "WRONGPASS"),
        (sentinel_url(primary), "is not a Sentinel"),
        (sentinel_url(guarded, name=""), "/NAME"),
        (f"redis://127.0.0.1:{mistaken}", "needs redis+sentinel://"),
        (f"redis://127.0.0.1:{primary},127.0.0.1:{primary}", "only one host"),
    ]:
        done = fleet.command("worker", "--redis", url)
        assert done.returncode != 0
        assert text in done.stderr
        assert "hunter2" not in done.stderr
    for url, text in [
        (sentinel_url(mistaken, name="other"), "knows no primary"),
        (sentinel_url(mistaken), "a replica"),
    ]:
        worker = fleet.start_worker(redis=url, wait=False)
        assert text in worker.wait_for("dependency_error", dependency="redis")["error"]
        worker.stop()
        assert not worker.logs("ready")


@KINDS
def test_a_namespace_waits_while_its_slot_moves_and_another_goes_on(new_fleet, private, kind):
    redis = private(Cluster(replicas=0, kind=kind))
    fleet = new_fleet("bwrap", redis=redis)
    moving, source = fleet.namespace, redis.primary(fleet.namespace)
    other = next(name for i in itertools.count() if redis.primary(name := f"{moving}-{i}") is not source)
    worker, gateway = fleet.start_worker(f"--namespace={moving},{other}"), Gateway(fleet)
    client = fleet.client()
    session, bystander = counter(client), counter(fleet.client(namespace=other))
    gate = Gate(session, "n += 1", "n")
    assert_subscribed(fleet, worker)

    with redis.resharding(moving) as move:
        assert move(3) == 3
        scripts = source.info("commandstats")["cmdstat_evalsha"]
        gate.release()
        queued = session.send("n += 1; n")
        assert "being moved" in worker.wait_for("dependency_error", dependency="redis")["error"]
        assert count(bystander) == 1
        with gateway.http() as http:
            assert "being moved" in http.get("/v1/sessions").text
        after = source.info("commandstats")["cmdstat_evalsha"]
        assert (after["calls"], after["failed_calls"]) == (scripts["calls"], 0), "a script began"
    assert (client.result(gate.id)["value"], client.result(queued)["value"]) == (1, 2)
    assert listed(gateway) == [session.name]
    assert_subscribed(fleet, worker)

    redis.reshard(moving)  # The gateway learns of this one from its next query.
    assert listed(gateway) == [session.name]
    assert count(session) == 3
    refusal = fleet.command("worker", "--redis", f"{redis.url}/1").stderr
    assert ("no database but 0" if kind is Redis else "DB index is out of range") in refusal


def test_with_a_minimum_nothing_is_acted_on_until_the_replicas_have_it(new_fleet, private):
    redis = private(SentinelGroup(sentinels=1))
    fleet = new_fleet("bwrap", redis=redis, redis_min_replicas=2, lease="2s", listen="127.0.0.1:0")
    worker = fleet.start_worker()
    client = fleet.client()
    running, waiting = counter(client), counter(client)
    gate = Gate(running, "n += 1", "n")

    replica = redis.replicas()[0]
    replica.freeze()
    gate.release()
    job = waiting.send("n += 1; n", stream=True)
    assert "--redis-min-replicas is 2, and 1 answered" in worker.wait_for("replicas_missing")["error"]
    assert probe(worker, "/ready")[0] == 503
    assert "--redis-min-replicas" in probe(worker, "/ready")[1]
    with fleet.redis_client() as connection:
        wait_until(lambda: connection.hexists(f"{fleet.namespace}:job:{gate.id}", "result"), "the result to be stored")
        wait_until(lambda: connection.exists(f"{fleet.namespace}:job:{job}"), "the claim to be stored")
        rounds, deadlines = calls(redis.primary(), "wait"), set()

        def two_more_rounds():
            deadlines.add(connection.zscore(f"{fleet.namespace}:leases", worker.id))
            return calls(redis.primary(), "wait") >= rounds + 2

        wait_until(two_more_rounds, "the waits to fail again")
    assert len(deadlines - {None}) > 3, "heartbeats waited for the replicas"
    client.replies.read_all()
    assert not (client.events(job) or client.replies.results[gate.id])

    replica.thaw()
    assert (client.result(gate.id)["value"], client.result(job)["value"]) == (1, 1)
    worker.wait_for("replicas_back")
    wait_until(lambda: probe(worker, "/ready")[0] == 200, "the worker to be ready")


@pytest.mark.parametrize(("group", "kind"), [(SentinelGroup, Valkey), (Cluster, Redis)])
def test_with_a_minimum_a_claim_that_a_failover_loses_was_never_acted_on(new_fleet, private, group, kind):
    redis = private(group(kind=kind))
    fleet = new_fleet("bwrap", redis=redis, redis_min_replicas=1)
    fleet.start_worker()
    client = fleet.client()
    session = counter(client)
    redis.stall_replication(fleet.namespace)
    job = session.send("n += 1; n", stream=True)
    claim = f"{redis.key_prefix(fleet.namespace)}job:{job}"
    wait_until(lambda: redis.primary(fleet.namespace).ask("EXISTS", claim), "the claim to be stored")
    client.replies.read_all()
    assert not client.events(job)
    redis.fail_over(fleet.namespace)
    assert (client.result(job)["value"], count(session)) == (1, 2)


def test_without_a_minimum_a_stalled_or_missing_replica_is_only_a_warning(new_fleet, private):
    redis = private(SentinelGroup(replicas=1, sentinels=1))
    primary, replica = redis.nodes
    fleet = new_fleet("bwrap", redis=redis, listen="127.0.0.1:0")
    worker = fleet.start_worker()
    session = counter(fleet.client())

    def waits_in_ten_jobs():
        wait_until(lambda: len(worker.logs("replicas_missing")) - len(worker.logs("replicas_back")) == missing, "logs")
        before = calls(primary, "wait")
        for _ in range(10):
            count(session)
        return calls(primary, "wait") - before

    missing = 0
    assert waits_in_ten_jobs() >= 20 or worker.logs("replicas_missing")  # One for each claim and each result.
    replica.freeze()
    count(session)
    assert "no replica answered" in worker.logs("replicas_missing")[-1]["error"]
    missing = 1
    assert waits_in_ten_jobs() < 20  # Those in the background, which last a second each.
    assert probe(worker, "/ready")[0] == 200
    replica.thaw()
    missing = 0
    warnings = len(worker.logs("replicas_missing"))
    assert waits_in_ten_jobs() >= 20 or len(worker.logs("replicas_missing")) > warnings
    replica.kill()
    missing = 1
    assert waits_in_ten_jobs() < 20
    assert count(session) == 42


def test_a_full_redis_still_replicates_a_result(new_fleet, private):
    redis = private(SentinelGroup(replicas=1, sentinels=1))
    fleet = new_fleet("bwrap", redis=redis, redis_min_replicas=1)
    fleet.start_worker()
    gate = Gate(fleet.client().session(), "x = 1", "x")
    redis.primary().ask("CONFIG", "SET", "maxmemory", 1)
    assert gate.finish()["value"] == 1


@KINDS
def test_a_server_with_no_replica_is_never_waited_for(new_fleet, private, kind):
    redis = private(kind())
    fleet = new_fleet("bwrap", redis=redis)
    worker = fleet.start_worker()
    assert count(counter(fleet.client())) == 1
    assert (calls(redis, "wait"), calls(redis, "eval")) == (0, 0)
    assert f"{fleet.namespace}:fleet" in fleet.redis_keys()
    assert not worker.logs("replicas_missing") + worker.logs("redis_unsafe")


def test_a_user_who_may_not_wait_or_ask_is_warned(new_fleet, private):
    redis = private(SentinelGroup(replicas=1, sentinels=1))
    fleet = new_fleet("bwrap", redis=redis)
    for denied, event, text in [("-wait", "replicas_missing", "NOPERM"), ("-@dangerous", "redis_unsafe", "INFO")]:
        rights = [f"~{fleet.namespace}:*", f"&{fleet.namespace}:*", "+@all", denied]
        redis.primary().ask("ACL", "SETUSER", "narrow", "reset", "on", ">secret", *rights)
        worker = fleet.start_worker(redis=redis.url.replace("//", "//narrow:secret@"))
        assert text in worker.wait_for(event)["error"]
        assert fleet.client().run("6 * 7")["value"] == 42
        worker.stop()


def test_a_worker_warns_of_a_policy_that_evicts(new_fleet, private):
    fleet = new_fleet("bwrap", redis=private(Redis(settings={"maxmemory-policy": "volatile-lru"})))
    (warning,) = fleet.start_worker(f"--namespace={fleet.namespace},{fleet.namespace}-b").logs("redis_unsafe")
    assert "volatile-lru" in warning["error"]
    assert "noeviction" in warning["remedy"]


@KINDS
def test_a_plain_session_s_cells_are_routine(new_fleet, private, kind):
    """Only the full rules read a whole session, so a field that routine.lua does not expect would show here."""
    redis = private(kind())
    fleet = new_fleet("bwrap", redis=redis)
    fleet.start_worker()
    client = fleet.client()
    plain, labelled, durable = counter(client), counter(client), client.session()
    labelled.ok(op="open", labels={"a": "1"}, deadline_s=3600, on_deadline="suspend")
    durable.ok("n = 0", sandbox={"durable": True})

    with redis.client() as connection, connection.monitor() as monitor:
        assert [count(session) for session in (plain, labelled, durable)] == [1, 1, 1]
        assert plain.ok("n", sandbox={"durable": False}, expires_at="2999-01-01T00:00:00Z")["value"] == 1
        redis.ask("ECHO", "end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    read = {command.rpartition(":")[2] for command in commands if command.startswith("HGETALL")}
    assert read & {plain.name, labelled.name, durable.name} == {durable.name}


def test_a_timestamp_in_nanoseconds_leaves_no_pin(new_fleet):
    """Lua rounds such a number, and every script must name the record's pin alike."""
    fleet = new_fleet("bwrap")
    fleet.create_topic("jobs", config={"message.timestamp.after.max.ms": str(2**63 - 1)})
    fleet.start_worker()
    client = fleet.client()
    session = counter(client)
    job = client.send({"session": session.name, "code": "n + 1"}, time_ms=1_700_000_000_123_456_789)
    assert client.result(job)["value"] == 1
    wait_until(lambda: not [key for key in fleet.redis_keys() if ":pins:" in key], "the replies to be noted")
