"""Spawned programs, concurrent jobs and a job's usage, with the guest spoken to directly."""

import hashlib
import itertools
import random
import re
import signal
import time
from pathlib import Path

import pytest

from harness import images
from harness.guest import WAIT_S, Guest, binary
from harness.machine import wait_until

END = 10**15
IDS = (f"c{number}" for number in itertools.count())


class Observer:
    """A connection that runs concurrent jobs."""

    def __init__(self, guest):
        self.link = guest.connect()
        assert self.link.hello(epoch=-1, observer=True)["type"] == "welcome"
        self.routes = itertools.count(1)
        self.frames = []

    def start(self, op="process", id=None, **job):
        route = next(self.routes)
        self.link.send("run", route=route, id=id or next(IDS), job={"op": op, **job})
        return route

    def next(self, route, kind="result"):
        for index in itertools.count():
            if index == len(self.frames):
                self.frames.append(self.link.receive())
            if (self.frames[index].get("route"), self.frames[index]["type"]) == (route, kind):
                return self.frames.pop(index)

    def job(self, op="process", **job):
        return self.next(self.start(op, **job))


class Program:
    def __init__(self, box, name):
        self.box, self.name, self.offset, self.unread = box, name, 0, b""

    def act(self, **job):
        return self.box.observer.job(process=self.name, **{"stdout_offset": END, "stderr_offset": END, **job})

    def read(self, **job):
        result = self.act(stdout_offset=self.offset, **{"wait_s": WAIT_S - 10, **job})
        assert result["status"] == "ok", result
        self.value, self.offset = result["value"], result["value"]["stdout_offset"]
        return stdout(result)

    def expect(self, pattern, typed=None):
        if typed:
            assert self.act(stdin=typed)["status"] == "ok"
        while not (found := re.search(pattern, self.unread)):
            more = self.read()
            assert more, self.unread
            self.unread += more
        self.unread = self.unread[found.end() :]
        return found

    def rest(self):
        pieces = [self.read()]
        while self.value["running"] or self.value["more"]:
            pieces.append(self.read())
        return pieces


class Box:
    def __init__(self, guest, **hello):
        self.guest, self.owner = guest, guest.connect()
        self.owner.hello(**hello)
        self.observer = Observer(guest)

    def job(self, op="execute", **job):
        return self.owner.run(op=op, **job)

    def spawn(self, *argv, name=None, **job):
        result = self.job("spawn", argv=argv, process=name, **job)
        assert result["status"] == "ok", result
        return Program(self, result["value"]["process"])

    def python(self, code, **job):
        return self.spawn("python3", "-uc", f"import os, sys, time\n{code}", **job)

    def listed(self):
        return {entry["process"]: entry for entry in self.observer.job("list_processes")["value"]}

    def guest_peak_mb(self):
        (pid,) = Path(f"/proc/{self.guest.process.pid}/task/{self.guest.process.pid}/children").read_text().split()
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def stdout(result):
    return result.get("stdout", {}).get("data", b"")


def outcome(result):
    return result["status"], result.get("error", {}).get("name")


@pytest.fixture
def new_box(tmp_path_factory):
    guests = []

    def make(*options, image=images.minimal, **hello):
        guests.append(Guest(tmp_path_factory.mktemp("guest"), image().root, *options))
        return Box(guests[-1], **hello)

    yield make
    for guest in guests:
        guest.close()


@pytest.fixture
def box(new_box):
    return new_box()


def test_a_program_runs_beside_jobs_and_its_output_is_its_own(box):
    program = box.spawn(
        "sh", "-c", 'while read line; do echo "out $line"; echo "err $line" >&2; done; exit 3', name="p"
    )
    box.owner.start("print('mine'); ask()", tools=["ask"])
    call = box.owner.receive()
    program.expect(b"out one\n", "one\n")
    box.owner.send("answer", count=2, call=call["call"], value=None)
    result = box.owner.receive()
    assert (stdout(result), result.get("stderr"), result["live"]) == (b"mine\n", None, ["p"])

    program.act(stdin="two\n", close_stdin=True)
    assert b"".join(program.rest()) == b"out two\n"
    again = Observer(box.guest).job(process="p", stdout_offset=4)
    assert (stdout(again), again["stderr"]["data"]) == (b"one\nout two\n", b"err one\nerr two\n")
    assert again["value"].pop("pid") > 1
    assert again["value"] == {
        **{"process": "p", "terminal": False},
        **{"running": False, "exit_code": 3, "stdout_offset": 16, "stderr_offset": 16, "more": False},
        **{"stdout_dropped": 0, "stderr_dropped": 0, "stdin_offset": 8, "stdin_pending": 0},
    }
    assert box.listed()["p"]["argv"][:2] == ["sh", "-c"]
    assert "live" not in box.job(code="1")
    assert box.owner.hello()["count"] == 3


def test_writes_arrive_once_and_in_order_however_they_are_sent(box):
    chance = random.Random(1)
    data = chance.randbytes(1_000_000)
    cuts = [0, *sorted(chance.sample(range(1, len(data)), 200)), len(data)]
    spans = [*itertools.pairwise(cuts), *zip(cuts[::9], cuts[2::9], strict=False)]
    chance.shuffle(spans)
    program = box.spawn("sha256sum")
    for start, end in spans:
        result = program.act(data=data[start:end], stdin_offset=start, close_stdin=end == len(data))
        assert result["status"] == "ok", result
    assert b"".join(program.rest()).split()[0].decode() == hashlib.sha256(data).hexdigest()
    assert outcome(program.act(data=data[:9], stdin_offset=0)) == ("ok", None)
    assert outcome(program.act(stdin="more")) == ("error", "StdinClosed")


def test_an_effect_applies_once_for_each_id_on_any_connection(box):
    program = box.spawn("cat", name="cat")
    write = {"op": "write_files", "id": "write", "files": [{"path": "f", "text": "first"}]}
    delete = {"op": "delete_file", "id": "delete", "path": "f"}
    for job in ({"id": "type", "process": "cat", "stdin": "a"}, write, delete):
        assert box.observer.job(**job)["status"] == "ok"
    box.job(code="open('f', 'w').write('later')")
    other = Observer(box.guest)
    for job in ({"id": "type", "process": "cat", "stdin": "a"}, write, delete):
        assert other.job(**job)["status"] == "ok"
    program.act(stdin="b", close_stdin=True)
    assert b"".join(program.rest()) == b"ab"
    assert other.job("read_file", path="f")["artifacts"][0]["data"] == b"later"


def test_a_job_that_comes_again_after_its_effect_never_says_that_nothing_ran(box):
    box.spawn("cat", name="cat")
    job = {"id": "type", "process": "cat", "stdin": "a", "wait_s": 3000}
    assert box.observer.job(**job)["status"] == "ok"
    box.job("reset")
    assert outcome(Observer(box.guest).job(**job)) == ("error", "ProcessNotFound")


def test_jobs_that_come_before_the_spawn_wait_for_it_in_order(box):
    routes = [box.observer.start(process="late", stdin=letter, wait_s=60) for letter in "abc"]
    for route in routes:
        box.observer.next(route, "acted")
    assert outcome(box.observer.job(process="late")) == ("rejected", "ProcessNotFound")
    assert outcome(box.observer.job(process="never", wait_s=0.05)) == ("rejected", "ProcessNotFound")
    program = box.spawn("cat", name="late")
    program.act(stdin="d", close_stdin=True)
    assert b"".join(program.rest()) == b"abcd"
    assert [box.observer.next(route)["status"] for route in routes] == ["ok"] * 3


def test_too_many_waiting_jobs_are_refused_but_a_write_and_a_signal_get_through(box):
    program = box.spawn("sleep", "600", name="p")
    box.job(code="open('large', 'wb').write(bytes(1 << 20))")
    routes = [box.observer.start(process="p", wait_s=80) for _ in range(64)]
    assert outcome(program.act(wait_s=80)) == ("unavailable", "TooManyConcurrentJobs")
    assert outcome(box.observer.job("read_file", path="large")) == ("unavailable", "TooManyConcurrentJobs")
    assert box.observer.job("write_files", files=[{"path": "f", "text": "x"}])["status"] == "ok"
    assert program.act(stdin="x", wait_s=80)["value"]["stdin_offset"] == 1
    box.observer.link.send("cancel", route=routes[0])
    assert box.observer.next(routes[0])["value"]["running"]
    program.act(signal=signal.SIGTERM)
    assert {box.observer.next(route)["value"]["exit_code"] for route in routes[1:]} == {143}


def test_large_files_move_while_a_job_runs(box):
    code = "import os, time\nwhile not os.path.exists('done'): time.sleep(0.01)\nos.path.getsize('in')"
    box.owner.start(code, stream=True)
    assert box.owner.receive()["event"] == "started"
    route = box.observer.start("write_files", concurrent=True, files=[{"path": "in", "uri": "u"}])
    assert box.observer.next(route, "input")["source"] == "u"
    box.observer.link.send("input_data", route=route, source="u", offset=0, data=b"x" * 500_000, eof=True)
    assert box.observer.next(route)["status"] == "ok"
    route = box.observer.start("read_file", path="in")
    blob = box.observer.next(route)["artifacts"][0]["blob"]
    box.observer.link.send("read", route=route, blob=blob, offset=0, length=1 << 20)
    assert box.observer.next(route, "chunk")["data"] == b"x" * 500_000
    box.observer.link.send("release", route=route)
    assert outcome(box.observer.job("reset")) == ("rejected", "InvalidJob")
    box.observer.job("write_files", concurrent=True, files=[{"path": "done", "text": ""}])
    result = next(frame for frame in iter(box.owner.receive, None) if frame["type"] == "result")
    assert (result["value"], result.get("artifacts")) == (500_000, None)


def test_an_observer_keeps_the_guest_alive(new_box):
    box = new_box(linger_ms=3000)
    end = time.monotonic() + 4
    while time.monotonic() < end:
        box.observer.link.send("ping", nonce=1)
        assert box.observer.link.receive() == {"type": "pong", "nonce": 1}
        time.sleep(0.1)
    assert box.guest.process.wait(WAIT_S) == 0


def test_reads_end_between_characters_and_binary_output_is_exact(box):
    pieces = box.python("os.write(1, b'a'); print('€😀' * 50000)").rest()
    assert "".join(piece.decode() for piece in pieces) == "a" + "€😀" * 50000 + "\n"
    assert max(map(len, pieces)) <= 65536

    program = box.spawn("cat")
    assert program.read(data=b"a\xe2\x82") == b"a"
    assert program.read(wait_s=0.05) == b""
    assert program.read(data=b"\xac") == "€".encode()
    data = random.Random(2).randbytes(100_000) + b"\xe2"
    program.act(data=data)
    pieces = []
    while sum(map(len, pieces)) < len(data):
        pieces.append(program.read())
        assert 0 < len(pieces[-1].decode(errors="replace").encode()) <= 65536
    assert b"".join(pieces) == data


def test_floods_lose_their_oldest_output_and_count_it(new_box):
    box = new_box(options={"memory_mb": 128})
    quiet = box.spawn("echo", "kept")
    floods = [box.python("for _ in range(100): sys.stdout.write('€' * 100000)") for _ in range(4)]
    wait_until(lambda: not any(entry["running"] for entry in box.listed().values()), "the floods to end")
    kept = 0
    for flood in floods:
        first = flood.read()
        dropped = flood.value["stdout_dropped"]
        text = (first + b"".join(flood.rest())).decode()
        assert text == "€" * ((30_000_000 - dropped) // 3)
        kept += len(text) * 3
    assert 7 << 20 < kept <= 8 << 20
    assert quiet.rest() == [b"kept\n"]

    endless = box.spawn("yes")
    wait_until(lambda: box.listed()[endless.name]["stdout_bytes"] > 100e6, "more output than memory")
    assert box.job(code="1 + 1")["value"] == 2
    if binary().name == "guest":  # ASan holds on to what is freed.
        assert box.guest_peak_mb() < 24


def test_a_program_that_never_reads_fills_a_bounded_queue(box):
    program = box.spawn("sh", "-c", "until [ -e go ]; do sleep 0.02; done; wc -c")
    results = [program.act(data=bytes(500_000)) for _ in range(12)]
    assert [outcome(result) for result in results] == [("ok", None)] * 8 + [("error", "StdinFull")] * 4
    assert results[-1]["value"]["stdin_offset"] == 4_000_000
    assert outcome(program.act(data=bytes(500_000), stdin_offset=END)) == ("error", "StdinFull")
    box.spawn("cat").expect(b"other", "other")
    program.act(close_stdin=True)
    box.job("command", argv=["touch", "go"])
    assert b"".join(program.rest()) == b"4000000\n"


def test_a_thousand_spawns(box):
    def spawn(name, *argv):
        return outcome(box.job("spawn", argv=argv, process=name))

    outcomes = [spawn(f"s{number}", "sleep", "600") for number in range(1000)]
    assert outcomes == [("ok", None)] * 64 + [("rejected", "TooManyProcesses")] * 936
    assert spawn("s0", "true") == ("rejected", "ProcessExists")
    first = Program(box, "s0")
    first.act(signal=signal.SIGKILL)
    first.rest()
    for name in ["s0", *(f"t{number}" for number in range(70))]:
        assert box.spawn("echo", name, name=name).rest()[0] == f"{name}\n".encode()
    listed = box.listed()
    assert (len(listed), "t5" in listed, "t69" in listed, "s1" in listed) == (127 + 1, True, True, True)
    assert "t4" not in listed

    waiting = box.observer.start(process="s1", wait_s=80)
    box.observer.next(waiting, "acted")
    assert "live" not in box.job("reset")
    assert outcome(box.observer.next(waiting)) == ("rejected", "ProcessNotFound")
    assert box.listed() == {}
    assert b"sleep" not in stdout(box.job("command", argv=["sh", "-c", "cat /proc/[0-9]*/comm"]))


def test_a_terminal_has_a_size_job_control_and_an_end_of_input(box):
    shell = box.spawn("bash", "--norc", terminal={"rows": 30, "columns": 100})
    shell.expect(b"30 100 xterm-256color\r\n", "echo $(stty size </dev/tty) $TERM >&2\n")
    shell.act(terminal={"rows": 5, "columns": 200})
    shell.expect(b"5 200\r\n", "stty size\n")
    shell.expect(b"slept-1", "sh -c 'echo slept-$((1)); exec sleep 600'\n")
    shell.expect(b"Stopped", "\x1a")
    shell.expect(b"slept-2", "kill -9 %1; sh -c 'echo slept-$((2)); exec sleep 600'\n")
    shell.act(signal=signal.SIGINT)
    shell.expect(b"code 130", "echo code $?\n")

    repl = box.spawn("python3", "-q", terminal={"rows": 24, "columns": 80})
    repl.expect(b">>> ")
    repl.expect(b"42\r\n", "6 * 7\r")

    counter = box.spawn("wc", "-c", terminal={"rows": 1, "columns": 1})
    counter.act(stdin="ab€\x7f", close_stdin=True)
    assert b"".join(counter.rest()).endswith(b"2\r\n")
    assert counter.value["exit_code"] == 0


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_stopping_a_job_spares_programs_and_the_daemons_that_they_start_meanwhile(box, how):
    shell = box.spawn("sh")
    code = "import subprocess, time\nsubprocess.Popen(['setsid', 'sleep', '601'])\nask()\nwhile True: pass"
    box.owner.start(code, tools=["ask"], cpu_timeout_s=0.5 if how == "timeout" else None)
    call = box.owner.receive()
    shell.expect(b"begun", "sleep 602 & sh -c 'setsid sleep 603 &'; echo begun\n")
    box.owner.send("answer" if how == "timeout" else "cancel", count=2, call=call["call"], value=None)
    assert box.owner.receive()["status"] == {"timeout": "timeout", "cancel": "cancelled"}[how]

    def sleepers():
        found = stdout(box.job("command", argv=["sh", "-c", "cat /proc/[0-9]*/cmdline"]))
        return sorted(re.findall(rb"sleep\0(\d+)", found))

    wait_until(lambda: sleepers() == [b"602", b"603"], "only the program's children to be left")


def test_bad_input(box):
    pipes = box.spawn("cat")
    for job, expected in [
        ({"argv": ["missing"]}, ("error", "CommandNotFound")),
        ({"argv": []}, ("rejected", "InvalidJob")),
        ({"argv": ["cat"], "terminal": {"rows": 0, "columns": 0}}, ("rejected", "InvalidJob")),
        ({"argv": ["cat"], "process": 5}, ("rejected", "InvalidJob")),
    ]:
        assert outcome(box.job("spawn", **job)) == expected
    for job in ({"terminal": {"rows": 1, "columns": 1}}, {"signal": 0}, {"signal": "TERM"}, {"stdin_offset": -1}):
        assert outcome(pipes.act(stdin="x", **job)) == ("rejected", "InvalidJob")
    assert [entry["stdin_offset"] for entry in box.listed().values()] == [0]


def test_guards_hold(new_box):
    program = new_box(options={"subprocesses": False}).python("try: os.fork()\nexcept OSError as e: print(e.errno)")
    assert b"".join(program.rest()) == b"1\n"
    for options in ({"allowed_imports": []}, {"filesystem": False}):
        assert outcome(new_box(options=options).job("spawn", argv=["cat"])) == ("rejected", "NotAllowed")


SPIN = "import time\nwhile time.process_time() < 0.15: pass"


@pytest.mark.parametrize(
    "job",
    [
        {"code": "while True: pass"},
        {"code": "import subprocess\nsubprocess.run(['sh', '-c', 'while :; do :; done'])"},
        {"code": 'while :; do python3 -c "$SPIN"; done', "language": "bash"},
        {"op": "command", "argv": ["sh", "-c", 'while :; do (python3 -c "$SPIN" &) | cat; done']},
    ],
    ids=["kernel", "child", "reaped children", "orphans"],
)
def test_cpu_timeout_counts_the_whole_job(box, job):
    result = box.job(**job, env={"SPIN": SPIN}, cpu_timeout_s=0.5, timeout_ms=80_000)
    assert (result["status"], result["exit_code"]) == ("timeout", 124)
    assert "0.5 s of processor time" in result["error"]["message"]
    assert result["metrics"]["cpu_ms"] >= 500


def test_a_stream_of_orphans_does_not_hold_up_the_deadline(box):
    code = "import os, time\nend = time.time() + 60\nwhile time.time() < end:\n    if not os.fork():\n"
    code += "        os.fork()\n        os._exit(0)\n    os.wait()"
    assert box.job(code=code, timeout_ms=500)["status"] == "timeout"
    # The interrupt may have come between a fork and its wait, and that child is the kernel's to reap.
    count = "import glob, os\ntry: os.waitpid(-1, os.WNOHANG)\nexcept OSError: pass\nlen(glob.glob('/proc/[0-9]*'))"
    wait_until(lambda: box.job(code=count)["value"] == 2, "the orphans to be reaped")


def test_a_job_is_not_charged_for_a_program(box):
    hog = box.python(
        "held = b'x' * (100 << 20)\ninput()\nif not os.fork():\n    if not os.fork():\n"
        "        while time.process_time() < 0.6: pass\n        open('spun', 'w')\n    os._exit(0)\ninput()"
    )
    wait = "import os, time\nask()\nwhile not os.path.exists('spun'): time.sleep(0.05)\ntime.sleep(0.1)"
    box.owner.start(wait, tools=["ask"], cpu_timeout_s=0.4)
    call = box.owner.receive()
    hog.act(stdin="\n")
    box.owner.send("answer", count=2, call=call["call"], value=None)
    result = box.owner.receive()
    assert result["status"] == "ok"
    assert result["metrics"]["peak_memory_mb"] < 60


def test_peak_memory_is_each_jobs_own(box):
    def peak(**job):
        result = box.job(**job)
        assert result["status"] == "ok", result
        return result["metrics"]["peak_memory_mb"]

    assert 100 <= peak(code="len(b'x' * (100 << 20))") < 160
    assert 0 < peak(code="1") < 50
    assert peak(code="import time; time.sleep(0.05)") < 50
    assert peak(code="held = b'x' * (60 << 20)") >= 60
    assert peak(code="1") >= 60
    assert peak(op="command", argv=["true"]) < 50
    assert 80 <= peak(op="command", argv=["sh", "-c", "python3 -c \"b'x' * (80 << 20)\"; true"]) < 130
    hold = "import sys, time\nheld = b'x' * (40 << 20)\nopen(sys.argv[1], 'w')\ntime.sleep(600)"
    together = 'for n in a b; do python3 -c "$HOLD" $n & done; until [ -e a -a -e b ]; do sleep 0.1; done; sleep 2.5'
    assert 80 <= peak(code=together, language="bash", env={"HOLD": hold}) < 140
