"""Translates notebook syntax. Only a cell that is not valid Python comes here.

`!command`, `pip install` and `%matplotlib` need no IPython. All else goes to the image's IPython, and without one only
`%time` and `lines = !command` are left. Checkpoints hold code that calls this module, so its names must stay.
"""

from __future__ import annotations

import importlib
import io
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import job

SUPPORTED = "!command, %matplotlib, %time, %%time and %pip install"
SELF = "__sandfleet_magics__"

# Matches newlines, and all that can keep a newline from ending a statement: brackets, strings and continuations. It
# also matches comments, so that their text is skipped.
TOKEN = re.compile(
    r"""
    \#[^\n]* | \\\n | [][(){}\n]
    | '''(?:\\.|[^\\])*?(?:'''|\Z) | \"\"\"(?:\\.|[^\\])*?(?:\"\"\"|\Z)
    | '(?:\\.|[^\\'\n])*'? | "(?:\\.|[^\\"\n])*"?
    """,
    re.VERBOSE | re.DOTALL,
)
MAGIC = re.compile(
    r"([ \t]*)([\w.]+(?:[ \t]*,[ \t]*[\w.]+)*[ \t]*=[ \t]*)?"
    r"(!(?!=)|%%?(?=[A-Za-z])|(?=pip3? +install\b))((?:\\\n|[^\n])*)"
)
COMMENT = re.compile(r"#.*")
CELL_MAGIC = re.compile(r"((?:[ \t]*(?:#.*)?\n)*)[ \t]*%%[A-Za-z]")
HELP = re.compile(r"\s*(\?\??[\w.*]+|[\w.*]+\?\??)\s*")
PIP_INSTALL = re.compile(r"\s*(?:pip[\d.]*|(?:\S*python[\d.]*|\{sys\.executable\})\s+-m\s+pip)\s+(?:-q+\s+)?install\b")
PIP_OUTPUT = re.compile(r"\s(?:[12&]?>>?\s*[/&]|\|(?!\|)).*")
VARIABLE = re.compile(r"(?<![$\{])\{(([A-Za-z_]\w*)[^{}]*)\}|\$([A-Za-z_]\w*)")


class UsageError(Exception):
    __module__ = "builtins"


def _statement_end(source: str, start: int) -> int:
    depth = 0
    for token in TOKEN.finditer(source, start):
        text = token.group()
        if text == "\n" and depth <= 0:
            return token.end()
        depth += (text in "([{") - (text in ")]}")
    return len(source)


def _rewrite(target: str, sign: str, rest: str) -> str:
    if sign in ("!", ""):
        if PIP_INSTALL.match(rest):
            return f"{target}{SELF}.pip({rest!r}, {{**globals(), **locals()}})"
        return f"{target}{SELF}.shell({rest!r}, {{**globals(), **locals()}}, {bool(target)})"
    name, arguments = (*rest.split(None, 1), "")[:2]
    if sign == "%" and name == "matplotlib":
        return "pass"
    if sign == "%" and name == "pip":
        return _rewrite(target, "!", rest)
    if sign == "%" and name == "time" and arguments:
        timed = translate(arguments)
        try:
            compile(timed, "", "eval", 0x2000, dont_inherit=True)
        except SyntaxError:
            return f"with {SELF}.Timer(): {target}{timed}"
        return f"{target}{SELF}.Timer().stop(({timed.rstrip()}{chr(10) if '#' in timed else ''}))"
    if name == "time":
        raise UsageError("%time needs a statement after it, and %%time must be alone on the cell's first line")
    lack = "guard rails turn off" if job.guarded() else "this image lacks"
    raise UsageError(f"{sign}{name} is not supported without IPython, which {lack}; these are: {SUPPORTED}")


def _statements(source: str) -> Iterator[str | re.Match[str]]:
    """The text of each Python statement, and a match for each magic."""
    at = 0
    while at < len(source):
        magic = MAGIC.match(source, at)
        start, at = at, magic.end() if magic else _statement_end(source, at)
        yield magic or source[start:at]


def _is_for_ipython(statement: str | re.Match[str], source: str) -> bool:
    if isinstance(statement, str):
        return bool(HELP.fullmatch(statement))
    _, target, sign, rest = statement.groups("")
    if sign in ("!", ""):
        return bool(target) or rest.startswith("!")
    name = rest.split()[0]
    if name == "time":
        return "await" not in source  # IPython's own cannot await.
    return sign == "%%" or name not in ("matplotlib", "pip")


def _python_for(statement: str | re.Match[str]) -> str:
    if isinstance(statement, str):
        return statement
    indent, target, sign, rest = statement.groups("")
    if sign == "%%" and rest.strip() == "time" and not COMMENT.sub("", statement.string[: statement.start()]).strip():
        return f"{SELF}.time_cell()"
    return indent + _rewrite(target, sign, rest.replace("\\\n", " ")) + "\n" * rest.count("\n")


def install() -> None:
    vars(sys.modules["builtins"])[SELF] = sys.modules[__name__]


def translate(source: str) -> str:
    """Translates a cell's magics to Python, and keeps its line numbers. It changes only the lines that start as no
    Python statement can."""
    install()
    statements = list(_statements(source))
    theirs = [_is_for_ipython(statement, source) for statement in statements]
    if not any(theirs) or not job.has_ipython():
        return "".join(map(_python_for, statements))
    if cell_magic := CELL_MAGIC.match(source):  # Its body is not Python. IPython allows no comment above it.
        source = "\n" * cell_magic[1].count("\n") + source[cell_magic.end(1) :].lstrip()
    else:
        source = "".join(
            one[0] if is_theirs and not isinstance(one, str) else _python_for(one)
            for one, is_theirs in zip(statements, theirs)
        )
    return str(job.start_ipython().translate(source))


class Timer:
    def __init__(self) -> None:
        self.cpu_s, self.wall_s = time.process_time(), time.perf_counter()

    def stop(self, value: object = None) -> object:
        cpu_s, wall_s = time.process_time() - self.cpu_s, time.perf_counter() - self.wall_s
        print(f"CPU times: total: {_duration(cpu_s)}\nWall time: {_duration(wall_s)}")
        return value

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stop()


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def time_cell() -> None:
    job.current.cleanups.append(Timer().stop)


def _expand(command: str, names: dict[str, Any]) -> str:
    """Fills in `{expression}` and `$name` where they begin with a Python variable, and leaves the rest to the shell."""

    def fill(match: re.Match[str]) -> str:
        expression, first, name = match.groups()
        if name:
            quoted = command.count("'", 0, match.start()) % 2
            return str(names[name]) if name in names and not quoted else match.group()
        try:
            return str(eval(expression, names)) if first in names else match.group()
        except Exception:
            return match.group()

    return VARIABLE.sub(fill, command)


def run(argv: list[str], stdin: bytes | None, capture: bool = False) -> subprocess.CompletedProcess[bytes]:
    """Runs a program. If sys.stdout or sys.stderr is a StringIO, as under %%capture, the program's output goes
    there."""
    held = [isinstance(stream, io.StringIO) for stream in (sys.stdout, sys.stderr)]
    stdout, stderr = (subprocess.PIPE if piped else None for piped in (held[0] or capture, held[1]))
    done = subprocess.run(argv, input=stdin, stdout=stdout, stderr=stderr, check=False)
    if held[0] and not capture:
        sys.stdout.write(done.stdout.decode(errors="replace"))
    if held[1]:
        sys.stderr.write(done.stderr.decode(errors="replace"))
    return done


def shell(command: str, names: dict[str, Any], capture: bool = False) -> list[str] | None:
    if job.guarded():
        raise PermissionError("shell commands are off in a session with allowed_imports or filesystem: false")
    done = run(
        ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", _expand(command, names)], None, capture
    )
    job.namespace["_exit_code"] = done.returncode
    return done.stdout.decode(errors="replace").splitlines() if capture else None


def _run_images_pip(words: list[str], failure: str) -> None:
    from . import packages

    command = shlex.join([sys.executable, "-m", "pip", "install", *words])
    shell(f"PIP_BREAK_SYSTEM_PACKAGES=1 {command}", {})
    if job.namespace["_exit_code"]:
        raise packages.InstallError(f"{failure}; see its output")


def _install(words: list[str]) -> None:
    from . import installs, packages, pip_command, pip_index

    may_run_pip = not job.guarded() and job.options.get("subprocesses") is not False
    if may_run_pip and pip_index.is_within(job.options.get("hosts") or [], words):
        _run_images_pip(words, "pip could not install from its index")
        importlib.invalidate_caches()
        job.run_package_hooks()
        return
    request = pip_command.Request(words, may_read_files=job.options.get("filesystem") is not False)
    if request.paths and job.guarded():
        raise packages.InstallError("paths are refused in a session with allowed_imports or filesystem: false")
    if options := pip_command.install(request, installs.fetch):
        _run_images_pip(words + options, "pip could not install from the files in the sandbox")


def pip(line: str, names: dict[str, Any]) -> None:
    line, _, following = line.partition("&&")
    _install(shlex.split(PIP_OUTPUT.sub("", _expand(PIP_INSTALL.sub("", line, count=1), names)), comments=True))
    if following.strip():
        command(following, names)


def command(line: str, names: dict[str, Any], capture: bool = False) -> list[str] | None:
    if not PIP_INSTALL.match(line):
        return shell(line, names, capture)
    pip(line, names)
    return None
