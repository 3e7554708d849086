"""Includes point one way: up the tables of folders in docs/architecture.md, and never round a large circle."""

import re

import pytest

from harness.machine import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
FOLDERS = sorted(str(path.relative_to(ROOT)) for top in ("common", "worker") for path in (ROOT / top).glob("*/"))
SOURCES = [path for top in ("common", "worker") for path in (ROOT / top).rglob("*.[ch]")]
LARGEST_CIRCLE = 3
CLIENTS_MAY_NOT = r"worker/(?!store/|offload/)"
BANNED = {
    "worker/guest": r"common/(net|client|view)/|curl/|librdkafka/|hiredis|uv\.h",
    "worker/sandbox": r"librdkafka/|hiredis|common/net/(kafka|redis)/|common/(client|view)/",
    "worker/fleet": r"curl/|worker/sandbox/\w+/",
    "worker/gateway": CLIENTS_MAY_NOT,
    "worker/replay": CLIENTS_MAY_NOT + "|worker/gateway/",
}


def table_under(heading):
    """The names in the first column of the table in that section."""
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return [
        name for row in section.splitlines() if row.startswith("| `") for name in row.split("|")[1].split("`")[1::2]
    ]


def includes(source):
    return re.findall(r'^#include [<"](.+)[>"]', source.read_text(), re.MULTILINE)


def circles(graph):
    """The sets of nodes in which each reaches every other."""
    reached = {}
    for start in graph:
        reached[start], ahead = {start}, [start]
        while ahead:
            found = graph.get(ahead.pop(), set()) - reached[start]
            reached[start] |= found
            ahead += found
    return {frozenset(other for other in reached[node] if node in reached.get(other, ())) for node in graph}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_what_lies_below_it(folder):
    order = table_under("The source")
    assert folder in order, "docs/architecture.md does not list it"
    for source in (ROOT / folder).rglob("*.[ch]"):
        for header in includes(source):
            if header.startswith(f"{folder}/"):
                continue
            assert not re.match(BANNED.get(folder, "$"), header), f"{source} includes {header}"
            if header.startswith(("common/", "worker/")):
                owner = "/".join(header.split("/")[:2])
                assert order.index(owner) < order.index(folder), f"{source} includes {header}"


def test_a_part_of_the_fleet_includes_only_what_lies_below_it():
    order = table_under("Inside the fleet")

    def rank(path):
        name = path.removeprefix("worker/fleet/").removesuffix(".c").removesuffix(".h")
        return order.index(name if name in order else name.split("/")[0] + "/")

    for source in (ROOT / "worker/fleet").rglob("*.[ch]"):
        for header in includes(source):
            if header.startswith("worker/fleet/"):
                assert rank(header) <= rank(str(source.relative_to(ROOT))), f"{source} includes {header}"


def test_few_modules_include_one_another_in_a_circle():
    assert frozenset("abc") in circles({"a": {"b"}, "b": {"c", "d"}, "c": {"a"}})
    graph = {}
    for source in SOURCES:
        module = str(source.relative_to(ROOT).with_suffix(""))
        graph.setdefault(module, set()).update(header.removesuffix(".h") for header in includes(source))
    assert [sorted(circle) for circle in circles(graph) if len(circle) > LARGEST_CIRCLE] == []


def test_each_module_begins_by_saying_what_it_is_for():
    heads = [path for path in SOURCES if path.suffix == ".h" or not path.with_suffix(".h").exists()]
    assert [path for path in heads if not path.read_text().startswith("/*")] == []
