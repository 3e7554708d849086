"""Turns a template's fork, which has run nothing, into `python3 FILE`. That saves a script the interpreter's start.

The interpreter's own function runs the file, with no Python frame beneath it, and the interpreter then exits in its
usual way. So tracebacks, the recursion limit, threads, exit handlers and finalizers need no imitation.
"""

from __future__ import annotations

import builtins
import ctypes
import os
import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import methodcaller
from _signal import SIGINT, default_int_handler, signal  # type: ignore[import-not-found]
from io import TextIOWrapper

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

C_BUFFER_BYTES = 4096

# The template imports this module before it preloads any other, and so still has the interpreter's first state.
_first_modules = set([*sys.modules][: [*sys.modules].index(__package__)]) - {"__future__"}
_template_modules: set[str] = set()
_first_builtins = set(vars(builtins))
_first_path = sys.path[:]
_first_finders = sys.meta_path[1:]
_first_streams: dict[str, Any] = {name: getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
_source_loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
_first_path_stats = _source_loader.path_stats


def _exit_code(outcome: int, *_: object) -> int:
    if outcome and getattr(sys, "last_type", None) is KeyboardInterrupt:
        return 128 + int(SIGINT)
    return int(outcome != 0)


_process = ctypes.PyDLL(None)
_fopen, _malloc, _setvbuf = _process.fopen, _process.malloc, _process.setvbuf
_fopen.restype = _malloc.restype = ctypes.c_void_p
_c_streams = [ctypes.c_void_p.in_dll(_process, name) for name in ("stdin", "stdout")]
# Before 3.12, the C calls beneath the script would count towards its recursion limit.
_run_file: Any = getattr(_process, "PyRun_SimpleFileExFlags", None) if sys.version_info >= (3, 12) else None
if _run_file:
    _run_file.errcheck = _exit_code


class Handover(SystemExit):
    """The interpreter reads `code` once the kernel's frames are gone. Reading it runs the script, through C alone."""

    code = property(methodcaller("run"))
    run: Any


def note_modules() -> None:
    """Records the template's own modules. Any module that is imported after this counts as preloaded."""
    _template_modules.update(sys.modules)


def _buffer_streams() -> None:
    """Buffers the standard streams as `python3 FILE` would. The kernel runs with -u, but a script's buffered output
    must come after that of its children."""
    for descriptor, (name, first) in enumerate(_first_streams.items()):
        binary: Any = open(descriptor, "wb" if descriptor else "rb", closefd=False)
        binary.raw.name = f"<{name}>"
        stream = TextIOWrapper(binary, first.encoding, first.errors, "\n", line_buffering=name == "stderr")
        vars(stream)["mode"] = first.mode
        vars(sys)[name] = vars(sys)[f"__{name}__"] = stream
    for c_stream in _c_streams:
        _setvbuf(c_stream, ctypes.c_void_p(_malloc(C_BUFFER_BYTES)), 0, C_BUFFER_BYTES)


def _remove_kernel(name: str) -> None:
    signal(SIGINT, default_int_handler)
    os.closerange(channel.NO_STDIN, channel.OUTPUT + 1)
    _buffer_streams()
    _source_loader.path_stats = _first_path_stats
    for added in vars(builtins).keys() - _first_builtins:
        delattr(builtins, added)
    for added in sys.modules.keys() - _first_modules:
        del sys.modules[added]
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    sys.meta_path[:] = _first_finders
    sys.path[:] = _first_path if getattr(sys.flags, "safe_path", False) else [os.getcwd(), *_first_path]
    sys.path_importer_cache.clear()
    sys.argv[:] = [name]
    vars(sys).update(orig_argv=[sys.executable, name], dont_write_bytecode=bool(sys.flags.dont_write_bytecode))


def become(name: str) -> NoReturn:
    """Starts a new interpreter instead if this one is too old or has preloaded modules, and so would differ."""
    os.environ.pop("SANDFLEET_DRIVERS", None)
    preloaded = [one for one in sys.modules.keys() - _template_modules if not one.startswith(__package__)]
    path = os.fsencode(os.path.abspath(name))
    if preloaded or not _run_file or not (file := _fopen(path, b"rbe")):
        os.execv(sys.executable, [sys.executable, name])
    _remove_kernel(name)
    handover = Handover()
    handover.run = partial(_run_file, ctypes.c_void_p(file), path, 1, None)
    raise handover
