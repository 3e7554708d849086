"""Starts the Python kernel, and keeps it apart from the cells that share its process.

The other files here load on first use as the package `_sandfleet`. Each gets a private copy of the builtins, whose
`import` looks in the standard library first, so that neither a patch nor a file in the workspace can reach them.
"""

from __future__ import annotations

import builtins
import sys
from os.path import normpath

TYPE_CHECKING = False  # Importing typing would take longer than the rest of the start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PACKAGE = "_sandfleet"
FOLDER = __file__.rpartition("/")[0]
sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
LIBRARY_FOLDER = normpath(f"{sys.base_prefix}/lib")
STANDARD_LIBRARY = [entry for entry in sys.path if entry.startswith(LIBRARY_FOLDER) and "-packages" not in entry]
plain_import = builtins.__import__
machinery = sys.modules["_frozen_importlib_external"]
remembered: dict[str, bytes] = {}  # This folder's files, for a template's forks, which have another /tmp.


class TemporaryPath(list[str]):
    """Stands in for sys.path while the kernel imports for itself. What is added to it is lost."""

    is_temporary = True


def kernel_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if level or name in sys.modules:
        return plain_import(name, globals, locals, fromlist, level)
    path = sys.path
    sys.path = TemporaryPath([*STANDARD_LIBRARY, *path])
    try:
        return plain_import(name, globals, locals, fromlist, level)
    finally:
        sys.path = path


__builtins__ = {**vars(builtins), "__import__": kernel_import}  # type: ignore[assignment]


class WatchedLoader:
    """Stands in for a module's loader until the module has run."""

    def __init__(self, loader: Any, loaded: Callable[[Any], None]) -> None:
        self.loader, self.loaded = loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.loaded(module)


class Importer:
    """Loads the kernel's modules, and tells the kernel when a cell imports one that it must adapt."""

    def __init__(self) -> None:
        self.watched: dict[str, Callable[[Any], None]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = None
        package, _, module = name.partition(".")
        if package == PACKAGE:
            file = f"{FOLDER}/{module or '__init__'}.py"
            spec = machinery.spec_from_file_location(name, file, loader=KernelLoader(name, file))
        elif name in self.watched:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, specs), None)
            if spec:
                spec.loader = WatchedLoader(spec.loader, self.watched[name])  # type: ignore[assignment]
        return spec


class KernelLoader(machinery.SourceFileLoader):  # type: ignore[misc, name-defined]
    def get_data(self, path: str) -> bytes:
        return remembered.get(path) or bytes(super().get_data(path))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = __builtins__
        exec(compile(self.get_data(self.path), self.path, "exec", dont_inherit=True), vars(module))


importer = Importer()
sys.meta_path.insert(0, importer)
plain_import(f"{PACKAGE}.kernel").kernel.serve(STANDARD_LIBRARY, importer.watched, remembered)
