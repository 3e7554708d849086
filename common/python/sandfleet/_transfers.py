"""Copies large files and whole folders into a session, and folders out of it.

A folder travels as a tar archive, which keeps its modes, links and empty folders. A gateway takes a large file whole.
Kafka does not, so there it travels in pieces that a shell in the sandbox joins.

Every function here blocks, so the asyncio client calls them on a thread.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from . import _downloads
from ._encoding import new_name
from ._errors import DownloadError, SandfleetError
from ._gateway import GatewayTransport
from ._results import Result
from ._transport import Transport

PIECE_BYTES = 600 * 1024  # In base64, it fits a job.

Run = Callable[..., Result]

# Each script gets the folder of pieces as $1. A piece goes as soon as it is read, so that the disk holds it only once.
_JOIN = 'for piece in "$1"/[0-9]*; do cat "$piece" && rm "$piece" || exit; done'
_UNPACK = f'{{ {_JOIN}; }} | tar -xf - && rmdir "$1"'
_PLACE = f"""
if [ -d "./$2" ]; then echo "$2 is a folder" >&2; exit 1; fi
{{ {_JOIN}; }} >"$1/whole" && chmod "$3" "$1/whole" && mv "$1/whole" "./$2" && rmdir "$1"
"""


def _contents(transport: Transport, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """The `data` or the `uri` of each piece of the file. There is at least one."""
    size = os.fstat(file.fileno()).st_size
    if size > PIECE_BYTES and isinstance(transport, GatewayTransport):
        yield {"uri": transport.upload(file, size)}
        return
    yield {"data": file.read(PIECE_BYTES)}
    while piece := file.read(PIECE_BYTES):
        yield {"data": piece}


def _run_on_pieces(run: Run, folder: str, pieces: Iterator[dict[str, Any]], script: str, *arguments: str) -> None:
    """Writes the pieces to a staging folder inside `folder`, and runs the script on them. The fleet thus checks and
    creates `folder` as it does for any file."""
    name = f".sandfleet-{new_name()}"
    staging = posixpath.join(folder, name)
    try:
        for number, content in enumerate(pieces):
            run(op="write_files", files=[{"path": f"{staging}/{number:08}", **content}]).raise_for_status()
        argv = ["sh", "-c", script, "sh", name, *arguments]
        run(op="command", argv=argv, cwd=folder, collect=[]).raise_for_status()
    except BaseException:
        _discard(run, staging)
        raise


def _discard(run: Run, path: str) -> None:
    with contextlib.suppress(SandfleetError):  # The failure that led here is the one to report.
        run(op="delete_file", path=path)


def _upload_file(run: Run, transport: Transport, source: Path, path: str) -> None:
    with open(source, "rb") as file:
        info = os.fstat(file.fileno())
        mode = f"{info.st_mode & 0o777:03o}"
        pieces = _contents(transport, file)
        if isinstance(transport, GatewayTransport) or info.st_size <= PIECE_BYTES:
            run(op="write_files", files=[{"path": path, "mode": mode, **next(pieces)}]).raise_for_status()
        else:
            folder, name = posixpath.split(path)
            _run_on_pieces(run, folder or ".", pieces, _PLACE, name, mode)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mode &= 0o777
    return None if member.isdev() else member


def _upload_folder(run: Run, transport: Transport, source: Path, path: str) -> None:
    with tempfile.TemporaryFile() as file:
        # With no entry for the folder itself, one that exists keeps its mode.
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for entry in sorted(source.iterdir()):
                archive.add(entry, entry.name, filter=_without_owner)
        file.seek(0)
        _run_on_pieces(run, path, _contents(transport, file), _UNPACK)


def upload(run: Run, transport: Transport, source: str | os.PathLike[str], path: str | None) -> None:
    source = Path(source)
    mode = source.stat().st_mode
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise ValueError(f"{source} is neither a file nor a folder")
    send = _upload_folder if stat.S_ISDIR(mode) else _upload_file
    send(run, transport, source, path or os.path.basename(os.path.abspath(source)))


def _is_inside(root: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)


def _place_of(root: Path, name: str) -> Path:
    """Where a member goes. The archive is the sandbox's work, so neither its names nor its links are trusted."""
    place = root / name
    if ".." in name.split("/") or not _is_inside(root, place.parent):
        raise DownloadError(f"{name!r} would be saved outside {root}")
    return place


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    place = _place_of(root, member.name)
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.is_symlink() or place.is_file():
        place.unlink()
    if member.isdir():
        place.mkdir(exist_ok=True)
    elif member.issym():
        place.symlink_to(member.linkname)
    elif member.islnk():
        original = _place_of(root, member.linkname)
        if original.is_symlink():
            place.symlink_to(os.readlink(original))
        else:
            os.link(original, place)
    elif member.issparse():  # Our tar makes none, and a few bytes of one can fill a disk.
        raise DownloadError(f"{member.name!r} is stored as a sparse file")
    elif member.isreg() and (content := archive.extractfile(member)):
        with _downloads.create(place, executable=bool(member.mode & stat.S_IXUSR)) as file:
            shutil.copyfileobj(content, file)


def unpack(file: IO[bytes], root: Path) -> None:
    links: list[Path] = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                if root / member.name != root:
                    _extract(archive, member, root)
                    links += [root / member.name] if member.issym() or member.islnk() else []
    except tarfile.TarError as error:
        raise DownloadError(f"the sandbox's tar made a bad archive: {error}") from error
    finally:
        # Check the links last, because a link may lead through another that comes later in the archive.
        for link in [link for link in links if _is_inside(root, link.parent) and not _is_inside(root, link)]:
            link.unlink(missing_ok=True)
            warnings.warn(f"{link} was left out, because it is a link that leads outside {root}", stacklevel=4)


def save_folder(run: Run, transport: Transport, path: str, to: str | os.PathLike[str]) -> Path:
    archive = f"/tmp/.sandfleet-{new_name()}.tar"
    try:
        # Writing the file first brings back /tmp, if code has deleted it.
        argv = ["tar", "-cf", archive, "."]
        run(op="command", argv=argv, cwd=path, files={archive: ""}, collect=[]).raise_for_status()
        artifact = run(op="read_file", path=archive).raise_for_status().artifacts[0]
    finally:
        _discard(run, archive)
    Path(to).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=to) as file:
        file.writelines(_downloads.chunks(transport, artifact))
        file.seek(0)
        unpack(file, Path(to).resolve())
    return Path(to)
