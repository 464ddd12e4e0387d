"""A NaN or Inf that an op writes in place, into a parameter or a buffer."""

import dataclasses
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, hooks
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import base_of
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF
from torchsan.checks.nonfinite.traces import Damage, Trace
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core import optimizers
from torchsan.core.events import UpdateStarts
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings import SanitizerError

LOSES_ITS_OPERAND = frozenset(
    (
        *("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "div", "pow", "exp"),
        *("acos", "asin", "atanh", "addcdiv"),
    )
)
"""In place, these are the likely culprits, so their operand is copied first."""
INITIALISERS = frozenset(["copy", "uniform", "normal", "fill", "zero", "set"])


class Writes:
    def __init__(self, monitor: Monitor, tracker: Tracker, verdicts: Verdicts) -> None:
        self._monitor = monitor
        self._tracker = tracker
        self._verdicts = verdicts
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._by_memory: dict[Any, weakref.ref[Tensor]] | None = None
        monitor.events.subscribe(UpdateStarts, self._before_update)
        monitor.rules.before(_overwrites_self, self._keep_target)

    def _before_update(self, event: UpdateStarts) -> None:
        self._optimizer, self._by_memory = weakref.ref(event.optimizer), None

    def _keep_target(self, call: Call) -> None:
        target, name = call.args[0] if call.args else None, call.info.name
        if not isinstance(target, Tensor) or not target.is_floating_point():
            return
        is_weight = _is_weight(self._behind(target)) and name not in INITIALISERS
        is_needed = (is_weight or name in LOSES_ITS_OPERAND) and not self._monitor.log.defers(
            target
        )
        if is_needed and dispatch.stored_values(target) is target:
            with self._monitor.checking():
                call.before = target.clone()

    def judge(self, written: Tensor, before: Tensor | None) -> None:
        """An op has written values that may be non-finite. `before` is what was there."""
        tensor = self._behind(written)
        is_weight = _is_weight(tensor)
        is_buffer = not (is_weight or tensor.requires_grad) and self._is_buffer(tensor)
        if is_weight or is_buffer:
            with self._monitor.checking():
                self._judge_state(tensor, before, is_weight)

    def _is_buffer(self, tensor: Tensor) -> bool:
        modules = self._monitor.sites.live().modules[:1]
        return any(tensor is each for m in modules for each in hooks.buffer_table(m).values())

    def _judge_state(self, tensor: Tensor, before: Tensor | None, is_weight: bool) -> None:
        def judge(trace: Trace, site: Site) -> None:
            hop = trace.source.hop
            if not (trace.is_unintended and (trace.computed or hop.phase == "optimizer")):
                return
            # A parameter may be set to the log of a probability of 0.
            if is_weight and (hop.phase, hop.holds, trace.holds) != ("forward", NEG_INF, NEG_INF):
                try:
                    self._verdicts.report(Damage(trace, "a parameter", site))
                except SanitizerError:
                    if before is not None:
                        tensor.copy_(before)
                    raise
            elif not is_weight and trace.holds == NAN:
                self._verdicts.hold(Damage(trace, "a buffer of the model", site))
                # It outlives this batch, so a program that skips the batch has not handled it.
                if slot := self._monitor.log.slots.get(tensor):
                    slot.fact = trace._replace(
                        source=dataclasses.replace(trace.source, tested=False)
                    )

        self._tracker.if_traced(tensor, judge)

    def _behind(self, tensor: Tensor) -> Tensor:
        """In an optimizer's step, the parameter `p` for `p.data`; else `tensor` itself."""
        if not self._monitor.thread.in_optimizer or tensor.requires_grad:
            return tensor
        if self._by_memory is None:
            optimizer = self._optimizer() if self._optimizer else None
            parameters = optimizers.parameters(optimizer) if optimizer else []
            self._by_memory = {key: weakref.ref(p) for p in parameters if (key := _memory(p))}
        known = self._by_memory.get(_memory(tensor))
        parameter = known() if known else None
        return tensor if parameter is None else parameter


def _overwrites_self(info: OpInfo) -> bool:
    return info.written[:1] == ("self",)


def _is_weight(tensor: Tensor) -> bool:
    # Asking a view that has been written to makes a node for it, or raises.
    return tensor.requires_grad and base_of(tensor).is_leaf


def _memory(tensor: Tensor) -> Any:
    is_plain = dispatch.stored_values(tensor) is tensor
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else None
