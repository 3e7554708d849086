"""Compiles and runs one cell for kernel.py, and keeps each cell's source for tracebacks and checkpoints."""

from __future__ import annotations
import __future__

import _ast
import sys

from . import job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

COROUTINE = 0x80
FUTURE_FLAGS = __future__.annotations.compiler_flag

sources: dict[str, str] = {}  # By file name.
_unpublished: list[str] = []
_last_number = 0
flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def remember(source: str, kind: str) -> str:
    """Names a source, and keeps it for tracebacks, warnings and inspect."""
    global _last_number
    _last_number += 1
    filename = f"<{kind} {_last_number}>"
    _keep(filename, source)
    return filename


def adopt(filename: str, source: str) -> None:
    """Keeps a source under an existing file name, which may come from the kernel that wrote a checkpoint."""
    global _last_number
    _last_number = max(_last_number, int(filename[:-1].rpartition(" ")[2]))
    _keep(filename, source)


def _keep(filename: str, source: str) -> None:
    sources[filename] = source
    _unpublished.append(filename)
    if "linecache" in sys.modules:
        publish_sources()


def publish_sources(linecache: Any = None) -> None:
    """Adds the cells' sources to linecache. That is slow to import, so this waits until other code has imported it."""
    cache = getattr(linecache or sys.modules.get("linecache"), "cache", None)
    while cache is not None and _unpublished:
        filename = _unpublished.pop()
        lines = sources[filename].removesuffix("\n").split("\n")
        cache[filename] = (len(sources[filename]), None, [line + "\n" for line in lines], filename)


def _parse(source: str, filename: str) -> _ast.Module:
    try:
        tree: _ast.Module = compile(source, filename, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
    except IndentationError:
        if not source.lstrip("\n").startswith((" ", "\t")) or not (block := _parse_indented(source)):
            raise
        return block
    return tree


def _parse_indented(source: str) -> _ast.Module | None:
    """A cell that is indented as a whole. Removing the indent instead would change its multi-line strings."""
    import ast

    try:
        [block] = ast.parse(f"if 1:\n{source}").body
    except (SyntaxError, ValueError):
        return None
    return ast.increment_lineno(ast.Module(vars(block)["body"], []), -1) if not vars(block)["orelse"] else None


def _is_silenced(source: str, last: _ast.stmt) -> bool:
    if ";" not in source:
        return False
    line = source.split("\n")[(last.end_lineno or 1) - 1]
    return line.encode()[last.end_col_offset :].lstrip().startswith(b";")


def _mentions_ipython(source: str) -> bool:
    return "IPython" in source or "get_ipython" in source


def _compile_expression(source: str, filename: str) -> CodeType | None:
    """A fast path that compiles a one-line expression without building a syntax tree. It skips a line that may be a
    statement, and a line with a backslash, since a second parse would repeat any warning about an escape."""
    line = source.rstrip("\n")
    if "\n" in line or "=" in line or ";" in line or "\\" in line:
        return None
    try:
        code: CodeType = compile(line, filename, "eval", flags, True)
    except SyntaxError:
        return None
    return code


def _compile(source: str, filename: str) -> list[CodeType]:
    """Pieces to run in turn, of which the last gives the cell's value."""
    global flags
    is_plain = not job.ipython and not _mentions_ipython(source)
    if is_plain and (code := _compile_expression(source, filename)):
        return [code]
    tree = None
    try:
        tree = _parse(source, filename)
    except SyntaxError:
        if not any(sign in source for sign in ("%", "!", "?", "pip")):
            raise
    if tree is None:
        from . import magics

        source = magics.translate(source)
        tree = _parse(source, filename)

    if _mentions_ipython(source):
        from . import notebook

        notebook.prepare(tree)
    body = tree.body
    last = body[-1] if body else None
    result = None
    if isinstance(last, _ast.Expr) and not _is_silenced(source, last):
        result = last.value
        body.pop()
    if job.ipython:
        job.ipython.show_other_values(tree)
    pieces = []
    try:
        if body:
            pieces.append(compile(tree, filename, "exec", flags, dont_inherit=True))
            flags |= pieces[0].co_flags & FUTURE_FLAGS
    except SyntaxError as error:
        if "'return' outside function" not in error.msg:
            raise
    else:
        if result:
            pieces.append(compile(_ast.Expression(result), filename, "eval", flags, dont_inherit=True))
        return pieces

    from . import toplevel

    flags |= toplevel.future_flags(body) & FUTURE_FLAGS
    return [toplevel.compile_returning(body, result, filename, flags & FUTURE_FLAGS)]


def normalize(source: str) -> str:
    return source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def awaits(pieces: list[CodeType]) -> bool:
    return bool(pieces and (pieces[0].co_flags | pieces[-1].co_flags) & COROUTINE)


def run(source: str, namespace: dict[str, Any]) -> object:
    source = normalize(source)
    value = None
    namespace.pop("__warningregistry__", None)  # It would hide a warning that another cell gave on the same line.
    pieces = _compile(source, remember(source, "cell"))
    if awaits(pieces) or "asyncio" in source or "get_event_loop" in source:
        from . import awaiting

        if awaits(pieces) or awaiting.starts_task(pieces):
            return awaiting.run(pieces, namespace)
        awaiting.offer_loop()
    for piece in pieces:
        value = eval(piece, namespace)
    return value
