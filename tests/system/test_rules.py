"""Removes each rule that keeps the promises, and shows that the simulation then fails."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MUTANTS = tomllib.loads((ROOT / "tests/simulation/mutants.toml").read_text())
SEEDS = 1000


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    copy = tmp_path_factory.mktemp("rules")
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    for folder in ("common", "worker", "schemas", "tests", "deploy", "docs"):
        shutil.copytree(ROOT / folder, copy / folder)
    configure = ["cmake", "-G", "Ninja", "-B", "build", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_C_FLAGS=-w"]
    # With paths relative to the copy, every copy finds the objects of the others in the cache.
    configure.append(f"-DCMAKE_C_COMPILER_LAUNCHER=env;CCACHE_BASEDIR={copy};ccache")
    subprocess.run(configure, cwd=copy, check=True, capture_output=True)
    return copy


def test_the_manual_names_each_mutant_and_none_accepts_any_violation():
    manual = (ROOT / "docs/reliability.md").read_text()
    assert [rule for rule in MUTANTS if f"`{rule}`" not in manual] == []
    unrelated = "j1 is error (Other) for no reason"
    assert [rule for rule, mutant in MUTANTS.items() if re.search(mutant["violation"], unrelated)] == []


def violations(tree, traits):
    """Of each seed that fails, in turn. A missing rule can do several kinds of harm, and any may come first."""
    bounded = ["prlimit", f"--data={1 << 30}"]  # Without a rule, it may allocate for ever.
    seed = 0
    while seed < SEEDS:
        argv = [*bounded, tree / "build/tests/simulation/simulation", str(seed + 1), str(SEEDS - seed), *traits.split()]
        run = subprocess.run(argv, capture_output=True, text=True, check=False)
        print(run.stdout, run.stderr)
        if not (failed := re.match(r"seed (\d+) \(.*?\): (.*)", run.stdout)):
            return
        seed = int(failed[1])
        yield failed[2]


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
    assert any(re.search(mutant["violation"], violation) for violation in violations(tree, mutant["traits"]))
