"""Unpacks the wheels of an install (see packages.py) into the session's folder of packages: all of them, or none."""

from __future__ import annotations

import configparser
import contextlib
import csv
import errno
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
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
    recorded = (info / "RECORD").read_bytes().splitlines() if (info / "RECORD").exists() else []
    for name, target in entry_points.items("console_scripts") if "console_scripts" in entry_points else ():
        match = re.match(r"([\w.]+)\s*:\s*([\w.]+)", target)
        if match and re.fullmatch(r"\w[\w.+-]*", name):
            script = staging / "bin" / name
            script.parent.mkdir(exist_ok=True)
            script.write_text(
                LAUNCHER.format(python=sys.executable, folder=str(folder), module=match[1], function=match[2])
            )
            script.chmod(0o755)
            recorded.append(f"bin/{name},,".encode())  # So that an uninstall removes the script too.
            (info / "RECORD").write_bytes(b"\n".join([*recorded, b""]))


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


def _infos(folder: Path, names: set[str]) -> list[Path]:
    return [info for info in sorted(folder.glob("*.dist-info")) if normalize(info.stem.rpartition("-")[0]) in names]


def _files_of(folder: Path, names: set[str]) -> list[Path]:
    """The files of the installed versions of these distributions, and their __pycache__ folders."""
    files = []
    for info in _infos(folder, names):
        with contextlib.suppress(FileNotFoundError), (info / "RECORD").open(encoding="utf-8") as record:
            for row in filter(None, csv.reader(record)):
                with contextlib.suppress(BadWheel):
                    files.append(folder / _destination(row[0]))
        files.append(info)
    return files + sorted({path.parent / "__pycache__" for path in files if path.suffix == ".py"})


def _commit(staging: Path, folder: Path, replaced: list[Path], attic: Path) -> None:
    """Moves the replaced files to `attic`, and the staged ones into `folder`. It uses only renames, and undoes them all
    if one fails or is interrupted."""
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


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[tuple[Path, Path]]:
    """A folder for the new files, and one for those that they replace."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".staging-") as scratch:
        staging, attic = Path(scratch, "new"), Path(scratch, "old")
        staging.mkdir()
        attic.mkdir()
        yield staging, attic


def install(paths: list[str], packages: str) -> list[Wheel]:
    """Removes each wheel file once it is unpacked, to make room. The guest removes any others."""
    folder = Path(packages)
    folder.mkdir(parents=True, exist_ok=True)
    unpacked = []
    with _scratch(folder) as (staging, attic):
        for path in paths:
            try:
                unpacked.append(_unpack(path, staging, folder))
            except (BadWheel, zipfile.BadZipFile, zlib.error, configparser.Error, NotImplementedError) as reason:
                raise BadWheel(f"{Path(path).name} is not a usable wheel: {reason}") from None
            Path(path).unlink(missing_ok=True)
        _commit(staging, folder, _files_of(folder, {wheel.name for wheel in unpacked}), attic)
    return unpacked


def uninstall(names: set[str], packages: str) -> list[Wheel]:
    folder = Path(packages)
    found = [info.stem.rpartition("-") for info in _infos(folder, names)]
    if found:
        with _scratch(folder) as (staging, attic):
            _commit(staging, folder, _files_of(folder, names), attic)
    return [Wheel(normalize(name), version, set()) for name, _, version in found]
