"""The contract that every backend keeps: create, connect, extend, destroy and list."""

import pytest

from harness.gate import Gate
from harness.machine import wait_until

pytestmark = pytest.mark.parametrize("backend", ["docker", "bwrap", "e2b"])


def test_a_sandbox_serves_one_session_from_open_to_close(fleet, session, backend):
    ran_on = session.ok(op="open")["ran_on"]
    assert (ran_on["backend"], ran_on["image"]) == (backend, fleet.image)
    assert ran_on["sandbox"] in fleet.sandboxes()
    assert session.ok("import os\nos.getcwd(), os.getuid() != 0")["value"] == ["/workspace", True]

    content = bytes(range(256)) * 2000
    session.ok(op="write_files", files=[{"path": "in.bin", "data": content}])
    (artifact,) = session.ok("open('out.bin', 'wb').write(open('in.bin', 'rb').read() * 10)")["artifacts"]
    with open(artifact["uri"].removeprefix("file://"), "rb") as stored:
        assert stored.read() == content * 10

    places = "/workspace/left /tmp/left /dev/shm/left ~/left"
    session.ok(f"mkdir {places} && touch /tmp/left/file && chmod 0 {places}; chmod 0 /tmp; true", language="bash")
    assert session.ok(op="reset")["ran_on"]["sandbox"] == ran_on["sandbox"]
    assert session.run(f"ls -d {places}", language="bash")["stdout"] == ""

    session.ok(op="close")
    wait_until(lambda: ran_on["sandbox"] not in fleet.sandboxes(), "the sandbox to be destroyed")


def test_sandboxes_outlive_their_worker_and_the_next_one_deals_with_each(new_fleet, backend):
    fleet = new_fleet(backend, sweep_interval="1s", guest_grace="10m")
    first, client = fleet.start_worker(), fleet.client()
    busy, idle, forgotten = client.session(), client.session(), client.session()
    kept = busy.ok("runs = 0")["ran_on"]["sandbox"]
    orphan = forgotten.ok("1")["ran_on"]["sandbox"]
    gate = Gate(busy, before="runs += 1\nprint('before')", after="print('after')")
    due = idle.ok("1", sandbox={"idle_timeout_s": 4})["ran_on"]["sandbox"]
    first.kill()
    assert fleet.sandboxes() | {due} == {kept, orphan, due}  # On a slow machine, the first worker may have reaped it.
    with fleet.redis_client() as redis:
        (known,) = [key for key in fleet.redis_keys() if key.endswith(":sandboxes")]
        assert redis.srem(known, orphan) == 1

    second = fleet.start_worker()
    result = gate.finish()
    assert (result["status"], result["stdout"].split()) == ("ok", ["before", "after"])
    after = busy.ok("runs")
    assert (after["value"], after["session_state"], after["ran_on"]["worker"]) == (1, "kept", second.id)
    wait_until(lambda: fleet.sandboxes() == {kept}, "the reaper and the sweep")
    assert idle.run("1")["status"] == "session_lost"


def test_a_vanished_sandbox_is_reported_and_a_forsaken_one_ends_itself(new_fleet, backend):
    fleet = new_fleet(backend, guest_grace="5s")
    worker, client = fleet.start_worker(), fleet.client()
    session = client.session()
    job = session.send("import time; time.sleep(60)", stream=True)
    client.event(job, "started")
    fleet.destroy_sandboxes()
    assert client.result(job)["status"] == "interrupted"
    assert session.run("1")["status"] == "session_lost"

    # The job outlasts the sandbox's lifetime of 6 s, which the worker has to extend.
    brief = client.session(sandbox={"idle_timeout_s": 1})
    job = brief.send("import time; time.sleep(10); print('alive', flush=True); time.sleep(1)", stream=True)
    client.event(job, "stdout")
    worker.kill()
    wait_until(lambda: not fleet.sandboxes(), "the sandbox to end with no worker left")
