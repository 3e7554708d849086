"""tests/bench/run"""

import argparse
import contextlib
import importlib
import json
import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

from harness.machine import say
from harness.program import BINARY
from harness.services import Services

from . import publish, report, system
from .context import Bench
from .sections import NAMES


def parse():
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description="Compares sandfleet with other ways to run code. Exits 1 if an answer is wrong or a section "
        "cannot run. A missed target is only reported.",
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(NAMES)}")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="size", action="store_const", const="quick", help="smaller and fewer samples")
    size.add_argument("--smoke", dest="size", action="store_const", const="smoke", help="only show that it runs")
    parser.add_argument("--json", type=Path, default=BINARY.parent / "bench.json", help="default: %(default)s")
    parser.add_argument("--publish", action="store_true", help="put the figures in the docs and the README")
    parser.add_argument("--publish-only", action="store_true", help="the same from the --json file, with no run")
    parser.set_defaults(size="full")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(NAMES):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
    return arguments


def run_section(name, services, size):
    section = report.Section(size)
    started = time.monotonic()
    try:
        with contextlib.ExitStack() as stack:
            bench = Bench(services, section, stack)
            bench.settle(5)
            section.data["busy_before"] = round(system.busy_share(), 2)
            importlib.import_module(f"bench.sections.{name}").run(bench)
    except Exception:
        section.data["error"] = traceback.format_exc()
    section.data["seconds"] = round(time.monotonic() - started)
    return section.data


def main():
    arguments = parse()
    if arguments.publish_only:
        return publish.write(json.loads(arguments.json.read_text()))
    for number in signal.SIGTERM, signal.SIGHUP:  # So that a section removes what it has started.
        signal.signal(number, signal.default_int_handler)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    services = Services()
    results = {"v": 1, "machine": system.describe(services), "sections": {}}
    for name in arguments.sections or NAMES:
        say(f"Running {name}, with a load average of {os.getloadavg()[0]:.1f}")
        results["sections"][name] = run_section(name, services, arguments.size)
        print(report.as_text(name, results["sections"][name]), flush=True)
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    targets = [target for section in results["sections"].values() for target in section["targets"]]
    failed = [name for name, section in results["sections"].items() if "error" in section]
    print(f"{sum(target['met'] for target in targets)} of {len(targets)} targets met. Figures: {arguments.json}")
    if failed:
        sys.exit(f"tests/bench/run: could not finish {', '.join(failed)}")
    if arguments.publish:
        publish.write(results)


if __name__ == "__main__":
    main()
