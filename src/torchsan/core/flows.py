"""Facts that pass from an op's operands to its results. Ops pay nothing until there is one."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from torchsan._compat.tensors import tensors_in
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call, Ops
from torchsan.core.tags import Tag

T = TypeVar("T")


class _Mark(Generic[T]):
    """Only its storage holds it."""

    def __init__(self, fact: T) -> None:
        self.fact = fact


class Flow(Generic[T]):
    def __init__(
        self, monitor: Monitor, name: str, ops: Ops, passed: Callable[[Call, Tensor, T], T | None]
    ) -> None:
        """`passed` gets an op and an operand with a fact, and gives the fact of the results."""
        self._tag: Tag[_Mark[T]] = monitor.tags.declare(name)
        self._alive: set[weakref.ref[_Mark[T]]] = set()
        self._passed = passed
        self._rules = monitor.rules
        self._unfiled: Ops | None = ops

    def get(self, tensor: Tensor) -> T | None:
        mark = self._tag.get(tensor) if self._alive else None
        return mark.fact if mark is not None and weakref.ref(mark) in self._alive else None

    def among(self, values: object) -> T | None:
        return next(filter(None, map(self.get, tensors_in(values))), None)

    def set(self, tensor: Tensor, fact: T) -> None:
        self._tag.set(tensor, mark := _Mark(fact))
        self._alive.add(weakref.ref(mark, self._alive.discard))
        if self._unfiled is not None:
            self._rules.after(self._unfiled, self._follow)
            self._unfiled = None

    def drop(self, tensor: Tensor) -> None:
        self._tag.drop(tensor)

    def clear(self) -> None:
        self._alive.clear()

    def _follow(self, call: Call) -> None:
        if not self._alive:
            return
        marked = [(t, fact) for t in tensors_in(call.args) if (fact := self.get(t)) is not None]
        if not (marked or call.info.written):
            return
        passed = next(filter(None, (self._passed(call, *each) for each in marked)), None)
        for output in call.outputs():
            if passed is not None:
                self.set(output.tensor, passed)
            elif output.in_place:
                self.drop(output.tensor)
