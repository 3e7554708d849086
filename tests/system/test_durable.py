"""Durable sessions, forks and drains, through the queue."""

import glob
import hashlib
import os
import shutil

import msgpack
import pytest

from harness.client import unique
from harness.machine import SUDO, run, wait_until
from harness.servers.docker import Docker
from harness.servers.package_index import make_wheel

DURABLE = {"durable": True}
MB = 1 << 20
on_every_backend = pytest.mark.parametrize("backend", ["docker", "bwrap", "e2b"])

MAKE_TREE = r"""
import mmap, os, random, socket
os.makedirs("deep/er/empty"); os.makedirs("sealed/inside"); os.makedirs("many")
for number in range(1500):
    open(f"many/{number}.txt", "w").write(f"{number}\n" * (number % 400))
open("large.bin", "wb").write(random.Random(1).randbytes(5 * 2**20 + 3))
open("zeroes.bin", "wb").write(bytes(3 * 2**20))
open("run.sh", "w").write("#!/bin/sh\n"); os.chmod("run.sh", 0o751)
open(b"odd \xff\n name", "w").write("odd"); open("empty", "w").close()
open("sealed/inside/secret", "w").write("s"); os.link("sealed/inside/secret", "second-name")
os.link("run.sh", "deep/same.sh"); os.symlink("/no/such/place", "dangling"); os.symlink("deep/er", "short")
os.mkfifo("pipe", 0o640); os.utime("empty", ns=(0, -1_500_000_001))
with open("sparse", "wb") as file:
    file.seek(2**36); file.write(b"middle"); file.truncate(2**37)
del file
open(os.path.expanduser("~/.settings"), "w").write("mine")

def survey(folder=b"."):
    import hashlib, stat
    found = {}
    for name in sorted(os.listdir(folder)):
        path = folder + b"/" + name
        info = os.lstat(path)
        if stat.S_ISDIR(info.st_mode):
            content = survey(path) if info.st_mode & 0o100 else None
        elif stat.S_ISLNK(info.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(info.st_mode) and info.st_mode & 0o400:
            with open(path, "rb") as file:
                file.seek(2**36 - 5 if name == b"sparse" else 0)
                content = info.st_size, hashlib.md5(file.read(2**23)).hexdigest()
        else:
            content = None
        found[name] = info.st_mode, info.st_mtime_ns, content
    return found

os.chmod("sealed/inside/secret", 0); os.chmod("sealed", 0); os.chmod("deep/er", 0o555)
"""
SURVEY = "import hashlib; hashlib.md5(repr(survey()).encode()).hexdigest()"


def objects(fleet):
    """The size of each of the checkpoints' objects."""
    found = {}
    for folder, _, names in os.walk(fleet.store / f"{fleet.namespace}.checkpoints"):
        for name in names if not folder.endswith("tmp") else []:
            try:
                found[f"{folder}/{name}"] = os.stat(f"{folder}/{name}").st_size
            except FileNotFoundError:
                continue
    return found


def current(fleet, session):
    with fleet.redis_client() as redis:
        (key,) = [
            key for key in fleet.redis_keys() if key.endswith(f":session:{session.name}") and "history" not in key
        ]
        return redis.hget(key, "checkpoint").decode().removeprefix("file://")


def needed(fleet, session):
    """The files of the session's checkpoint, by the documented format."""
    path = current(fleet, session)
    with open(path, "rb") as file:
        manifest = msgpack.unpackb(file.read())
    assert (manifest["format"], manifest["version"]) == ("sandfleet checkpoint", 1)
    root = path.rsplit("/", 2)[0]
    return {path} | {f"{root}/{name[:2]}/{name}" for _, _, place, name in manifest["pieces"] if place}


def skip_the_wait_for_deletion(fleet):
    with fleet.redis_client() as redis:
        for key in fleet.redis_keys():
            if ":retired" in key:
                redis.zunionstore(key, {key: 0.5})  # Long ago, and in the same order.


def written_by(fleet, session, code):
    """The sizes of the objects that a cell adds, once those that it made needless have gone."""
    before = objects(fleet)
    session.ok(code)
    skip_the_wait_for_deletion(fleet)
    wait_until(lambda: set(objects(fleet)) == needed(fleet, session), "old objects to be deleted")
    return [size for path, size in objects(fleet).items() if path not in before]


def restored(session, code, **fields):
    result = session.ok(code, **fields)
    assert result["session_state"] == "restored", result
    return result


@pytest.fixture
def started(new_fleet):
    """started(backend, **flags) gives a fleet with one worker, and a durable session."""

    def start(backend="bwrap", **settings):
        fleet = new_fleet(backend, **settings)
        fleet.start_worker()
        return fleet, fleet.client().session(sandbox=DURABLE)

    return start


@on_every_backend
def test_files_come_back_exactly_and_twice(started, backend):
    fleet, session = started(backend)
    assert "checkpoint_error" not in session.ok(MAKE_TREE)
    before = session.ok(SURVEY)["value"]
    fleet.destroy_sandboxes()
    result = restored(session, SURVEY)
    assert (result["value"], result["lost"], result["artifacts"]) == (before, [], [])
    assert session.ok("os.path.samefile('run.sh', 'deep/same.sh')")["value"] is True
    assert session.ok("open(os.path.expanduser('~/.settings')).read()")["value"] == "mine"

    # A write through a mapping leaves the file's times alone.
    session.ok("f = open('large.bin', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[2**21]; g = (i for i in [1])")
    session.ok("m[2**21 : 2**21 + 2] = b'hi'; os.remove('many/7.txt'); n = 2")
    after = session.ok("m.close(); f.close(); del m, f\n" + SURVEY)["value"]
    assert after != before
    fleet.destroy_sandboxes()
    result = restored(session, SURVEY)
    assert (result["value"], result["lost"]) == (after, ["g"])
    result = session.ok("os.chmod('sealed', 0o700); os.chmod('sealed/inside/secret', 0o400)\n"
                        "n, open('sealed/inside/secret').read()")  # fmt: skip
    assert (result["value"], result["session_state"]) == ([2, "s"], "kept")


def test_a_workdir_in_tmp_is_kept(started):
    fleet, _ = started()
    session = fleet.client().session(sandbox={**DURABLE, "workdir": "/tmp"})
    session.ok("x = 1; open('a', 'w').write('kept')")
    fleet.destroy_sandboxes()
    assert restored(session, "x, open('/tmp/a').read()")["value"] == [1, "kept"]


BASH_STATE = r"""
mkdir -p 'a b'; cd 'a b'; umask 027
text=$'two\nlines "quoted" $x'; export SHOWN=yes; declare -i number=7; declare -r fixed=1; uid=low
list=(one 'two words'); declare -A table=([k ey]=v) later; unset MPLBACKEND
greet() { case $1 in @(a|b)) echo "hello $1" ;; esac; }; export -f greet
alias ll='echo aliased'; shopt -s expand_aliases nocasematch; set -euo pipefail; IFS=:
"""
BASH_REPORT = r"""
later[word]=1; number+=1
printf '%s|' "$PWD" "$(umask)" "$text" "$(bash -O extglob -c 'echo $SHOWN; greet a')" "$number" \
    "${fixed@a}" "$uid" "${list[*]}" "${table[k ey]}" "${!later[@]}" "${MPLBACKEND-unset}" "$(shopt -po pipefail)" \
    "$(shopt -p nocasematch)" "${-//[!eu]}"
ll
"""


def test_every_language_and_installed_packages_come_back(started, tmp_path):
    make_wheel(tmp_path, "tiny", "1.0", files={"tiny/things.py": "class Thing:\n    size = 3\n"})
    fleet, session = started("docker", wheelhouse=tmp_path, allowed_packages="tiny")
    session.ok(op="install", packages=["tiny"])
    session.ok(
        "from tiny.things import Thing\nthing = Thing()\nclass Mine:\n    twice = lambda self, n: 2 * n\nmine = Mine()"
    )
    session.ok("shopt -s extglob", language="bash")
    session.ok(BASH_STATE, language="bash")
    session.ok("add <- function(n) n + base; base <- 40", language="r")
    session.ok("let counts = new Map([['a', 5]])", language="javascript")
    for _ in range(2):
        fleet.destroy_sandboxes()
        result = restored(session, "mine.twice(thing.size)")
        assert (result["value"], result["lost"]) == (6, [])
    assert session.ok("add(2)", language="r")["value"] == 42
    assert session.ok("counts.get('a')", language="javascript")["value"] == 5
    assert session.ok(BASH_REPORT, language="bash")["stdout"].split("|") == [
        *["/workspace/a b", "0027", 'two\nlines "quoted" $x', "yes\nhello a", "8", "r", "low", "one:two words"],
        *["v", "word", "unset", "set -o pipefail", "shopt -s nocasematch", "eu", "aliased\n"],
    ]
    session.ok(op="reset")
    fleet.destroy_sandboxes()
    assert restored(session, "import os; os.listdir(), 'mine' in dir()")["value"] == [[], False]


def test_only_changes_are_stored_and_old_objects_go(started):
    fleet, session = started()
    (size,) = written_by(fleet, session, "x = 1")
    assert size < 4096
    assert written_by(fleet, session, "pass") == []
    sizes = written_by(fleet, session, MAKE_TREE)
    assert len(sizes) < 40
    assert sum(sizes) < 9 * MB  # The zeroes once, and no hole.
    assert len(written_by(fleet, session, "x = 2")) == 1
    sizes = written_by(fleet, session, "open('many/700.txt', 'a').write('more')")
    assert len(sizes) <= 5
    assert sum(sizes) < 1.5 * MB
    assert sum(written_by(fleet, session, "open('large.bin', 'ab').write(b'more')")) < 1.2 * MB
    assert sum(written_by(fleet, session, "large = random.Random(2).randbytes(30 * 2**20)")) > 30 * MB
    assert sum(written_by(fleet, session, "ahead_of_it = 'shifts what follows'")) < 4 * MB
    session.ok(op="close")
    skip_the_wait_for_deletion(fleet)
    wait_until(lambda: not objects(fleet), "a closed session's objects to be deleted")


def test_another_worker_deletes_the_checkpoints_that_a_dead_one_had_replaced(new_fleet):
    fleet = new_fleet("bwrap", lease="1500ms")
    first = fleet.start_worker()
    session = fleet.client().session(sandbox=DURABLE)
    for name in "abcd":  # Each checkpoint has a piece of its own, and shares another with the next.
        session.ok(f"import os; {name} = os.urandom(2**20); open('f', 'wb').write(os.urandom(2**20))")
    first.kill()
    fleet.start_worker()
    wait_until(lambda: set(objects(fleet)) == needed(fleet, session), "old objects to be deleted")
    fleet.destroy_sandboxes()
    assert restored(session, "len(a + d)")["value"] == 2**21


def test_the_worker_streams_large_state(new_fleet):
    fleet = new_fleet("bwrap", env={"ASAN_OPTIONS": "quarantine_size_mb=0"})
    worker = fleet.start_worker()
    session = fleet.client().session(sandbox=DURABLE)
    session.ok("import hashlib, os")
    before = worker.resident_mb(peak=True)
    digest = session.ok("large = os.urandom(150 * 2**20); hashlib.md5(large).hexdigest()")["value"]
    fleet.destroy_sandboxes()
    assert restored(session, "hashlib.md5(large).hexdigest()")["value"] == digest
    assert worker.resident_mb(peak=True) - before < 60


def test_what_cannot_be_saved_harms_nothing_else(started, backend):
    fleet, _ = started(backend)
    session = fleet.client().session(sandbox=DURABLE | {"memory_mb": 200})
    session.ok("large = b'x' * (120 * 2**20); small = 1")  # Its copy would not fit in memory.
    result = session.ok("len(large)")
    assert (result["value"], result["interpreter_lost"]) == (120 * MB, False)
    fleet.destroy_sandboxes()
    result = restored(session, "small")
    assert (result["value"], result["lost"]) == (1, ["large"])

    session.ok(
        "import os\nopen('kept', 'w').close()\nclass Fatal:\n    __reduce__ = lambda self: os._exit(3)\nf = Fatal()"
    )
    fleet.destroy_sandboxes()
    result = restored(session, "import os; os.listdir()")
    assert (result["value"], result["lost"]) == (["kept"], ["all python variables"])

    result = session.ok("os.makedirs('d/' * 300)")
    assert "deeper than the limit of 255" in result["checkpoint_error"]["message"]
    assert "checkpoint_error" not in session.ok("rm -r d", language="bash")


@on_every_backend
def test_a_job_whose_sandbox_dies_runs_again_from_the_checkpoint(started, backend):
    fleet, session = started(backend)
    session.ok("import os, time; n = 0; os.mkdir('/tmp/first')")  # No checkpoint holds /tmp.
    code = "n += 1; open('log', 'a').write('x'); print(flush=True); time.sleep(170 * os.path.exists('/tmp/first')); n"
    job = session.send(code, stream=True)
    session.client.event(job, "stdout")
    fleet.destroy_sandboxes()
    assert session.client.result(job)["value"] == 1
    assert session.ok("n, open('log').read()")["value"] == [1, "x"]


def test_a_save_outlives_its_worker(started):
    fleet, session = started(kafka_options="session.timeout.ms=6000")
    slow = "class Slow:\n    def __reduce__(self):\n"  # Only the first save hangs.
    slow += "        if not os.path.exists('saving'): os.mknod('saving'); time.sleep(170)\n        return int, (5,)"
    session.ok(f"import os, time; n = 0\n{slow}")
    (pid,) = fleet.bwrap_sandboxes().values()
    job = session.send("n += 1; slow = Slow(); n")
    wait_until(lambda: os.path.exists(f"/proc/{pid}/root/workspace/saving"), "the save to begin")
    fleet.processes[0].kill()
    fleet.start_worker()
    result = session.client.result(job)
    assert (result["value"], result["session_state"], result.get("checkpoint_error")) == (1, "kept", None)
    fleet.destroy_sandboxes()
    assert restored(session, "n, slow")["value"] == [1, 5]


def test_an_idle_session_is_restored_from_s3(started, services):
    fleet, _ = started(store=f"s3://{services.s3.bucket}/{unique('durable')}")
    session = fleet.client().session(sandbox=DURABLE | {"idle_timeout_s": 1})
    session.ok("import os; data = os.urandom(3 * 2**20); open('copy', 'wb').write(data); n = 0")
    for turn in (1, 2):
        wait_until(lambda: not fleet.bwrap_sandboxes(), "the idle sandbox to be reaped")
        assert restored(session, "n += 1; n, open('copy', 'rb').read() == data")["value"] == [turn, True]
    stored = services.s3.data / services.s3.bucket / fleet.settings["store"].rpartition("/")[2]
    objects = f"{stored}/*.checkpoints/v1/*/*"  # Path.glob() fails if a folder vanishes under it.
    assert len(glob.glob(objects)) > 3
    session.ok(op="close")
    skip_the_wait_for_deletion(fleet)
    wait_until(lambda: not glob.glob(objects), "a closed session's objects to be deleted")


def test_a_session_outlives_its_engine(new_fleet, private):
    engine = private(Docker())
    fleet = new_fleet("docker", docker=engine)
    fleet.start_worker()
    session = fleet.client().session(sandbox=DURABLE)
    session.ok("x = 1; open('f', 'w').write('text')")
    engine.restart(kill=True)
    assert restored(session, "x, open('f').read()")["value"] == [1, "text"]


def test_a_drain_saves_what_nobody_could_adopt(new_fleet):
    fleet = new_fleet("bwrap")
    first = fleet.start_worker()
    sessions = [fleet.client().session() for _ in range(3)]
    for number, session in enumerate(sessions):
        session.ok(f"x = {number}; open('f', 'w').write('text')")
    assert not objects(fleet)
    first.stop()
    assert len(first.logs("rescued")) == 3
    fleet.start_worker(run_dir=fleet.directory / "elsewhere")
    for number, session in enumerate(sessions):
        assert restored(session, "x, open('f').read()")["value"] == [number, "text"]
    skip_the_wait_for_deletion(fleet)
    wait_until(lambda: not objects(fleet), "the checkpoints of sessions that are not durable to be deleted")


def test_a_drain_saves_more_sessions_than_one_call_looks_at_and_they_hardly_grow(new_fleet):
    fleet = new_fleet("bwrap", drain_timeout="2m", lease="30s")
    worker, client = fleet.start_worker(), fleet.client()
    sessions = [client.session() for _ in range(45)]
    for job in [session.send(f"x = {number}") for number, session in enumerate(sessions)]:
        assert client.result(job)["status"] == "ok"
    memory = "[int(line.split()[1]) for line in open('/proc/self/status') if line.startswith('RssAnon')][0]"
    before_kb = sessions[0].ok(memory)["value"]
    busy = sessions[1].send("import time; print(flush=True); time.sleep(1); x = 'late'", stream=True)
    client.event(busy, "stdout")
    worker.stop(150)
    assert sorted(entry["session"] for entry in worker.logs("rescued")) == sorted(each.name for each in sessions)
    fleet.start_worker()
    assert sessions[0].ok(memory)["value"] - before_kb < 1024
    fleet.destroy_sandboxes()
    assert [restored(sessions[number], "x")["value"] for number in (1, 44)] == ["late", 44]


@pytest.mark.parametrize("peer_lives", [True, False])
def test_a_drain_relies_only_on_a_peer_that_it_has_heard_from(new_fleet, peer_lives):
    fleet = new_fleet("bwrap", lease="10s")
    first = fleet.start_worker()
    session = fleet.client().session()
    session.ok("x = 42")
    peer = fleet.start_worker()
    if not peer_lives:
        peer.kill()  # Its lease outlasts the start of the drain.
    first.stop()
    assert len(first.logs("rescued")) == (0 if peer_lives else 1)
    if not peer_lives:
        fleet.destroy_sandboxes()
        fleet.start_worker()
    result = session.ok("x")
    assert (result["session_state"], result["value"]) == ("kept" if peer_lives else "restored", 42)


@pytest.mark.parametrize("durable", [False, True])
def test_forks_are_independent(started, durable):
    fleet, _ = started()
    client = fleet.client()
    parent = client.session(sandbox={"durable": durable})
    parent.ok("import os; path = ['root']; data = os.urandom(2**20); open('f', 'wb').write(data)")
    left, right, late = (client.session() for _ in range(3))
    parent.ok(op="fork", into=[left.name, right.name, late.name])
    assert parent.job(op="fork", into=[left.name])["error"]["name"] == "SessionExists"
    parent.ok("path.append('parent'); os.remove('f'); del data")
    assert restored(left, "path.append('left'); open('f', 'wb').close(); data = 0; path")["value"] == ["root", "left"]
    assert restored(right, "path, open('f', 'rb').read() == data")["value"] == [["root"], True]
    grandchild = client.session()
    left.ok(op="fork", into=[grandchild.name])
    assert parent.ok("path, os.listdir()")["value"] == [["root", "parent"], []]
    for session in (parent, left, right):
        session.ok(op="close")
    assert restored(grandchild, "path")["value"] == ["root", "left"]
    assert restored(late, "path, open('f', 'rb').read() == data")["value"] == [["root"], True]


def test_a_damaged_checkpoint_is_never_half_restored(started):
    def flip(path):
        with open(path, "r+b") as file:
            file.seek(-1, os.SEEK_END)
            last = file.read()[0]
            file.seek(-1, os.SEEK_END)
            file.write(bytes([last ^ 1]))

    fleet, _ = started()
    client, sessions = fleet.client(), []
    for damage in (flip, os.remove, lambda path: os.truncate(path, 40)):
        for whole in (False, True):
            sessions.append(session := client.session(sandbox=DURABLE))
            session.ok("import os; x = 1; open('f', 'wb').write(os.urandom(3 * 2**20))")
            manifest = current(fleet, session)
            path = manifest if whole else max(needed(fleet, session) - {manifest})
            os.chmod(path, 0o644)
            damage(path)
    fleet.destroy_sandboxes()
    for session in sessions:
        result = session.run("x")
        assert (result["status"], result["error"]["name"]) == ("session_lost", "CheckpointUnusable")
    result = session.ok("import os; os.listdir(), 'x' in dir()", if_lost="restart")
    assert (result["value"], result["session_state"]) == ([[], False], "restarted")


def test_a_full_store_is_reported_and_never_rolls_a_session_back(new_fleet):
    fleet = new_fleet("bwrap")
    run(*SUDO, "mount", "-t", "tmpfs", "-o", "size=4m,mode=777", "tmpfs", fleet.store)
    try:
        fleet.start_worker()
        client = fleet.client()
        session, other = (client.session(sandbox=DURABLE) for _ in range(2))
        for each in (session, other):
            each.ok("import os; x = 1")
            result = each.ok("x = 2; large = os.urandom(8 * 2**20); x")
            assert (result["value"], result["checkpoint_error"]["name"]) == (2, "CheckpointFailed")
            assert "No space left" in result["checkpoint_error"]["message"]
        result = session.job(op="fork", into=[unique("copy")])
        assert (result["status"], result["error"]["name"]) == ("unavailable", "CheckpointFailed")
        wait_until(lambda: not objects(fleet), "the parts of failed checkpoints to be deleted")
        assert "checkpoint_error" not in session.ok("del large")
        fleet.destroy_sandboxes()
        assert restored(session, "x")["value"] == 2
        assert other.run("x")["status"] == "session_lost"
    finally:
        run(*SUDO, "umount", "--lazy", fleet.store)


def test_strays_expire_and_a_session_in_use_keeps_its_objects(started):
    brief = {"checkpoint_ttl": "16s", "idle_timeout_cap": "8s", "timeout_cap": "8s"}
    fleet, writer = started(**brief)
    reader = writer.client.session(sandbox=DURABLE)
    for session in (writer, reader):
        session.ok("import os; n = 0; data = os.urandom(2**20); open('f', 'wb').write(data)")
    name = hashlib.sha256(b"stray").hexdigest()
    stray = fleet.store / f"{fleet.namespace}.checkpoints/v1/{name[:2]}/{name}"
    stray.parent.mkdir(exist_ok=True)
    shutil.copyfile(current(fleet, reader), stray)  # Younger than all of theirs.

    def in_use_until_it_goes():
        writer.ok("n += 1")
        reader.ok(op="list_files")
        return not stray.exists()

    wait_until(in_use_until_it_goes, "the stray object to expire", interval=0.2)
    fleet.destroy_sandboxes()
    for session in (writer, reader):
        assert restored(session, "open('f', 'rb').read() == data")["value"] is True
