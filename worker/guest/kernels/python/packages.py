"""The sandbox's half of an install: describes this interpreter to the worker, and unpacks the wheels that it picks.

It speaks to the guest's install socket and needs nothing of the kernel, so `pip` runs it too.
"""

from __future__ import annotations

import _socket
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import site
import sys
import sysconfig
from typing import Any

from . import wheels

ATTEMPTS = 3  # A worker that adopts the job does not know which wheels the last one chose.
NEEDS_MAX_COUNT = 3000  # So that the call stays within its size.
EXTRA_ONLY = re.compile(r";.*\bextra\b")


class InstallError(Exception):
    """`kind` is the error's name in the result of an `install` op."""

    __module__ = "builtins"

    def __init__(self, message: str, kind: str = "InstallError") -> None:
        super().__init__(message)
        self.kind = kind


def _libc() -> tuple[str, list[int]]:
    with contextlib.suppress(OSError, ValueError):
        name, _, version = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")
        if name == "glibc":
            return name, [int(number) for number in re.findall(r"\d+", version)[:2]]
    return "musl", [1, 2]  # musl tells its version only by running its loader. 1.2 dates from 2020.


def installed() -> dict[str, Any]:
    versions: dict[str, str] = {}
    needs: dict[str, list[str]] = {}
    room = NEEDS_MAX_COUNT
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if not metadata or "Name" not in metadata or "Version" not in metadata:
            continue
        name = wheels.normalize(metadata["Name"])
        if name not in versions:
            versions[name] = metadata["Version"]
            needs[name] = [need for need in distribution.requires or () if not EXTRA_ONLY.search(need)][:room]
            room -= len(needs[name])
    return {"installed": versions, "needs": needs}


def describe_interpreter() -> dict[str, Any]:
    system, version = os.uname(), sys.version_info
    implementation = {"cpython": "cp", "pypy": "pp"}.get(sys.implementation.name, sys.implementation.name)
    libc, libc_version = _libc()
    return {
        "implementation": implementation,
        "version": version[:3],
        "abi": f"{implementation}{version.major}{version.minor}{sysconfig.get_config_var('ABIFLAGS') or ''}",
        "machine": system.machine,
        "libc": libc,
        "libc_version": libc_version,
        "markers": {
            "implementation_name": sys.implementation.name,
            "implementation_version": ".".join(map(str, sys.implementation.version[:3])),
            "os_name": os.name,
            "platform_machine": system.machine,
            "platform_python_implementation": platform.python_implementation(),
            "platform_release": system.release,
            "platform_system": system.sysname,
            "platform_version": system.version,
            "python_full_version": platform.python_version(),
            "python_version": f"{version.major}.{version.minor}",
            "sys_platform": sys.platform,
        },
        **installed(),
    }


def _receive(link: _socket.socket) -> dict[str, Any]:
    line = b""
    while not line.endswith(b"\n"):
        piece = link.recv(1 << 16)
        if not piece:
            raise InstallError("the job ended before the wheels came")
        line += piece
    message: dict[str, Any] = json.loads(line)
    if "error" in message:
        raise InstallError(message["error"].get("message", ""), message["error"].get("name", "InstallError"))
    return message


def _link_from_user_folder(folder: str) -> None:
    """Writes a .pth file in the user's site folder. A Python whose PYTHONPATH was replaced, as in `PYTHONPATH=src
    pytest`, then still finds the packages and pip's stand-in, and runs the packages' .pth files. It does nothing unless
    the home folder is the one that the guest made."""
    state, own = os.path.dirname(folder), site.getusersitepackages()
    if own.startswith(f"{state}/home/"):
        with contextlib.suppress(OSError):
            os.makedirs(own, exist_ok=True)
            with open(f"{own}/sandfleet.pth", "w") as file:
                file.write(f"{state}/bin\nimport site; site.addsitedir({folder!r})\n")


def _attempt(socket_name: str, folder: str, only: set[str] | None, request: dict[str, Any]) -> list[wheels.Wheel]:
    """The guest serves no other install from its greeting until the socket is closed."""
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as link:
        link.settimeout(None)  # A cell may have set a default.
        link.connect(f"\0{socket_name}")
        _receive(link)
        link.sendall(json.dumps({**request, "python": describe_interpreter()}).encode() + b"\n")
        answer = _receive(link)
        paths = answer.get("paths") or []
        chosen = [one for one in paths if only is None or wheels.normalize(os.path.basename(one).split("-")[0]) in only]
        unpacked = wheels.install(chosen, folder)
        _link_from_user_folder(folder)
    print(answer.get("warnings") or "", end="", file=sys.stderr)
    return unpacked


def install(
    socket_name: str, folder: str, wanted: list[str], only: set[str] | None = None, count: int | None = None
) -> list[wheels.Wheel]:
    """`only` names the projects to unpack, if not all. `count` is that of the job, if it is an `install` op."""
    request = {"type": "resolve", "packages": wanted, "count": count}
    attempts = 0
    while True:
        try:
            return _attempt(socket_name, folder, only, request)
        except InstallError as error:
            attempts += 1
            if error.kind != "InstallInterrupted" or attempts == ATTEMPTS:
                raise
        except wheels.BadWheel as reason:
            raise InstallError(str(reason), "BadWheel") from None
        except OSError as reason:
            raise InstallError(str(reason), "DiskFull" if wheels.is_disk_full(reason) else "InstallError") from None
