"""Gradients that are never zeroed."""

from dataclasses import dataclass, field

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.training.run import Known, Run, listed
from torchsan.checks.training.values import any_nonzero
from torchsan.core import events, optimizers
from torchsan.core.sites import Site

PATIENCE = 16
"""So many updates have to show a mistake."""
SAMPLED = 8

Stamp = tuple[int, int | None]


def _stamp(parameter: Tensor) -> Stamp | None:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), dispatch.version(gradient))


@dataclass
class _Stale:
    applied: dict[int, Stamp | None] = field(default_factory=dict)
    """By the parameter's place in the optimizer: the gradients that its last update left."""
    added_to: set[int] = field(default_factory=set)
    backward: Site | None = None
    count: int = 0
    clean_updates: int = 0
    is_reported: bool = False


class NotZeroed:
    """A gradient that an update has applied is added to, and the same optimizer applies the sum."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_following = self._has_seen_one = False
        on = run.monitor.events.subscribe
        on(events.BackwardStarts, self._before_backward)
        on(events.BackwardEnded, self._after_backward)
        on(events.UpdateStarts, self._before_update)
        on(events.UpdateEnded, self._after_update)

    def _followed(self) -> list[tuple[list[Tensor], _Stale]]:
        states = [(each, known.state(_Stale)) for each, known in self._run.optimizers.items()]
        followed = [(optimizers.parameters(each), state) for each, state in states if state.applied]
        self._is_following = bool(followed)
        return followed

    def _before_backward(self, event: object) -> None:
        for parameters, state in self._followed() if self._is_following else ():
            left = {
                place: stamp
                for place, stamp in state.applied.items()
                if place < len(parameters) and _stamp(parameters[place]) == stamp
            }
            # A write through `.data` does not show in the version.
            is_whole = any_nonzero(parameters[place].grad for place in list(left)[-SAMPLED:])
            state.applied = left if is_whole else {}

    def _after_backward(self, event: object) -> None:
        for parameters, state in self._followed() if self._is_following else ():
            for place, stamp in state.applied.items():
                if (now := _stamp(parameters[place])) != stamp:
                    state.applied[place] = now
                    state.added_to.add(place)
            state.backward = self._run.monitor.sites.live()

    def _before_update(self, event: events.UpdateStarts) -> None:
        if not self._is_following:
            return
        known = self._run.of(event.optimizer)
        state, parameters = known.state(_Stale), optimizers.parameters(event.optimizer)
        stale = [
            parameters[place]
            for place, stamp in state.applied.items()
            if place in state.added_to and stamp and id(parameters[place].grad) == stamp[0]
        ]
        state.applied, state.added_to = {}, set()
        if stale and any_nonzero(parameter.grad for parameter in stale):
            state.count, state.clean_updates, self._has_seen_one = state.count + 1, 0, True
            if state.count >= PATIENCE:
                state.is_reported = True
                self._report(known, stale, len(parameters))

    def _after_update(self, event: events.UpdateEnded) -> None:
        run = self._run
        if not (run.looks or self._has_seen_one):
            return
        state = run.of(event.optimizer).state(_Stale)
        if state.count:
            state.clean_updates += 1
            state.count *= state.clean_updates < PATIENCE
        if (run.looks or state.count) and not state.is_reported:
            stamps = enumerate(map(_stamp, optimizers.parameters(event.optimizer)))
            state.applied = {place: stamp for place, stamp in stamps if stamp}
            self._is_following = True

    def _report(self, known: Known, stale: list[Tensor], held: int) -> None:
        run, names = self._run, self._run.names()
        named = [names[id(parameter)] for parameter in stale if id(parameter) in names]
        is_partial = 2 * len(stale) <= held and len(named) == len(stale)
        whose = f" of {listed(named)}" if is_partial else ""
        run.send(
            run.draft(
                "gradients-not-zeroed",
                f"{PATIENCE} updates have each applied gradients{whose} that an earlier update "
                "had applied: nothing zeroed them, so `backward` added to them",
                f"call `zero_grad()` on {known.words} after each `step()`",
                origin=("the gradients are added up at", known.state(_Stale).backward),
                steps=PATIENCE,
                parameters=named,
            )
        )
