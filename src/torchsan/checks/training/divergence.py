"""A loss that diverges and stays finite."""

import math
import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat.tensors import readable_values
from torchsan.checks.training.rates import rate_of
from torchsan.checks.training.run import Known, Run
from torchsan.core import events, optimizers
from torchsan.findings.words import number

FIRST_LOSSES = 5
GROWTH, GRADIENT_GROWTH = 100, 10
STREAK = 20
LEAST_MOVE = 0.25
"""Of their norm. Weights that move less in a streak, under a level loss, are not diverging."""
SAMPLED_TENSORS, SAMPLED_VALUES = 16, 256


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
                *known.lines(run.monitor.sites.live()),
                steps=STREAK,
                value=loss,
            )
        )
