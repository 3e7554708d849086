"""The checker must object to faults that are planted in a real fleet, and to each kind of forged history."""

import copy
import random

import pytest
from checker import History, violations
from workload import Workload

from harness.fleet import Fleet
from harness.servers.effects import Effects


def kinds(history):
    return {kind for kind, _ in violations(history)}


def start(fleet, effects=None):
    fleet.start_worker()
    work = Workload(fleet.client(), random.Random(1), sessions=1, effects=effects)
    for _ in range(4):
        work.visit_all()
    assert work.wait()
    return work


def forget(fleet, pattern):
    with fleet.redis_client() as redis:
        assert redis.delete(*redis.keys(f"{fleet.namespace}*{pattern}"))


def test_a_session_that_redis_forgets_is_caught(new_fleet):
    work = start(fleet := new_fleet("bwrap"))
    forget(fleet, ":session:s0")
    work.visit_all()
    assert work.wait()
    assert kinds(History.read(work.client)) == {"blank"}


def test_a_job_that_runs_twice_is_caught(new_fleet, private):
    work = start(fleet := new_fleet("bwrap", allow_network=True), effects := private(Effects()))
    forget(fleet, f":job:{work.jobs[1]['id']}")
    work.produce(work.jobs[1])
    work.visit_all()
    assert work.wait()
    assert kinds(History.read(work.client, effects)) == {"repeat differs", "doubled", "doubled outside"}


def test_a_lost_sandbox_is_caught(new_fleet):
    work = start(fleet := new_fleet("bwrap"))
    fleet.destroy_sandboxes()
    work.visit_all()
    assert work.wait()
    assert kinds(History.read(work.client)) == {"lost"}


@pytest.fixture(scope="module")
def sound(services):
    with Effects() as effects, Fleet(services, "bwrap", allow_network=True) as fleet:
        return History.read(start(fleet, effects).client, effects)


FORGERIES = {
    "no result": lambda history: history.results.pop(2),
    "unasked": lambda history: history.jobs.pop(),
    "out of order": lambda history: history.results[2][1].update(value=history.results[1][1]["value"]),
    "doubled": lambda history: history.results[2][1].update(value=history.results[3][1]["value"]),
    "copies differ": lambda history: history.results.append((b"2", history.results[1][1] | {"stdout": "other"})),
    "misreported": lambda history: history.results[2][1]["ran_on"].update(sandbox="another"),
    "blank": lambda history: history.results[2][1].update(value=[1, 1, 0]),
    "dead letter": lambda history: setattr(history, "dead", 1),
    "doubled outside": lambda history: history.outside.update(["s0-1"]),
    "ran unreported": lambda history: history.results[3][1].update(status="unavailable"),
    "no effect": lambda history: history.outside.pop("s0-1"),
}


def test_forged_histories_are_caught(sound):
    assert kinds(sound) == set()
    for kind, forge in FORGERIES.items():
        forge(history := copy.deepcopy(sound))
        assert kinds(history) == {kind}
