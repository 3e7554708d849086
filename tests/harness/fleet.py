"""Workers in a namespace of their own, and the removal of all that they leave."""

import contextlib
import functools
import os
import shutil
import signal
import time
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from .client import TIMEOUT_S, Client, unique
from .e2b.live import live_account
from .machine import home, process_start, wait_until
from .pods.namespace import PodNamespace
from .program import BINARY, Process, flags, sandfleet
from .servers.docker import containers, describe_containers, docker
from .servers.redis import Redis

PARTITIONS = 4
BACKENDS = os.environ.get("SFTEST_BACKENDS", "docker,bwrap").split(",")
# For a test of what the guest or the worker does alike on each backend.
any_backend = pytest.mark.parametrize("backend", BACKENDS if "SFTEST_BACKENDS" in os.environ else ["bwrap"])
GVISOR = ["gvisor", "runsc"]
ON_MACHINE = ("bwrap", "gvisor")  # Their images are root directories, and their sandboxes are in run directories.


def require_root():
    if os.geteuid():
        pytest.skip("the gVisor backend takes a worker that runs as root")


def _sandbox_pid(file):
    """The pid in the file, unless its process is gone or is a later one with the same number."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        pid = int(file.read_text().split()[0])
        if pid > 1 and (ticks := process_start(pid)):
            age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(ticks) / os.sysconf("SC_CLK_TCK")
            if time.time() - age_s <= file.stat().st_mtime + 1:
                return pid
    return None


class Fleet:
    """Uses the shared services, or the private `kafka`, `redis` and `docker` that are given.

    `image` is one of harness.images, or the text of --image. The default is the standard one, or the minimal one
    on a private engine. `env` and `settings` apply to every worker; settings are flags, as in `idle_timeout="2s"`.
    `e2b` is an account on the stand-in, which the fleet closes. A fleet on E2B otherwise gets a new one, or the live
    one if the run asks for that. `cluster` is a mock of Kubernetes's API. A fleet of pods otherwise gets a namespace of
    the node, which enforces the strictest Pod Security Standard that its settings allow. The backend "runsc" stands
    for Docker with that runtime.
    """

    def __init__(
        self,
        services,
        backend="docker",
        image=None,
        kafka=None,
        redis=None,
        docker=None,
        env=None,
        e2b=None,
        cluster=None,
        **settings,
    ):
        self.on_gvisor = backend in GVISOR
        if backend == "gvisor":
            require_root()
        if backend == "runsc":
            backend, docker, image = "docker", services.runsc_docker, image or services.images["standard"]
            settings = {"docker_runtime": "runsc"} | settings
        self.backend, self.settings = backend, settings
        self.kafka = kafka or services.kafka
        self.redis = redis or services.redis
        self.docker = docker or services.docker
        self.namespace = unique("t")
        self.directory = home() / "fleets" / self.namespace
        self.store = self.directory / "store"
        self.run_dir = self.directory / "run"
        self.store.mkdir(parents=True)
        self.processes = []
        self._clients = []
        self._engines = set()
        self._run_dirs = {self.run_dir}
        self.e2b = e2b
        if backend == "e2b":
            self.e2b = e2b or live_account(self.namespace) or services.e2b.account()
            image = image or self.e2b.template
        image = image or services.images["minimal" if docker else "standard"]
        self.cluster, self._own_cluster = cluster, contextlib.ExitStack()
        if backend == "kubernetes" and not cluster:
            standard = "baseline" if settings.get("allow_writable") else "restricted"
            self.cluster = self._own_cluster.enter_context(PodNamespace(services.node, self.directory, standard))
        if self.cluster and not isinstance(image, str):
            self.cluster.load(image)
        self._to_load = [image] if backend == "docker" and not isinstance(image, str) else []
        self._use_engine(self.docker)
        if not isinstance(image, str):
            image = image.root if backend in ON_MACHINE else image.tag
        self.image = str(image)
        self.env = {
            "SANDFLEET_BROKERS": self.kafka.brokers,
            "SANDFLEET_REDIS": self.redis.url,
            "SANDFLEET_NAMESPACE": self.namespace,
            "SANDFLEET_BACKEND": backend,
            "SANDFLEET_IMAGE": self.image,
            "SANDFLEET_STORE": self.store,
            "SANDFLEET_PARTITIONS": PARTITIONS,
            "SANDFLEET_CHANGES_DIR": self.directory / "changes",
            "XDG_CACHE_HOME": self.directory / "cache",
            "PIP_NO_INDEX": 1,  # A worker would otherwise install from this machine's index.
            **self.docker.environment,
            **services.s3.environment,
            **(self.e2b or services.e2b).environment,
            **(self.cluster.environment if self.cluster else {}),
            **(env or {}),
        }

    def _use_engine(self, engine):
        self._engines.add(engine)
        for image in self._to_load if engine.pid else []:
            engine.load(image)

    def spawn(self, *argv, env=None, prefix=(), **options):
        """Starts any sandfleet command with the fleet's environment, and watches it like a worker."""
        log = self.directory / f"{argv[0]}-{len(self.processes) + 1}.log"
        self.processes.append(Process([*prefix, BINARY, *argv], log, self.env | (env or {}), **options))
        return self.processes[-1]

    def start_worker(self, *argv, env=None, docker=None, wait=True, prefix=(), **settings):
        """Another `docker` engine, or another `run_dir`, puts the worker as if on another machine."""
        settings = {"run_dir": self.run_dir} | self.settings | settings
        self._run_dirs.add(Path(settings["run_dir"]))
        if docker:
            self._use_engine(docker)
            env = dict.fromkeys(self.docker.environment) | docker.environment | (env or {})
        worker = self.spawn("worker", *flags(settings), *argv, env=env, prefix=prefix)
        if wait:
            worker.wait_for("ready")
        return worker

    def command(self, *argv, env=None, **options):
        """Runs a client command, such as submit, against this fleet."""
        return sandfleet(*argv, env=self.env | (env or {}), **options)

    def client(self, encoding="json", namespace=None, **options):
        self._clients.append(
            Client(self.kafka.brokers, namespace or self.namespace, encoding, check=self.check, **options)
        )
        return self._clients[-1]

    def check(self):
        for process in self.processes:
            process.check()

    def admin(self):
        return AdminClient({"bootstrap.servers": self.kafka.brokers, "log_level": 2})

    def create_topic(self, name, partitions=PARTITIONS, config=None):
        """Creates NAMESPACE.name and returns that."""
        topic, admin = f"{self.namespace}.{name}", self.admin()
        admin.create_topics([NewTopic(topic, partitions, config=config or {})])[topic].result(TIMEOUT_S)

        def led():  # A partition is in the metadata a moment before its leader serves it.
            with contextlib.suppress(confluent_kafka.KafkaException):
                return len(self.offsets(name)) == partitions
            return False

        wait_until(led, topic)
        return topic

    def delete_topic(self, name):
        """Deletes NAMESPACE.name, and waits until the broker no longer lists it."""
        topic, admin = f"{self.namespace}.{name}", self.admin()
        admin.delete_topics([topic])[topic].result(TIMEOUT_S)
        wait_until(lambda: topic not in admin.list_topics(timeout=TIMEOUT_S).topics, f"{topic} to go")
        for client in self._clients:
            client.forget_topic(topic)

    def recreate_topic(self, name, partitions=None, config=None):
        """Deletes NAMESPACE.name and creates it again, by default with as many partitions as it had."""
        partitions = partitions or len(self.offsets(name))
        self.delete_topic(name)
        return self.create_topic(name, partitions, config)

    def offsets(self, name, spec=None):
        """Maps each partition of NAMESPACE.name to its end, or to the offset that an OffsetSpec names."""
        topic, admin = f"{self.namespace}.{name}", self.admin()
        numbers = admin.list_topics(topic, timeout=TIMEOUT_S).topics[topic].partitions
        asked = {confluent_kafka.TopicPartition(topic, number): spec or OffsetSpec.latest() for number in numbers}
        found = admin.list_offsets(asked, request_timeout=TIMEOUT_S) if asked else {}
        return {place.partition: answer.result().offset for place, answer in found.items()}

    def truncate_topic(self, name, before=None):
        """Deletes the records of NAMESPACE.name: all, or those before the offset that `before` maps a partition to."""
        topic, admin = f"{self.namespace}.{name}", self.admin()
        places = [confluent_kafka.TopicPartition(topic, *place) for place in (before or self.offsets(name)).items()]
        for deletion in admin.delete_records(places, request_timeout=TIMEOUT_S).values():
            deletion.result()

    def redis_client(self):
        """A connection to the server that holds the namespace now."""
        return self.redis.primary(self.namespace).client()

    def _keys_on(self, server):
        pattern = self.redis.key_prefix(self.namespace).rstrip("}:") + "*"
        with server.client() as connection:
            return [key.decode() for key in connection.scan_iter(pattern, count=1000)]

    def redis_keys(self):
        """Also those of further namespaces, if their names begin with this one's."""
        return sorted(key for server in self.redis.primaries() for key in self._keys_on(server))

    def containers(self, engine=None):
        return containers((engine or self.docker).host, f"sandfleet.namespace={self.namespace}")

    def bwrap_sandboxes(self):
        """Maps the id of each live Bubblewrap or gVisor sandbox to the pid whose death ends it."""
        found = {}
        for run_dir in self._run_dirs:
            for directory, subdirectories, files in os.walk(run_dir):
                if "pid" in files:
                    subdirectories.clear()
                    if pid := _sandbox_pid(Path(directory, "pid")):
                        found[Path(directory).name] = pid
        return found

    def sandboxes(self):
        """The ids of the sandboxes that the fleet's own backend has."""
        if self.backend == "e2b":
            return {sandbox["metadata"]["sandfleet_id"] for sandbox in self.e2b.sandboxes()}
        if self.cluster:
            return self.cluster.sandboxes(self.namespace)
        if self.backend in ON_MACHINE:
            return set(self.bwrap_sandboxes())
        found = describe_containers(self.docker.host, f"sandfleet.namespace={self.namespace}")
        return {name.removeprefix("/") for container in found for name in container["Names"]}

    def bwrap_cgroups(self):
        """The cgroups that the run directories name and that still exist."""
        found = []
        for run_dir in self._run_dirs:
            for record in [*run_dir.glob("*/cgroups"), *run_dir.glob("gvisor/*/cgroups")]:
                with contextlib.suppress(OSError):
                    found += [Path(line) for line in record.read_text().splitlines() if Path(line).exists()]
        return found

    def _remove_cgroups(self):
        for cgroup in self.bwrap_cgroups():
            with contextlib.suppress(OSError):
                for pid in (cgroup / "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
                cgroup.rmdir()
        return not self.bwrap_cgroups()

    def _all_containers(self, engine):
        """Also those of further namespaces, if their names begin with this one's."""
        found = describe_containers(engine.host, "sandfleet.namespace")
        return {each["Id"] for each in found if each["Labels"]["sandfleet.namespace"].startswith(self.namespace)}

    def _remove_containers(self, engine, doomed):
        try:
            docker(engine.host, "rm", "--force", "--volumes", *doomed)
        except RuntimeError as error:  # One may be removing itself; the listing tells.
            print(error)
        return not doomed & self._all_containers(engine)

    def destroy_sandboxes(self):
        """Ends the sandboxes that there are now, behind the workers' backs, and spares those that replace them."""
        in_engines = {engine: self._all_containers(engine) for engine in self._engines if engine.pid}
        pids = self.bwrap_sandboxes()
        if self.e2b:
            self.e2b.kill_sandboxes()
        if self.cluster:
            self.cluster.destroy_sandboxes()
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for engine, doomed in in_engines.items():
            if doomed:  # Unmounting an overlay flushes the whole disk below it, with all that others have written.
                wait_until(functools.partial(self._remove_containers, engine, doomed), "the containers to go", 300)
        wait_until(lambda: not pids.keys() & self.bwrap_sandboxes().keys(), "the sandboxes to die")

    def _close_e2b(self):
        if self.e2b:
            self.e2b.close()
        self.e2b = None

    def _delete_keys(self):
        """A group of servers is never shared, so its keys end with it."""
        if isinstance(self.redis, Redis) and self.redis.pid and (keys := self.redis_keys()):
            with self.redis_client() as connection:
                connection.unlink(*keys)

    def _delete_topics(self):
        if not self.kafka.pid:
            return
        admin = self.admin()
        if topics := [name for name in admin.list_topics(timeout=TIMEOUT_S).topics if name.startswith(self.namespace)]:
            for deletion in admin.delete_topics(topics).values():
                with contextlib.suppress(confluent_kafka.KafkaException):  # The test may have deleted it just now.
                    deletion.result(TIMEOUT_S)

    def close(self):
        """Stops the workers, fails on any that ended badly, and cleans up whatever happens."""
        with contextlib.ExitStack() as steps:  # Runs them last first.
            steps.callback(shutil.rmtree, self.directory, ignore_errors=True)
            steps.callback(self._delete_topics)
            steps.callback(self._delete_keys)
            steps.callback(wait_until, self._remove_cgroups, "the sandboxes' cgroups to go")
            steps.callback(self._close_e2b)
            steps.callback(self._own_cluster.close)
            steps.callback(self.destroy_sandboxes)
            for closable in self._clients + self.processes:
                steps.callback(closable.close)
            self._clients, self.processes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
