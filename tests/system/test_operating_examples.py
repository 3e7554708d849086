"""The examples of docs/operating agree with the program and the repository.

Most of them start a service or change the machine, so they are checked here and not run. tests/deploy and tests/cluster
take the same steps for real, and test_gvisor.py runs the one example that shows its output.
"""

import dataclasses
import json
import re

import pytest

from harness import schemas
from harness.examples import examples
from harness.gvisor import INSTALLED, RUNTIMES
from harness.machine import ROOT, run

PAGES = [page for folder in ("operating", "internals") for page in sorted((ROOT / "docs" / folder).glob("*.md"))]
EXAMPLES = [
    example
    for page in PAGES
    if re.search(r"^```(python|sh|json)$", page.read_text(), re.MULTILINE)
    for example in examples(page.relative_to(ROOT), "python", "sh", "json")
]
SCRIPTS = [example for example in EXAMPLES if example.language == "sh"]
SERVICES = [script for script in SCRIPTS if re.search(r"\bsandfleet (worker|doctor) ", script.code)]


@pytest.mark.parametrize("script", SCRIPTS, ids=str)
def test_a_script_is_sound_and_names_files_that_exist(script):
    run("shellcheck", "--shell=bash", "--severity=error", "-", input=script.code)
    for path in re.findall(r"(?<![\w/])(?:deploy|tests)/[\w./-]+", script.code):
        assert (ROOT / path).exists()


@pytest.mark.parametrize("script", SERVICES, ids=str)
def test_a_command_takes_its_flags(script, tmp_path):
    """The program reads flags in order, so --help at the end stops it after the last and before it dials anything."""
    code = 'sandfleet() { command sandfleet "$@" --help; }\n' + script.code
    assert dataclasses.replace(script, code=code).run(tmp_path).startswith("Usage: sandfleet ")


def test_compose_is_given_the_variables_that_it_reads():
    page = (ROOT / "docs/operating/deployment.md").read_text().partition("\n## Compose\n")[2].partition("\n## ")[0]
    read = re.findall(r"(?<!\$)\$\{(\w+)", (ROOT / "deploy/compose/compose.yaml").read_text())
    assert set(re.findall(r"\b[A-Z]\w*_[A-Z_]+\b", page)) == set(read)


def test_the_other_examples_are_a_job_and_the_runtime_that_the_tests_use():
    daemon, job = (json.loads(example.code) for example in EXAMPLES if example.language != "sh")
    schemas.validate("job", job)
    assert daemon["runtimes"]["runsc"] | {"path": str(INSTALLED)} == RUNTIMES["runsc-offline"]
