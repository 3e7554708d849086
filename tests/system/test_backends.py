"""The contract that every backend keeps: create, connect, extend, destroy and list, for both kinds of sandbox."""

import os

import pytest

from harness.client import inline_bytes
from harness.fleet import GVISOR, Fleet
from harness.gate import Gate
from harness.machine import wait_until
from harness.pods.namespace import ON_NODE

pytestmark = pytest.mark.parametrize("backend", ["docker", "bwrap", *GVISOR, "e2b", *ON_NODE])
BASH = {"language": "bash"}
WRITABLE = {"sandbox": {"writable": True}}


@pytest.fixture(scope="module")
def writable_fleets(services):
    running = {}
    yield running
    for fleet in running.values():
        fleet.close()


@pytest.fixture
def writable_fleet(writable_fleets, services, backend):
    if backend == "bwrap" and os.geteuid():
        pytest.skip("writable sandboxes on Bubblewrap take a worker that runs as root")
    if backend not in writable_fleets:
        fleet = writable_fleets[backend] = Fleet(services, backend, allow_writable=True)
        fleet.worker, fleet.shared_client = fleet.start_worker(), fleet.client()
    return writable_fleets[backend]


def test_a_sandbox_serves_one_session_from_open_to_close(fleet, session):
    ran_on = session.ok(op="open")["ran_on"]
    assert (ran_on["backend"], ran_on["image"]) == (fleet.backend, fleet.image)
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


def test_a_default_sandbox_has_a_shell_and_takes_a_workdir_and_variables(new_session, backend):
    usual = new_session()
    if backend not in ("docker", "runsc", "kubernetes"):  # There, /etc/passwd is the image's own.
        assert usual.ok('$(getent passwd $UID | cut -d: -f7) -c "echo a shell"', **BASH)["stdout"] == "a shell\n"
    assert usual.ok("open('/mnt/data/a', 'w').write('a'); open('/workspace/a').read()")["value"] == "a"

    other = new_session(sandbox={"workdir": "/workspace/deep/er", "env": {"COLOUR": "a b"}})
    assert other.ok("import os\nos.getcwd(), os.environ['COLOUR']")["value"] == ["/workspace/deep/er", "a b"]
    assert other.ok('echo "$PWD $COLOUR"', **BASH)["stdout"] == "/workspace/deep/er a b\n"


def test_root_changes_only_its_own_copy_of_the_image(writable_fleet):
    client = writable_fleet.shared_client
    with client.session(**WRITABLE) as session, client.session(**WRITABLE) as other:
        change = """
            chroot / id -u; echo $HOME; stat -c %U /etc/passwd
            echo ada:x:1500:1500::/tmp:/bin/sh >> /etc/passwd
            echo more >> /etc/os-release; rm /usr/bin/tac; mv /usr/share/dpkg /opt/moved
            chown ada /usr/bin/nl
            runuser ada -c 'id -un; touch /tmp/own || exit; touch /etc/key 2>/dev/null || echo refused'
        """
        assert session.ok(change, **BASH)["stdout"].split() == ["0", "/root", "root", "ada", "refused"]
        look = "grep -cx more /etc/os-release; ls -d /usr/bin/tac /opt/moved; stat -c %U /usr/bin/nl"
        changed, fresh = ["1", "/opt/moved", "ada"], ["0", "/usr/bin/tac", "root"]
        assert session.run(look, **BASH)["stdout"].split() == changed
        assert other.run(look, **BASH)["stdout"].split() == fresh
        session.ok(op="reset")
        assert session.run(look, **BASH)["stdout"].split() == fresh


def test_root_has_few_capabilities_and_cannot_harm_the_guest(writable_fleet):
    attempts = [
        "mount -t tmpfs none /mnt",
        "mknod /tmp/disk b 8 0",
        "cat /proc/1/environ",
        "ls -L /proc/1/fd/0",
        "echo 1000 > /proc/1/oom_score_adj",
        "echo 1 > /proc/sys/kernel/shmmni",
        "chmod 0 /.sandfleet/guest /opt/sandfleet/guest -v | grep changed",
    ]
    if writable_fleet.backend == "kubernetes":  # A pod cannot mount part of /proc, as the manual says.
        attempts.remove("echo 1000 > /proc/1/oom_score_adj")
    if writable_fleet.on_gvisor:  # It allows these four, to no gain: see docs/internals/isolation.md.
        del attempts[1:5]
    with writable_fleet.shared_client.session(**WRITABLE) as session:
        status = dict(
            line.split(":\t") for line in session.ok("grep ^Cap /proc/self/status", **BASH)["stdout"].splitlines()
        )
        dangerous = sum(1 << bit for bit in (2, 12, 13, 16, 17, 19, 21, 27))
        assert [name for name, bits in status.items() if int(bits, 16) & dangerous] == []
        assert [each for each in attempts if session.run(each, **BASH)["status"] != "error"] == []
        assert "SANDFLEET_LINK" not in session.ok("env", **BASH)["stdout"]
        session.run("kill -KILL 1; kill -STOP 1", **BASH)
        assert session.ok("true", **BASH)["session_state"] == "kept"


def test_a_writable_sandbox_is_restored_and_held_to_its_disk(writable_fleet):
    fleet, options = writable_fleet, {"writable": True, "durable": True, "disk_mb": 32}
    with fleet.shared_client.session(sandbox=options) as session:
        sandbox = session.ok("echo kept > /etc/note; chown 7:8 /etc/note; rm /usr/bin/tac", **BASH)["ran_on"]["sandbox"]
        look, seen = "cat /etc/note; stat -c %u:%g /etc/note; test ! -e /usr/bin/tac", "kept\n7:8\n"
        fleet.destroy_sandboxes()
        wait_until(lambda: session.run("true", **BASH)["status"] == "ok", "the session to be restored")
        restored = session.ok(look, **BASH)
        assert (restored["stdout"], restored["ran_on"]["sandbox"] != sandbox) == (seen, True)
        assert session.run("head -c 100M /dev/zero > /var/big", **BASH)["error"]["name"] == "DiskFull"


def read_until(session, process, wanted, **action):
    """Acts on the program once, and returns all of its output as soon as that has the text."""
    text = session.ok(op="process", process=process, **action)["stdout"]

    def has_come():
        nonlocal text
        text += session.ok(op="process", process=process, stdout_offset=len(text.encode()), wait_s=5)["stdout"]
        return wanted in text

    if wanted not in text:
        wait_until(has_come, f"{wanted!r} from {process}")
    return text


@pytest.mark.parametrize("writable", [False, True], ids=["default", "writable"])
def test_programs_and_file_ops_run_beside_a_job_and_outlive_a_worker(request, new_fleet, backend, writable):
    if writable:
        fleet = request.getfixturevalue("writable_fleet")
    else:
        fleet = new_fleet(backend)
        fleet.worker, fleet.shared_client = fleet.start_worker(), fleet.client()
    client = fleet.shared_client
    with client.session(sandbox={"writable": writable}) as session:
        session.ok(op="spawn", process="copy", argv=["cat"])
        session.ok(op="spawn", process="shell", argv=["bash", "--norc"], terminal={"rows": 31, "columns": 97})
        job = session.send(
            "echo early > early; echo waiting; until [ -e go ]; do sleep 0.05; done", stream=True, **BASH
        )
        client.event(job, "stdout")
        assert read_until(session, "copy", "one\n", stdin="one\n") == "one\n"
        terminal = "/dev/stdin" if fleet.on_gvisor else "/dev/tty"  # gVisor 20240729 has no /dev/tty.
        assert "/dev/pts/" in read_until(session, "shell", "31 97", stdin=f"tty < /dev/stdin; stty size < {terminal}\n")
        (early,) = session.ok(op="read_file", path="early", concurrent=True)["artifacts"]
        assert inline_bytes(early) == b"early\n"

        fleet.worker.kill()
        fleet.worker = fleet.start_worker()
        assert read_until(session, "copy", "two\n", stdin="two\n") == "one\ntwo\n"
        session.ok(op="write_files", files=[{"path": "go", "text": ""}], concurrent=True)
        assert client.result(job)["stdout"] == "waiting\n"

        session.ok(op="process", process="copy", signal="TERM")

        def exit_codes():
            return {each["process"]: each["exit_code"] for each in session.ok(op="list_processes")["value"]}

        wait_until(lambda: exit_codes() == {"copy": 143, "shell": None}, "the signal to end one program")
