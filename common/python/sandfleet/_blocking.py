"""The blocking client. Threads may share a client and its sessions; one thread waits for a job."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import queue
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import _downloads, _transfers
from ._encoding import new_name
from ._exchange import ToolCall
from ._ops import EntryOptions, FileOptions, JobOptions, Ops, SessionOps, SpawnOptions, TransferOptions, listed
from ._process import Plan, ProcessOutput, ProcessPlans, T, terminal_size
from ._results import Artifact, Output, Result
from ._scope import ClientOptions, Connection, Scope, SessionOptions
from ._transport import Reply

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Job:
    """A job that has been sent. Its tools run in the thread that waits. Leaving its `with` block cancels it."""

    def __init__(self, scope: Scope, fields: dict[str, Any]) -> None:
        self._scope = scope
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._exchange = scope.start(fields, self._replies.put)
        self.id = self._exchange.id

    def _serve(self, tool: ToolCall) -> None:
        try:
            value = tool.run()
            self._exchange.answer(tool, asyncio.run(value) if inspect.iscoroutine(value) else value)
        except BaseException as error:
            self._exchange.refuse(tool, error)
            if not isinstance(error, Exception):
                raise

    def _advance(self, deadline: float | None = None) -> None:
        try:
            reply = self._replies.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise TimeoutError(f"job {self.id} has no result yet") from None
        if tool := self._exchange.take(reply):
            self._serve(tool)

    def __iter__(self) -> Iterator[Output]:
        while self._exchange.output or not self._exchange.outcome:
            if self._exchange.output:
                yield self._exchange.output.popleft()
            else:
                self._advance()
        self._exchange.result()

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the job's result. After `timeout` seconds, raises TimeoutError and leaves the job running."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._exchange.outcome:
            self._advance(deadline)
        return _downloads.complete(self._exchange.transport, self._exchange.result())

    def cancel(self) -> None:
        """Asks the job to stop. Its result still comes."""
        self._exchange.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class _Blocking(Ops[Result, Job]):
    _scope: Scope

    def submit(self, **fields: Any) -> Job:
        return Job(self._scope, fields)

    def _run(self, **fields: Any) -> Result:
        with self.submit(**fields) as job:
            return job.result()

    def _find(self, source: Artifact | str, options: FileOptions) -> Artifact:
        if isinstance(source, Artifact):
            return source
        return self._run(op="read_file", path=source, **options).raise_for_status().artifacts[0]

    def download(self, source: Artifact | str, **options: Unpack[FileOptions]) -> bytes:
        """The bytes of an artifact, or of the session's file at that path."""
        return _downloads.read(self._scope.connection.transport, self._find(source, options))

    def save(self, source: Artifact | str, to: str | os.PathLike[str], **options: Unpack[FileOptions]) -> Path:
        """Like download(), but streams to the file `to`. If `to` is a directory, the file goes under its own path
        there."""
        return _downloads.save(self._scope.connection.transport, self._find(source, options), to)


class Process(ProcessPlans):
    """A program that runs beside its session's jobs. One thread may read it while others write."""

    def __init__(self, session: Session, name: str, stdout_offset: int, stderr_offset: int) -> None:
        super().__init__(name, stdout_offset, stderr_offset)
        self._session = session

    def _follow(self, plan: Plan[T]) -> T:
        answer: object = None
        while True:
            try:
                step = plan.send(answer)
            except StopIteration as end:
                return cast("T", end.value)
            if isinstance(step, dict):
                answer = self._session._run(**step)
            elif isinstance(step, Artifact):
                answer = self._session.download(step)
            else:
                time.sleep(step)

    def write(self, data: str | bytes, timeout: float | None = 60) -> None:
        """Adds to its input. Raises TimeoutError if its queue of input is still full after `timeout` seconds."""
        self._follow(self._write(data, timeout))

    def close_stdin(self) -> None:
        self._follow(self._act(close_stdin=True))

    def signal(self, signal: int | str = "TERM") -> None:
        self._follow(self._act(signal=signal))

    def resize(self, rows: int, columns: int) -> None:
        self._follow(self._act(terminal=terminal_size((rows, columns))))

    def read(self, timeout: float | None = 0) -> ProcessOutput:
        """The output that follows the last read. It is empty if none comes in time, or all has been read."""
        return self._follow(self._read(timeout))

    def read_until(self, text: str | bytes, timeout: float | None = 60) -> str:
        """Reads stdout up to the end of that text. After TimeoutError or EOFError, nothing counts as read."""
        return self._follow(self._read_until(text, timeout))

    def wait(self, timeout: float | None = None) -> int:
        """Returns its exit code, or raises TimeoutError. Its output can still be read."""
        return self._follow(self._wait(timeout))

    def __iter__(self) -> Iterator[ProcessOutput]:
        while not self._is_drained:
            if output := self.read(None):
                yield output


class Watch(Process):
    """The changes in a folder. It is a spawned program whose output is events."""

    def events(self, timeout: float | None = 0) -> list[dict[str, Any]]:
        """The events since the last read, each with `event` and `path`. Empty if none comes in time."""
        return self._follow(self._read_events(timeout))

    def stop(self) -> None:
        self.signal()


class Session(_Blocking, SessionOps[Result, Job]):
    """A sandbox that keeps variables and files. Its first job creates it, and leaving its `with` block closes it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.name = str(scope.name)

    def fork(self, into: int | str | Sequence[str] = 1, **options: Unpack[JobOptions]) -> list[Session]:
        """Makes that many copies, or copies with those names. Raises a JobError if it cannot."""
        copies = [Session(scope) for scope in self._scope.copies(into)]
        self._run(op="fork", into=[copy.name for copy in copies], **options).raise_for_status()
        return copies

    def spawn(
        self,
        argv: Sequence[str],
        *,
        name: str | None = None,
        terminal: tuple[int, int] | bool | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Process:
        """Starts a program, on a terminal of (rows, columns) if one is given. Raises a JobError if it cannot."""
        job = {"op": "spawn", "argv": listed(argv), "process": name, "terminal": terminal_size(terminal)}
        return self.process(self._run(**job, **options).raise_for_status().value["process"])

    def process(self, name: str, *, stdout_offset: int = 0, stderr_offset: int = 0) -> Process:
        """A handle of a program that was spawned earlier, which reads on from those offsets."""
        return Process(self, name, stdout_offset, stderr_offset)

    def watch(
        self, path: str = ".", *, name: str | None = None, recursive: bool = False, **options: Unpack[EntryOptions]
    ) -> Watch:
        """Starts to watch a folder. Raises a JobError if it cannot."""
        started = self._run(op="watch", path=path, process=name, recursive=recursive, **options).raise_for_status()
        return Watch(self, started.value["process"], 0, 0)

    def port_url(self, port: int) -> str:
        """Where the gateway forwards to that port of the sandbox. Requests need the client's API key, if it has one."""
        return self._scope.port_gateway().port_url(self.name, port)

    def port_link(self, port: int, ttl_s: int = 3600) -> str:
        """A link that opens that port in a browser, with no key, for that many seconds."""
        return self._scope.port_gateway().port_link(self.name, port, ttl_s)

    def upload(
        self, source: str | os.PathLike[str], path: str | None = None, **options: Unpack[TransferOptions]
    ) -> None:
        """Copies a local file to that path, or a folder's contents into it. By default it keeps its name."""
        _transfers.upload(functools.partial(self._run_step, options), self._scope.connection.transport, source, path)

    def save_folder(self, path: str, to: str | os.PathLike[str], **options: Unpack[TransferOptions]) -> Path:
        """Copies the contents of the session's folder into a local one, which is made if it is missing."""
        run = functools.partial(self._run_step, options)
        return _transfers.save_folder(run, self._scope.connection.transport, path, to)

    def _run_step(self, options: TransferOptions, **fields: Any) -> Result:
        if "id" in options:
            raise TypeError("a transfer takes several jobs, so it cannot have an id")
        return self._run(**options, **fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind:
            self._scope.abandon()
        else:
            self.submit(op="close").result()


class Client(_Blocking):
    """Talks to the gateway at `url`, or to Kafka's `brokers`. It connects on first use.

    With neither, it uses SANDFLEET_URL, then SANDFLEET_BROKERS, then the address of `sandfleet dev`.
    Each job that is sent on the client itself gets a sandbox of its own.
    """

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._scope = Scope(Connection(url, options))

    def session(self, name: str | None = None, **options: Unpack[SessionOptions]) -> Session:
        """The session of that name, or a new one. With `continues`, it must exist already."""
        return Session(Scope(self._scope.connection, new_name() if name is None else name, options))

    def sessions(self, labels: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """Describes the caller's sessions that have all those labels, by name. It needs a gateway."""
        return self._scope.list_sessions(labels)

    def close(self) -> None:
        """Ends the connection. Sessions live on, and so do jobs that have been sent."""
        self._scope.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
