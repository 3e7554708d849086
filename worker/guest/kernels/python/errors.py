"""Formats the traceback of a cell's exception for the reply's `error`, with none of the kernel's frames in it."""

from __future__ import annotations

import traceback

from . import cell

FOLDER = __file__.rpartition("/")[0] + "/"


def _hide_kernel(report: traceback.TracebackException) -> None:
    pending = [report]
    while pending:
        one = pending.pop()
        frames = [
            frame for frame in one.stack if not frame.filename.startswith((FOLDER, "<frozen importlib._bootstrap"))
        ]
        if one is report:
            # Whatever lies above the first cell, such as the event loop, was called by the kernel.
            first = next((n for n, frame in enumerate(frames) if frame.filename in cell.sources), len(frames))
            del frames[:first]
        one.stack[:] = frames
        pending.extend(linked for linked in (one.__cause__, one.__context__) if linked)
        pending.extend(getattr(one, "exceptions", None) or ())


def format_traceback(error: BaseException) -> str:
    cell.publish_sources()
    report = traceback.TracebackException(type(error), error, error.__traceback__)
    _hide_kernel(report)
    return "".join(report.format())
