"""Writes the figures into the pages, between lines of the form <!-- bench:NAME --> and <!-- bench:end -->.

docs/performance.json keeps them, so that a run of some sections replaces only those.
"""

import json
import math
import re

from harness.machine import ROOT

from . import chart, report
from .report import amount, number
from .sections import NAMES

GOAL = 100_000  # Jobs a second.
HEADROOM = 0.5
# The README's rows: the work, its section, how the names of our figure and of another's begin, and what that other is.
HEADLINES = [
    ("A cell in a warm session", "cell", "sandfleet", "ipykernel", "a local Jupyter kernel"),
    ("Cells over 64 sessions", "load", "sandfleet,", "ipykernels", "local Jupyter kernels"),
    ("A command in a writable session", "coding", "A command", "The command by docker exec", "`docker exec`"),
    ("A new session's first job, with a pool", "pool", "sandfleet, first job", "docker run", "`docker run`"),
    ("Jobs that each get a new sandbox", "sessionless", "sandfleet, plain", "bwrap", "`bwrap` and a new Python"),
    ("The memory of an idle session", "memory", "Idle Python session", "Idle ipykernel", "a Jupyter kernel"),
]


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def target_table(sections):
    rows = [row for section in sections for row in report.target_rows(section)]
    rows = [[*row[:3], row[3].replace("MISSED", "**Missed**").replace("met", "Met")] for row in rows]
    return table(["Work", "Measured", "Target", ""], rows)


def headline_table(sections):
    def median(section, start):
        figure = next(it for name, it in sections[section]["figures"].items() if name.startswith(start))
        return amount(figure["median"], figure["unit"].replace("/s", "a second"))

    rows = [
        [work, median(section, ours), f"{median(section, theirs)} for {other}"]
        for work, section, ours, theirs, other in HEADLINES
        if section in sections
    ]
    return table(["Work", "sandfleet", "Compared with"], rows)


def figure_table(sections):
    rows = [[f"`{name}`", *row] for name, section in sections.items() for row in report.figure_rows(section)]
    return table(["Section", "Figure", "Median", "p99", "Samples"], rows)


def machine(results):
    it = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in it["versions"].items())
    text = f"{it['cores']} cores ({it['processor']}), {it['memory_gb']} GB, {it['system']}, cgroup v{it['cgroups']}.\n"
    text += f"{versions}."
    warnings = {
        "Run at less than full size": lambda section: section["size"] != "full",
        "Run while other work kept the machine busy": lambda section: section["busy_before"] > 0.3,
    }
    for warning, applies in warnings.items():
        if names := [f"`{name}`" for name, section in results["sections"].items() if applies(section)]:
            text += f"\n\n**{warning}:** {', '.join(names)}."
    return text


def sizing(sections):
    if "endurance" not in sections:
        return "Not measured."
    costs = sections["endurance"]["costs"]
    cores = {name: microseconds * GOAL / 1e6 for name, microseconds in costs["cpu_us"].items()}
    workers, shards = (math.ceil(cores[name] / HEADROOM) for name in ("worker", "Redis"))
    hour_gb, five_minutes_gb = (number(costs["redis_bytes"] * GOAL * seconds / 1e9) for seconds in (3600, 300))

    def each(name):
        return f"{amount(costs['cpu_us'][name], 'µs')} of CPU a job"

    rows = [
        ["Workers", each("worker"), f"{workers}, each using half a core"],
        ["Redis servers", each("Redis"), f"{shards}, each using half a core and serving namespaces of its own"],
        [
            "Partitions of jobs",
            "A worker needs one to read jobs",
            f"{workers} at least; {workers * 4} to spread evenly",
        ],
        [
            "Redis memory",
            f"{amount(costs['redis_bytes'], 'B')} for each result",
            f"{hour_gb} GB in all with `--result-ttl 1h`; {five_minutes_gb} GB with `5m`",
        ],
        ["Kafka brokers", each("Kafka"), f"{number(cores['Kafka'])} cores, before replication"],
    ]
    return table(["Part", "Measured", f"At {GOAL:,} jobs a second"], rows)


def write(results, root=ROOT):
    kept = root / "docs/performance.json"
    earlier = json.loads(kept.read_text()) if kept.exists() else results
    merged = (earlier["sections"] if earlier["machine"] == results["machine"] else {}) | results["sections"]
    sections = {name: merged[name] for name in NAMES if name in merged}
    if failed := [name for name, section in sections.items() if "error" in section]:
        raise SystemExit(f"tests/bench/run: nothing was published, as {', '.join(failed)} did not finish")
    results = results | {"sections": sections}
    kept.write_text(json.dumps(results, separators=(",", ":")).replace('{"size"', '\n{"size"') + "\n")
    blocks = {
        "targets": target_table(sections.values()),
        "headlines": headline_table(sections),
        "figures": figure_table(sections),
        "machine": machine(results),
        "sizing": sizing(sections),
    }
    for page in filter(lambda page: page.exists(), (root / "docs/performance.md", root / "README.md")):
        pattern = r"(?s)(<!-- bench:(?!end)(\w+) -->).*?(<!-- bench:end -->)"
        page.write_text(re.sub(pattern, lambda it: f"{it[1]}\n\n{blocks[it[2]]}\n\n{it[3]}", page.read_text()))
    if "cell" in sections:
        medians = {name: it["median"] for name, it in sections["cell"]["figures"].items() if "trial" not in name}
        svg = chart.draw("One cell: median time, on a logarithmic scale", medians, "sandfleet")
        (root / "docs/performance.svg").write_text(svg)
