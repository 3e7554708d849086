"""Spawned programs and the fields that say how a command runs, through a fleet."""

import base64
import random
import re

import pytest

from harness import images
from harness.fleet import Fleet
from harness.gate import Gate
from harness.machine import wait_until

TERMINAL = {"rows": 24, "columns": 80}


@pytest.fixture(scope="module", params=["docker", "docker-nested", "docker-writable", "bwrap"])
def rig(request, services):
    backend, _, variant = request.param.partition("-")
    image = images.with_bubblewrap() if variant == "nested" else images.minimal()
    settings = {"nested_bwrap": variant == "nested", "writable": variant == "writable", "allow_writable": True}
    with Fleet(services, backend, image, **settings) as fleet:
        fleet.worker = fleet.start_worker()
        fleet.writable = variant == "writable"
        fleet.shared_client = fleet.client()
        yield fleet


@pytest.fixture
def client(rig):
    return rig.shared_client


class Program:
    def __init__(self, session, *argv, **fields):
        self.session, self.offset, self.unread = session, 0, ""
        self.name = session.ok(op="spawn", argv=argv, **fields)["value"]["process"]

    def act(self, **fields):
        result = self.session.ok(op="process", process=self.name, stdout_offset=self.offset, **fields)
        self.offset = result["value"]["stdout_offset"]
        self.unread += result["stdout"]
        return result

    def expect(self, pattern, **fields):
        self.act(**fields)
        while not (found := re.search(pattern, self.unread)):
            assert self.act(wait_s=60)["stdout"], self.unread
        self.unread = self.unread[found.end() :]

    def wait(self, **fields):
        value = self.act(**fields)["value"]
        while value["running"] or value["more"]:
            value = self.act(wait_s=60)["value"]
        return value["exit_code"]


def outcome(result):
    return result["status"], result["error"]["name"]


def test_a_terminal_outlives_a_timeout_and_a_worker(rig, session):
    shell = Program(session, "bash", "--norc", terminal=TERMINAL)
    shell.expect("slept-1", stdin="word=kept; sh -c 'echo slept-$((1)); exec sleep 600'\n")
    assert session.job(op="command", argv=["sleep", "600"], timeout_s=0.2)["status"] == "timeout"
    shell.expect("Stopped", stdin="\x1a")
    shell.act(stdin="kill -9 %1; echo unread-$((2))\n")

    rig.worker.kill()
    rig.worker = rig.start_worker()
    shell.expect("unread-2")
    shell.expect("kept 9 99", stdin="echo $word $(stty size)\n", terminal={"rows": 9, "columns": 99})
    shell.expect("slept-3", stdin="sh -c 'echo slept-$((3)); exec sleep 600'\n")
    shell.act(signal="INT")
    assert shell.wait(stdin="exit\n") == 130


def test_a_signal_reaches_the_program_and_reset_ends_the_rest(session):
    trapping = Program(session, "sh", "-c", "trap 'echo caught; exit 7' TERM; echo ready; sleep 600 & wait")
    trapping.expect("ready")
    assert (trapping.wait(signal="TERM"), trapping.unread) == (7, "\ncaught\n")
    assert Program(session, "sleep", "600").wait(signal="KILL") == 137
    left = Program(session, "sleep", "600")
    assert [entry["exit_code"] for entry in session.ok(op="list_processes")["value"]] == [7, 137, None]
    session.ok(op="reset", keep_files=True)
    assert outcome(session.job(op="process", process=left.name)) == ("rejected", "ProcessNotFound")


@pytest.mark.parametrize("rig", ["docker-writable"], indirect=True)
def test_a_read_does_not_take_a_reset_for_a_lost_session(session):
    waiting = session.send(op="process", process=Program(session, "cat").name, wait_s=5)
    session.ok(op="list_processes")
    session.ok(op="reset")
    assert session.client.result(waiting)["status"] in ("rejected", "ok")  # It is `ok` if the wait ended first.


def test_binary_output_is_exact_and_nothing_is_cut_from_a_read(session):
    data = random.Random(1).randbytes(40_000) + b"\x01" * 150_000
    program, seen = Program(session, "cat"), b""
    result = program.act(data=base64.b64encode(data).decode(), close_stdin=True)
    while True:
        exact = (
            base64.b64decode(result["stdout_ref"]["data"]) if result.get("stdout_ref") else result["stdout"].encode()
        )
        assert "bytes omitted" not in result["stdout"]
        seen += exact
        if not result["value"]["running"] and not result["value"]["more"]:
            break
        result = program.act(wait_s=60)
    assert seen == data


@pytest.mark.parametrize("rig", ["bwrap"], indirect=True)
def test_large_files_pass_beside_a_job_and_give_their_slots_back(session):
    session.ok(op="command", argv=["truncate", "-s", "300000", "large"])
    gate = Gate(session)
    uris = {session.ok(op="read_file", path="large", concurrent=True)["artifacts"][0]["uri"] for _ in range(66)}
    (uri,) = uris
    session.ok(op="write_files", files=[{"path": "copy", "uri": uri}], concurrent=True)
    assert gate.finish()["artifacts"] == []
    session.ok(op="command", argv=["cmp", "large", "copy"])


def test_cwd_and_stdin_path(session):
    data = bytes(range(256)) * 1000
    files = [{"path": "sub/in", "data": base64.b64encode(data).decode()}]
    ran = session.ok(op="command", argv=["sh", "-c", "pwd; cmp - in"], cwd="sub", stdin_path="sub/in", files=files)
    assert ran["stdout"].endswith("/sub\n")
    Program(session, "pwd", cwd="/tmp").expect("^/tmp\n")
    assert session.ok("import sys; len(sys.stdin.buffer.read())", stdin_path="sub/in")["value"] == len(data)
    assert session.ok("sys.stdin.read()")["value"] == ""
    assert session.ok("wc -c", language="bash", stdin_path="sub/in")["stdout"] == f"{len(data)}\n"

    session.ok(op="command", argv=["truncate", "-s", "10G", "huge"], collect=[])
    for job, name in [
        ({"op": "command", "argv": ["true"], "cwd": "missing"}, "FileNotFound"),
        ({"op": "spawn", "argv": ["true"], "cwd": "sub/in"}, "InvalidPath"),
        ({"op": "command", "argv": ["true"], "stdin_path": "missing"}, "FileNotFound"),
        ({"code": "1", "stdin_path": "sub"}, "InvalidPath"),
        ({"code": "1", "stdin_path": "huge"}, "InputTooLarge"),
    ]:
        result = session.job(**job)
        assert outcome(result) == ("rejected", name)
        assert result["error"]["message"].startswith(("cwd: ", "stdin_path: "))
    assert session.ok(op="command", argv=["head", "-c", "3"], stdin_path="huge")["stdout"] == "\0\0\0"


def test_usage_is_the_jobs_own(session):
    big = session.ok(op="command", argv=["python3", "-c", "import time; held = b'x' * (90 << 20); time.sleep(2.5)"])
    assert big["metrics"]["peak_memory_mb"] >= 90
    assert session.ok("len(b'x' * (90 << 20))")["metrics"]["peak_memory_mb"] >= 90
    assert session.ok("1")["metrics"]["peak_memory_mb"] < 60
    spun = session.job(op="command", argv=["sh", "-c", "(while :; do :; done) & wait"], cpu_timeout_s=0.2)
    assert (spun["status"], "processor time" in spun["error"]["message"]) == ("timeout", True)


@pytest.mark.parametrize("rig", ["docker"], indirect=True)
def test_a_program_that_is_killed_for_memory_does_not_change_a_jobs_status(new_session):
    session = new_session(sandbox={"memory_mb": 128})
    hog = "python3 -c 'bytes(1).ljust(300 << 20)'"
    shell = Program(session, "sh", "-c", f"until [ -e go ]; do sleep 0.05; done; {hog}; touch killed; exec cat")
    failed = session.job(op="command", argv=["sh", "-c", "touch go; until [ -e killed ]; do sleep 0.05; done; exit 3"])
    assert (outcome(failed), failed["exit_code"]) == (("error", "NonZeroExit"), 3)
    assert "sandbox.memory_mb" in failed["stderr"]
    assert sorted(artifact["path"] for artifact in failed["artifacts"]) == ["go", "killed"]

    assert session.job(op="command", argv=["sh", "-c", hog])["status"] == "out_of_memory"
    assert session.run("bytes(1).ljust(300 << 20)")["status"] == "out_of_memory"
    assert shell.wait(close_stdin=True) == 0
    assert session.job(op="command", argv=["sh", "-c", f"{hog}; exit 3"])["status"] == "out_of_memory"


@pytest.mark.parametrize("rig", ["docker-writable"], indirect=True)
def test_run_as(session):
    shell = Program(session, "sh", terminal=TERMINAL, run_as="nobody")
    shell.expect("nobody nobody", stdin="echo $(id -un) $(stat -c %U $(tty))\n")
    assert shell.wait(signal="KILL") == 137
    session.ok(op="write_files", files=[{"path": "/root/private", "text": "x", "mode": 0o600}])
    assert session.job(op="command", argv=["cat"], run_as="nobody", stdin_path="/root/private")["stdout"] == ""
    assert session.ok(op="command", argv=["cat"], stdin_path="/root/private")["stdout"] == "x"
    for op in ("command", "spawn"):
        unknown = session.job(op=op, argv=["true"], run_as="nemo", files=[{"path": "/unwritten", "text": ""}])
        assert (unknown["status"], "nemo" in unknown["error"]["message"]) == ("rejected", True)
    assert outcome(session.job(op="read_file", path="/unwritten")) == ("rejected", "FileNotFound")


def test_concurrent_jobs_alone_keep_an_e2b_sandbox_alive(new_fleet, services):
    account = services.e2b.account()
    fleet = new_fleet("e2b", e2b=account, pool_size=0)
    owner = fleet.start_worker()
    program = Program(fleet.client().session(), "cat")
    owner.kill()
    fleet.start_worker()

    def extensions():
        return sum(request["path"].endswith("/timeout") for request in account.requests())

    before = extensions()
    program.expect("typed", stdin="typed\n")
    wait_until(lambda: extensions() > before, "the sandbox's life to be extended")


def test_a_program_is_found_by_its_pid_and_killed_at_its_time(session):
    started = session.ok(op="spawn", argv=["sleep", "600"], kill_after_s=0.1)["value"]
    value = session.ok(op="process", pid=started["pid"], wait_s=60)["value"]
    assert (value["process"], value["exit_code"], value["timed_out"]) == (started["process"], 137, True)
    for fields in {"pid": 999_999}, {"pid": 999_999, "process": started["process"]}:
        assert outcome(session.job(op="process", wait_s=300, **fields)) == ("rejected", "ProcessNotFound")
    assert Program(session, "cat", close_stdin=True, kill_after_s=600).wait() == 0


@pytest.mark.parametrize("rig", ["docker", "docker-writable", "bwrap"], indirect=True)
def test_setsid_keeps_the_pid_the_exit_code_and_the_signals(session):
    program = Program(session, "setsid", "sh", "-c", "echo $$; exec sleep 600", allow_setsid=True)
    program.expect(f"^{program.act()['value']['pid']}\n")
    assert program.wait(signal="TERM") == 143
    assert program.act()["value"]["signal"] == 15
    assert Program(session, "setsid", "sh", "-c", "exit 7", allow_setsid=True).wait() == 7


def test_held_output_waits_for_its_reader_but_not_for_ever(session):
    flood = "sh", "-c", "yes | head -c 6000000"
    held = Program(session, *flood, hold_output_s=600)
    assert (held.wait(), len(held.unread)) == (0, 6_000_000)
    Program(session, *flood, hold_output_s=0.1)
    wait_until(lambda: not session.ok(op="list_processes")["value"][-1]["running"], "the program to end unread")


def test_a_concurrent_spawn_starts_beside_a_job_and_only_once(session):
    gate = Gate(session)
    job = {"id": f"{gate.id}-spawn", "op": "spawn", "argv": ["sh", "-c", "echo x >> once"], "concurrent": True}
    assert session.ok(**job)["value"] == session.ok(**job)["value"]
    assert session.ok(op="process", process=job["id"], wait_s=60)["value"]["exit_code"] == 0
    assert gate.finish()["status"] == "ok"
    assert session.ok("open('once').read()")["value"] == "x\n"
