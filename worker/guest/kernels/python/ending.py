"""Ends a job that has no session as the interpreter ends a script, but waits for LINGER_S at most."""

from __future__ import annotations

import atexit
import sys
from _thread import _count as count_threads
from time import monotonic

from . import job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LINGER_S = 1


def _finishes(work: Callable[[], object], within_s: float) -> bool:
    from threading import Thread

    helper = Thread(target=work, daemon=True)
    helper.start()
    helper.join(max(0, within_s))
    return not helper.is_alive()


def _join_threads() -> None:
    threading: Any = sys.modules["threading"]
    for finish_pools in reversed(threading._threading_atexits):
        finish_pools()
    while running := [one for one in threading.enumerate() if not one.daemon and one.ident != job.MAIN_THREAD]:
        running[0].join()


def finish() -> None:
    began_s = monotonic()
    left = None if not count_threads() or _finishes(_join_threads, LINGER_S) else "threads"
    remaining_s = LINGER_S - (monotonic() - began_s)

    # These two are atexit handlers too. end_children could wait for ever, and close_figures would close the figures
    # before they are sent.
    end_children = getattr(sys.modules.get("multiprocessing.util"), "_exit_function", None)
    close_figures = getattr(getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None), "destroy_all", None)
    for handler in filter(None, (end_children, close_figures)):
        atexit.unregister(handler)
    atexit._run_exitfuncs()

    if end_children and not _finishes(end_children, remaining_s):
        if not all(child.daemon for child in sys.modules["multiprocessing"].active_children()):
            left = left or "processes"
    if left:
        job.warn(f"The code left {left} running. Join them to get their output.")
