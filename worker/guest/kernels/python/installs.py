"""Installs packages for the kernel's own process: for the `install` op, and for `%pip install`."""

from __future__ import annotations

import importlib
import os
import sys

from . import job, packages, wheels

PROFILE = "/etc/profile.d/sandfleet-packages.sh"


def _extend_login_path(scripts: str) -> None:
    """Adds the packages' scripts to the PATH of login shells, which reset PATH. Only a writable sandbox needs this: in
    any other, the guest's ~/.profile does it."""
    line = f'PATH="$PATH:{scripts}"\n'
    for path in PROFILE, os.path.expanduser("~/.profile"):
        try:
            with open(path, "a+", errors="replace") as file:
                file.seek(0)
                if line not in file:
                    file.write(f"\n{line}")
            return
        except OSError:
            continue


def fetch(wanted: list[str], only: set[str] | None = None, count: int | None = None) -> list[wheels.Wheel]:
    folder = job.setup["packages"]
    unpacked = packages.install(job.setup["installs"], folder, wanted, only, count)
    sys.path_importer_cache.pop(folder, None)
    importlib.invalidate_caches()
    job.run_package_hooks()
    if job.options.get("writable") and os.path.isdir(f"{folder}/bin"):
        _extend_login_path(f"{folder}/bin")
    for wheel in unpacked:
        if wheel.modules & sys.modules.keys():
            print(f"{wheel.name} was imported before; {wheel.version} needs a reset with keep_files.", file=sys.stderr)
    return unpacked


def run_op(current: job.Job) -> list[dict[str, str]]:
    try:
        unpacked = fetch(current.request["packages"], count=current.request["count"])
    except packages.InstallError as error:
        raise job.NamedError(error.kind, str(error)) from None
    return [{"name": wheel.name, "version": wheel.version} for wheel in unpacked]
