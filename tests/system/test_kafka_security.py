"""Workers and clients on a Kafka that demands TLS and SASL, and that enforces the ACLs of docs/using/clients.md."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from harness.certificates import Certificates
from harness.machine import run, wait_until
from harness.servers.kafka import Kafka

PASSWORDS = {"worker": "w0rker-s3cret", "orchestrator": "0rch-s3cret", "outsider": "0ut-s3cret"}
WRONG = "n0t-the-s3cret"


def options(**properties):
    return [f"-X{name.replace('_', '.')}={value}" for name, value in properties.items()]


def sasl(certificates, user, mechanism="PLAIN", password=None):
    return options(
        security_protocol="SASL_SSL",
        ssl_ca_location=certificates.ca,
        sasl_mechanism=mechanism,
        sasl_username=user,
        sasl_password=password or PASSWORDS[user],
    )


def allow(fleet):
    grants = [
        ("worker", ResourceType.GROUP, AclOperation.READ, ["workers"]),
        ("worker", ResourceType.TOPIC, AclOperation.READ, ["jobs", "control"]),
        ("worker", ResourceType.TOPIC, AclOperation.WRITE, ["replies", "dead", "audit"]),
        ("worker", ResourceType.TOPIC, AclOperation.CREATE, [""]),
        ("orchestrator", ResourceType.TOPIC, AclOperation.WRITE, ["jobs", "control"]),
        ("orchestrator", ResourceType.TOPIC, AclOperation.READ, ["replies"]),
    ]
    prefixed, allowed = ResourcePatternType.PREFIXED, AclPermissionType.ALLOW
    bindings = [
        AclBinding(kind, f"{fleet.namespace}.{name}", prefixed, f"User:{user}", "*", operation, allowed)
        for user, kind, operation, names in grants
        for name in names
    ]
    admin = fleet.admin()
    for created in admin.create_acls(bindings).values():
        created.result(60)


def assert_no_secret(text):
    assert "s3cret" not in text


@pytest.mark.timeout(300)
def test_tls_sasl_and_acls(new_fleet, private, certificates, tmp_path):
    """One test, because this broker takes long to start."""
    authorizer = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client",
    }
    kafka = private(Kafka(tls=certificates, users=PASSWORDS, settings=authorizer))
    fleet = new_fleet("bwrap", kafka=kafka, env={"SANDFLEET_BROKERS": kafka.sasl_brokers}, log_level="debug")
    allow(fleet)
    secrets = tmp_path / "kafka.properties"
    secrets.write_text("".join(f"{option[2:]}\n" for option in sasl(certificates, "worker")))
    worker = fleet.start_worker("-Xdebug=all", kafka_options_file=secrets)
    refused = fleet.start_worker(*sasl(certificates, "worker", password=WRONG), wait=False)

    mutual = options(security_protocol="SSL", ssl_ca_location=certificates.ca) + ["--brokers", kafka.tls_brokers]
    identity = options(ssl_certificate_location=certificates.client_cert, ssl_key_location=certificates.client_key)
    speaks_scram = tuple(map(int, run("pkg-config", "--modversion", "rdkafka").split("."))) >= (2, 6, 1)
    attempts = {
        "scram" if speaks_scram else "needs librdkafka 2.6.1": sasl(certificates, "orchestrator", "SCRAM-SHA-256"),
        "plain": sasl(certificates, "orchestrator"),
        "mutual": mutual + identity,
        "Authentication failed": sasl(certificates, "orchestrator", password=WRONG),
        "authorization failed": sasl(certificates, "outsider"),
        "certificate verify failed": sasl(Certificates(tmp_path / "stranger"), "orchestrator"),
        "cannot reach Kafka": mutual,
    }

    def attempt(name):
        code = "import os; print(6 * 7, os.environ)"
        return fleet.command("run", "--json", "-c", code, "--log-level=debug", *attempts[name])

    with ThreadPoolExecutor(4) as pool:  # A client that cannot log in keeps trying for 10 s.
        outcomes = dict(zip(attempts, pool.map(attempt, attempts), strict=True))
    for name, done in outcomes.items():
        assert_no_secret(done.stdout + done.stderr)
        if " " in name:
            assert done.returncode == 125
            assert name in done.stderr.splitlines()[-1] and "the job was not sent" in done.stderr
        else:
            assert json.loads(done.stdout)["stdout"].startswith("42 "), done.stderr

    wait_until(lambda: "Authentication failed" in refused.output(), "the worker to say why it cannot join")
    assert not refused.logs("ready")
    for process in (worker, refused):
        process.stop()
        assert_no_secret(process.output())
