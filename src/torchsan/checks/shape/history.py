"""Links each tensor to the op that made it, and that op to its operands.

A line that gives the same shape again gets the same `Step` again, so a healthy op pays for one
look-up and one tag. Operands are read only the first time.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from torchsan._compat import autograd, dispatch
from torchsan._compat.modules import parameters_of
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import base_of, tensors_in
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call, Kernel
from torchsan.core.sites import Site

MOST_STEPS = 50_000
MOST_SHAPES_OF_A_LINE = 8
MOST_VIEWS = 32
MOST_RECENT = 32
MOST_OPERANDS = 8
MOST_SENT = 16
"""So many steps go with a batch from a loader's worker to the main process."""

COPIES = frozenset(("_to_copy", "clone"))
RESHAPES = frozenset(("view", "_unsafe_view", "squeeze", "unsqueeze"))
TRANSPOSES = frozenset(("permute", "transpose"))
SLICES = frozenset(("slice", "split", "split_with_sizes", "unsafe_split"))
_VIEWS = RESHAPES | TRANSPOSES | SLICES | {"select", "unbind", "expand", "unfold"}

_order = itertools.count()


class Step:
    """A tensor as one op made it. It holds no tensor."""

    __slots__ = (
        *("_sent", "device", "dtype", "is_autocast", "is_pointwise", "is_view", "is_weight"),
        *("op", "operands", "order", "shape", "site", "stride", "views"),
    )

    def __init__(
        self,
        tensor: Tensor,
        op: str = "",
        site: Site | None = None,
        operands: tuple[Step, ...] = (),
        is_view: bool = False,
    ) -> None:
        self.op, self.site, self.operands, self.is_view = op, site, operands, is_view
        """With no site, the op was not seen."""
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.stride = tensor.stride() if tensor.layout is torch.strided else ()
        self.order = next(_order)
        self.is_pointwise = self.is_weight = self.is_autocast = False
        self.views: dict[object, Step] = {}
        """The views that were taken of its storage, by their place in it."""
        self._sent: bytes | None = None

    @property
    def is_source(self) -> bool:
        """Whether it was made from no tensor, or is a copy of such a one, as weights are."""
        step = self
        for _ in range(MOST_OPERANDS):
            if step.op not in COPIES or not step.operands:
                return step.site is not None and not step.operands
            step = step.operands[0]
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        if self._sent is None:
            self._sent = pickle.dumps(_flattened(self))
        return _received, (self._sent,)


_SENT_FIELDS = [name for name in Step.__slots__ if name not in ("_sent", "operands", "views")]


def _flattened(last: Step) -> list[tuple[list[Any], list[int]]]:
    """The latest steps of a history, each with the numbers of its operands."""
    steps = [last]
    for step in steps:
        steps += [each for each in dict.fromkeys(step.operands) if each not in steps]
        del steps[MOST_SENT:]
    return [
        (
            [getattr(step, name) for name in _SENT_FIELDS],
            [steps.index(each) for each in step.operands if each in steps],
        )
        for step in steps
    ]


@functools.lru_cache(maxsize=64)
def _received(sent: bytes) -> Step:
    rows = pickle.loads(sent)
    steps = [object.__new__(Step) for _ in rows]
    for step, (fields, operands) in zip(steps, rows, strict=True):
        for name, value in zip(_SENT_FIELDS, fields, strict=True):
            setattr(step, name, value)
        step.operands, step.views, step._sent = tuple(steps[n] for n in operands), {}, None
    return steps[0]


class History:
    def __init__(self, monitor: Monitor, on_new: Callable[[Step, Call], None]) -> None:
        self._monitor = monitor
        self._thread = monitor.thread
        self._on_new = on_new
        self._attribute = monitor.tags.declare("step", travels=True, lasts=True).attribute
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._of_line: dict[object, deque[tuple[Any, ...]]] = defaultdict(deque)
        self.recent: deque[Step] = deque(maxlen=MOST_RECENT)
        """The results of the latest ops, which may have no name in the program."""
        monitor.rules.after(_makes_tensors, self._made, backward=False)
        monitor.rules.around(
            lambda info: info.name in _VIEWS and not info.written, self._viewing, backward=False
        )

    def of(self, tensor: Tensor) -> Step:
        tensor = dispatch.local_shard(tensor)
        if not _has_storage(tensor):
            return Step(tensor)
        made = self._of_storage(tensor)
        if isinstance(base_of(tensor), Parameter):
            made.is_weight = True
        shape, stride = tensor.shape, tensor.stride()
        view = made.views.get((shape, stride, tensor.storage_offset()))
        view = view or made.views.get((shape, stride, None))
        if view is None and (shape, stride, tensor.dtype) == (made.shape, made.stride, made.dtype):
            return made
        if view is None and made.op == "set" and made.dtype != tensor.dtype:
            # `deepcopy` and `torch.load` fill a storage as bytes, and then give it its shape.
            view = made.views[shape, stride, None] = Step(tensor, made.op, made.site)
            view.is_weight = made.is_weight
        return view or Step(tensor, operands=(made,), is_view=True)

    def note_weights(self, model: Module) -> None:
        for weight in parameters_of(model):
            if not is_lazy(weight) and _has_storage(weight):
                self._of_storage(weight).is_weight = True

    def has_run(self, is_there: Callable[[Step], bool]) -> bool:
        return any(map(is_there, list(self._steps.values())))

    def _of_storage(self, tensor: Tensor) -> Step:
        storage = tensor.untyped_storage()
        made: Step | None = getattr(storage, self._attribute, None)
        if made is None:
            base = base_of(tensor)
            made = Step(base if _has_storage(base) else tensor)
            setattr(storage, self._attribute, made)
        return made

    def _made(self, call: Call) -> None:
        site, info = call.site, call.info
        if site is None or self._thread.in_optimizer:
            return
        given: object = None
        # A nested tensor, as in `TransformerEncoder`'s evaluation, has no shape to ask for.
        if info.name in COPIES and not call.args[0].is_nested:
            # `model.to(device)` copies every weight in one line, and each has a line of its own.
            source = self.of(call.args[0])
            given = source if source.is_source else None
        elif not info.is_pointwise and call.values is not None and call.args:
            given = None if getattr(call.args[0], "is_nested", True) else call.args[0].shape
        results = call.results
        if results is None:
            results = [each for each in tensors_in(call.result) if self._is_new(each, info)]
        for number, result in enumerate(results):
            key = site, info.label, number, result.shape, result.dtype, result.device, given
            step = self._steps.get(key) or self._new(key, call, result)
            self.recent.append(step)
            setattr(result.untyped_storage(), self._attribute, step)

    def _is_new(self, result: Tensor, info: OpInfo) -> bool:
        return _has_storage(result) and not (
            info.adopts_storage and hasattr(result.untyped_storage(), self._attribute)
        )

    def _new(self, key: tuple[Any, ...], call: Call, result: Tensor) -> Step:
        info = call.info
        tensors = () if info.is_arrival or info.name.startswith("new_") else tensors_in(call.args)
        operands = [self.of(tensor) for tensor in tensors if not tensor.is_nested]
        if len(operands) > MOST_OPERANDS:
            operands = list(dict.fromkeys(operands))
            del operands[MOST_OPERANDS:-MOST_OPERANDS]
        if len(self._steps) >= MOST_STEPS:
            for old in list(self._steps):
                self._forget(old)
            self._of_line.clear()
        step = self._steps[key] = Step(result, info.name, call.site, tuple(operands))
        step.is_pointwise = info.is_pointwise
        for each in operands:
            # Autocast casts in the very call that takes its result.
            each.is_autocast |= each.op == "_to_copy" and each.site is call.site
        if not isinstance(key[-1], Step):
            keys = self._of_line[key[:3]]
            keys.append(key)
            if len(keys) > MOST_SHAPES_OF_A_LINE:
                self._forget(keys.popleft())
        if not step.shape:
            self._on_new(step, call)
        return step

    def _forget(self, key: tuple[Any, ...]) -> None:
        """A loop whose shapes keep changing would otherwise chain all of its steps together."""
        step = self._steps.pop(key, None)
        if step is not None and not step.is_source:
            step.operands, step.site = (), None

    def _viewing(self, info: OpInfo, kernel: Kernel) -> Kernel:
        name, attribute = info.name, self._attribute
        # Each sample of a dataset is a `select`, at an offset of its own.
        by_offset, gives_many = name in SLICES, name in SLICES - {"slice"} or name == "unbind"

        def viewed(*args: Any, **kwargs: Any) -> Any:
            result = kernel(*args, **kwargs)
            if autograd.graph_task_id() != -1:
                return result
            try:
                for view in _ends(result) if gives_many else (result,):
                    made = getattr(view.untyped_storage(), attribute, None)
                    key = view.shape, view.stride(), view.storage_offset() if by_offset else None
                    step = made and made.views.get(key)
                    self.recent.append(step or self._new_view(key, name, args[0], view))
            except (RuntimeError, NotImplementedError):
                pass  # A sparse or nested tensor has no storage, or no sizes.
            return result

        return viewed

    def _new_view(self, key: object, name: str, source: Tensor, view: Tensor) -> Step:
        with dispatch.without_torch_function():
            operand, views = self.of(source), self._of_storage(source).views
        if (view.shape, view.stride()) == (operand.shape, operand.stride):
            step = operand
        else:
            step = Step(view, name, self._monitor.sites.live(), (operand,), is_view=True)
        if len(views) >= MOST_VIEWS:
            views.clear()
        views[key] = step
        return step


def _makes_tensors(info: OpInfo) -> bool:
    writes = info.written and not (info.outs or info.is_arrival or "batch_norm" in info.name)
    return not (info.is_idle or info.is_foreach or writes)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or dispatch.is_wrapped(tensor))


def _ends(pieces: Any) -> Any:
    """Of many pieces, the last is the one that may differ."""
    return pieces if len(pieces) <= MOST_OPERANDS else (pieces[0], pieces[-1])
