"""`allowed_imports` and `filesystem: false`: guard rails on a cell's own code. The sandbox is the isolation."""

from __future__ import annotations

import builtins
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from . import cell

FOLDER = __file__.rpartition("/")[0] + "/"
READS = {"open", "os.listdir", "os.scandir"}
CHANGES = {
    *(f"os.{name}" for name in ("chdir", "chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink")),
    *(f"os.{name}" for name in ("truncate", "utime", "setxattr", "removexattr", "system", "exec", "posix_spawn")),
    "subprocess.Popen",
    "sqlite3.connect",
}
NOT_FILES = {"/dev/null", "/dev/urandom", ":memory:"}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _is_cell(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename == "<string>":  # exec() and eval() act for their caller.
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename in cell.sources


def limit_imports(allowed: Sequence[str]) -> None:
    plain_import, plain_import_module = builtins.__import__, importlib.import_module
    prefixes = tuple(f"{name}." for name in (*allowed, "__future__"))

    def check(name: str, members: Sequence[str] | None = None) -> None:
        if not all(f"{name}.{member}.".startswith(prefixes) for member in members or [""]):
            raise ImportError(f"import of {name!r} is not allowed; allowed_imports is {list(allowed)}", name=name)

    def guarded_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # C code, such as datetime.strptime(), imports under its caller's frame. It passes an empty list.
        if not (fromlist == [] and globals is not None) and _is_cell(sys._getframe(1)):
            check(name, fromlist)
        return plain_import(name, globals, locals, fromlist, level)

    def guarded_import_module(name: str, package: str | None = None) -> ModuleType:
        if _is_cell(sys._getframe(1)):
            check(f"{package}{name}" if name.startswith(".") else name)
        return plain_import_module(name, package)

    builtins.__import__ = guarded_import
    importlib.import_module = guarded_import_module


def _acts_for_cell(frame: FrameType | None) -> bool:
    """Whether the call comes from a cell's code, rather than from an import or from the kernel. A stack that shows none
    of the three belongs to a thread that a cell started."""
    while frame:
        filename = frame.f_code.co_filename
        if filename in cell.sources:
            return True
        if filename.startswith((FOLDER, "<frozen importlib")):
            return False
        frame = frame.f_back
    return True


def deny_files(library_folders: Sequence[str]) -> None:
    """Libraries may still read their own data: fonts, time zones, templates."""
    readable = tuple(os.path.realpath(folder) + "/" for folder in (*library_folders, "/usr/share"))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in READS and event not in CHANGES:
            return
        target = "." if arguments[0] is None else arguments[0]
        frame = sys._getframe().f_back
        if isinstance(target, int) or not _acts_for_cell(frame):
            return
        path = os.fsdecode(target)
        reads = event in READS and not (event == "open" and arguments[2] & WRITE_FLAGS)
        if path in NOT_FILES or (reads and not _is_cell(frame) and (os.path.realpath(path) + "/").startswith(readable)):
            return
        raise PermissionError(errno.EACCES, "this session has filesystem: false", path)

    sys.addaudithook(audit)


def enforce(options: dict[str, Any], library_folders: Sequence[str]) -> None:
    if options.get("allowed_imports") is not None:
        limit_imports(options["allowed_imports"])
    if options.get("filesystem") is False:
        deny_files(library_folders)
