"""Sends figures and rich forms, such as HTML, to the guest as parts. They become artifacts of the current job."""

from __future__ import annotations

import io
import sys
from binascii import a2b_base64
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from . import channel, job

RICH_FORMS = (
    ("_repr_png_", "image/png"),
    ("_repr_jpeg_", "image/jpeg"),
    ("_repr_svg_", "image/svg+xml"),
    ("_repr_html_", "text/html"),
    ("_repr_markdown_", "text/markdown"),
)
BINARY_FORMS = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")

_displayed: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # The hash of each figure's latest PNG.
_is_value = False  # What is being sent is a form of the cell's last value.


def send(media_type: str, data: object) -> bool:
    if isinstance(data, tuple):  # With metadata.
        data = data[0]
    if media_type == "application/json" and data is not None:
        import json

        data = json.dumps(data, default=repr)
    if isinstance(data, str):
        data = a2b_base64(data) if media_type in BINARY_FORMS else data.encode(errors="replace")
    if not isinstance(data, bytes):
        return False
    if channel.in_forked_child():
        job.warn("What a child process displays is not returned. Save it to a file.")
    job.current.send_part("display", media_type, data, is_value=_is_value)
    return True


def send_richest(forms: dict[str, object], media_types: Iterable[str]) -> None:
    any(send(media_type, forms.get(media_type)) for media_type in media_types)


def warn(what: str, error: Exception) -> None:
    print(f"{what} could not be rendered: {type(error).__name__}: {error}", file=sys.stderr)


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def _displays_itself(value: object) -> bool:
    return hasattr(type(value), "_ipython_display_")


def _draw(figure: Any) -> bytes | None:
    try:
        if figure.axes or len(figure.get_children()) > 1:  # An empty one has only its background.
            png = io.BytesIO()
            figure.savefig(png, format="png", bbox_inches="tight")
            return png.getvalue()
    except Exception as error:
        warn("A figure", error)
    return None


def draw_now(figure: Any) -> bytes | None:
    """For display(). The figure stays open, since the cell may go on to change or save it."""
    png = _draw(figure)
    _displayed[figure] = hash(png)
    return png


def publish_figures() -> None:
    """Sends the open figures. It closes them first, so that not even an interrupt can leave one for a later job."""
    registry = sys.modules["matplotlib._pylab_helpers"].Gcf
    figures = [manager.canvas.figure for _, manager in sorted(registry.figs.items())]
    if figures:
        registry.destroy_all()
    for figure in figures:
        if hash(png := _draw(figure)) != _displayed.pop(figure, None):
            send("image/png", png)


def publish_last(value: Any) -> None:
    """A cell's last value."""
    global _is_value
    if _is_figure(value) and "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(value)  # Or the end of the cell would draw it again.
    elif _displays_itself(value) and not job.ipython and job.has_ipython():
        job.start_ipython()
    _is_value = True
    try:
        publish(value)
    finally:
        _is_value = False


def publish(value: Any) -> None:
    """Sends the richest form that the value has, if any."""
    try:
        if _is_figure(value):
            send("image/png", draw_now(value))
        elif job.ipython:
            job.ipython.publish_value(value)
        else:
            _publish_own_form(value)
    except NotImplementedError:
        return
    except Exception as error:
        warn(f"A {type(value).__name__}", error)


def _publish_own_form(value: Any) -> None:
    """Looks for the methods on the value's type. Classes, mocks and proxies may appear to have them, but do not
    work."""
    for method, media_type in RICH_FORMS:
        if hasattr(type(value), method) and send(media_type, getattr(value, method)()):
            return
    if hasattr(type(value), "_repr_mimebundle_"):
        bundle = value._repr_mimebundle_(include=None, exclude=None) or {}
        send_richest(bundle[0] if isinstance(bundle, tuple) else bundle, [media_type for _, media_type in RICH_FORMS])


def show(objects: Sequence[object], options: dict[str, object]) -> object:
    """display(). IPython's own is needed for options, and for an object that displays itself."""
    needs_ipython = options or any(map(_displays_itself, objects))
    if job.ipython or (needs_ipython and job.has_ipython()):
        return job.start_ipython().display(*objects, **options)
    for one in objects:
        print(repr(one))
        publish(one)
        job.current.check_interrupt()
    return None
