"""Snapshots of whole sandboxes on gVisor: forks, drains, idleness, the fall back to a checkpoint, and templates."""

import os
import random
import threading
from pathlib import Path

import msgpack
import pytest

from harness import images
from harness.gateway import Gateway
from harness.gvisor import runsc
from harness.machine import run, wait_until
from harness.ports import WebSocket, path_of, start_code

LIVE = """
import http.server, sqlite3, subprocess, threading, urllib.request
database = sqlite3.connect(":memory:", check_same_thread=False)
database.execute("create table visits (name text)")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        database.execute("insert into visits values (?)", [self.path[1:]])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(name for name, in database.execute("select name from visits")).encode())

server = http.server.HTTPServer(("127.0.0.1", 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
numbers = (number for number in range(100))
child = subprocess.Popen(["cat"], stdin=-1, stdout=-1, bufsize=0)
open("/tmp/scratch", "w").write("kept")
plain = 42

def visit(name):
    child.stdin.write(b"x")
    assert child.stdout.read(1) == b"x" and open("/tmp/scratch").read() == "kept"
    return [next(numbers), urllib.request.urlopen(f"http://127.0.0.1:8000/{name}").read().decode()]

visit("first")
"""
DURABLE = {"durable": True}


def goes_on(session, name="next"):
    """What visit() returns in a session that has been restored with nothing lost."""
    result = session.ok(f"visit({name!r})")
    assert (result["session_state"], result["lost"]) == ("restored", []), result
    return result["value"]


def falls_back(session):
    result = session.ok("plain")
    assert (result["session_state"], result["value"]) == ("restored", 42)
    assert {"database", "numbers", "any background process or temporary file"} <= set(result["lost"])


def checkpoint_of(fleet, session):
    with fleet.redis_client() as redis:
        uri = redis.hget(f"{fleet.namespace}:session:{session.name}", "checkpoint")
    return Path(uri.decode().removeprefix("file://"))


def snapshot_objects(fleet, session):
    """The files that hold the snapshot of the session's checkpoint, by the documented format."""
    path = checkpoint_of(fleet, session)
    snapshot = msgpack.unpackb(path.read_bytes())["snapshot"]
    assert snapshot["version"] == 1 and "origin" in dict(snapshot["files"])
    names = [snapshot["objects"][at : at + 64] for at in range(0, len(snapshot["objects"]), 64)]
    return [path.parent.parent / name[:2] / name for name in names]


def fork(session, count=1):
    copies = [session.client.session() for _ in range(count)]
    session.ok(op="fork", into=[copy.name for copy in copies])
    return copies


def runsc_that(fleet, case):
    """The environment of a worker whose runsc first runs that branch of a shell's `case` on its arguments."""
    script = fleet.directory / "bin/runsc"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\ncase " $* " in {case} ;; esac\nexec {runsc()} "$@"\n')
    script.chmod(0o755)
    return {"PATH": f"{script.parent}:{os.environ['PATH']}"}


@pytest.fixture
def started(new_fleet):
    """started(sandbox, **flags) gives a fleet, its worker, and a session that has run LIVE."""

    def start(sandbox=None, image=None, **settings):
        fleet = new_fleet(
            "gvisor", image or images.minimal(), allow_writable=True, **{"drain_timeout": "10m"} | settings
        )
        worker = fleet.start_worker()
        session = fleet.client().session(sandbox=sandbox or {})
        assert session.ok(LIVE)["value"] == [0, "first"]
        return fleet, worker, session

    return start


@pytest.mark.timeout(600)
def test_a_server_and_its_database_are_forked_16_times_and_moved(started):
    def all_go_on(sessions, prefix):
        sent = [session.send(f"visit('{prefix}{number}')") for number, session in enumerate(sessions)]
        results = [parent.client.result(job_id, timeout=300) for job_id in sent]
        assert all((it["session_state"], it["lost"]) == ("restored", []) for it in results), results
        assert len({it["ran_on"]["sandbox"] for it in results}) == len(sessions)
        return [it["value"] for it in results]

    fleet, first, parent = started()
    copies = fork(parent, 16)
    assert all_go_on(copies, "copy") == [[1, f"first copy{number}"] for number in range(16)]
    assert parent.ok("visit('parent')")["value"] == [1, "first parent"]

    first.stop(300)
    assert len(first.logs("rescued")) == 17 and not first.logs("snapshot_failed")
    fleet.destroy_sandboxes()
    fleet.start_worker(run_dir=fleet.directory / "elsewhere")
    *moved, moved_parent = all_go_on([*copies, parent], "moved")
    assert moved == [[2, f"first copy{number} moved{number}"] for number in range(16)]
    assert moved_parent == [2, "first parent moved16"]
    fleet.destroy_sandboxes()


@pytest.mark.parametrize("writable", [False, True])
def test_an_idle_session_gives_its_memory_back_and_resumes_elsewhere(started, writable):
    fleet, first, session = started(DURABLE | {"writable": writable, "idle_timeout_s": 1}, lease="1s")
    first.wait_for("reaped")
    wait_until(lambda: not fleet.sandboxes(), "the sandbox to be destroyed")
    stored = snapshot_objects(fleet, session)
    assert all(path.is_relative_to(fleet.store / f"{fleet.namespace}.checkpoints") for path in stored)
    stolen = session.client.run("1", files=[{"path": "snapshot", "uri": f"file://{stored[0]}"}])
    assert stolen["status"] == "rejected"
    first.stop()

    second = fleet.start_worker(run_dir=fleet.directory / "elsewhere")
    assert goes_on(session) == [1, "first next"]
    second.wait_for("reaped")
    assert goes_on(session, "again") == [2, "first next again"]
    session.ok(op="close")
    store = fleet.store / f"{fleet.namespace}.checkpoints"
    wait_until(lambda: not list(store.glob("v1/??/*")), "the checkpoints and their snapshots to be deleted")
    assert not list((fleet.directory / "changes").iterdir())


def test_a_session_that_makes_room_or_is_suspended_keeps_everything(started):
    _, worker, session = started(DURABLE, max_sandboxes=1)
    assert session.client.run("1 + 1")["value"] == 2
    events = [entry["event"] for entry in worker.logs()]
    assert "result" not in events[events.index("suspended") : events.index("reaped")]  # It waited for the room.
    assert goes_on(session) == [1, "first next"]
    session.ok(op="suspend")
    assert goes_on(session, "again") == [2, "first next again"]


def test_a_spawned_program_goes_on_in_a_fork_and_its_job_resumes_that(started):
    _, _, parent = started()
    parent.ok(op="spawn", argv=["cat"], process="cat")
    assert parent.ok(op="process", process="cat", stdin="one ", wait_s=60)["stdout"] == "one "
    [copy] = fork(parent)
    result = copy.ok(op="process", process="cat", stdin="two", stdout_offset=4, wait_s=60)
    assert (result["stdout"], result["session_state"], result["lost"]) == ("two", "restored", [])
    assert parent.ok(op="process", process="cat")["stdout"] == "one "


def test_a_forwarded_connection_loses_no_byte_to_a_fork(started):
    fleet, _, parent = started(listen="127.0.0.1:0")
    parent.ok(start_code())
    forking = threading.Thread(target=lambda: copies.extend(fork(parent)[0] for _ in range(3)))
    copies, gateway = [], Gateway(fleet)
    with WebSocket(gateway.url, f"{path_of(parent.name)}/socket") as socket:
        forking.start()
        while forking.is_alive():
            data = random.randbytes(50_000)
            assert socket.echo(data) == data
    assert goes_on(copies[2]) == [1, "first next"]
    with WebSocket(gateway.url, f"{path_of(copies[2].name)}/socket") as socket:
        assert socket.echo(b"copy") == b"copy"


def test_a_snapshot_serves_only_for_its_own_job_count(started):
    fleet, _, session = started(DURABLE)
    fork(session)
    fleet.destroy_sandboxes()
    assert goes_on(session) == [1, "first next"]
    fork(session)
    session.ok("next(numbers); None")  # An ordinary checkpoint cannot tell that this changes anything.
    fleet.destroy_sandboxes()
    falls_back(session)


def test_a_write_after_the_snapshot_is_reported_lost(started):
    fleet, _, session = started(DURABLE)
    session.ok(op="spawn", argv=["cat"], process="cat")
    fork(session)
    assert session.ok(op="process", process="cat", stdin="late", wait_s=60)["stdout"] == "late"
    fleet.destroy_sandboxes()
    result = session.run("visit('next')")
    if result["status"] == "interrupted":  # The worker had not noticed, and a job beside a program never runs twice.
        result = session.run("visit('next')")
    assert (result["value"], result["lost"]) == ([1, "first next"], ["any change after the snapshot"])
    assert session.ok(op="process", process="cat")["stdout"] == ""


def test_a_damaged_or_missing_object_costs_only_the_snapshot(started):
    fleet, first, parent = started()
    damaged, missing = fork(parent) + fork(parent)
    first.stop()  # It still has the files.
    path = snapshot_objects(fleet, damaged)[-1]
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    snapshot_objects(fleet, missing)[1].unlink()
    worker = fleet.start_worker()
    for session, cause in (damaged, "is damaged"), (missing, "not in the store"):
        falls_back(session)
        [entry] = worker.logs("snapshot_unusable", session=session.name)
        assert cause in entry["error"]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ('*" --version "*) echo runsc version other; exit', "this worker has runsc other"),
        ('*" restore "*) echo incompatible processor >&2; exit 1', "incompatible processor"),
    ],
)
def test_a_machine_that_cannot_restore_it_uses_the_checkpoint(started, case, cause):
    fleet, first, session = started()
    first.stop()
    worker = fleet.start_worker(run_dir=fleet.directory / "elsewhere", env=runsc_that(fleet, case))
    falls_back(session)
    assert cause in worker.wait_for("snapshot_unusable")["error"]
    assert len(list(fleet.directory.glob("elsewhere/gvisor/sandfleet-*"))) == 1


def test_a_snapshot_that_fails_leaves_an_ordinary_fork_and_a_sound_parent(started):
    fleet, first, parent = started()
    fleet.start_worker(env=runsc_that(fleet, '*" checkpoint "*) echo no room >&2; exit 1'))
    first.stop()
    falls_back(fork(parent)[0])
    assert "no room" in fleet.processes[-1].wait_for("snapshot_failed")["error"]
    assert parent.ok("visit('parent')")["value"] == [1, "first parent"]


def test_a_drain_gives_up_a_slow_snapshot_in_time(started):
    fleet, first, session = started()
    stall = f'*" checkpoint "*) while [ ! -e {fleet.directory}/go ]; do /bin/sleep 0.1; done; exit 1'
    slow = fleet.start_worker(env=runsc_that(fleet, stall), drain_timeout="30s")
    first.stop()
    slow.terminate()
    slow.wait_for("rescued")
    (fleet.directory / "go").touch()
    assert slow.wait() == 0 and "no time" in slow.wait_for("snapshot_failed")["error"]
    fleet.start_worker(run_dir=fleet.directory / "elsewhere")
    falls_back(session)


def test_a_fork_with_a_network_says_that_it_is_not_whole(new_fleet):
    fleet = new_fleet("gvisor", images.minimal(), allow_network=True)
    fleet.start_worker()
    parent = fleet.client().session(sandbox={"network": True})
    parent.ok("x = 1")
    result = fork(parent)[0].ok("x")
    assert (result["value"], result["lost"]) == (1, ["any background process or temporary file"])
    assert parent.ok("x")["session_state"] == "kept"


def test_forks_share_their_random_numbers_but_not_their_keys(started):
    _, _, parent = started()
    draw = "[random.random(), ssl.RAND_bytes(8).hex()]"
    parent.ok(f"import random, ssl; {draw}")
    numbers, keys = zip(*(session.ok(draw)["value"] for session in [*fork(parent, 2), parent]), strict=True)
    assert (len(set(numbers)), len(set(keys))) == (1, 3)


def test_a_copy_has_its_own_key_and_journal(started, private):
    """Its id gives a writable sandbox its link key, and a new Redis era makes workers read every journal."""
    fleet, first, parent = started({"writable": True})
    [copy] = fork(parent)
    assert goes_on(copy, "copy") == [1, "first copy"]
    with fleet.redis_client() as redis:
        assert redis.hget(f"{fleet.namespace}:session:{copy.name}", "count") == b"1"
        redis.hset(f"{fleet.namespace}:fleet", "replication_id", "another server's")
        redis.delete(*(f"{fleet.namespace}:session:{session.name}" for session in (parent, copy)))
    for session in parent, copy:
        first.wait_for("recovered", session=session.name)
    assert parent.ok("visit('parent')")["value"] == [1, "first parent"]
    assert copy.ok("visit('again')")["value"] == [2, "first copy again"]


def test_new_sandboxes_share_modules_but_no_seed_or_file(new_fleet):
    fleet = new_fleet("gvisor", preload="random,ssl,numpy.random", allow_writable=True)
    worker = fleet.start_worker()
    client = fleet.client()
    code = """
import os, sys
assert 'numpy.random' in sys.modules and not os.path.exists('/tmp/mine')
import numpy, random, ssl
open('/tmp/mine', 'w').close()
[hash('text'), random.random(), numpy.random.random(), ssl.RAND_bytes(8).hex(), os.urandom(8).hex()]
"""
    for sandbox in {}, {"writable": True}:
        values = [client.session(sandbox=sandbox).ok(code)["value"] for _ in range(3)]
        hashes, *numbers = map(set, zip(*values, strict=True))
        assert len(hashes) == 1 and [len(each) for each in numbers] == [3] * 4
    assert not worker.logs("template_failed")


def test_an_image_may_be_unpacked_again_but_not_changed(started, tmp_path):
    root = tmp_path / "root"
    run("cp", "-a", images.minimal().root, root)
    fleet, worker, session = started(DURABLE | {"writable": True}, image=str(root))
    session.ok("open('/etc/profile', 'a').write('# mine')")
    [copy], [late] = fork(session), fork(session)
    run("chmod", "-R", "u+r", root)  # Only the change times differ, as on a machine that has just got the image.
    assert goes_on(copy) == [1, "first next"]
    manifests = [msgpack.unpackb(checkpoint_of(fleet, each).read_bytes()) for each in (session, copy)]
    parents, copys = (sum(size for _, size, *_ in manifest["pieces"]) for manifest in manifests)
    assert copys < parents + 2**20
    fleet.destroy_sandboxes()
    assert copy.ok("open('/etc/profile').read()[-6:]")["value"] == "# mine"

    client = fleet.client()
    before = {client.run("hash('text')")["value"] for _ in range(2)}
    (root / "usr/bin/new").touch()
    after = {client.run("hash('text')")["value"] for _ in range(2)}
    assert len(before) == len(after) == 1 and before != after  # The template has been made again.
    late.send("1")
    assert "the snapshot needs image" in worker.wait_for("snapshot_unusable")["error"]
