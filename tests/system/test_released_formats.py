"""Today's program opens and honours what each release wrote. harness/commands/capture.py makes the samples."""

import contextlib
import hashlib
import json
import socket
import threading

import msgpack
import pytest

from harness import schemas
from harness.gateway import Gateway
from harness.guest import Guest
from harness.machine import ROOT, wait_until
from harness.replays import Replay, write_lines
from harness.samples import (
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
from harness.servers.package_index import PackageIndex

RELEASES = sorted((ROOT / "tests/fixtures").glob("v*"))
# Of these only the presence and the type are promised, since they measure, name or explain.
VARYING = {"execution_time", "queued_ms", "cpu_ms", "peak_memory_mb", "worker", "sandbox", "message", "traceback"}
VARYING |= {"received_at", "finished_at", "sent_at", "partition", "offset", "stderr", "epoch", "time", "interpreter"}
VARYING |= {"modified_at", "pid", "note", "era"}


@pytest.fixture(params=RELEASES or [None], ids=lambda folder: folder.name)
def samples(request, new_fleet):
    return Samples(request.param, new_fleet("bwrap", partitions=PARTITIONS, lease="2s"))


def assert_keeps(new, old, path="$"):
    """Fields may be added, and nothing else may change."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), path
        for key, value in old.items():
            if key == "notes":  # Each is signed for one fleet and one sandbox.
                assert value.keys() <= new[key].keys(), path
            elif key in VARYING and not isinstance(value, dict):
                kinds = {float if isinstance(each, int) else type(each) for each in (value, new[key])}
                assert len(kinds - {type(None)}) <= 1, f"{path}.{key}"
            else:
                assert_keeps(new[key], value, f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, value in enumerate(old):
            assert_keeps(new[index], value, f"{path}[{index}]")
    else:
        assert new == old, path


def results_in(samples, name):
    return {each.body["id"]: each for _, each in samples.records(name, "replies") if each.body["type"] == "result"}


def test_old_jobs_get_their_old_replies_audit_and_dead_letters(samples):
    samples.fleet.start_worker()
    client, results = samples.fleet.client(), results_in(samples, "topics")
    for topic, record in samples.records("topics", "jobs", "control"):
        client.send_raw(record.value, record.key, record.headers, topic)
        if record.key != b"unreadable" and record.body["id"] in results and "tools" not in record.body:
            client.result(record.body["id"])
    assert {old.encoding for old in results.values()} == {"json", "msgpack"}
    for job, old in results.items():
        new = client.result(job).record
        assert (new.encoding, new.key, new.headers) == (old.encoding, old.key, old.headers)
        assert_keeps(new.body, old.body, job)
    for _, old in samples.records("topics", "replies"):
        schemas.validate("reply", old.body)
        if old.body["type"] in ("started", "tool_call"):
            assert_keeps(client.event(old.body["id"], old.body["type"]), old.body)
    for _, old in samples.records("topics", "audit"):
        schemas.validate("audit", old.body)
        assert_keeps(client.audit.wait(lambda new, old=old: new.key == old.key).body, old.body)
    for _, old in samples.records("topics", "dead"):
        new = client.dead.wait(lambda new, old=old: new.key == old.key)
        assert old.headers.keys() <= new.headers.keys()


def test_old_topics_are_recorded_and_old_dead_letters_resent(samples):
    fleet, client = samples.fleet, samples.fleet.client()
    samples.fill_topics("topics", client, "jobs", "control", "replies", "dead")
    recorded = fleet.command("record", "--session=json", "--session=msgpack")
    assert_keeps([json.loads(line) for line in recorded.stdout.splitlines()], samples.read("recording"))
    letters = {
        each["key"]: each for each in map(json.loads, fleet.command("status", "dead", "--json").stdout.splitlines())
    }
    assert {key: each["kind"] for key, each in letters.items()} == {"unreadable": "record", "refused": "result"}
    fleet.create_topic("replies.late")
    assert fleet.command("status", "resend", letters["refused"]["letter"]).returncode == 0
    assert client.reader("replies.late").result("refused")["value"] == 42


def test_an_old_recording_replays_the_same(samples, tmp_path):
    samples.fleet.start_worker()
    steps = samples.read("recording")
    for step in steps:
        schemas.validate("recording", step)
    replay = Replay(samples.fleet, write_lines(tmp_path / "old.jsonl", steps))
    ran = [step for step in steps if step["result"]["status"] not in ("expired", "rejected")]
    assert replay.counts == (0, len(ran), 0, len(steps) - len(ran), 0), replay.summary


def test_old_redis_records_and_checkpoints_are_honoured(samples):
    fleet, client = samples.fleet, samples.fleet.client()
    samples.fill_redis()
    samples.fill_topics("redis-topics", client, "jobs", "control")
    samples.fill_store()
    listed = json.loads(fleet.command("status", "--json").stdout)["sessions"]
    assert {each["session"]: each["state"] for each in listed} == {
        "durable": "idle",
        "forked": "suspended",
        "live": "idle",
    }

    fleet.create_topic("replies.late")
    worker, old = fleet.start_worker(), results_in(samples, "redis-topics")
    old_worker = old["small"].body["ran_on"]["worker"]
    pinned = client.reader("replies.late").result("pinned")
    assert (pinned["value"], pinned["ran_on"]["worker"]) == (42, old_worker)
    jobs = {record.body["id"]: record.body for _, record in samples.records("redis-topics", "jobs")}
    for name in ("small", "large"):
        again = client.call(jobs[name], encoding="msgpack")
        assert (again["value"], again["stdout"]) == (old[name].body["value"], old[name].body["stdout"])
    assert client.call({"id": "small", "code": "2"})["error"]["name"] == "IdConflict"
    assert client.call({"id": "cancelled", "code": "1"})["status"] == "cancelled"
    assert client.session("lost").run("1")["error"]["name"] == "SessionUnknown"
    worker.wait_for("worker_dead", member=old_worker)
    worker.wait_for("reaped", session="live")
    assert client.session("live").run("1")["error"]["name"] == "SessionIdle"

    assert client.session("durable", user="bob").run("1")["error"]["name"] == "WrongUser"
    durable = client.session("durable", user="ann")
    history = durable.ok(op="history")
    assert (history["session_state"], history["value"][0]["id"], history.get("lost") or []) == (
        "restored",
        "state-python",
        [],
    )
    assert durable.ok("echo $kept", language="bash")["stdout"] == "42\n"
    assert durable.ok("kept()", language="r")["value"] == 42
    assert durable.ok("kept.get('n')", language="javascript")["value"] == 42
    for session in (durable, client.session("forked", user="ann")):
        assert session.ok("[shifted(2.5), open('kept.txt').read() == 'kept\\n' * 10_000]")["value"] == [42, True]
    client.replies.read_all()
    assert not any(client.replies.results[name] for name in ("fork", "live", "state-r", "cancel")), "answered twice"


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_old_labels_deadlines_interpreters_and_writable_checkpoints_are_honoured(release, new_fleet):
    fleet = new_fleet("bwrap", partitions=PARTITIONS, lease="2s")
    samples, client = Samples(release / "level-2", fleet), fleet.client()
    image = samples.mark_writable_image()
    samples.fill_redis()
    samples.fill_topics("redis-topics", client, "jobs", "control")
    samples.fill_store()
    with Gateway(fleet).http() as http:
        [found] = http.get("/v1/sessions", params={"label": "team=é"}).json()["sessions"]
    assert (found["session"], found["state"]) == ("labelled", "suspended")

    fleet.start_worker(allow_writable=True, allowed_images=image)
    labelled = client.session("labelled")
    assert labelled.run("1", if_suspended="fail")["error"]["name"] == "SessionSuspended"
    code = "import os; [x, os.environ['A'], os.getcwd(), open('here').read()]"
    assert labelled.ok(code, interpreter="second")["value"] == [42, "a", "/tmp/work", "text"]
    assert client.session("due").run("1")["error"]["name"] == "DeadlinePassed"
    result = client.session("writable").ok("cd /project; echo $kept * $(<changed) $(<kept)", language="bash")
    assert (result["session_state"], result["stdout"]) == ("restored", "42 changed kept new anew kept\n")


def opened(mail):
    """A `wake` can carry a result, which is MessagePack too."""
    fields = msgpack.unpackb(mail)
    return fields | ({"result": msgpack.unpackb(fields["result"])} if "result" in fields else {})


def test_a_job_that_an_old_worker_hands_over_is_run_and_that_worker_woken(samples):
    fleet = samples.fleet
    worker, client = fleet.start_worker(), fleet.client()
    job, wake, signal = samples.read("mail")
    session = client.session("mail")
    session.ok(op="open")
    with fleet.redis_client() as redis, redis.pubsub() as subscription:
        subscription.subscribe(wake["channel"], signal["channel"])
        wait_until(lambda: all(count for _, count in redis.pubsub_numsub(wake["channel"])), "the subscription")
        redis.publish(f"{fleet.namespace}:mail:{worker.id}", job["data"])
        client.call({"op": "cancel", "target": "signalled"})
        heard = {}

        def both_have_come():
            heard.update({each["channel"]: each["data"] for each in mail_of(subscription) if each["type"] == "message"})
            return len(heard) == 2

        wait_until(both_have_come, "the mail")
    for old in (wake, signal):
        assert_keeps(opened(heard[old["channel"]]), opened(old["data"]))
    assert session.ok("handed")["value"] == 42


def receive(connection):
    while (frame := msgpack.unpackb(read_frame(connection)))["type"] == "ping":
        write_frame(connection, msgpack.packb(frame | {"type": "pong"}))
    return frame


def play(connection, frames, part):
    """Sends one side's frames, and holds what comes in between to the other side's."""
    for entry in frames:
        old = msgpack.unpackb(entry["frame"])
        if entry["from"] == part:
            write_frame(connection, entry["frame"])
        else:
            assert_keeps(receive(connection), old, old["type"])


@pytest.fixture
def link(services, tmp_path):
    """To a new guest that has had no job."""
    with contextlib.closing(Guest(tmp_path, services.images["standard"].root)) as guest:
        link = guest.connect()
        link.hello()
        yield link


def test_a_new_guest_serves_an_old_worker(samples, link):
    link.run(op="open")
    link.send("ack", count=1)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(link.socket.getpeername())
        play(connection, samples.read("guest"), "worker")


def test_a_new_worker_adopts_an_old_guest(samples):
    session, listener, _ = stand_before_guest(samples.fleet)
    frames, faults = samples.read("guest"), []

    def be_the_guest():
        try:
            with listener, listener.accept()[0] as connection:
                play(connection, frames, "guest")
        except Exception as fault:
            faults.append(fault)

    thread = threading.Thread(target=be_the_guest, daemon=True)
    try:
        result = converse_with_guest(session, thread.start)
        thread.join(60)
    finally:
        assert not faults
    assert (result["status"], result["stdout"], result["value"]) == ("ok", "iii answer\n", {"a": 1})
    assert [each["sha256"] for each in result["artifacts"]] == [hashlib.sha256(b"o" * 270_000).hexdigest()]


def sent_by(part, entries):
    return [msgpack.unpackb(entry["frame"]) for entry in entries if entry["from"] == part]


def fields_of(frames):
    """For a transfer, where the number of pieces, their bytes and the moments of credit are not promised."""
    return {(each["type"], name, type(value)) for each in frames if "transfer" in each for name, value in each.items()}


def job_and_save(samples):
    entries = samples.read("save")
    start = [msgpack.unpackb(entry["frame"])["type"] for entry in entries].index("save")
    return entries[:start], entries[start:]


def hear_save(connection, save, more_credit):
    write_frame(connection, msgpack.packb(save))
    credit, frames = save["credit"], [receive(connection)]
    while frames[-1]["type"] in ("piece", "pieces"):
        credit -= len(frames[-1].get("data", b""))
        while credit <= 0:
            write_frame(connection, msgpack.packb(more_credit))
            credit += more_credit["credit"]
        frames.append(receive(connection))
    return frames


def test_a_new_guest_saves_for_an_old_worker(samples, link):
    """The keys in a sample are another sandbox's, so a second save names those of the first."""
    job, save = job_and_save(samples)
    asked = {frame["type"]: frame for frame in sent_by("worker", save)}
    link.run(op="open")
    link.send("ack", count=1)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(link.socket.getpeername())
        play(connection, job, "worker")
        first = hear_save(connection, asked["save"], asked["credit"])
        pieces = [frame for frame in first if frame["type"] == "piece"]
        known = b"".join(piece["key"] for piece in pieces)
        second = hear_save(connection, asked["save"] | {"known": known}, asked["credit"])
    new, old = [*first, *second], sent_by("guest", save)
    assert {frame["type"] for frame in new} == {frame["type"] for frame in old}
    assert fields_of(new) >= fields_of(old)
    sizes = [len(piece.get("data", b"")) for piece in pieces]
    assert {len(piece["key"]) for piece in pieces} == {16}
    assert max(sizes) <= 1056 << 10 and sum(sizes) > asked["save"]["credit"]


def test_a_new_worker_saves_from_an_old_guest(samples):
    job, save = job_and_save(samples)
    session, listener, _ = stand_before_guest(samples.fleet, sandbox={"durable": True})
    session.send(TO_SAVE, id="save")
    with listener, listener.accept()[0] as connection:
        play(connection, job, "guest")
        heard = [receive(connection)]
        credit = heard[0]["credit"]
        for answer in sent_by("guest", save):
            while credit <= 0 and answer["type"] == "piece":
                heard.append(receive(connection))
                credit += heard[-1]["credit"]
            if "keys" in answer:  # The sample's are another sandbox's. This one's archive begins with the same folders.
                answer["keys"] = heard[0]["known"][: len(answer["keys"])]
            write_frame(connection, msgpack.packb(answer | {"transfer": heard[0]["transfer"]}))
            credit -= len(answer.get("data", b""))
        result = session.client.result("save")
    assert (result["status"], result.get("checkpoint_error")) == ("ok", None)
    assert fields_of(heard) >= fields_of(sent_by("worker", save))
    samples.fleet.destroy_sandboxes()
    assert session.ok("large[:: 2**20]")["value"] == "abcdef"


def test_a_new_guest_restores_for_an_old_worker(samples, link):
    play(link.socket, samples.read("restore"), "worker")
    assert link.run("print(saved, open('small').read())")["stdout"]["data"] == b"42 text\n"


def test_a_new_worker_restores_as_an_old_guest_expects(samples, new_fleet):
    new = map(msgpack.unpackb, frames_of_a_restore(new_fleet("e2b")))
    assert fields_of(new) >= fields_of(sent_by("worker", samples.read("restore")))


def test_an_old_journal_is_resumed(samples, tmp_path):
    *kept, last = (samples.folder / "journal").read_bytes().splitlines(keepends=True)
    (tmp_path / "journal").write_bytes(b"".join(kept) + last[:20])  # As a kill leaves it.
    new, [old] = replay_with_journal(samples, tmp_path / "journal", "--resume"), samples.read("journal-summary")
    assert (new["resumed"], new["results"][-1]["verdict"]) == (old["runs"] - 1, "same")
    assert_keeps(new["results"][:-1], old["results"][:-1])


def test_an_old_package_cache_spares_every_download(samples, tmp_path):
    with PackageIndex(tmp_path) as index:
        samples.mark_index(index)
        for entry in samples.read("package-cache"):
            file = tmp_path / entry["folder"] / hashlib.sha256(entry["key"].encode()).hexdigest()
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(entry["data"])
        assert install_with_cache(samples.fleet, index, tmp_path) == ["1.0", "2.0"]
    assert index.requests == []
