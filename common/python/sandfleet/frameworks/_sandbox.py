"""What the plug-ins share: one task's writable sandbox, which tells the fleet's faults from the task's failures.

A command is a spawned program and not a `command` job, because the harnesses expect what `docker exec` gives them:
commands run side by side, and have no time limit unless they ask for one.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import os
import posixpath
import shlex
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from .. import _transfers
from .._asyncio import AsyncClient
from .._blocking import Session
from .._encoding import new_name
from .._errors import JobError, SandfleetError
from .._process import END, WAIT_MAX_S
from .._results import Result

T = TypeVar("T")

OUTPUT_MAX = 4 << 20  # What a sandbox keeps of a stream.
READ_LEAST_BYTES = 16 << 10  # Of one read, while there is more.
INLINE_MAX_BYTES = 100_000  # Of a command's arguments, and of its input. More is uploaded.
INLINE_MAX_ARGUMENTS = 4000
COMMANDS_MAX = 48  # A sandbox runs 64 programs and 64 concurrent jobs at once.
CONNECTIONS_MAX = 1024  # Each running command holds one.
RETRY_PAUSE_S = 1.0
TRANSFER_TIMEOUT_S = 600
EXIT_CANNOT_RUN = 126

# The errors that a task's own commands and paths can cause, apart from those with the status `error`.
_TASKS_REJECTIONS = ("InvalidJob", "InvalidPath", "FileNotFound", "InputTooLarge")
# The rejections among those that the plug-in's own fields cause, recognised by the start of the message.
_FLEETS_REJECTIONS = {"InvalidJob": ("timeout_s:", "sandbox."), "FileNotFound": ("files: uri ",)}


class FleetError(SandfleetError):
    """The fleet could not give a task its sandbox, or has lost it. The task has no outcome, and must not be scored.

    It is no OSError, since the harnesses show those to the model and go on.
    """


class SandboxOptions(BaseModel):
    """The protocol's sandbox options, and how to reach the fleet. One that is None is left to the task or the fleet."""

    model_config = ConfigDict(extra="forbid")

    image: str | None = None
    backend: str | None = None
    memory_mb: int | None = None
    cpus: float | None = None
    disk_mb: int | None = None
    max_processes: int | None = None
    network: bool | None = None
    hosts: list[str] | None = None
    workdir: str | None = None
    env: dict[str, str] | None = None
    idle_timeout_s: float | None = None
    run_as: str | None = None
    url: str | None = None
    patience_s: float = 120

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@dataclass(frozen=True)
class Completed:
    """How a command ended. One that could not start has the exit code that a shell would give it."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False
    started: bool = True


class _Tail:
    """The last OUTPUT_MAX characters of a stream, with no gap in them."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._pieces: collections.deque[str] = collections.deque()
        self._size = self.offset = 0

    def add(self, result: Result) -> None:
        if result.value[f"{self._stream}_dropped"]:
            self._pieces.clear()
            self._size = 0
        self.offset = result.value[f"{self._stream}_offset"]
        if text := result.raw[self._stream]:
            self._pieces.append(text)
            self._size += len(text)
            while self._size - len(self._pieces[0]) >= OUTPUT_MAX:
                self._size -= len(self._pieces.popleft())

    def __str__(self) -> str:
        return "".join(self._pieces)[-OUTPUT_MAX:]


@functools.cache
def _shared_client(url: str | None, patience_s: float) -> AsyncClient:
    if os.environ.get("SANDFLEET_BROKERS") and not (url or os.environ.get("SANDFLEET_URL")):
        return AsyncClient(patience_s=patience_s)
    return AsyncClient(url, patience_s=patience_s, max_connections=CONNECTIONS_MAX)


def _is_tasks(result: Result) -> bool:
    if result.status != "rejected" or not result.error:
        return result.status in ("ok", "error", "timeout")
    name, message = result.error.name, result.error.message
    return name in _TASKS_REJECTIONS and not message.startswith(_FLEETS_REJECTIONS.get(name, ()))


def _cause(result: Result) -> str:
    return result.error.message if result.error else result.status


class TaskSandbox:
    """After a FleetError every call raises one, so that a harness that swallows the first still cannot score."""

    def __init__(self, options: SandboxOptions, error_type: type[FleetError] = FleetError) -> None:
        self._options, self._error_type = options, error_type
        fields = SandboxOptions.model_fields.keys() - {"run_as", "url", "patience_s"}
        sandbox = options.model_dump(include=fields, exclude_none=True)
        self._session = _shared_client(options.url, options.patience_s).session(writable=True, **sandbox)
        self.name = self._session.name
        self.workdir = "/"
        self._fault: str | None = None
        self._turns = asyncio.Semaphore(COMMANDS_MAX)
        self._free_names: list[str] = []  # Using a name again frees the memory of its last program's output.

    def check(self) -> None:
        if self._fault:
            raise self._error_type(self._fault)

    def _fail(self, cause: object) -> FleetError:
        self._fault = self._fault or f"session {self.name} cannot be scored: {cause}"
        return self._error_type(self._fault)

    async def _guard(self, step: Callable[[], Awaitable[T]]) -> T:
        """Repeats the step while the fleet says that nothing ran. Only a JobError that is the task's gets through."""
        give_up_at = time.monotonic() + self._options.patience_s
        while True:
            self.check()
            try:
                return await step()
            except JobError as error:
                if _is_tasks(error.result):
                    raise
                if error.result.status != "unavailable" or time.monotonic() >= give_up_at:
                    raise self._fail(error) from None
            except SandfleetError as error:
                raise self._fail(error) from None
            await asyncio.sleep(RETRY_PAUSE_S)

    def _check_kept(self, result: Result) -> Result:
        """Only one job is told of a restore, so every result must pass here."""
        if result.session_state in ("restored", "restarted"):
            raise self._fail(f"its sandbox was {result.session_state}")
        return result

    async def _send(self, **fields: Any) -> Result:
        async def step() -> Result:
            async with self._session.submit(**fields) as job:
                result = self._check_kept(await job.result())
            return result if _is_tasks(result) else result.raise_for_status()

        return await self._guard(step)

    async def start(self, command: Sequence[str] = ()) -> None:
        """The command, if there is one, is left running."""
        user = self._options.run_as
        try:
            opened = await self._send(op="open")
            if not opened.ok:
                raise self._fail(f"the fleet refused the task's sandbox: {_cause(opened)}")
            probe = await self.run(["/bin/sh", "-c", "pwd"])
            if probe.exit_code:
                raise self._fail(f"/bin/sh does not run in the task's sandbox: {probe.stderr}")
            self.workdir = probe.stdout.removesuffix("\n")
            if command and not (spawned := await self._send(op="spawn", argv=list(command), run_as=user)).ok:
                raise self._fail(f"the command of the task's sandbox did not start: {_cause(spawned)}")
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Closes it without waiting, and needs no event loop."""
        self._session._scope.abandon()

    async def close(self) -> None:
        """A failure is ignored: the task is over, and the fleet reaps an idle session."""
        if self._fault:
            self.abandon()
            return
        with contextlib.suppress(SandfleetError):
            await self._session.submit(op="close").result()

    def _absolute(self, path: str) -> str:
        return posixpath.join(self.workdir, path)

    def _user(self, user: str | int | None) -> str | int | None:
        return self._options.run_as if user is None else user

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout_s: float | None = None,
    ) -> Completed:
        """Past its time limit, or when the caller is cancelled, the command's process group is killed."""
        user = self._user(user)
        files: list[dict[str, Any]] = []
        try:
            if len(argv) > INLINE_MAX_ARGUMENTS or sum(len(word.encode()) for word in argv) > INLINE_MAX_BYTES:
                script = f'command -p rm -f "$0"; exec {shlex.join(argv)}\n'
                argv = ["/bin/sh", await self._stage(script.encode(), user, files)]
            # The input is there before the command starts, so an outage cannot use up its time limit.
            if stdin:
                path = await self._stage(stdin, user, files)
                argv = ["/bin/sh", "-c", 'exec <"$0"; command -p rm -f "$0"; exec "$@"', path, *argv]
        except JobError as error:
            return Completed(EXIT_CANNOT_RUN, "", _cause(error.result), started=False)
        fields = {"argv": list(argv), "files": files or None, "cwd": self._absolute(cwd) if cwd else None}
        async with self._turns:
            return await self._spawn(**fields, env=env or None, run_as=user, kill_after_s=timeout_s or None)

    async def _stage(self, content: bytes, user: str | int | None, files: list[dict[str, Any]]) -> str:
        """The path of a temporary file with that content. A small one is added to the job's `files`."""
        path = f"/tmp/.sandfleet-{new_name()}"
        if len(content) <= INLINE_MAX_BYTES:
            files.append({"path": path, "data": content, "mode": "600"})
            return path
        with tempfile.NamedTemporaryFile() as file:
            await asyncio.to_thread(Path(file.name).write_bytes, content)
            await self.upload(file.name, path, user)
        return path

    async def _spawn(self, **fields: Any) -> Completed:
        name = self._free_names.pop() if self._free_names else new_name()
        try:
            spawned = await self._send(op="spawn", process=name, close_stdin=True, allow_setsid=True, **fields)
            if not spawned.ok:
                return Completed(spawned.exit_code or EXIT_CANNOT_RUN, "", _cause(spawned), started=False)
            completed = await self._follow(name)
        except asyncio.CancelledError:
            # `wait_s` covers a spawn that is still on its way, and that its own cancel came too late for.
            past_all = {"stdout_offset": END, "stderr_offset": END}
            self._session.submit(op="process", process=name, signal="KILL", wait_s=WAIT_MAX_S, **past_all)
            raise
        self._free_names.append(name)
        return completed

    async def _follow(self, name: str) -> Completed:
        stdout, stderr = _Tail("stdout"), _Tail("stderr")
        # Limits the reads after the command has ended, because its background processes may go on writing.
        reads_left = OUTPUT_MAX // READ_LEAST_BYTES
        while True:
            offsets = {"stdout_offset": stdout.offset, "stderr_offset": stderr.offset}
            result = await self._send(op="process", process=name, wait_s=WAIT_MAX_S, **offsets)
            if not result.ok:
                raise self._fail(_cause(result))
            stdout.add(result)
            stderr.add(result)
            state = result.value
            reads_left -= not state["running"]
            if not state["running"] and not (state["more"] and reads_left):
                return Completed(state["exit_code"], str(stdout), str(stderr), state.get("timed_out", False))

    async def read(self, path: str, max_bytes: int, user: str | int | None = None) -> bytes:
        """The start of a file. Like upload() and save(), it raises a JobError for a failure that is the task's."""
        result = await self._send(op="read_file", path=self._absolute(path), length=max_bytes, run_as=self._user(user))
        artifact = result.raise_for_status().artifacts[0]
        return await self._guard(lambda: self._session.download(artifact))

    async def upload(self, source: str | Path, path: str, user: str | int | None) -> None:
        """Copies a local file to that path, or a folder's contents into it."""
        scope, path = self._session._scope, self._absolute(path)

        def run(**fields: Any) -> Result:
            return self._check_kept(Session(scope)._run(**fields, run_as=user, timeout_s=TRANSFER_TIMEOUT_S))

        await self._guard(lambda: asyncio.to_thread(_transfers.upload, run, scope.connection.transport, source, path))

    async def save(self, path: str, to: str | Path, user: str | int) -> None:
        result = await self._send(op="read_file", path=self._absolute(path), run_as=user)
        artifact = result.raise_for_status().artifacts[0]
        await self._guard(lambda: self._session.save(artifact, to))
