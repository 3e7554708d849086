"""A fleet on two engines, and the faults that it must survive. Each fault is a context: it lasts for the block."""

import contextlib
import time
from dataclasses import dataclass

from harness.machine import wait_until
from harness.servers.docker import Docker
from harness.servers.proxy import Proxy

WORKERS = 3
STALL_S = 0.5
ROUTES = WORKERS + 1  # One more runs while a worker is being replaced.


@dataclass
class Member:
    process: object
    engine: Docker
    route: int  # Which proxies it reaches Kafka and Redis by.


class Cluster:
    def __init__(self, fleet, engines, dice, private, wipes, proxied=True):
        self.wipes = wipes
        self.work = None  # The Workload, for the faults that are in how jobs are sent.
        self.fleet, self.engines, self.dice = fleet, engines, dice
        self.redis_proxies = [private(Proxy(fleet.redis.port)) for _ in range(ROUTES)] if proxied else None
        self.members = []
        for number in range(WORKERS):
            self.add(engines[number % 2], wait=False)
        for member in self.members:
            member.process.wait_for("ready")

    def add(self, engine, wait=True):
        route = min(set(range(ROUTES)) - {member.route for member in self.members})
        env = self.redis_proxies and {
            "SANDFLEET_BROKERS": self.fleet.kafka.proxies[route].address,
            "SANDFLEET_REDIS": self.fleet.redis.url_at(self.redis_proxies[route].port),
        }
        self.members.append(Member(self.fleet.start_worker(docker=engine, env=env, wait=wait), engine, route))

    def on(self, engine):
        return [member for member in self.members if member.engine is engine]

    def victim(self):
        """Any worker. One that is alone on its engine first gets company, so that the engine keeps a live one."""
        member = self.dice.choice(self.members)
        if len(self.on(member.engine)) == 1:
            self.add(member.engine)
        return member

    def settle(self):
        """Back to three workers, with one on each engine at least."""
        while len(self.members) < WORKERS or not all(map(self.on, self.engines)):
            self.add(min(self.engines, key=lambda engine: len(self.on(engine))))
        while len(self.members) > WORKERS:
            member = self.dice.choice(max(map(self.on, self.engines), key=len))
            self.members.remove(member)
            member.process.stop()

    def outage(self):
        """Shorter than a lease, or longer than both that and Kafka's session timeout."""
        time.sleep(self.dice.choice([self.dice.uniform(0.5, 3), self.dice.uniform(7, 9), self.dice.uniform(7, 9)]))


# Each takes the cluster and `busy`, which returns once jobs are running.


@contextlib.contextmanager
def kill_worker(cluster, busy):
    member = cluster.victim()
    busy()
    member.process.kill()
    cluster.members.remove(member)
    yield


@contextlib.contextmanager
def drain_worker(cluster, busy):
    member = cluster.victim()
    busy()
    member.process.terminate()
    cluster.members.remove(member)
    yield
    assert member.process.wait() == 0


@contextlib.contextmanager
def add_worker(cluster, busy):
    busy()
    cluster.add(cluster.dice.choice(cluster.engines))
    yield


@contextlib.contextmanager
def freeze_worker(cluster, busy):
    member = cluster.victim()
    busy()
    member.process.freeze()
    yield
    cluster.outage()
    member.process.thaw()


@contextlib.contextmanager
def _cut(cluster, busy, proxies):
    proxy = proxies[cluster.victim().route]
    busy()
    cluster.dice.choice([proxy.cut, proxy.stall])()
    yield
    cluster.outage()
    proxy.restore()


def cut_from_kafka(cluster, busy):
    return _cut(cluster, busy, cluster.fleet.kafka.proxies)


def cut_from_redis(cluster, busy):
    return _cut(cluster, busy, cluster.redis_proxies)


@contextlib.contextmanager
def _restart(cluster, busy, server, pause):
    busy()
    cluster.dice.choice([server.kill, server.kill, server.stop])()
    yield
    pause()
    server.start()


def restart_kafka(cluster, busy):
    return _restart(cluster, busy, cluster.fleet.kafka, lambda: None)


def restart_redis(cluster, busy):
    return _restart(cluster, busy, cluster.fleet.redis, cluster.outage)


def restart_engine(cluster, busy):
    """Its containers do not survive that."""
    return _restart(cluster, busy, cluster.dice.choice(cluster.engines), lambda: None)


@contextlib.contextmanager
def destroy_containers(cluster, busy):
    busy()
    for engine in cluster.engines:
        found = sorted(cluster.fleet.containers(engine))
        with contextlib.suppress(RuntimeError):  # One may be on its way out already.
            engine.cli("rm", "--force", "--volumes", *found[:: cluster.dice.choice([1, 2])])
    yield


@contextlib.contextmanager
def destroy_host(cluster, busy):
    """An engine and its workers die at once, and an engine with no containers takes its place."""
    engine = max(cluster.engines, key=lambda engine: len(cluster.fleet.containers(engine)))
    busy()
    for member in cluster.on(engine):
        member.process.kill()
        cluster.members.remove(member)
    engine.kill()
    yield
    cluster.outage()
    if cluster.wipes:  # Slow, as the image must be loaded again.
        engine.wipe()
    engine.start()


@contextlib.contextmanager
def leave_offset_gaps(cluster, busy):
    busy()
    cluster.work.send_in_transactions(20)
    yield


@contextlib.contextmanager
def recreate_topic(cluster, busy):
    """The workers see nothing of it, and find the new topic filled already."""
    busy()
    cluster.work.wait()  # A job that is deleted before it is read rightly gets no result.
    cluster.work.client.reader("jobs").read_all()
    count = min(sum(cluster.fleet.offsets("jobs").values()), 100)
    for member in cluster.members:
        member.process.freeze()
    cluster.fleet.recreate_topic("jobs")
    cluster.work.send_in_transactions(count)
    for member in cluster.members:
        member.process.thaw()
    cluster.work.wait()  # A single later job could overtake these.
    yield


@contextlib.contextmanager
def lose_redis_writes(cluster, busy):
    """The primary dies while its replicas are behind, and Sentinel promotes one of them."""
    group = cluster.fleet.redis
    busy()
    group.stall_replication()
    yield
    cluster.work.client.flush()
    time.sleep(STALL_S)
    kept = max(replica.info("replication")["slave_repl_offset"] for replica in group.replicas())
    lost = wait_until(lambda: group.primary().info("replication")["master_repl_offset"] - kept, "a write to lose")
    group.fail_over()
    print(f"{'':20}{lost} bytes of writes were lost", flush=True)


@contextlib.contextmanager
def kill_broker(cluster, busy):
    """The fleet must go on without it."""
    kafka = cluster.fleet.kafka
    node = cluster.dice.choice([kafka.coordinator(f"{cluster.fleet.namespace}.workers"), *kafka.nodes])
    busy()
    node.kill()
    yield
    cluster.work.wait()
    kafka.start()


OF_WORKERS = [kill_worker, freeze_worker, drain_worker]
OF_SERVICES = [add_worker, cut_from_kafka, cut_from_redis, restart_kafka, restart_redis]
OF_SERVICES += [leave_offset_gaps, recreate_topic]
OF_SANDBOXES = [destroy_containers, restart_engine, destroy_host]
