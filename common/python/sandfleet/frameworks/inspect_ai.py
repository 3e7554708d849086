"""The sandbox `sandfleet` for Inspect AI, which finds this module through the package's entry point.

A fault of the fleet is a FleetError, which ends the sample with an error. Inspect's own SandboxUnavailableError would
not do: a tool call shows it to the model and goes on, and the sample is then scored.
"""

from __future__ import annotations

import errno
import os
import posixpath
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)

from .._errors import JobError
from . import _compose
from ._sandbox import SandboxOptions, TaskSandbox

# This script writes in place, unlike `write_files`, so the file's own permissions decide whether the write is allowed.
_WRITE = 'command -p mkdir -p -- "$1" && command -p cat >"$2"'
WRITE_TIMEOUT_S = 600  # The path may be a pipe that nobody reads.
_CAUSES = {"permission denied": errno.EACCES, "is a directory": errno.EISDIR, "does not exist": errno.ENOENT}


def _os_error(message: str, path: str) -> OSError:
    """The kind that Inspect expects, such as PermissionError. The cause is what a message ends with."""
    for cause, number in _CAUSES.items():
        if message.strip().lower().endswith(cause):
            return OSError(number, os.strerror(number), path)
    # Inspect ends the sample at any other kind, and a path that the model chose must not do that.
    return PermissionError(errno.EACCES, message.strip(), path)


def _read_config(config: object, metadata: dict[str, Any]) -> tuple[SandboxOptions, list[str]]:
    if config is None or isinstance(config, SandboxOptions):
        return config or SandboxOptions(), []
    if isinstance(config, ComposeConfig):
        return _compose.read_service(config.model_dump(by_alias=True, exclude_none=True))
    if not isinstance(config, str):
        raise TypeError(f"the sandfleet sandbox takes an image, a Compose file or SandboxOptions, not {config!r}")
    if is_dockerfile(config):
        raise ValueError(f"sandfleet builds no images: build and push {config}, and give the image's name instead")
    if not is_compose_yaml(config) and not config.endswith((".yaml", ".yml")):
        return SandboxOptions(image=config), []
    variables = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
    document = yaml.safe_load(Path(config).read_text())
    if not isinstance(document, dict):
        raise ValueError(f"{config} is not a Compose file")
    return _compose.read_service(_compose.interpolate(document, {**os.environ, **variables}))


@sandboxenv(name="sandfleet")
class SandfleetSandbox(SandboxEnvironment):
    def __init__(self, sandbox: TaskSandbox) -> None:
        super().__init__()
        self._sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        """Includes Dockerfile, so that a task that has one is refused instead of running in another image."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> SandboxOptions:
        return SandboxOptions.model_validate(config)

    @classmethod
    async def sample_init(cls, task_name: str, config: object, metadata: dict[str, Any]) -> dict[str, Any]:
        options, command = _read_config(config, metadata)
        sandbox = TaskSandbox(options)
        await sandbox.start(command)
        return {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: object, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._sandbox.close()

    def default_polling_interval(self) -> float:
        return 0.5

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        return SandboxConnection(type="sandfleet", command=f"sandfleet shell --session {self._sandbox.name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        stdin = input.encode() if isinstance(input, str) else input or b""
        done = await self._sandbox.run(cmd, stdin=stdin, cwd=cwd, env=env, user=user, timeout_s=timeout)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdout, stderr = (text.encode()[-limit:].decode(errors="ignore") for text in (done.stdout, done.stderr))
        if done.timed_out:
            raise SandboxTimeoutError(f"Command timed out after {timeout} seconds", stdout + stderr, reason="command")
        if not done.started and stderr.endswith(os.strerror(errno.EACCES)):
            raise PermissionError(errno.EACCES, stderr)
        return ExecResult(success=done.exit_code == 0, returncode=done.exit_code, stdout=stdout, stderr=stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        argv = ["/bin/sh", "-c", _WRITE, "sh", posixpath.dirname(file) or ".", file]
        data = contents.encode() if isinstance(contents, str) else contents
        done = await self._sandbox.run(argv, stdin=data, env={"LC_ALL": "C"}, user=user, timeout_s=WRITE_TIMEOUT_S)
        if done.timed_out:
            raise SandboxTimeoutError(f"Writing {file} timed out", reason="command")
        if done.exit_code:
            raise _os_error(done.stderr, file)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            data = await self._sandbox.read(file, limit + 1, user)
        except JobError as error:
            raise _os_error(str(error), file) from None
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data
