"""An environment for Harbor: `harbor run --env sandfleet.frameworks.harbor:SandfleetEnvironment`."""

from __future__ import annotations

import weakref
from pathlib import Path
from uuid import UUID

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode

from ._sandbox import FleetError, SandboxOptions, TaskSandbox

ROOT = 0  # Harbor copies files as `docker cp` does, whatever their permissions.

# Each trial's first sandbox, which is its agent's. A retry has the same folder, but another id.
_agents_sandboxes: weakref.WeakValueDictionary[UUID, TaskSandbox] = weakref.WeakValueDictionary()


class RuntimeRequestError(FleetError):
    """Harbor classifies an error by its class's name. It retries a trial that has this one, and does not grade it."""


class SandfleetOptions(EnvironmentOptions, SandboxOptions):
    """What --environment-kwarg may set. Each takes the place of the task's own setting."""


class SandfleetEnvironment(BaseEnvironment):
    options_model = SandfleetOptions
    _sandbox: TaskSandbox | None = None  # Kept after stop(), for a separate verifier to check.
    _is_running = False

    @staticmethod
    def type() -> str:
        return "sandfleet"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError(f"sandfleet runs one container for a task, and cannot run its {COMPOSE_FILE_NAME}")
        if not self._read_options().image:
            raise ValueError("sandfleet builds no images: push the task's, and name it in [environment].docker_image")

    def _read_options(self) -> SandboxOptions:
        task = self.task_env_config
        stated = self.options.model_dump(include=set(SandboxOptions.model_fields), exclude_none=True)
        from_task = {
            "image": task.docker_image,
            "workdir": task.workdir,
            "cpus": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory_mb": self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT),
            "disk_mb": task.storage_mb,
            "network": self._network_is_public and "hosts" not in stated,
            "hosts": self.network_policy.allowed_hosts or None,
        }
        return SandboxOptions.model_validate(from_task | stated)

    @property
    def _running(self) -> TaskSandbox:
        if not self._sandbox or not self._is_running:
            raise RuntimeError("the environment has not been started")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        sandbox = TaskSandbox(self._read_options(), RuntimeRequestError)
        if self.context_id:
            # Raise any fault of the agent's sandbox again here. Harbor records only a trial's first error, so after an
            # agent's timeout it ignores the error from stop().
            _agents_sandboxes.setdefault(self.context_id, sandbox).check()
        await sandbox.start()
        self._sandbox, self._is_running = sandbox, True
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if not self._is_running:
            return
        sandbox, self._is_running = self._running, False
        if delete:
            await sandbox.close()
        else:
            self.logger.info(f"The sandfleet session {sandbox.name} stays until it has been idle for its timeout")
        # Harbor ignores a failure to collect artifacts, and a separate verifier would then grade their absence.
        sandbox.check()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        argv, user = ["bash", "-c", command], self._resolve_user(user)
        done = await self._running.run(argv, cwd=cwd, env=self._merge_env(env), user=user, timeout_s=timeout_sec)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # As Harbor's Docker environment does.
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._running.upload(source_path, target_path, ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._running.upload(source_dir, target_dir, ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._running.save(source_path, target_path, ROOT)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_dir_with_exclusions(source_dir=source_dir, target_dir=target_dir, exclude=[])
