"""The files of tests/fixtures, and moving what they hold into and out of a fleet."""

import base64
import contextlib
import gzip
import io
import json
import os
import shutil
import socket
import struct

import msgpack

from . import images
from .client import Record
from .program import sandfleet

TOPICS = ("jobs", "control", "replies", "dead", "audit")
PARTITIONS = 2
_READS = {
    "hash": lambda redis, key: [list(pair) for pair in sorted(redis.hgetall(key).items())],
    "zset": lambda redis, key: [list(pair) for pair in redis.zrange(key, 0, -1, withscores=True)],
    "set": lambda redis, key: sorted(redis.smembers(key)),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "string": lambda redis, key: redis.get(key),
}
_WRITES = {
    "hash": lambda redis, key, value: redis.hset(key, mapping=dict(value)),
    "zset": lambda redis, key, value: redis.zadd(key, dict(value)),
    "set": lambda redis, key, value: redis.sadd(key, *value),
    "list": lambda redis, key, value: redis.rpush(key, *value),
    "string": lambda redis, key, value: redis.set(key, value),
}


def _is_map(data):
    with contextlib.suppress(ValueError):
        return isinstance(msgpack.unpackb(data), dict)


def _replace(value, pairs):
    """Also within MessagePack, whose lengths change. A pin has one byte before its map, and a note has 32."""
    if isinstance(value, dict):
        return {key: _replace(item, pairs) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace(item, pairs) for item in value]
    if isinstance(value, str):
        for old, new in pairs:
            value = value.replace(old, new)
    elif isinstance(value, bytes) and any(old.encode() in value for old, _ in pairs):
        with contextlib.suppress(UnicodeDecodeError):
            return _replace(value.decode(), pairs).encode()
        start = next(start for start in (0, 1, 32) if _is_map(value[start:]))
        return value[:start] + msgpack.packb(_replace(msgpack.unpackb(value[start:]), pairs))
    return value


def _spell(data):
    try:
        return {"utf8": data.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


def _unspell(value):
    if list(value) == ["utf8"]:
        return value["utf8"].encode()
    return base64.b64decode(value["base64"]) if list(value) == ["base64"] else value


class Samples:
    """One release's folder, as if it had been written by this fleet. A file is JSON Lines, gzipped if large."""

    def __init__(self, folder, fleet):
        self.folder, self.fleet = folder, fleet
        self._names = {str(fleet.store): "@STORE@", fleet.image: "@IMAGE@", fleet.namespace: "@NAMESPACE@"}

    def mark_index(self, index):
        self._names[index.address] = "@INDEX@"

    def mark_writable_image(self):
        """Makes that image, and returns its path."""
        image = fixed_image(self.fleet.directory)
        self._names = {image: "@WRITABLE_IMAGE@"} | self._names  # First, since its path has the namespace in it.
        return image

    def write(self, name, entries):
        lines = [json.dumps(_replace(entry, self._names.items()), default=_spell) + "\n" for entry in entries]
        text = "".join(lines).encode()
        large = len(text) > 200_000
        (self.folder / f"{name}.jsonl{'.gz' * large}").write_bytes(gzip.compress(text, mtime=0) if large else text)

    def read(self, name):
        pairs = [(mark, real) for real, mark in self._names.items()]
        [file] = self.folder.glob(f"{name}.jsonl*")
        lines = (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).splitlines()
        return [_replace(json.loads(line, object_hook=_unspell), pairs) for line in lines]

    def write_topics(self, name, client, topics=TOPICS):
        fields = Record.__dataclass_fields__
        entries = [
            {"topic": topic} | {field: getattr(record, field) for field in fields}
            for topic in topics
            for record in client.reader(topic).read_all()
        ]
        self.write(name, sorted(entries, key=lambda entry: entry["time_ms"]))

    def records(self, name, *topics):
        """Pairs of a topic and a record, oldest first."""
        return [(topic, Record(**entry)) for entry in self.read(name) if (topic := entry.pop("topic")) in topics]

    def fill_topics(self, name, client, *topics):
        """Each record gets its old partition, offset and time."""
        for topic in TOPICS:
            self.fleet.create_topic(topic, PARTITIONS, {"retention.ms": "-1"})
        for topic, record in sorted(self.records(name, *topics), key=lambda pair: pair[1].offset):
            client.send_raw(record.value, record.key, record.headers, topic, record.partition, False, record.time_ms)
        client.flush()

    def write_redis(self):
        with self.fleet.redis_client() as redis:
            kinds = {key: redis.type(key).decode() for key in self.fleet.redis_keys()}
            self.write("redis", [{"key": k, "type": t, "value": _READS[t](redis, k)} for k, t in kinds.items()])

    def fill_redis(self):
        """As if enough time had passed for every lease, idle timeout and deadline to end."""
        with self.fleet.redis_client() as redis:
            for entry in self.read("redis"):
                if entry["key"].endswith((":leases", ":idle", ":deadlines")):
                    entry["value"] = [(member, 0) for member, _ in entry["value"]]
                elif entry["type"] == "hash":
                    entry["value"] = [(name, 1 if name == b"deadline" else item) for name, item in entry["value"]]
                _WRITES[entry["type"]](redis, entry["key"], entry["value"])

    def write_store(self):
        for space in self.fleet.store.iterdir():
            shutil.copytree(space, self.folder / "store" / space.name.replace(self.fleet.namespace, "NAMESPACE"))

    def fill_store(self):
        for space in (self.folder / "store").iterdir():
            place = self.fleet.store / space.name.replace("NAMESPACE", self.fleet.namespace)
            shutil.copytree(space, place, copy_function=shutil.copyfile)


def fixed_image(folder):
    """A root directory that has the same digest on every machine, as the checkpoint of a writable sandbox needs."""
    root = folder / "image"
    shutil.copytree(images.only_bash().root, root, symlinks=True)
    (root / "project").mkdir()
    for name in ("kept", "changed", "deleted"):
        (root / "project" / name).write_text(name)
    for path in root.rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=False)
    return str(root)


def mail_of(subscription):
    """The messages that have come."""
    return list(iter(lambda: subscription.get_message(timeout=0.05), None))


def read_frame(connection):
    """Its body, or nothing at the end of the connection."""
    with contextlib.suppress(OSError):
        if len(prefix := connection.recv(4, socket.MSG_WAITALL)) == 4:
            return connection.recv(struct.unpack(">I", prefix)[0], socket.MSG_WAITALL)
    return b""


def write_frame(connection, body):
    connection.sendall(struct.pack(">I", len(body)) + body)


def stand_before_guest(fleet, **fields):
    """Opens a session, and returns a listener that its next worker takes for the guest, and the guest's own path."""
    worker = fleet.start_worker()
    session = fleet.client().session("guest")
    sandbox = session.ok(op="open", **fields)["ran_on"]["sandbox"]
    worker.stop()
    [path] = [path for path in (fleet.run_dir / sandbox).iterdir() if path.is_socket()]
    moved = path.rename(fleet.directory / "guest")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    listener.settimeout(90)
    fleet.start_worker()
    return session, listener, moved


def converse_with_guest(session, accept):
    """One job with an input from the store, a tool call, and an artifact that must be read. Returns its result."""
    source = session.client.run("open('in', 'w').write('i' * 300_000)")["artifacts"][0]["uri"]
    code = "print(open('in').read(3), ask(1, b=2)); open('out', 'w').write('o' * 270_000); {'a': 1}"
    job = session.send(code, id="frames", tools=["ask"], files=[{"path": "in", "uri": source}])
    accept()
    call = session.client.event(job, "tool_call")
    assert (call["name"], call["args"], call["kwargs"]) == ("ask", [1], {"b": 2})
    session.client.call({"op": "tool_result", "target": job, "call": call["call"], "value": "answer"})
    return session.client.result(job)


# More than a save's first credit, in pieces that differ.
TO_SAVE = "large = ''.join(letter * 2**20 for letter in 'abcdef')"


def frames_of_a_restore(fleet):
    """What a worker sends to restore, and then to save. The sandbox is new, so only the stand-in for E2B overhears."""
    fleet.start_worker(pool_size=0)
    session = fleet.client().session(sandbox={"durable": True})
    session.ok("saved = 42; open('small', 'w').write('text'); unsaved = (n for n in [1])")
    fleet.destroy_sandboxes()
    fleet.e2b.forget_requests()
    assert session.ok("saved")["session_state"] == "restored"
    inputs = [each for each in fleet.e2b.requests() if each["path"].endswith("/SendInput")]
    bodies = [json.loads(base64.b64decode(each["body"])) for each in inputs]
    sent = io.BytesIO(b"".join(base64.b64decode(body["input"]["stdin"]) for body in bodies))
    frames = iter(lambda: sent.read(int.from_bytes(sent.read(4))), b"")
    return [frame for frame in frames if "transfer" in msgpack.unpackb(frame)]


def replay_with_journal(samples, journal, *argv):
    """The summary. A journal holds for one set of options, so these name no port and no path of the machine."""
    runs = "".join(json.dumps(run) + "\n" for run in samples.read("journal-runs"))
    options = ["--json", "-j1", "--backend=bwrap", "--image=/", "--journal", journal, *argv]
    done = sandfleet("replay", "-", *options, stdin=runs, env={"XDG_CACHE_HOME": samples.fleet.directory / "cache"})
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)


def install_with_cache(fleet, index, cache):
    fleet.start_worker(package_index=index.url, package_cache=cache, allowed_packages="top,below")
    session = fleet.client().session()
    session.ok(op="install", packages=["top"])
    return session.ok("import below, top; [top.version, below.version]")["value"]
