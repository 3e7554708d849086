"""Usage: python -m harness.commands.capture FOLDER. Writes there a sample of each format that the built program has."""

import contextlib
import hashlib
import json
import socket
import sys
import threading
import zipfile
from pathlib import Path

import msgpack

from .. import images
from ..fleet import Fleet
from ..guest import Guest
from ..machine import wait_until
from ..replays import chat, step
from ..samples import (
    PARTITIONS,
    TO_SAVE,
    Samples,
    converse_with_guest,
    frames_of_a_restore,
    install_with_cache,
    mail_of,
    read_frame,
    replay_with_journal,
    stand_before_guest,
    write_frame,
)
from ..servers.package_index import PackageIndex, make_wheel
from ..services import Services

JOBS = [
    {"op": "open", "sandbox": {"memory_mb": 512}},
    {"code": "print('é'); sum(data)", "globals": {"data": [1, 2]}, "meta": {"step": 1}, "timeout_s": 30.5},
    {"code": "data.append(3); print(len(data))", "stream": True, "continues": True},
    {"code": "raise KeyError('k')"},
    {"language": "bash", "code": "echo $A $(cat); printf made > made.txt", "env": {"A": "a"}, "stdin": "b"},
    {"op": "invoke", "code": "def handler(event): return event['n'] * 2", "event": {"n": 21}},
    {"op": "write_files", "files": [{"path": "d/raw.bin", "data": b"\x00\xff"}]},
    {"op": "command", "argv": ["wc", "-c", "d/raw.bin"]},
    {"op": "read_file", "path": "d/raw.bin"},
    {"op": "delete_file", "path": "d/raw.bin"},
    {"op": "list_files", "path": "d"},
    {"code": "rate('EUR')", "tools": ["rate"]},
    {"code": "print(__name__); open('a.csv', 'w')", "script": True, "collect": ["*.csv"], "cpu_timeout_s": 30},
    {"op": "make_folder", "path": "e"},
    {"op": "move_file", "path": "made.txt", "to": "e/moved.txt"},
    {"op": "stat_file", "path": "e/moved.txt"},
    {"op": "command", "argv": ["cat"], "cwd": "e", "stdin_path": "e/moved.txt"},
    {"op": "update", "labels": {"team": "a"}, "deadline_s": 600},
    {"op": "start_interpreter", "interpreter": "second", "language": "python"},
    {"op": "list_interpreters"},
    {"op": "suspend"},
    {"code": "data", "if_suspended": "fail"},
    {"code": "data"},
    {"op": "spawn", "process": "p", "argv": ["sh", "-c", "read -r line; exit $line"]},
    {"op": "list_processes"},
    {"op": "process", "process": "p", "stdin": "3\n", "stdin_offset": 0, "wait_s": 60},
    {"code": "1", "timeout_s": -1},
    {"code": "1", "expires_at": "2001-01-01T00:00:00Z"},
    {"op": "reset"},
    {"op": "close"},
]
STATE = {
    "python": "import math\nclass Point: x = 40\ndef shifted(n): return math.floor(n) + Point.x\n"
    "open('kept.txt', 'w').write('kept\\n' * 10_000)",
    "bash": "kept=42",
    "r": "kept <- function() 42",
    "javascript": "const kept = new Map([['n', 42]])",
}


def topics(samples, fleet):
    fleet.start_worker()
    client = fleet.client()
    for encoding in ("json", "msgpack"):
        for number, job in enumerate(JOBS):
            fields = {"id": f"{encoding}-{number}", "session": encoding, "user": "ann"}
            sent = client.send(fields | job, encoding=encoding, headers={"mine": "kept"})
            if "tools" in job:
                answer = {"op": "tool_result", "target": sent, "call": client.event(sent, "tool_call")["call"]}
                client.call({"id": f"{encoding}-answer", "value": 1.5} | answer, encoding=encoding)
            client.result(sent)
        client.call({"id": f"{encoding}-cancel", "op": "cancel", "target": "none"}, encoding=encoding)
    client.send_raw(b"no id", key="unreadable")
    client.dead.wait()
    client.send({"id": "refused", "code": "6 * 7", "reply_to": f"{fleet.namespace}.replies.late"}, key="refused")
    client.audit.wait(lambda record: record.key == b"refused")
    samples.write_topics("topics", client)
    recorded = fleet.command("record", "--session=json", "--session=msgpack")
    assert recorded.returncode == 0, recorded
    samples.write("recording", map(json.loads, recorded.stdout.splitlines()))


def state(samples, fleet):
    worker, client = fleet.start_worker(), fleet.client()
    durable = client.session("durable", user="ann", sandbox={"durable": True})
    for language, code in STATE.items():
        durable.ok(code, language=language, id=f"state-{language}")
    durable.ok(op="fork", into=["forked"], id="fork")
    client.session("live").ok("1", id="live")
    assert client.session("lost").run("1", continues=True, id="lost")["status"] == "session_lost"
    client.call({"id": "small", "code": "import os; os.urandom(8).hex()"})
    client.call({"id": "large", "code": "import os; print('x' * 20_000); os.urandom(8).hex()"})
    client.call({"id": "cancel", "op": "cancel", "target": "cancelled"})
    with fleet.redis_client() as redis:
        pins = lambda: [pin for key in fleet.redis_keys() if ":pins:" in key for pin in redis.hvals(key)]  # noqa: E731
        wait_until(lambda: not pins(), "the replies to be noted")
        # A missing topic takes seconds to refuse a result, which is pinned meanwhile.
        client.send({"id": "pinned", "code": "6 * 7", "reply_to": f"{fleet.namespace}.replies.late"})
        wait_until(pins, "a result to be pinned")
        worker.kill()
        assert pins(), "the worker was killed too late"
    samples.write_redis()
    samples.write_topics("redis-topics", client, ("jobs", "control", "replies"))
    samples.write_store()


def level_2_state(samples, fleet):
    """Sessions that the first release could not have. They raise the namespace's format, so they have a fleet apart."""
    samples = Samples(samples.folder / "level-2", fleet)
    samples.folder.mkdir()
    image = samples.mark_writable_image()
    worker, client = fleet.start_worker(allow_writable=True, allowed_images=image), fleet.client()
    labelled = client.session("labelled", sandbox={"env": {"A": "a"}, "workdir": "/tmp/work"})
    labelled.ok(op="open", labels={"team": "é"})
    labelled.ok(op="start_interpreter", interpreter="second", language="python")
    labelled.ok("x = 42; open('here', 'w').write('text')", interpreter="second")
    labelled.ok(op="suspend")
    client.session("due").ok(op="open", deadline_s=600)
    writable = client.session("writable", sandbox={"writable": True, "durable": True, "image": image})
    writable.ok(op="delete_file", path="/project/deleted")
    writable.ok("kept=42; echo anew >/project/changed; echo new >/project/new", language="bash")
    worker.kill()
    samples.write_redis()
    samples.write_topics("redis-topics", client, ("jobs", "control", "replies"))
    samples.write_store()


def mail(samples, fleet):
    """One of the two workers cannot reach the session's sandbox, and each reads one partition."""
    first = fleet.start_worker()
    fleet.start_worker(run_dir=fleet.directory / "far")
    wait_until(lambda: first.logs("assigned")[-1]["partitions"] == PARTITIONS, "the partitions to be shared")
    client = fleet.client()
    with fleet.redis_client() as redis, redis.pubsub() as subscription:
        subscription.psubscribe(f"{fleet.namespace}:mail*")
        for number, partition in enumerate([0, 0, 0, 1, 1, 1, 0, 1]):
            job = {"id": f"mail-{number}", "session": "mail", "code": "handed = 42"}
            client.call(job, partition=partition, headers={"mine": "kept"})
        client.call({"op": "cancel", "target": "signalled"})
        messages = [each for each in mail_of(subscription) if each["type"] == "pmessage"]
    last = {msgpack.unpackb(each["data"])["type"]: {key: each[key] for key in ("channel", "data")} for each in messages}
    samples.write("mail", [last["job"], last["wake"], last["signal"]])


def overhear(listener, path, frames):
    """Takes a worker's connection, relays it to the guest at `path`, and adds to `frames` what passes."""

    def relay(sender, source, sink):
        while body := read_frame(source):
            if msgpack.unpackb(body)["type"] not in ("ping", "pong"):
                frames.append({"from": sender, "frame": body})
            write_frame(sink, body)

    worker_end, guest_end = listener.accept()[0], socket.socket(socket.AF_UNIX)
    guest_end.connect(str(path))
    for arguments in [("worker", worker_end, guest_end), ("guest", guest_end, worker_end)]:
        threading.Thread(target=relay, args=arguments, daemon=True).start()


def guest(samples, fleet):
    session, listener, path = stand_before_guest(fleet)
    frames = []
    assert converse_with_guest(session, lambda: overhear(listener, path, frames))["status"] == "ok"
    wait_until(lambda: msgpack.unpackb(frames[-1]["frame"])["type"] == "ack", "the last frame")
    samples.write("guest", frames)
    session.ok(op="close")  # A drain could not save it, since a second connection would not be relayed.


def save(samples, fleet):
    session, listener, path = stand_before_guest(fleet, sandbox={"durable": True})
    frames, job = [], session.send(TO_SAVE, id="save")
    overhear(listener, path, frames)
    assert session.client.result(job)["status"] == "ok"
    samples.write("save", frames)


def restore(samples, fleet):
    """This guest has not had the job that the last frame counts, and so gives a sample of a refusal too."""
    frames = []
    with contextlib.closing(Guest(fleet.directory, images.standard().root)) as fresh:
        link = fresh.connect()
        link.hello()
        for frame in frames_of_a_restore(fleet):
            write_frame(link.socket, frame)
            frames.append({"from": "worker", "frame": frame})
            if msgpack.unpackb(frame)["type"] != "restore":
                frames.append({"from": "guest", "frame": read_frame(link.socket)})
    samples.write("restore", frames)


def journal(samples, fleet):
    runs = [step("same", "6 * 7", value=42), step("different", "print('é')", stdout="e\n")]
    runs += [chat("partly skipped", ("python", {"code": "print(1)"}, "1"), ("search", {}, "x"))]
    runs += [step("last", "1", value=1)]
    samples.write("journal-runs", runs)
    samples.write("journal-summary", [replay_with_journal(samples, samples.folder / "journal")])


def package_cache(samples, fleet):
    """A file's name is the hash of its key, which may hold the index's port. So a sample has the key."""
    wheels, cache = fleet.directory / "wheels", fleet.directory / "packages"
    wheels.mkdir()
    top, below = make_wheel(wheels, "top", "1.0", "Requires-Dist: below"), make_wheel(wheels, "below", "2.0")
    with zipfile.ZipFile(top) as archive:
        Path(f"{top}.metadata").write_bytes(archive.read("top-1.0.dist-info/METADATA"))
    with PackageIndex(wheels) as index:
        index.attributes[top.name] = 'data-core-metadata="true"'
        install_with_cache(fleet, index, cache)
    keys = [f"page http://{index.address}/simple/{name}/" for name in ("top", "below")]
    keys += [f"sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" for wheel in (top, below)]
    keys += [f"http://{index.address}/files/{top.name}.metadata#true"]
    by_name = {hashlib.sha256(key.encode()).hexdigest(): key for key in keys}
    files = sorted(cache.glob("*/*"))
    samples.mark_index(index)
    entries = [{"folder": file.parent.name, "key": by_name[file.name], "data": file.read_bytes()} for file in files]
    samples.write("package-cache", entries)


def capture(folder, scene):
    with Fleet(Services(), "e2b" if scene is restore else "bwrap", partitions=PARTITIONS) as fleet:
        scene(Samples(folder, fleet), fleet)


def main(folder):
    folder.mkdir(parents=True)  # Never over a release's own.
    for scene in (topics, state, level_2_state, mail, guest, save, restore, journal, package_cache):
        capture(folder, scene)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
