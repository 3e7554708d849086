#!/usr/bin/env python3
"""Comes before the image's pip on PYTHONPATH, so that `pip`, `pip3` and `python -m pip` all begin here.

The Python driver's pip_command.py does what needs the fleet. All else, `import pip` included, goes to the image's pip.
"""

from __future__ import annotations

import _socket
import importlib
import importlib.machinery
import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Sequence
from typing import Any

SETTINGS = "@SETTINGS@"  # The guest fills this in.
SOCKET, NETWORK, *HOSTS = SETTINGS.split()
FOLDER = os.path.dirname(os.path.realpath(__file__))
STATE = os.path.dirname(FOLDER)
DRIVER = f"{STATE}/drivers/python"
REAL = importlib.machinery.PathFinder.find_spec("pip", [one for one in sys.path if os.path.realpath(one) != FOLDER])
HAS_REAL = bool(REAL and REAL.origin)


def load_command() -> Any:
    if not os.path.exists(f"{DRIVER}/wheels.py"):  # The guest writes the driver before it greets a client.
        link = _socket.socket(_socket.AF_UNIX)
        link.connect(f"\0{SOCKET}")
        link.recv(1)
        link.close()
    package = sys.modules["_sandfleet_pip"] = type(sys)("_sandfleet_pip")
    package.__path__ = [DRIVER]
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module("_sandfleet_pip.pip_command")
    finally:
        sys.dont_write_bytecode = writes


def load_real() -> Any:
    if not (HAS_REAL and REAL and REAL.loader):
        raise ModuleNotFoundError("No module named 'pip'", name="pip")
    module = sys.modules["pip"] = importlib.util.module_from_spec(REAL)
    REAL.loader.exec_module(module)
    return module


def main(arguments: Sequence[str]) -> None:
    if sys.path[0] in ("", os.getcwd()):  # As in pip, so that a stray random.py breaks nothing.
        del sys.path[0]
    left = load_command().main([*arguments], SOCKET, f"{STATE}/packages", HAS_REAL, NETWORK == "online", HOSTS)
    # The image is read-only, so pip installs into the home folder and cannot break the system's packages.
    for name in "PIP_BREAK_SYSTEM_PACKAGES", "PIP_DISABLE_PIP_VERSION_CHECK":
        os.environ.setdefault(name, "1")
    sys.argv[1:] = left
    load_real()
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
    sys.exit()


def run_apart(arguments: Sequence[str] | None = None) -> int:
    """`pip.main()`, which old code calls."""
    import subprocess

    return subprocess.call([sys.executable, __file__, *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__" or re.fullmatch(r"pip[\d.]*", os.path.basename(sys.argv[0])):
    main(sys.argv[1:])
load_real().main = run_apart
