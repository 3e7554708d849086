"""Three brokers with replication 3: the death of one, and what the doctor says of the topics' replicas."""

import json
import re

import pytest

from harness import images
from harness.gateway import Gateway, answer_on
from harness.servers.kafka import KafkaCluster

pytestmark = pytest.mark.timeout(900)


def replica_findings(fleet):
    """Maps the last part of a topic's name to the verdict and the harm."""
    done = fleet.command("doctor", "--json", "--image=/nonexistent", f"--run-dir={fleet.run_dir}")
    return {
        found[1]: (finding["verdict"], found[2])
        for finding in map(json.loads, done.stdout.splitlines())
        if (found := re.fullmatch(r".*\.(\w+) has min.insync.replicas=\d and 3 replicas: (.*)", finding["detail"]))
    }


def test_the_death_of_a_broker_is_not_blamed_on_the_workers_and_the_doctor_knows_what_it_stops(private, new_fleet):
    """One test, because the brokers are slow to start."""
    kafka = private(KafkaCluster())
    ill_set = new_fleet("bwrap", kafka=kafka)
    for name, least in {"jobs": 1, "control": 2, "replies": 3}.items():
        ill_set.create_topic(name, 1, config={"min.insync.replicas": least})
    assert replica_findings(ill_set) == {
        "jobs": ("warn", "a record may be on one broker only, and be lost with it"),
        "replies": ("warn", "it refuses records while any one of its brokers is down"),
    }

    fleet = new_fleet("bwrap", images.minimal(), kafka=kafka)
    fleet.start_worker(wait=False), fleet.start_worker()
    gateways = [Gateway(fleet), Gateway(fleet, env={"SANDFLEET_REDIS": None})]

    def count_in_each_session():
        job = {"code": "count = globals().get('count', 0) + 1; count"}
        sent = [each.send({"session": f"s{each.port}-{n}", **job}) for each in gateways for n in range(3)]
        return [answer.get("value") or answer for _, answer in map(answer_on, sent)]

    assert count_in_each_session() == [1] * 6
    kafka.coordinator(f"{fleet.namespace}.workers").kill()  # The workers then lose their partitions too.
    for count in (2, 3, 4):
        assert count_in_each_session() == [count] * 6
    assert replica_findings(ill_set)["replies"] == ("fail", "too few are in sync, so it refuses records")
