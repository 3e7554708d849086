"""The examples in docs/using that are jobs, handlers or uses of the command line."""

import json

import pytest

from harness import schemas
from harness.examples import examples
from harness.machine import ROOT

# Their JSON is a client's configuration, which test_gateway_examples.py uses, and a recording.
NOT_JOBS = ("mcp.md", "replay.md")
PAGES = [page for page in sorted((ROOT / "docs/using").iterdir()) if "```json\n" in page.read_text()]
JOBS = [one for page in PAGES if page.name not in NOT_JOBS for one in examples(page.relative_to(ROOT), "json")]
JOBS = [one for one in JOBS if '"headers"' not in one.code]  # test_hosts_fleet.py loads the file of upstreams.


def documents(text):
    while text := text.lstrip():
        document, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield document


@pytest.mark.parametrize("example", JOBS, ids=str)
def test_a_job_fits_the_schema(example):
    for job in documents(example.code):
        schemas.validate("job", job)


@pytest.mark.parametrize(("fence", "language"), [("python", "python"), ("js", "javascript")])
def test_a_handler_adds(served, fence, language):
    [code] = [one.code for one in examples("docs/using/languages.md", fence) if "handler" in one.code]
    result = served.client().run(code, op="invoke", language=language, event={"a": 40, "b": 2})
    assert (result["status"], result["value"]) == ("ok", 42)


def test_the_command_line(served, tmp_path):
    for example in examples("docs/using/cli.md"):
        assert example.run(tmp_path, served.env)
    served.client().call({"op": "close", "session": "tally"})


def test_record_and_replay(new_fleet, tmp_path):
    fleet = new_fleet("bwrap")
    fleet.start_worker()
    env = fleet.env | {"NEW_IMAGE": fleet.image, "XDG_CACHE_HOME": tmp_path}
    recorded, upgraded, _ = (example.run(tmp_path, env) for example in examples("docs/using/replay.md"))
    assert "2 steps: 2 same" in recorded and "2 steps: 2 same" in upgraded
    [written] = examples("docs/using/replay.md", "json")
    assert "1 step: 1 same" in fleet.command("replay", "-", stdin=written.code, env=env).stdout
