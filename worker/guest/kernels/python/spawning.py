"""Gives the cells' definitions to a process that multiprocessing spawns, so that its `__main__` is like the kernel's.

They travel as a checkpoint's variables do, with the source of the modules that load one.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from . import checkpoint, job, libraries, process_state

# Each module comes after those that it imports.
MODULES = "plain channel job cell rebuild reducers salvage process_state checkpoint libraries spawning".split()
IN_CHILD = """
import sys
package = sys.modules[name] = type(sys)(name)
for member, source in sources.items():
    module = sys.modules[f"{name}.{member}"] = vars(package)[member] = type(sys)(f"{name}.{member}")
    module.__package__ = name
    exec(source, vars(module))
package.first_main = sys.modules["__main__"]
package.spawning.sources.update(sources)
package.spawning.arrive(**state)
"""

sources: dict[str, bytes] = {}


def arrive(path: list[str], kernel: dict[str, Any], data: bytes, written: list[str], parts: list[str]) -> None:
    """Runs in the spawned process, which may spawn others in turn."""
    sys.path[:] = path
    vars(job).update(kernel)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = job.main_module
    job.namespace["__builtins__"] = builtins  # An import from C looks for them there.
    vars(builtins)["display"] = lambda *objects, **_: print(*map(repr, objects), sep="\n")
    libraries.spawn(sys.modules["multiprocessing.spawn"])
    checkpoint.read_variables(io.BytesIO(data), written)
    for name in parts:
        with contextlib.suppress(Exception):
            process_state.restore(name, job.namespace.pop(name))


def _is_definition(value: object) -> bool:
    with contextlib.suppress(Exception):
        return callable(value) and value.__module__ == "__main__" and hasattr(value, "__qualname__")
    return False


def _needed(used: set[str]) -> Iterator[tuple[str, object]]:
    """The functions and classes, and then the variables that their code names. `used` grows as those are written."""
    left = checkpoint.read_namespace()
    names = [name for name, value in left.items() if _is_definition(value)]
    while names:
        yield from checkpoint.in_loading_order({name: left.pop(name) for name in names})
        names = [name for name in left if name in used]


class Definitions:
    """Unpickling this in the spawned process recreates the cells' definitions there."""

    def __init__(self) -> None:
        if not sources:
            loader: Any = __spec__.loader
            folder = __file__.rpartition("/")[0]
            sources.update({name: loader.get_data(f"{folder}/{name}.py") for name in MODULES})
        data, used, parts = io.BytesIO(), set[str](), process_state.read()
        written = checkpoint.write_variables(data, itertools.chain(parts.items(), _needed(used)), used)
        kernel = {"initial": {"folder": job.initial["folder"]}, "standard_library": job.standard_library}
        kernel["setup"] = {"packages": job.setup["packages"]}
        state = {"path": sys.path[:], "kernel": kernel, "data": data.getvalue(), "written": written, "parts": [*parts]}
        self.names: dict[str, object] = {"name": __package__, "sources": sources, "state": state}

    def __reduce__(self) -> tuple[object, ...]:
        return exec, (IN_CHILD, self.names)
