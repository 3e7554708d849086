"""The sandbox's half of `install`: describes this interpreter to the worker, and unpacks the wheels that it picks."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import os
import platform
import re
import sys
import sysconfig
from typing import Any

from . import calls, job, wheels

ATTEMPTS = 3  # A worker that adopts the job does not know which wheels the last one chose.
NEEDS_MAX_COUNT = 3000  # So that the call stays within its size.
EXTRA_ONLY = re.compile(r";.*\bextra\b")


class InstallError(Exception):
    __module__ = "builtins"


def _libc() -> tuple[str, list[int]]:
    with contextlib.suppress(OSError, ValueError):
        name, _, version = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")
        if name == "glibc":
            return name, [int(number) for number in re.findall(r"\d+", version)[:2]]
    return "musl", [1, 2]  # musl tells its version only by running its loader. 1.2 dates from 2020.


def _installed() -> dict[str, Any]:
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
        **_installed(),
    }


def install(requirements: list[str]) -> list[dict[str, str]]:
    """The name and version of each wheel installed."""
    for _ in range(ATTEMPTS):
        answer = calls.ask("resolve", packages=requirements, python=describe_interpreter())
        error = answer.get("error")
        if error is None or error.get("name") != "InstallInterrupted":
            break
    if error is not None:
        raise job.NamedError(error.get("name", "InstallError"), error.get("message", ""))
    folder = job.setup["packages"]
    try:
        unpacked = wheels.install(answer.get("paths") or [], folder)
    except wheels.BadWheel as reason:
        raise job.NamedError("BadWheel", str(reason)) from None
    except OSError as reason:
        raise job.NamedError("DiskFull" if wheels.is_disk_full(reason) else "InstallError", str(reason)) from None
    sys.path_importer_cache.pop(folder, None)
    importlib.invalidate_caches()
    print(answer.get("warnings") or "", end="", file=sys.stderr)
    for wheel in unpacked:
        if wheel.modules & sys.modules.keys():
            print(f"{wheel.name} was imported before; {wheel.version} needs a reset with keep_files.", file=sys.stderr)
    return [{"name": wheel.name, "version": wheel.version} for wheel in unpacked]


def request(requirements: list[str]) -> None:
    """`pip install` in a cell."""
    try:
        installed = install(requirements)
    except job.NamedError as error:
        raise InstallError(str(error)) from None
    if installed:
        print("Successfully installed", *(f"{one['name']}-{one['version']}" for one in installed))
    else:
        print("Requirement already satisfied:", *requirements)
