"""Gives each job its standard streams, and flushes those and the files that a cell has left open."""

from __future__ import annotations

import sys
from io import BufferedRandom, BufferedReader, BufferedWriter, FileIO, TextIOWrapper

from . import channel, job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE_TYPES = frozenset((TextIOWrapper, BufferedWriter, BufferedRandom))
ARCHIVES = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile", "zipfile": "ZipFile"}


class Output(FileIO):
    """An unbuffered stream, so that output stays in order with that of child processes, and a kill loses none. It
    ignores a cell's close()."""

    def close(self) -> None:
        pass


_outputs: dict[int, TextIOWrapper] = {}
_system = vars(sys)


def output(descriptor: int) -> TextIOWrapper:
    stream = _outputs.get(descriptor)
    if stream is None or stream.buffer is None:  # A cell may have detached it.
        raw = Output(descriptor, "w", closefd=False)
        stream = _outputs[descriptor] = TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        vars(stream)["mode"] = "w"
    return stream


_empty_input: TextIOWrapper | None = None


def _input(has_text: bool) -> TextIOWrapper:
    """The job's sys.stdin. Creating one takes a quarter of a short cell's time, so jobs with no input share one until a
    cell closes, changes or replaces it."""
    global _empty_input
    stream = _empty_input
    try:
        if not has_text and stream and stream is sys.stdin and not stream.closed and not vars(stream):
            return stream
    except (AttributeError, ValueError):  # Deleted, or detached.
        pass
    stream = TextIOWrapper(BufferedReader(FileIO(0, closefd=False)), "utf-8", "surrogateescape", "\n")
    _empty_input = None if has_text else stream
    return stream


def reset() -> None:
    """Undoes whatever the last cell did that would cost this one its input, its output or its interrupt."""
    has_stdin = "stdin" in job.current.request
    channel.restore_standard_descriptors(has_stdin)
    _system["stdin"] = _system["__stdin__"] = _input(has_stdin)
    _system["stdout"] = _system["__stdout__"] = output(1)
    _system["stderr"] = _system["__stderr__"] = output(2)


def flush() -> None:
    out, err = _outputs[1], _outputs[2]
    if sys.stdout is out and sys.stderr is err and out.write_through and err.write_through:
        return
    for stream in sys.stdout, sys.stderr, out, err:
        try:
            stream.flush()
        except Exception:  # Closed or replaced by the cell.
            continue


def flush_files(objects: list[Any]) -> None:
    """Flushes the open files among the objects, so that a file that a cell left open is returned whole."""
    if FILE_TYPES.isdisjoint(map(type, objects)):
        return
    for file in [one for one in objects if type(one) in FILE_TYPES]:
        try:
            if file.writable() and (job.current.last or file.seekable()):  # A pipe could block.
                file.flush()
        except (OSError, ValueError):  # Closed, or the disk is full, which its next use reports.
            continue


def flush_variables() -> None:
    flush_files([*job.namespace.values()])


def finish_files() -> None:
    """Flushes every open file in the process, which is too slow for any job but the sandbox's last. It also closes
    archives, which are not valid until then."""
    from gc import get_objects

    objects = get_objects()
    flush_files(objects)
    kinds = {getattr(sys.modules[module], name, None) for module, name in ARCHIVES.items() if module in sys.modules}
    for archive in [one for one in objects if type(one) in kinds] if kinds else ():
        archive.close()
