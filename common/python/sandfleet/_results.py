"""The objects that callers get back: results, errors, artifacts and streamed output.

Fields that this version does not know stay in `raw`.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import DownloadError, error_for

Status = Literal[
    "ok",
    "error",
    "timeout",
    "out_of_memory",
    "cancelled",
    "expired",
    "rejected",
    "session_lost",
    "unavailable",
    "interrupted",
]


@dataclass(frozen=True)
class Output:
    """A piece of a running job's output."""

    stream: Literal["stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class ErrorInfo:
    name: str
    message: str
    traceback: str | None = None


def _error(raw: dict[str, Any] | None) -> ErrorInfo | None:
    return ErrorInfo(raw["name"], raw["message"], raw.get("traceback")) if raw else None


@dataclass(frozen=True)
class Artifact:
    """A file, a figure or a large field. `data` is set only for small ones: download() works for all."""

    path: str
    media_type: str
    size: int
    sha256: str | None
    uri: str | None
    error: ErrorInfo | None
    job_id: str
    url: str | None = field(repr=False)
    data: bytes | None = field(repr=False)
    cut_from: int | None = None  # The size of the whole, if this is only its start.
    executable: bool = False
    is_value: bool = False


class Result:
    """The outcome of a job. docs/using/protocol.md explains each field."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw
        self.id: str = raw["id"]
        self.session: str | None = raw.get("session")
        self.meta: dict[str, Any] | None = raw.get("meta")
        self.status: Status = raw["status"]
        self.stdout: str = raw["stdout"]
        self.stderr: str = raw["stderr"]
        self.stdout_bytes: int = raw["stdout_bytes"]
        self.stderr_bytes: int = raw["stderr_bytes"]
        self.stdout_ref = self.ref("stdout")
        self.stderr_ref = self.ref("stderr")
        self.exit_code: int | None = raw["exit_code"]
        self.execution_time: float = raw["execution_time"]
        self.repr: str | None = raw.get("repr")
        self.error = _error(raw["error"])
        self.session_state: Literal["new", "kept", "restored", "restarted"] | None = raw["session_state"]
        self.lost: list[str] = raw.get("lost") or []
        self.reached_hosts: list[str] = raw.get("reached_hosts") or []
        self.refused_hosts: list[str] = raw.get("refused_hosts") or []
        self.checkpoint_error = _error(raw.get("checkpoint_error"))
        self.interpreter_lost: bool = raw["interpreter_lost"]
        self.artifacts_omitted: int = raw.get("artifacts_omitted", 0)
        self.metrics: dict[str, Any] = raw["metrics"]
        self.ran_on: dict[str, Any] = raw["ran_on"]
        self._unfetched: dict[str, str] = {}

    def _artifact(self, raw: dict[str, Any]) -> Artifact:
        return Artifact(
            path=raw["path"],
            media_type=raw["media_type"],
            size=raw["size"],
            sha256=raw.get("sha256"),
            uri=raw.get("uri"),
            error=_error(raw.get("error")),
            job_id=self.id,
            url=raw.get("url"),
            data=None if raw.get("data") is None else base64.b64decode(raw["data"]),
            cut_from=raw.get("cut_from"),
            executable=raw.get("executable", False),
            is_value=raw.get("is_value", False),
        )

    def ref(self, name: str) -> Artifact | None:
        """The artifact that holds the whole of that field, if it was too large for the reply."""
        raw = self.raw.get(f"{name}_ref")
        return self._artifact(raw) if raw else None

    def _whole(self, name: str) -> Any:
        if name in self._unfetched:
            raise DownloadError(f"{name} was too large for the reply: {self._unfetched[name]}")
        return self.raw.get(name)

    @property
    def value(self) -> Any:
        """The last expression or the handler's result, if it is plain data."""
        return self._whole("value")

    @property
    def artifacts(self) -> list[Artifact]:
        return [self._artifact(raw) for raw in self._whole("artifacts")]

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def raise_for_status(self) -> Result:
        """Raises a JobError unless the status is `ok`. Where one fits, that is a built-in error too."""
        if not self.ok:
            raise error_for(self)
        return self

    def __repr__(self) -> str:
        shown = {"stdout": self.stdout, "stderr": self.stderr, "repr": self.repr}
        details = "".join(f" {name}={text[:60]!r}" for name, text in shown.items() if text)
        return f"<Result {self.status}{' ' + self.error.name if self.error else ''}{details}>"
