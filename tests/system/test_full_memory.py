"""Files count as a sandbox's memory, and no kill frees them. Filling it with them is still the code's fault."""

from pathlib import Path

import pytest

from harness import images
from harness.client import outcome
from harness.machine import wait_until

bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])
with_a_memory_limit = pytest.mark.parametrize("backend", ["docker", "bwrap"])  # E2B cannot set that limit.

SHARED_MEMORY = """
import ctypes
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(200):
    address = libc.shmat(libc.shmget(0, 1 << 20, 0o1600), None, 0)
    ctypes.memset(address, 1, 1 << 20)
    libc.shmdt(ctypes.c_void_p(address))
"""
MESSAGES = """
import ctypes
libc, message = ctypes.CDLL(None), bytes([1] * 8200)
for _ in range(8000):
    queue = libc.msgget(0, 0o1600)
    for _ in range(2):
        libc.msgsnd(queue, message, 8192, 0)
"""
FILL = "head -c 60M /dev/zero >/tmp/a; exec head -c 60M /dev/zero >b"
LOCKED_FILL = "mkdir /tmp/d; exec >/tmp/d/a; chmod 0 /tmp/d; exec head -c 76M /dev/zero"
# Each uses more than 100 MB, with the 28 MB that are there already, in a way that outlives its processes.
FILLERS = {
    "python": {"code": "for p in '/tmp/a', 'b':\n    with open(p, 'wb') as f: f.writelines([bytes(1 << 20)] * 60)"},
    "bash": {"code": FILL, "language": "bash"},
    "command": {"op": "command", "argv": ["sh", "-c", FILL]},
    "locked": {"op": "command", "argv": ["sh", "-c", LOCKED_FILL]},
    "empty files": {"op": "command", "argv": ["sh", "-c", "i=0; while [ $((i += 1)) -lt 200000 ]; do :>/tmp/$i; done"]},
    "shared memory": {"code": SHARED_MEMORY},
    "semaphores": {"code": "import ctypes\nfor _ in range(100): ctypes.CDLL(None).semget(0, 30_000, 0o1600)"},
    "messages": {"code": MESSAGES},
}


@with_a_memory_limit
@pytest.mark.parametrize("filler", FILLERS)
def test_filling_the_memory_with_files_is_the_codes_fault(new_session, filler):
    session = new_session(sandbox={"memory_mb": 100, "durable": True})
    session.ok("echo -n kept >earlier; head -c 28M /dev/zero >large; sleep 0.02", language="bash")  # A clock tick.
    result = session.job(**FILLERS[filler], timeout_s=150)
    assert (result["status"], result["ran_on"]["attempt"], result.get("checkpoint_error")) == ("out_of_memory", 1, None)
    assert "removed" in result["stderr"]
    after = session.ok("import os; [open('earlier').read(), os.path.getsize('large')]")
    assert (after["value"], after["session_state"], after["stderr"]) == (["kept", 28 << 20], "kept", "")


@with_a_memory_limit
def test_a_job_with_no_session_that_fills_the_memory_runs_once(client):
    result = client.call({**FILLERS["command"], "sandbox": {"memory_mb": 100}})
    assert (result["status"], result["ran_on"]["attempt"]) == ("out_of_memory", 1)


@bwrap_only
def test_a_background_process_that_fills_the_memory_does_not_lose_the_session(new_fleet, backend):
    fleet = new_fleet(backend, images.minimal(), memory_mb=100)
    fleet.start_worker()
    session = fleet.client().session()
    session.ok(f"(until [ -e go ]; do sleep 0.01; done; {FILL}) &", language="bash")
    (guest,) = fleet.bwrap_sandboxes().values()
    session.ok(op="write_files", files=[{"path": "go", "text": ""}])
    children = Path(f"/proc/{guest}/task/{guest}/children")
    wait_until(lambda: not children.exists() or not children.read_text(), "the sandbox's processes to end")
    result = session.ok("1")
    assert (result["session_state"], result["interpreter_lost"], "removed" in result["stderr"]) == ("kept", True, True)


MANY_MAPS = """
from _sandfleet import channel
channel.send(b'{"type":"a","b":[%s{}]}' % (b'{},' * 190_000))
channel.receive()
"""


@with_a_memory_limit
def test_the_guest_takes_no_more_memory_than_is_left(new_session):
    session = new_session(sandbox={"memory_mb": 100})
    stored = session.ok("head -c 40M /dev/zero >a", language="bash")["artifacts"][0]["uri"]
    session.ok("rm a; head -c 72M /dev/zero >/tmp/a", language="bash")

    refused = session.job(op="write_files", files=[{"path": "b", "uri": stored}])
    assert (refused["status"], refused["error"]["name"]) == ("error", "DiskFull")
    loud = session.ok("head -c 30M /dev/zero; head -c 30M /dev/zero >&2", language="bash")
    assert loud["stdout_ref"]["cut_from"] == loud["stderr_ref"]["cut_from"] == 30 << 20
    maps = session.run(MANY_MAPS)
    assert maps["status"] == "out_of_memory"
    long_names = "p = '/'.join(['d' * 250] * 15); os.makedirs(p); os.chdir(p)\nfor n in range(3000): os.mknod(str(n))"
    result = session.ok("import os; " + long_names)
    assert len(result["artifacts"]) + result["artifacts_omitted"] == 3000
    after = session.run("os.path.getsize('/tmp/a')")
    assert (after.get("value"), after["stderr"], after["error"]) == (72 << 20, "", None)


# The filler gives up the score that marks it to go first, and is smaller than the guest, which holds the job's file.
# A memfd counts towards neither.
FILL_A_MEMFD = """
import os
os.write(os.open('/proc/self/oom_score_adj', os.O_WRONLY), b'0')
os.dup2(os.memfd_create('filler'), 1)
os.execvp('head', ['head', '-c', '200M', '/dev/zero'])
"""
GUEST_KILLER = {
    "op": "command",
    "argv": ["python3", "-c", FILL_A_MEMFD],
    "files": [{"path": "large", "text": "x" * 900_000}],
}


@with_a_memory_limit
@pytest.mark.parametrize("kind", ["sessionless", "plain", "durable"])
def test_getting_the_guest_killed_for_memory_is_the_codes_fault(client, new_session, kind):
    if kind == "sessionless":
        session, send = None, lambda **job: client.call({**job, "sandbox": {"memory_mb": 100}})
    else:
        session = new_session(sandbox={"memory_mb": 100, "durable": kind == "durable"})
        session.ok("echo kept >earlier", language="bash")
        send = session.job
    result = send(**GUEST_KILLER)
    assert outcome(result) == ("out_of_memory", "SandboxOutOfMemory")
    assert (result["exit_code"], result["ran_on"]["attempt"]) == (137, 1)
    assert send(id=result["id"], **GUEST_KILLER)["ran_on"] == result["ran_on"]
    if session:
        after = session.run("cat earlier", language="bash")
        if kind == "durable":
            assert (after["session_state"], after["stdout"]) == ("restored", "kept\n")
        else:
            assert (after["status"], after["error"]["name"]) == ("session_lost", "SandboxGone")


@with_a_memory_limit
def test_an_earlier_kill_for_memory_does_not_make_a_later_loss_the_codes_fault(new_fleet, backend):
    fleet = new_fleet(backend, images.minimal(), memory_mb=100)
    fleet.start_worker()
    client = fleet.client()
    session = client.session()
    assert outcome(session.run("b'x' * (200 << 20)")) == ("out_of_memory", "OutOfMemory")
    job = session.send("sleep 120", language="bash", stream=True)
    client.event(job, "started")
    fleet.destroy_sandboxes()
    assert outcome(client.result(job)) == ("interrupted", "SandboxGone")
