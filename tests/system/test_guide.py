"""docs/guide.md, as a newcomer follows it."""

import dataclasses

from harness.examples import examples
from harness.machine import ROOT

PAGE = "docs/guide.md"
COMMANDS = examples(PAGE, "sh")
FLEET_BEGINS = next(index for index, example in enumerate(COMMANDS) if "sandfleet worker" in example.code)


def test_the_steps_on_the_embedded_stack(tmp_path):
    for example in COMMANDS[:FLEET_BEGINS]:
        assert example.run(tmp_path, {"XDG_CACHE_HOME": tmp_path, "DOCKER_HOST": f"unix://{tmp_path}/none"})


def test_the_programs(served, tmp_path):
    for example in examples(PAGE, "python"):
        assert example.run(tmp_path, {"PYTHONPATH": ROOT / "common/python", "SANDFLEET_URL": served.open.url})


def test_the_steps_on_a_fleet_in_one_shell(new_fleet, tmp_path):
    steps = COMMANDS[FLEET_BEGINS:]
    code = "trap 'kill -KILL $(jobs -pr) 2>/dev/null || true' EXIT\n" + "".join(step.code for step in steps)
    whole = dataclasses.replace(steps[0], code=code, output="".join(step.output or "" for step in steps))
    assert whole.run(tmp_path, new_fleet("docker").env)
