"""Every flag, route, field, tool, metric and function that a release had is still there, with the same default."""

import functools
import json
import operator
import os
import re
import sys
from pathlib import Path

import pytest

from harness.machine import ROOT, run
from harness.program import BINARY, sandfleet
from harness.releases import COMMITS, built_release

pytestmark = pytest.mark.timeout(1200)  # The first run builds the old release.
METHODS = ("get", "put", "post", "delete")


@pytest.fixture(params=COMMITS)
def old(request):
    return built_release(request.param)


def flags_of(program, command):
    """Maps each long and short flag to its default."""
    entries = re.findall(r"^  (?:(-\w), )?(--[\w-]+)(.*(?:\n {4,}.*)*)", run(program, command, "--help"), re.MULTILINE)
    return {name: re.findall(r"\((\S+)\)$", text) for short, long, text in entries for name in (short, long) if name}


def test_flags(old):
    commands = re.findall(r"^  (\w+) ", run(old / "sandfleet", "--help"), re.MULTILINE)
    assert "worker" in commands
    for command in commands:
        before, now = flags_of(old / "sandfleet", command), flags_of(BINARY, command)
        assert before and {name: now.get(name) for name in before} == before, command


def names_in(document, top, path=""):
    """The path of each property, route, method, parameter and allowed value, wherever in a schema it is."""
    if isinstance(document, list):
        for item in document:
            named = isinstance(item, dict) and isinstance(item.get("name"), str)
            yield from names_in(item, top, f"{path}/{item['name']}" if named else path)
    elif isinstance(document, dict):
        yield from (f"{path}={value}" for value in document.get("enum", ()))
        for key in document.keys() - {"examples", "if", "not"}:
            if key in ("properties", "paths"):
                for name, value in document[key].items():
                    yield f"{path}/{name}"
                    yield from names_in(value, top, f"{path}/{name}")
            elif key == "$ref" and document[key].startswith("#/components/"):
                yield from names_in(functools.reduce(operator.getitem, document[key].split("/")[1:], top), top, path)
            else:
                yield from names_in(document[key], top, f"{path}/{key}" if key in METHODS else path)


@pytest.mark.parametrize("pattern", ["*.schema.json", "openapi.json", "*tools.json"])
def test_fields_routes_and_tools(old, pattern):
    def names(root):
        files = [file for folder in ("schemas", "worker/gateway") for file in (root / folder).rglob(pattern)]
        documents = [json.loads(file.read_text()) for file in files]
        return {name for document in documents for name in names_in(document, document)}

    before = names(old / "source")
    assert before and not before - names(ROOT)


def test_metrics(old):
    """test_monitoring.py holds today's manual to what the program serves."""

    def names(root):
        text = "".join(page.read_text() for page in (root / "docs").rglob("*.md"))
        return set(re.findall(r"^\| `(sandfleet_\w+)", text, re.MULTILINE))

    before = names(old / "source")
    assert before and not before - names(ROOT)


def test_c_functions(old):
    def exported(folder):
        return set(run("nm", "--dynamic", "--defined-only", "--just-symbols", folder / "libsandfleet.so.1").split())

    assert exported(old) and exported(old) <= exported(BINARY.parent)


def test_python_functions(old):
    def signatures(root):
        program = Path(__file__).with_name("programs") / "python_signatures.py"
        return json.loads(run(sys.executable, program, env=os.environ | {"PYTHONPATH": f"{root}/common/python"}))

    def positional(parameters):
        return [each for each in parameters if "POSITIONAL" in each[1]]

    before, now = signatures(old / "source"), signatures(ROOT)
    assert before != now and not before.keys() - now.keys()
    for name, was in before.items():
        assert set(was.get("bases", ())) <= set(now[name].get("bases", ())), name
        then, today = was.get("parameters", []), now[name].get("parameters", [])
        assert positional(then) == positional(today)[: len(positional(then))], name
        assert all(each in today for each in then), name
        assert all(each[2] or each[1].startswith("VAR") for each in today if each not in then), name


def test_every_part_has_the_same_version():
    version = sandfleet("--version").stdout.split()[1]
    assert f'__version__ = "{version}"' in (ROOT / "common/python/sandfleet/__init__.py").read_text()
    assert f"version: {version}\nappVersion: {version}\n" in (ROOT / "deploy/helm/sandfleet/Chart.yaml").read_text()
