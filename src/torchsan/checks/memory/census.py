"""Finds the tensors that the program can reach from its variables, by what holds them.

It runs none of the program's code. What only torchsan or the garbage collector holds is not reached.
"""

import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat.tensors import base_of
from torchsan.core import places

MOST_OBJECTS = 300_000
MOST_DEPTH = 24
MOST_NAMED_KEYS = 32
"""The items of a larger dict count as one holder, as those of a list do."""
SAMPLED = 64
"""A long container whose first items are all numbers or text is passed over."""

_ATOMS = frozenset((int, float, complex, bool, str, bytes, type(None)))
_CLOSED = (types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType)

Named = tuple[str, Any]


@dataclass
class Holder:
    name: str
    """Such as `history.curves['psnr'][...]`."""
    function: str
    in_optimizer: bool = False
    tensors: list[Tensor] = field(default_factory=list)
    shown: list[int] = field(default_factory=list)
    """For each tensor, the bytes of it that the program sees."""

    @property
    def words(self) -> str:
        where = f" in `{self.function}`" if self.function.isidentifier() else ""
        return f"`{self.name.removesuffix('[...]')}`{where}"


def holders(frames: Iterable[types.FrameType]) -> list[Holder]:
    """`frames` come outermost first, so that a holder keeps its name from one census to the next."""
    walk = _Walk()
    for function, variables in _scopes(list(frames)):
        walk.through(function, variables)
    return list(walk.holders.values())


def _scopes(frames: list[types.FrameType]) -> Iterator[tuple[str, list[Named]]]:
    own = [frame for frame in frames if not places.is_library(frame.f_code.co_filename)]
    for frame in own:
        yield "", list(frame.f_globals.items())
        yield frame.f_code.co_name, _variables(frame)
    for name, module in list(sys.modules.items()):
        file = _attributes(module).get("__file__")
        if isinstance(file, str) and not places.is_library(file):
            yield "", [(f"{name}.{key}", value) for key, value in _items_of(module)]
    for frame in frames:
        file = frame.f_code.co_filename
        if frame not in own and not (places.is_own(file) or places.is_in("_pytest", file)):
            yield frame.f_code.co_name, _variables(frame)


def _variables(frame: types.FrameType) -> list[Named]:
    names = frame.f_locals
    found = list(names.items())
    # Before Python 3.13 the frame keeps this copy, which would keep tensors alive. The program
    # may hold it too, from `locals()`.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(names) is dict
    if is_copy and sys.getrefcount(names) <= 3 and sys.gettrace() is None:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return found


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}


def _items_of(value: Any) -> list[Named]:
    """A copy, as another thread may add an attribute."""
    return list(_attributes(value).items())


def _parts(name: str, value: Any) -> list[Named]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value))
        if name.endswith(("._modules", "._buffers", "._parameters")):
            return [(f"{name.rpartition('.')[0]}.{key}", item) for key, item in items]
        if len(items) <= MOST_NAMED_KEYS and all(type(key) is str for key, _ in items):
            return [(f"{name}[{key[:40]!r}]", item) for key, item in items]
        return _items(name, [item for _, item in items])
    for container in (list, tuple, deque, set):
        if issubclass(kind, container):
            return _items(name, list(container.__iter__(value)))
    if kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closed = [(key, item) for key, cell in cells for item in gc.get_referents(cell)]
        return closed + _items(f"{value.__name__}.__defaults__", list(value.__defaults__ or ()))
    if issubclass(kind, type):
        module = _attributes(sys.modules.get(type.__dict__["__module__"].__get__(value)))
        is_programs = not places.is_library(str(module.get("__file__", "<unknown>")))
        names = type.__dict__["__dict__"].__get__(value) if is_programs else {}
        return [(f"{name}.{key}", item) for key, item in names.items()]
    if issubclass(kind, _CLOSED) or str(kind.__module__).startswith("torchsan"):
        return []
    named = [(f"{name}.{key}", item) for key, item in _items_of(value)]
    # Slots, bound methods, generators and caches that are written in C.
    return named + [
        (name, item) for item in gc.get_referents(value) if not (named and type(item) is dict)
    ]


def _items(name: str, items: list[Any]) -> list[Named]:
    if all(type(item) in _ATOMS for item in items[:SAMPLED]):
        return []
    name += "[...]"
    return [(name, item) for item in items]


class _Walk:
    def __init__(self) -> None:
        self.holders: dict[tuple[str, str], Holder] = {}
        self._seen: dict[int, object] = {}
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)

    def through(self, function: str, variables: list[Named]) -> None:
        waiting = deque(
            (name, value, 0, False)
            for name, value in variables
            if not name[:2] == name[-2:] == "__"
        )
        while waiting and len(self._seen) < MOST_OBJECTS:
            name, value, depth, in_optimizer = waiting.popleft()
            kind = type(value)
            if kind in _ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if kind is self._array:
                base = value.base.base if type(value.base) is kind else value.base
                if issubclass(type(base), Tensor):
                    self._add(name, function, in_optimizer, base, value.nbytes)
            elif issubclass(kind, Tensor):
                shown = value.numel() * value.element_size()
                self._add(name, function, in_optimizer, value, shown)
                if base_of(value) is value and value.is_leaf and value.grad is not None:
                    waiting.append((f"{name}.grad", value.grad, depth, False))
            elif depth < MOST_DEPTH:
                in_optimizer |= issubclass(kind, Optimizer)
                parts = _parts(name, value)[: MOST_OBJECTS // 4]
                waiting += ((key, item, depth + 1, in_optimizer) for key, item in parts)

    def _add(
        self, name: str, function: str, in_optimizer: bool, tensor: Tensor, shown: int
    ) -> None:
        holder = self.holders.get((name, function))
        if holder is None:
            holder = self.holders[name, function] = Holder(name, function, in_optimizer)
        holder.tensors.append(tensor)
        holder.shown.append(shown)
