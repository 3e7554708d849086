"""Sends a job's tool calls through the guest to the caller, and waits for their answers, on any thread."""

from __future__ import annotations

import builtins
import itertools
import select
import threading
from collections.abc import Callable
from typing import Any

from . import channel, job, plain

POLL_S = 0.02
MAX_CALL_BYTES = 512 << 10

ToolError: type[Exception] = vars(builtins)["ToolError"]

_numbers = itertools.count(1)
_reading = threading.Lock()
_waiting: dict[int, tuple[threading.Event, dict[str, Any]]] = {}


def _take_answers(current: job.Job) -> bool:
    """Reads one answer on behalf of all waiting threads. Returns False if another thread is already reading.
    kernel._on_interrupt() looks for this function's name on the stack."""
    if not _reading.acquire(blocking=False):
        return False
    try:
        if current.running and (channel.has_message() or select.select([channel.INPUT], [], [], POLL_S)[0]):
            message = channel.receive()
            waiter = _waiting.get(int(message.get("call") or 0))
            if waiter:
                waiter[1].update(message)
                waiter[0].set()
    finally:
        _reading.release()
    return True


def _stop_reading() -> None:
    """Runs at the end of the job. Waits for any thread that is reading the channel, so that the main loop can have
    it."""
    with _reading:
        pass


def _ask(**fields: object) -> dict[str, Any]:
    current, call = job.current, next(_numbers)
    if channel.in_forked_child():
        raise ToolError("only the cell's own process can make this call; use threads")
    if _stop_reading not in current.cleanups:
        current.cleanups.append(_stop_reading)
    answered, answer = _waiting[call] = (threading.Event(), {})
    try:
        if current.running:
            channel.send(channel.line_of(type="tool_call", count=current.request["count"], call=call, **fields))
        while not answered.is_set():
            current.check_interrupt()
            if current.interrupted or not current.running:
                raise ToolError("the job ended before the answer came")
            if not _take_answers(current):
                answered.wait(POLL_S)
    finally:
        del _waiting[call]
    return answer


def _tool(name: str) -> Callable[..., object]:
    def tool(*args: object, **kwargs: object) -> object:
        if name not in (job.current.request.get("tools") or ()):
            raise ToolError(f"{name} is not among this job's tools")
        try:
            plain.encode([args, kwargs], MAX_CALL_BYTES)
        except plain.NotPlain as reason:
            raise TypeError(f"the arguments of {name}() must be plain data, but hold {reason}") from None
        answer = _ask(name=name, args=args, kwargs=kwargs)
        error = answer.get("error")
        if error is not None:
            raise ToolError(error.get("message", error) if isinstance(error, dict) else error)
        return answer.get("value")

    tool.__name__ = tool.__qualname__ = name
    return tool


def offer_tools(current: job.Job, namespace: dict[str, Any]) -> None:
    tools = {name: _tool(name) for name in current.request["tools"]}
    hidden = {name: namespace[name] for name in tools if name in namespace}

    def withdraw() -> None:
        for name, tool in tools.items():
            if namespace.get(name) is tool:
                del namespace[name]
                if name in hidden:
                    namespace[name] = hidden[name]

    current.cleanups.append(withdraw)
    namespace.update(tools)
