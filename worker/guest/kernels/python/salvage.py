"""Loads a checkpoint in which something fails to load, such as an object whose module is gone.

The variables share one memo, so no failure may stop the stream. Each step that fails leaves a broken object instead,
whatever holds a broken object is broken too, and only the variables that end up broken are dropped.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO

TO_MARK = -1
# How many operands each step takes from the stack. One that changes an object also has that object beneath them.
MAKERS = {
    **dict.fromkeys((pickle.TUPLE, pickle.FROZENSET), TO_MARK),
    **dict.fromkeys((pickle.TUPLE2, pickle.REDUCE, pickle.NEWOBJ, pickle.STACK_GLOBAL), 2),
    **dict.fromkeys((pickle.TUPLE3, pickle.NEWOBJ_EX), 3),
    pickle.TUPLE1: 1,
}
CHANGERS = {
    **dict.fromkeys((pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS), TO_MARK),
    **dict.fromkeys((pickle.APPEND, pickle.BUILD), 1),
    pickle.SETITEM: 2,
}
STATE_SETTERS = ("set_attributes", "update_attributes", "fill_class")
ATOMS = (type(None), bool, int, float, str, bytes)
Base: Any = vars(pickle)["_Unpickler"]


class Unpickler(Base):  # type: ignore[misc]
    stack: list[Any]

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.broken: dict[int, object] = {}
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        self._alive: list[object] = []  # So that no id is used twice.
        self.dispatch = dict(Base.dispatch)
        for opcode, count in {**MAKERS, **CHANGERS}.items():
            self.dispatch[opcode[0]] = self._guarded(Base.dispatch[opcode[0]], count, opcode in CHANGERS)

    def _break(self, first: object) -> None:
        pending = [first]
        while pending:
            one = pending.pop()
            if id(one) not in self.broken:
                self.broken[id(one)] = one
                pending += self._holders.pop(id(one), ())

    def _guarded(self, step: Callable[[Any], None], count: int, changes: bool) -> Callable[[Any], None]:
        def run(_: object) -> None:
            stack = self.metastack[-1] if count == TO_MARK else self.stack
            height = len(stack) - max(count, 0)
            depth = len(self.metastack) - (count == TO_MARK)
            operands = self.stack[:] if count == TO_MARK else stack[height:]
            target = stack[height - 1] if changes else None
            has_target, failed = changes, True
            if step is Base.load_reduce and getattr(operands[0], "__name__", None) in STATE_SETTERS:
                has_target, target = True, operands[1][0]
            with contextlib.suppress(BaseException):
                is_sound = not any(id(one) in self.broken for one in (target, *operands))
                # A state setter's arguments come in such a tuple, which must be built so that the setter's target can
                # be found.
                if is_sound or step in (Base.load_tuple1, Base.load_tuple2):
                    step(self)
                    failed = False
            if failed:
                self.stack, self.append = stack, stack.append
                del self.metastack[depth:], stack[height:]
                if not changes:
                    stack.append(object())
            holder = target if has_target else self.stack[-1]
            if failed or not is_sound:
                self._break(holder)
            elif type(holder) not in ATOMS:
                for one in operands:
                    if type(one) not in ATOMS:
                        self._holders[id(one)].append(holder)
                        self._alive.append(one)

        return run


def read_variables(file: BinaryIO, names: list[str], namespace: dict[str, Any]) -> None:
    unpickler = Unpickler(file)
    with contextlib.suppress(BaseException):  # The stream itself is bad, or an interrupt came: what has loaded stays.
        unpickler.load()
        for name in names:
            wrapper = unpickler.load()
            if id(wrapper) not in unpickler.broken:
                namespace[name] = wrapper[0]
