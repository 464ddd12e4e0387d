"""Gives a NaN or Inf that leaves a compiled graph the trace that it has when that runs op by op."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite.traces import Trace, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.events import CompiledRan
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import Slot
from torchsan.core.ranges import FLOATS


class Compiled:
    def __init__(self, monitor: Monitor, tracker: Tracker) -> None:
        self._log = monitor.log
        self._tracker = tracker
        self._masks: dict[tuple[object, ...], Trace | None] = {}
        """A result that holds an Inf on purpose does so at each step, and needs one rerun only."""
        monitor.events.subscribe(CompiledRan, self._ran)

    def _ran(self, event: CompiledRan) -> None:
        again = functools.cache(event.again)
        for at, values in enumerate(event.values):
            if values is not None and values.dtype in FLOATS and not self._log.capturing(values):
                slot = Slot()
                self._log.slots.set(values, slot)
                result = event.graph, event.phase, at, values.numel() == 1
                self._log.ask(values, functools.partial(self._judge, slot, result, again))

    def _judge(
        self,
        slot: Slot,
        result: tuple[object, str, int, bool],
        again: Callable[[], Sequence[Any]],
        low: float,
        high: float,
    ) -> None:
        slot.low, slot.high = low, high
        if math.isfinite(low) and math.isfinite(high):
            return
        *_, at, is_scalar = result
        mask = (*result, math.isinf(low), math.isinf(high))
        if mask in self._masks:
            trace = self._masks[mask]
        else:
            trace = foremost(map(self._tracker.known, tensors_in(again()[at : at + 1])))
            if not math.isnan(low) and not (trace and trace.is_unintended):
                self._masks[mask] = trace
        if trace is not None:
            self._tracker.adopt(slot, trace, is_scalar)
