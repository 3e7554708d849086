"""The asyncio client. Its members are those of the blocking one."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import _downloads
from ._blocking import Session
from ._encoding import new_name
from ._exchange import ToolCall
from ._ops import EntryOptions, FileOptions, JobOptions, Ops, SessionOps, SpawnOptions, TransferOptions, listed
from ._process import Plan, ProcessOutput, ProcessPlans, T, terminal_size
from ._results import Artifact, Output, Result
from ._scope import ClientOptions, Connection, Scope, SessionOptions
from ._transport import Reply

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Pending = Coroutine[Any, Any, Result]


class AsyncJob:
    """A job that has been sent. Each call of a tool is a task, and a tool that is not `async` runs in a thread."""

    def __init__(self, scope: Scope, fields: dict[str, Any]) -> None:
        self._scope = scope
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._serving: set[asyncio.Task[None]] = set()
        self._exchange = scope.start(fields, self._post)
        self.id = self._exchange.id

    def _post(self, reply: Reply) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._take, reply)

    def _take(self, reply: Reply) -> None:
        if tool := self._exchange.take(reply):
            task = self._loop.create_task(self._serve(tool))
            self._serving.add(task)
            task.add_done_callback(self._serving.discard)
        if self._exchange.outcome:
            for task in self._serving:
                task.cancel()
        self._changed.set()

    async def _serve(self, tool: ToolCall) -> None:
        try:
            value = tool.run() if inspect.iscoroutinefunction(tool.run) else await asyncio.to_thread(tool.run)
            self._exchange.answer(tool, await value if inspect.isawaitable(value) else value)
        except Exception as error:
            self._exchange.refuse(tool, error)

    async def _advance(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def __aiter__(self) -> AsyncIterator[Output]:
        while self._exchange.output or not self._exchange.outcome:
            if self._exchange.output:
                yield self._exchange.output.popleft()
            else:
                await self._advance()
        self._exchange.result()

    async def result(self) -> Result:
        """Waits for the job's result. Cancelling this wait leaves the job running."""
        while not self._exchange.outcome:
            await self._advance()
        result = self._exchange.result()
        if _downloads.moved_fields(result):
            await asyncio.to_thread(_downloads.complete, self._exchange.transport, result)
        return result

    def cancel(self) -> None:
        """Asks the job to stop. Its result still comes."""
        self._exchange.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class _Awaiting(Ops[Pending, AsyncJob]):
    _scope: Scope

    def submit(self, **fields: Any) -> AsyncJob:
        return AsyncJob(self._scope, fields)

    async def _run(self, **fields: Any) -> Result:
        async with self.submit(**fields) as job:
            return await job.result()

    async def _find(self, source: Artifact | str, options: FileOptions) -> Artifact:
        if isinstance(source, Artifact):
            return source
        return (await self._run(op="read_file", path=source, **options)).raise_for_status().artifacts[0]

    async def download(self, source: Artifact | str, **options: Unpack[FileOptions]) -> bytes:
        """The bytes of an artifact, or of the session's file at that path."""
        artifact = await self._find(source, options)
        return await asyncio.to_thread(_downloads.read, self._scope.connection.transport, artifact)

    async def save(self, source: Artifact | str, to: str | os.PathLike[str], **options: Unpack[FileOptions]) -> Path:
        """Like download(), but streams to the file `to`. If `to` is a directory, the file goes under its own path
        there."""
        artifact = await self._find(source, options)
        return await asyncio.to_thread(_downloads.save, self._scope.connection.transport, artifact, to)


class AsyncProcess(ProcessPlans):
    """Like Process."""

    def __init__(self, session: AsyncSession, name: str, stdout_offset: int, stderr_offset: int) -> None:
        super().__init__(name, stdout_offset, stderr_offset)
        self._session = session

    async def _follow(self, plan: Plan[T]) -> T:
        answer: object = None
        while True:
            try:
                step = plan.send(answer)
            except StopIteration as end:
                return cast("T", end.value)
            if isinstance(step, dict):
                answer = await self._session._run(**step)
            elif isinstance(step, Artifact):
                answer = await self._session.download(step)
            else:
                await asyncio.sleep(step)

    async def write(self, data: str | bytes, timeout: float | None = 60) -> None:
        await self._follow(self._write(data, timeout))

    async def close_stdin(self) -> None:
        await self._follow(self._act(close_stdin=True))

    async def signal(self, signal: int | str = "TERM") -> None:
        await self._follow(self._act(signal=signal))

    async def resize(self, rows: int, columns: int) -> None:
        await self._follow(self._act(terminal=terminal_size((rows, columns))))

    async def read(self, timeout: float | None = 0) -> ProcessOutput:
        return await self._follow(self._read(timeout))

    async def read_until(self, text: str | bytes, timeout: float | None = 60) -> str:
        return await self._follow(self._read_until(text, timeout))

    async def wait(self, timeout: float | None = None) -> int:
        return await self._follow(self._wait(timeout))

    async def __aiter__(self) -> AsyncIterator[ProcessOutput]:
        while not self._is_drained:
            if output := await self.read(None):
                yield output


class AsyncWatch(AsyncProcess):
    """Like Watch."""

    async def events(self, timeout: float | None = 0) -> list[dict[str, Any]]:
        return await self._follow(self._read_events(timeout))

    async def stop(self) -> None:
        await self.signal()


class AsyncSession(_Awaiting, SessionOps[Pending, AsyncJob]):
    """Like Session."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.name = str(scope.name)

    async def fork(self, into: int | str | Sequence[str] = 1, **options: Unpack[JobOptions]) -> list[AsyncSession]:
        """Makes that many copies, or copies with those names. Raises a JobError if it cannot."""
        copies = [AsyncSession(scope) for scope in self._scope.copies(into)]
        (await self._run(op="fork", into=[copy.name for copy in copies], **options)).raise_for_status()
        return copies

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        name: str | None = None,
        terminal: tuple[int, int] | bool | None = None,
        **options: Unpack[SpawnOptions],
    ) -> AsyncProcess:
        job = {"op": "spawn", "argv": listed(argv), "process": name, "terminal": terminal_size(terminal)}
        return self.process((await self._run(**job, **options)).raise_for_status().value["process"])

    def process(self, name: str, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncProcess:
        return AsyncProcess(self, name, stdout_offset, stderr_offset)

    async def watch(
        self, path: str = ".", *, name: str | None = None, recursive: bool = False, **options: Unpack[EntryOptions]
    ) -> AsyncWatch:
        started = await self._run(op="watch", path=path, process=name, recursive=recursive, **options)
        return AsyncWatch(self, started.raise_for_status().value["process"], 0, 0)

    def port_url(self, port: int) -> str:
        return self._scope.port_gateway().port_url(self.name, port)

    async def port_link(self, port: int, ttl_s: int = 3600) -> str:
        return await asyncio.to_thread(self._scope.port_gateway().port_link, self.name, port, ttl_s)

    async def upload(
        self, source: str | os.PathLike[str], path: str | None = None, **options: Unpack[TransferOptions]
    ) -> None:
        await asyncio.to_thread(Session(self._scope).upload, source, path, **options)

    async def save_folder(self, path: str, to: str | os.PathLike[str], **options: Unpack[TransferOptions]) -> Path:
        return await asyncio.to_thread(Session(self._scope).save_folder, path, to, **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind:
            self._scope.abandon()
        else:
            await self.submit(op="close").result()


class AsyncClient(_Awaiting):
    """Like Client. Cancelling a task that awaits an op cancels its job."""

    def __init__(self, url: str | None = None, **options: Unpack[ClientOptions]) -> None:
        self._scope = Scope(Connection(url, options))

    def session(self, name: str | None = None, **options: Unpack[SessionOptions]) -> AsyncSession:
        """The session of that name, or a new one. With `continues`, it must exist already."""
        return AsyncSession(Scope(self._scope.connection, new_name() if name is None else name, options))

    async def sessions(self, labels: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self._scope.list_sessions, labels)

    async def close(self) -> None:
        """Ends the connection. Sessions live on, and so do jobs that have been sent."""
        await asyncio.to_thread(self._scope.connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
