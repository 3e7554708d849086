"""Replacing every worker under load loses no job, runs none twice, and keeps each session's state and order."""

import pytest

from harness.load import Load
from harness.monitoring import probe

SESSIONS = 4


@pytest.mark.timeout(300)
def test_a_rolling_restart_under_load_loses_nothing(new_fleet, backend):
    fleet = new_fleet(backend, listen="127.0.0.1:0", drain_timeout="3s")
    old = [fleet.start_worker(), fleet.start_worker()]
    client = fleet.client()
    load = Load(client)
    load.open([client.session() for _ in range(SESSIONS)])
    held = client.session()  # Its job outlasts every drain.
    long_job = held.send("print('once'); release(); 'released'", tools=["release"], timeout_s=280)
    call = client.event(long_job, "tool_call")["call"]

    new = []

    def start_one():
        new.append(worker := fleet.start_worker(wait=False))
        load.until(lambda: worker.logs("listening") and probe(worker, "/ready")[0] == 200, "a new worker to be ready")

    def stop_one():
        (worker := old.pop()).terminate()
        load.until(lambda: not worker.alive, "an old worker to exit")
        assert worker.wait() == 0

    for step in (start_one, stop_one, stop_one, start_one):  # One pod is replaced with a surge, and one without.
        step()

    client.call({"op": "tool_result", "target": long_job, "call": call, "value": 1})
    result = client.result(long_job)
    assert (result["value"], result["stdout"], result["ran_on"]["attempt"]) == ("released", "once\n", 1)
    assert result["ran_on"]["worker"] in {worker.id for worker in new}

    load.assert_nothing_lost_or_doubled()
    assert len({client.result(job)["ran_on"]["worker"] for job in load.expected}) >= 3
    assert not [entry for worker in fleet.processes for entry in worker.logs("sandbox_lost")]
