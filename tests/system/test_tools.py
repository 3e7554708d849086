"""What a job says while it runs: tool calls, and its stream."""

import pytest

from harness import images

bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])


def answer(client, call, **fields):
    """Returns the answer's own result."""
    return client.call(
        {"op": "tool_result", "session": call.get("session"), "target": call["id"], "call": call["call"], **fields}
    )


def calls(client, job):
    return list({event["call"]: event for event in client.events(job) if event["type"] == "tool_call"}.values())


def nth_call(client, job, number):
    return client.replies.until(lambda: calls(client, job)[number - 1 :], f"tool call {number}")[0]


def test_calls_and_a_stream_outlive_their_worker(new_fleet, backend):
    fleet = new_fleet(backend, image=images.minimal(), kafka_options="group.instance.id=only")
    worker = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    session.ok("runs = 0")
    code = "runs += 1\nprint('a')\ntotal = multiply(3, 2)\nprint('b')\n[runs, multiply(total, 7)]"
    job = session.send(code, tools=["multiply"], stream=True, timeout_s=150)

    first = nth_call(client, job, 1)
    worker.kill()
    client.send({"op": "tool_result", "session": session.name, "target": job, "call": first["call"], "value": 6})
    worker = fleet.start_worker()  # The answer was sent while there was no worker at all.
    second = nth_call(client, job, 2)
    assert second["args"] == [6, 7]

    worker.kill()
    client.replies.read_all()
    seen = sum(event["type"] == "tool_call" for event in client.events(job))
    fleet.start_worker()
    repeated = client.event(job, "tool_call", seen + 1)
    assert repeated == second
    answer(client, repeated, value=42)
    result = client.result(job)
    assert (result["value"], result["stdout"], result["session_state"]) == ([1, 42], "a\nb\n", "kept")
    by_seq = {}
    assert all(by_seq.setdefault(event["seq"], event) == event for event in client.events(job))


@bwrap_only
def test_only_the_first_answer_from_the_right_user_counts(fleet, encoding):
    client = fleet.client(encoding)
    with client.session(user="ann") as session:
        job = session.send("[ask(1), ask(b=[None])]", tools=["ask"], meta={"trace": 7})
        first = nth_call(client, job, 1)
        assert (first["meta"], first.record.encoding) == ({"trace": 7}, encoding)
        assert answer(client, first, value="forged", user="bob")["error"]["name"] == "WrongUser"
        assert answer(client, first, value=1, error="both", user="ann")["status"] == "rejected"
        answer(client, first | {"call": "no-such-call"}, value="stray", user="ann")
        answer(client, first, value="one", user="ann")
        answer(client, first, value="again", user="ann")
        second = nth_call(client, job, 2)
        assert (second["args"], second["kwargs"]) == ([], {"b": [None]})
        answer(client, second, user="ann")
        assert client.result(job)["value"] == ["one", None]
        answer(client, second, value="late", user="ann")
        assert session.run("ask()")["error"]["name"] == "NameError"


@bwrap_only
def test_calls_from_threads_get_their_own_answers(client):
    code = "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(4).map(square, range(4)))"
    job = client.send({"code": code, "tools": ["square"]})
    nth_call(client, job, 4)
    for call in reversed(calls(client, job)):
        answer(client, call, value=call["args"][0] ** 2)
    assert client.result(job)["value"] == [0, 1, 4, 9]


@bwrap_only
def test_a_waiting_call_repeats_and_can_be_cancelled(client, session):
    job = session.send("kept = 1\nask()", tools=["ask"])
    quiet = client.send({"op": "command", "argv": ["sleep", "100"], "stream": True})
    assert client.event(job, "tool_call", 2) == client.event(job, "tool_call")
    assert client.event(quiet, "heartbeat")["seq"] == client.event(quiet, "started")["seq"] + 1
    for target in job, quiet:
        client.send({"op": "cancel", "target": target})
        assert client.result(target)["status"] == "cancelled"
    assert {event["type"] for event in client.events(job)} == {"tool_call"}
    assert "524288 bytes" in session.run("ask('x' * 2_000_000)", tools=["ask"])["error"]["message"]
    for fields in {"tools": ["not a name"]}, {"tools": ["ask"], "language": "bash"}:
        assert session.run("kept = 2", **fields)["status"] == "rejected", fields
    assert session.ok("kept")["value"] == 1


@bwrap_only
def test_endless_output_does_not_flood_the_topic(client, session):
    result = session.ok("yes € | head -c 50000000; echo done >&2", language="bash", stream=True)
    events = client.events(result["id"])
    out, err = ("".join(event["text"] for event in events if event["type"] == name) for name in ("stdout", "stderr"))
    text, marker, _ = out.partition("\n[... the rest is not streamed")
    assert (set(text), bool(marker), err, result["stdout_bytes"]) == ({"€", "\n"}, True, "done\n", 50_000_000)
    assert len(text.encode()) <= 2 << 20 and len(events) < 80 + result["execution_time"] / 0.05
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


@bwrap_only
def test_redis_keeps_only_the_latest_answers_of_a_running_job(fleet, client):
    job = client.send({"code": "[ask() for _ in range(71)]", "tools": ["ask"], "timeout_s": 150})
    for number in range(70):
        client.send(
            {"op": "tool_result", "target": job, "call": nth_call(client, job, number + 1)["call"], "value": number}
        )
    last = nth_call(client, job, 71)
    with fleet.redis_client() as connection:
        assert len(list(connection.hscan_iter(f"{fleet.namespace}:signals:{job}", "call:*"))) <= 64
    answer(client, last, value=70)
    assert client.result(job)["value"] == list(range(71))
