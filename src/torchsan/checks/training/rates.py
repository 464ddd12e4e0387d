"""A learning rate that has come to 0."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from torchsan.checks.training import calls
from torchsan.checks.training.run import EARLY_UPDATES, Known, Run
from torchsan.core import events
from torchsan.core.sites import Site

NEARLY_ZERO = 1e-6
"""Of the highest rate so far."""
HIGHEST_USUAL = 0.1
"""A higher rate counts as this, since a range test goes far above what is used after it."""
LEAST_STALL = 20
LATE_GAP = 7
"""Later, one update in so many is looked at. It is prime, as optimizers may take turns."""
LONGEST_WARM_UP = 2000
"""A warm-up that steps once an epoch spends its whole first epoch at 0."""


def rate_of(optimizer: Optimizer) -> float | None:
    """The highest of its groups' rates, if they can be read without waiting for a device."""
    highest = 0.0
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1:
            rate = float(rate)
        if not isinstance(rate, int | float):
            return None
        highest = max(highest, abs(rate))
    return highest


class Rates:
    """No optimizer has a rate. One group, or one optimizer of several, may well rest at 0."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._stalled = self._moving = 0
        self._scheduler: Site | None = None
        self._is_reported = False
        run.monitor.events.subscribe(events.UpdateStarts, self._before_update)
        run.monitor.events.subscribe(calls.SchedulerSteps, self._scheduler_steps)

    def _scheduler_steps(self, event: object) -> None:
        if self._stalled and not self._is_reported:
            self._scheduler = self._run.monitor.sites.live()

    def _before_update(self, event: events.UpdateStarts) -> None:
        run = self._run
        if self._moving > EARLY_UPDATES and self._moving % LATE_GAP and not self._stalled:
            self._moving += 1
            return
        rate = rate_of(event.optimizer)
        known = run.of(event.optimizer)
        peak = known.state(_Peak)
        if rate is None or rate > min(peak.rate, HIGHEST_USUAL) * NEARLY_ZERO:
            peak.rate = max(peak.rate, rate or 0)
            self._moving += 1
            if self._stalled:
                self._stalled = 0
                run.monitor.reporter.dismiss(self)
            return
        self._stalled += 1
        if self._stalled == LEAST_STALL // 2 and self._scheduler is None:
            run.monitor.share(calls.patch_schedulers)
        if self._stalled >= LEAST_STALL and not self._is_reported:
            self._judge(known, rate, peak.rate)

    def _judge(self, known: Known, rate: float, peak: float) -> None:
        run, stalled = self._run, self._stalled
        # A schedule may end at 0, and the run a little later.
        if 3 * stalled < self._moving:
            return
        if peak:
            message = (
                f"the learning rate fell from {peak:.3g} to {rate:.3g}, and has been too small to "
                f"learn for the last {stalled} of {known.updates + 1} updates"
            )
            hint = (
                "if the schedule is written in epochs, step it once an epoch and not once a batch; "
                "otherwise make it as long as the run"
            )
        else:
            message = (
                f"the learning rate has been 0 for all {stalled} updates, so nothing has moved"
            )
            hint = "give a rate above 0; if a warm-up starts at 0, call the scheduler's `step()`"
        site, origin = known.lines(self._scheduler or run.monitor.sites.live())
        draft = run.draft(
            "zero-learning-rate", message, hint, site, origin, steps=stalled, value=rate
        )
        if stalled >= (max(2 * LEAST_STALL, self._moving) if peak else LONGEST_WARM_UP):
            self._is_reported = True
            run.monitor.reporter.dismiss(self)
            run.send(draft)
        else:
            run.hold(self, draft, "end")


@dataclass
class _Peak:
    rate: float = 0
