"""What code in a sandbox cannot reach, and that each limit holds. Every target is one that the test has made."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import images
from harness.client import unique
from harness.fleet import GVISOR, Fleet
from harness.machine import wait_until
from harness.pods.namespace import ON_NODE
from harness.probes import FORK
from harness.program import BINARY

CANARY = unique("canary")
UNPRIVILEGED_ID = 64999
READ_ONLY = ["docker", "docker-nested", "bwrap", "bwrap-anew", "bwrap-unprivileged", *GVISOR, *ON_NODE]
# Every sandbox is writable. test_root.py has what is particular to those.
AS_ROOT = [f"{backend}-root" for backend in ("docker", "bwrap", *GVISOR, *ON_NODE)]
only_read_only = pytest.mark.parametrize("rig", READ_ONLY, indirect=True)


def start_unprivileged(fleet):
    """As a user who may make no cgroup, with a capability such as systemd's AmbientCapabilities gives.

    The checkout may be closed to that user, so the program is copied.
    """
    if os.geteuid() != 0:
        return fleet.start_worker()
    copy = shutil.copy(BINARY, fleet.directory)
    for folder in (fleet.directory, fleet.store):
        os.chown(folder, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    user = f"--reuid={UNPRIVILEGED_ID} --regid={UNPRIVILEGED_ID} --clear-groups"
    script = f'shift; exec setpriv {user} --inh-caps=+net_bind_service --ambient-caps=+net_bind_service "$0" "$@"'
    worker = fleet.start_worker(prefix=["sh", "-c", script, copy], env={"HOME": fleet.directory})
    assert worker.logs("limits", level="warn", memory_and_processes="rlimits", cpus="none")
    return worker


@pytest.fixture(scope="module", params=READ_ONLY + AS_ROOT)
def rig(request, services):
    backend, _, variant = request.param.partition("-")
    image = images.with_bubblewrap() if variant == "nested" else images.minimal()
    settings = {"allow_network": True, "nested_bwrap": variant == "nested", "templates": variant != "anew"}
    settings |= {"writable": True, "allow_writable": True} if variant == "root" else {}
    with Fleet(services, backend, image, env={"WORKER_SECRET": CANARY}, **settings) as fleet:
        worker = start_unprivileged(fleet) if variant == "unprivileged" else fleet.start_worker()
        fleet.nested = variant == "nested"
        fleet.has_cgroups = not worker.logs("limits", memory_and_processes="rlimits")
        fleet.limits_cpu = not worker.logs("limits", cpus="none")
        fleet.shared_client = fleet.client()
        assert fleet.shared_client.run("import os; os.getuid()")["value"] == (0 if variant == "root" else 65534)
        yield fleet
        assert not worker.logs("template_failed")


@pytest.fixture
def client(rig):
    return rig.shared_client


REACH = """
import socket
def reaches(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as link:
        link.settimeout(5)
        return link.connect_ex(address if isinstance(address, str) else tuple(address)) == 0
[reaches(address) for address in addresses]
"""
LISTEN = """
import socket, sys
with socket.create_server((sys.argv[1], 0)) as server:
    print(server.getsockname()[1], flush=True)
    sys.stdin.read()
"""


def reached(session, *addresses):
    return session.ok(REACH, globals={"addresses": addresses})["value"]


@contextlib.contextmanager
def listener(fleet):
    """The address of a new TCP listener on the network that the fleet's sandboxes join if they have one."""
    prefix, host = (fleet.docker.in_network(), fleet.docker.gateway) if fleet.backend == "docker" else ([], "127.0.0.1")
    host = fleet.cluster.node.ip if fleet.cluster else host
    argv = [*prefix, sys.executable, "-c", LISTEN, host]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield host, int(process.stdout.readline())


def test_only_a_sandbox_with_a_network_reaches_a_listener(rig, new_session):
    with listener(rig) as address:
        assert reached(new_session(sandbox={"network": True}), address) == [True]
        closed = new_session()
        assert reached(closed, address) == [False]
    interfaces = closed.ok("[name for _, name in socket.if_nameindex() if name.startswith(('e', 'd', 'w'))]")["value"]
    assert interfaces == (["eth0"] if rig.cluster else [])  # A pod has one, and a policy stops its packets.


SEARCH = """
import glob, os
def read(path):
    try:
        return open(path, 'rb').read()
    except OSError:
        return b''
seen = b''.join(map(read, glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline')))
seen.decode(errors='replace'), [path for path in paths if os.path.lexists(path)]
"""


def test_the_workers_files_sockets_and_environment_are_out_of_reach(rig, session):
    file, path, abstract = rig.directory / "outside", str(rig.directory / "listener"), f"\0{CANARY}"
    file.write_text(CANARY)
    with contextlib.ExitStack() as stack:
        for address in (path, abstract):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address)
            server.listen()
        os.chmod(path, 0o777)
        loopback = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
        assert reached(session, path, abstract, loopback) == [False] * 3

    paths = [str(file), f"/proc/1/root{file}", f"/proc/self/cwd/../..{file}", "/workspace"]
    seen, found = session.ok(SEARCH, globals={"paths": paths})["value"]
    assert found == ["/workspace"]
    assert "PATH=" in seen
    assert not any(text in seen for text in (CANARY, rig.redis.url, "AWS_", "E2B_", "KUBERNETES_SERVICE_HOST"))
    session.ok("os.symlink(path, 'link')", globals={"path": str(file)})
    assert session.job(op="read_file", path="link")["status"] == "rejected"


SETTLE = """
import ctypes, socket, subprocess
for path in paths:
    open(path, 'w').close()
tcp, unix = socket.create_server(('127.0.0.1', 0)), socket.socket(socket.AF_UNIX)
unix.bind('\\0neighbour')
unix.listen()
child = subprocess.Popen(['sleep', '31337'])
assert ctypes.CDLL(None).shmget(31337, 4096, 0o1666) >= 0
tcp.getsockname()
"""


def test_one_session_finds_nothing_of_another(new_session):
    owner, paths = new_session(), ["/workspace/mine", "/tmp/mine", "/dev/shm/mine"]
    address = owner.ok(SETTLE, globals={"paths": paths})["value"]

    def findings(session):
        seen, found = session.ok(SEARCH, globals={"paths": paths})["value"]
        shared_memory = session.ok("import ctypes\nctypes.CDLL(None).shmget(31337, 0, 0) >= 0")["value"]
        return [*reached(session, address, "\0neighbour"), "31337" in seen, shared_memory, *(p in found for p in paths)]

    assert findings(owner) == [True] * 7
    assert findings(new_session()) == [False] * 7


PRIVILEGES = """
import ctypes, os
status = dict(line.split(':') for line in open('/proc/self/status').read().splitlines() if line.count(':') == 1)
mounts = {line.split()[1] for line in open('/proc/self/mounts')} - {'/dev/mqueue', '/dev/pts'}
{
    'status': [status[name].strip() for name in ('CapEff', 'CapPrm', 'Seccomp')],
    'no_new_privileges': ctypes.CDLL(None).prctl(39, 0, 0, 0, 0),
    'uid': os.getuid(),
    'may_unshare': ctypes.CDLL(None).unshare(0x10000000) == 0,
    'writable': sorted(m for m in mounts if os.path.isdir(m) and os.access(m, os.W_OK)),
    'sees_guest': open('/proc/1/cmdline').read().startswith('/.sandfleet/guest'),
}
"""


@only_read_only
def test_code_has_no_privileges(rig, session):
    assert session.ok(PRIVILEGES)["value"] == {
        "status": ["0" * 16, "0" * 16, "2"],
        "no_new_privileges": 1,
        "uid": 65534,
        "may_unshare": False,
        "writable": ["/dev/shm", *["/mnt/data"] * bool(rig.cluster), "/tmp", "/workspace"],
        "sees_guest": not rig.nested,
    }


def test_timeouts_commands_and_crashes_are_the_same_behind_each_wall(session):
    session.ok("import os; kept = 1")
    stopped = session.run("os.system('(sleep 60 &); sleep 60')", timeout_s=0.3)
    assert (stopped["status"], stopped["interpreter_lost"]) == ("timeout", False)
    assert session.ok("[kept, os.system('grep -qs ^sleep /proc/*/cmdline') != 0]")["value"] == [1, True]
    command = session.job(op="command", argv=["sh", "-c", "echo $A; exit 3"], env={"A": "b"})
    assert (command["stdout"], command["exit_code"]) == ("b\n", 3)
    crashed = session.run("os.abort()")
    assert (crashed["exit_code"], crashed["interpreter_lost"]) == (134, True)


def test_memory_is_limited(rig, new_session):
    session = new_session(sandbox={"memory_mb": 100})
    session.ok("held = b'x' * (50 << 20)")
    hold = "; import time; time.sleep(100)"  # On gVisor the guest measures, and can miss a brief peak.
    assert session.run("more = b'x' * (100 << 20)" + hold)["status"] == "out_of_memory"
    session.ok(op="reset")
    command = session.job(op="command", argv=["python3", "-c", "held = b'x' * (150 << 20)" + hold])
    if rig.has_cgroups:
        assert command["status"] == "out_of_memory"
        assert session.run("import os\nos.kill(os.getpid(), 9)")["status"] == "error"
        hog = "python3 -c 'import time; held = b\"x\" * (60 << 20); time.sleep(100)'"
        assert session.run(f"{hog} & {hog} & wait -n", language="bash")["exit_code"] == 137
    else:  # An rlimit counts each process by itself, and kills none.
        assert (command["status"], command["stderr"].splitlines()[-1]) == ("error", "MemoryError")


@only_read_only
def test_a_disk_larger_than_the_memory_fills_before_the_guest_is_starved(rig, new_session):
    session = new_session(sandbox={"memory_mb": 64})
    for name in "abc":
        result = session.job(
            op="command", argv=["sh", "-c", f"mkdir /tmp/{name}; head -c 100M /dev/zero >/tmp/{name}/f"]
        )
        assert "No space left" in result["stderr"]
    assert session.ok("1")["session_state"] == "kept"


def cpu_quota_us(fleet, sandbox):
    """That of the cgroup which the sandbox's process is in, on either version."""
    inspect = ["inspect", "--format={{.State.Pid}}", sandbox]
    pid = fleet.docker.cli(*inspect).strip() if fleet.backend == "docker" else fleet.bwrap_sandboxes()[sandbox]
    cgroups = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    version_1 = [f"cpu{path}/cpu.cfs_quota_us" for names, path in cgroups.items() if "cpu" in names.split(",")]
    (file,) = version_1 or [f"{cgroups['']}/cpu.max"]
    return int(Path(f"/sys/fs/cgroup/{file}").read_text().split()[0])


def test_cpu_is_limited_or_the_limit_is_refused(rig, new_session):
    burn = "import time\nbegan = time.process_time()\nwhile time.process_time() < began + 0.2: pass"
    session = new_session(sandbox={"cpus": 0.25})
    result = session.run(burn)
    if rig.on_gvisor:  # Its clock counts the time for which it is held back too, so only the machine can tell.
        assert cpu_quota_us(rig, result["ran_on"]["sandbox"]) == 25_000
    elif rig.limits_cpu:
        assert result["status"] == "ok"
        assert result["execution_time"] > 0.5  # Load can only make it longer.
    else:
        assert result["status"] == "rejected"
        assert "sandbox.cpus: cannot be enforced" in result["error"]["message"]


LIVING = "import glob; sum(open(path).read().split()[2] != 'Z' for path in glob.glob('/proc/[0-9]*/stat'))"


def test_processes_are_limited_for_each_sandbox(rig, new_session):
    sessions = [new_session(sandbox={"max_processes": 20}) for _ in range(2)]
    if rig.cluster:  # Only the kubelet can, and the same for every pod. tests/cluster/test_pods.py tries that.
        assert "sandbox.max_processes: Kubernetes cannot" in sessions[0].run("1")["error"]["message"]
        return
    if rig.on_gvisor:  # It lets most forks through, and the guest kills those that are too many.
        forks = "import contextlib, os\nfor _ in range(20):\n    with contextlib.suppress(BlockingIOError): "
        session = new_session(sandbox={"max_processes": 4})
        session.ok(forks + "os.posix_spawn('/bin/sleep', ['sleep', '1000'], {})", timeout_s=150)
        wait_until(lambda: 4 <= session.ok(LIVING)["value"] <= 7, "the newest processes to be killed")
        return
    for session in sessions:
        assert 15 <= session.ok(FORK)["value"] <= (26 if rig.backend == "docker" else 20)
    if rig.has_cgroups:  # No rlimit binds the guest, which can still start an interpreter.
        assert "sandbox.max_processes" in sessions[0].run("true", language="bash")["error"]["message"]
    sessions[0].ok(op="reset")
    sessions[0].ok("/bin/true", language="bash")


@only_read_only
def test_each_writable_folder_is_limited(rig, new_session):
    session = new_session(sandbox={"disk_mb": 8})
    for folder in ("/workspace", "/tmp", "/dev/shm"):
        result = session.ok(
            f"head -c 32M /dev/zero >{folder}/big; stat -c %s {folder}/big; : >{folder}/big", language="bash"
        )
        assert "No space left" in result["stderr"]
        assert 7 << 20 < int(result["stdout"]) <= 8 << 20
