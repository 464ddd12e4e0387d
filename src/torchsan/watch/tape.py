"""The step so far: its outermost calls, its differentiable glue and its backward passes.

An entry keeps what came from outside the tape, such as a batch. An activation is only named, by its
autograd node, as a rerun computes it again.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter_ns
from types import MethodType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch
from torchsan._compat.modules import parameters_of
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import WITHOUT_TENSORS, base_of
from torchsan.core.batches import Batch
from torchsan.core.monitor import Monitor
from torchsan.core.random_state import RandomState
from torchsan.core.ranges import FLOATS
from torchsan.core.rules import Kernel
from torchsan.core.sites import Site
from torchsan.watch.states import autocast_state

MOST_BYTES = 256 << 20
MOST_ENTRIES = 4096
KEPT_WITHOUT_TRAINING = 2
TRIALS, TRIAL_EVERY = 2, 100

Kind = Literal["batch", "call", "op", "backward"]


@dataclass(eq=False, slots=True)
class Kept:
    """A tensor from outside the tape."""

    tensor: Tensor
    version: int | None
    is_cut: bool = False
    """It has a history that the tape does not know."""

    @property
    def is_intact(self) -> bool:
        return self.version in (None, dispatch.version(self.tensor))


@dataclass(slots=True)
class Made:
    """A result of an earlier entry, or the tensor that it is a view of."""

    entry: Entry
    number: int
    shape: torch.Size
    of_base: bool = False


@dataclass(slots=True)
class View:
    base: Any
    geometry: tuple[Any, ...]


@dataclass(slots=True)
class Fields:
    """A mapping of a class of its own."""

    kind: type
    items: dict[Any, Any]


class Context(NamedTuple):
    with_grad: bool
    random: RandomState | None = None
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    training: bool | None = None
    inference: bool = False


@dataclass(eq=False, slots=True)
class Entry:
    kind: Kind
    callee: Any
    """An op, or a weak reference to a module or a function: the program may free its model."""
    site: Site
    batch: Batch | None
    context: Context
    arguments: Any = None
    kept: list[Kept] = field(default_factory=list)
    inputs: list[Entry] = field(default_factory=list)
    size: int = 0
    time: int = field(default_factory=perf_counter_ns)
    has_ended: bool = False
    is_used: bool = False
    """A backward pass has gone through it."""
    is_old: bool = False
    is_dropped: bool = False

    @property
    def function(self) -> Any:
        return self.callee() if isinstance(self.callee, weakref.ref) else self.callee


def results_of(value: Any, depth: int = 2) -> Iterator[Tensor]:
    """The tensors that a call gives, also as attributes: a policy returns a distribution."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from results_of(item, depth)
    elif depth and not callable(value) and hasattr(value, "__dict__"):
        yield from results_of(vars(value), depth - 1)


def rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """An entry's arguments, with `leaf` applied to all that is no container."""
    kind = type(value)
    if kind is Fields:
        return value.kind(rebuilt(value.items, leaf))
    if kind is dict:
        return {key: rebuilt(item, leaf) for key, item in value.items()}
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", kind)([rebuilt(item, leaf) for item in value])
    return leaf(value)


def as_kept(value: Any) -> Any:
    return rebuilt(value, lambda each: each.tensor if type(each) is Kept else each)


class Tape:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.entries: list[Entry] = []
        self.is_whole = True
        """Nothing that the step's backward passes went through is missing."""
        self._made: dict[tuple[int, int], Any] = {}
        self._size = 0
        self._thread: int | None = None
        self._written: tuple[Entry, Tensor] | None = None
        """An in-place op's target gets its node only after the op has returned."""
        self._stepped: list[set[int]] | None = None
        self._calls: Counter[type] = Counter()
        self._drawing: set[type] = set()
        self._overwriting: set[type] = set()
        """The modules that write to their inputs."""

    def is_open(self) -> bool:
        """Nodes are numbered in each thread anew, so the tape follows one thread."""
        thread = threading.get_ident()
        if self._thread != thread and self.entries and self._stepped is None:
            self.is_whole = False
            return False
        self._thread = thread
        return not dispatch.in_transform()

    def add_batch(self, content: Any) -> None:
        epoch = self._monitor.batches.epoch
        self._add("batch", None, (content,), {}, Context(False)).has_ended = True
        # Trainer fetches a whole accumulation window before it uses any of it.
        if not (epoch and epoch.reads_ahead and torch.is_grad_enabled()):
            self._keep_last("batch")

    def add_call(self, function: Any, args: Any, kwargs: Any) -> Entry:
        context = Context(
            torch.is_grad_enabled(),
            RandomState.now(with_others=self._draws_elsewhere(function)),
            autocast_state(),
            getattr(function, "training", None),
            torch.is_inference_mode_enabled(),
        )
        callee = (weakref.WeakMethod if type(function) is MethodType else weakref.ref)(function)
        entry = self._add("call", callee, args, kwargs, context)
        if type(function) in self._overwriting:
            for kept in entry.kept:
                self._copy(kept)
        if not context.with_grad:
            self._keep_last("call")
        return entry

    def _draws_elsewhere(self, function: Any) -> bool:
        """Python's and NumPy's random states are slow to copy, and few modules draw from them."""
        self._calls[type(function)] += 1
        is_trial = self._calls[type(function)] % TRIAL_EVERY <= TRIALS
        return is_trial or type(function) in self._drawing

    def add_backward(self, function: Any, args: Any, kwargs: Any) -> Entry:
        entry = self._add("backward", function, args, kwargs, Context(torch.is_grad_enabled()))
        waiting = [entry]
        while waiting:
            if not (each := waiting.pop()).is_used:
                each.is_used = True
                waiting += each.inputs
                if each.is_dropped or any(kept.is_cut for kept in each.kept):
                    self.is_whole = False
        return entry

    def ended(self, entry: Entry, result: Any) -> None:
        entry.has_ended, has_results = True, False
        for number, tensor in enumerate(results_of(result)):
            has_results = True
            if tensor.grad_fn is not None:
                self._made[autograd.edge(tensor)] = Made(entry, number, tensor.shape)
        for kept in entry.kept:
            if not (kept.is_intact or kept.tensor.requires_grad):
                self._overwriting.add(type(entry.function))
        if (random := entry.context.random) and random.python and random.others_have_moved():
            self._drawing.add(type(entry.function))
        if entry.kind == "call" and not has_results:  # Such as a compiled optimizer step.
            self._drop([entry])

    def around_op(self, info: OpInfo, kernel: Kernel) -> Kernel:
        thread, writes = self._monitor.thread, info.written[:1] == ("self",)
        may_have_node = not (info.name == "detach" or info.name.endswith("_like"))

        def taped(*args: Any, **kwargs: Any) -> Any:
            if thread.inside or thread.in_optimizer or autograd.in_backward():
                return kernel(*args, **kwargs)
            node, entry = autograd.next_sequence_number() - 1, None
            try:
                if may_have_node and _is_differentiable(args, writes) and self.is_open():
                    entry = self._add_op(info, args, kwargs, writes)
                elif writes and self.entries and self._stepped is None:
                    self._before_write(args[0])
            except Exception as error:
                self._monitor.session.bug(error)
            result = kernel(*args, **kwargs)
            if entry is not None:
                entry.has_ended = True
                results = result if isinstance(result, tuple | list) else (result,)
                for number, tensor in enumerate(() if writes else results):
                    if getattr(tensor, "dtype", None) in FLOATS and not tensor.is_nested:
                        self._made.setdefault((node, number), Made(entry, number, tensor.shape))
            return result

        return taped

    def _add_op(self, info: OpInfo, args: Any, kwargs: Any, writes: bool) -> Entry:
        context = Context(
            torch.is_grad_enabled(), RandomState.now(with_others=False) if info.is_random else None
        )
        entry = self._add("op", info.op, args, kwargs, context)
        if writes:
            self._before_write(target := args[0])
            base = base_of(target)
            if base is not target and not target.requires_grad:  # As in `rows[i] = result`.
                entry.kept.append(whole := Kept(base.clone(), None))
                (_, *others), _ = entry.arguments
                entry.arguments = (View(whole, _geometry(target)), *others), entry.arguments[1]
            self._written = entry, target
        return entry

    def _before_write(self, target: Any) -> None:
        if isinstance(target, Tensor) and (values := dispatch.stored_values(target)) is not None:
            storage = values.untyped_storage()
            for kept in (kept for entry in self.entries[-64:] for kept in entry.kept):
                own = dispatch.stored_values(kept.tensor)
                if own is not None and own.untyped_storage() is storage:
                    self._copy(kept)

    def _copy(self, kept: Kept) -> None:
        if not kept.tensor.requires_grad and kept.is_intact:
            with dispatch.without_modes():
                kept.tensor, kept.version = kept.tensor.clone(), None

    def _add(self, kind: Kind, function: Any, args: Any, kwargs: Any, context: Context) -> Entry:
        monitor = self._monitor
        if self._written is not None:
            self._name_written(*self._written)
        if self._stepped is not None:
            self._start_step(self._stepped)
        entry = Entry(kind, function, monitor.sites.live(), monitor.batches.now(), context)
        entry.arguments = self._named(args, entry), self._named(kwargs, entry) if kwargs else {}
        self.entries.append(entry)
        self._size += entry.size
        if self._size > MOST_BYTES or len(self.entries) > MOST_ENTRIES:
            self._make_room()
        return entry

    def _name_written(self, entry: Entry, target: Tensor) -> None:
        self._written = None
        for tensor in (target, base_of(target)):
            if tensor.grad_fn is not None:
                self._made[autograd.edge(tensor)] = Made(
                    entry, 0, tensor.shape, tensor is not target
                )

    def _named(self, value: Any, entry: Entry) -> Any:
        kind = type(value)
        if kind in WITHOUT_TENSORS:
            return value
        if isinstance(value, Tensor):
            return self._named_tensor(value, entry)
        if kind is tuple or kind is list:
            return kind([self._named(item, entry) for item in value])
        if isinstance(value, Mapping):
            items = {key: self._named(item, entry) for key, item in value.items()}
            return items if kind is dict else Fields(kind, items)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make([self._named(item, entry) for item in value])
        return value

    def _named_tensor(self, tensor: Tensor, entry: Entry) -> Any:
        known: Any
        if tensor.grad_fn is None:
            known = Kept(tensor, None if tensor.requires_grad else dispatch.version(tensor))
        elif (known := self._made.get(edge := autograd.edge(tensor))) is None:
            base = base_of(tensor)
            if base is not tensor and base.grad_fn and autograd.edge(base) in self._made:
                return View(self._named_tensor(base, entry), _geometry(tensor))
            with dispatch.without_modes():
                known = self._made[edge] = Kept(tensor.detach(), None, is_cut=True)
        if type(known) is Made:
            entry.inputs.append(known.entry)
        else:
            entry.kept.append(known)
            if not known.tensor.requires_grad and known.tensor.layout is torch.strided:
                entry.size += known.tensor.nbytes
        return known

    def _keep_last(self, kind: Kind) -> None:
        """Of the batches, or the calls without a gradient, that came since the last backward pass."""
        idle = []
        for entry in reversed(self.entries):
            if entry.kind == "backward":
                break
            if entry.kind == kind and not entry.context.with_grad:
                idle.append(entry)
        if len(idle) > KEPT_WITHOUT_TRAINING:
            self._drop(idle[KEPT_WITHOUT_TRAINING:])

    def _make_room(self) -> None:
        """The older half goes, so that this is rare."""
        while self._size > MOST_BYTES or len(self.entries) > MOST_ENTRIES:
            self._drop(self.entries[: (len(self.entries) + 1) // 2])
        self.is_whole = False
        self._forget_names()

    def _drop(self, entries: list[Entry]) -> None:
        for entry in entries:
            if not entry.is_dropped:
                self._size -= entry.size
                entry.is_dropped, entry.arguments, entry.callee = True, None, None
                entry.kept, entry.inputs = [], []
        self.entries = [entry for entry in self.entries if not entry.is_dropped]

    def _forget_names(self) -> None:
        named = self._made.items() if self.entries else ()
        self._made = {k: v for k, v in named if type(v) is Made and not v.entry.is_dropped}

    def end_step(self, changed: Callable[[], set[int]], *, more_updates: bool) -> None:
        """`changed` gives the ids of the updated weights. Another optimizer may yet need the tape."""
        waits = any(
            e.kind == "call" and e.context.with_grad and not e.is_used for e in self.entries
        )
        self._stepped = [*(self._stepped or ()), *([changed()] if waits else ())]
        if not more_updates:
            self._start_step(self._stepped)

    def _start_step(self, stepped: list[set[int]]) -> None:
        """A generator's output is often made before the discriminator's update, and used after it."""
        self._stepped, self._written, self.is_whole = None, None, True
        for entry in self.entries:
            weights = (
                parameters_of(entry.function) if isinstance(entry.function, torch.nn.Module) else ()
            )
            stays = (
                bool(stepped) and entry.context.with_grad and not (entry.is_used or entry.is_old)
            )
            stays = stays and all(each.is_old and not each.is_used for each in entry.inputs)
            entry.is_old = stays and not any(id(p) in ids for p in weights for ids in stepped)
        self._drop([entry for entry in self.entries if not entry.is_old])
        self._forget_names()

    def last_backward_pass(self) -> list[Entry]:
        """The entries since the one before it."""
        ends = [n for n, entry in enumerate(self.entries[:-1]) if entry.kind == "backward"]
        return self.entries[ends[-1] + 1 if ends else 0 :]

    def clear(self) -> None:
        self._start_step([])


def _is_differentiable(args: Any, writes: bool) -> bool:
    if not torch.is_grad_enabled():  # A write to an activation counts even so.
        return writes and getattr(args[0], "grad_fn", None) is not None
    for argument in args:
        for each in argument if type(argument) is list else (argument,):
            if getattr(each, "requires_grad", False):
                return True
    return False


def _geometry(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()
