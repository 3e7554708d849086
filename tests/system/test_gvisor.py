"""What is particular to gVisor, as a backend and as Docker's runtime: what the guest does in place of its kernel."""

import contextlib
import json
import os
import shutil

import pytest

from harness import images
from harness.client import outcome
from harness.examples import examples
from harness.fleet import GVISOR, require_root
from harness.machine import wait_until
from harness.servers.docker import MockEngine

BASH = {"language": "bash"}
both_ways = pytest.mark.parametrize("backend", GVISOR)
as_backend = pytest.mark.parametrize("backend", ["gvisor"])
both_kinds = pytest.mark.parametrize("writable", [False, True], ids=["default", "writable"])

HARM_THE_GUEST = """
import ctypes, fcntl, os, re, stat
libc = ctypes.CDLL(None)
for number in range(1, 65):
    libc.kill(1, number), libc.tgkill(1, 1, number), libc.sigqueue(1, number, 0)
reader, writer = os.pipe()
fcntl.fcntl(reader, fcntl.F_SETOWN, 1)
libc.fcntl(reader, fcntl.F_SETSIG, 9)
fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
os.write(writer, b'x')
def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
paths = [f'/proc/1/fd/{fd}' for fd in os.listdir('/proc/1/fd')]
sockets = [path for path in paths if works(os.stat, path) and stat.S_ISSOCK(os.stat(path).st_mode)]
{
    'memory': works(os.open, '/proc/1/mem', os.O_RDONLY),
    'trace': libc.ptrace(16, 1, 0, 0) == 0,
    'program': works(os.open, '/.sandfleet/guest', os.O_WRONLY) or works(os.rename, '/.sandfleet', '/moved'),
    'keys': re.search('[0-9a-f]{128}', open('/proc/1/environ').read()) is not None,
    'inbox': not sockets or any(works(os.open, path, os.O_RDWR) for path in sockets),
    'log': any(os.stat(f'/proc/1/fd/{fd}').st_rdev != os.stat('/dev/null').st_rdev for fd in (1, 2)),
    'limit': os.path.exists('/sys/fs/cgroup/pids/pids.max'),
}
"""


@both_ways
def test_a_limit_on_processor_time_ends_a_loop_and_ignores_waiting(session):
    """The job that waits starts no process, since gVisor would charge a start for the time that it waits for a core."""
    session.ok("import time")
    session.ok("time.sleep(4)", cpu_timeout_s=3)
    spun = session.run("while True: pass", cpu_timeout_s=0.5)
    assert spun["status"] == "timeout" and "processor time" in spun["error"]["message"]


@both_ways
@both_kinds
def test_code_cannot_harm_the_guest(new_session, writable):
    session = new_session(sandbox={"writable": writable})
    assert "gVisor" in session.ok("dmesg", **BASH)["stdout"]
    assert [name for name, done in session.ok(HARM_THE_GUEST)["value"].items() if done] == []
    after = session.ok("writer > 0")
    assert (after["value"], after["session_state"]) == (True, "kept")


@both_ways
def test_the_guest_touches_files_only_as_the_jobs_user(new_session):
    session = new_session(sandbox={"writable": True})
    session.ok("echo secret > /tmp/roots; chmod 600 /tmp/roots", **BASH)
    session.ok(op="write_files", files=[{"path": "/tmp/theirs", "text": "a"}], run_as="1500:1600")
    assert session.job(op="read_file", path="/tmp/roots", run_as="1500:1600")["status"] != "ok"
    session.ok(op="write_files", files=[{"path": "/tmp/ours", "text": "a"}])
    look = ["sh", "-c", "id -u; stat -c %u:%g /tmp/theirs /tmp/ours"]
    assert session.ok(op="command", argv=look, run_as="1500")["stdout"].split() == ["1500", "1500:1600", "0:0"]


@as_backend
def test_a_signal_stops_a_terminals_command_and_a_timeout_spares_a_programs_daemon(session):
    session.ok(op="spawn", process="shell", argv=["bash", "--norc"], terminal={"rows": 24, "columns": 80})

    def printed(text):
        return text in session.ok(op="process", process="shell", wait_s=1)["stdout"]

    daemon = "until [ -e go ]; do sleep 0.05; done; (setsid sleep 3001 &)"
    session.ok(op="process", process="shell", stdin=f"{daemon}; sh -c 'echo up$((1 + 1)); exec sleep 3002'\n")
    job = session.send("touch go; sleep 3003", **BASH)
    wait_until(lambda: printed("up2"), "the command to start")
    session.client.send({"op": "cancel", "target": job})
    assert session.client.result(job)["status"] == "cancelled"

    def sleeping():
        return session.run("cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '300.'", **BASH)["stdout"].split()

    wait_until(lambda: sorted(sleeping()) == ["3001", "3002"], "only the job's own process to end")
    session.ok(op="process", process="shell", signal="INT")
    wait_until(lambda: sleeping() == ["3001"], "the command to be interrupted")


@pytest.mark.parametrize("backend", ["runsc"])
def test_a_later_worker_attaches_under_a_runtime_with_no_network(new_fleet, backend):
    fleet = new_fleet(backend, images.minimal(), docker_runtime="runsc-offline")
    first = fleet.start_worker()
    session = fleet.client().session()
    session.ok("import socket; server = socket.create_server(('127.0.0.1', 8000))")
    first.kill()
    fleet.start_worker()
    after = session.ok("socket.create_connection(('127.0.0.1', 8000)).getpeername()[1]")
    assert (after["value"], after["session_state"]) == (8000, "kept")


@as_backend
def test_a_sandbox_counts_its_own_processors_but_is_tied_to_none(fleet, new_session):
    result = new_session(sandbox={"cpus": 0.5}).ok("import os; os.cpu_count()")
    assert result["value"] == 1
    (cgroup, *_) = [each for each in fleet.bwrap_cgroups() if each.name.endswith(result["ran_on"]["sandbox"])]
    allowed = set()
    for pid in (cgroup / "cgroup.procs").read_text().split():
        with contextlib.suppress(OSError):
            allowed |= {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir(f"/proc/{pid}/task")}
    assert allowed == {frozenset(os.sched_getaffinity(0))}


@as_backend
def test_the_cgroup_ends_a_sandbox_whose_memory_the_guest_cannot_see(new_session):
    session = new_session(sandbox={"memory_mb": 64})
    pipes = "import os\nfor _ in range(12_000): os.write(os.pipe()[1], bytes(65536))"
    assert outcome(session.run(pipes, timeout_s=150)) == ("out_of_memory", "SandboxOutOfMemory")


@as_backend
def test_the_image_stays_as_it_is_and_a_sandbox_leaves_nothing(new_fleet, backend, tmp_path):
    image = tmp_path / "odd, name: here"
    shutil.copytree(images.only_bash().root, image, symlinks=True)
    before = {path: path.lstat().st_ctime_ns for path in [image, *image.rglob("*")]}
    fleet = new_fleet(backend, str(image), allow_writable=True, changes_dir=tmp_path / "changes: here")
    fleet.start_worker()
    with fleet.client().session(sandbox={"writable": True}) as session:
        script = "echo new > /usr/new && echo $(</usr/new)"
        assert session.ok(op="command", argv=["bash", "-c", script])["stdout"] == "new\n"
        cgroups = fleet.bwrap_cgroups()
    wait_until(lambda: not list(fleet.run_dir.glob("gvisor/*/")), "the sandbox's folder to go")
    assert cgroups and not any(cgroup.exists() for cgroup in cgroups)
    assert {path: path.lstat().st_ctime_ns for path in [image, *image.rglob("*")]} == before
    assert os.listdir(tmp_path / "changes: here") == []


def doctor(fleet, *argv, env=None):
    done = fleet.command("doctor", "--json", f"--run-dir={fleet.run_dir}", *argv, env=env)
    findings = map(json.loads, done.stdout.splitlines())
    return {each["check"]: (each["verdict"], each["detail"]) for each in findings}


@as_backend
def test_the_doctor_checks_runsc_the_image_and_writable(new_fleet, backend, tmp_path):
    fleet = new_fleet(backend, images.minimal())
    sound = doctor(fleet, "--allow-writable")
    checks = ["runsc", "cgroups", "image", "writable", "sandbox"]
    assert [sound[f"gvisor.{check}"][0] for check in checks] == ["ok"] * 5
    assert doctor(fleet, f"--image={tmp_path}")["gvisor.image"] == (
        "fail",
        f"image {tmp_path}: not a root directory, for it has no usr or bin",
    )
    old = tmp_path / "runsc"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && exec echo runsc version 1\necho unknown platform >&2; exit 1\n')
    old.chmod(0o755)
    verdict, detail = doctor(fleet, env={"PATH": str(tmp_path)})["gvisor.runsc"]
    assert (verdict, "20240729 or later" in detail, "unknown platform" in detail) == ("fail", True, True)
    assert not list(fleet.run_dir.glob("gvisor/*/"))


@pytest.mark.parametrize(
    ("usual", "flags", "complaint"),
    [
        ("runsc", {}, "say so with --docker-runtime runsc"),
        ("runc", {"docker_runtime": "runsc", "nested_bwrap": True}, "--nested-bwrap cannot go with gVisor"),
    ],
)
def test_a_docker_worker_stops_at_settings_that_cannot_work(new_fleet, usual, flags, complaint):
    with MockEngine(info={"DefaultRuntime": usual, "Runtimes": {"runsc": {}}}) as engine:
        worker = new_fleet("docker").start_worker(env=engine.environment, wait=False, **flags)
        assert worker.wait() != 0
        assert complaint in worker.output()


def test_the_manuals_example_runs_on_the_hosts_files(services, tmp_path):
    require_root()
    examples("docs/operating/gvisor.md")[0].run(tmp_path)
