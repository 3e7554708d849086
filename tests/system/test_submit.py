"""`sandfleet submit`: files as people save them, order, and bounded memory."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from harness.client import unique
from harness.gateway import SHORT_WAIT_S
from harness.program import BINARY, environment

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])


def lines(jobs):
    return "".join(json.dumps(job, ensure_ascii=False) + "\n" for job in jobs)


def results_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def start(fleet, *argv, env=None):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([BINARY, "submit", *argv], **pipes, text=True, env=environment(fleet.env | (env or {})))


def test_files_as_people_save_them(fleet, session, tmp_path):
    jobs = [
        {"session": session.name, "language": "Python", "code": "print('é {\"😀')"},
        {"session": session.name, "language": "sh", "code": "echo ]"},
    ]
    forms = {
        "no last line break": lines(jobs).strip().encode(),
        "mark, CRLF and blank lines": f"\n{lines(jobs)} \t\n".replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "array": json.dumps(jobs).encode(),
        "pretty array": json.dumps(jobs, indent=2).encode(),
        "pretty objects": "\n".join(json.dumps(job, indent="\t") for job in jobs).encode(),
        "PowerShell": lines(jobs).replace("\n", "\r\n").encode("utf-16"),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        done = fleet.command("submit", tmp_path / name)
        assert (done.returncode, done.stderr) == (0, ""), name
        assert [result["stdout"] for result in results_of(done)] == ['é {"😀\n', "]\n"], name


def test_each_unreadable_line_is_named_and_the_rest_still_run(fleet, session):
    def good(number):
        return json.dumps({"session": session.name, "code": str(number)}).encode()

    rows = [
        (good(1), None),
        (b'{"code": "1"', "cut short"),
        (good(2), None),
        (b"{'code': '1'}", "invalid JSON"),
        (b"print(1)", "object was expected"),
        (b"print(2)", "skipped"),
        (b'{"code": "caf\xe9"}', "UTF-8"),
        (b'{"code": "%s"}' % (b"x" * 1_000_000), "900 KiB"),
        (b'{"code": "%s"}' % (b"x" * 9_000_000), "over the limit"),
        (b'{"meta": %s}' % (b"[" * 5000 + b"]" * 5000), "nested"),
        (b'{"id": [1], "code": "1"}', "id"),
        (b"{", None),
        (b'  "code": "1",', None),
        (b'  "stream": True', "invalid JSON"),
        (b"}", None),
        (b'{"cod": "misspelt"}', None),
        (good(3), None),
        (b'{"code": "cut off', "cut short"),
    ]
    done = fleet.command("submit", "-", stdin=b"\n".join(row for row, _ in rows))
    assert done.returncode == 1
    assert [result.get("value") or result["status"] for result in results_of(done)] == [1, 2, "rejected", 3]
    said = {int(line): text for line, text in re.findall(r"stdin, line (\d+): (.*)", done.stderr.decode())}
    expected = {number: cause for number, (_, cause) in enumerate(rows, 1) if cause}
    assert said.keys() == expected.keys(), said
    assert [number for number, cause in expected.items() if cause not in said[number]] == [], said
    assert "zcat" in fleet.command("submit", "-", stdin=b"\x1f\x8b\x08\x00").stderr.decode()
    empty = fleet.command("submit", "-")
    assert (empty.returncode, empty.stdout, empty.stderr) == (0, "", "sandfleet: stdin holds no jobs\n")


def test_a_repeated_id_gets_a_result_each_time(fleet, session):
    job = {"id": unique("job"), "session": session.name, "code": "import os; os.urandom(8).hex()"}
    first, second, third = results_of(fleet.command("submit", "-", stdin=lines([job, job, job | {"code": "1"}])))
    assert first["value"] == second["value"] and third["status"] == "rejected"


def test_results_keep_their_order_behind_a_slow_job_in_bounded_memory(fleet, new_session):
    slow, busy, target = new_session().name, new_session().name, unique("slow")
    count, last = 500, unique("last")
    jobs = [{"id": target, "session": slow, "code": "import time; time.sleep(150)", "timeout_s": 160}]
    jobs += [
        {"session": busy, "code": f"print('x' * 60000, file=__import__('sys').stderr); print('y' * 60000); {n}"}
        for n in range(count)
    ]
    jobs += [{"id": last, "session": busy, "code": "0", "stream": True}]
    with start(fleet, "--events", "-", env={"ASAN_OPTIONS": "quarantine_size_mb=0"}) as process:

        def peak_mb():
            return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024

        process.stdin.write(lines([{"session": busy, "op": "open"}]))
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["status"] == "ok"
        before_mb = peak_mb()
        process.stdin.write(lines(jobs))
        process.stdin.flush()
        assert json.loads(process.stdout.readline()).items() >= {"id": last, "type": "started"}.items()
        assert peak_mb() - before_mb < 40, "60 MB of results are waiting"
        stdout, _ = process.communicate(lines([{"op": "cancel", "target": target}]))
    results = [reply for reply in map(json.loads, stdout.splitlines()) if reply["type"] == "result"]
    assert (process.returncode, results[0]["status"]) == (0, "cancelled")
    assert [result["value"] for result in results[1:-2]] == list(range(count))


def test_a_pipe_can_answer_tool_calls(fleet, session):
    target = unique("job")
    with start(fleet, "--events", "-") as process:
        process.stdin.write(lines([{"id": target, "session": session.name, "tools": ["ask"], "code": "ask(20) + 2"}]))
        process.stdin.flush()
        call = json.loads(process.stdout.readline())
        answer = {"op": "tool_result", "target": target, "call": call["call"], "value": call["args"][0] * 2}
        stdout, _ = process.communicate(lines([answer]))
    assert [reply for reply in map(json.loads, stdout.splitlines()) if reply["type"] == "result"][0]["value"] == 42


def test_it_stops_when_nobody_reads(fleet):
    with start(fleet, "-") as process:
        process.stdout.close()
        process.stdin.write(lines([{"op": "nothing"}]))
        process.stdin.flush()
        assert process.wait(60) == 141


def test_an_outage_is_reported_once_and_no_more_is_sent(fleet):
    jobs = lines([{"code": "1"}] * 3000)
    done = fleet.command("submit", "-", "--namespace", unique("absent"), f"--wait={SHORT_WAIT_S}", stdin=jobs)
    first, second = (line for line in done.stderr.splitlines() if not line.startswith("sandfleet: waiting: "))
    assert (done.returncode, done.stdout) == (1, "")
    assert "lines 1 to 1024: the topic" in first and "line 1025: this job and all after it were not sent" in second


def test_a_repeated_id_gets_its_first_result_whoever_set_continues(fleet, session):
    first, second = ({"id": unique("job"), "session": session.name, "code": code} for code in ("n = 1", "n += 1; n"))
    with start(fleet, "-") as process:

        def call(job):
            process.stdin.write(lines([job]))
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        results = [call(first), call(second)]
        assert call(first) == results[0]
        assert call(first | {"code": "n = 5"})["error"]["name"] == "IdConflict"
    assert results_of(fleet.command("submit", "-", stdin=lines([second]).encode())) == results[1:]
    assert session.ok("n")["value"] == 2
