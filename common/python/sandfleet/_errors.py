"""The package's exceptions.

Transports raise Unreachable and its kin when no result comes. Result.raise_for_status() raises a JobError.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._results import Result


class SandfleetError(Exception):
    """The base of this package's errors."""


class Unreachable(SandfleetError, ConnectionError):
    """No result came, and if it was `sent` the job may still run. Sending it again under `job_id` is safe."""

    job_id: str | None = None
    sent = True


class NoWorker(Unreachable):
    """The queue can be reached, but no worker reads it."""


class GatewayError(SandfleetError):
    """The gateway refused the request, with this HTTP `status` and error `name`."""

    status = 0
    name = ""


class DownloadError(SandfleetError):
    """An artifact could not be fetched, or came with the wrong bytes."""


class JobError(SandfleetError):
    """A result whose status is not `ok`."""

    def __init__(self, result: Result) -> None:
        error = result.error
        cause = f": {error.name}: {error.message}" if error else ""
        traceback = f"\n\n{error.traceback.rstrip()}" if error and error.traceback else ""
        super().__init__(f"{result.status}{cause}{traceback}")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


class JobTimeout(JobError, TimeoutError):
    """The job ran out of time, or expired before it started."""


class JobOutOfMemory(JobError, MemoryError):
    """The job ran out of memory."""


class JobImportError(JobError, ImportError):
    """The code imported a module that is missing or not allowed."""


class JobPermissionError(JobError, PermissionError):
    """The job, or its code, did something that is not allowed."""


class JobFileNotFound(JobError, FileNotFoundError):
    """The job, or its code, named a file that does not exist."""


class SessionLost(JobError):
    """The session's state is gone. reset() starts it afresh."""


_BY_STATUS: dict[str, type[JobError]] = {
    "timeout": JobTimeout,
    "expired": JobTimeout,
    "out_of_memory": JobOutOfMemory,
    "session_lost": SessionLost,
}
_BY_NAME: dict[str, type[JobError]] = {
    "TimeoutError": JobTimeout,
    "ImportError": JobImportError,
    "ModuleNotFoundError": JobImportError,
    "PermissionError": JobPermissionError,
    "NotAllowed": JobPermissionError,
    "PackageNotFound": JobImportError,
    "WrongUser": JobPermissionError,
    "FileNotFound": JobFileNotFound,
    "FileNotFoundError": JobFileNotFound,
}


def error_for(result: Result) -> JobError:
    kind = _BY_STATUS.get(result.status) or _BY_NAME.get(result.error.name if result.error else "", JobError)
    return kind(result)
