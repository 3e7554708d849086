"""Serves a cell that names IPython. On an image that lacks it, this module stands in for IPython.display."""

from __future__ import annotations

import ast
import os

from . import job
from .kernel import display

__all__ = ["HTML", "SVG", "Image", "Latex", "Markdown", "Math", "clear_output", "display"]


class _Shown:
    def __init__(self, data: object = None, url: str | None = None, filename: str | None = None, **_: object) -> None:
        if url:
            raise ValueError("url is not supported here; give data or filename")
        if filename is None and self._names_file(data):
            filename = str(data)
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read()
        self.data = data

    def _names_file(self, data: object) -> bool:
        return isinstance(data, (str, os.PathLike)) and os.path.isfile(data)

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"


class HTML(_Shown):
    def _repr_html_(self) -> object:
        return self.data


class SVG(_Shown):
    def _repr_svg_(self) -> object:
        return self.data


class Markdown(_Shown):
    def _repr_markdown_(self) -> object:
        return self.data


class Latex(Markdown):
    pass


class Math(_Shown):
    def _repr_markdown_(self) -> object:
        return f"$${str(self.data).strip('$')}$$"


class Image(_Shown):
    def _names_file(self, data: object) -> bool:
        return isinstance(data, (str, os.PathLike))

    def _repr_png_(self) -> object:
        return self.data if isinstance(self.data, bytes) and self.data.startswith(b"\x89PNG") else None

    def _repr_jpeg_(self) -> object:
        if isinstance(self.data, bytes) and self.data.startswith(b"\xff\xd8"):
            return self.data
        raise ValueError("only PNG and JPEG are supported here")


def clear_output(wait: bool = False) -> None:
    """A reply keeps all of its output."""


def prepare(tree: ast.Module) -> None:
    if job.has_ipython():
        if any(isinstance(node, ast.Name) and node.id == "get_ipython" for node in ast.walk(tree)):
            job.start_ipython()
    elif not job.guarded():
        _redirect_imports(tree)


def _redirect_imports(tree: ast.Module) -> None:
    """Points the cell's imports of IPython.display at this module. No stand-in goes into sys.modules, since a library
    that found IPython there would expect all of it."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.ImportFrom) or node.level:
            continue
        names = {alias.name for alias in node.names}
        if node.module in ("IPython.display", "IPython.core.display") and names <= {*__all__, "*"}:
            node.module = __name__
        elif node.module == "IPython" and names == {"display"}:
            node.module = __package__
            for alias in node.names:
                alias.name, alias.asname = "notebook", alias.asname or "display"
