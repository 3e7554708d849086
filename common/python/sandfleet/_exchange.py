"""The state of one job: its events, its tool calls and its result.

The blocking and asyncio clients both use it, and add only their own way of waiting.
"""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ._encoding import make_job, new_name, plain
from ._errors import SandfleetError
from ._results import Output, Result
from ._transport import Call, Reply, Transport

STREAMS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
REPLY_TEXT_MAX = 64 * 1024
OPEN_CALLS_MAX = 64


@dataclass
class ToolCall:
    name: str
    call: str
    run: Callable[[], Any]


class Exchange:
    """Replies go to `post`, on a transport's thread. Whoever waits for the job hands each back to take()."""

    def __init__(
        self,
        transport: Transport,
        fields: Mapping[str, Any],
        post: Callable[[Reply], None],
        ended: Callable[[Exchange, Reply], None],
    ) -> None:
        self.transport = transport
        self._job, self._tools = make_job({"reply_to": transport.reply_to, **fields})
        self.id: str = self._job["id"]
        self.finished = False  # As soon as the end has come, whether or not it has been taken.
        self.outcome: Result | SandfleetError | None = None
        self.output: collections.deque[Output] = collections.deque()
        self._post, self._ended = post, ended
        self._may_flip = False
        self._seq = 0
        self._streamed = dict.fromkeys(STREAMS, "")
        self._called: set[str] = set()
        self._answers: dict[str, dict[str, Any]] = {}

    def start(self, continues: bool | None) -> None:
        """`continues` is None for a job that does not wait in its session's queue."""
        if continues is not None and "session" in self._job and "continues" not in self._job:
            self._job["continues"] = continues or None
            self._may_flip = True
        self.transport.send(Call(self._job, self._deliver))

    def _deliver(self, reply: Reply) -> None:
        if isinstance(reply, dict) and reply["type"] != "result":
            self._post(reply)
        elif isinstance(reply, dict) and self._may_flip and _is_conflict(reply):
            # `continues` is part of a job's hash, and the id's first sender may have set it differently. Retry once
            # with it flipped.
            self._may_flip = False
            self._job["continues"] = not self._job["continues"] or None
            self.transport.send(Call(self._job, self._deliver))
        else:
            self.finished = True
            self._ended(self, reply)
            self._post(reply)

    def take(self, reply: Reply) -> ToolCall | None:
        """Sets `output` and `outcome`, or returns a call for answer()."""
        if isinstance(reply, SandfleetError):
            self.outcome = reply
        elif reply["type"] == "result":
            self.outcome = Result(reply)
            self._add_missed_output(reply)
        elif reply["type"] == "tool_call":
            return self._take_call(reply)
        elif reply["type"] == "pulling":
            logging.getLogger("sandfleet").info("job %s waits for the image %r to be pulled", self.id, reply["image"])
        elif reply["type"] in STREAMS and reply["seq"] > self._seq:
            self._seq = reply["seq"]
            self.output.append(Output(reply["type"], reply["text"]))
            if len(self._streamed[reply["type"]]) <= REPLY_TEXT_MAX:
                self._streamed[reply["type"]] += reply["text"]
        return None

    def _add_missed_output(self, result: dict[str, Any]) -> None:
        """Adds the output that the result has but no event brought. Events can be lost, and a repeated id gets none."""
        for stream in STREAMS:
            seen, whole = self._streamed[stream], result[stream]
            if whole != seen and whole.startswith(seen):
                self.output.append(Output(stream, whole[len(seen) :]))

    def _take_call(self, event: dict[str, Any]) -> ToolCall | None:
        name, call = event["name"], event["call"]
        if self.finished or name not in self._tools:
            return None
        if call not in self._called:
            self._called.add(call)
            return ToolCall(name, call, functools.partial(self._tools[name], *event["args"], **event["kwargs"]))
        if call in self._answers:  # The worker repeats a call until an answer reaches it.
            self._send_answer(call, self._answers[call])
        return None

    def answer(self, tool: ToolCall, value: Any) -> None:
        self._send_answer(tool.call, {"value": plain(value, f"the result of {tool.name}")})

    def refuse(self, tool: ToolCall, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}"[:8000]
        self._send_answer(tool.call, {"error": text.encode(errors="replace").decode()})

    def _send_answer(self, call: str, answer: dict[str, Any]) -> None:
        def acknowledged(reply: Reply) -> None:
            if isinstance(reply, dict) and reply.get("status") == "rejected" and "value" in answer:
                self._control({"op": "tool_result", "call": call, "error": reply["error"]["message"]})

        self._control({"op": "tool_result", "call": call, **answer}, acknowledged)
        self._answers[call] = answer
        if len(self._answers) > OPEN_CALLS_MAX:
            del self._answers[next(iter(self._answers))]

    def _control(self, fields: dict[str, Any], deliver: Callable[[Reply], None] = lambda reply: None) -> None:
        job = {"id": new_name(), "target": self.id, "user": self._job.get("user"), **fields}
        self.transport.send(Call({**job, "reply_to": self.transport.reply_to}, deliver))

    def cancel(self) -> None:
        if not self.finished:
            self._control({"op": "cancel"})

    def result(self) -> Result:
        if isinstance(self.outcome, Result):
            return self.outcome
        assert self.outcome
        raise self.outcome


def _is_conflict(result: dict[str, Any]) -> bool:
    return bool(result["status"] == "rejected" and result["error"]["name"] == "IdConflict")
