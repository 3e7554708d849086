"""The guest's side of docs/internals/guest.md, spoken to directly."""

import struct
import time

import pytest

from harness import images
from harness.guest import Guest

WAIT_FOR_CALLER = {"code": "runs = globals().get('runs', 0) + 1\nprint('before')\n[ask(), runs]", "tools": ["ask"]}


@pytest.fixture
def new_guest(tmp_path_factory):
    guests = []

    def make(*options, image=images.minimal):
        guests.append(Guest(tmp_path_factory.mktemp("guest"), image().root, *options))
        return guests[-1]

    yield make
    for guest in guests:
        guest.close()


@pytest.fixture
def guest(new_guest):
    return new_guest()


@pytest.fixture
def link(guest):
    link = guest.connect()
    assert link.hello(epoch=5) == {"type": "welcome", "version": 1, "epoch": 5, "count": 0, "running": False}
    return link


def test_a_later_epoch_takes_over_and_an_earlier_one_is_refused(guest, link):
    stale = guest.connect()
    refusal = stale.hello(epoch=4)
    assert (refusal["type"], refusal["reason"], refusal["epoch"]) == ("refused", "stale", 5)
    assert stale.receive() is None
    assert guest.connect().hello(epoch=9, version=2)["reason"] == "version"
    assert link.run("x = 1")["status"] == "ok"

    later = guest.connect()
    assert later.hello(epoch=6)["count"] == 1
    assert link.receive() == {"type": "replaced", "epoch": 6}
    assert link.receive() is None

    later.send("run", epoch=8, count=2, id="b", job={"op": "execute", "code": "x"})
    assert later.receive()["value"] == 1
    later.send("run", epoch=7, count=3, id="c", job={"op": "execute", "code": "x = 2"})
    assert later.receive()["reason"] == "stale"
    last = guest.connect()
    assert last.hello(epoch=8)["count"] == 2
    assert last.run("x")["value"] == 1


def test_a_running_job_is_resumed_and_runs_once(guest, link):
    link.start(**WAIT_FOR_CALLER)
    call = link.receive()
    link.close()

    heir = guest.connect()
    assert heir.hello(epoch=6)["running"]
    heir.resume()
    assert heir.receive() == call
    for value in ("first", "repeat"):
        heir.send("answer", count=1, call=call["call"], value=value)
    result = heir.receive()
    assert (result["value"], result["stdout"]["data"]) == (["first", 1], b"before\n")

    heir.resume()
    assert heir.receive() == result
    heir.send("ack", count=1)
    heir.resume()
    assert heir.receive()["type"] == "mismatch"


def test_a_run_that_is_out_of_step_changes_nothing(link):
    link.start(**WAIT_FOR_CALLER)
    call = link.receive()
    for count, job_id in ((0, "j0"), (1, "other"), (2, "j2"), (3, "j3")):
        link.send("run", count=count, id=job_id, job={"op": "reset"})
        answer = link.receive()
        assert (answer["type"], answer["count"], answer["last"]) == ("mismatch", count, 1)
    link.send("cancel", count=2)
    link.send("ping", nonce=7)
    assert link.receive() == {"type": "pong", "nonce": 7}
    link.send("answer", count=1, call=call["call"], value=0)
    assert link.receive()["value"] == [0, 1]


def test_cancel_stops_a_job_before_or_while_it_runs(link):
    link.count += 1
    link.resume(cancelled=True)
    unstarted = link.receive()
    assert (unstarted["status"], unstarted.get("exit_code")) == ("cancelled", None)

    link.start(**WAIT_FOR_CALLER)
    assert link.receive()["type"] == "tool_call"
    link.send("cancel", count=2)
    stopped = link.receive()
    assert (stopped["status"], stopped["exit_code"], stopped["stdout"]["data"]) == ("cancelled", 130, b"before\n")
    assert link.run("runs")["value"] == 1


def test_files_are_pulled_in_order_and_land_together(guest, link):
    files = [{"path": "new/inline", "text": "a"}, {"path": "pulled", "uri": "u"}]
    link.start(op="write_files", files=files)
    assert link.receive() == {"type": "input", "count": 1, "source": "u", "offset": 0, "length": 1 << 20}
    link.send("input_data", count=1, source="u", offset=0, error={"status": "rejected", "name": "N", "message": "m"})
    assert link.receive()["error"] == {"name": "N", "message": "m"}
    assert link.run(op="list_files")["value"] == []

    link.start("open('new/inline').read() + open('pulled').read()", files=files)
    link.receive()
    link.send("input_data", count=3, source="u", offset=0, data=b"bc")
    request = link.receive()
    heir = guest.connect()
    heir.hello(epoch=6)
    heir.resume()
    assert heir.receive() == request | {"offset": 0}, "the upload may have been replaced"
    heir.send("input_data", count=3, source="u", offset=2, data=b"a stray", eof=True)
    heir.send("input_data", count=3, source="u", offset=0, data=b"d", eof=True)
    result = heir.receive()
    assert (result["value"], result.get("artifacts")) == ("ad", None)


def test_a_blob_is_read_by_offset_until_the_acknowledgement(link):
    blob = link.run("open('big', 'wb').write(bytes(range(256)) * 12288)")["artifacts"][0]["blob"]
    for offset in range(0, 4 << 20, 1 << 20):
        link.send("read", count=1, blob=blob, offset=offset, length=1 << 20)
    chunks = [link.receive() for _ in range(4)]
    assert b"".join(chunk["data"] for chunk in chunks) == bytes(range(256)) * 12288
    assert [chunk["eof"] for chunk in chunks] == [False, False, True, True]
    link.send("ack", count=1)
    link.send("read", count=1, blob=blob, offset=0, length=1)
    assert "no such blob" in link.receive()["error"]


def test_bad_frames_end_only_their_own_connection(guest, link):
    for garbage in (struct.pack(">I", 1 << 31), struct.pack(">I", 1) + b"\xc1"):
        other = guest.connect()
        other.socket.sendall(garbage)
        assert other.receive() is None
    for _ in range(20):  # More than it has places for.
        guest.connect().send("run", count=1, id="before hello", job={"op": "open"})
    link.send("from a later version")
    assert link.run(op="no such op")["error"]["name"] == "InvalidJob"
    assert link.run(op="command", argv=[1])["error"]["name"] == "InvalidJob"
    assert link.run("1", language="cobol")["error"]["name"] == "LanguageUnavailable"
    assert link.run("1")["value"] == 1


def test_a_missing_language_is_named_and_its_files_stay_out(link):
    result = link.run("1", language="r", files=[{"path": "a", "text": "x"}])
    assert result["status"] == "rejected"
    assert "no Rscript" in result["error"]["message"]
    assert link.run(op="list_files")["value"] == []


def test_the_guest_exits_if_no_worker_comes(new_guest):
    assert new_guest("--hello-ms", "100").process.wait(30) == 0


def test_the_guest_lingers_through_a_job_and_pings_but_no_longer(guest):
    link = guest.connect()
    link.send("hello", version=1, epoch=1, linger_ms=4000)
    link.start("import time; time.sleep(4.2)")
    assert [link.receive()["type"], link.receive()["status"]] == ["welcome", "ok"]
    for _ in range(42):
        time.sleep(0.1)
        link.send("ping")
        assert link.receive() == {"type": "pong"}
    assert guest.process.wait(30) == 0


def test_an_ephemeral_guest_ends_with_its_connection(guest):
    link = guest.connect()
    link.hello(ephemeral=True)
    link.start("import time; time.sleep(100)", timeout_ms=100_000)
    link.close()
    assert guest.process.wait(30) == 0


def test_rlimits_stand_in_for_a_cgroup(new_guest):
    link = new_guest("--rlimits").connect()
    link.hello(options={"memory_mb": 100, "max_processes": 50})
    assert link.run("kept = 1\nbytearray(200 << 20)")["status"] == "out_of_memory"
    assert link.run("import resource\n[kept, *resource.getrlimit(resource.RLIMIT_NPROC)]")["value"] == [1, 50, 50]


def test_a_reset_that_fails_after_ending_the_kernels_is_not_rejected(link):
    assert link.run("rm -r /tmp/.sandfleet; touch /tmp/.sandfleet; chmod 555 /tmp", language="bash")["status"] == "ok"
    result = link.run(op="reset")
    assert (result["status"], result["error"]["name"]) == ("error", "InvalidPath")


# Each sets x, writes a file and much output, and ends in a long value where the language has values.
BUSY_CELLS = {
    "python": "x = n; open('python', 'w').write('a'); print('o' * 200_000); ['v' * 1000] * 400",
    "javascript": "var x = n; require('fs').writeFileSync('javascript', 'a'); console.log('o'.repeat(2e5));"
    "Array(400).fill('v'.repeat(1000))",
    "r": "x <- n; cat('a', file = 'r'); writeLines(strrep('o', 2e5)); rep(strrep('v', 1000), 400)",
    "bash": "x=$n; printf a >bash; printf '%0200000d\\n' 0",
}


def frames_until(link, kind):
    frames = [link.receive()]
    while frames[-1]["type"] != kind:
        frames.append(link.receive())
    return frames


def test_every_language_runs_and_is_saved_and_restored_in_another_guest(new_guest):
    first, second = (new_guest(image=images.standard).connect() for _ in range(2))
    first.hello()
    for language, code in BUSY_CELLS.items():
        first.start(code, timeout_ms=120_000, language=language, session="s", stream=True, globals={"n": 7}, stdin="a")
        *events, result = frames_until(first, "result")
        assert sum(len(event.get("text", "")) for event in events) == result["stdout"]["kept"] == 200_001
        assert [artifact["path"] for artifact in result["artifacts"]] == [language]
        assert ("value" in result.get("refs", {})) == (language != "bash")
    first.send("save", transfer=1, count=first.count, known=b"", credit=8 << 20)
    *pieces, _ = frames_until(first, "saved")

    second.hello()
    second.send("restore", transfer=1, count=0)
    for piece in pieces:
        second.send("piece", transfer=1, data=piece["data"])
    second.send("load", transfer=1)
    assert frames_until(second, "restored")[-1]["lost"] == []
    assert [second.run("x", language=language)["value"] for language in ("python", "javascript", "r")] == [7] * 3
    assert second.run("echo $x *", language="bash")["stdout"]["data"] == b"7 bash javascript python r\n"
    assert second.run(op="command", argv=["sleep", "100"], timeout_ms=50)["status"] == "timeout"
    assert second.run(op="delete_file", path="r")["status"] == second.run(op="reset")["status"] == "ok"


def noted_job(link, start, ending=None, **fields):
    link.count += 1
    link.send("run", count=link.count, id=f"j{link.count}", job={"op": "open"}, notes={"start": start, **fields})
    assert link.receive()["status"] == "ok"
    link.send("ack", count=link.count, note=ending)


def recall(link, **fields):
    link.send("recall", **fields)
    return link.receive()


def test_an_observer_reads_the_journal_and_only_earlier_claims_are_refused(guest, link):
    noted_job(link, b"s1", b"e1", session=b"session")
    noted_job(link, b"s2")
    link.send("run", count=3, id="j3", job={"op": "open"}, notes={"start": b"s3", "session": b"another"})
    assert link.receive()["status"] == "ok"

    observer = guest.connect()
    assert observer.hello(epoch=-1, observer=True, journal=True)["journal"] is True
    jobs = [{"start": b"s1", "ending": b"e1"}, {"start": b"s2"}, {"start": b"s3"}]
    journal = {"type": "journal", "count": 3, "pending": True, "session": b"session", "jobs": jobs}
    assert recall(observer, era=7) == journal
    assert recall(observer, era=6, after=2) == journal | {"jobs": jobs[2:]}
    observer.send("run", count=4, id="j4", job={"op": "open"})  # It is no owner.
    assert recall(observer)["count"] == 3

    link.send("ack", era=6, count=3, note=b"e3")  # Redis may have lost that, and ask for the result again.
    link.send("run", era=7, count=3, id="j3", job={"op": "open"})
    assert link.receive()["status"] == "ok"
    assert recall(observer, after=2)["jobs"] == [{"start": b"s3", "ending": b"e3"}]

    link.send("run", era=7, count=4, id="j4", job={"op": "open"}, notes={"start": b"s4"})
    assert link.receive()["status"] == "ok"
    link.send("run", era=6, count=5, id="j5", job={"op": "open"})
    assert link.receive()["reason"] == "stale"
    assert recall(observer)["count"] == 4


def test_the_journal_is_bounded_and_has_no_gaps(link):
    for number in range(1, 1006):
        noted_job(link, b"%d" % number, b"e" * 1024)
    jobs = recall(link)["jobs"]
    assert [int(job["start"]) for job in jobs] == list(range(6, 1006))
    assert ["ending" in job for job in jobs] == [False] * 488 + [True] * 512

    noted_job(link, b"s", b"e" * (128 * 1024 + 1))
    assert recall(link, after=1005)["jobs"] == [{"start": b"s"}]
    assert link.run("1")["status"] == "ok"  # As a worker of the first release sends it.
    assert recall(link)["jobs"] == []
    noted_job(link, b"s" * 2049)
    noted_job(link, b"last", b"e")
    assert recall(link)["jobs"] == [{"start": b"last", "ending": b"e"}]
