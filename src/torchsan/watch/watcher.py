"""Decides which ops are seen, keeps the weights whole when a step goes bad, and finds the line."""

import threading
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan._compat.modules import is_sharded
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.updates import RerunEnded, RerunStarts, UpdateJudged, Updates
from torchsan.core import events, optimizers
from torchsan.core.monitor import Monitor
from torchsan.findings import Finding
from torchsan.intercept import module_calls
from torchsan.render import terminal
from torchsan.watch import budget, rescue, sources, symptoms, verdicts
from torchsan.watch.rerun import has_ranks
from torchsan.watch.states import Models
from torchsan.watch.tape import Entry, Tape

SEARCH_STEPS = 200
"""If the rerun does not show the fault, so many steps are checked in full for it to come again."""


@dataclass
class _Search:
    step: int
    loss: float | None
    updates_left: int = SEARCH_STEPS


class Watcher:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._tape = Tape(monitor)
        self._budget = budget.Budget(monitor)
        self._models = Models()
        self._leaks = symptoms.Leaks(monitor, self._tape)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Each with the glue ops that its update earns."""
        self._running: dict[object, Entry] = {}
        self._search: _Search | None = None
        self._early: sources.Search | None = None
        self._withheld: list[tuple[Tensor, Any]] | None = None
        self._eager = ExitStack()
        self._always_full = monitor.sees_ops
        self._full_until = monitor.settings.opening_ops if monitor.session.has_opening else 0
        self._has_called = False
        self._wanted_until = 0
        self._steps_in_full = False

    def install(self) -> None:
        monitor, on = self._monitor, self._monitor.events.subscribe
        monitor.share(module_calls.patch)
        monitor.session.undo.callback(self._eager.close)
        monitor.session.undo.callback(self._tape.clear)
        monitor.reporter.enrichers.append(self._found)
        monitor.rules.around(lambda info: True, self._tape.around_op)
        monitor.rules.around(lambda info: True, self._budget.around_op)
        on(events.BatchFetched, self._batch_fetched)
        on(events.CallStarts, self._call_starts)
        on(events.CallEnded, self._call_ended)
        on(events.OpsWanted, self._ops_wanted)
        on(events.ResultsWanted, lambda event: symptoms.run_calls(monitor, self._tape, event))
        on(events.BackwardEnded, self._backward_ended)
        on(UpdateJudged, self._judged)
        on(events.UpdateEnded, self._forget_request, first=True)
        on(events.UpdateEnded, self._after_update)
        on(events.Crashed, lambda event: self._crashed(event.error))
        on(events.Ending, lambda event: self._before_finish(event.error))
        self._set_level()

    def _set_level(self) -> None:
        monitor, full_from = self._monitor, self._monitor.settings.full_from
        closely = self._search is not None or (
            full_from is not None and monitor.session.step >= full_from
        )
        is_asked = monitor.ops_seen < max(self._full_until, self._wanted_until)
        monitor.sees_ops = closely or is_asked or self._always_full
        if closely != self._steps_in_full:
            self._steps_in_full = closely
            self._eager.close()
            if closely:
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def _ops_wanted(self, event: events.OpsWanted) -> None:
        self._wanted_until = self._monitor.ops_seen + event.ops
        self._set_level()

    def _forget_request(self, event: events.UpdateEnded) -> None:
        """Before the families hear of the update, so that they can ask for the next step."""
        self._wanted_until = 0

    def _batch_fetched(self, event: events.BatchFetched) -> None:
        if self._tape.is_open():
            self._tape.add_batch(event.batch)

    def _call_starts(self, event: events.CallStarts) -> None:
        function, args, kwargs, is_backward = event
        if not self._has_called:
            # Preparing the data and the model must not use up the opening.
            self._has_called = True
            self._full_until += self._monitor.ops_seen if self._full_until else 0
        if self._monitor.sees_ops:
            self._set_level()
        if not self._tape.is_open() or self._is_capturing():
            return
        if is_backward:
            self._budget.backward_starts()
            entry = self._tape.add_backward(function, args, kwargs)
        else:
            weights = self._models.weights_of(function)
            if not self._budget.keeps_call(weights, torch.is_grad_enabled()):
                self._leaks.expect_results()
                return
            entry = self._tape.add_call(function, args, kwargs)
            if isinstance(function, nn.Module):
                self._models.keep_buffers(function)
            if not (entry.context.with_grad and entry.context.training):
                self._leaks.expect_results()
        self._running[threading.get_ident()] = entry

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _call_ended(self, event: events.CallEnded) -> None:
        if (entry := self._running.pop(threading.get_ident(), None)) and not event.failed:
            self._tape.ended(entry, event.result)

    def _backward_ended(self, event: events.BackwardEnded) -> None:
        """With no optimizer, the program is about to write the bad gradients into its weights."""
        monitor = self._monitor
        if self._optimizers or self._early or monitor.sees_ops or has_ranks():
            return
        if monitor.part(Updates).last_loss_is_bad:
            with monitor.checking():
                last = self._tape.last_backward_pass()
                self._early = sources.of_bad_step(monitor, last, not self._budget.has_run_out, None)

    def _judged(self, verdict: UpdateJudged) -> None:
        monitor, optimizer = self._monitor, verdict.optimizer
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers[optimizer] = len(optimizers.parameters(optimizer)) // 2
        tripped = verdict.tripped and verdicts.UNTRACED not in monitor.reporter.ignored
        if tripped:
            self._leaks.forget()
            self._models.restore_buffers()
            if self._search is None and (not verdict.explained or has_ranks()):
                self._find_source(verdict)
        else:
            self._leaks.after_good_update()
        if optimizer is None:  # A GradScaler has skipped the step.
            self._step_ended(None)
            monitor.look()
        elif tripped:
            # An optimizer passes over a parameter that has no gradient.
            self._withheld = [(p, p.grad) for p in optimizers.parameters(optimizer)]
            for parameter, _ in self._withheld:
                parameter.grad = None
        elif not verdict.routine:
            monitor.sees_ops = True  # For this step alone, which could corrupt the weights itself.

    def _find_source(self, verdict: UpdateJudged) -> None:
        monitor, tape, optimizer = self._monitor, self._tape, verdict.optimizer
        together = None
        if optimizer is not None and has_ranks() and any(map(is_sharded, self._models.known)):
            is_ready = tape.is_whole and all(k.is_intact for e in tape.entries for k in e.kept)
            together = None if monitor.events.offer(RerunStarts(optimizer, is_ready)) else optimizer
        saw_all = not self._budget.has_run_out and tape.is_whole
        early, self._early = self._early, None
        finding, is_clean, _ = early or sources.of_bad_step(
            monitor, tape.entries, saw_all, together
        )
        monitor.events.notify(RerunEnded(optimizer, finding is not None))
        step = monitor.session.step
        if verdict.explained:
            return
        if finding is not None:
            monitor.reporter.submit(self._found(finding, None))
        elif monitor.part(Verdicts).report_without_rerun():
            return
        elif is_clean and tape.is_whole and monitor.sees_glue and not has_ranks():
            verdicts.report(monitor, verdicts.unrepeatable(verdict.loss, step), step)
        else:
            self._search = _Search(step, verdict.loss)
            if not (
                monitor.reporter.is_finishing or (has_ranks() and torch.distributed.get_rank())
            ):
                terminal.show(verdicts.notice(verdict.loss, step))

    def _after_update(self, event: events.UpdateEnded) -> None:
        if self._withheld is not None:
            for parameter, gradient in self._withheld:
                parameter.grad = gradient
            self._withheld = None
            self._monitor.session.step -= 1
        self._step_ended(event.optimizer)

    def _step_ended(self, optimizer: Optimizer | None) -> None:
        def changed() -> set[int]:
            return set(map(id, optimizers.parameters(optimizer) if optimizer else ()))

        self._tape.end_step(changed, more_updates=len(self._optimizers) > 1)
        self._models.forget_buffers()
        self._budget.earn(self._optimizers.get(optimizer, 0) if optimizer else 0)
        self._early = None
        if (search := self._search) is not None:
            search.updates_left -= 1
            if search.updates_left < 0:
                self._give_up(search, f"it did not come again in the next {SEARCH_STEPS} steps")
        self._set_level()

    def _give_up(self, search: _Search, why: str) -> None:
        self._monitor.events.notify(RerunEnded(None, found=False))
        verdicts.report(
            self._monitor, verdicts.not_found(search.loss, search.step, why), search.step
        )
        self._search = None

    def _found(self, finding: Finding, evidence: object) -> Finding:
        """An error ends the search. A NaN's leaves the buffers as they were before the bad step."""
        if finding.severity != "error":
            return finding
        self._search = None
        if finding.family in ("nonfinite", "precision"):
            self._models.restore_buffers()
        if not self._monitor.sees_ops:
            finding = verdicts.with_unknown_origin(finding)
        folder = self._monitor.settings.rescue
        if folder is None or "rescue" in finding.details:
            return finding
        return rescue.save(Path(folder), finding, self._tape, self._models, self._optimizers)

    def _crashed(self, ending: BaseException) -> None:
        if not self._monitor.sees_ops or self._monitor.uses_compile:
            symptoms.explain_error(self._monitor, self._tape, ending, self._leaks, self._found)

    def _before_finish(self, ending: BaseException | None) -> None:
        if self._search is not None:
            self._give_up(self._search, "it did not come again before the program ended")
            return
        if isinstance(ending, SystemExit) and ending.code:
            self._crashed(ending)
