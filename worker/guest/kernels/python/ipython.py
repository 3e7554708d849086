"""The image's own IPython, joined to this kernel. job.start_ipython() loads this module, which starts the shell.

The kernel still runs the cells. The shell translates their magics, runs those, and formats what is displayed.
"""

# mypy: disable-error-code="import-not-found, import-untyped"
from __future__ import annotations

import ast
import atexit
import builtins
import os
import shlex
import shutil
import sys
from types import SimpleNamespace
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import PlainTextFormatter
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.display import DisplayObject, display
from IPython.lib.pretty import pretty
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from . import cell, job, magics, rich

VALUE_FORMS = [media_type for _, media_type in rich.RICH_FORMS]
DISPLAY_FORMS = [*VALUE_FORMS, "image/gif", "image/webp", "application/pdf", "text/latex", "application/json"]
SHOW_VALUE = "__sandfleet_show__"

_updatable: dict[str, dict[str, Any]] = {}  # By display id. Only a job's last version of each becomes an artifact.


class Publisher(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, transient: Any = None, **__: object) -> None:
        if "text/plain" in data:
            print(data["text/plain"])
        if transient and "display_id" in transient:
            _updatable[transient["display_id"]] = data
        else:
            rich.send_richest(data, DISPLAY_FORMS)
        job.current.check_interrupt()

    def clear_output(self, wait: bool = False) -> None:
        """A reply keeps all of its output."""


class TextFormatter(PlainTextFormatter):  # type: ignore[misc]
    def __call__(self, value: object) -> object:
        """Uses repr(), as the kernel does without IPython, unless the value's own class defines _repr_pretty_."""
        return pretty(value) if "_repr_pretty_" in vars(type(value)) else super().__call__(value)


def _names_of_caller() -> dict[str, Any]:
    """The variables to expand in a shell command. There are none if a magic is calling, as IPython has expanded them
    already."""
    frame = sys._getframe(2)
    is_magic = str(frame.f_globals.get("__name__")).startswith("IPython.")
    return {} if is_magic else {**frame.f_globals, **frame.f_locals}


class Shell(InteractiveShell):  # type: ignore[misc]
    def init_virtualenv(self) -> None:
        """IPython would add another interpreter's packages to sys.path."""

    def init_user_ns(self) -> None:
        """Leaves out IPython's `In`, `Out`, `exit` and `open`, so that cells do not change once it has started."""
        self.user_ns["_dh"] = self.user_ns_hidden["_dh"] = self.history_manager.dir_hist  # %cd needs it.

    def system(self, cmd: str) -> None:
        magics.command(cmd, _names_of_caller())

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> object:
        lines = magics.command(cmd, _names_of_caller(), capture=True) or []
        return SList(lines) if split else LSString("".join(f"{line}\n" for line in lines))

    def run_cell(self, raw_cell: str, *_: object, **__: object) -> object:
        """For magics such as %%capture. An error ends the outer cell too."""
        outcome = ExecutionResult(None)
        outcome.result = cell.run(raw_cell, self.user_ns)
        if outcome.result is not None:
            display(outcome.result)
        return outcome

    def showtraceback(self, exc_tuple: Any = None, *_: object, **__: object) -> None:
        """Raises the error again. Magics such as %run report an error here and go on, which would make a failed job
        `ok`. A formatter's error only gives a warning."""
        error = (exc_tuple or sys.exc_info())[1]
        if isinstance(error, Exception) and sys._getframe(1).f_globals.get("__name__") == "IPython.core.formatters":
            rich.warn("An object", error)
        elif error is not None:
            raise error

    def enable_gui(self, gui: object = None) -> None:
        """There is no screen."""

    def enable_matplotlib(self, gui: object = None) -> tuple[None, str]:
        """Figures are always returned."""
        return None, "inline"


def _pip(line: str) -> None:
    """Installs packages from the operator's allowlist."""
    magics.command(f"pip {line}", {})


def _run_directly(started: Any, name: str) -> None:
    """Makes a script magic, such as %%bash, run its program directly. IPython 8 decodes output in pieces of 100 bytes,
    which corrupts a character that spans two. It also only prints that a program is missing, which would make the job
    `ok`."""
    with_options = started.find_cell_magic(name)

    def run(line: str, body: str) -> object:
        argv = ([] if name == "script" else [name]) + shlex.split(line)
        if argv and not argv[0].startswith("-") and not shutil.which(argv[0]):
            raise magics.UsageError(f"%%{name}: there is no program {argv[0]} on the PATH")
        if len(argv) != 1 or argv[0].startswith("-"):
            return with_options(line, body)
        magics.run(argv, body.encode(errors="replace")).check_returncode()
        return None

    started.register_magic_function(run, "cell", name)


def _start() -> Any:
    config = Config()
    config.HistoryManager.enabled = False
    config.HistoryManager.hist_file = ":memory:"
    folder = f"{os.path.dirname(job.setup['packages'])}/ipython"
    os.makedirs(folder, exist_ok=True)
    # IPython adds names to its namespace as it starts, so it starts with a scratch module and gets the cells' later.
    module = type(sys)("__main__")
    options = {"colors": "nocolor", "cache_size": 0, "display_page": True, "display_pub_class": Publisher}
    main, own_display = sys.modules["__main__"], vars(builtins).get("display")
    try:
        started = Shell.instance(config=config, ipython_dir=folder, user_module=module, **options)
    finally:
        sys.modules["__main__"] = main
        vars(builtins)["display"] = own_display
    started.user_module, started.user_ns = job.main_module, job.namespace
    started.ns_table.update(user_global=job.namespace, user_local=job.namespace)
    started.init_user_ns()
    started.builtin_trap.auto_builtins.clear()  # It would hide exit() from the code that a magic runs.
    started.db = {}  # Without the package pickleshare, IPython's own db warns at each %cd.
    for name in "script", *started.magics_manager.registry["ScriptMagics"].script_magics:
        _run_directly(started, name)
    started.register_magic_function(_pip, "line", "pip")
    formatters = started.display_formatter.formatters
    formatters["text/plain"] = TextFormatter(parent=started.display_formatter, pprint=False)
    formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", rich.draw_now)
    atexit.unregister(started.atexit_operations)  # It would delete the variables before a cell's own handlers run.
    if not job.guarded():
        vars(builtins)["get_ipython"] = started.get_ipython
    return started


def _describe_cell() -> SimpleNamespace:
    code = job.current.request.get("code", "")
    flags = {"store_history": False, "silent": False, "shell_futures": True}
    return SimpleNamespace(raw_cell=code, transformed_cell=code, cell_id=None, **flags)


def _before_cell() -> None:
    shell.events.trigger("pre_execute")
    shell.events.trigger("pre_run_cell", _describe_cell())


def _after_cell() -> None:
    while _updatable:
        rich.send_richest(_updatable.pop(next(iter(_updatable))), DISPLAY_FORMS)
    shell.events.trigger("post_execute")
    shell.events.trigger("post_run_cell", ExecutionResult(_describe_cell()))


def translate(source: str) -> str:
    """IPython drops leading blank lines, which would shift the line numbers of a traceback."""
    blank = source[: len(source) - len(source.lstrip())].count("\n")
    return "\n" * blank + str(shell.input_transformer_manager.transform_cell(source))


def show_value(value: object) -> None:
    if value is not None:
        display(value)


def show_other_values(tree: ast.Module) -> None:
    """Follows ast_node_interactivity = "all". The cell's last value is out of the tree already."""
    if shell.ast_node_interactivity != "all":
        return
    vars(builtins)[SHOW_VALUE] = show_value
    for statement in tree.body:
        if isinstance(statement, ast.Expr):
            call = ast.Call(ast.Name(SHOW_VALUE, ast.Load()), [statement.value], [])
            statement.value = ast.fix_missing_locations(ast.copy_location(call, statement))


def publish_value(value: object) -> None:
    """A cell's last value. Its text is in the reply already."""
    forms = DISPLAY_FORMS if isinstance(value, DisplayObject) else VALUE_FORMS
    rich.send_richest(shell.display_formatter.format(value, include=forms)[0], forms)


def schedule_reload(name: str) -> bool:
    """Makes %autoreload reload the module, and returns whether %autoreload covers it. By itself, %autoreload would miss
    a change made before it was turned on."""
    reloader = getattr(shell.magics_manager.registry.get("AutoreloadMagics"), "_reloader", None)
    if not reloader or not reloader.enabled or name in reloader.skip_modules:
        return False
    if covers := bool(reloader.check_all or name in reloader.modules):
        reloader.modules_mtimes[name] = 0
    return covers


shell = _start()
job.ipython = sys.modules[__name__]
job.before_cell.append(_before_cell)
job.after_cell.append(_after_cell)
