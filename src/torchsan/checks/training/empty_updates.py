"""Updates that have no gradients."""

from dataclasses import dataclass

from torch.optim import Optimizer

from torchsan._compat import autograd
from torchsan.checks.training import calls
from torchsan.checks.training.run import Known, Run
from torchsan.checks.training.values import has_gradient
from torchsan.core import events
from torchsan.core.sites import Site

PATIENCE = 16
"""So many updates in a row have to show the mistake."""


@dataclass
class _Empty:
    """The updates in a row that had no gradient."""

    lost: int = 0
    """Those before which a backward pass had given gradients."""
    without_backward: int = 0
    had_gradients: bool = False
    zeroed_at: Site | None = None
    node: int = -1


class EmptyUpdates:
    """An optimizer steps with no gradients, as they were zeroed too soon or never computed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._passes = 0
        self._is_awake = False
        on = run.monitor.events.subscribe
        on(events.BackwardEnded, self._after_backward)
        on(events.UpdateStarts, self._before_update)
        on(calls.GradientsZeroed, self._zeroed)

    def _suspects(self) -> list[tuple[Optimizer, _Empty]]:
        known = self._run.optimizers.items()
        return [(each, own.states[_Empty]) for each, own in known if _Empty in own.states]

    def _after_backward(self, event: object) -> None:
        self._passes += 1
        for optimizer, state in self._suspects() if self._is_awake else ():
            if state.lost < PATIENCE and not state.had_gradients:
                with self._run.monitor.checking():
                    state.had_gradients, state.zeroed_at = has_gradient(optimizer), None

    def _zeroed(self, event: object) -> None:
        for _, state in self._suspects():
            if state.had_gradients and state.lost < PATIENCE:
                state.zeroed_at = state.zeroed_at or self._run.monitor.sites.live()

    def _before_update(self, event: events.UpdateStarts) -> None:
        run, optimizer = self._run, event.optimizer
        history = run.monitor.session.history
        groups = optimizer.param_groups
        is_empty = all(p.grad is None for group in groups for p in group["params"]) or (
            bool(history) and history[-1]["grad_norm"] == 0 and not has_gradient(optimizer)
        )
        if not is_empty:
            if self._is_awake:
                run.of(optimizer).states.pop(_Empty, None)
            return
        if not self._is_awake:
            self._is_awake = True
            run.monitor.share(calls.patch_zero_grad)
        known = run.of(optimizer)
        state, node = known.state(_Empty), autograd.next_sequence_number()
        # A loop that only steps a scheduler makes no graph, and some optimizers need no gradients.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        missed = is_torchs and not self._passes and node > state.node
        state.without_backward = state.without_backward + 1 if missed else 0
        state.lost += state.had_gradients
        if state.had_gradients and state.lost == PATIENCE:
            self._report_lost(state)
        if state.without_backward == PATIENCE:
            self._report_no_backward(known)
        state.had_gradients, state.node = False, node

    def _report_lost(self, state: _Empty) -> None:
        run, step = self._run, self._run.monitor.sites.live()
        run.send(
            run.draft(
                "update-without-gradients",
                f"{PATIENCE} updates in a row have had no gradients: each time they were zeroed "
                "after `backward` and before `step` could apply them",
                "keep the order `zero_grad()`, `backward()`, `step()`",
                state.zeroed_at or step,
                origin=("the update is at", step),
                steps=PATIENCE,
            )
        )

    def _report_no_backward(self, known: Known) -> None:
        run = self._run
        draft = run.draft(
            "update-without-gradients",
            f"{PATIENCE} updates in a row have had no gradients: the model ran, and no "
            "backward pass followed",
            "call `loss.backward()` before `step()`",
            origin=("the optimizer was made at", known.made_at),
            steps=PATIENCE,
        )
        run.send(draft)
