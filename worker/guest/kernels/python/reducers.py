"""Teaches pickle to save objects that it would save only by name, or not at all. The main ones are the functions and
classes that cells define."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _thread
import abc
import contextlib
import copyreg
import enum
import functools
import gc
import importlib.util
import io
import marshal
import pickle
import sys
import types

from . import cell, job, rebuild

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

HEAP_TYPE = 1 << 9
BUILT_IN_TYPES = {id(kind): name for name, kind in vars(types).items() if isinstance(kind, type)}
FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
NEEDED_TO_MAKE_A_CLASS = ("__module__", "__slots__", "__orig_bases__")
MADE_WITH_A_CLASS = ("__dict__", "__weakref__", "_abc_impl", "__slotnames__")
ENUM_BASES = (int, float, str, bytes, tuple, object)


def _is_importable(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    if found is job.main_module:
        return False
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _module(module: types.ModuleType) -> Any:
    name = module.__name__
    if sys.modules.get(name) is not module or (module.__spec__ is None and module is not job.main_module):
        raise pickle.PicklingError(f"the module {name} cannot be imported by its name")
    # `import a.b` binds only `a`.
    submodules = sorted(one for one in sys.modules.copy() if one.startswith(f"{name}.") and "._" not in one)
    return rebuild.module, (name, submodules)


class _GlobalsOf:
    def __init__(self, module: types.ModuleType) -> None:
        self.module = module

    def __reduce__(self) -> Any:
        return vars, (self.module,)


def _function(function: Any) -> Any:
    if _is_importable(function):
        return NotImplemented
    names = function.__globals__
    home = sys.modules.get(names.get("__name__"))
    if names is not job.namespace and home is not None and vars(home) is names:
        names = _GlobalsOf(home)
    attributes = {name: getattr(function, name) for name in (*FUNCTION_ATTRIBUTES, "__dict__")}
    # Reading __annotations__ would evaluate those that Python 3.14 defers.
    for name in "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__", "__type_params__":
        if getattr(function, name, None):
            attributes[name] = getattr(function, name)
    arguments = (function.__code__, names, None, None, function.__closure__)
    return types.FunctionType, arguments, attributes, None, None, rebuild.set_attributes


def _code(code: types.CodeType) -> Any:
    try:
        data = marshal.dumps(code, 2)  # Later versions' bytes vary with reference counts.
    except ValueError:
        data = marshal.dumps(code)
    return rebuild.code, (importlib.util.MAGIC_NUMBER, data, cell.sources.get(code.co_filename))


def _closure_cell(one: types.CellType) -> Any:
    try:
        return types.CellType, (), {"cell_contents": one.cell_contents}, None, None, rebuild.set_attributes
    except ValueError:
        return types.CellType, ()


def _class(kind: type) -> Any:
    if not kind.__flags__ & HEAP_TYPE or _is_importable(kind):
        is_hidden = id(kind) in BUILT_IN_TYPES and not _is_importable(kind)
        return (getattr, (types, BUILT_IN_TYPES[id(kind)])) if is_hidden else NotImplemented
    members = {
        name: member
        for name, member in vars(kind).items()
        if name not in MADE_WITH_A_CLASS
        and not (type(member) is types.MemberDescriptorType and member.__objclass__ is kind)
    }
    first = {name: members.pop(name) for name in NEEDED_TO_MAKE_A_CLASS if name in members}
    first["__qualname__"] = kind.__qualname__
    references = _abc._get_dump(kind)[0] if isinstance(kind, abc.ABCMeta) else ()
    registered = [subclass for reference in references if (subclass := reference())]
    arguments = (type(kind), kind.__name__, kind.__bases__, first)
    return rebuild.empty_class, arguments, (members, registered), None, None, rebuild.fill_class


def _enum_member(member: enum.Enum) -> Any:
    if _is_importable(type(member)):
        return NotImplemented
    base: Any = next(base for base in type(member).__mro__ if not base.__flags__ & HEAP_TYPE)
    if base not in ENUM_BASES:
        raise pickle.PicklingError(f"an enumeration of {base.__name__}")
    arguments = (base, type(member), () if base is object else base.__getnewargs__(member))
    return rebuild.enum_member, arguments, vars(member), None, None, rebuild.update_attributes


def _cached_function(function: Any) -> Any:
    if _is_importable(function):
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return rebuild.cached_function, (function.__wrapped__, function.cache_parameters()), attributes


def _type_variable(variable: Any) -> Any:
    if getattr(sys.modules.get(variable.__module__), variable.__name__, None) is variable:
        if variable.__module__ != "__main__":
            return NotImplemented
    options = {name: getattr(variable, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")}
    options = {name: value for name, value in options.items() if value and value is not type(None)}
    return rebuild.type_variable, (type(variable), variable.__name__, getattr(variable, "__constraints__", ()), options)


def _lock(lock: Any) -> Any:
    is_reentrant = type(lock) is not _thread.LockType
    if not repr(lock).startswith("<unlocked"):
        raise pickle.PicklingError("a lock that is held")
    return rebuild.lock, (is_reentrant,)


def _file(file: Any) -> Any:
    if file.closed:  # What `with open(...) as file` leaves behind.
        return rebuild.closed_file, (file.name, file.mode)
    for name in "stdout", "stderr":
        if file is getattr(sys, name):
            return rebuild.standard_stream, (name,)
    return NotImplemented


def _descriptor(descriptor: Any) -> Any:
    if descriptor.__name__ not in vars(descriptor.__objclass__):  # From Python 3.15, classes share that of __dict__.
        return type(None), ()
    return rebuild.class_member, (descriptor.__objclass__, descriptor.__name__)


def _method(method: types.MethodType) -> Any:
    """Saves a bound method as its function and its object. Pickle would look the method up by name, which fails while
    its class is still being restored."""
    function: Any = method.__func__
    if type(function) is types.FunctionType and not _is_importable(function):
        return types.MethodType, (function, method.__self__)
    return NotImplemented


def _weak_map(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _dict_view(view: Any) -> Any:
    return getattr(dict, type(view).__name__.removeprefix("dict_")), tuple(gc.get_referents(view))


BY_TYPE: dict[type, Callable[[Any], Any]] = {
    types.FunctionType: _function,
    types.CodeType: _code,
    types.CellType: _closure_cell,
    types.MethodType: _method,
    types.MappingProxyType: lambda proxy: (types.MappingProxyType, (dict(proxy),)),
    types.GetSetDescriptorType: _descriptor,
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    classmethod: lambda method: (classmethod, (method.__func__,)),
    property: lambda one: (property, (one.fget, one.fset, one.fdel, one.__doc__)),
    type(functools.lru_cache(len)): _cached_function,
    type(vars(abc.ABC)["_abc_impl"]): lambda _: (type(None), ()),  # Met in the scope of deferred annotations.
    **dict.fromkeys((type({}.keys()), type({}.values()), type({}.items())), _dict_view),
    _thread.LockType: _lock,
    vars(_thread)["RLock"]: _lock,
    **dict.fromkeys((io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom), _file),
}
BY_NAME: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple"), _type_variable),
    **dict.fromkeys(("weakref.WeakKeyDictionary", "weakref.WeakValueDictionary"), _weak_map),
    "typing.NewType": lambda one: (type(one), (one.__name__, one.__supertype__), vars(one)),
}


def _file_handler(handler: Any) -> Any:
    """Saves a logging.FileHandler without its stream. It reopens its file for the next record, and must then append."""
    if handler.stream is None:
        return NotImplemented
    return vars(copyreg)["__newobj__"], (type(handler),), {**vars(handler), "stream": None, "mode": "a"}


def _singletons(kind: type) -> Callable[[Any], Any]:
    """Returns a reducer that saves a module's own instances of `kind` by name, so that they keep their identity.
    Examples are dataclasses.MISSING, os.environ and the generator behind random.randint."""
    home = sys.modules.get(kind.__module__)
    file = getattr(home, "__file__", None) or ""
    is_library = job.is_library(file) or not file.startswith(job.initial["folder"] + "/")
    # An object whose type has no name to import, such as numpy.linspace, pickles by its own name.
    has_names = home and is_library and kind.__module__ not in ("__main__", "builtins") and _is_importable(kind)
    members = vars(home).copy() if has_names else {}
    names = {id(member): name for name, member in members.items() if type(member) is kind and name != "_"}

    def reduce(one: object) -> Any:
        if id(one) not in names:
            return NotImplemented
        arguments = (kind.__module__, names[id(one)], kind)
        with contextlib.suppress(Exception):  # An object that cannot be pickled is saved by name alone.
            if job.is_package(file):  # A package may define the name lazily, so save a copy as a fallback.
                return rebuild.singleton_or_copy, (*arguments, pickle.dumps(one, 5))
            # Cells may have changed an object of a user's module, so save it by value.
            if file and not job.is_library(file) and pickle.dumps(one, 5):
                return NotImplemented
        return rebuild.singleton, arguments

    return reduce


def _reducer_for(kind: type) -> Callable[[Any], Any]:
    if kind in copyreg.dispatch_table:
        return lambda _: NotImplemented
    for base, reducer in (type, _class), (types.ModuleType, _module), (enum.Enum, _enum_member):
        if issubclass(kind, base):
            return reducer
    if issubclass(kind, getattr(sys.modules.get("logging"), "FileHandler", ())):
        return _file_handler
    return BY_TYPE.get(kind) or BY_NAME.get(f"{kind.__module__}.{kind.__name__}") or _singletons(kind)


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType)))


class Pickler(pickle.Pickler):
    memo: Any

    def __init__(self, file: Any, protocol: int, used: set[str] | None) -> None:
        super().__init__(file, protocol)
        self._used = used
        self._reducers: dict[type, Callable[[Any], Any]] = {}

    def reducer_override(self, one: object) -> Any:
        kind = type(one)
        if self._used is not None and type(one) is types.CodeType:
            self._used |= _names_in(one)
        reducer = self._reducers.get(kind) or self._reducers.setdefault(kind, _reducer_for(kind))
        return reducer(one)
