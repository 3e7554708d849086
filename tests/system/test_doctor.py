"""sandfleet doctor passes a sound set-up, and finds each thing that is broken."""

import ctypes
import json
import os
import resource
import subprocess

import pytest

from harness import images
from harness.machine import free_port, wait_until
from harness.program import BINARY, assert_no_sanitizer_report, environment
from harness.servers.docker import MockEngine
from harness.servers.redis import Redis, Valkey
from harness.servers.redis_groups import Cluster, SentinelGroup

NO_FLEET = {"SANDFLEET_BROKERS": None, "SANDFLEET_REDIS": None}
NO_SANDBOX = ["--image=/nonexistent"]  # For the tests that are about something else.


class Findings(list):
    def of(self, check, verdict):
        """The details and remedies of that check's findings, all of which must have that verdict."""
        found = [each for each in self if each["check"] == check]
        assert {each["verdict"] for each in found} == {verdict}, self
        return "\n".join(f"{each['detail']} {each['remedy']}" for each in found)


def doctor(fleet, *argv, env=None, prefix=()):
    command = [*prefix, BINARY, "doctor", "--json", f"--run-dir={fleet.run_dir}", *argv]
    done = subprocess.run(
        command, env=environment(fleet.env | (env or {})), capture_output=True, text=True, timeout=150, check=False
    )
    assert_no_sanitizer_report(done.stderr)
    assert "hunter2" not in done.stdout + done.stderr
    findings = Findings(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == any(each["verdict"] == "fail" for each in findings), done
    assert all(bool(each["remedy"]) == (each["verdict"] in ("warn", "fail")) for each in findings)
    return findings


@pytest.fixture
def fleet(new_fleet):
    return new_fleet("bwrap")


def test_a_sound_set_up_passes_and_nothing_is_left(new_fleet):
    fleet = new_fleet("docker")
    for name in ("jobs", "control", "replies", "dead", "audit"):
        fleet.create_topic(name)
    findings = doctor(fleet, "--allowed-backends=bwrap")
    verdicts = {each["check"]: each["verdict"] for each in findings}
    assert verdicts.pop("bwrap.cgroups") == "ok" or os.geteuid() != 0
    assert set(verdicts.values()) == {"ok"}, findings
    assert {"kafka.topics", "redis.eviction", "docker.sandbox", "bwrap.sandbox", "store"} <= set(verdicts)
    assert not (fleet.containers() or fleet.bwrap_sandboxes() or fleet.redis_keys())
    assert not [path for path in fleet.store.rglob("*") if path.is_file()]


def test_the_worker_and_the_doctor_name_a_limit_that_allows_too_few_sandboxes(fleet):
    limits = ["prlimit", "--nofile=300:9000", "--nproc=12000"]
    assert "allows about" in doctor(fleet, env=NO_FLEET, prefix=limits).of("bwrap.limits", "ok")
    found = doctor(fleet, "--max-sandboxes=10000", env=NO_FLEET, prefix=limits).of("bwrap.limits", "warn")
    assert "the user's limit on processes allows about 4000 sandboxes" in found
    worker = fleet.start_worker(prefix=limits, max_sandboxes=10000)
    assert worker.logs("few_files", limit=9000, max_sandboxes=8744) and worker.logs("machine_limit", sandboxes=4000)
    assert resource.prlimit(worker.pid, resource.RLIMIT_NOFILE) == (9000, 9000)
    in_sandbox = fleet.client().session().ok("import resource; resource.getrlimit(resource.RLIMIT_NOFILE)")
    assert in_sandbox["value"] == [300, 9000]


def test_the_table_gives_the_remedy_and_strict_fails_on_a_warning(new_fleet):
    fleet = new_fleet("docker", image="sandfleet-test-absent:1")
    done = fleet.command("doctor", env=NO_FLEET)
    assert done.returncode == 0
    assert "mend: docker pull sandfleet-test-absent:1" in done.stdout
    assert done.stdout.endswith("2 skipped, 1 to look at, 0 failed\n")
    assert fleet.command("doctor", "--strict", env=NO_FLEET).returncode == 1
    assert "\x1b" not in fleet.command("doctor", "--image=/\x1b[2J", env=NO_FLEET).stdout


def test_services_that_do_not_answer(new_fleet, services):
    fleet, closed = new_fleet("docker"), f"127.0.0.1:{free_port()}"
    findings = doctor(
        fleet,
        f"--brokers={closed}",
        f"--redis=redis://:hunter2@{closed}",
        f"--store=s3://{services.s3.bucket}/{fleet.namespace}",
        env={"DOCKER_HOST": f"unix://{fleet.directory}/none.sock", "AWS_SECRET_ACCESS_KEY": "hunter2"},
    )
    assert "refused" in findings.of("kafka", "fail")
    assert "--redis" in findings.of("redis", "fail")
    assert "none.sock" in findings.of("docker.engine", "fail")
    assert findings.of("docker.sandbox", "skip")
    assert "SignatureDoesNotMatch" in findings.of("store", "fail")


def test_settings_that_cannot_work(fleet):
    findings = doctor(fleet, "-Xno.such=hunter2", "--store=/dev/null/store", *NO_SANDBOX, env={"SANDFLEET_REDIS": None})
    assert "no.such" in findings.of("kafka", "fail")
    assert "give --redis" in findings.of("redis", "fail")
    assert findings.of("bwrap.namespaces", "ok")
    assert "/nonexistent" in findings.of("bwrap.image", "fail")
    assert "Not a directory" in findings.of("store", "fail")
    findings = doctor(fleet, "--run-dir=/dev/null/run", env=NO_FLEET | {"PATH": "/nonexistent"})
    assert "redis-server" in findings.of("redis", "fail")
    assert "--run-dir" in findings.of("bwrap.sandbox", "fail")


def test_topics(fleet):
    fleet.create_topic("jobs", config={"cleanup.policy": "compact"})
    fleet.create_topic("replies", config={"max.message.bytes": "65536"})
    fleet.create_topic("control", config={"retention.ms": "60000"})
    found = [
        (each["verdict"], each["detail"]) for each in doctor(fleet, *NO_SANDBOX) if each["check"] == "kafka.topics"
    ]
    assert [(verdict, detail.replace(fleet.namespace, "").partition(":")[0]) for verdict, detail in found] == [
        ("fail", ".jobs has cleanup.policy=compact"),
        ("warn", ".control has retention.ms=60000"),
        ("fail", ".replies has max.message.bytes=65536"),
        ("warn", "missing"),
    ]
    assert found[-1][1] == f"missing: {fleet.namespace}.dead, {fleet.namespace}.audit"
    assert f"{fleet.namespace}.dead" not in fleet.admin().list_topics(timeout=60).topics


def test_a_cluster_with_a_leaderless_partition_and_a_forbidden_topic(fleet):
    """On librdkafka's imitation of three brokers, which also cannot describe a topic's settings."""
    library, pointer = ctypes.CDLL("librdkafka.so.1"), ctypes.c_void_p
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = pointer
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    owner = pointer(library.rd_kafka_new(0, None, None, ctypes.c_size_t(0)))
    cluster = pointer(library.rd_kafka_mock_cluster_new(owner, 3))
    try:
        unknown, forbidden = 3, 29
        topics = {
            name: f"{fleet.namespace}.{name}".encode() for name in ("jobs", "control", "replies", "dead", "audit")
        }
        for name, topic in topics.items():
            library.rd_kafka_mock_topic_create(cluster, topic, int(name == "jobs"), 1)  # A refused one has none.
            if name != "jobs":
                library.rd_kafka_mock_topic_set_error(cluster, topic, forbidden if name == "replies" else unknown)
        library.rd_kafka_mock_partition_set_leader(cluster, topics["jobs"], 0, -1)
        brokers = library.rd_kafka_mock_cluster_bootstraps(cluster).decode()
        findings = doctor(fleet, f"--brokers={brokers}", *NO_SANDBOX)
    finally:
        library.rd_kafka_mock_cluster_destroy(cluster)
        library.rd_kafka_destroy(owner)
    for verdict, text in [
        ("fail", ".jobs have no leader"),
        ("warn", ".jobs could not be read"),
        ("fail", ".replies: Broker: Topic authorization failed"),
    ]:
        assert any(each["verdict"] == verdict and text in each["detail"] for each in findings), findings


def test_redis(new_fleet, private):
    server = private(Redis(password="hunter2", settings={"appendonly": "no", "maxmemory-policy": "allkeys-lru"}))
    fleet = new_fleet("bwrap", redis=server)
    findings = doctor(fleet, *NO_SANDBOX)
    assert "allkeys-lru" in findings.of("redis.eviction", "warn")
    assert "appendonly yes" in findings.of("redis.persistence", "warn")
    assert "WRONGPASS" in doctor(fleet, *NO_SANDBOX, f"--redis={server.url.replace('@', 'x@')}").of("redis", "fail")
    with fleet.redis_client() as redis:
        redis.hset(f"{fleet.namespace}:fleet", "format", 99)
        redis.setrange(f"{fleet.namespace}:ballast", 30 << 20, "x")
        redis.config_set("maxmemory", int(redis.info()["used_memory"] * 1.06))
        findings = doctor(fleet, *NO_SANDBOX)
        assert findings.of("redis.memory", "warn")
        assert findings.of("redis.eviction", "fail")
        assert "later release" in findings.of("redis.keys", "fail")

        (server.data / "dump.rdb").mkdir()
        redis.bgsave()
        wait_until(lambda: redis.info()["rdb_last_bgsave_status"] == "err", "the save to fail")
        redis.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        redis.replicaof("127.0.0.1", free_port())
        findings = doctor(fleet, *NO_SANDBOX)
        assert "write to disk" in findings.of("redis.persistence", "fail")
        assert "raise maxmemory" in findings.of("redis.memory", "fail")
        assert "replica" in findings.of("redis", "fail")

        redis.replicaof("NO", "ONE")
        redis.execute_command("ACL", "SETUSER", "default", "-info")
        assert "+info" in doctor(fleet, *NO_SANDBOX).of("redis.eviction", "warn")
    cluster = private(Redis(settings={"cluster-enabled": "yes", "cluster-port": free_port()}))
    assert "cluster" in doctor(fleet, *NO_SANDBOX, f"--redis={cluster.url}").of("redis", "fail")


def test_redis_under_sentinel(new_fleet, private):
    group = private(SentinelGroup(replicas=1, sentinels=2, password="hunter2"))
    fleet = new_fleet("bwrap", redis=group)
    findings = doctor(fleet, *NO_SANDBOX)
    assert f"127.0.0.1:{group.primary().port} is Sentinel's primary" in findings.of("redis", "ok")
    assert "1 connected" in findings.of("redis.replicas", "ok")
    assert "2 of the 2" in findings.of("redis.sentinels", "ok")
    assert findings.of("redis.keys", "ok")

    group.sentinels[0].kill()
    findings = doctor(fleet, *NO_SANDBOX, "--redis-min-replicas=2")
    assert "1 of the 2" in findings.of("redis.sentinels", "warn")
    assert "no job will start" in findings.of("redis.replicas", "fail")
    group.primary().ask("ACL", "SETUSER", "default", "-wait")
    assert "+wait" in doctor(fleet, *NO_SANDBOX).of("redis.replicas", "warn")


def test_a_cluster_is_checked_on_the_node_that_holds_the_namespace(new_fleet, private):
    cluster = private(Cluster(replicas=0, kind=Valkey))
    fleet = new_fleet("bwrap", redis=cluster)
    holder = cluster.primary(fleet.namespace)
    holder.ask("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    seed = next(node for node in cluster.nodes if node is not holder)
    findings = doctor(fleet, *NO_SANDBOX, f"--redis={seed.url}")
    assert f"127.0.0.1:{holder.port} holds {fleet.namespace}" in findings.of("redis", "ok")
    assert "Valkey" in findings.of("redis", "ok")
    assert "volatile-lru" in findings.of("redis.eviction", "warn")
    assert "cannot fail over" in findings.of("redis.replicas", "warn")
    assert findings.of("redis.keys", "ok")


def test_the_engine(new_fleet):
    fleet = new_fleet("docker")
    assert "no runtime named absent" in doctor(fleet, "--docker-runtime=absent", env=NO_FLEET).of(
        "docker.sandbox", "fail"
    )
    with MockEngine(info={"MemoryLimit": False, "PidsLimit": False}) as engine:
        findings = doctor(fleet, env=NO_FLEET | engine.environment)
    assert "cannot enforce memory_mb, max_processes" in findings.of("docker.cgroups", "warn")


def test_an_engine_that_cannot_limit_swap(new_fleet):
    with MockEngine(info={"SwapLimit": False}) as engine:
        findings = doctor(new_fleet("docker"), env=NO_FLEET | engine.environment)
    assert "cannot limit swap" in findings.of("docker.cgroups", "warn")


def test_podman(new_fleet):
    with MockEngine(headers={"Libpod-Api-Version": "5.4.2"}) as engine:
        findings = doctor(new_fleet("docker"), env=NO_FLEET | engine.environment)
    assert "is Podman" in findings.of("docker.engine", "fail")


def test_an_image_that_the_backend_would_not_run(new_fleet):
    assert "python:3.9-slim" in doctor(new_fleet("bwrap", image="python:3.9-slim"), env=NO_FLEET).of("image", "warn")


def test_docker_is_tried_on_the_image_that_bubblewrap_leaves_to_it(new_fleet):
    """And not on the default one, which it would have to pull."""
    with MockEngine({"/images/inherited/json": (200, {"Id": "sha256:0"})}) as engine:
        doctor(new_fleet("bwrap", image="inherited"), "--allowed-backends=docker", env=NO_FLEET | engine.environment)
    assert engine.asked("/containers/create")
    assert not engine.asked("/images/create")


def test_a_machine_without_user_namespaces_or_cgroups(fleet):
    """Each is taken away only inside a namespace of the command's own."""
    script = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$0" "$@"'
    findings = doctor(fleet, env=NO_FLEET, prefix=["unshare", "--user", "--map-root-user", "sh", "-c", script])
    assert "max_user_namespaces" in findings.of("bwrap.namespaces", "fail")
    script = 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$0" "$@"'
    user = ["--user", "--map-root-user"] if os.geteuid() else []
    findings = doctor(fleet, *NO_SANDBOX, env=NO_FLEET, prefix=["unshare", *user, "--mount", "sh", "-c", script])
    assert "Delegate=yes" in findings.of("bwrap.cgroups", "warn")


def test_an_image_without_python(new_fleet):
    assert "python3" in doctor(new_fleet("bwrap", image=images.only_bash()), env=NO_FLEET).of("bwrap.sandbox", "warn")


def test_e2b(new_fleet):
    fleet = new_fleet("e2b")
    assert doctor(fleet, env=NO_FLEET).of("e2b.sandbox", "ok")
    assert not fleet.sandboxes()
    assert "E2B_API_KEY" in doctor(fleet, env=NO_FLEET | {"E2B_API_KEY": "hunter2"}).of("e2b.sandbox", "fail")
