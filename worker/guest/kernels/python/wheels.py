"""Unpacks the wheels of an install (see packages.py) into the session's folder of packages: all of them, or none."""

from __future__ import annotations

import configparser
import contextlib
import csv
import errno
import os
import re
import shutil
import site
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

LAUNCHER = """#!{python}
import importlib, operator, sys
sys.path.insert(1, {folder!r})
sys.exit(operator.attrgetter({function!r})(importlib.import_module({module!r}))())
"""


class BadWheel(Exception):
    pass


class Wheel(NamedTuple):
    name: str
    version: str
    modules: set[str]


def normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _destination(member: str) -> PurePosixPath:
    path = PurePosixPath(member)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise BadWheel(f"the path {member!r} leaves the package folder")
    if path.parts[0].endswith(".data") and len(path.parts) > 2:
        folder = {"scripts": "bin", "headers": "include"}.get(path.parts[1], "")
        return PurePosixPath(folder, *path.parts[2:])
    return path


def _write_launchers(info: Path, staging: Path, folder: Path) -> None:
    entry_points = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    entry_points.optionxform = str  # type: ignore[assignment, method-assign]
    entry_points.read(info / "entry_points.txt", encoding="utf-8")
    for name, target in entry_points.items("console_scripts") if "console_scripts" in entry_points else ():
        match = re.match(r"([\w.]+)\s*:\s*([\w.]+)", target)
        if match and re.fullmatch(r"\w[\w.+-]*", name):
            script = staging / "bin" / name
            script.parent.mkdir(exist_ok=True)
            script.write_text(
                LAUNCHER.format(python=sys.executable, folder=str(folder), module=match[1], function=match[2])
            )
            script.chmod(0o755)


def _unpack(wheel: str, staging: Path, folder: Path) -> Wheel:
    tops = set()
    with zipfile.ZipFile(wheel) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        needed, free = sum(member.file_size for member in members), shutil.disk_usage(staging).free
        if needed > free:
            raise OSError(
                errno.ENOSPC, f"{Path(wheel).name} unpacks to {needed >> 20} MB, and {free >> 20} MB are free"
            )
        for member in members:
            relative = _destination(member.filename)
            tops.add(relative.parts[0])
            path = staging / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            # Always a regular file, so that a member marked as a link leads nowhere.
            with archive.open(member) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
            if member.external_attr >> 16 & 0o111 or relative.parts[0] == "bin":
                path.chmod(0o755)
    infos = [top for top in tops if top.endswith(".dist-info")]
    if len(infos) != 1:
        raise BadWheel("it must have one .dist-info folder")
    _write_launchers(staging / infos[0], staging, folder)
    name, _, version = infos[0].removesuffix(".dist-info").rpartition("-")
    return Wheel(normalize(name), version, {top.removesuffix(".py") for top in tops})


def _replaced_files(folder: Path, names: set[str]) -> list[Path]:
    """The files of other versions of these distributions."""
    files = []
    for info in folder.glob("*.dist-info"):
        if normalize(info.stem.rpartition("-")[0]) in names:
            with contextlib.suppress(FileNotFoundError, BadWheel), (info / "RECORD").open(encoding="utf-8") as record:
                files += [folder / _destination(row[0]) for row in csv.reader(record) if row]
            files.append(info)
    return files


def _commit(staging: Path, folder: Path, replaced: list[Path], attic: Path) -> None:
    """Only renames, each of which is undone if a later one fails or is interrupted."""
    moves: list[tuple[Path, Path]] = []

    def move(source: Path, target: Path) -> None:
        moves.append((source, target))
        source.rename(target)

    def retire(path: Path) -> None:
        if os.path.lexists(path):
            move(path, attic / str(len(moves)))

    def merge(source: Path, target: Path) -> None:
        if source.is_dir() and target.is_dir():
            for entry in list(source.iterdir()):
                merge(entry, target / entry.name)
        else:
            retire(target)
            move(source, target)

    try:
        for path in replaced:
            retire(path)
        merge(staging, folder)
    except BaseException:
        for source, target in reversed(moves):
            with contextlib.suppress(OSError):
                target.rename(source)
        raise
    for parent in {path.parent for path in replaced} - {folder}:
        with contextlib.suppress(OSError):  # An empty one would still import, as a namespace package.
            os.removedirs(parent)


def install(paths: list[str], packages: str) -> list[Wheel]:
    """Removes the wheel files, whatever happens."""
    folder = Path(packages)
    folder.mkdir(parents=True, exist_ok=True)
    unpacked = []
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".staging-") as scratch:
            staging, attic = Path(scratch, "new"), Path(scratch, "old")
            staging.mkdir()
            attic.mkdir()
            for path in paths:
                try:
                    unpacked.append(_unpack(path, staging, folder))
                except (BadWheel, zipfile.BadZipFile, zlib.error, configparser.Error, NotImplementedError) as reason:
                    raise BadWheel(f"{Path(path).name} is not a usable wheel: {reason}") from None
                os.unlink(path)
            hooks = sorted(path.name for path in staging.glob("*.pth"))
            _commit(staging, folder, _replaced_files(folder, {wheel.name for wheel in unpacked}), attic)
    finally:
        for path in paths:
            Path(path).unlink(missing_ok=True)
    for name in hooks:
        site.addpackage(packages, name, None)
    return unpacked
