"""Every example in the pages on HTTP, MCP, Python, sessions, files and languages."""

import json
import re

import pytest

from harness.examples import examples
from harness.machine import ROOT

PYTHON_PATH = {"PYTHONPATH": ROOT / "common/python"}
PAGES = ("http", "mcp", "python", "sessions", "files")
EXAMPLES = [e for page in PAGES for e in examples(f"docs/using/{page}.md")]
EXAMPLES += [e for e in examples("docs/using/languages.md", "python") if "import sandfleet" in e.code]


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_through_the_gateway(served, example, tmp_path):
    assert example.run(tmp_path, served.env | PYTHON_PATH | {"SANDFLEET_URL": served.open.url})


@pytest.mark.parametrize("example", examples("docs/using/python.md"), ids=str)
def test_over_kafka(served, example, tmp_path):
    assert example.run(tmp_path, served.env | PYTHON_PATH)


def test_the_entry_for_a_client_starts_a_server(served):
    text = re.search(r"```json\n(.*?)```", (ROOT / "docs/using/mcp.md").read_text(), re.DOTALL)[1]
    entry = json.loads(text)["mcpServers"]["sandfleet"]
    done = served.command(*entry["args"], stdin='{"jsonrpc": "2.0", "id": 1, "method": "initialize"}\n')
    assert json.loads(done.stdout)["result"]["serverInfo"]["name"] == entry["command"]
