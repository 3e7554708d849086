"""Removes each rule that keeps the promises, and shows that the simulation then fails."""

import re
import shutil
import subprocess
import tomllib

import pytest

from harness.machine import ROOT, home

MUTANTS = tomllib.loads((ROOT / "tests/simulation/mutants.toml").read_text())
SEEDS = 1000


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    copy = tmp_path_factory.mktemp("rules")
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    for folder in ("common", "worker", "schemas", "tests", "deploy", "docs"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    configure = ["cmake", "-G", "Ninja", "-B", "build", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_C_FLAGS=-w"]
    # With paths relative to the copy, every copy finds the objects of the others in the cache.
    configure.append(f"-DCMAKE_C_COMPILER_LAUNCHER=env;CCACHE_BASEDIR={copy};ccache")
    subprocess.run(configure, cwd=copy, check=True, capture_output=True)
    return copy


def test_the_manual_names_each_mutant_and_none_accepts_any_violation():
    manual = (ROOT / "docs/internals/reliability.md").read_text()
    assert [rule for rule in MUTANTS if f"`{rule}`" not in manual] == []
    unrelated = "j1 is error (Other) for no reason"
    assert [rule for rule, mutant in MUTANTS.items() if re.search(mutant["violation"], unrelated)] == []


def violations(tree, traits, first, last):
    """Each seed that fails, and how. A missing rule can do several kinds of harm, and any may come first."""
    bounded = ["prlimit", f"--data={1 << 30}"]  # Without a rule, it may allocate for ever.
    while first <= last:
        argv = [
            *bounded,
            tree / "build/tests/simulation/simulation",
            str(first),
            str(last + 1 - first),
            *traits.split(),
        ]
        run = subprocess.run(argv, capture_output=True, text=True, check=False)
        print(f"exit {run.returncode}", run.stdout, run.stderr)
        if not (failed := re.match(r"seed (\d+) \(.*?\): (.*)", run.stdout)):
            return
        yield int(failed[1]), failed[2]
        first = int(failed[1]) + 1


def is_caught(tree, rule):
    """Some seeds take minutes to reach, so the one that caught the mutant last time is tried first."""
    mutant, note = MUTANTS[rule], home() / "cache/mutant-seeds" / rule
    note.parent.mkdir(parents=True, exist_ok=True)
    known = [int(seed) for seed in note.read_text().split()] if note.exists() else []
    for first, last in [*((seed, seed) for seed in known), (1, SEEDS)]:
        for seed, violation in violations(tree, mutant["traits"], first, last):
            if re.search(mutant["violation"], violation):
                note.write_text(str(seed))
                return True
    return False


@pytest.mark.timeout(1800)  # Each step waits for Redis, which a busy machine makes slow. A schedule has its own limit.
@pytest.mark.parametrize("rule", MUTANTS)
def test_the_simulation_fails_without(tree, rule):
    mutant = MUTANTS[rule]
    path = tree / "worker/fleet" / mutant["file"]
    source = path.read_text()
    assert source.count(mutant["old"]) == 1
    path.write_text(source.replace(mutant["old"], mutant["new"]))
    try:
        subprocess.run(["cmake", "--build", "build", "--target", "simulation"], cwd=tree, check=True)
    finally:
        path.write_text(source)
    assert is_caught(tree, rule)
