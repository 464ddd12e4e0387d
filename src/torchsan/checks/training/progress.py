"""A learning rate that has come to 0, and a loss that diverges and stays finite."""

import math
import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat.tensors import readable_values
from torchsan.checks.training import calls
from torchsan.checks.training.run import EARLY_UPDATES, Known, Run
from torchsan.core import events, optimizers
from torchsan.core.sites import Site
from torchsan.findings.words import number

NEARLY_ZERO = 1e-6
"""Of the highest rate so far."""
HIGHEST_USUAL = 0.1
"""A higher rate counts as this, since a range test goes far above what is used after it."""
LEAST_STALL = 20
LATE_GAP = 7
"""Later, one update in so many is looked at. It is prime, as optimizers may take turns."""
LONGEST_WARM_UP = 2000
"""A warm-up that steps once an epoch spends its whole first epoch at 0."""

FIRST_LOSSES = 5
GROWTH, GRADIENT_GROWTH = 100, 10
STREAK = 20
LEAST_MOVE = 0.25
"""Of their norm. Weights that move less in a streak, under a level loss, are not diverging."""
SAMPLED_TENSORS, SAMPLED_VALUES = 16, 256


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


def _lines(step: Site, known: Known) -> tuple[Site, tuple[str, Site | None]]:
    """The location and the origin. Where a library runs the loop, its one line says little."""
    if step.is_in_package and known.made_at is not None and not known.made_at.is_in_package:
        return known.made_at, ("the updates run at", step)
    return step, ("the optimizer was made at", known.made_at)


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
        site, origin = _lines(self._scheduler or run.monitor.sites.live(), known)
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


@dataclass
class _Losses:
    first: list[tuple[float, float]] = field(default_factory=list)
    """Each loss with its gradient norm."""
    limit: float = math.inf
    high: list[tuple[float, float, float | None]] = field(default_factory=list)
    """The updates in a row whose loss was above the limit, with their rates too."""
    weights: Tensor | None = None
    """A sample, from the first of those updates."""


def _sample(optimizer: Optimizer) -> Tensor:
    every = optimizers.parameters(optimizer)
    every = [each for each in every if each.requires_grad]
    stored = map(readable_values, every[:: len(every) // SAMPLED_TENSORS + 1])
    flat = (each.detach().flatten() for each in stored if each is not None)
    parts = [each[:: len(each) // SAMPLED_VALUES + 1].cpu() for each in flat]
    return torch.cat([torch.zeros(0, device="cpu"), *parts])


def _has_new_scale(state: _Losses, weights: Tensor) -> bool:
    """The loss is high and level, and the weights are calm: the task or a term's weight changed."""
    before, losses = state.weights, [loss for loss, *_ in state.high]
    if before is None or before.shape != weights.shape:
        return False
    early, late = map(statistics.median, (losses[: STREAK // 2], losses[STREAK // 2 :]))
    return late < 1.5 * early and bool((weights - before).norm() < LEAST_MOVE * before.norm())


class Divergence:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._unsettled: set[int] = set()
        """The optimizers that are at their first losses, or at high ones."""
        run.monitor.events.subscribe(events.UpdateEnded, self._after_update)

    def _after_update(self, event: events.UpdateEnded) -> None:
        run, history = self._run, self._run.monitor.session.history
        loss = history[-1]["loss"] if history else None
        if loss is None or not math.isfinite(loss):
            return
        if loss <= GROWTH and not (run.looks or self._unsettled):
            return
        known = run.of(event.optimizer)
        state, norm = known.state(_Losses), history[-1]["grad_norm"] or 0.0
        if len(state.first) < FIRST_LOSSES:
            state.first.append((abs(loss), norm))
            if len(state.first) == FIRST_LOSSES:
                # A loss that starts near 0, as in reinforcement learning, may well grow.
                state.limit = GROWTH * max(1, statistics.median(each for each, _ in state.first))
        elif loss > state.limit:
            if not state.high:
                state.weights = _sample(event.optimizer)
            state.high = [*state.high[1 - STREAK :], (loss, norm, rate_of(event.optimizer))]
            if len(state.high) == STREAK and self._diverges(state):
                state.limit = math.inf
                if _has_new_scale(state, _sample(event.optimizer)):
                    state.first, state.high = [], []
                else:
                    self._report(known, state)
        elif state.high:
            state.high = []
        if state.high or len(state.first) < FIRST_LOSSES:
            self._unsettled.add(id(state))
        else:
            self._unsettled.discard(id(state))

    @staticmethod
    def _diverges(state: _Losses) -> bool:
        losses, norms, rates = zip(*state.high, strict=True)
        median, half = statistics.median, STREAK // 2
        is_range_test = None not in rates and rates[-1] > 1.5 * rates[0]
        recovers = median(losses[half:]) < 0.9 * median(losses[:half])
        is_steeper = median(norms) >= GRADIENT_GROWTH * min(norm for _, norm in state.first)
        return is_steeper and not (is_range_test or recovers)

    def _report(self, known: Known, state: _Losses) -> None:
        run, (loss, _, rate) = self._run, state.high[-1]
        lower = f" from {rate:.3g} to about {rate / 10:.3g}" if rate else ""
        run.send(
            run.draft(
                "diverging-loss",
                f"the loss has grown from {number(state.first[0][0])} to {number(loss)}, and has "
                f"been over {GROWTH} times its first values for {STREAK} updates",
                f"lower the learning rate{lower}; if the inputs or targets are far from the range "
                "-1 to 1, standardise them; check that the loss has the right sign",
                *_lines(run.monitor.sites.live(), known),
                steps=STREAK,
                value=loss,
            )
        )
