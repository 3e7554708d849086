"""What `cmake --install` installs, and the CI workflow."""

import os
import re
import shlex
import subprocess

import pytest

from harness.machine import ROOT, SUDO, conda, program, run
from harness.program import BINARY, sandfleet


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BINARY.parent, "--prefix", prefix)
    return prefix


@pytest.fixture(scope="module")
def flags():
    """Each command's flags, read from its help in another way than the installed files read them."""
    listed = sandfleet("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    found = {}
    for name in (line.split()[0] for line in listed.splitlines()):
        rows = [line.split() for line in sandfleet(name, "--help").stdout.splitlines() if line.startswith("  -")]
        found[name] = {row[1] if row[0].endswith(",") else row[0] for row in rows}
    assert "--brokers" in found["worker"]
    return found


def test_the_man_page_has_every_command_flag_and_setting(prefix, flags):
    mandoc, page = program("mandoc", "mandoc"), prefix / "share/man/man1/sandfleet.1.gz"
    assert run(mandoc, "-Tlint", "-Wwarning", page) == ""
    text = re.sub(".\b", "", run(mandoc, "-Tascii", page))
    assert set(re.findall(r"^   (\w+)$", text, re.MULTILINE)) == set(flags)
    described = set(re.findall(r"^ {5,7}(?:-., )?(--[a-z0-9-]+)", text, re.MULTILINE))
    page = (ROOT / "docs/operating/configuration.md").read_text()
    table = set(re.findall(r"^\| `(?:-., )?(--[a-z0-9-]+)", page, re.MULTILINE))
    assert table and described >= table.union(*flags.values())


def test_completion_knows_commands_flags_and_choices(prefix, flags):
    def complete(*words):
        script = f"source {prefix}/share/bash-completion/completions/sandfleet; COMP_CWORD={len(words)}"
        script += f"; COMP_WORDS=({shlex.join([str(prefix / 'bin/sandfleet'), *words])})"
        return set(run("bash", "-c", script + '; _sandfleet; echo "${COMPREPLY[@]}"').split())

    assert complete("") == {*flags, "--help", "--version"}
    for command, expected in flags.items():
        assert complete(command, "--") == expected
    backends = {"docker", "bwrap", "e2b", "gvisor", "kubernetes"}
    assert complete("worker", "--backend", "") == complete("worker", "--backend", "=") == backends
    assert complete("worker", "--log-level", "=", "w") == {"warn"}
    assert complete("run", "scr") == complete("nonsense", "--b") == set()


def test_a_program_builds_with_pkg_config(prefix, tmp_path):
    source = tmp_path / "main.c"
    source.write_text("#include <sandfleet.h>\n#include <stdio.h>\nint main(void) { puts(sandfleet_version()); }\n")
    [description] = prefix.glob("lib*/**/pkgconfig/sandfleet.pc")
    env = os.environ | {"PKG_CONFIG_PATH": str(description.parent), "LD_LIBRARY_PATH": str(description.parents[1])}
    run("gcc", source, "-o", tmp_path / "main", *run("pkg-config", "--cflags", "--libs", "sandfleet", env=env).split())
    assert run(tmp_path / "main", env=env) == run("pkg-config", "--modversion", "sandfleet", env=env)


def test_systemd_finds_no_fault_in_the_unit(prefix):
    unit = prefix / "lib/systemd/system/sandfleet-worker.service"
    # It makes /run/systemd on a machine that did not boot with systemd.
    argv = [*SUDO, program("systemd-analyze", "systemd"), "verify", "--man=no", unit]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "sandfleet" not in done.stderr, done.stderr  # An unknown key is only a warning.


def test_the_workflow_is_valid():
    workflow = ROOT / ".github/workflows/test.yml"
    assert run(conda("actionlint", "actionlint") / "bin/actionlint", workflow) == ""
    assert "- run: tests/run\n" in workflow.read_text()
