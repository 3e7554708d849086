"""The interface that the Kafka and gateway transports implement, and the Call that they carry.

Each transport does its waiting on threads of its own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, Protocol, Union

from ._encoding import encode
from ._errors import SandfleetError, Unreachable
from ._results import Artifact

CLOSE_WAIT_S = 2.0  # For cancels and closes that nobody waits for.
SIGNAL_OPS = ("cancel", "tool_result")  # They are messages to another job, and belong to no session.
CONCURRENT_OPS = ("process", "list_processes", "update")

Reply = Union[dict[str, Any], SandfleetError]


def is_concurrent(job: Mapping[str, Any]) -> bool:
    """Whether the job runs beside its session's current job, instead of waiting for it."""
    return job.get("op") in CONCURRENT_OPS or job.get("concurrent") is True


class Call:
    """One job on its way. `deliver` gets any events, and then either the result or an error. It must not block."""

    def __init__(self, job: Mapping[str, Any], deliver: Callable[[Reply], None]) -> None:
        self.id: str = job["id"]
        self.signal = job.get("op") in SIGNAL_OPS
        self.concurrent = is_concurrent(job)
        self.topic = "control" if self.signal or self.concurrent else "jobs"
        self.session: str | None = None if self.signal else job.get("session")
        self.brief = self.signal or job.get("op") == "close"
        self.has_events = bool(job.get("stream") or job.get("tools"))
        self.record = encode(job)
        self.tools_hash = hashlib.sha256(self.record).hexdigest().encode() if job.get("tools") else None
        self.deliver = deliver
        self.sent = False

    def fail(self, reason: str, kind: type[Unreachable] = Unreachable) -> None:
        error = kind(f"{reason}; job {self.id} {'may still run' if self.sent else 'was not sent'}")
        error.job_id, error.sent = self.id, self.sent
        self.deliver(error)


class Transport(Protocol):
    reply_to: str | None

    def send(self, call: Call) -> None:
        """Returns at once. A session's calls reach it in this order, unless they are concurrent."""

    def open_artifact(self, artifact: Artifact) -> AbstractContextManager[IO[bytes]]: ...

    def close(self) -> None:
        """Fails the calls that are left."""
