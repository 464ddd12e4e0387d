"""Gradient clipping that comes too early, too late, or before the gradients are unscaled."""

import weakref
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer

from torchsan._compat import hooks, training
from torchsan.checks.training.calls import Clipping
from torchsan.checks.training.run import Run
from torchsan.core import events, optimizers
from torchsan.core.sites import Site

PATIENCE = 8
NO_LIMIT = 1e4
"""A call with such a limit only measures the norm."""
LARGEST_PLAIN_LIMIT = 100
LEAST_SCALE = 20
"""A small limit, far below the scale, was not multiplied by the scale."""

Mistake = Literal["idle", "late", "scaled", "empty"]
_WORDS: dict[Mistake, tuple[str, str]] = {
    "idle": (
        "it runs before `backward`, when there are no new gradients",
        "move it between `backward()` and `step()`",
    ),
    "late": (
        "it runs after `step`, on gradients that have been applied",
        "move it between `backward()` and `step()`",
    ),
    "empty": (
        "it is given no parameters",
        "pass `model.parameters()` anew each time: a generator is empty after its first use",
    ),
    "scaled": (
        "it runs on gradients that the GradScaler has multiplied by {scale:g}, so the limit "
        "{limit:g} acts as {acts:.2g}",
        "call `scaler.unscale_(optimizer)` before it",
    ),
}


@dataclass
class _Clips:
    """An optimizer's clipping since its last update."""

    passes: int = 0
    """The run's backward passes at that update."""
    mistake: tuple[Mistake, Site, dict[str, float]] | None = None
    is_done_right: bool = False
    count: int = 0


class Clips:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._passes = 0
        self._clips = False
        self._scaler: weakref.ref[Any] | None = None
        on = run.monitor.events.subscribe
        on(Clipping, self._clipping)
        on(events.BackwardEnded, self._after_backward)
        on(events.UpdateEnded, self._after_update)
        on(events.ScalerStepped, self._scaler_stepped)

    def _after_backward(self, event: object) -> None:
        self._passes += 1

    def _scaler_stepped(self, event: events.ScalerStepped) -> None:
        self._scaler = weakref.ref(event.scaler)

    def _clipping(self, event: Clipping) -> None:
        run, limit = self._run, event.limit
        if not isinstance(limit, int | float) or limit >= NO_LIMIT:
            return
        states = [(each, known.state(_Clips)) for each, known in run.optimizers.items()]
        if self._clips and not (run.looks or any(state.count for _, state in states)):
            return
        self._clips = True
        if isinstance(event.parameters, list) and event.parameters:
            given = set(map(id, event.parameters))
            states = [(o, s) for o, s in states if given & set(map(id, optimizers.parameters(o)))]
        with run.monitor.checking():
            mistakes = [self._mistake(optimizer, state, event) for optimizer, state in states]
        # One call may cover the parameters of several optimizers, which take turns.
        for (_, state), mistake in zip(states, mistakes, strict=False):
            if None in mistakes:
                state.is_done_right = True
            elif mistake is not None:
                state.mistake = mistake[0], run.monitor.sites.live(), mistake[1]

    def _mistake(
        self, optimizer: Optimizer, state: _Clips, event: Clipping
    ) -> tuple[Mistake, dict[str, float]] | None:
        if event.parameters == []:
            return "empty", {}
        if state.passes == self._passes:
            gradients = optimizers.gradient_values(optimizer)
            return "late" if gradients and bool(gradients[-1].any()) else "idle", {}
        if all(parameter.grad is None for parameter in optimizers.parameters(optimizer)):
            # Parameters that are not known may be a copy's, whose gradients are handed over later.
            return None if event.parameters is None else ("idle", {})
        scaler = self._scaler() if self._scaler and not event.unscales else None
        if scaler and self._run.monitor.scaling and not training.is_unscaled(scaler, optimizer):
            scale, limit = float(hooks.scaler_scale(scaler)), event.limit
            if limit <= LARGEST_PLAIN_LIMIT and limit * LEAST_SCALE < scale:
                return "scaled", {"scale": scale, "limit": limit, "acts": limit / scale}
        return None

    def _after_update(self, event: events.UpdateEnded) -> None:
        run = self._run
        if not (self._clips or run.looks):
            return
        state = run.of(event.optimizer).state(_Clips)
        if state.mistake is None or state.is_done_right or state.passes == self._passes:
            state.count = 0
        elif state.count < PATIENCE:
            state.count += 1
        else:
            kind, site, numbers = state.mistake
            why, hint = _WORDS[kind]
            what = "clipping shrinks every update" if numbers else "clipping has no effect"
            origin = "the update is at", run.monitor.sites.live()
            message = f"{what}: {why.format(**numbers)} ({PATIENCE + 1} updates in a row)"
            run.send(
                run.draft("misplaced-clipping", message, hint, site, origin, steps=PATIENCE + 1)
            )
            state.count = 0
        state.passes, state.mistake, state.is_done_right = self._passes, None, False
