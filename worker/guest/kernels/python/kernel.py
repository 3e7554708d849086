"""The kernel's loop: takes a job, runs it where an interrupt can reach it, and reports how it ended."""

from __future__ import annotations

import builtins
import sys
from _signal import SIG_UNBLOCK, SIGINT, pthread_sigmask, signal  # type: ignore[import-not-found]
from _thread import _count as count_threads
from os import _exit, environ, getcwd, listdir

from . import cell, channel, job, plain, seeds, streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

MAX_MESSAGE_CHARACTERS = 8000
NEVER_RICH = (bool, int, float, str, bytes, list, tuple, dict, set)
WORKSPACE = getcwd()
# The function of libraries.py that adapts each module.
ADAPTERS = {
    "pandas": "pandas",
    "matplotlib.pyplot": "pyplot",
    "matplotlib.font_manager": "fonts",
    "PIL.Image": "pillow",
    "plotly.io._renderers": "plotly",
    "altair": "altair",
    "IPython": "ipython",
    "multiprocessing.context": "start_method",
    "multiprocessing.spawn": "spawn",
    "joblib.externals.loky.backend.spawn": "loky",
    "_pytest.assertion.rewrite": "pytest",
}


class ToolError(Exception):
    """The caller answered a tool call with an error."""

    __module__ = "builtins"


def _end_as_script() -> None:
    from . import ending

    ending.finish()
    streams.flush()


def _interruptible(work: Callable[[], object]) -> None:
    work()


def _on_interrupt(_: int, frame: FrameType | None) -> None:
    """Raises KeyboardInterrupt only inside _interruptible(), and never while the channel is in use. It checks the
    stack, because a signal could arrive just before a flag was set or cleared."""
    job.current.interrupted = True
    while frame and frame.f_code is not channel.send.__code__ and frame.f_code.co_name != "_take_answers":
        if frame.f_code is _interruptible.__code__:
            raise KeyboardInterrupt
        frame = frame.f_back


def _attempt(work: Callable[[], object]) -> BaseException | None:
    try:
        _interruptible(work)
    except BaseException as error:
        return error
    return None


def _prepare(current: job.Job, namespace: dict[str, Any]) -> None:
    request = current.request
    if request.get("env"):
        from . import environment

        environment.apply(request["env"])
    if request.get("globals"):
        job.namespace.update(request["globals"])
        namespace.update(request["globals"])
    if request.get("tools"):
        from . import calls

        calls.offer_tools(current, namespace)


def _report_value(current: job.Job, value: object) -> None:
    try:
        current.set_value(plain.encode(value, job.max_part_bytes()))
    except plain.TooLarge as reason:
        job.warn(f"The result has no value, because it is {reason}.")
    except Exception:  # Not plain, or a subclass that fails when it is read.
        current.fields.pop("value", None)
    _report_repr(current, value)
    if type(value) not in NEVER_RICH:
        from . import rich

        rich.publish_last(value)


def _report_repr(current: job.Job, value: object) -> None:
    try:
        text = repr(value)
    except Exception as error:
        text = f"<{type(value).__name__} object, whose repr raised {type(error).__name__}: {error}>"
    inline = current.inline_text("repr", text)
    current.fields["repr"] = plain.encode(inline, channel.MAX_LINE_BYTES)


def _call_each(hooks: list[Callable[[], None]]) -> None:
    for hook in hooks:
        hook()


def _run() -> None:
    current = job.current
    request = current.request
    if request["type"] == "execute":
        _prepare(current, job.namespace)
        # Define __file__ only for code that mentions it, because libraries would try to read that file.
        if current.last and "__file__" in request["code"]:
            job.namespace.setdefault("__file__", f"{WORKSPACE}/main.py")
        if job.before_cell:
            _call_each(job.before_cell)
        value = cell.run(request["code"], job.namespace)
        if value is not None and not channel.in_forked_child():
            vars(builtins)["_"] = value
            _report_value(current, value)
    elif request["type"] == "invoke":
        from . import invoke

        module = invoke.new_module()
        _prepare(current, vars(module))
        value = invoke.call_handler(current, module)
        if not channel.in_forked_child():
            invoke.report(current, value)
            _report_repr(current, value)
    elif request["type"] in ("save", "load"):
        from . import checkpoint

        current.fields["lost"] = plain.encode(checkpoint.handle(request), channel.MAX_LINE_BYTES)
    else:
        from . import installs

        current.set_value(plain.encode(installs.run_op(current), job.max_part_bytes()))


def _exit_code(error: BaseException) -> int:
    """What the interpreter would exit with."""
    if not isinstance(error, SystemExit):
        return 1
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _report_error(current: job.Job, error: BaseException) -> None:
    """Fills in the `error` of `done`. Each step may run the cell's code, such as __str__, and so may fail or hang. The
    results of the earlier steps are then kept."""
    report: dict[str, str | None] = {"name": job.shortened_name(type(error).__name__), "message": ""}

    def add_message() -> None:
        report["message"] = job.valid_utf8(str(error), MAX_MESSAGE_CHARACTERS).decode()

    def add_traceback() -> None:
        from . import errors

        report["traceback"] = current.inline_text("traceback", errors.format_traceback(error))

    _attempt(add_message)
    if isinstance(error, job.NamedError):
        report["name"] = error.name
    elif isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            _attempt(lambda: streams.output(2).write(f"{report['message']}\n"))
    elif _attempt(add_traceback):
        _attempt(add_traceback)  # Try once more: the guest's next interrupt is half a second away.
    if isinstance(error, MemoryError):
        current.fields["status"] = b'"out_of_memory"'
    current.fields["error"] = channel.line_of(**report)


def _handle(request: dict[str, Any]) -> None:
    current = job.current = job.Job(request)
    streams.reset()
    # Drop the cached listing of the workspace, which misses a file that was created in the same clock tick.
    sys.path_importer_cache.pop(WORKSPACE, None)
    error = _attempt(_run)
    exit_code = 0 if error is None else _exit_code(error)
    _attempt(streams.flush)
    if channel.in_forked_child():
        _exit(exit_code)

    _listen_for_interrupts()
    if job.after_cell and "code" in request:
        for hook in job.after_cell:
            _attempt(hook)
    if current.last and (count_threads() or "atexit" in sys.modules) and not current.interrupted:
        _attempt(_end_as_script)
    _attempt(streams.finish_files if current.last else streams.flush_variables)
    if error is not None and exit_code:
        _report_error(current, error)
    del error
    if "matplotlib.pyplot" in sys.modules:
        from . import rich

        _attempt(rich.publish_figures)
    current.running = False
    while current.cleanups:
        try:
            current.cleanups.pop()()
        except Exception:  # A cell broke what it needs; the result matters more.
            continue
    fields = b""
    for name in current.fields:
        fields += b',"%s":%s' % (name.encode(), current.fields[name])
    channel.send(b'{"type":"done","count":%d,"exit_code":%d%s}' % (request["count"], exit_code, fields))


def _listen_for_interrupts() -> None:
    signal(SIGINT, _on_interrupt)
    pthread_sigmask(SIG_UNBLOCK, (SIGINT,))


def display(*objects: object, **options: object) -> object:
    """Prints each object, and returns its richest form, such as HTML or a PNG, as an artifact."""
    from .rich import show

    return show(objects, options)


def _adapt(module: Any) -> None:
    from . import libraries

    try:
        getattr(libraries, ADAPTERS[module.__spec__.name])(module)
    except Exception:  # An unexpected version, or a cell's own module of that name. The import must still work.
        return


def _watch_sources() -> None:
    """Has edits.py watch the source files that are not a library's. It hooks path_stats(), which the loader calls just
    before it loads or reloads a file."""
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    read_times = loader.path_stats

    def path_stats(self: Any, path: str) -> object:
        if not job.is_library(path):
            from . import edits

            edits.watch(self.name, path)
        return read_times(self, path)

    loader.path_stats = path_stats


def _start(standard_library: list[str]) -> None:
    libraries = [job.setup["packages"], *sys.path]
    # As in IPython, the workspace comes after the standard library: a stray random.py breaks no import.
    others = [entry for entry in sys.path if entry not in standard_library and entry != job.setup["packages"]]
    sys.path[:] = [*standard_library, "", WORKSPACE, job.setup["packages"], *others]
    sys.argv[:] = [""]
    sys.dont_write_bytecode = True
    sys.modules["_sandfleet.main"] = sys.modules["__main__"]
    sys.modules["__main__"] = job.main_module
    job.namespace["__builtins__"] = builtins
    vars(builtins).update(display=display, ToolError=ToolError)
    job.initial.update(path=sys.path[:], environment=environ.copy(), folder=WORKSPACE)
    job.standard_library += standard_library
    _watch_sources()
    _attempt(job.run_package_hooks)
    sys.meta_path.append(job.LateInstalls)
    if "IPython" in sys.modules:  # A template has preloaded it.
        _attempt(lambda: _adapt(sys.modules["IPython"]))
    for name in job.setup.get("preload") or ():
        _attempt(lambda name=name: builtins.__import__(name))  # type: ignore[misc]
    if job.guarded():
        from . import guards

        guards.enforce(job.options, libraries)


def _remember_driver(files: dict[str, bytes]) -> None:
    """Reads the driver's files into memory. They load on first use, and by then a cell may have removed their
    folder."""
    folder = __file__.rpartition("/")[0]
    for name in listdir(folder):
        with open(f"{folder}/{name}", "rb") as file:
            files[file.name] = file.read()


def serve(standard_library: list[str], on_import: dict[str, Callable[[Any], None]], files: dict[str, bytes]) -> None:
    on_import.update(dict.fromkeys(ADAPTERS, _adapt), linecache=cell.publish_sources)
    if sys.argv[1:] == ["template"]:
        from . import script, template

        _remember_driver(files)
        template.serve()
    _listen_for_interrupts()
    channel.take_descriptors()
    try:
        job.setup.update(channel.receive())
        job.options.update(job.setup.get("options") or {})
        if job.options.get("writable") and not files:
            _remember_driver(files)
        streams.reset()
        _start(standard_library)
        channel.send(channel.line_of(type="ready", interpreter="python " + sys.version.split()[0]))
        while True:
            request = channel.receive()
            if request.get("script"):  # Only a template's fork gets one.
                channel.restore_standard_descriptors("stdin" in request)
                script.become(request["script"])
            if request["type"] in ("execute", "invoke", "install", "save", "load"):
                _handle(request)
            elif request["type"] == "reseed":
                seeds.renew(request["all"])
    except EOFError:
        _exit(0)
    except OSError:
        _attempt(lambda: streams.output(2).write("The kernel cannot go on, because its own descriptors were closed.\n"))
        _exit(1)
