"""Makes a template's objects immortal, so that its forks share more of its memory.

Counting a reference writes to the object, and so copies its page. Python counts none to an immortal one (PEP 683).
"""

from __future__ import annotations

import gc
import sys
from ctypes import c_uint32
from types import CodeType

# These stay mortal: code can put its own objects in them, which must be finalized at the usual time.
CONTAINERS = (dict, list, set)
LEAST_IMMORTAL_COUNT = 1 << 31


def _mark(one: object, immortal_count: int) -> None:
    if type(one) not in CONTAINERS:
        count = c_uint32.from_address(id(one))
        if count.value >= LEAST_IMMORTAL_COUNT:
            return
        count.value = immortal_count
    if not gc.is_tracked(one):  # gc.get_objects() omits this object, so mark its parts now.
        _mark_parts(one, immortal_count)


def _mark_parts(one: object, immortal_count: int) -> None:
    parts = gc.get_referents(one)
    if type(one) is dict:
        parts += one
    elif type(one) is CodeType:
        parts += one.co_consts, one.co_names, one.co_filename, one.co_name, one.co_qualname
    for part in parts:
        _mark(part, immortal_count)


def mark_all() -> None:
    """Python has no API for this, so it overwrites reference counts directly. It does so only on the versions where the
    count is known to be an object's first field."""
    if not (3, 12) <= sys.version_info < (3, 16) or sys.abiflags:
        return
    immortal_count = c_uint32.from_address(id(None)).value
    gc.collect()
    for one in gc.get_objects():
        _mark(one, immortal_count)
        _mark_parts(one, immortal_count)
