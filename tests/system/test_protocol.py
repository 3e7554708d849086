"""schemas/ and docs/using/protocol.md say what a worker does."""

import base64
import json
import re

import jsonschema
import pytest

from harness import schemas
from harness.client import CONTROL_OPS, encode, unique
from harness.machine import ROOT

PAGE = "docs/using/protocol.md"
JOB = json.loads((ROOT / "schemas/job.schema.json").read_text())
PAST = "2001-01-01T00:00:00Z"

# Each op with only what it needs, and each field with an op that takes it and a good value.
LEAST = {op: {} for op in JOB["properties"]["op"]["enum"] if op} | {
    "execute": {"code": "1"},
    "invoke": {"code": "1"},
    "command": {"argv": ["true"]},
    "install": {"packages": ["numpy"]},
    "write_files": {"files": []},
    "read_file": {"path": "a"},
    "delete_file": {"path": "a"},
    "fork": {"into": ["copy"]},
    "cancel": {"target": "t"},
    "tool_result": {"target": "t", "call": "1"},
    "spawn": {"argv": ["true"]},
    "process": {"process": "p"},
    **{op: {"path": "a"} for op in ("stat_file", "make_folder")},
    "move_file": {"path": "a", "to": "b"},
    **{f"{verb}_interpreter": {"interpreter": "i"} for verb in ("start", "restart", "stop")},
}
FIELDS = {name: (op, value) for op, fields in LEAST.items() for name, value in fields.items()} | {
    **dict.fromkeys(("continues", "stream", "script"), ("execute", True)),
    **dict.fromkeys(("stdin_offset", "stdout_offset", "stderr_offset", "wait_s", "signal"), ("process", 1)),
    **dict.fromkeys(("cwd", "run_as", "stdin_path"), ("command", "a")),
    "collect": ("execute", ["*"]),
    "cpu_timeout_s": ("execute", 1),
    "concurrent": ("list_files", True),
    "terminal": ("spawn", {"rows": 1, "columns": 1}),
    "data": ("process", "AA=="),
    "close_stdin": ("process", True),
    "pid": ("process", 1),
    **dict.fromkeys(("kill_after_s", "hold_output_s"), ("spawn", 1)),
    "allow_setsid": ("spawn", True),
    **{name: ("execute", {}) for name in ("meta", "sandbox", "env", "globals")},
    "v": ("execute", 1),
    "if_lost": ("execute", "restart"),
    "session": ("execute", "s"),
    "user": ("execute", "u"),
    "timeout_s": ("execute", 1),
    "language": ("execute", "r"),
    "stdin": ("execute", ""),
    "tools": ("execute", ["f"]),
    "handler": ("invoke", "h"),
    "event": ("invoke", 1),
    "context": ("invoke", {}),
    "offset": ("read_file", 1),
    "length": ("read_file", 1),
    "recursive": ("list_files", True),
    "limit": ("history", 1),
    "keep_files": ("reset", True),
    "value": ("tool_result", 1),
    "error": ("tool_result", {"message": "m"}),
    "if_suspended": ("execute", "fail"),
    "labels": ("open", {"a": "b"}),
    "deadline_s": ("update", 1),
    "extend_only": ("update", True),
    "on_deadline": ("open", "suspend"),
    "owner": ("write_files", "a"),
    "details": ("list_files", True),
    "depth": ("list_files", 1),
    "mode": ("make_folder", "755"),
}
PROBES = [None, True, -1, 0, 1, 2.0, 0.5, 512, 10**16, "x", "x\n", "x\0", "755", "JS", "x" * 129]
PROBES += [[], [""], ["x", "x"], [1], [None], {}, {"x": "y"}, {"x": None}, {"1": "y"}]


def stored_examples(name):
    return json.loads((ROOT / f"schemas/examples/{name}.json").read_text())


def edges(schema):
    """Values at each of the schema's bounds, and just beyond."""
    for key, step in ("minimum", -1), ("maximum", 1):
        if key in schema:
            yield from (schema[key], schema[key] + step * (1 if "integer" in schema["type"] else 0.0005))
    for extra in 0, 1:
        if schema.get("maxLength", 1000) < 1000:
            yield "x" * (schema["maxLength"] + extra)
        if "maxItems" in schema:
            yield [f"x{n}" for n in range(schema["maxItems"] + extra)]
        if "maxProperties" in schema:
            yield {f"x{n}": "" for n in range(schema["maxProperties"] + extra)}


def variations():
    for op, least in LEAST.items():
        base = {"op": op, "session": "s", **least}
        yield from ({**base, name: good} for name, (_, good) in FIELDS.items())
        yield from ({**base, name: None} for name in base if name != "op")
    for name, (op, _) in FIELDS.items():
        for value in [*PROBES, *edges(JOB["properties"][name])]:
            yield {"op": op, "session": "s", **LEAST[op], name: value}
    for name, schema in JOB["$defs"]["sandbox"]["properties"].items():
        yield from ({"code": "1", "sandbox": {name: value}} for value in [*PROBES, *edges(schema)])
    for name in "path", "text", "uri", "mode", "attributes", "other":
        yield from ({"op": "write_files", "files": [{"path": "a", "text": "", name: value}]} for value in PROBES)
    yield from ({"code": "1", "op": value} for value in PROBES)
    for attributes in {"user.a": "b"}, {"user.": "b"}, {"user.a": None}, {"user.a": "\0"}, {"security.capability": ""}:
        yield {"op": "write_files", "files": [{"path": "a", "text": "", "attributes": attributes}]}
    yield {"code": "1", "interpreter": "i", "script": True}
    yield {"code": "1", "continues": True}
    yield {"op": "tool_result", "target": "t", "call": 1, "value": 1, "error": "e"}


@pytest.mark.parametrize("name", ["job", "reply", "audit"])
def test_a_schema_is_sound_and_takes_its_examples(name):
    jsonschema.Draft202012Validator.check_schema(json.loads((ROOT / f"schemas/{name}.schema.json").read_text()))
    for example in stored_examples(name):
        schemas.validate(name, example)
        with pytest.raises(AssertionError):
            schemas.validate(name, example | {"id": None})


def test_the_schema_the_decoder_and_the_manual_have_the_same_fields():
    source = (ROOT / "common/wire/job/fields.c").read_text()
    decoded = set(re.findall(r'\{(?:\.name = )?"(\w+)", (?:\.rule = )?rule_', source))
    maps = JOB, JOB["$defs"]["sandbox"], JOB["$defs"]["file"], JOB["properties"]["terminal"]
    assert decoded == {name for each in maps for name in each["properties"]}
    assert set(JOB["properties"]) - set(FIELDS) == {"id", "op", "reply_to", "expires_at"}
    result = json.loads((ROOT / "schemas/reply.schema.json").read_text())["$defs"]["result"]["properties"]
    assert {*decoded, *result} - set(re.findall(r"`(\w+)`", (ROOT / PAGE).read_text())) == set()


def test_the_manual_lists_every_error_name():
    sources = [path for part in ("fleet", "run") for path in (ROOT / "worker" / part).rglob("*.[cl]*")]
    sources = [path for path in sources if path.name not in ("monitor.c", "forwards.c")]  # Those are for HTTP.
    text = "".join(path.read_text() for path in [*sources, *(ROOT / "worker/guest").rglob("*.c")])
    names = set(re.findall(r"""["' ]((?:[A-Z][a-z]+){2,})(?:["']| = ')""", text))
    assert {"IdConflict", "SessionIdle", "StoreFailed"} <= names
    assert names - set(re.findall(r"`(\w+)`", (ROOT / PAGE).read_text())) - {"JavaScript", "MessagePack"} == set()


@pytest.mark.timeout(600)
def test_a_worker_takes_exactly_the_jobs_that_the_schema_does(new_fleet):
    """Each has expired already, so that is what a valid one gets, and nothing runs."""
    fleet = new_fleet("bwrap")
    fleet.start_worker()
    client = fleet.client()
    jobs = [{"id": number, "expires_at": PAST, **job} for number, job in enumerate(variations())]
    for job in jobs:
        session = job.get("session")
        key = str(int(session)) if isinstance(session, int | float) else session if isinstance(session, str) else None
        topic = "control" if job.get("op") in CONTROL_OPS or job.get("concurrent") is True else "jobs"
        client.send_raw(encode(job, ["json", "msgpack"][job["id"] % 2]), key, topic=topic, flush=False)
    client.flush()
    verdicts = [(schemas.fits("job", job), client.result(job["id"])["error"], job) for job in jobs]
    assert len(jobs) / 5 < sum(valid for valid, _, _ in verdicts) < len(jobs) / 2
    unstated = ("data: must be base64", "data: must be binary", "signal: must be a signal's")  # Not in the schema.
    unstated += ("sandbox.run_as: needs sandbox.writable",)  # That may be the fleet's default.
    disagreements = [
        f"{job!r:.200}: {error['message']}"
        for valid, error, job in verdicts
        if valid != (error["name"] == "Expired" or "this fleet" in error["message"])
        and not (valid and error["message"].startswith(unstated))
    ]
    assert not disagreements, "\n".join(disagreements)


@pytest.mark.parametrize("backend", ["docker"])
def test_the_example_jobs_succeed(client, encoding):
    prefix = unique("example")
    for job in stored_examples("job"):
        job |= {name: f"{prefix}-{job[name]}" for name in ("id", "session", "target") if job.get(name)}
        job["files"] = job.get("files") and [
            file | {"data": file.get("data") and base64.b64decode(file["data"])} for file in job["files"]
        ]
        result = client.call(job, encoding=encoding)
        assert (result["status"], result.record.encoding) == ("ok", encoding), result
