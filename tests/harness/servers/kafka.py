"""Apache Kafka in KRaft mode: one node, or three that replicate."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..machine import cached, program, run, say, wait_until
from .proxy import Proxy
from .server import Server, Service

POM = Path(__file__).with_name("kafka.pom.xml")
JVM = ["-Xms64m", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
LOGGING = [
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
]
SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAIN",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "log.segment.delete.delay.ms": 1000,
    "num.network.threads": 2,
    "num.io.threads": 4,
}


def jars():
    def build(directory):
        say(f"Installing Apache Kafka from Maven Central into {directory}")
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
        (directory / "pom.xml").write_text(POM.read_text())
        maven = program("mvn", "maven", "default-jre-headless")
        run(maven, "-q", "-B", goal, "-DincludeScope=runtime", "-DoutputDirectory=.", cwd=directory)

    return cached("kafka", POM.read_text(), build)


def _java():
    return [program("java", "default-jre-headless"), *JVM, *LOGGING, "-cp", f"{jars()}/*"]


def class_archive():
    """The classes that a broker loads, already parsed and verified. That is much of the work of starting one."""

    def build(directory):
        with _Rehearsal(directory / "broker") as broker:
            broker.signal(signal.SIGTERM)
            wait_until(lambda: not broker.pid, "Java to write its archive of classes", timeout=600)

    runtime = Path(_java()[0]).resolve().parents[1] / "lib/modules"
    return cached("kafka-classes", (_java(), runtime, runtime.stat().st_mtime), build) / "classes.jsa"


class Kafka(Server):
    """`brokers` is the plain listener.

    With `tls` (Certificates), `tls_brokers` demands a client certificate. With `users` (name to password),
    `sasl_brokers` takes PLAIN and SCRAM-SHA-256, over TLS if that is on. Each of `proxies` has a listener that
    advertises it, so a client bootstrapped from `proxies[i].address` uses no other way. With an `issuer`,
    `token_brokers` takes its tokens by OAUTHBEARER, and ends a connection when its token expires.
    """

    def __init__(self, directory=None, tls=None, users=None, proxies=0, settings=None, issuer=None):
        super().__init__(directory)
        self.tls, self.users, self.issuer = tls, users or {}, issuer
        self.settings = SETTINGS | (settings or {})
        self._listeners = {}
        self.brokers = self._listen("PLAIN", "PLAINTEXT")
        self.tls_brokers = self._listen("TLS", "SSL") if tls else None
        self.sasl_brokers = self._listen("SASL", "SASL_SSL" if tls else "SASL_PLAINTEXT") if users else None
        self.token_brokers = self._listen("TOKEN", "SASL_SSL" if tls else "SASL_PLAINTEXT") if issuer else None
        self.proxies = [Proxy(self.port_for(f"PROXY{i}")) for i in range(proxies)]
        for i, proxy in enumerate(self.proxies):
            self._listen(f"PROXY{i}", "PLAINTEXT", proxy.address)
        self.controller = self._listen("CONTROLLER", "PLAINTEXT")

    def _listen(self, name, protocol, advertised=None):
        address = f"{self.ip}:{self.port_for(name)}"
        self._listeners[name] = (protocol, address, advertised or address)
        return address

    def _properties(self):
        listeners = self._listeners.items()
        properties = {
            "log.dirs": self.data,
            "controller.quorum.voters": f"1@{self.controller}",
            "listeners": ",".join(f"{name}://{address}" for name, (_, address, _) in listeners),
            "advertised.listeners": ",".join(f"{name}://{address}" for name, (_, _, address) in listeners),
            "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, (protocol, _, _) in listeners),
        }
        if self.tls:
            keystore = self.directory / "keystore.pem"
            keystore.write_text(self.tls.server_key.read_text() + self.tls.server_cert.read_text())
            properties |= {
                "ssl.keystore.type": "PEM",
                "ssl.keystore.location": keystore,
                "ssl.truststore.type": "PEM",
                "ssl.truststore.location": self.tls.ca,
                "listener.name.tls.ssl.client.auth": "required",
            }
        if self.users:
            users = " ".join(f'user_{name}="{password}"' for name, password in self.users.items())
            modules = "org.apache.kafka.common.security"
            properties |= {
                "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
                "listener.name.sasl.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule required {users};",
                "listener.name.sasl.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
            }
        if self.issuer:
            listener, package = "listener.name.token", "org.apache.kafka.common.security.oauthbearer"
            module = f"{package}.OAuthBearer"
            properties |= {
                f"{listener}.sasl.enabled.mechanisms": "OAUTHBEARER",
                f"{listener}.oauthbearer.sasl.jaas.config": f"{module}LoginModule required;",
                f"{listener}.oauthbearer.sasl.server.callback.handler.class": f"{module}ValidatorCallbackHandler",
                f"{listener}.oauthbearer.connections.max.reauth.ms": 3_600_000,
                # Without this, Kafka 4.1.0 takes a token whoever has signed it.
                "sasl.oauthbearer.jwt.validator.class": f"{package}.BrokerJwtValidator",
                "sasl.oauthbearer.jwks.endpoint.url": f"{self.issuer.url}/keys",
                "sasl.oauthbearer.expected.audience": self.issuer.audience,
                "sasl.oauthbearer.clock.skew.seconds": 0,
            }
        return properties | self.settings

    def _archive_option(self):
        return f"-XX:SharedArchiveFile={class_archive()}"

    def launch(self):
        java = [*_java(), self._archive_option()]
        java += [f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self.issuer.url}/keys"] if self.issuer else []
        config = self.directory / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in self._properties().items()))
        if not (self.data / "meta.properties").exists():
            scram = [f"--add-scram=SCRAM-SHA-256=[name={name},password={word}]" for name, word in self.users.items()]
            run(*java, "kafka.tools.StorageTool", "format", "-t", "c2FuZGZsZWV0LXRlc3RzAA", "-c", config, *scram)
        self.spawn(*java, "kafka.Kafka", config)

    def answers(self):
        with open(self.log, errors="replace") as log:
            return any("Kafka Server started" in line for line in log)

    def close(self):
        for proxy in self.proxies:
            proxy.close()
        super().close()


class _Rehearsal(Kafka):
    def _archive_option(self):
        return f"-XX:ArchiveClassesAtExit={self.directory.parent}/classes.jsa"


class KafkaCluster(Service):
    """Three `nodes`, each a broker and a controller, of which any one may be down. It serves as a Fleet's `kafka`.

    Topics have three replicas by default, and a write needs two. A broker's death takes Kafka's usual 9 s to notice.
    """

    def __init__(self):
        replicated = {"default.replication.factor": 3, "min.insync.replicas": 2}
        replicated |= {name: 3 for name in SETTINGS if name.endswith("replication.factor")}
        replicated |= {name: 2 for name in SETTINGS if name.endswith("min.isr")}
        self.nodes = [Kafka(settings=replicated | {"node.id": number}) for number in (1, 2, 3)]
        voters = ",".join(f"{node.settings['node.id']}@{node.controller}" for node in self.nodes)
        for node in self.nodes:
            node.settings["controller.quorum.voters"] = voters
            node.settings["initial.broker.registration.timeout.ms"] = 240_000  # The others may be slow to start.
        self.brokers = ",".join(node.brokers for node in self.nodes)

    @property
    def pid(self):
        """That of some node, unless too few are alive to serve."""
        pids = [pid for node in self.nodes if (pid := node.pid)]
        return pids[0] if len(pids) > 1 else None

    def admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient({"bootstrap.servers": self.brokers, "log_level": 2})

    def coordinator(self, group):
        """The node that coordinates a consumer group."""
        admin = self.admin()
        return self.nodes[
            admin.describe_consumer_groups([group], request_timeout=90)[group].result().coordinator.id - 1
        ]

    def start(self):
        """Starts the nodes that are down, and returns once every replica has caught up."""
        with ThreadPoolExecutor(len(self.nodes)) as pool:  # None is ready until a second one is there.
            list(pool.map(Kafka.start, self.nodes))
        admin = self.admin()

        def in_sync():
            cluster = admin.list_topics(timeout=90)
            partitions = [each for topic in cluster.topics.values() for each in topic.partitions.values()]
            return len(cluster.brokers) == len(self.nodes) and all(len(p.isrs) == len(p.replicas) for p in partitions)

        wait_until(in_sync, "every replica to be in sync", timeout=240, interval=0.5)
        return self

    def close(self):
        for node in self.nodes:
            node.close()
