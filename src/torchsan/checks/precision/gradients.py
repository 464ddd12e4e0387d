"""float16 gradients that round to 0, because nothing scales the loss."""

import torch

from torchsan._compat import autograd
from torchsan.checks.precision import float_faults
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.repairs import report_lost
from torchsan.checks.precision.runs import Run, ends, first
from torchsan.checks.precision.sums import JUDGED_EVERY, UPDATE_SHARE, loss_falls
from torchsan.core import optimizers
from torchsan.core.events import Ending, UpdateStarts
from torchsan.core.monitor import Monitor

SMALL = torch.finfo(torch.float16).smallest_normal
LEAST_STEPS = 3


class VanishingGradients:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._in_this_step: LostValue | None = None
        self._first: LostValue | None = None
        self._starved_steps = 0
        monitor.events.subscribe(UpdateStarts, self._before_update)
        monitor.events.subscribe(Ending, lambda event: self._judge())

    def wants(self, run: Run) -> bool:
        return (
            torch.float16 in run.dtypes
            and self._in_this_step is None
            and not self._monitor.scaling
            and autograd.in_backward()
        )

    def look(self, run: Run) -> None:
        actual = run.outputs[0] if run.outputs else None
        if actual is None or actual.dtype is not torch.float16 or not run.is_repeatable:
            return
        # One element is enough to pass nearly every gradient.
        if not actual.numel() or not abs(actual[(0,) * actual.dim()].item()) < SMALL:
            return
        if not max(map(abs, ends(actual))) < SMALL:
            return
        for true in (run.again([torch.float16], torch.float32) or [])[:1]:
            flushed = true.abs() * (actual == 0)
            if flushed.sum() > true.abs().sum() / 2:
                fault = float_faults.vanishing_gradient(first(flushed == flushed.max(), true)[0])
                self._in_this_step = LostValue.here(self._monitor, run, fault)
                self._in_this_step.site.pin_module()

    def _before_update(self, event: UpdateStarts) -> None:
        """One branch may die away in good health. It does damage if the optimizer gets mostly zeros."""
        cause, self._in_this_step = self._in_this_step, None
        if cause is None:
            return
        gradients = optimizers.gradient_values(event.optimizer)
        starved = sum(int((each == 0).sum()) > UPDATE_SHARE * each.numel() for each in gradients)
        if 2 * starved >= len(gradients) > 0:
            self._first = self._first or cause
            self._starved_steps += 1
            if self._starved_steps % JUDGED_EVERY == 0:
                self._judge()

    def _judge(self) -> None:
        least = max(LEAST_STEPS, UPDATE_SHARE * self._monitor.session.step)
        if self._first is not None and self._starved_steps >= least:
            severity = "note" if loss_falls(self._monitor) else "warning"
            report_lost(self._monitor, self._first, severity=severity)
