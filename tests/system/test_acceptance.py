"""Cases and data that are kept outside the repository, in ../shared or $SFTEST_SHARED."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.fleet import BACKENDS, GVISOR
from harness.machine import ROOT
from harness.pods.namespace import ON_NODE
from harness.program import BINARY, environment
from harness.servers.package_index import HABITS_WHEELS, real_wheels

SHARED = Path(os.environ.get("SFTEST_SHARED") or ROOT.parent / "shared")
CHOSEN_AND_GVISOR = list(dict.fromkeys(BACKENDS + GVISOR))
# How code behaves on gVisor does not depend on whether Docker or the worker started it.
REPEATS = {"runsc"} - {*BACKENDS}
# A file's cases are sent at once, and some have short deadlines. On gVisor, load slows every system call.
ON_GVISOR = {"concurrency": 2, "timeout": "5m"}


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{SHARED / name} is absent")
    return SHARED / name


# The template sets a sandbox's memory, so a job that states another amount is rejected.
BEYOND_E2B = ["too much memory is not a timeout", "files are on disk, not in memory"]
# gVisor charges a thread while it waits for a core, so on a busy machine even starting `sleep` can take the 0.5 s.
BEYOND_GVISOR = ["a limit on processor time ignores waiting"]


def check(fleet, checker, cases, tmp_path):
    beyond = BEYOND_E2B if fleet.backend == "e2b" else BEYOND_GVISOR if fleet.on_gvisor else []
    left_out = [f'name = "{name}"' for name in beyond]
    blocks = shared(f"cases/{cases}.toml").read_text().split("[[case]]")
    chosen = tmp_path / "cases.toml"
    chosen.write_text("[[case]]".join(block for block in blocks if not any(name in block for name in left_out)))
    argv = [sys.executable, shared(checker), chosen, "--", BINARY, "submit"]
    done = subprocess.run(argv, capture_output=True, text=True, env=environment(fleet.env), check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("cases", "backend"),
    [
        (cases, backend)
        for cases in ("core", "features", "writable")
        for backend in ("docker", "bwrap", *GVISOR, "e2b", *ON_NODE)
        if cases != "core" or backend not in REPEATS
    ],
)
@pytest.mark.timeout(900)
def test_cases(request, new_fleet, backend, cases, tmp_path):
    if backend in GVISOR:
        fleet = new_fleet(backend, allow_writable=True, **ON_GVISOR)
        fleet.start_worker()
    else:
        fleet = request.getfixturevalue("fleet")
    check(fleet, "check-cases", cases, tmp_path)


@pytest.mark.parametrize("backend", [backend for backend in CHOSEN_AND_GVISOR if backend not in REPEATS])
@pytest.mark.timeout(900)
def test_habits(new_fleet, backend, tmp_path):
    shared("cases/habits.toml")
    settings = ON_GVISOR if backend in GVISOR else {}
    fleet = new_fleet(backend, allowed_packages="*", wheelhouse=real_wheels(HABITS_WHEELS), **settings)
    fleet.start_worker()
    check(fleet, "check-cases", "habits", tmp_path)


@pytest.mark.parametrize("backend", CHOSEN_AND_GVISOR)
@pytest.mark.timeout(900)
def test_forks(fleet, tmp_path):
    check(fleet, "check-forks", "forks", tmp_path)


@pytest.mark.parametrize("backend", ["docker"])
def test_every_humaneval_solution_passes_and_a_wrong_one_fails(fleet):
    with gzip.open(shared("data/HumanEval.jsonl.gz"), "rt") as file:
        problems = [json.loads(line) for line in file]
    assert len(problems) == 164
    problems.append(problems[0] | {"canonical_solution": "    return None\n"})
    sessions = [f"humaneval-{number}" for number in range(4)]  # A container for each would take a minute.
    jobs = [
        {
            "session": sessions[number % len(sessions)],
            "code": "exec(source, {})",
            "globals": {"source": "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**problem)},
        }
        for number, problem in enumerate(problems)
    ]
    jobs += [{"session": session, "op": "close"} for session in sessions]
    done = fleet.command("submit", "-", stdin="".join(json.dumps(job) + "\n" for job in jobs))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result["error"] for result in results[:164]] == [None] * 164
    assert [result["status"] for result in results[:165]] == ["ok"] * 164 + ["error"]
    assert results[164]["error"]["name"] == "AssertionError"
