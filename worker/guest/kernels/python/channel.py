"""The kernel's end of its socket to the guest: lines of JSON, as docs/internals/kernels.md describes."""

from __future__ import annotations

from _thread import allocate_lock
from os import O_RDONLY, close, devnull, dup2, getpid, read, sysconf, write
from os import open as open_descriptor

from . import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_LINE_BYTES = 1 << 20

# The kernel keeps its descriptors at high numbers, out of reach of a cell that opens or closes the first few hundred.
SPARE = min(sysconf("SC_OPEN_MAX"), 1024) - 5
NO_STDIN, INPUT, OUTPUT = SPARE - 1, SPARE + 3, SPARE + 4

_received = bytearray()
_sending = allocate_lock()
_kernel_pid = 0


def take_descriptors() -> None:
    global _kernel_pid
    _kernel_pid = getpid()
    for descriptor in range(5):
        dup2(descriptor, SPARE + descriptor, inheritable=False)
    close(3)
    close(4)
    null = open_descriptor(devnull, O_RDONLY)
    dup2(null, NO_STDIN, inheritable=False)
    close(null)


def restore_standard_descriptors(has_stdin: bool) -> None:
    """Resets descriptors 0 to 2. A job with no input gets /dev/null: if stdin were an empty file, programs such as
    ripgrep would search it instead of the folder."""
    dup2(SPARE if has_stdin else NO_STDIN, 0)
    dup2(SPARE + 1, 1)
    dup2(SPARE + 2, 2)


def in_forked_child() -> bool:
    return getpid() != _kernel_pid


def send(line: bytes, body: bytes = b"") -> None:
    """Any thread. The interrupt handler leaves this function alone, so a message is never torn."""
    line += b"\n"
    with _sending:
        sent = write(OUTPUT, line)
        if sent < len(line) or body:
            for rest in memoryview(line)[sent:], memoryview(body):
                while rest:
                    rest = rest[write(OUTPUT, rest) :]


def line_of(**fields: object) -> bytes:
    return plain.encode(fields, MAX_LINE_BYTES, plain.MAX_DEPTH + 2)


def has_message() -> bool:
    return b"\n" in _received


def receive() -> dict[str, Any]:
    """One thread at a time. Raises EOFError once the guest has gone."""
    while not _received or (end := _received.find(b"\n")) < 0:
        data = read(INPUT, 1 << 16)
        if not data:
            raise EOFError
        if not _received and data.find(b"\n") == len(data) - 1:  # The usual case: exactly one whole message.
            return plain.decode(data)  # type: ignore[no-any-return]
        _received.extend(data)
    line = _received[:end]
    del _received[: end + 1]
    message: dict[str, Any] = plain.decode(line)
    return message
