"""The functions that a checkpoint calls as it loads. Stored files name them, so their signatures must stay."""

from __future__ import annotations

import _thread
import abc
import contextlib
import functools
import importlib
import importlib.util
import marshal
import os
import pickle
import sys
import types

from . import cell

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def module(name: str, submodules: list[str]) -> types.ModuleType:
    found = importlib.import_module(name)
    for submodule in submodules:
        with contextlib.suppress(Exception):
            importlib.import_module(submodule)
    return found


def singleton(module_name: str, name: str, kind: type) -> object:
    found = vars(importlib.import_module(module_name))[name]
    if type(found) is not kind:
        raise TypeError(f"{module_name}.{name} is no longer a {kind.__name__}")
    return found


def singleton_or_copy(module_name: str, name: str, kind: type, pickled: bytes) -> object:
    try:
        return singleton(module_name, name, kind)
    except (KeyError, TypeError):
        return pickle.loads(pickled)


def code(magic: bytes, data: bytes, source: str | None) -> types.CodeType:
    if magic != importlib.util.MAGIC_NUMBER:
        raise ValueError("the code was compiled by another version of Python")
    loaded: types.CodeType = marshal.loads(data)
    if source is not None:
        cell.adopt(loaded.co_filename, source)
    return loaded


def set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def empty_class(meta: type, name: str, bases: tuple[type, ...], members: dict[str, object]) -> type:
    """Runs neither the metaclass nor a cell's __init_subclass__: what they did is in the saved members."""
    ancestors = {one for base in bases for one in base.__mro__ if one.__module__ == "__main__"}
    hooks = {one: vars(one)["__init_subclass__"] for one in ancestors if "__init_subclass__" in vars(one)}
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        maker: Any = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else type
        made: type = maker.__new__(meta, name, bases, members)
        return made
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def fill_class(target: Any, state: tuple[dict[str, object], list[type]]) -> None:
    members, registered = state
    for name, value in members.items():
        type.__setattr__(target, name, value)
    for subclass in registered:
        target.register(subclass)


def class_member(owner: type, name: str) -> object:
    return vars(owner)[name]


def enum_member(base: Any, kind: type, arguments: tuple[object, ...]) -> object:
    return base.__new__(kind, *arguments)


def update_attributes(target: object, attributes: dict[str, object]) -> None:
    vars(target).update(attributes)


def cached_function(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def type_variable(kind: Any, name: str, constraints: tuple[object, ...], options: dict[str, object]) -> object:
    return kind(name, *constraints, **options)


def lock(is_reentrant: bool) -> object:
    return vars(_thread)["RLock"]() if is_reentrant else _thread.allocate_lock()


def closed_file(name: object, mode: str) -> object:
    with open(os.devnull, mode.replace("x", "w"), encoding=None if "b" in mode else "utf-8") as file:
        binary = getattr(file, "buffer", file)
        raw: Any = getattr(binary, "raw", binary)
        raw.name = name
    return file


def standard_stream(name: str) -> object:
    return getattr(sys, name)
