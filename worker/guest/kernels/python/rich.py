"""Sends figures and rich forms, such as HTML, to the guest as parts. They become artifacts of the current job."""

from __future__ import annotations

import functools
import io
import sys
from binascii import a2b_base64
from collections.abc import Iterable
from typing import Any

from . import job

RICH_FORMS = (
    ("_repr_png_", "image/png"),
    ("_repr_jpeg_", "image/jpeg"),
    ("_repr_svg_", "image/svg+xml"),
    ("_repr_html_", "text/html"),
    ("_repr_markdown_", "text/markdown"),
)


def _send(media_type: str, data: object) -> bool:
    if isinstance(data, tuple):  # With metadata.
        data = data[0]
    if isinstance(data, str):
        data = a2b_base64(data) if media_type in ("image/png", "image/jpeg") else data.encode(errors="replace")
    if not isinstance(data, bytes):
        return False
    job.current.send_part("display", media_type, data)
    return True


def _warn(what: str, error: Exception) -> None:
    print(f"{what} could not be rendered: {type(error).__name__}: {error}", file=sys.stderr)


def _publish_figure(figure: Any) -> None:
    try:
        if figure.axes or len(figure.get_children()) > 1:  # An empty one has only its background.
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight")
            _send("image/png", png.getvalue())
    except Exception as error:
        _warn("A figure", error)


def publish_figures() -> None:
    """Closes them first, so that not even an interrupt leaves one for a later job."""
    registry = sys.modules["matplotlib._pylab_helpers"].Gcf
    figures = [manager.canvas.figure for _, manager in sorted(registry.figs.items())]
    if figures:
        registry.destroy_all()
    for figure in figures:
        _publish_figure(figure)


def adapt_pyplot(pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_: object, **__: object) -> None:
        publish_figures()
        job.current.check_interrupt()

    pyplot.show = show


def adapt_pillow(image_module: Any) -> None:
    """Its own show() would start a viewer, and there is none."""
    image_module.Image.show = lambda image, title=None: publish(image)


def publish(value: Any) -> None:
    """Sends the richest form that the value has, if any."""
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
        _publish_figure(value)
        return
    try:
        # Asking the type leaves out classes, mocks and proxies, which claim to have every method.
        for method, media_type in RICH_FORMS:
            if hasattr(type(value), method) and _send(media_type, getattr(value, method)()):
                return
        if hasattr(type(value), "_repr_mimebundle_"):
            bundle = value._repr_mimebundle_(include=None, exclude=None) or {}
            forms = bundle[0] if isinstance(bundle, tuple) else bundle
            any(_send(media_type, forms.get(media_type)) for _, media_type in RICH_FORMS)
    except NotImplementedError:
        return
    except Exception as error:
        _warn(f"A {type(value).__name__}", error)


def show(objects: Iterable[object]) -> None:
    for one in objects:
        print(repr(one))
        publish(one)
        job.current.check_interrupt()
