"""The embedded stack: no Kafka, and nothing left behind however a command ends."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.machine import ROOT, wait_until
from harness.program import BINARY, environment, sandfleet
from harness.servers.docker import containers


def processes():
    """Maps the pid of each live process to its parent's, and its name."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            head, _, tail = stat.read_text().rpartition(") ")
            state, parent = tail.split()[:2]
            if state != "Z":
                found[int(stat.parent.name)] = (int(parent), head.partition("(")[2])
    return found


class Machine:
    """A place to run commands in, which can tell what they have left."""

    def __init__(self, services, directory):
        self.engine = services.docker
        self.directory = directory
        self.namespace = directory.name.replace("_", "-")
        self.pids = {}
        self.env = {
            "TMPDIR": directory,
            "XDG_CACHE_HOME": directory / "cache",
            "DOCKER_HOST": f"unix://{directory}/no-engine.sock",
            "SANDFLEET_NAMESPACE": self.namespace,
        }
        self.docker_env = {**self.engine.environment, "SANDFLEET_IMAGE": services.images["minimal"].tag}

    def start_busy(self, env=None):
        """A command whose job is running. `pids` then has its descendants, and whatever runs the job."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = environment(self.env | (env or {}))
        process = subprocess.Popen([BINARY, "submit", "--events", "-"], **pipes, env=env, start_new_session=True)
        name = self.namespace[-15:]
        code = f"import time; open('/proc/self/comm', 'w').write('{name}'); print(); time.sleep(100)"
        process.stdin.write(json.dumps({"session": "s", "stream": True, "code": code}).encode() + b"\n")
        process.stdin.flush()
        while (kind := json.loads(process.stdout.readline())["type"]) != "stdout":
            assert kind != "result"
        table = processes()
        self.pids = {pid: found for pid, (_, found) in table.items() if found == name}
        assert self.pids
        family = [process.pid]
        for ancestor in family:
            family += [pid for pid, (parent, _) in table.items() if parent == ancestor]
        self.pids |= {pid: table[pid][1] for pid in family[1:]}
        self.stack = family[1]
        return process

    def leftovers(self):
        alive = processes()
        return [
            *(name for pid, name in self.pids.items() if pid in alive),
            *self.directory.glob("sandfleet*"),
            *containers(self.engine.host, f"sandfleet.namespace={self.namespace}"),
        ]


@pytest.fixture
def machine(services):
    with tempfile.TemporaryDirectory(prefix="e", dir="/tmp") as directory:  # Short enough for sockets.
        os.chmod(directory, 0o755)
        yield Machine(services, Path(directory))


def test_with_no_engine_it_runs_in_bubblewrap_and_only_artifacts_stay(machine):
    done = sandfleet("run", "-c", "print(1)", env=machine.env | {"SANDFLEET_REDIS": "unix:///absent", "LANG": "xx_XX"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    result = json.loads(sandfleet("run", "--json", "-c", "open('a', 'w').write('kept')", env=machine.env).stdout)
    assert result["ran_on"]["backend"] == "bwrap"
    stored = Path(result["artifacts"][0]["uri"].removeprefix("file://"))
    assert stored.is_relative_to(machine.directory / "cache") and stored.read_text() == "kept"
    assert machine.leftovers() == []


def test_with_an_engine_and_an_image_it_runs_in_docker(machine):
    done = sandfleet("run", "--json", "-c", "1", env=machine.env | machine.docker_env)
    assert json.loads(done.stdout)["ran_on"]["backend"] == "docker"
    assert machine.leftovers() == []


def test_an_image_that_cannot_be_had_is_an_error_and_not_another_sandbox(machine):
    done = sandfleet("run", "-c", "1", "--image", "some-image", env=machine.env)
    assert (done.returncode, done.stdout) == (125, "")
    assert "no-engine.sock: cannot connect to the socket: No such file or directory" in done.stderr
    assert machine.leftovers() == []


def test_without_redis_it_says_what_to_install(machine):
    done = sandfleet("run", "-c", "1", env=machine.env | {"PATH": machine.directory})
    assert done.returncode == 125 and "the package redis-server" in done.stderr
    assert machine.leftovers() == []


def test_more_than_its_broker_holds_passes_through_one_partition(machine):
    jobs = [{"session": "s", "code": f"# {'x' * 300_000}\nprint('y' * 60_000); 'z' * 60_000, {n}"} for n in range(60)]
    done = sandfleet("submit", "-", env=machine.env, stdin="\n".join(map(json.dumps, jobs)))
    assert [json.loads(line)["value"][1] for line in done.stdout.splitlines()] == list(range(60))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_ends_the_command_only_once_all_is_removed(machine, number):
    inherited = signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup or in the background.
    with machine.start_busy() as process:
        signal.signal(number, inherited)
        assert "redis-server" in machine.pids.values()
        os.killpg(process.pid, number)
        assert process.wait(60) == -number
    assert machine.leftovers() == []


def test_nothing_is_left_after_sigkill(machine, backend):
    with machine.start_busy(machine.docker_env if backend == "docker" else None) as process:
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not machine.leftovers(), "the stack to clean up")


def test_if_the_stack_itself_is_killed_the_next_one_removes_its_directory(machine, backend):
    with machine.start_busy(machine.docker_env if backend == "docker" else None) as process:
        os.kill(machine.stack, signal.SIGKILL)
        assert process.wait(60) == 1 and b"the embedded stack failed" in process.stderr.readline()
    wait_until(lambda: len(machine.leftovers()) == 1, "all but the directory to go")
    assert sandfleet("submit", "-", env=machine.env).returncode == 0
    assert machine.leftovers() == []


def test_the_command_fails_if_its_redis_dies(machine):
    with machine.start_busy() as process:
        os.kill(next(pid for pid, name in machine.pids.items() if name == "redis-server"), signal.SIGKILL)
        assert process.wait(60) == 1 and b"redis-server" in process.stderr.read()
    wait_until(lambda: not machine.leftovers(), "the sandbox to end")


def test_quickstart_runs_its_session(machine):
    """On the program as it is built already: only the build step is left out, by a project with nothing to build."""
    clone = machine.directory / "clone"
    shutil.copytree(ROOT / "deploy", clone / "deploy")
    (clone / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(built NONE)\nadd_custom_target(sandfleet)"
    )
    (clone / "build").mkdir()
    (clone / "build/sandfleet").symlink_to(BINARY)
    env = environment(machine.env | {"SANDFLEET_BROKERS": "127.0.0.1:1"})
    done = subprocess.run([clone / "deploy/quickstart"], capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0 and "total is 5050" in done.stdout, done.stderr
