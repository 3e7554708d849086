"""What a handle of a spawned program does, without its way of waiting.

Each action is a plan: a generator that yields a job's fields to get its result, an artifact to get its bytes, or
seconds to sleep. The blocking and asyncio handles carry the plans out. The output stays in the sandbox, so a handle
holds only offsets.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar, Union

from ._errors import SandfleetError
from ._results import Artifact, Result

T = TypeVar("T")
Plan = Generator[Union[dict[str, Any], Artifact, float], Any, T]

END = 10**15  # An offset past all output, for a job that wants none of it.
PIECE_BYTES = 128 * 1024
WAIT_MAX_S = 20.0  # Of one job. A longer wait takes several.
PAUSE_S = 0.05
SEARCH_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class ProcessOutput:
    """The exact bytes of a read. `dropped` counts those before them that the sandbox no longer had."""

    stdout: bytes
    stderr: bytes
    dropped: int

    def __bool__(self) -> bool:
        return bool(self.stdout or self.stderr or self.dropped)


def terminal_size(size: tuple[int, int] | bool | None) -> dict[str, int] | None:
    if size is None or size is False:
        return None
    rows, columns = (24, 80) if size is True else size
    return {"rows": rows, "columns": columns}


def _bytes_of(result: Result, stream: str) -> Plan[bytes]:
    ref = result.ref(stream)
    exact: bytes = (yield ref) if ref else result.raw[stream].encode()
    return exact


class _Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    @property
    def wait_s(self) -> float:
        return min(max(self._at - time.monotonic(), 0), WAIT_MAX_S)


class ProcessPlans:
    def __init__(self, name: str, stdout_offset: int, stderr_offset: int) -> None:
        self.name = name
        self.stdout_offset, self.stderr_offset = stdout_offset, stderr_offset
        self.exit_code: int | None = None  # Set once a reply has shown that the program has ended.
        self.dropped = 0  # Bytes of output that reads have missed.
        self._is_drained = False

    def _job(self, **fields: Any) -> dict[str, Any]:
        return {"op": "process", "process": self.name, "stdout_offset": END, "stderr_offset": END, **fields}

    def _act(self, **fields: Any) -> Plan[Result]:
        result: Result = (yield self._job(**fields)).raise_for_status()
        if not result.value["running"]:
            self.exit_code = result.value["exit_code"]
        return result

    def _write(self, data: str | bytes, timeout: float | None) -> Plan[None]:
        """Each piece waits for the one before, so it needs no `stdin_offset`, and other handles may write too."""
        rest, deadline = memoryview(data.encode() if isinstance(data, str) else data), _Deadline(timeout)
        while rest:
            result = yield self._job(data=rest[:PIECE_BYTES])
            if not result.error or result.error.name != "StdinFull":
                result.raise_for_status()
                rest = rest[PIECE_BYTES:]
            elif deadline.has_passed:
                raise TimeoutError(f"{self.name} is not reading its input; the last {len(rest)} bytes were not written")
            else:
                yield PAUSE_S

    def _read(self, timeout: float | None) -> Plan[ProcessOutput]:
        deadline = _Deadline(timeout)
        while True:
            offsets = {"stdout_offset": self.stdout_offset, "stderr_offset": self.stderr_offset}
            result = yield from self._act(**offsets, wait_s=deadline.wait_s)
            value = result.value
            dropped = value["stdout_dropped"] + value["stderr_dropped"]
            stdout, stderr = (yield from _bytes_of(result, "stdout")), (yield from _bytes_of(result, "stderr"))
            output = ProcessOutput(stdout, stderr, dropped)
            self.stdout_offset, self.stderr_offset = value["stdout_offset"], value["stderr_offset"]
            self.dropped += dropped
            self._is_drained = not value["running"] and not value["more"]
            if output or self._is_drained or deadline.has_passed:
                return output

    def _read_events(self, timeout: float | None) -> Plan[list[dict[str, Any]]]:
        """For a watch, whose output is whole lines of JSON."""
        output = yield from self._read(timeout)
        missed = [{"event": "overflow", "path": "."}] if output.dropped else []
        return missed + [json.loads(line) for line in output.stdout.splitlines()]

    def _read_until(self, text: str | bytes, timeout: float | None) -> Plan[str]:
        wanted, deadline = text.encode() if isinstance(text, str) else text, _Deadline(timeout)
        seen, offset, dropped = bytearray(), self.stdout_offset, 0
        while True:
            result = yield from self._act(stdout_offset=offset, wait_s=deadline.wait_s)
            searched = max(len(seen) - len(wanted) + 1, 0)
            seen += yield from _bytes_of(result, "stdout")
            offset, dropped = result.value["stdout_offset"], dropped + result.value["stdout_dropped"]
            if (start := seen.find(wanted, searched)) >= 0:
                end = start + len(wanted)
                self.stdout_offset = offset - (len(seen) - end)
                self.dropped += dropped
                return seen[:end].decode(errors="replace")
            missing = f"{text!r} did not come from {self.name}, whose output ends in {bytes(seen[-500:])!r}"
            if not result.value["running"] and not result.value["more"]:
                raise EOFError(f"it exited with {self.exit_code}, and {missing}")
            if len(seen) > SEARCH_MAX_BYTES:
                raise SandfleetError(f"in {SEARCH_MAX_BYTES >> 20} MiB, {missing}")
            if deadline.has_passed:
                raise TimeoutError(f"in {timeout:g} s, {missing}")

    def _wait(self, timeout: float | None) -> Plan[int]:
        deadline = _Deadline(timeout)
        while self.exit_code is None:
            yield from self._act(wait_s=deadline.wait_s)
            if self.exit_code is None:
                if deadline.has_passed:
                    raise TimeoutError(f"{self.name} is still running")
                yield PAUSE_S  # Any output ends a job's wait, and there may be a flood of it.
        return self.exit_code
