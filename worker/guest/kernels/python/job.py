"""The state of the current job, and what all of a session's jobs share. kernel.py makes a Job for each request, and
the other modules add their part of the answer to it."""

from __future__ import annotations

import sys
from _thread import get_ident
from os import R_OK, access, listdir, write
from time import monotonic

from . import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAIN_THREAD = get_ident()
INLINE_BYTES = 32 << 10

main_module = type(sys)("__main__")
namespace = vars(main_module)
setup: dict[str, Any] = {}
options: dict[str, Any] = {}
initial: dict[str, Any] = {}  # What a checkpoint compares the process's settings with.
standard_library: list[str] = []  # Its folders.
package_hooks: set[str] = set()  # What run_package_hooks() has seen.
ipython: Any = None  # The module ipython.py, once it has started its shell.
before_cell: list[Callable[[], None]] = []
after_cell: list[Callable[[], None]] = []  # Also after a cell that failed.


class NamedError(Exception):
    """An error that the kernel itself raises. The result has its name, such as HandlerNotFound, and no traceback."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Job:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.deadline_s = monotonic() + (request.get("timeout_ms") or 0) / 1000
        self.last = bool(request.get("last"))  # The sandbox ends with this job.
        self.running = True
        self.interrupted = False
        self.cleanups: list[Callable[[], object]] = []
        self.fields: dict[str, bytes] = {}  # Of `done`, as JSON.

    def check_interrupt(self) -> None:
        """Raises a KeyboardInterrupt that was held back while the main thread was using the channel."""
        if self.interrupted and get_ident() == MAIN_THREAD:
            raise KeyboardInterrupt

    def send_part(self, name: str, media_type: str, data: bytes, **more: object) -> None:
        if self.running and not channel.in_forked_child():
            count = self.request["count"]
            channel.send(
                channel.line_of(type="part", count=count, name=name, size=len(data), media_type=media_type, **more),
                data,
            )

    def set_value(self, encoded: bytes) -> None:
        if len(encoded) > INLINE_BYTES:
            self.send_part("value", "application/json", encoded)
        else:
            self.fields["value"] = encoded

    def inline_text(self, name: str, text: str) -> str | None:
        """Returns the text as valid UTF-8 for the `done` message. A long text is sent as a part instead, and gives
        None."""
        data = valid_utf8(text, max_part_bytes() // 2)
        if len(data) <= INLINE_BYTES:
            return data.decode()
        self.send_part(name, "text/plain", data)
        return None


def valid_utf8(text: str, max_characters: int) -> bytes:
    if len(text) > max_characters:
        text = f"{text[:max_characters]}... [{len(text) - max_characters} more characters]"
    return str.encode(text, errors="backslashreplace")


def shortened_name(name: str) -> str:
    text = str.encode(name[:201], errors="backslashreplace").decode()
    return text if len(text) <= 200 else f"{text[:197]}..."


def max_part_bytes() -> int:
    """Half of what the guest allows a job's parts, so that a value leaves room for its repr and for figures."""
    return min(32 << 20, int(options.get("memory_mb") or 1024) << 16)


def run_package_hooks() -> bool:
    """Applies what any process or a restore has installed since the last call. It runs new .pth files, and adds new
    folders to sys.path, such as the user's site folder, where the image's pip puts local wheels. Returns whether it
    found anything new."""
    site: Any = sys.modules["site"]
    before = len(package_hooks)
    for folder in setup["packages"], site.ENABLE_USER_SITE and site.USER_SITE:
        if not folder or not access(f"{folder}/", R_OK):
            continue
        if folder not in sys.path and folder not in package_hooks:
            package_hooks.add(folder)
            sys.path.append(folder)
        for name in sorted(listdir(folder)):
            if name.endswith(".pth") and f"{folder}/{name}" not in package_hooks:
                package_hooks.add(f"{folder}/{name}")
                site.addpackage(folder, name, None)
    return len(package_hooks) > before


class LateInstalls:
    """Retries an import after run_package_hooks(). It is the last finder on sys.meta_path, so it slows only an import
    that is about to fail."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if path is not None or hasattr(sys.path, "is_temporary") or not run_package_hooks():
            return None
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)


def is_package(path: str) -> bool:
    return "-packages/" in path or path.startswith(f"{setup['packages']}/")


def is_library(path: str) -> bool:
    """Whether a file is Python's own or an installed package's, and so not one that the cells work on."""
    return is_package(path) or any(path.startswith(f"{folder}/") for folder in standard_library)


def warn(text: str) -> None:
    """The kernel's own notice, which reaches stderr whatever the cell has made of sys.stderr."""
    write(channel.SPARE + 2, f"{text}\n".encode(errors="backslashreplace"))


def has_ipython() -> bool:
    """Whether cells may use IPython. They may not under guard rails, which magics could bypass."""
    from importlib.util import find_spec

    spec = None if guarded() else find_spec("IPython")
    return bool(spec and is_library(spec.origin or ""))


def start_ipython() -> Any:
    """Returns the module ipython.py. Importing IPython, here or in a cell, is what starts its shell."""
    if not ipython:
        run_package_hooks()  # Do this first, or LateInstalls would add folders to the temporary sys.path below.
        path = sys.path
        sys.path = [entry for entry in path if is_library(f"{entry}/")]  # It must not find a cell's own parso.py.
        try:
            __import__("IPython")
            __import__(f"{__package__}.ipython")
        finally:
            sys.path = path
    return ipython


def guarded() -> bool:
    return options.get("allowed_imports") is not None or options.get("filesystem") is False


current = Job({})
current.running = False
