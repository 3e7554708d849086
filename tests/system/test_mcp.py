"""MCP, through the official SDK's client, on both transports and in the current revision and the one before."""

import asyncio
import base64
import contextlib
import json
import re

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from harness.client import unique
from harness.gateway import Gateway, events_of, key_of
from harness.machine import ROOT, wait_until
from harness.program import BINARY, environment
from harness.servers.package_index import make_wheel

CURRENT, PREVIOUS, BATCHING = "2026-07-28", "2025-11-25", "2025-03-26"
META = {"io.modelcontextprotocol/protocolVersion": CURRENT, "io.modelcontextprotocol/clientCapabilities": {}}
# Too large for the reply to carry, so it comes from the store.
NOISE = "import os, PIL.Image; PIL.Image.frombytes('L', (600, 600), os.urandom(360_000)).save('noise.png')"


@contextlib.asynccontextmanager
async def connect(fleet, transport, revision):
    async with httpx2.AsyncClient(headers={"X-API-Key": key_of("alice")}, timeout=90, trust_env=False) as http:
        server = (
            StdioServerParameters(command=str(BINARY), args=["mcp"], env=environment(fleet.env))
            if transport == "stdio"
            else streamable_http_client(f"{fleet.keyed.url}/mcp", http_client=http)
        )
        async with Client(server, mode="auto" if revision == CURRENT else "legacy") as client:
            assert client.protocol_version == revision
            yield client


async def use_every_tool(client):
    session = unique("s")

    async def call(tool, fails=False, **arguments):
        result = await client.call_tool(tool, {"session_id": session, **arguments})
        assert result.is_error == fails, result
        return result.content[0].text

    tools = {tool.name for tool in (await client.list_tools()).tools}
    assert tools == set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/using/mcp.md").read_text(), re.MULTILINE))
    assert await call("execute_code", code="x = 41; print('é'); x + 1") == "é\n[value]\n42"
    assert await call("execute_code", code="echo $((6 * 7))", language="bash") == "42\n"
    await call("write_file", path="a/long.txt", content="x" + "é" * 40_000)
    await call("write_file", path="bytes", content="AP8=", encoding="base64")
    assert "a/long.txt (80001 bytes)" in await call("list_files", recursive=True)
    assert (await call("read_file", path="a/long.txt")).endswith("é\n[To read on, call read_file with offset=65535.]")
    assert await call("read_file", path="a/long.txt", offset=65535) == "é" * 7233

    assert "execute_code" in await call("read_file", True, path="bytes")
    assert "list_files" in await call("read_file", True, path="absent")
    assert "install_package" in await call("execute_code", True, code="import absent")
    # In a session of its own, since an interpreter that is slow to stop is killed, with its variables.
    assert "timeout_s" in await call("execute_code", True, session_id=unique("s"), code="while 1: 0", timeout_s=0.2)
    assert "allowlist" in await call("install_package", True, package_name="not-on-the-list")
    assert "only code, language" in await call("execute_code", True, source="1")
    assert "code is required" in await call("execute_code", True)
    with pytest.raises(MCPError, match="Unknown tool"):
        await call("absent")

    await call("execute_code", code=NOISE)
    image = (await client.call_tool("read_file", {"session_id": session, "path": "noise.png"})).content[1]
    assert (image.mime_type, len(base64.b64decode(image.data)) > 360_000) == ("image/png", True)

    started = asyncio.Event()

    async def on_progress(progress, total, message):
        if message and message.startswith("started"):
            started.set()

    slow = {"session_id": session, "code": "import time; print('started'); time.sleep(600)", "timeout_s": 600}
    task = asyncio.create_task(client.call_tool("execute_code", slow, progress_callback=on_progress))
    await started.wait()
    task.cancel()
    assert await call("execute_code", code="x") == "41"  # Which would wait for the sleep, were it not cancelled.

    await call("reset_session")
    assert "NameError" in await call("execute_code", True, code="x")


@pytest.mark.parametrize("revision", [CURRENT, PREVIOUS])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_sdk_uses_every_tool(served, transport, revision):
    async def main():
        async with connect(served, transport, revision) as client:
            await use_every_tool(client)

    asyncio.run(main())


def test_with_no_fleet_a_package_is_installed_and_a_plot_comes_back_as_an_image(new_fleet, tmp_path):
    make_wheel(tmp_path, "pen", "1.5")
    fleet = new_fleet("bwrap", env={"SANDFLEET_WHEELHOUSE": tmp_path, "SANDFLEET_ALLOWED_PACKAGES": "pen"})
    fleet.env |= {"SANDFLEET_BROKERS": None, "SANDFLEET_REDIS": None}

    async def main():
        async with connect(fleet, "stdio", CURRENT) as client:
            installed = await client.call_tool("install_package", {"package_name": "pen"})
            assert (installed.is_error, installed.content[0].text) == (False, "Installed pen 1.5\n")
            imported = await client.call_tool("execute_code", {"code": "import pen, matplotlib.pyplot as plt"})
            assert not imported.is_error, imported
            return await client.call_tool("execute_code", {"code": "plt.plot([1, 2]); plt.show()"})

    assert base64.b64decode(asyncio.run(main()).content[1].data).startswith(b"\x89PNG")


@pytest.fixture
def call(served):
    """Calls a tool in a session of the test's own, and returns the text."""
    session = unique("s")

    def call(tool, fails=False, **arguments):
        params = {"name": tool, "arguments": {"session_id": session, **arguments}}
        result = http.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).json()
        assert result["result"]["isError"] == fails, result
        return result["result"]["content"][0]["text"]

    with served.keyed.http("alice") as http:
        yield call
        http.delete(f"/v1/sessions/{session}")


def test_a_command_runs_and_a_file_is_edited(call):
    assert call("run_command", True, command="pwd; cat >&2; exit 3", cwd="/tmp", stdin="é") == (
        "/tmp\n[stderr]\né\n[exit code 3]"
    )
    old, new = "*[a]\\ $(x) `y` \x01\x7f\"'\n", "& \\& %s é $HOME \x01\n\n"
    call("write_file", path="-a b", content=f" one\r\n{old}two two\n\n")
    call("run_command", command="chmod 750 ./-a*; ln -s $PWD/-a* ~/link; printf 'a\\0' >nul")
    call("run_command", command="seq 400000 >large; seq 300000 >long")
    assert "256 KiB" in call("edit_file", True, path="long", old_text="1", new_text="", replace_all=True)
    assert "1" in call("edit_file", path="long", old_text="\n299999\n", new_text="")
    assert call("edit_file", path="~/link", old_text=old, new_text=new) == "Replacements made: 1.\n"
    for message, path, text in [
        ("more than once", "-a b", "two"),
        ("more than once", "long", "1"),
        ("does not occur", "-a b", "t*o"),
        ("must not be empty", "-a b", ""),
        ("no such file", "absent", "a"),
        ("not text", "nul", "a"),
        ("over 2 MiB", "large", "399999"),
    ]:
        assert message in call("edit_file", True, path=path, old_text=text, new_text="")
    assert "2" in call("edit_file", path="-a b", old_text="two", new_text="", replace_all=True)
    assert call("read_file", path="-a b") == f" one\r\n{new} \n\n"
    assert call("run_command", command="stat -c %a ./-a*") == "750\n"


def test_a_process_is_started_read_and_ended(call):
    assert "none" in (call("open_session") and call("list_processes"))
    call("start_process", process="ask", command="echo name? >&2; read name; echo hello $name; exit 4")
    running = "[The process is running. For new output, call read_process with offset=6.]"
    assert call("read_process", process="ask", wait_s=80) == f"name?\n{running}"
    assert "another name" in call("start_process", True, process="ask", command="true")
    call("write_process", process="ask", stdin="Ada\n")
    wait_until(lambda: "ask (ended, with exit code 4)" in call("list_processes"), "its end")
    assert call("read_process", process="ask", offset=6) == "hello Ada\n[The process has ended, with exit code 4.]"
    call("start_process", process="tty", command="stty size; exec sleep 600", terminal=True)
    assert call("read_process", process="tty", wait_s=80).startswith("50 200")
    call("write_process", process="tty", signal="INT")
    wait_until(lambda: "exit code 130" in call("read_process", process="tty"), "its end")
    assert "list_processes" in call("read_process", True, process="absent", wait_s=0)


def request(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def test_stdio_answers_bad_lines_and_goes_on(served):
    cases = [
        ("{", -32700),
        ("x" * 3_000_000, -32700),
        ("[]", -32600),
        (json.dumps(request("ping", id=None)), -32600),
        (json.dumps(request("absent")), -32601),
        (json.dumps(request("tools/call", name=1)), -32602),
        (json.dumps(request("tools/list", _meta=META | {"io.modelcontextprotocol/protocolVersion": "1"})), -32022),
    ]
    last = json.dumps(request("tools/call", name="execute_code", arguments={"code": "6 * 7"}))
    done = served.command("mcp", stdin="\r\n\n".join([line for line, _ in cases] + [last]))
    *refusals, answer = map(json.loads, done.stdout.splitlines())
    assert [refusal["error"]["code"] for refusal in refusals] == [code for _, code in cases]
    assert (done.returncode, answer["result"]["content"][0]["text"]) == (0, "42")


def test_http_holds_headers_to_the_body(served):
    headers = {"MCP-Protocol-Version": CURRENT, "Mcp-Method": "tools/call", "Mcp-Name": "=?base64?bGlzdF9maWxlcw==?="}
    message = request("tools/call", name="list_files", _meta=META)
    with served.open.http() as http:
        assert http.post("/mcp", json=message, headers=headers).json()["result"]["resultType"] == "complete"
        for name in headers:
            refused = http.post("/mcp", json=message, headers=headers | {name: "other"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (400, -32020)
        assert (
            http.post("/mcp", json=request("x", _meta=META), headers=headers | {"Mcp-Method": "x"}).status_code == 404
        )
        assert [http.get("/mcp").status_code, http.post("/mcp", content="{").status_code] == [405, 400]


def test_only_its_own_client_cancels_a_call(served):
    session = unique("s")
    slow = request("tools/call", name="execute_code", arguments={"session_id": session, "code": "while True: pass"})
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    with served.keyed.http("alice") as alice, served.keyed.http("bob") as bob:
        mine = {"Mcp-Session-Id": alice.post("/mcp", json=request("initialize")).headers["mcp-session-id"]}

        def state():
            return alice.get(f"/v1/sessions/{session}").json().get("state")

        with alice.stream("POST", "/mcp", json=slow, headers=mine | {"Accept": "text/event-stream"}) as response:
            wait_until(lambda: state() == "busy", "the job to start")
            for who, headers in (bob, mine), (alice, {"Mcp-Session-Id": "another"}), (alice, {}):
                assert who.post("/mcp", json=cancel, headers=headers).status_code == 202
            alice.post("/v1/jobs/absent/cancel")  # Any cancel that those sent has had its turn.
            assert state() == "busy"
            alice.post("/mcp", json=cancel, headers=mine)
            assert list(events_of(response)) == []
        history = alice.post("/v1/jobs", json={"session": session, "op": "history"}).json()["value"]
        assert history[0]["status"] == "cancelled"


def test_a_lost_session_says_how_to_go_on(served):
    session = unique("s")
    with served.open.http() as http:

        def call(tool, **arguments):
            message = request("tools/call", name=tool, arguments={"session_id": session, **arguments})
            result = http.post("/mcp", json=message).json()["result"]
            return result["isError"], result["content"][0]["text"]

        http.post("/v1/sessions", json={"session": session, "sandbox": {"idle_timeout_s": 0.1}})
        wait_until(lambda: http.get(f"/v1/sessions/{session}").json()["state"] == "lost", "the reaper")
        failed, text = call("execute_code", code="1")
        assert (failed, "Call reset_session" in text) == (True, True)
        assert call("reset_session")[0] is False


def execute(session, code, id=1, **params):
    arguments = {"session_id": session, "code": code, "timeout_s": 150}
    return request("tools/call", id, name="execute_code", arguments=arguments, **params)


def cancellation(id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}


def start_and_leave(gateway, http, session, message, headers):
    """Posts a call that sleeps, and closes the connection once it runs. Returns when the gateway has seen that."""
    with http.stream("POST", "/mcp", json=message, headers=headers | {"Accept": "text/event-stream"}):
        wait_until(lambda: http.get(f"/v1/sessions/{session}").json().get("state") == "busy", "the job to start")
    gateway.wait_for_metric("open_requests", 1)


def assert_not_cancelled(fleet, http, session):
    """Returns the id of the session's running job."""
    http.post("/v1/jobs/absent/cancel")  # Any cancel that was sent before this one is in Kafka by now.
    targets = {record.body.get("target") for record in fleet.client().reader("control").read_all()}
    seen = http.get(f"/v1/sessions/{session}").json()
    assert (seen["state"], seen.get("job") in targets) == ("busy", False)
    return seen["job"]


def first_status(http, session):
    return http.post("/v1/jobs", json={"session": session, "op": "history"}).json()["value"][0]["status"]


@pytest.mark.parametrize("revision", [PREVIOUS, "2025-06-18", BATCHING])
def test_before_the_current_revision_only_a_notification_cancels(served, revision):
    gateway, session = Gateway(served), unique("s")
    headers = {"Mcp-Session-Id": "mine"} | ({} if revision == BATCHING else {"MCP-Protocol-Version": revision})
    with gateway.http() as http:
        start_and_leave(gateway, http, session, execute(session, "import time; time.sleep(150)"), headers)
        assert_not_cancelled(served, http, session)
        http.post("/mcp", json=cancellation(1), headers=headers)
        assert first_status(http, session) == "cancelled"
    gateway.process.stop()


def test_in_the_current_revision_a_disconnect_cancels(served):
    gateway, session = Gateway(served), unique("s")
    headers = {"MCP-Protocol-Version": CURRENT, "Mcp-Method": "tools/call", "Mcp-Name": "execute_code"}
    with gateway.http() as http:
        start_and_leave(gateway, http, session, execute(session, "import time; time.sleep(150)", _meta=META), headers)
        assert first_status(http, session) == "cancelled"
    gateway.process.stop()


def test_a_drain_neither_waits_for_nor_cancels_a_call_whose_client_has_left(served):
    gateway, session = Gateway(served, drain_timeout="150s"), unique("s")
    with gateway.http() as http:
        start_and_leave(gateway, http, session, [execute(session, "import time; time.sleep(150)")], {})
    gateway.process.stop()
    with served.open.http() as http:
        http.post(f"/v1/jobs/{assert_not_cancelled(served, http, session)}/cancel")


@pytest.mark.parametrize("transport", ["stdio", "json", "events"])
def test_a_batch_gets_one_answer_for_each_request(served, transport):
    session = unique("s")
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [
        execute(session, "x = 41", "first"),
        notification,
        execute(session, "import time; time.sleep(0.3); x + 1", "second"),
        request("ping", "ping"),
        request("initialize", "initialize"),
        request("tools/list", "current", _meta=META),
        [request("ping", "nested")],
        execute(unique("s"), "import time; time.sleep(150)", "cancelled"),
        cancellation("cancelled"),
    ]
    if transport == "stdio":
        lines = [request("initialize", protocolVersion=BATCHING), [notification], batch]
        _, answers = map(json.loads, served.command("mcp", stdin="\n".join(map(json.dumps, lines))).stdout.splitlines())
    else:
        accept = "application/json" + (", text/event-stream" if transport == "events" else "")
        with served.open.http(headers={"Mcp-Session-Id": session, "Accept": accept}) as http:
            assert http.post("/mcp", json=[notification, notification]).status_code == 202
            response = http.post("/mcp", json=batch)
        assert response.status_code == 200
        streamed = response.headers["content-type"].startswith("text/event-stream")  # As a slow answer may be.
        [answers] = events_of(response) if streamed else [response.json()]
    results = {answer["id"]: answer["result"] for answer in answers if "result" in answer}
    errors = {answer["id"]: answer["error"]["code"] for answer in answers if "error" in answer}
    assert (len(answers), results.keys()) == (6, {"first", "second", "ping"})
    assert results["second"]["content"][0]["text"] == "42"
    assert errors == dict.fromkeys(["initialize", "current", None], -32600)


@pytest.mark.parametrize("revision", [CURRENT, PREVIOUS, "2025-06-18"])
def test_the_revisions_without_batches_refuse_them(served, revision):
    with served.open.http() as http:
        refused = http.post("/mcp", json=[request("ping")], headers={"MCP-Protocol-Version": revision})
    lines = [request("initialize", protocolVersion=revision), [request("ping")]]
    _, on_stdio = map(json.loads, served.command("mcp", stdin="\n".join(map(json.dumps, lines))).stdout.splitlines())
    assert refused.status_code == 400
    for answer in refused.json(), on_stdio:
        assert (answer["error"]["code"], "has no batches" in answer["error"]["message"]) == (-32600, True)


def test_batches_are_bounded(served):
    session = unique("s")
    read = [
        request("tools/call", n, name="read_file", arguments={"session_id": session, "path": "a.png"})
        for n in range(100)
    ]
    with served.open.http() as http:
        assert "1 to 100 messages" in http.post("/mcp", json=[request("ping")] * 101).json()["error"]["message"]
        http.put(f"/v1/sessions/{session}/files/a.png", content=b"\x89PNG\r\n\x1a\n" + bytes(450_000))
        for _ in range(2):  # The room is free again afterwards.
            answers = http.post("/mcp", json=read).json()
            dropped = [answer["error"]["message"] for answer in answers if "error" in answer]
            assert (len(answers), len(dropped)) == (100, 100 - (32 << 20) // 600_200)
            assert "has been carried out" in dropped[0]
        http.delete(f"/v1/sessions/{session}")
