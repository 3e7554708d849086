"""Saves the cells' variables and the process's settings to a file, and loads them in a fresh kernel.

The file is HEADER, a pickle for each variable, a pickled index, and the index's offset in 8 bytes. The variables'
pickles share one memo, so that two names for one object are still that when they come back. The parts of
process_state.py follow the variables and have their own list in the index, so a release that lacks them reads the rest.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import os
import pickle
import sys
import time
from io import BufferedReader, FileIO
from types import FunctionType, ModuleType

from . import cell, job, process_state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any, BinaryIO

HEADER = b"sandfleet python 1\n"
PROTOCOL = 5
MAX_LOST = 1000
RECURSION_LIMIT = 10_000  # Lets a linked list have some thousands of nodes, and fits the C stack.
NOT_VARIABLES = {*vars(ModuleType("")), "__builtins__", "__warningregistry__", "__annotate__"}
RANDOM_STATES = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}

# Pickle would copy these dictionaries, so they are put in its memo first: vars(import_module(name)), memoized.
SHARED = (job.namespace, vars(builtins))
PRELUDE = b"\x80\x05%sN." % b"".join(
    b"cbuiltins\nvars\ncimportlib\nimport_module\nV%s\n\x85R\x85R\x940" % name for name in (b"__main__", b"builtins")
)


class Sink(FileIO):
    """The checkpoint's file. It is unbuffered, so that a variable that fails can be truncated away. write() loops
    because pickle does not check for short writes."""

    def write(self, data: Any) -> int:
        rest = pickle.PickleBuffer(data).raw()
        size = len(rest)
        while rest:
            rest = rest[super().write(rest) :]
        return size


def _job_folders() -> list[str]:
    return list(getattr(sys.modules.get(f"{__package__}.environment"), "set_aside", ()))


@contextlib.contextmanager
def _importing_from(folders: list[str]) -> Iterator[None]:
    """Variables may hold what earlier jobs imported through their PYTHONPATH."""
    with contextlib.ExitStack() as stack:
        if folders:
            from . import environment

            stack.callback(environment.add_folders(folders))
        yield


def _read_settings() -> dict[str, Any]:
    """The process's settings. Paths and environment variables are saved only as changes since the kernel started,
    because the next sandbox may start with different ones."""
    path, environment, folder = (job.initial[name] for name in ("path", "environment", "folder"))
    settings: dict[str, Any] = {
        "path_added": [(at, str(entry)) for at, entry in enumerate(sys.path) if entry not in path],
        "path_removed": [entry for entry in path if entry not in sys.path],
        "environment_set": {name: value for name, value in os.environ.items() if environment.get(name) != value},
        "environment_removed": [name for name in environment if name not in os.environ],
        "future_annotations": bool(cell.flags & cell.FUTURE_FLAGS),
        "recursion_limit": sys.getrecursionlimit(),
        "magics": f"{__package__}.magics" in sys.modules,
        "ipython": bool(job.ipython),
        "job_folders": _job_folders(),
        "random": {},
    }
    with contextlib.suppress(OSError):  # It may have been removed.
        if os.getcwd() != folder:
            settings["folder"] = os.getcwd()
    for name, (getter, _) in RANDOM_STATES.items():
        with contextlib.suppress(Exception):
            settings["random"][name] = pickle.dumps(getattr(sys.modules[name], getter)(), PROTOCOL)
    return settings


def _apply_settings(settings: dict[str, Any]) -> None:
    sys.path[:] = [entry for entry in sys.path if entry not in settings["path_removed"]]
    for at, entry in settings["path_added"]:
        if entry not in sys.path:
            sys.path.insert(at, entry)
    os.environ.update(settings["environment_set"])
    for name in settings["environment_removed"]:
        os.environ.pop(name, None)
    time.tzset()
    with contextlib.suppress(OSError):
        os.chdir(settings.get("folder", "."))
    sys.setrecursionlimit(settings["recursion_limit"])
    if settings["future_annotations"]:
        cell.flags |= cell.FUTURE_FLAGS
    if settings["magics"]:
        from . import magics

        magics.install()
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    job.run_package_hooks()
    if settings.get("ipython") and job.has_ipython():  # Functions with a magic in them call get_ipython().
        with contextlib.suppress(Exception):
            job.start_ipython()


def _restore_random(states: dict[str, bytes]) -> None:
    for name, state in states.items():
        with contextlib.suppress(Exception):
            getattr(importlib.import_module(name), RANDOM_STATES[name][1])(pickle.loads(state))


def _rank(variable: tuple[str, object]) -> int:
    """An object's __setstate__ or __hash__ may use modules, definitions and constants, so those load first."""
    kinds: tuple[Any, ...] = (ModuleType, (FunctionType, type), (int, float, str))
    return next((rank for rank, kind in enumerate(kinds) if issubclass(type(variable[1]), kind)), len(kinds))


def in_loading_order(variables: dict[str, object]) -> list[tuple[str, object]]:
    return sorted(variables.items(), key=_rank)


def read_namespace() -> dict[str, object]:
    return {name: value for name, value in job.namespace.copy().items() if type(name) is str and _is_variable(name)}


def _is_variable(name: str) -> bool:
    return name not in NOT_VARIABLES and not (name == "_dh" and job.ipython)


def write_variables(file: Any, variables: Iterable[tuple[str, object]], used: set[str] | None = None) -> list[str]:
    """Returns the names written. Adds to `used` the global names in the code that it writes."""
    from . import reducers  # A restore does without it.

    written = []
    file.write(PRELUDE)
    pickler = reducers.Pickler(file, PROTOCOL, used)
    pickler.memo = {id(shared): (number, shared) for number, shared in enumerate(SHARED)}
    for name, value in variables:
        start, wrapper = file.tell(), [value]
        try:
            pickler.dump(wrapper)
            written.append(name)
        except BaseException:  # An interrupt too: it gives up this variable alone.
            # The failed pickle is cut from the file, so drop its memo entries, which begin with the wrapper's.
            memo = pickler.memo.copy()
            first = memo.get(id(wrapper), (len(memo),))[0]
            pickler = reducers.Pickler(file, PROTOCOL, used)
            pickler.memo = {key: entry for key, entry in memo.items() if entry[0] < first}
            file.truncate(file.seek(start))
    return written


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(RECURSION_LIMIT)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def save(path: str) -> list[str]:
    variables, parts, settings = read_namespace(), process_state.read(), _read_settings()
    with Sink(path, "w") as file, _deep_recursion(), _importing_from(settings["job_folders"]):
        file.write(HEADER)
        written = write_variables(file, [*in_loading_order(variables), *parts.items()])
        index_at = file.tell()
        index = {"names": list(variables), "written": [name for name in written if name not in parts]}
        more = {"parts": list(parts), "parts_written": [name for name in written if name in parts]}
        file.write(pickle.dumps({**index, **more, "settings": settings}, PROTOCOL) + index_at.to_bytes(8, "big"))
    return list({*variables, *parts} - set(written))


def _read_index(file: BinaryIO) -> dict[str, Any]:
    if file.read(len(HEADER)) != HEADER:
        raise ValueError("not a checkpoint of this version")
    end = file.seek(-8, os.SEEK_END)
    index_at = int.from_bytes(file.read(8), "big")
    if not len(HEADER + PRELUDE) <= index_at < end:
        raise ValueError("the checkpoint is cut short")
    file.seek(index_at)
    index: dict[str, Any] = pickle.load(file)
    return index


def _read_at_once(file: BinaryIO, names: list[str]) -> bool:
    """Loads the variables with the fast C unpickler. That cannot skip a failure, so any failure loads none of them."""
    unpickler = pickle.Unpickler(file)
    try:
        unpickler.load()
        for name in names:
            job.namespace[name] = unpickler.load()[0]
    except BaseException:
        for name in names:
            job.namespace.pop(name, None)
        return False
    return True


def read_variables(file: BinaryIO, names: list[str]) -> None:
    """Puts the variables that can be loaded into the cells' namespace."""
    start = file.tell()
    if not _read_at_once(file, names):
        from . import salvage

        gc.collect()
        file.seek(start)
        salvage.read_variables(file, names, job.namespace)


def load(path: str) -> list[str]:
    with BufferedReader(FileIO(path)) as file:
        index = _read_index(file)
        _apply_settings(index["settings"])
        file.seek(len(HEADER))
        with _importing_from(index["settings"].get("job_folders", [])):
            read_variables(file, index["written"] + index.get("parts_written", []))
    _restore_random(index["settings"]["random"])
    lost = [name for name in index["names"] if name not in job.namespace]
    for name in index.get("parts", ()):
        try:
            process_state.restore(name, job.namespace.pop(name))
        except Exception:
            lost.append(name)
    for name in index["names"]:  # Restore the order in which the variables were defined.
        if name in job.namespace:
            job.namespace[name] = job.namespace.pop(name)
    return lost


def handle(request: dict[str, Any]) -> list[str]:
    """Runs a `save` or a `load`, and returns the answer's `lost` list."""
    work, failure = (save, "SaveFailed") if request["type"] == "save" else (load, "LoadFailed")
    collects = gc.isenabled()
    gc.disable()  # Creating many long-lived objects would trigger the collector again and again.
    try:
        lost = sorted(map(job.shortened_name, work(request["path"])))
    except BaseException as error:
        raise job.NamedError(failure, f"{type(error).__name__}: {error}") from None
    finally:
        if collects:
            gc.enable()
    return lost if len(lost) <= MAX_LOST else [*lost[: MAX_LOST - 1], f"... and {len(lost) - MAX_LOST + 1} more"]
