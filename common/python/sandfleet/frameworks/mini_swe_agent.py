"""An environment for mini-swe-agent. Run as a program, this module is `mini-extra swebench` on a fleet."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from minisweagent.exceptions import Submitted

from ._sandbox import Completed, FleetError, SandboxOptions, TaskSandbox

T = TypeVar("T")

CLASS_NAME = "sandfleet.frameworks.mini_swe_agent.SandfleetEnvironment"
SUBMISSION_MARK = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_JOIN_STREAMS = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh"]
_UNAME = {"system": "-s", "node": "-n", "release": "-r", "version": "-v", "machine": "-m"}


class SandfleetEnvironmentConfig(SandboxOptions):
    """Adds the settings of mini-swe-agent's Docker environment that apply here."""

    cwd: str = ""
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] = ["bash", "-lc"]


def _wait(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # As in a notebook. A thread cannot run two loops.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


class SandfleetEnvironment:
    """A fault of the fleet raises FleetError, which ends the agent's run with that exit status."""

    def __init__(self, **settings: Any) -> None:
        self.config = SandfleetEnvironmentConfig(**settings)
        self._sandbox = TaskSandbox(
            self.config.model_copy(update={"workdir": self.config.workdir or self.config.cwd or None})
        )
        _wait(self._sandbox.start())
        self._finalizer = weakref.finalize(self, self._sandbox.abandon)
        # The prompts describe the machine to the model, and that is the sandbox.
        lines = self._run("; ".join(f"uname {flag}" for flag in _UNAME.values()), ["/bin/sh", "-c"]).stdout.splitlines()
        self._machine = dict.fromkeys(_UNAME, "") | dict(zip(_UNAME, lines))

    def _run(self, command: str, interpreter: list[str], **options: Any) -> Completed:
        return _wait(self._sandbox.run([*_JOIN_STREAMS, *interpreter, command], **options))

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        config, timeout_s = self.config, timeout or self.config.timeout
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ.keys() - (config.env or {})}
        command = action.get("command", "")
        done = self._run(command, config.interpreter, cwd=cwd or config.cwd, env=env, timeout_s=timeout_s)
        output = done.stdout + done.stderr
        if done.timed_out:
            cause = f"Command timed out after {timeout_s:g} seconds"
            return {
                "output": output,
                "returncode": -1,
                "exception_info": f"An error occurred while executing the command: {cause}",
                "extra": {"exception_type": "TimeoutExpired", "exception": cause},
            }
        first_line, _, submission = output.lstrip().partition("\n")
        if done.exit_code == 0 and first_line.strip() == SUBMISSION_MARK:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": done.exit_code, "exception_info": ""}

    def get_template_vars(self, **extra: Any) -> dict[str, Any]:
        return self.config.model_dump() | self._machine | extra

    def serialize(self) -> dict[str, Any]:
        return {
            "info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": CLASS_NAME}}
        }

    def cleanup(self) -> None:
        if self._finalizer.detach():
            _wait(self._sandbox.close())


class _StatusRecorder:
    """Wraps the batch's progress display to record an instance's exit status, which the runner reports only there."""

    def __init__(self, display: Any) -> None:
        self._display = display
        self.exit_status: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._display, name)

    def on_instance_end(self, instance_id: str, exit_status: str | None) -> None:
        self.exit_status = exit_status
        self._display.on_instance_end(instance_id, exit_status)


def main() -> None:
    """Runs the batch with two fixes. The runner passes an image only to its own environments, so this passes it to
    ours. It also records any error as an empty patch, so this removes that prediction after a FleetError."""
    from minisweagent.run.benchmarks import swebench

    process_instance = swebench.process_instance

    def process_on_fleet(instance: dict[str, Any], output: Path, config: dict[str, Any], display: Any) -> None:
        ours = {"environment_class": CLASS_NAME, "image": swebench.get_swebench_docker_image_name(instance)}
        recorder = _StatusRecorder(display)
        process_instance(instance, output, config | {"environment": config.get("environment", {}) | ours}, recorder)
        if recorder.exit_status == FleetError.__name__:
            swebench.remove_from_preds_file(output / "preds.json", instance["instance_id"])

    swebench.process_instance = process_on_fleet
    swebench.app()


if __name__ == "__main__":
    main()
