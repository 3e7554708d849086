"""Makes libraries act as they do in a notebook. kernel.py calls each function once its module is imported."""

from __future__ import annotations

import functools
import sys

from . import job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_COLUMNS = 500
ALTAIR_FRONT_ENDS = ("mimetype", "jupyterlab", "nteract", "jupyter", "notebook", "browser", "json")
CJK_FAMILIES = ("Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback")
# Font names that code commonly asks for when it draws Chinese, Japanese or Korean labels.
CJK_ALIASES = (
    *CJK_FAMILIES,
    *("SimHei", "SimSun", "Microsoft YaHei", "Microsoft JhengHei", "PingFang SC", "Heiti TC", "Arial Unicode MS"),
    *("Noto Sans CJK SC", "Noto Sans CJK TC", "Noto Sans CJK KR", "IPAexGothic", "IPAGothic", "MS Gothic", "Meiryo"),
    *("Yu Gothic", "Hiragino Sans", "Malgun Gothic", "NanumGothic", "AppleGothic"),
)


def pandas(module: Any) -> None:
    """Raises pandas' column limit. pandas would treat the pipe as a terminal, and hide columns beyond 80 characters."""
    module.set_option("display.max_columns", MAX_COLUMNS)
    known = sys.modules["pandas._config.config"]._registered_options  # reset_option() goes back to these.
    known["display.max_columns"] = known["display.max_columns"]._replace(defval=MAX_COLUMNS)


def pyplot(module: Any) -> None:
    from . import rich

    @functools.wraps(module.show)
    def show(*_: object, **__: object) -> None:
        rich.publish_figures()
        job.current.check_interrupt()

    module.show = show
    module.Figure.show = lambda figure, warn=True: rich.publish(figure)


def fonts(module: Any) -> None:
    """Adds a CJK font as the last fallback for all text. A setting would not last, since themes and cells replace
    `font.family`."""
    find = module.FontManager._find_fonts_by_props
    installed = {font.name for font in module.fontManager.ttflist}
    family = next((name for name in CJK_FAMILIES if name in installed), None)

    @functools.wraps(find)
    def find_with_fallback(manager: Any, *arguments: Any, **options: Any) -> list[object]:
        found = find(manager, *arguments, **options)
        if "afm" in (*arguments[1:2], options.get("fontext")):
            return list(found)
        return list(dict.fromkeys([*found, manager.findfont(module.FontProperties(family=[family]))]))

    if family:
        entry = next(font for font in module.fontManager.ttflist if font.name == family)
        for alias in sorted({*CJK_ALIASES} - installed):
            module.fontManager.ttflist.append(module.FontEntry(**{**vars(entry), "name": alias}))
        module.FontManager._find_fonts_by_props = find_with_fallback


def pillow(module: Any) -> None:
    """Makes show() return the image as an artifact. Pillow's own would start a viewer, and there is none."""
    from . import rich

    module.Image.show = lambda image, title=None: rich.publish(image)


def plotly(module: Any) -> None:
    """Makes show() return HTML as an artifact. Plotly's own needs a browser or Jupyter's front end."""
    from . import rich

    @functools.wraps(module.show)
    def show(fig: object, renderer: object = None, validate: bool = True, **options: object) -> None:
        to_html = sys.modules["plotly.io"].to_html
        rich.send("text/html", to_html(fig, options.get("config"), include_plotlyjs="cdn", validate=validate))

    module.show = show


def altair(module: Any) -> None:
    """Makes show() return the chart as an artifact, since Altair's own needs IPython. Renderers that need a front end,
    such as Jupyter's, are replaced by the HTML one."""
    from . import rich

    def enable(name: str | None = None, **options: object) -> object:
        return enable_any("html" if name in ALTAIR_FRONT_ENDS else name, **options)

    module.TopLevelMixin.show = lambda chart: rich.publish(chart)
    enable_any = module.renderers.enable
    module.renderers.enable = enable


def ipython(_: object) -> None:
    """Starts IPython's shell, without which IPython's display() would only print. A template has no session yet, so
    each of its forks starts its own shell."""
    if job.setup:
        job.start_ipython()


def start_method(module: Any) -> None:
    """Keeps `fork` as multiprocessing's default, which Python 3.14 changed. A fork starts sooner, and has all of the
    cells' variables."""
    module._default_context._default_context = module._concrete_contexts["fork"]


class UnbufferedOutput:
    """Unpickling this makes a spawned process's stdout line-buffered. A pool kills its processes or keeps them alive,
    so they might otherwise never flush."""

    def __reduce__(self) -> tuple[object, ...]:
        return exec, ("import sys; sys.stdout and sys.stdout.reconfigure(line_buffering=True)", {})


def loky(module: Any) -> None:
    describe = module.get_preparation_data
    module.get_preparation_data = lambda *given, **named: {**describe(*given, **named), "output": UnbufferedOutput()}


def pytest(module: Any) -> None:
    """Has edits.py watch test files. pytest uses its own loader for them, and pytest.main() in a cell loads each only
    once."""
    load = module.AssertionRewritingHook.exec_module

    def load_watched(hook: object, loaded: Any) -> None:
        if not job.is_library(loaded.__spec__.origin):
            from . import edits

            edits.watch(loaded.__name__, loaded.__spec__.origin)
        load(hook, loaded)

    module.AssertionRewritingHook.exec_module = load_watched


def spawn(module: Any) -> None:
    """Sends the cells' definitions to each spawned process, which would otherwise look for them in a main script that
    does not exist."""
    describe = module.get_preparation_data

    def describe_with_definitions(name: str) -> dict[str, object]:
        from . import spawning

        data: dict[str, object] = {**describe(name), "output": UnbufferedOutput()}
        if sys.modules["__main__"] is job.main_module:  # Not so under %run.
            data.pop("init_main_from_path", None)
            data["definitions"] = spawning.Definitions()
        return data

    module.get_preparation_data = describe_with_definitions
