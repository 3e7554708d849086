"""POST /run_code, the API of SandboxFusion. test_frameworks.py runs its own client."""

import base64
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import images
from harness.fleet import Fleet
from harness.gateway import Gateway, key_of
from harness.machine import wait_until

SUM = {
    "python": "print(sum(map(int, input().split())))",
    "bash": "read a b; echo $((a + b))",
    "nodejs": "const [a, b] = require('fs').readFileSync(0, 'utf8').split(' '); console.log(+a + +b)",
    "R": "cat(sum(scan(file('stdin'), quiet = TRUE)), fill = TRUE)",
    "perl": "my ($a, $b) = split ' ', <STDIN>; print $a + $b, qq(\\n)",
    "c": '#include <stdio.h>\nint main(void) { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }',
    "cpp": "#include <iostream>\nint main() { int a, b; std::cin >> a >> b; std::cout << a + b << std::endl; }",
}
WAITING = "open('/tmp/waiting', 'w').close(); import time; time.sleep(170)"


@pytest.fixture(scope="module")
def compiling(services):
    with Fleet(services, "bwrap", image=images.with_compilers()) as fleet:
        fleet.start_worker()
        fleet.keyed = Gateway(fleet, ["alice"])
        yield fleet


def post(fleet, code, language="python", **fields):
    with fleet.keyed.http("alice") as http:
        body = {"code": code, "language": language, "compile_timeout": 80, "run_timeout": 80} | fields
        return http.post("/run_code", json=body)


def run(*arguments, **fields):
    response = post(*arguments, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def encoded(data):
    return base64.b64encode(data).decode()


def sessions(fleet):
    with fleet.keyed.http("alice") as http:
        return [entry for entry in http.get("/v1/sessions").json()["sessions"] if "run-code-" in entry["session"]]


@pytest.mark.parametrize("language", SUM)
def test_a_program_reads_its_input(served, compiling, language):
    compiled = language in ("c", "cpp")
    answer = run(compiling if compiled else served, SUM[language], language, stdin="40 2\n")
    ran = answer["run_result"]
    assert (answer["status"], ran["status"], ran["return_code"], ran["stdout"]) == ("Success", "Finished", 0, "42\n")
    assert (answer["compile_result"] is not None) == compiled


@pytest.mark.parametrize(
    ("code", "language", "status", "exit_code", "stderr"),
    [
        ("6 * 7", "python", "Success", 0, ""),
        ("", "python", "Success", 0, ""),
        ("!echo notebook syntax", "python", "Failed", 1, "SyntaxError"),
        ("assert __name__ != '__main__'", "python", "Failed", 1, "AssertionError"),
        ("exit 127", "bash", "Failed", 127, ""),
        ("int main(void) { return *(volatile int *)0; }", "c", "Failed", 139, ""),
        ("def test_it(): assert 0", "pytest", "Failed", 1, ""),
    ],
)
def test_the_status_is_the_program_s_own(compiling, code, language, status, exit_code, stderr):
    answer = run(compiling, code, language)
    assert (answer["status"], answer["run_result"]["return_code"]) == (status, exit_code)
    assert stderr in answer["run_result"]["stderr"]
    assert (
        ("1 failed" in answer["run_result"]["stdout"]) if language == "pytest" else not answer["run_result"]["stdout"]
    )


def test_a_program_that_does_not_compile_is_not_run(compiling):
    answer = run(compiling, "int main() { missing(); }", "cpp")
    assert (answer["status"], answer["compile_result"]["return_code"], answer["run_result"]) == ("Failed", 1, None)
    assert "missing" in answer["compile_result"]["stderr"]
    wait_until(lambda: not sessions(compiling), "the session to be closed")


def test_limits_fail_the_program(compiling):
    late = run(compiling, "while True: pass", run_timeout=0.5)
    assert (late["status"], late["run_result"]["status"]) == ("Failed", "TimeLimitExceeded")
    assert late["run_result"]["return_code"] is None
    slow = run(compiling, SUM["cpp"], "cpp", compile_timeout=0.001)
    assert (slow["status"], slow["compile_result"]["status"], slow["run_result"]) == (
        "Failed",
        "TimeLimitExceeded",
        None,
    )
    greedy = "data = b'x' * (300 << 20)"
    assert run(compiling, greedy, memory_limit_MB=-1)["status"] == "Success"
    starved = run(compiling, greedy, memory_limit_MB=128, fetch_files=["none"])
    assert starved["status"] == "Failed" and starved["run_result"]["return_code"]


def test_files_go_in_and_come_out(compiling):
    code = '#include <stdio.h>\n#include "lib/n.h"\nint main(void) { fprintf(fopen("out", "w"), "%d", N); }'
    files = {"lib/n.h": encoded(b"#define N 42"), "empty": "", "skipped": None}
    answer = run(compiling, code, "c", files=files, fetch_files=["out", "./lib/n.h", "empty", "skipped", "lib"])
    assert answer["files"] == {"out": encoded(b"42"), "./lib/n.h": files["lib/n.h"], "empty": ""}
    wait_until(lambda: not sessions(compiling), "the session to be closed")


def test_large_input_and_output_are_exact(compiling):
    assert run(compiling, "cat; printf '\\377'", "bash", stdin="a\0b")["run_result"]["stdout"] == "a\0b\ufffd"
    text = "".join(f"{number} é\n" for number in range(300_000))
    blobs = {name: hashlib.shake_128(name.encode()).digest(size) for name, size in [("a", 200_000), ("b", 2_000_000)]}
    files = {name: encoded(data) for name, data in blobs.items()}
    answer = run(compiling, "cat", "bash", stdin=text, files=files, fetch_files=["a", "b"])
    assert answer["run_result"]["stdout"] == text
    assert (answer["files"], answer["message"]) == (files, "")


def test_what_is_too_large_is_said_to_be_missing(compiling):
    answer = run(
        compiling, "head -c 9M /dev/zero | tr '\\0' x | tee big; echo >small", "bash", fetch_files=["big", "small"]
    )
    assert (answer["status"], len(answer["run_result"]["stdout"]), list(answer["files"])) == (
        "Success",
        8 << 20,
        ["small"],
    )
    assert "stdout is cut" in answer["message"] and "big is left out" in answer["message"]
    assert post(compiling, "", stdin="x" * (16 << 20)).status_code == 413


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"language": "cobol"}, "language: must be one of python,"),
        ({"code": 1}, "code:"),
        ({"code": "\0"}, "code: must not hold a NUL"),
        ({"stdin": ["1"]}, "stdin:"),
        ({"run_timeout": 0}, "run_timeout:"),
        ({"run_timeout": 1e6}, "timeout_s:"),
        ({"compile_timeout": "1"}, "compile_timeout:"),
        ({"memory_limit_MB": 1 << 30}, "memory_mb:"),
        ({"files": {"a": "not base64!"}}, '"a" must be base64'),
        ({"files": {"../a": ""}}, "path:"),
        ({"fetch_files": "a"}, "fetch_files:"),
        ({"fetch_files": ["../a"]}, "path:"),
    ],
)
def test_a_bad_request_names_its_cause(compiling, fields, cause):
    response = post(compiling, **{"code": ""} | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


def test_it_needs_a_key(compiling):
    with compiling.keyed.http() as http:
        assert http.post("/run_code", json={"code": "", "language": "python"}).status_code == 401


def test_what_the_image_lacks_is_not_the_code_s_failure(served, compiling):
    for fleet, language, cause in (served, "cpp", "g++: command not found"), (compiling, "R", "LanguageUnavailable"):
        answer = run(fleet, SUM[language], language)
        assert (answer["status"], answer["run_result"]) == ("SandboxError", None) and cause in answer["message"]


def wait_until_running(fleet):
    (session,) = wait_until(lambda: sessions(fleet), "the session")
    path = f"/v1/sessions/{session['session']}/files//tmp/waiting?concurrent=true"
    with fleet.keyed.http("alice") as http:
        wait_until(lambda: http.get(path).status_code == 200, "the program to start")


def test_a_client_that_leaves_takes_its_program_with_it(compiling):
    wait_until(lambda: not sessions(compiling), "earlier sessions to be closed")
    body = json.dumps({"code": WAITING, "language": "python", "run_timeout": 170, "fetch_files": ["a"]})
    head = f"POST /run_code HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {key_of('alice')}\r\nContent-Length: {len(body)}"
    with compiling.keyed.raw(f"{head}\r\n\r\n{body}".encode()):
        wait_until_running(compiling)
    wait_until(lambda: not sessions(compiling), "the session to be closed")


def test_an_outage_is_never_a_failed_program(new_fleet):
    fleet = new_fleet("bwrap", image=images.minimal())
    worker = fleet.start_worker()
    fleet.keyed = Gateway(fleet, ["alice"])
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(run, fleet, WAITING, fetch_files=["a"])
        wait_until_running(fleet)
        fleet.destroy_sandboxes()
        assert (answer.result()["status"], answer.result()["run_result"]) == ("SandboxError", None)
    worker.stop()
    with fleet.keyed.http() as http:
        wait_until(lambda: http.get("/ready").status_code == 503, "the gateway to miss its worker")
    assert post(fleet, "").status_code == 503
