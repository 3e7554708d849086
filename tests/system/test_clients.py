"""libsandfleet from C, and the examples of docs/using/clients.md, run as they stand there."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.library import install_library
from harness.machine import ROOT
from harness.program import BINARY, environment, sandfleet

pytestmark = pytest.mark.parametrize("backend", ["docker"])

# Starts the reader only after the reply is on the topic, which is the worst that a fast reply can do.
LATE_READER = """
import confluent_kafka, sys, time
class Consumer(confluent_kafka.Consumer):
    def assign(self, parts):
        self.parts, self.total = parts, self.count(parts)
    def count(self, parts):
        return sum(self.get_watermark_offsets(part, timeout=30)[1] for part in parts)
    def poll(self, timeout):
        while self.parts and self.count(self.parts) == self.total:
            time.sleep(0.02)
        if self.parts:
            super().assign(self.parts)
            self.parts = None
        return super().poll(timeout)
confluent_kafka.Consumer = Consumer
exec(sys.argv[1])
"""


def example(language):
    [code] = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/using/clients.md").read_text(), re.M | re.S)
    return code


def output_of(*argv, env=None):
    done = subprocess.run(argv, capture_output=True, text=True, env=environment(env), timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.fixture(scope="module")
def compile_c(tmp_path_factory):
    return install_library(tmp_path_factory.mktemp("prefix"))


def test_kcat_alone_drives_a_session(fleet):
    stdout, _ = output_of("sh", "-ec", example("sh"), env=fleet.env)
    results = [json.loads(line) for line in stdout.splitlines()]
    assert [result["status"] for result in results] == ["ok"] * 3
    assert (results[1]["stdout"], results[1]["session_state"]) == ("42\n", "kept")
    assert results[1]["ran_on"]["backend"] == "docker"


def test_the_python_example_is_short_and_cannot_miss_a_fast_reply(fleet):
    code = example("python")
    assert len(code.splitlines()) <= 20
    assert output_of(sys.executable, "-c", code, env=fleet.env)[0] == "42\n"
    assert output_of(sys.executable, "-c", LATE_READER, code, env=fleet.env)[0] == "42\n"


def test_the_c_example(fleet, compile_c, tmp_path):
    source = tmp_path / "example.c"
    source.write_text(example("c"))
    assert json.loads(output_of(compile_c(source), env=fleet.env)[0])["stdout"] == "42\n"


def test_a_c_program_uses_the_whole_library(fleet, compile_c):
    program = compile_c(Path(__file__).with_name("programs") / "library_user.c")
    stdout, stderr = output_of(program, fleet.kafka.brokers, fleet.namespace)
    assert (f"sandfleet {stdout}", stderr) == (sandfleet("--version").stdout, "")
    symbols, _ = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", BINARY.with_name("libsandfleet.so"))
    assert [name for name in symbols.split() if not name.lower().startswith("sandfleet_")] == []
