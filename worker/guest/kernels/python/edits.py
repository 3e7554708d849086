"""Says on stderr that an imported module's file has changed, since Python goes on using the code that it loaded."""

from __future__ import annotations

import os
import sys
from types import FunctionType

from . import job

MAX_WATCHED = 1000


class Source:
    def __init__(self, path: str) -> None:
        self.path = path
        self.version = self._read_version()
        self.loaded = self.present = self.reported = self._read_hash()

    def _read_version(self) -> tuple[int, ...]:
        status = os.stat(self.path)
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _read_hash(self) -> int:
        with open(self.path, "rb") as file:
            return hash(file.read())

    def has_changed(self) -> bool:
        """Compares contents and not just times, because clients often send the same files again with each job."""
        if (version := self._read_version()) != self.version and os.path.isfile(self.path):
            self.version, self.present = version, self._read_hash()
        return self.present != self.loaded


_sources: dict[str, Source] = {}  # By module name.


def watch(name: str, path: str) -> None:
    """Called as a module is loaded or reloaded."""
    if name in _sources or len(_sources) < MAX_WATCHED:
        _sources[name] = Source(path)


def _home_of(value: object) -> object:
    return (value if issubclass(type(value), (type, FunctionType)) else type(value)).__module__


def _is_used(name: str) -> bool:
    """Whether the cell names the module, or a variable that came from it."""
    import re

    words = set(re.findall(r"\w+", job.current.request.get("code", "")))
    return name.rpartition(".")[2] in words or any(_home_of(job.namespace.get(word)) == name for word in words)


def _report() -> None:
    """Warns once for each change to a module's file, and again after each cell that uses the module."""
    for name, source in [*_sources.items()]:
        try:
            if name not in sys.modules or not source.has_changed():
                continue
        except OSError:  # It is gone, so there is nothing to load.
            continue
        is_new, source.reported = source.present != source.reported, source.present
        cure = f"To load it again, run importlib.reload({name}), and then repeat any `from {name} import`."
        if job.ipython and job.ipython.schedule_reload(name):
            source.loaded, cure = source.present, "%autoreload will load it before the next cell."
            if is_new:
                continue
        if is_new or _is_used(name):
            job.warn(f"{source.path} has changed since it was imported, and the old code is still in use. {cure}")


job.after_cell.append(_report)
