"""The benchmark still runs, notices a wrong answer and writes its page. No time is asserted."""

import json
import os
import shutil
import subprocess

import pytest

from bench import publish
from bench.driver import Driver
from harness.machine import ROOT, locked, run
from harness.program import BINARY

SECTIONS = ["cell", "coding", "gateway", "scaling", "endurance", "idle", "embedded"]


@pytest.fixture(scope="module")
def results(services, tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "results.json"
    argv = [ROOT / "tests/bench/run", "--smoke", "--json", file, *SECTIONS]
    subprocess.run(argv, env=os.environ | {"SFTEST_BINARY": str(BINARY)}, timeout=900, check=True)
    return json.loads(file.read_text())


def test_a_run_fills_the_page_and_the_chart(results, tmp_path):
    docs = tmp_path / "docs"
    docs.mkdir()
    shutil.copy(ROOT / "docs/performance.md", docs)
    publish.write(results, tmp_path)
    page = (docs / "performance.md").read_text()
    for name in SECTIONS:
        targets = results["sections"][name]["targets"]
        assert targets and all(f"| {target['name']} |" in page for target in targets)
    assert "Run at less than full size" in page and "| Redis memory |" in page
    assert "llm-sandbox" in (docs / "performance.svg").read_text()

    publish.write(results | {"sections": {"cell": results["sections"]["cell"]}}, tmp_path)
    assert (docs / "performance.md").read_text() == page


@pytest.mark.parametrize("backend", ["bwrap"])
def test_the_load_generator_stops_at_a_wrong_answer(fleet, session, capfd):
    with locked("bench-driver"):
        run("cmake", "--build", BINARY.parent, "--target", "bench_driver")
    driver = Driver(fleet)
    try:
        assert len(driver.run([session.name], 3).ms) == 3
        with pytest.raises(RuntimeError, match="wrong answer"):
            driver.run([session.name], 1, "print({n} + 2)")
    finally:
        driver.close()
    assert "bench_driver: wrong answer" in capfd.readouterr().err
