"""`--fix`: puts true values into a result, and into its gradient, or lets the error stand."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

from torch import Tensor

from torchsan._compat import autograd, backward
from torchsan.engine.monitor import Monitor
from torchsan.engine.precision.losses import Loss
from torchsan.engine.precision.twins import Twin
from torchsan.findings import Remark

MOST_NODES = 4096
NODES_AFTER = 4
"""A repaired value lies at the edge of the dtype, and so do the derivatives of the next few ops."""

REPAIRED = Remark("repair", "the expression was computed in float32, and its result cast back")
NOT_REPAIRED = Remark(
    "no repair", "the result can be computed wider, but its true gradient overflows the dtype"
)


def report_loss(monitor: Monitor, loss: Loss, **changes: Any) -> None:
    fault = dataclasses.replace(loss.fault, **changes)
    monitor.report(fault, loss.site, op=loss.op, phase=loss.phase)


def note_repair(monitor: Monitor, loss: Loss) -> None:
    if not loss.repaired:
        loss.repaired = True
        details = {**loss.fault.details, "repaired": True}
        report_loss(monitor, loss, severity="note", remarks=(REPAIRED,), details=details)


class Repairs:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._nodes: dict[int, Loss] = {}
        """The autograd nodes of the ops that a loss went through, by sequence number."""

    @property
    def allowed(self) -> bool:
        """An optimizer's state has lost too much by the time that its eps fails."""
        return self._monitor.settings.fix and not self._monitor.thread.in_optimizer

    def make(self, loss: Loss, actual: Tensor, true: Tensor, where: Tensor) -> None:
        actual.copy_(true.to(actual.dtype).where(where, actual))
        note_repair(self._monitor, loss)

    def carried(self, loss: Loss, result: Tensor, twin: Twin | None) -> None:
        """`loss` went through the running op, whose gradient may need computing wider too."""
        if not autograd.in_backward():
            own = autograd.next_sequence_number() - 1
            for number in range(own, own + 1 + NODES_AFTER * loss.repaired):
                if not (number in self._nodes and self._nodes[number].repaired):
                    self._nodes[number] = loss
            while len(self._nodes) > MOST_NODES:
                del self._nodes[next(iter(self._nodes))]
        elif twin and loss.repaired and not self._monitor.scaling and result.isinf().any():
            gradient = weakref.ref(twin)
            backward.after_this_pass(lambda: self._refuse_if_kept(gradient, loss))

    def of_running_node(self) -> Loss | None:
        """In a backward pass: the loss that was repaired in the running node's forward op."""
        node = autograd.running_node() if self._nodes else None
        loss = node and self._nodes.get(autograd.sequence_number(node))
        return loss if loss and loss.repaired else None

    def _refuse_if_kept(self, gradient: weakref.ref[Twin], loss: Loss) -> None:
        """An Inf that outlives the pass is in a gradient, not in one of its intermediates."""
        if gradient() is not None:
            with self._monitor.checking():
                report_loss(self._monitor, loss, remarks=(NOT_REPAIRED,))
