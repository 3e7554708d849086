"""Top-level `await`. One event loop serves the session, but turns only while a cell awaits, so that other cells
can call asyncio.run()."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import warnings
from collections.abc import Awaitable
from types import CodeType
from typing import Any

from . import cell, job

CLEANUP_S = 0.2
RUN_A_LOOP = ("run", "run_until_complete", "run_forever")

_loop: asyncio.AbstractEventLoop | None = None


async def _outcome(
    awaitable: Awaitable[object], context: dict[contextvars.ContextVar[Any], object]
) -> tuple[object, BaseException | None]:
    """Returns (value, error) instead of raising, because SystemExit or KeyboardInterrupt escaping from a task would
    leave the loop half stopped."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error
    finally:
        context.update(contextvars.copy_context())


def _make_current() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    asyncio.set_event_loop(_loop)
    return _loop


def offer_loop() -> None:
    """Makes sure that there is a current event loop. An object that a cell creates outside the loop, such as a
    gather(), must belong to the loop that will await it. An earlier cell may have left no loop, by calling
    asyncio.run() or by closing it."""
    global _loop
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (current := asyncio.get_event_loop()).is_closed():
            _loop = current if _loop is None or _loop.is_closed() else _loop
            return
    _make_current()


def starts_task(pieces: list[CodeType]) -> bool:
    """Whether a cell with no `await` seems to create a task for a later cell, and so must run in the loop anyway."""
    names = {name for piece in pieces for name in piece.co_names}
    return not job.current.last and {"asyncio", "create_task"} <= names and names.isdisjoint(RUN_A_LOOP)


def wait(awaitable: Awaitable[object]) -> object:
    loop = _make_current()
    earlier = asyncio.all_tasks(loop)
    context: dict[contextvars.ContextVar[Any], object] = {}
    task = loop.create_task(_outcome(awaitable, context))
    try:
        value, error = loop.run_until_complete(task)
    except BaseException as stop:
        value, error = None, stop
    if not task.done() or isinstance(error, KeyboardInterrupt):
        # Left alone, an interrupted cell would go on during the next one that awaits.
        unfinished = asyncio.all_tasks(loop) - earlier
        for one in unfinished:
            one.cancel()
        if unfinished:
            with contextlib.suppress(RuntimeError):
                loop.run_until_complete(asyncio.wait(unfinished, timeout=CLEANUP_S))
    for variable, setting in context.items():  # Copy back the task's context variables, such as the decimal context.
        variable.set(setting)
    if error is not None:
        raise error
    return value


def run(pieces: list[CodeType], namespace: dict[str, Any]) -> object:
    """The whole cell runs in the loop, since a line before its first `await` may create a task."""
    value, raised = None, None

    async def run_pieces() -> None:
        nonlocal value, raised
        try:
            for piece in pieces:
                value = eval(piece, namespace)
                if piece.co_flags & cell.COROUTINE:
                    value = await value
        except StopIteration as error:  # A coroutine would turn it into a RuntimeError.
            raised = error

    wait(run_pieces())
    if raised:
        raise raised
    if job.current.last and asyncio.all_tasks(_loop):
        wait(asyncio.sleep(0))  # Lets the tasks that the cell has cancelled finish.
    if (job.current.last or not cell.awaits(pieces)) and asyncio.all_tasks(_loop):
        job.warn("Tasks run only while a cell awaits. Await them to get their output.")
    return value
