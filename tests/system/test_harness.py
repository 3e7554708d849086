"""The harness itself: a fault that it fails to inject, or to notice, would let other tests pass for nothing."""

import socket
import subprocess
import sys

import boto3
import botocore.exceptions
import confluent_kafka
import pytest
import redis
from confluent_kafka.admin import AdminClient, OffsetSpec

from harness import images, program
from harness.client import encode
from harness.machine import run
from harness.servers.docker import Docker, containers
from harness.servers.kafka import Kafka
from harness.servers.proxy import Proxy
from harness.servers.redis import Redis


def test_redis_keeps_or_loses_its_data_as_asked(private, certificates):
    server = private(Redis(user="fleet", password="p@ss/word", tls=certificates))
    connection = redis.Redis.from_url(server.url)
    connection.set("key", "kept")
    server.restart(kill=True)
    assert redis.Redis.from_url(server.tls_url, ssl_ca_certs=str(certificates.ca)).get("key") == b"kept"
    server.restart(wipe=True)
    assert connection.get("key") is None
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", server.port, retry=None).get("key")


def test_proxy_stalls_cuts_and_restores(private):
    proxy = private(Proxy(private(Redis()).port))
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=0.3) as connection:
        proxy.stall()
        connection.sendall(b"PING\r\n")
        with pytest.raises(TimeoutError):
            connection.recv(16)
        proxy.restore()
        connection.settimeout(30)
        assert connection.recv(16) == b"+PONG\r\n"
        proxy.cut()
        assert connection.recv(16) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", proxy.port))
    proxy.restore()
    assert redis.Redis("127.0.0.1", proxy.port).ping()


@pytest.mark.timeout(400)
def test_kafka_listeners_and_restart(private, new_fleet, certificates):
    kafka = private(Kafka(tls=certificates, users={"fleet": "secret"}, proxies=1))

    def advertised(address, timeout=60, **config):
        config = {name.replace("_", "."): str(value) for name, value in config.items()}
        admin = AdminClient({"bootstrap.servers": address, "log_level": 0, **config})
        return [f"{broker.host}:{broker.port}" for broker in admin.list_topics(timeout=timeout).brokers.values()]

    assert advertised(kafka.proxies[0].address) == [kafka.proxies[0].address]
    tls = {"security_protocol": "ssl", "ssl_ca_location": certificates.ca}
    identity = {"ssl_certificate_location": certificates.client_cert, "ssl_key_location": certificates.client_key}
    assert advertised(kafka.tls_brokers, **tls, **identity) == [kafka.tls_brokers]
    sasl = tls | {"security_protocol": "sasl_ssl", "sasl_username": "fleet"}
    for mechanism in ("PLAIN", "SCRAM-SHA-256"):
        found = advertised(kafka.sasl_brokers, **sasl, sasl_mechanism=mechanism, sasl_password="secret")
        assert found == [kafka.sasl_brokers]
    with pytest.raises(confluent_kafka.KafkaException):
        advertised(kafka.sasl_brokers, 2, **sasl, sasl_mechanism="PLAIN", sasl_password="wrong")

    fleet = new_fleet("bwrap", kafka=kafka)
    fleet.create_topic("jobs")
    fleet.client("msgpack").send({"id": "j", "session": "s"}, headers={"trace": "1"})
    kafka.restart(kill=True)
    [record] = fleet.client().reader("jobs").read_all()
    assert (record.key, record.headers, record.body) == (b"s", {"trace": b"1"}, {"id": "j", "session": "s"})


@pytest.mark.timeout(400)
def test_engine_with_tls_and_live_restore(private, certificates):
    engine = private(Docker(images=[images.minimal()], live_restore=True, tls=certificates))
    container = engine.cli("run", "--detach", "--pull=never", images.minimal().tag, "sleep", "300").strip()
    engine.restart(kill=True)
    assert run("docker", "exec", container, "echo", "alive", env=program.environment(engine.environment)) == "alive\n"
    engine.kill()
    engine.close()
    assert not engine.directory.exists()


def test_a_topic_is_truncated_and_made_again(new_fleet):
    fleet = new_fleet("bwrap")
    fleet.create_topic("jobs", 1)
    client = fleet.client()
    for number in range(3):
        client.send({"id": number})
    fleet.truncate_topic("jobs", {0: 2})
    assert [record.body["id"] for record in client.reader("jobs").read_all()] == [2]
    fleet.truncate_topic("jobs")
    assert fleet.offsets("jobs", OffsetSpec.earliest()) == fleet.offsets("jobs") == {0: 3}

    fleet.recreate_topic("jobs")
    assert fleet.offsets("jobs") == {0: 0}
    client.send({"id": "new"}, time_ms=1234)
    record = client.reader("jobs").read_all()[-1]
    assert (record.body["id"], record.offset, record.time_ms) == ("new", 0, 1234)


def test_transactions_are_committed_and_aborted(new_fleet):
    fleet = new_fleet("bwrap")
    fleet.create_topic("jobs", 1)
    client = fleet.client()
    with client.transaction():
        client.send({"id": "committed"})
        assert client.reader("jobs").read_all() == []
    with client.transaction(commit=False) as send_outside:
        client.send({"id": "aborted"})
        send_outside({"id": "plain"})
    assert fleet.offsets("jobs") == {0: 5}
    found = [(record.offset, record.body["id"]) for record in client.reader("jobs").read_all()]
    assert found == [(0, "committed"), (3, "plain")]


def test_s3_checks_signatures(services):
    env = services.s3.environment

    def listing(secret):
        keys = {"aws_access_key_id": env["AWS_ACCESS_KEY_ID"], "aws_secret_access_key": secret}
        s3 = boto3.client("s3", env["AWS_REGION"], endpoint_url=env["AWS_ENDPOINT_URL"], **keys)
        return s3.list_objects_v2(Bucket=services.s3.bucket, MaxKeys=1)

    assert listing(env["AWS_SECRET_ACCESS_KEY"])["Name"] == services.s3.bucket
    with pytest.raises(botocore.exceptions.ClientError, match="SignatureDoesNotMatch"):
        listing("wrong")


def test_a_reply_outside_the_schema_fails_its_reader(new_fleet, encoding):
    fleet = new_fleet("bwrap")
    fleet.create_topic("replies")
    client = fleet.client()
    client.send_raw(encode({"v": 1, "type": "result", "id": "j", "status": "fine"}, encoding), topic="replies")
    with pytest.raises(AssertionError, match="breaks its schema"):
        client.result("j")


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("", "unexpected exit"),
        ("print('==7==ERROR: AddressSanitizer: heap-use-after-free')", "sanitizer report"),
        ("print('../worker/a.c:1:2: runtime error: signed integer overflow')", "sanitizer report"),
    ],
)
def test_a_bad_ending_is_noticed(tmp_path, code, fault):
    process = program.Process([sys.executable, "-c", code], tmp_path / "log")
    process.popen.wait()
    with pytest.raises(AssertionError, match=fault):
        process.close()


def test_a_fleet_removes_what_is_its_own_and_nothing_else(new_fleet, services):
    fleets = [new_fleet(), new_fleet()]
    sandboxes = []
    for fleet in fleets:
        fleet.create_topic("jobs", 1)
        fleet.redis_client().set(f"{fleet.namespace}:key", 1)
        label = f"sandfleet.namespace={fleet.namespace}"
        services.docker.cli("create", "--pull=never", "--label", label, images.minimal().tag, "true")
        sandboxes.append(subprocess.Popen(["sleep", "180"]))
        (fleet.run_dir / "box").mkdir(parents=True)
        (fleet.run_dir / "box/pid").write_text(f"{sandboxes[-1].pid}\n")

    fleets[0].close()

    topics = fleets[1].admin().list_topics(timeout=60).topics
    for fleet, sandbox, left in zip(fleets, sandboxes, (False, True), strict=True):
        assert bool(containers(services.docker.host, f"sandfleet.namespace={fleet.namespace}")) == left
        assert bool(fleet.redis_keys()) == left
        assert (sandbox.poll() is None) == left
    assert f"{fleets[1].namespace}.jobs" in topics


def test_a_process_gets_only_the_settings_it_is_given_and_its_log_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDFLEET_BROKERS", "leaked")
    script = """
        trap 'exit 0' TERM
        echo 'not JSON' >&2
        echo '{"event": "ready", "worker": "'"$SANDFLEET_BROKERS$SANDFLEET_REDIS"'"}' >&2
        for _ in $(seq 1800); do sleep 0.1; done
    """
    process = program.Process(["sh", "-c", script], tmp_path / "log", {"SANDFLEET_REDIS": "given"})
    assert process.id == "given"
    assert process.logs("ready", worker="other") == []
    process.freeze()
    process.close()
    with pytest.raises(AssertionError, match="exited before logging"):
        process.wait_for("ready", count=2)
