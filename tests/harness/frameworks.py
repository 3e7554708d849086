"""Other people's frameworks and SDKs, from PyPI and npm, unchanged, each in a cached environment of its own.

They conflict with one another, and some need a newer Python or Node.js than Debian 12 has. A caller pins the packages
that it names, and RELEASED_BEFORE pins their dependencies. Nothing is installed until an environment is first used.
"""

import functools
import os
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from .machine import ROOT, cached, conda, home, python, run, say
from .program import environment

UV = "uv==0.13.8"
PYTHON = "3.13"
NODE = "24"
RELEASED_BEFORE = "2026-12-31T00:00:00Z"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "MSWEA_SILENT_STARTUP": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def uv():
    return cached("uv", UV, lambda folder: run(python(), "-m", "pip", "install", "--target", folder, UV)) / "bin/uv"


def _run_offline(argv, directory, env, timeout):
    """Runs with a home of its own, no telemetry, and a proxy that refuses whatever is not for the loopback."""
    with socket.socket() as refusing, tempfile.TemporaryDirectory() as own_home:
        refusing.bind(("127.0.0.1", 0))  # It never listens.
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost,.localhost"}
        proxies |= {name.upper(): value for name, value in proxies.items()} | {"NODE_USE_ENV_PROXY": "1"}
        homes = {"HOME": own_home} | {name: None for name in os.environ if name.startswith(("XDG_", "PYTEST_"))}
        return subprocess.run(
            [*map(str, argv)],
            cwd=directory,
            env=environment(NO_TELEMETRY | proxies | homes | (env or {})),
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )


def _output(done):
    assert done.returncode == 0, f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@dataclass
class SuiteResult:
    passed: list[str]
    skipped: dict[str, str]  # Each name with its reason. Expected failures are here too.
    failed: dict[str, str]
    output: str


class PythonEnvironment:
    """PythonEnvironment("inspect", "inspect-ai==0.3.299"). It imports sandfleet from this checkout."""

    def __init__(self, name, *requirements):
        self.name, self.requirements = name, requirements

    @functools.cached_property
    def directory(self):
        def build(directory):
            say(f"Installing from PyPI into {directory}: {' '.join(self.requirements)}")
            options = ["--no-config", "--cache-dir", home() / "cache/uv"]
            run(uv(), "venv", *options, "--python", conda(f"python{PYTHON}", f"python={PYTHON}"), directory)
            options += ["--python", directory, "--exclude-newer", RELEASED_BEFORE]
            run(uv(), "pip", "install", *options, *self.requirements)

        return cached(f"framework-{self.name}", (PYTHON, RELEASED_BEFORE, self.requirements), build)

    def call(self, program, *arguments, cwd, env=None, timeout=600):
        """Runs one of its programs, such as python, or any by its absolute path. Returns the CompletedProcess."""
        paths = {"PATH": f"{self.directory}/bin:{os.environ['PATH']}", "PYTHONPATH": ROOT / "common/python"}
        return _run_offline([self.directory / "bin" / program, *arguments], cwd, paths | (env or {}), timeout)

    def run(self, script, *arguments, cwd, env=None, timeout=600):
        """Returns what the script printed. It is Python unless its name ends in .sh, and must exit 0."""
        interpreter = ["/bin/bash", "-euo", "pipefail"] if str(script).endswith(".sh") else ["python"]
        return _output(self.call(*interpreter, script, *arguments, cwd=cwd, env=env, timeout=timeout))

    def pytest(self, *arguments, cwd, env=None, timeout=900):
        """Runs a suite without this project's pytest settings and fixtures. The requirements must include pytest."""
        report = Path(cwd, "report.xml")
        options = ["-q", "--config-file", os.devnull, "--rootdir", cwd, "--noconftest", "-p", "no:cacheprovider"]
        options += ["--junit-xml", report]
        done = self.call("python", "-m", "pytest", *options, *arguments, cwd=cwd, env=env, timeout=timeout)
        result = SuiteResult([], {}, {}, done.stdout + done.stderr)
        assert done.returncode in (0, 1) and report.exists(), f"pytest exited with {done.returncode}:\n{result.output}"
        for case in ElementTree.parse(report).iter("testcase"):
            name = case.get("name")
            if problems := case.findall("failure") + case.findall("error"):
                result.failed[name] = problems[0].get("message")
            elif (skip := case.find("skipped")) is not None:
                result.skipped[name] = skip.get("message")
            else:
                result.passed.append(name)
        return result


class NodeEnvironment:
    """NodeEnvironment("e2b", "e2b@2.62.1")."""

    def __init__(self, name, *packages):
        self.name, self.packages = name, packages

    @functools.cached_property
    def programs(self):
        return conda(f"nodejs{NODE}", f"nodejs={NODE}") / "bin"

    @functools.cached_property
    def directory(self):
        def build(directory):
            say(f"Installing from npm into {directory}: {' '.join(self.packages)}")
            options = ["--prefix", directory, "--cache", home() / "cache/npm", "--before", RELEASED_BEFORE]
            options += ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            env = os.environ | {"PATH": f"{self.programs}:{os.environ['PATH']}"}
            run(self.programs / "npm", "install", *options, *self.packages, env=env)

        return cached(f"framework-{self.name}", (NODE, RELEASED_BEFORE, self.packages), build)

    def run(self, script, *arguments, cwd, env=None, timeout=600):
        """Returns what the script, an ES module, printed. It must exit 0."""
        copy, modules = Path(cwd, "script.mjs"), Path(cwd, "node_modules")  # Imports are looked for beside a script.
        copy.write_text(Path(script).read_text())
        if not modules.exists():
            modules.symlink_to(self.directory / "node_modules")
        return _output(_run_offline([self.programs / "node", copy, *arguments], cwd, env, timeout))


LANGCHAIN = PythonEnvironment("langchain", "langchain-e2b==0.0.6", "langchain-tests==1.1.9", "e2b==2.68.0")
PYDANTIC_AI = PythonEnvironment("pydantic-ai", "pydantic-ai-harness[e2b]==0.81.0", "pytest==9.2.0", "e2b==2.68.0")
INSPECT = PythonEnvironment("inspect", "inspect-ai==0.3.299", "pytest==9.2.0")
HARBOR = PythonEnvironment("harbor", "harbor==0.26.0")
MINI_SWE_AGENT = PythonEnvironment("mini-swe-agent", "mini-swe-agent==2.4.6")
SANDBOX_FUSION = PythonEnvironment("sandbox-fusion", "sandbox-fusion==0.3.7")
OPENAI_AGENTS = PythonEnvironment("openai-agents", "openai-agents[e2b]==0.30.0")
SMOLAGENTS = PythonEnvironment("smolagents", "smolagents[e2b]==1.26.0")
E2B_JAVASCRIPT = NodeEnvironment("e2b-js", "e2b@2.62.1", "@e2b/code-interpreter@2.9.1")
