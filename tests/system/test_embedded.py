"""The embedded stack: no Kafka, nothing left behind however a command ends, and no way in for anyone but its owner."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

import confluent_kafka
import pytest

from harness.machine import ROOT, SUDO, wait_until
from harness.program import BINARY, Process, environment, sandfleet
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


USER, OTHER_USER = 64123, 64124  # Ids with no account.

# Asks the stack's broker, gateway and Redis something harmless, and says which of them answered.
ASK = r"""
import socket, struct

def answers(family, address, request):
    with socket.socket(family) as connection:
        try:
            connection.connect(address)
            connection.sendall(request)
            return bool(connection.recv(1))
        except (ConnectionError, PermissionError, FileNotFoundError):
            return False

api_versions = struct.pack(">ihhih", 10, 18, 0, 1, -1)
questions = {
    "broker": (socket.AF_INET, ("127.0.0.1", BROKER), api_versions),
    "broker6": (socket.AF_INET6, ("::ffff:127.0.0.1", BROKER), api_versions),  # As Java connects.
    "gateway": (socket.AF_INET, ("127.0.0.1", GATEWAY), b"GET /health HTTP/1.0\r\n\r\n"),
    "redis": (socket.AF_UNIX, REDIS, b"PING\r\n"),
}
print(*[name for name, question in questions.items() if answers(*question)])
"""
EVERYTHING = ["broker", "broker6", "gateway", "redis"]

# Runs its arguments as on a kernel that has no sock_diag.
WITHOUT_SOCK_DIAG = """
import ctypes, errno, os, socket, sys

library = ctypes.CDLL("libseccomp.so.2")
library.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))
equals = 4 << 32
conditions = (ctypes.c_uint64 * 6)(equals | 0, socket.AF_NETLINK, 0, equals | 2, 4, 0)
call = library.seccomp_syscall_resolve_name(b"socket")
assert library.seccomp_rule_add_array(rules, 0x50000 | errno.EPROTONOSUPPORT, call, 2, conditions) == 0
assert library.seccomp_load(rules) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


def as_user(uid):
    if uid == os.geteuid():
        return []
    return [*(SUDO and [*SUDO, "-E"]), "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


def run_as(uid, *argv, **options):
    argv = [*as_user(uid), *map(str, argv)]
    return subprocess.run(argv, capture_output=True, text=True, cwd="/", timeout=120, check=False, **options)


class Dev:
    """`sandfleet dev`, run by `owner` from a home that everyone can enter."""

    def __init__(self, machine, owner, *argv, prefix=()):
        self.owner, self.home = owner, machine.directory / "home"
        self.home.mkdir()
        self.home.chmod(0o777)
        self.program = shutil.copy(BINARY, self.home)  # The checkout may be closed to the owner.
        self.env = machine.env | {"TMPDIR": self.home, "XDG_CACHE_HOME": self.home / "cache", "HOME": self.home}
        argv = [*as_user(owner), *prefix, self.program, "dev", "--listen=127.0.0.1:0", "--log-level=info", *argv]
        self.process = Process(argv, machine.directory / "dev.log", self.env, cwd="/")
        self.process.wait_for("ready", count=2)  # Its worker is first.
        printed = dict(re.findall(r"^  (HTTP|Kafka|Redis) +(\S+)", self.process.output(), re.MULTILINE))
        self.brokers, self.url = printed["Kafka"], printed["HTTP"]
        self.broker_port, gateway_port = (int(address.rpartition(":")[2]) for address in (self.brokers, self.url))
        redis = printed["Redis"].removeprefix("unix://")
        self.ask = f"BROKER, GATEWAY, REDIS = {self.broker_port}, {gateway_port}, {redis!r}\n{ASK}"

    def answers_to(self, uid):
        done = run_as(uid, "/usr/bin/python3", "-c", self.ask)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    def run(self, code):
        """Runs a cell through the printed broker, as the owner, and returns its result."""
        argv = [self.program, "run", "--json", "--brokers", self.brokers, "-c", code]
        done = run_as(self.owner, *argv, env=environment(self.env))
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def topics(self):
        done = run_as(self.owner, "kcat", "-b", self.brokers, "-L", "-J", "-m", "60")
        return {topic["topic"] for topic in json.loads(done.stdout)["topics"]}


@pytest.fixture
def start_dev(machine):
    with contextlib.ExitStack() as stack:
        stack.callback(run_as, 0, "rm", "-rf", machine.directory / "home")

        def start(*argv, **options):
            dev = Dev(machine, *argv, **options)
            stack.callback(dev.process.close)
            return dev

        yield start


LOOK_UPS = pytest.mark.parametrize(
    "prefix", [(), ("/usr/bin/python3", "-c", WITHOUT_SOCK_DIAG)], ids=["sock_diag", "proc"]
)


@LOOK_UPS
def test_only_its_owner_reaches_a_stack(start_dev, machine, prefix):
    dev = start_dev(USER, prefix=prefix)
    assert dev.answers_to(OTHER_USER) == []
    assert f"refused a connection to the embedded stack: it is from the user {OTHER_USER}" in dev.process.output()
    assert dev.answers_to(USER) == EVERYTHING
    assert f"{machine.namespace}.jobs" in dev.topics()
    assert dev.run("6 * 7")["value"] == 42


@LOOK_UPS
def test_a_connection_that_has_been_closed_is_not_taken_for_roots(start_dev, prefix):
    """The kernel gives a closed socket the uid 0, and what it sent can still be read."""
    dev = start_dev(0, prefix=prefix)
    ask_for_topic = f"""
import socket, struct, sys
name = sys.argv[1].encode()
metadata = struct.pack(">hhihih", 3, 0, 1, -1, 1, len(name)) + name  # The broker creates a topic that is asked for.
with socket.create_connection(("127.0.0.1", {dev.broker_port})) as connection:
    connection.sendall(struct.pack(">i", len(metadata)) + metadata)
    if name == b"owners":
        connection.recv(1)
"""
    stack = next(pid for pid, (parent, _) in processes().items() if parent == dev.process.pid)
    run_as(0, "kill", "-STOP", stack)
    try:
        threads = list(Path(f"/proc/{stack}/task").glob("*/status"))
        wait_until(lambda: all("State:\tT" in thread.read_text() for thread in threads), "the stack to stop")
        assert run_as(OTHER_USER, "/usr/bin/python3", "-c", ask_for_topic, "others").returncode == 0
    finally:
        run_as(0, "kill", "-CONT", stack)
    assert run_as(0, "/usr/bin/python3", "-c", ask_for_topic, "owners").returncode == 0
    assert dev.topics() & {"owners", "others"} == {"owners"}


@pytest.mark.parametrize(("backend", "owner"), [("bwrap", USER), ("gvisor", 0)])
def test_a_sandbox_with_a_network_does_not_reach_its_own_stack(start_dev, backend, owner):
    dev = start_dev(owner, "--network", f"--backend={backend}")
    assert dev.run(dev.ask)["stdout"].split() == []
    assert "it is from a sandbox" in dev.process.output()
    assert dev.answers_to(owner) == EVERYTHING


def test_a_flood_is_answered_whole_and_only_the_newest_results_stay(start_dev, machine):
    """It is more than the worker holds and than the broker keeps as history. The reader is in a consumer group."""
    dev = start_dev(os.geteuid(), "--backlog-mb=1")

    def status(path, job=None):
        with contextlib.closing(http.client.HTTPConnection(dev.url.removeprefix("http://"), timeout=90)) as connection:
            connection.request("POST" if job else "GET", path, job and json.dumps(job))
            answer = connection.getresponse()
            return answer.status, answer.getheader("Location")

    _, first = status("/v1/jobs?wait=0", {"id": "first", "session": "s", "code": "1"})
    wait_until(lambda: status(first)[0] == 200, "the first result")
    options = {"bootstrap.servers": dev.brokers}
    reader = confluent_kafka.Consumer(options | {"group.id": "readers", "auto.offset.reset": "earliest"})
    with contextlib.closing(reader):
        reader.subscribe([f"{machine.namespace}.replies"])
        assert json.loads(reader.poll(90).value())["id"] == "first"
        producer = confluent_kafka.Producer(options)
        jobs = [{"id": f"big-{n}", "session": "s", "code": f"# {'x' * 200_000}"} for n in range(80)]
        jobs += [{"id": f"small-{n}", "op": "unknown"} for n in range(10_000)]
        for job in jobs:
            producer.produce(f"{machine.namespace}.jobs", json.dumps(job), job.get("session"))
        assert producer.flush(90) == 0
        assert {json.loads(reader.poll(90).value())["id"] for _ in jobs} == {job["id"] for job in jobs}
        assert all(place.error is None for place in reader.commit(asynchronous=False))
    wait_until(lambda: status(first)[0] == 404, "the oldest result to be forgotten")
    _, last = status("/v1/jobs?wait=0", {"session": "s", "code": "1"})
    wait_until(lambda: status(last)[0] == 200, "a new result")


def test_its_broker_hangs_up_on_a_malformed_request_and_says_so(start_dev):
    dev = start_dev(os.geteuid())
    with socket.create_connection(("127.0.0.1", dev.broker_port), timeout=90) as connection:
        connection.sendall(struct.pack(">ihhih", 10, 1, 11, 1, -1))  # A fetch with no body.
        assert connection.recv(1) == b""
    assert "a request was malformed" in dev.process.output()
    assert dev.run("6 * 7")["value"] == 42


def test_a_gateway_with_keys_serves_whoever_has_one(start_dev, machine):
    dev = start_dev(USER, f"--api-keys={machine.namespace}:ann:0123456789abcdef")
    assert dev.answers_to(OTHER_USER) == ["gateway"]


@pytest.mark.parametrize("store", ["default", "default, made earlier", "named"])
def test_other_users_cannot_read_its_artifacts(machine, store):
    if store == "default, made earlier":
        (machine.directory / "cache/sandfleet/store" / machine.namespace).mkdir(0o755, parents=True)
    argv = ["--store", machine.directory] if store == "named" else []
    done = sandfleet("run", "--json", "-c", "open('a', 'w').write('mine')", *argv, env=machine.env, umask=0o022)
    stored = Path(json.loads(done.stdout)["artifacts"][0]["uri"].removeprefix("file://"))
    assert stored.read_text() == "mine"
    assert "Permission denied" in run_as(OTHER_USER, "cat", stored).stderr
