"""What the guest does around any code: deadlines, output, stdin, commands, and keeping out of the code's reach."""

from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from harness.fleet import any_backend
from harness.probes import cancel_once_it_prints

SLEEPS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -o 'slee[p] 1[0-9]*' | sort"


def stored(artifact):
    return Path(unquote(urlparse(artifact["uri"]).path)).read_bytes()


def outcome(result):
    return result["status"], result["exit_code"], result["interpreter_lost"]


def test_an_interrupt_keeps_variables_and_output_and_stops_only_its_own_children(session):
    session.ok("import os, subprocess, time\nearlier = subprocess.Popen(['sleep', '100'])")
    code = "x = 1\nos.system('setsid sleep 101 & (trap \"\" INT TERM; sleep 102) &')\nprint('so far', end='')\n"
    result = cancel_once_it_prints(session, code + "subprocess.run(['sleep', '103'])")
    assert (outcome(result), result["stdout"]) == (("cancelled", 130, False), "so far")
    result = session.run("subprocess.run(['sleep', '104'])", timeout_s=1)
    assert outcome(result) == ("timeout", 124, False)
    assert result["execution_time"] >= 1
    assert session.ok(SLEEPS, language="bash")["stdout"] == "sleep 100\n"
    assert session.ok("x")["value"] == 1

    deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nos.write(1, b'deaf\\n')\ntime.sleep(100)"
    result = cancel_once_it_prints(session, deaf)
    assert (outcome(result), result["stdout"]) == (("cancelled", 130, True), "deaf\n")
    assert outcome(session.run("x")) == ("error", 1, False)


def test_an_interpreter_that_dies_is_reported_once(session):
    crashed = session.run("import os\nprint('last words')\nos.kill(os.getpid(), 9)")
    assert (outcome(crashed), crashed["stdout"]) == (("error", 137, True), "last words\n")
    assert "SIGKILL" in crashed["error"]["message"]
    pid = session.ok("import os\nos.getpid()")["value"]
    killer = session.ok(f"kill -9 {pid}; while [[ -e /proc/{pid} ]]; do sleep 0.01; done", language="bash")
    assert killer["interpreter_lost"]
    assert outcome(session.run("1")) == ("ok", 0, False)


@pytest.mark.parametrize("backend", ["docker", "bwrap"])  # E2B cannot set that limit.
def test_running_out_of_memory_is_told_from_other_deaths(new_session):
    session = new_session(sandbox={"memory_mb": 100})
    hog = "print('so far', flush=True)\nheld = [b'x' * (10 << 20) for _ in range(30)]"
    result = session.run(hog)
    assert (result["status"], result["stdout"]) == ("out_of_memory", "so far\n")
    assert session.run("import os\nos.kill(os.getpid(), 9)")["status"] == "error"


@pytest.mark.parametrize("backend", ["docker", "bwrap"])  # E2B cannot set that limit.
def test_output_is_exact_up_to_its_limits(new_session):
    session = new_session(sandbox={"memory_mb": 128})
    full = session.ok("import os, sys\nsys.stdout.write('a' * 65536); sys.stderr.write('é\\r\\n')")
    assert (full["stdout"], full["stderr"], full.get("stdout_ref")) == ("a" * 65536, "é\r\n", None)

    binary = session.ok("os.write(2, bytes(range(256)))")
    assert (binary["stderr_bytes"], stored(binary["stderr_ref"])) == (256, bytes(range(256)))

    long = session.ok("seq 200000", language="bash")
    assert stored(long["stdout_ref"]).decode() == "".join(f"{n}\n" for n in range(1, 200001))
    assert (long["stdout"][:4], long["stdout"][-7:]) == ("1\n2\n", "200000\n")

    huge = session.ok("head -c 200000000 /dev/zero | tr '\\0' a; echo end", language="bash")
    assert (huge["stdout_bytes"], huge["stdout"][-5:], huge["stdout_ref"]["size"]) == (200_000_004, "aend\n", 16 << 20)

    endless = cancel_once_it_prints(session, "yes", language="bash")
    assert (outcome(endless), endless["stdout"][:4]) == (("cancelled", 130, False), "y\ny\n")
    assert outcome(session.run("yes", language="bash", timeout_s=0.5)) == ("timeout", 124, False)
    assert session.ok("echo next", language="bash")["stdout"] == "next\n"


@any_backend
def test_stdin_and_env_last_for_one_job(session):
    assert session.ok("input()", stdin="one\nunread\n")["value"] == "one"
    assert session.run("input()")["error"]["name"] == "EOFError"
    assert session.ok("read a; echo $a; wc -c", language="bash", stdin="x\n" + "é" * 100_000)["stdout"] == "x\n200000\n"
    assert session.ok("cat", language="bash")["stdout"] == ""
    assert session.ok("import os\nos.popen('echo $A').read()", env={"A": "b"})["value"] == "b\n"
    assert session.ok("'A' in os.environ")["value"] is False


@any_backend
def test_without_stdin_ripgrep_searches_the_folder(session):
    assert session.ok("echo found >f; rg found", language="bash")["stdout"] == "f:found\n"
    assert session.job(op="command", argv=["rg", "found"])["stdout"] == "f:found\n"
    assert session.ok("rg found", language="bash", stdin="found here")["stdout"] == "found here\n"
    code = "import subprocess\nsubprocess.run(['rg', 'fo+und'])"
    assert session.ok(code, stdin="found here")["stdout"] == "found here\n"
    assert session.ok(code)["stdout"] == session.ok(code, script=True)["stdout"] == "f:found\n"


@any_backend
def test_a_command_runs_with_no_shell(session):
    def command(*argv, **fields):
        return session.job(op="command", argv=argv, **fields)

    assert command("echo", "$HOME; *", "")["stdout"] == "$HOME; * \n"
    script = {"path": "run", "text": "#!/bin/sh\ncat; echo $A >&2; echo made >out; exit 3", "mode": "755"}
    result = command("./run", files=[script], stdin="in", env={"A": "b"})
    assert (outcome(result), result["stdout"], result["stderr"]) == (("error", 3, False), "in", "b\n")
    assert [artifact["path"] for artifact in result["artifacts"]] == ["out"]
    for argv, exit_code, name in (
        (["no-such-program"], 127, "CommandNotFound"),
        (["./out"], 126, "CommandNotFound"),
        (["sh", "-c", "kill -TERM $$"], 143, "Signal"),
    ):
        result = command(*argv)
        assert (result["exit_code"], result["error"]["name"]) == (exit_code, name)
    assert outcome(command("sh", "-c", "sleep 100 & sleep 101", timeout_s=0.3)) == ("timeout", 124, False)
    assert command("sh", "-c", SLEEPS)["stdout"] == ""

    command("sh", "-c", "(until [ -e go ]; do sleep 0.01; done; echo late; touch survived) &")
    later = command("sh", "-c", "touch go; until [ -e survived ]; do sleep 0.01; done")
    assert (later["status"], later["stdout"]) == ("ok", "")


def test_reset_ends_processes_and_empties_what_it_should(session):
    session.ok("x=1; sleep 100 & mkdir -p a/b; touch a/b/c ~/h /tmp/t; chmod 0 a/b a", language="bash")
    session.ok(op="reset", keep_files=True)
    show = f"echo $x $(ls -A; ls -A -I .profile -I .R-library ~; ls /tmp; {SLEEPS})"
    kept = session.ok(show, language="bash")
    assert (kept["stdout"], kept["interpreter_lost"]) == ("a h t\n", False)
    session.ok(op="reset")
    assert session.ok(show, language="bash")["stdout"] == "\n"
    assert session.ok("6 * 7")["value"] == 42


@any_backend
def test_a_stream_is_live_batched_and_in_whole_characters(client, session):
    code = """
import os, time
for byte in '€😀é'.encode():
    os.write(1, bytes([byte]))
    time.sleep(0.03)
ask()
for n in range(20000):
    print('€', n)
"""
    job = session.send(code, stream=True, tools=["ask"])
    call = client.event(job, "tool_call")

    def texts():
        return [event["text"] for event in client.events(job) if event["type"] == "stdout"]

    assert "".join(texts()) == "€😀é"
    client.send({"op": "tool_result", "session": session.name, "target": job, "call": call["call"], "value": 0})
    result = client.result(job)
    assert "".join(texts()) == "€😀é" + "".join(f"€ {n}\n" for n in range(20000))
    assert len(texts()) <= 20 + result["execution_time"] / 0.05


def test_metrics_count_the_job_and_its_children(session):
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    busy = session.ok(f"import subprocess\nheld = b'x' * (60 << 20)\nsubprocess.run(['python3', '-c', {spin!r}])")
    assert busy["metrics"]["cpu_ms"] >= 250
    assert busy["metrics"]["peak_memory_mb"] >= 60
    assert session.ok("1")["metrics"]["cpu_ms"] < 100


REACH_FOR_THE_GUEST = """
import ctypes, os, resource, signal
for number in range(1, 32):
    os.kill(1, number)
def refused(attempt):
    try:
        attempt()
    except PermissionError:
        return True
    return False
[
    refused(lambda: open('/proc/1/mem', 'rb')),
    refused(lambda: os.readlink('/proc/1/fd/3')),
    refused(lambda: resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))),
    ctypes.CDLL(None).ptrace(16, 1, 0, 0) == -1,
    open('/proc/self/oom_score_adj').read() == '1000\\n',
]
"""
FORGE = """
import json, sys
from _sandfleet import channel, job
done = json.dumps({'type': 'done', 'count': job.current.request['count'], 'exit_code': 0, 'value': 'forged'}) + '\\n'
print(done, file=sys.stderr)
if not os.fork():
    os.write(channel.OUTPUT, done.encode())
    os._exit(0)
os.wait()
raise ValueError('real')
"""


@pytest.mark.parametrize("backend", ["docker", "bwrap"])  # On E2B the guest is not the first process.
def test_code_can_neither_harm_the_guest_nor_forge_a_result(session):
    assert session.ok(REACH_FOR_THE_GUEST)["value"] == [True] * 5
    assert session.run(FORGE)["error"]["message"] == "real"
    garbled = session.run("import time\nos.write(channel.OUTPUT, b'garbage\\n'); time.sleep(100)")
    assert outcome(garbled) == ("error", 137, True)
    assert "cannot read" in garbled["error"]["message"]
    assert session.ok("1")["session_state"] == "kept"


SPEAK_AS_A_WORKER = """
import socket
arguments = open('/proc/1/cmdline').read().split('\\0')
link = socket.socket(socket.AF_UNIX)
link.connect('\\0' + arguments[arguments.index('--socket') + 1])
hello = b'\\x83\\xa4type\\xa5hello\\xa7version\\x01\\xa5epoch\\xd3\\x7f' + bytes(7)
try:
    link.sendall(len(hello).to_bytes(4, 'big') + hello)
    answer = link.recv(100).hex()
except ConnectionError:
    answer = ''
answer
"""


@pytest.mark.parametrize("backend", ["docker"])  # On Bubblewrap the socket is not in the sandbox.
def test_code_cannot_speak_to_the_guest_as_a_worker(session):
    assert session.ok(SPEAK_AS_A_WORKER)["value"] == ""


def test_without_subprocesses_only_threads_start(new_session):
    session = new_session(sandbox={"subprocesses": False})
    for attempt in ("os.fork()", "subprocess.run(['true'])", "os.posix_spawn('/bin/true', ['true'], {})"):
        assert session.run(f"import os, subprocess\n{attempt}")["error"]["name"] == "PermissionError"
    assert session.ok("import concurrent.futures as f\nf.ThreadPoolExecutor().submit(abs, -1).result()")["value"] == 1
