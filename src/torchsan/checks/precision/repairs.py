"""`--fix`: puts true values into a result, and into its gradient, or lets the error stand."""

import dataclasses
import weakref
from typing import Any

from torch import Tensor

from torchsan._compat import autograd, backward
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.wide_copies import WideCopy
from torchsan.core.monitor import Monitor
from torchsan.findings import Remark

MOST_NODES = 4096
NODES_AFTER = 4
"""A repaired value lies at the edge of the dtype, and so do the derivatives of the next few ops."""

REPAIRED = Remark("repair", "the expression was computed in float32, and its result cast back")
NOT_REPAIRED = Remark(
    "no repair", "the result can be computed wider, but its true gradient overflows the dtype"
)


def report_lost(monitor: Monitor, cause: LostValue, **changes: Any) -> None:
    fault = dataclasses.replace(cause.fault, **changes)
    monitor.reporter.report(fault, cause.site, op=cause.op, phase=cause.phase)


def note_repair(monitor: Monitor, cause: LostValue) -> None:
    if not cause.repaired:
        cause.repaired = True
        details = {**cause.fault.details, "repaired": True}
        report_lost(monitor, cause, severity="note", remarks=(REPAIRED,), details=details)


class Repairs:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._nodes: dict[int, LostValue] = {}
        """The autograd nodes of the ops that a lost value went through, by sequence number."""

    @property
    def allowed(self) -> bool:
        """An optimizer's state has lost too much by the time that its eps fails."""
        return self._monitor.settings.fix and not self._monitor.thread.in_optimizer

    def make(self, cause: LostValue, actual: Tensor, true: Tensor, where: Tensor) -> None:
        actual.copy_(true.to(actual.dtype).where(where, actual))
        note_repair(self._monitor, cause)

    def carried(self, cause: LostValue, result: Tensor, copy: WideCopy | None) -> None:
        """`cause` went through the running op, whose gradient may need computing wider too."""
        if not autograd.in_backward():
            own = autograd.next_sequence_number() - 1
            for number in range(own, own + 1 + NODES_AFTER * cause.repaired):
                if not (number in self._nodes and self._nodes[number].repaired):
                    self._nodes[number] = cause
            while len(self._nodes) > MOST_NODES:
                del self._nodes[next(iter(self._nodes))]
        elif copy and cause.repaired and not self._monitor.scaling and result.isinf().any():
            gradient = weakref.ref(copy)
            backward.after_this_pass(lambda: self._refuse_if_kept(gradient, cause))

    def of_running_node(self) -> LostValue | None:
        """In a backward pass: the lost value that was repaired in the running node's forward op."""
        node = autograd.running_node() if self._nodes else None
        cause = node and self._nodes.get(autograd.sequence_number(node))
        return cause if cause and cause.repaired else None

    def _refuse_if_kept(self, gradient: weakref.ref[WideCopy], cause: LostValue) -> None:
        """An Inf that outlives the pass is in a gradient, not in one of its intermediates."""
        if gradient() is not None:
            with self._monitor.checking():
                report_lost(self._monitor, cause, remarks=(NOT_REPAIRED,))
