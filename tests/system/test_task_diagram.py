"""The diagram of a task's states in docs/architecture.md is the table in worker/fleet/task/moves.c."""

import re

from harness.machine import ROOT

SOURCE = (ROOT / "worker/fleet/task/moves.c").read_text()


def states_in(expression):
    sets = dict(re.findall(r"^#define (\w+) +(.+)$", re.sub(r"\\\n", "", SOURCE), re.MULTILINE))
    for state, name in re.findall(r"IN\((\w+)\)|(\w+)", expression):
        yield from [state] if state else states_in(sets[name])


def draw():
    """Leaves out the moves that stay in a state, and the two events that end a task from many states."""
    rows = re.findall(r"^    \{(.+), EVENT_(\w+), TASK_(\w+), DO_\w+\},", SOURCE, re.MULTILINE)
    assert len(rows) == SOURCE.count(" DO_"), "a row of the table was not understood"
    arrows = {}
    for states, event, to in rows:
        if to != "SAME" and event not in ("END", "DROP"):
            for state in states_in(states):
                arrows.setdefault(f"{state} --> {to}", []).append(event.lower())
    lines = [f"    {arrow}: {', '.join(events)}\n" for arrow, events in arrows.items()]
    return "".join(["```mermaid\nstateDiagram-v2\n    [*] --> QUEUED\n", *lines, "```\n"])


def test_the_diagram_is_the_table():
    assert f"\n\n{draw()}\n" in (ROOT / "docs/architecture.md").read_text(), f"the diagram should be:\n{draw()}"
