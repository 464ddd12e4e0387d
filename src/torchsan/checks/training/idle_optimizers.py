"""An optimizer whose parameters get gradients, and whose `step` never runs."""

from dataclasses import dataclass

from torch.optim import Optimizer

from torchsan._compat import dispatch
from torchsan.checks.training.run import Known, Run
from torchsan.checks.training.values import checksum
from torchsan.checks.training.weights import CODE
from torchsan.core import events, optimizers


@dataclass
class _Idle:
    checksums: object = None
    has_stepped: bool = False


class IdleOptimizers:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._passes = 0
        self._suspects = False
        on = run.monitor.events.subscribe
        on(events.BackwardEnded, self._after_backward)
        on(events.UpdateEnded, self._after_update)
        on(events.ScalerStepped, lambda event: self._stepped(event.optimizer))

    def _after_update(self, event: events.UpdateEnded) -> None:
        if self._suspects:
            self._stepped(event.optimizer)

    def _stepped(self, optimizer: Optimizer) -> None:
        state = self._run.of(optimizer).state(_Idle)
        if not state.has_stepped:
            state.has_stepped = True
            self._run.monitor.reporter.dismiss(("idle", id(state)))

    def _after_backward(self, event: object) -> None:
        self._passes += 1
        passes = self._passes
        if passes >= 16 and not passes & (passes - 1):
            with self._run.monitor.checking():
                for optimizer, known in self._run.optimizers.items():
                    if not (known.updates or known.state(_Idle).has_stepped):
                        self._suspects = True
                        self._look_at(optimizer, known)

    def _look_at(self, optimizer: Optimizer, known: Known) -> None:
        run, state = self._run, known.state(_Idle)
        learning = [p for p in optimizers.parameters(optimizer) if p.grad is not None][-4:]
        gradients = [dispatch.stored_values(p.grad) for p in learning if p.grad is not None]
        # Updates that are skipped for a NaN are that family's.
        if not learning or not all(g is not None and g.isfinite().all() for g in gradients):
            return
        before, state.checksums = state.checksums, list(map(checksum, learning))
        key = "idle", id(state)
        if before == state.checksums and not any(map(run.trained.get, learning)):
            message = (
                "this optimizer's `step` never ran: its parameters had gradients, and had not "
                f"moved after {self._passes} backward passes"
            )
            hint = (
                "call `step()` on it after `backward()`, and check any condition around that call"
            )
            draft = run.draft(CODE, message, hint, known.made_at, steps=self._passes)
            run.hold(key, draft, "end")
        elif before is not None:
            self._stepped(optimizer)
