"""One method for each op, shared by the blocking and asyncio clients and their sessions.

R is a Result or a coroutine that gives one, and J is the matching kind of job.
"""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Union

from ._results import Artifact

if TYPE_CHECKING:
    from typing_extensions import Unpack

R = TypeVar("R")
J = TypeVar("J")

Files = Union[Mapping[str, Union[str, bytes, Artifact]], Sequence[Mapping[str, Any]]]


class JobOptions(TypedDict, total=False):
    id: str
    timeout_s: float
    expires_at: datetime.datetime | str
    meta: Mapping[str, Any]
    if_lost: Literal["fail", "restart"]
    if_suspended: Literal["restore", "fail"]
    user: str
    sandbox: Mapping[str, Any]


class FileOptions(JobOptions, total=False):
    run_as: str | int
    owner: str | int
    concurrent: bool


class EntryOptions(FileOptions, total=False):
    details: bool


class ChangeOptions(JobOptions, total=False):
    labels: Mapping[str, str | None]
    deadline_s: float
    extend_only: bool
    on_deadline: Literal["close", "suspend"]


class TransferOptions(TypedDict, total=False):
    run_as: str | int
    timeout_s: float


class ProgramOptions(JobOptions, total=False):
    stdin: str
    stdin_path: str
    env: Mapping[str, str]
    files: Files
    collect: str | Sequence[str]
    cpu_timeout_s: float


class CommandOptions(ProgramOptions, total=False):
    cwd: str
    run_as: str | int


class SpawnOptions(JobOptions, total=False):
    env: Mapping[str, str]
    files: Files
    cwd: str
    run_as: str | int


class CellOptions(ProgramOptions, total=False):
    language: str
    interpreter: str
    script: bool
    globals: Mapping[str, Any]
    tools: Mapping[str, Callable[..., Any]]


def listed(items: str | Sequence[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


class Ops(ABC, Generic[R, J]):
    """The ops that need no session."""

    @abstractmethod
    def submit(self, **fields: Any) -> J:
        """Sends a job with any of the protocol's fields, and returns without waiting."""

    @abstractmethod
    def _run(self, **fields: Any) -> R: ...

    def execute(self, code: str, **options: Unpack[CellOptions]) -> R:
        """Runs a cell. Each callable in `globals` becomes a tool: the cell calls it, and it runs here."""
        return self._run(code=code, **options)

    def stream(self, code: str, **options: Unpack[CellOptions]) -> J:
        """Starts a cell. Iterate over the job for its output as it comes."""
        return self.submit(code=code, stream=True, **options)

    def invoke(
        self,
        code: str,
        event: Any = None,
        *,
        handler: str | None = None,
        context: Mapping[str, Any] | None = None,
        **options: Unpack[CellOptions],
    ) -> R:
        """Loads `code` as a module and calls its handler with the event. `value` is what that returns."""
        return self._run(op="invoke", code=code, event=event, handler=handler, context=context, **options)

    def command(self, argv: Sequence[str], **options: Unpack[CommandOptions]) -> R:
        """Runs a program, with no shell."""
        return self._run(op="command", argv=listed(argv), **options)

    def cancel(self, job_id: str, **options: Unpack[JobOptions]) -> R:
        """Stops any job by its id, whether it runs, waits or has not been sent yet."""
        return self._run(op="cancel", target=job_id, **options)


class SessionOps(Ops[R, J]):
    def install(self, packages: str | Sequence[str], **options: Unpack[JobOptions]) -> R:
        """Installs Python packages from the operator's allowlist."""
        return self._run(op="install", packages=listed(packages), **options)

    def write_files(self, files: Files, **options: Unpack[EntryOptions]) -> R:
        """Takes a map of paths to text, bytes or artifacts, or the protocol's list of files."""
        return self._run(op="write_files", files=files, **options)

    def read_file(
        self, path: str, *, offset: int | None = None, length: int | None = None, **options: Unpack[FileOptions]
    ) -> R:
        """The file is the result's one artifact. download() gives its bytes in one step."""
        return self._run(op="read_file", path=path, offset=offset, length=length, **options)

    def list_files(
        self, path: str = ".", *, recursive: bool = False, depth: int | None = None, **options: Unpack[EntryOptions]
    ) -> R:
        """`value` lists each `path`, `type`, `size` and `modified_at`, and with `details` what stat_file() gives."""
        return self._run(op="list_files", path=path, recursive=recursive, depth=depth, **options)

    def stat_file(self, path: str, **options: Unpack[FileOptions]) -> R:
        """`value` describes it, with its owner, its mode, its attributes and a link's target."""
        return self._run(op="stat_file", path=path, **options)

    def make_folder(self, path: str, *, mode: int | str | None = None, **options: Unpack[FileOptions]) -> R:
        """Makes the folders above it too. `value["created"]` is false if it was there."""
        return self._run(op="make_folder", path=path, mode=mode, **options)

    def move_file(self, path: str, to: str, **options: Unpack[FileOptions]) -> R:
        """Renames a file, a link or a folder, and replaces a file that has the new name."""
        return self._run(op="move_file", path=path, to=to, **options)

    def delete_file(self, path: str, **options: Unpack[FileOptions]) -> R:
        return self._run(op="delete_file", path=path, **options)

    def list_processes(self, **options: Unpack[JobOptions]) -> R:
        """`value` lists the spawned programs."""
        return self._run(op="list_processes", **options)

    def start_interpreter(
        self, name: str, language: str = "python", *, cwd: str | None = None, **options: Unpack[JobOptions]
    ) -> R:
        """Adds an interpreter with variables of its own, for `execute(code, interpreter=name)`."""
        return self._run(op="start_interpreter", interpreter=name, language=language, cwd=cwd, **options)

    def restart_interpreter(self, name: str, **options: Unpack[JobOptions]) -> R:
        """Discards its variables. A language's own interpreter has the language's name."""
        return self._run(op="restart_interpreter", interpreter=name, **options)

    def stop_interpreter(self, name: str, **options: Unpack[JobOptions]) -> R:
        return self._run(op="stop_interpreter", interpreter=name, **options)

    def list_interpreters(self, *, concurrent: bool | None = None, **options: Unpack[JobOptions]) -> R:
        """`value` lists each `interpreter`, `language`, `cwd` and `running`."""
        return self._run(op="list_interpreters", concurrent=concurrent, **options)

    def history(self, limit: int | None = None, **options: Unpack[JobOptions]) -> R:
        """`value` lists the last results, oldest first."""
        return self._run(op="history", limit=limit, **options)

    def open(self, **options: Unpack[ChangeOptions]) -> R:
        """Creates the session now instead of on first use, restores it, or keeps it alive."""
        return self._run(op="open", **options)

    def update(self, **options: Unpack[ChangeOptions]) -> R:
        """Changes the labels or the deadline of a session that exists, without waiting for its job."""
        return self._run(op="update", **options)

    def suspend(self, **options: Unpack[JobOptions]) -> R:
        """Saves the session and frees its sandbox. The next job restores it."""
        return self._run(op="suspend", **options)

    def reset(self, *, keep_files: bool = False, **options: Unpack[JobOptions]) -> R:
        """Empties the session, and revives a lost one."""
        return self._run(op="reset", keep_files=keep_files, **options)

    def close(self, **options: Unpack[JobOptions]) -> R:
        """Destroys the session, after the jobs that were sent before."""
        return self._run(op="close", **options)
