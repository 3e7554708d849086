"""E2B's code interpreter and its watches."""

import asyncio
import json
import struct

import httpx
import pytest
from e2b import AsyncSandbox, FileNotFoundException, Sandbox, SandboxException, SandboxState

from harness import images
from harness.frameworks import PythonEnvironment
from harness.gateway import SHORT_WAIT_S, E2BGateway
from harness.machine import ROOT, wait_until

SDK = PythonEnvironment("e2b-interpreter", "e2b-code-interpreter==2.11.15", "e2b==2.68.0", "pytest==9.2.0")
ENDLESS = {"code": "import time; print('started'); time.sleep(3000)"}


def post(gateway, sandbox, path, port=49999):
    """The arguments of a request to a port of the sandbox."""
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    headers["X-Access-Token"] = sandbox._envd_access_token
    return {"method": "POST", "url": gateway.url + path, "headers": headers, "timeout": 170, "trust_env": False}


def run(gateway, sandbox, code):
    """The cell's output."""
    lines = map(json.loads, httpx.request(**post(gateway, sandbox, "/execute"), json={"code": code}).iter_lines())
    return "".join(line["text"] for line in lines if line["type"] == "stdout")


def described(events):
    return [f"{event.type.value} {event.name}" for event in events]


@pytest.mark.timeout(900)
def test_through_the_sdk(e2b_gateway, tmp_path):
    suite = SDK.pytest(ROOT / "tests/system/programs/e2b_interpreter_suite.py", cwd=tmp_path, env=e2b_gateway.env())
    assert (suite.failed, suite.skipped, len(suite.passed)) == ({}, {}, 9), suite.output


def test_bad_requests(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()
    for path, body, status, words in [
        ("/execute", {}, 400, "code: required"),
        ("/execute", {"code": 1}, 400, "code: must be text"),
        ("/execute", {"code": "1", "language": 1}, 400, "language"),
        ("/execute", {"code": "1", "language": "r", "context_id": "r"}, 400, "only one"),
        ("/execute", {"code": "1", "context_id": "absent"}, 404, "absent"),
        ("/execute", {"code": "1", "env_vars": {"a b": ""}}, 400, "env"),
        ("/contexts", {"cwd": ["x"]}, 400, "cwd"),
        ("/contexts/absent/restart", {}, 404, "absent"),
    ]:
        answer = httpx.request(**post(e2b_gateway, sandbox, path), json=body)
        assert (answer.status_code, words in answer.json()["message"]) == (status, True), (path, body, answer.text)


def test_a_cell_and_a_watcher_outlive_a_worker(new_fleet):
    fleet = new_fleet("bwrap", images.minimal(), allow_writable=True, timeout_cap="10m")
    first = fleet.start_worker()
    gateway = E2BGateway(fleet)
    sandbox = Sandbox.create(timeout=600, **gateway.options())
    watcher = sandbox.files.watch_dir("/tmp")
    code = """
import os, time
print("before")
while not os.path.exists("/tmp/go"):
    time.sleep(0.01)
    print(end=".")
print("after")
"""
    with httpx.stream(**post(gateway, sandbox, "/execute"), json={"code": code}) as answer:
        lines = map(json.loads, answer.iter_lines())
        text = next(line["text"] for line in lines if line["type"] == "stdout")
        first.kill()
        fleet.start_worker()
        sandbox.files.make_dir("/tmp/go", request_timeout=170)
        rest = list(lines)
    text += "".join(line["text"] for line in rest if line["type"] == "stdout")
    assert (text.replace(".", ""), rest[-1]) == ("before\nafter\n", {"type": "end_of_execution"})
    assert described(watcher.get_new_events()) == ["create go", "chmod go"]  # It was given to its owner.


def test_a_cell_outlasts_a_fleet_without_workers_unless_its_client_leaves(new_fleet):
    fleet = new_fleet("bwrap", images.minimal(), allow_writable=True)
    first = fleet.start_worker()
    gateway = E2BGateway(fleet, wait=f"{SHORT_WAIT_S}s")
    kept, left = (Sandbox.create(timeout=600, **gateway.options()) for _ in range(2))
    code = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('after')"
    with httpx.stream(**post(gateway, kept, "/execute"), json={"code": code}) as answer:
        with httpx.stream(**post(gateway, left, "/execute"), json=ENDLESS), gateway.http("alice") as http:
            first.kill()
            waiting = http.post("/v1/jobs", json={"code": "1"})  # It fails when the cells' jobs do, or later.
            assert waiting.json()["error"]["name"] == "NoWorker"
            gateway.wait_for_metric("waiting_jobs", 0)
        gateway.wait_for_metric("open_requests", 2)
        fleet.start_worker()
        kept.files.write("go", "", request_timeout=170)
        lines = [json.loads(line) for line in answer.iter_lines()]
    assert [line.get("text") for line in lines if line["type"] in ("stdout", "error")] == ["after\n"]
    assert run(gateway, left, "print('free')") == "free\n"


def test_a_gateway_that_stops_cancels_its_cells(served, e2b_gateway, new_sandbox):
    sandbox, stopping = new_sandbox(), E2BGateway(served, drain_timeout="1s")
    with httpx.stream(**post(stopping, sandbox, "/execute"), json=ENDLESS) as answer:
        stopping.process.stop()
        errors = [line["name"] for line in map(json.loads, answer.iter_lines()) if line["type"] == "error"]
    assert errors == ["ExecutionAborted"]
    assert run(e2b_gateway, sandbox, "print('free')") == "free\n"


def test_the_end_of_a_watch_does_not_resume_a_paused_sandbox(new_fleet):
    fleet = new_fleet("gvisor", images.minimal(), allow_writable=True)  # Its snapshots keep the watch.
    fleet.start_worker()
    gateway = E2BGateway(fleet)
    sandbox = Sandbox.create(timeout=600, **gateway.options())
    watch, message = post(gateway, sandbox, "/filesystem.Filesystem/WatchDir", 49983), b'{"path": "/tmp"}'
    watch["headers"]["Content-Type"] = "application/connect+json"
    with httpx.stream(**watch, content=struct.pack(">BI", 0, len(message)) + message):
        assert sandbox.pause(request_timeout=170)
    gateway.wait_for_metric("open_requests", 1)
    gateway.wait_for_metric("waiting_jobs", 0)
    assert sandbox.get_info().state == SandboxState.PAUSED


def test_a_watcher_is_polled(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()
    sandbox.files.make_dir("d/below")
    watcher = sandbox.files.watch_dir("d", recursive=True, include_entry=True)
    assert watcher.get_new_events() == sandbox.commands.list() == []
    sandbox.files.write("d/below/f", "abc")
    events = watcher.get_new_events()
    assert described(events) == ["create below/f", "chmod below/f", "write below/f"]
    assert (events[2].entry.path, events[2].entry.size) == ("/home/user/d/below/f", 3)
    sandbox.commands.run("cd d; seq 500 | xargs mkdir")  # More than one read holds.
    assert described(watcher.get_new_events()) == [f"create {number}" for number in range(1, 501)]
    assert watcher.get_new_events() == []
    watcher.stop()
    for name in watcher._watcher_id, "other":
        poll = post(e2b_gateway, sandbox, "/filesystem.Filesystem/GetWatcherEvents", 49983)
        assert httpx.request(**poll, json={"watcherId": name}).json()["code"] == "not_found"
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("absent")
    with pytest.raises(SandboxException, match="Not a directory"):
        sandbox.files.watch_dir("d/below/f")


def test_a_watch_is_streamed_and_ends_with_its_stream(e2b_gateway, new_sandbox):
    sandbox = new_sandbox()

    async def watch():
        same, events = await AsyncSandbox.connect(sandbox.sandbox_id, **e2b_gateway.options()), asyncio.Queue()
        handle = await same.files.watch_dir("/tmp", on_event=events.put_nowait, timeout=0)
        await same.commands.run("mkdir /tmp/a; rmdir /tmp/a")
        seen = [await events.get(), await events.get()]
        await handle.stop()
        return seen

    assert described(asyncio.run(watch())) == ["create a", "remove a"]
    with e2b_gateway.http("alice") as http:

        def watches():
            listed = http.post("/v1/jobs", json={"op": "list_processes", "session": sandbox.sandbox_id}).json()["value"]
            return [program["running"] for program in listed if "watch" in program]

        wait_until(lambda: watches() == [False], "the watch to end")
