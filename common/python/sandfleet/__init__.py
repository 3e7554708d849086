"""Runs code in stateful sandboxes on a sandfleet, over Kafka or its HTTP gateway."""

from ._asyncio import AsyncClient, AsyncJob, AsyncProcess, AsyncSession, AsyncWatch
from ._blocking import Client, Job, Process, Session, Watch
from ._errors import (
    DownloadError,
    GatewayError,
    JobError,
    JobFileNotFound,
    JobImportError,
    JobOutOfMemory,
    JobPermissionError,
    JobTimeout,
    NoWorker,
    SandfleetError,
    SessionLost,
    Unreachable,
)
from ._process import ProcessOutput
from ._results import Artifact, ErrorInfo, Output, Result

__version__ = "0.2.0"
__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncJob",
    "AsyncProcess",
    "AsyncSession",
    "AsyncWatch",
    "Client",
    "DownloadError",
    "ErrorInfo",
    "GatewayError",
    "Job",
    "JobError",
    "JobFileNotFound",
    "JobImportError",
    "JobOutOfMemory",
    "JobPermissionError",
    "JobTimeout",
    "NoWorker",
    "Output",
    "Process",
    "ProcessOutput",
    "Result",
    "SandfleetError",
    "Session",
    "SessionLost",
    "Unreachable",
    "Watch",
]
