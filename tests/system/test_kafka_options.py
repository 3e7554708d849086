"""A user's own librdkafka options beside our presets: each either works, or is refused with what to do about it."""

import pytest

import sandfleet

WORKING = [
    {"message.max.bytes": "10485760"},
    {"receive.message.max.bytes": "1500000"},
    {"reconnect.backoff.ms": "2000"},
    {"reconnect.backoff.max.ms": "20"},
    {"heartbeat.interval.ms": "7000"},
    {"enable.gapless.guarantee": "true", "enable.partition.eof": "true", "group.id": "mine"},
    {"acks": "1", "enable.idempotence": "false"},
]
IDEMPOTENCE = "sets enable.idempotence=true"
REFUSED = [
    ("acks", "1", IDEMPOTENCE),
    ("retries", "0", IDEMPOTENCE),
    ("max.in.flight", "10", IDEMPOTENCE),
    ("transactional.id", "mine", "remove"),
]


def as_flags(options):
    return [f"-X{name}={value}" for name, value in options.items()]


def python_client(fleet, options):
    return sandfleet.Client(brokers=fleet.kafka.brokers, namespace=fleet.namespace, kafka_options=options)


@pytest.mark.parametrize("options", WORKING, ids=lambda options: next(iter(options)))
def test_an_option_works_in_a_worker_the_commands_and_python(new_fleet, options):
    fleet = new_fleet("bwrap")
    fleet.start_worker(*as_flags(options))
    fleet.client().send_raw(b"no id")
    done = fleet.command("run", "-c", "print(6 * 7)", *as_flags(options))
    assert (done.returncode, done.stdout) == (0, "42\n"), done.stderr
    for argv in ["status"], ["status", "dead"]:
        done = fleet.command(*argv, *as_flags(options))
        assert done.returncode == 0, done.stderr
    with python_client(fleet, options) as client:
        assert client.execute("6 * 7").value == 42


@pytest.mark.parametrize(("name", "value", "advice"), REFUSED)
def test_an_option_that_cannot_work_is_named_with_advice(new_fleet, name, value, advice):
    fleet = new_fleet("bwrap")
    for argv in ["worker"], ["run", "-c", "1", "--wait=5s"]:
        done = fleet.command(*argv, f"-X{name}={value}", timeout=60)
        assert done.returncode != 0 and name in done.stderr and advice in done.stderr, done.stderr
    with pytest.raises((ValueError, sandfleet.Unreachable), match=f"{name}.*{advice}"):
        python_client(fleet, {name: value}).execute("1")


def test_the_new_group_protocol_is_refused_by_the_program_and_ignored_by_python(served):
    done = served.command("worker", "-Xgroup.protocol=consumer", timeout=60)
    assert done.returncode != 0 and "group.protocol" in done.stderr and "remove" in done.stderr, done.stderr
    with python_client(served, {"group.protocol": "consumer", "session.timeout.ms": 45000}) as client:
        assert client.execute("6 * 7").value == 42
