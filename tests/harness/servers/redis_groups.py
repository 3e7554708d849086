"""Groups of Redis servers that fail over: a primary with replicas under Sentinel, and a Cluster.

Either serves as `new_fleet(backend, redis=private(SentinelGroup()))`. `kind=Valkey` makes it of Valkey servers. A
method that takes a namespace acts on the primary that holds it; under Sentinel there is only one, so it is optional.

A group is slow to declare a server dead except inside fail_over(), so a busy machine causes no failover of its own.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import redis

from ..machine import wait_until
from .redis import Redis
from .server import Server, Service

PATIENT_MS = 60_000
QUICK_MS = 1000
PAUSE_MS = 3_600_000
SLOTS = 16384
TIMEOUT_S = 120


def _wait(condition, what):
    def holds():
        with contextlib.suppress(redis.ConnectionError, redis.ResponseError):  # A change of role drops the clients.
            return condition()
        return False

    return wait_until(holds, what, timeout=TIMEOUT_S)


def _start(servers):
    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(Server.start, servers))


def _fields(flat):
    return dict(zip(flat[::2], flat[1::2], strict=True))


class Group(Service):
    """`nodes` are the servers that hold data. With `tls` (Certificates), `url` and all links between them use TLS."""

    def __init__(self, count, kind, user, password, tls, settings):
        common = {"repl-diskless-sync-delay": 0, "repl-diskless-load": "swapdb", "appendfsync": "no"}
        if password:
            common |= {"masterauth": password} | ({"masteruser": user} if user else {})
        if tls:
            common |= {"tls-replication": "yes", "tls-ca-cert-file": tls.ca}
        self.tls = tls
        self.nodes = [kind(user=user, password=password, tls=tls, settings=common | settings) for _ in range(count)]
        self._servers = list(self.nodes)

    def start(self):
        raise NotImplementedError

    def primary(self, namespace=None):
        raise NotImplementedError

    def _promote(self, old, replicas):
        """Returns the replica that the group has put in the place of the dead primary."""
        raise NotImplementedError

    def port_of(self, server):
        """The port by which the group knows the server."""
        return server.port_for("tls") if self.tls else server.port

    def _node_at(self, port):
        return next(node for node in self.nodes if self.port_of(node) == int(port))

    def live_nodes(self):
        return [node for node in self.nodes if node.pid]

    def primaries(self):
        return [node for node in self.live_nodes() if node.ask("ROLE")[0] == "master"]

    def replicas(self, namespace=None):
        primary = self.primary(namespace)
        others = [node for node in self.live_nodes() if node is not primary]  # It may be frozen.
        return [node for node in others if node.info("replication").get("master_port") == self.port_of(primary)]

    def key_prefix(self, namespace):
        return f"{namespace}:"

    @staticmethod
    def _wait_for_replicas(primary, count):
        # A replica that has just been sent the data set gets nothing more until its first acknowledgement.
        def acknowledged():
            with primary.client() as connection:
                connection.publish("harness", "")
                return connection.wait(count, 200) >= count

        _wait(acknowledged, f"{count} replicas to follow the primary")

    def stall_replication(self, namespace=None):
        """The replicas stay connected, but apply and acknowledge nothing. A failover loses all later writes."""
        primary, replicas = self.primary(namespace), self.replicas(namespace)
        # They stop at one offset, because a replica that is stalled like this forgets its own when the primary dies.
        primary.ask("CLIENT", "PAUSE", PAUSE_MS, "WRITE")
        try:
            offset = primary.info("replication")["master_repl_offset"]
            for replica in replicas:
                _wait(lambda r=replica: r.info("replication")["slave_repl_offset"] >= offset, "a replica to catch up")
                replica.ask("CLIENT", "PAUSE", PAUSE_MS, "WRITE")
        finally:
            primary.ask("CLIENT", "UNPAUSE")

    def fail_over(self, namespace=None, rejoin=True):
        """Kills the primary, and returns the new one. With `rejoin`, the old one is its replica by then."""
        old, replicas = self.primary(namespace), self.replicas(namespace)
        old.kill()
        for replica in replicas:
            replica.ask("CLIENT", "KILL", "TYPE", "master")  # Drops what a stalled one has received.
            replica.ask("CLIENT", "UNPAUSE")
        new = self._promote(old, replicas)
        if rejoin:
            self.rejoin(old, namespace)
            self._wait_for_replicas(new, len(replicas))
        return new

    def rejoin(self, node, namespace=None):
        """Starts a dead node again, and waits until it is a replica of the namespace's primary."""
        node.start()
        _wait(lambda: node.info("replication").get("master_link_status") == "up", "the node to be a replica")

    def close(self):
        for server in self._servers:
            server.close()


class Sentinel(Redis):
    """One Sentinel. `lines` are added to its configuration."""

    def __init__(self, executable, password, tls):
        super().__init__(password=password, tls=tls)
        self.executable = executable
        self.lines = []

    def launch(self):
        file = self.directory / "sentinel.conf"
        if not file.exists():  # Sentinel keeps its state there.
            lines = ["bind 127.0.0.1", f"port {self.port}", f"dir {self.directory}", *self.lines]
            if self.password:
                lines.append(f'requirepass "{self.password}"')
            if self.tls:
                lines += [f"tls-port {self.port_for('tls')}", "tls-auth-clients no", "tls-replication yes"]
                lines += [f"tls-cert-file {self.tls.server_cert}", f"tls-key-file {self.tls.server_key}"]
                lines += [f"tls-ca-cert-file {self.tls.ca}", f"sentinel announce-port {self.port_for('tls')}"]
            file.write_text("\n".join(lines) + "\n")
        self.spawn(self.executable(), file, "--sentinel")


class SentinelGroup(Group):
    """A primary and its replicas, watched by `sentinels`. `user` and `password` are those of the data servers."""

    NAME = "fleet"

    def __init__(
        self,
        replicas=2,
        sentinels=3,
        kind=Redis,
        user=None,
        password=None,
        sentinel_password=None,
        tls=None,
        settings=None,
    ):
        super().__init__(1 + replicas, kind, user, password, tls, settings or {})
        self.sentinels = [Sentinel(kind.executable, sentinel_password, tls) for _ in range(sentinels)]
        self._servers += self.sentinels
        self._primary = self.nodes[0]
        login = f"{quote(user or '', safe='')}:{quote(password, safe='')}@" if password else ""
        addresses = ",".join(f"127.0.0.1:{self.port_of(sentinel)}" for sentinel in self.sentinels)
        query = [f"sentinel_password={quote(sentinel_password, safe='')}"] if sentinel_password else []
        query += [f"ssl_ca_certs={tls.ca}"] if tls else []
        self.url = f"redis{'s' if tls else ''}+sentinel://{login}{addresses}/{self.NAME}"
        self.url += f"?{'&'.join(query)}" if query else ""

    def start(self):
        primary, *replicas = self.nodes
        primary.start()
        for replica in replicas:
            replica.settings["replicaof"] = ("127.0.0.1", self.port_of(primary))
        options = {"down-after-milliseconds": PATIENT_MS, "failover-timeout": 5000, "parallel-syncs": len(self.nodes)}
        options |= {"auth-pass": f'"{primary.password}"'} if primary.password else {}
        options |= {"auth-user": primary.user} if primary.user else {}
        quorum = len(self.sentinels) // 2 + 1
        for sentinel in self.sentinels:
            sentinel.lines = [f"sentinel monitor {self.NAME} 127.0.0.1 {self.port_of(primary)} {quorum}"]
            sentinel.lines += [f"sentinel {name} {self.NAME} {value}" for name, value in options.items()]
        if replicas:  # First, because a Sentinel looks for new ones only every 10 s.
            _start(replicas)
            self._wait_for_replicas(primary, len(replicas))
        _start(self.sentinels)
        for sentinel in self.sentinels:
            _wait(lambda s=sentinel: self._knows_all(s), "a Sentinel to find the others and the replicas")
        return self

    def _knows_all(self, sentinel):
        state = _fields(sentinel.ask("SENTINEL", "MASTER", self.NAME))
        found = int(state["num-slaves"]), int(state["num-other-sentinels"])
        return found == (len(self.nodes) - 1, len(self.sentinels) - 1)

    def primary(self, namespace=None):
        return self._primary

    def _live_sentinels(self):
        return [sentinel for sentinel in self.sentinels if sentinel.pid]

    def _set_down_after(self, milliseconds):
        for sentinel in self._live_sentinels():
            sentinel.ask("SENTINEL", "SET", self.NAME, "down-after-milliseconds", milliseconds)

    def _wait_for_switch(self, old):
        def agreed():
            ports = {_fields(s.ask("SENTINEL", "MASTER", self.NAME))["port"] for s in self._live_sentinels()}
            return len(ports) == 1 and (node := self._node_at(ports.pop())) is not old and node

        self._primary = _wait(agreed, "the Sentinels to name a new primary")
        return self._primary

    def _promote(self, old, replicas):
        self._set_down_after(QUICK_MS)
        new = self._wait_for_switch(old)
        self._set_down_after(PATIENT_MS)
        return new

    def switch_over(self, namespace=None):
        """Has Sentinel promote a replica, and returns it. The old primary takes writes for some seconds more."""
        old = self._primary
        _wait(lambda: self._live_sentinels()[0].ask("SENTINEL", "FAILOVER", self.NAME), "a failover to begin")
        return self._wait_for_switch(old)

    def rejoin(self, node, namespace=None):
        node.settings["replicaof"] = ("127.0.0.1", self.port_of(self._primary))
        super().rejoin(node, namespace)


class Cluster(Group):
    """Three primaries with `replicas` each. `url` names the first node."""

    PRIMARIES = 3

    def __init__(self, replicas=1, kind=Redis, user=None, password=None, tls=None, settings=None):
        own = {"cluster-enabled": "yes", "cluster-node-timeout": PATIENT_MS, "cluster-replica-no-failover": "yes"}
        own |= {"cluster-replica-validity-factor": 0, "cluster-allow-replica-migration": "no"}
        own |= {"tls-cluster": "yes"} if tls else {}
        super().__init__(self.PRIMARIES * (1 + replicas), kind, user, password, tls, own | (settings or {}))
        for node in self.nodes:
            node.settings["cluster-port"] = node.port_for("bus")
        self.url = self.url_of(self.nodes[0])

    def url_of(self, node):
        return f"{node.tls_url}?ssl_ca_certs={self.tls.ca}" if self.tls else node.url

    def key_prefix(self, namespace):
        return f"{{{namespace}}}:"

    def start(self):
        _start(self.nodes)
        self._ids = {node: node.ask("CLUSTER", "MYID") for node in self.nodes}
        primaries, replicas = self.nodes[: self.PRIMARIES], self.nodes[self.PRIMARIES :]
        for i, node in enumerate(primaries):
            node.ask("CLUSTER", "ADDSLOTSRANGE", SLOTS * i // self.PRIMARIES, SLOTS * (i + 1) // self.PRIMARIES - 1)
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
        with self._quick():
            for i, node in enumerate(self.nodes):
                for other in self.nodes[:i]:
                    node.ask("CLUSTER", "MEET", "127.0.0.1", self.port_of(other), other.port_for("bus"))
            for i, node in enumerate(replicas):
                leader = self._ids[primaries[i % self.PRIMARIES]]
                _wait(lambda n=node, leader=leader: n.ask("CLUSTER", "REPLICATE", leader), "the nodes to meet")
            for node in primaries if replicas else []:
                self._wait_for_replicas(node, len(replicas) // self.PRIMARIES)
            self._wait_for_agreement()
        return self

    @contextlib.contextmanager
    def _quick(self):
        """The nodes also tell each other their news sooner."""
        for node in self.live_nodes():
            node.ask("CONFIG", "SET", "cluster-node-timeout", QUICK_MS)
        yield
        for node in self.live_nodes():
            node.ask("CONFIG", "SET", "cluster-node-timeout", PATIENT_MS)
        self._wait_for_agreement()

    def _wait_for_agreement(self):
        def layout(node):  # Of each node: its id, its primary and its slots.
            rows = [line.split() for line in node.ask("CLUSTER", "NODES").splitlines()]
            return frozenset((row[0], row[3], *(word for word in row[8:] if word[0] != "[")) for row in rows)

        def agreed():
            nodes = self.live_nodes()
            healthy = all("cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in nodes)
            return healthy and len({layout(node) for node in nodes}) == 1

        _wait(agreed, "the nodes to agree")

    def slot(self, namespace):
        return self.live_nodes()[0].ask("CLUSTER", "KEYSLOT", self.key_prefix(namespace))

    def primary(self, namespace=None):
        slot = self.slot(namespace)
        ranges = self.live_nodes()[0].ask("CLUSTER", "SLOTS")
        owner = next(owner[2] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if self._ids[node] == owner)

    def _promote(self, old, replicas):
        new = max(replicas, key=lambda node: node.info("replication")["master_repl_offset"])
        with self._quick():
            new.ask("CONFIG", "SET", "cluster-replica-no-failover", "no")
            _wait(lambda: new.ask("ROLE")[0] == "master", "a replica to be elected")
            new.ask("CONFIG", "SET", "cluster-replica-no-failover", "yes")
            self._wait_for_agreement()
        return new

    def switch_over(self, namespace):
        """Has a replica change places with the primary, which loses nothing, and returns it."""
        new = self.replicas(namespace)[0]

        def promoted():  # The nodes give an attempt up after 5 s.
            new.ask("CLUSTER", "FAILOVER")
            with contextlib.suppress(TimeoutError):
                return wait_until(lambda: new.ask("ROLE")[0] == "master", "the promotion", timeout=6)
            return False

        with self._quick():  # The time between two elections is a multiple of the timeout.
            _wait(lambda: new.ask("ROLE")[0] == "master" or promoted(), "the replica to take over")
            self._wait_for_agreement()
        return new

    def rejoin(self, node, namespace=None):
        with self._quick():
            super().rejoin(node, namespace)
            self._wait_for_agreement()

    @contextlib.contextmanager
    def resharding(self, namespace):
        """Moves the namespace's slot to another primary, as redis-cli does, and ends the move with the block.

        It gives a function that moves up to that many keys and returns how many it found.
        """
        slot, source = self.slot(namespace), self.primary(namespace)
        target = next(node for node in self.primaries() if node is not source)
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", self._ids[source])
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", self._ids[target])
        login = ["AUTH2", target.user or "default", target.password] if target.password else []

        def move(count):
            if keys := source.ask("CLUSTER", "GETKEYSINSLOT", slot, count):
                source.ask("MIGRATE", "127.0.0.1", self.port_of(target), "", 0, 30_000, *login, "KEYS", *keys)
            return len(keys)

        yield move
        while move(100):
            pass
        for node in [target, source, *(node for node in self.primaries() if node not in (target, source))]:
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", self._ids[target])
        with self._quick():
            self._wait_for_agreement()

    def reshard(self, namespace):
        """Moves the namespace's slot to another primary, and returns that."""
        with self.resharding(namespace):
            pass
        return self.primary(namespace)
