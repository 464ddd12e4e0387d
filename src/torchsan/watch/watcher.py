"""Keeps the weights whole when a step goes bad, and searches for the line."""

import weakref
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import measuring, other_causes
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.updates import UpdateJudged
from torchsan.core import events, optimizers, patches
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import is_distributed
from torchsan.findings import Finding
from torchsan.intercept import exact_results, module_calls
from torchsan.render import terminal
from torchsan.watch import rescue, symptoms, verdicts
from torchsan.watch.rerun import Lead, rerun
from torchsan.watch.window import KeptBatch, KeptCall, Window

SEARCH_STEPS = 200
"""With no batches to replay, so many steps are checked in full for the fault to come again."""
SPARE_UPDATES = 2
"""After the last replayed batch is fetched, a loop that reads ahead has yet to run it."""


@dataclass
class _Search:
    """A fault whose line is being looked for."""

    step: int
    loss: float | None
    queue: deque[KeptBatch]
    calls: list[KeptCall]
    lead: Lead | None
    replays: bool
    updates_left: int


class Watcher:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._window = Window(monitor)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._search: _Search | None = None
        self._withheld: list[tuple[Tensor, Any]] | None = None
        self._leaks = symptoms.Leaks(monitor, self._window)
        self._eager = ExitStack()
        self._always_full = monitor.sees_ops
        self._in_opening = monitor.session.has_opening
        self._for_opening = ExitStack()
        self._steps_in_full = False
        self._wanted_until = 0

    def install(self) -> None:
        monitor, on = self._monitor, self._monitor.events.subscribe
        monitor.share(module_calls.patch)
        monitor.session.undo.callback(self._eager.close)
        monitor.session.undo.callback(self._for_opening.close)
        if self._in_opening and monitor.mode is not None:
            self._for_opening.enter_context(patches.shared(exact_results.patch))
        monitor.batches.again = self._batch_again
        monitor.reporter.enrichers.append(self._found)
        on(events.BatchFetched, lambda event: self._batch_fetched(*event))
        on(events.ModuleCalled, lambda event: self._outermost_call(*event))
        on(events.BackwardEnded, lambda event: self._window.trained_on())
        on(events.OpsWanted, self._ops_wanted)
        on(UpdateJudged, self._judged)
        on(events.UpdateEnded, self._after_update)
        on(events.ValueRead, self._value_read)
        on(events.Crashed, lambda event: self._crashed(event.error))
        on(events.Ending, lambda event: self._before_finish(event.error))
        self._set_level()

    def _set_level(self) -> None:
        monitor, settings = self._monitor, self._monitor.settings
        if self._in_opening and monitor.ops_seen >= settings.opening_ops:
            self._in_opening = False
            self._for_opening.close()
        asked = settings.full_from is not None and monitor.session.step >= settings.full_from
        closely = asked or self._search is not None
        monitor.sees_ops = closely or self._always_full or self._in_opening
        monitor.sees_ops |= monitor.ops_seen < self._wanted_until
        if closely != self._steps_in_full:
            self._steps_in_full = closely
            self._eager.close()
            if closely:
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def _ops_wanted(self, event: events.OpsWanted) -> None:
        self._wanted_until = self._monitor.ops_seen + event.ops
        self._set_level()

    def _batch_fetched(self, dataset: object, content: Any) -> None:
        if self._search is None:
            self._window.keep_batch(dataset, content)

    def _outermost_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._in_opening or self._wanted_until:
            self._set_level()
            self._monitor.look()
        if not (module.training and torch.is_grad_enabled()):
            self._leaks.expect_results()
        if self._search is None:
            self._window.keep_call(module, args, kwargs)
            return
        # A loop that reads ahead runs a batch long after it was fetched.
        with self._monitor.checking():
            for call in self._search.calls:
                if call.module() is module and _same_tensors(
                    [args, kwargs], [call.args, call.kwargs]
                ):
                    call.random.restore()
                    self._monitor.batches.pinned = call.batch

    def _batch_again(self, dataset: object) -> Any:
        search, monitor = self._search, self._monitor
        kept = (
            next((each for each in search.queue if each.dataset == id(dataset)), None)
            if search
            else None
        )
        if search is None or kept is None:
            return NotImplemented
        search.queue = deque(each for each in search.queue if each is not kept)
        with monitor.checking():
            kept.random.restore()
            monitor.batches.pinned = kept.batch
            for tensor in tensors_in(kept.content):
                if not measuring.is_finite(tensor) and not monitor.part(Tracker).known(tensor):
                    monitor.part(Tracker).start(tensor, "input", other_causes.in_batch)
        return kept.content

    def _value_read(self, event: events.ValueRead) -> None:
        if self._search is None:
            self._leaks.notice(event)

    def _judged(self, verdict: UpdateJudged) -> None:
        monitor, search = self._monitor, self._search
        if verdict.optimizer is not None and verdict.optimizer not in self._optimizers:
            self._optimizers[verdict.optimizer] = None
        tripped = verdict.tripped and verdicts.UNTRACED not in monitor.reporter.ignored
        if tripped:
            self._leaks.forget()
            self._window.restore_buffers()
            if search is None and not verdict.explained:
                self._trip(verdict)
        else:
            self._leaks.after_good_update()
        if verdict.optimizer is None:  # A GradScaler has skipped the step.
            self._step_ended()
            monitor.look()
        elif tripped or (self._search is not None and self._search.replays):
            # An optimizer passes over a parameter that has no gradient.
            self._withheld = [(p, p.grad) for p in optimizers.parameters(verdict.optimizer)]
            for parameter, _ in self._withheld:
                parameter.grad = None
        elif not verdict.routine:
            monitor.sees_ops = True  # For this step alone, which could corrupt the weights itself.

    def _trip(self, verdict: UpdateJudged) -> None:
        monitor, window = self._monitor, self._window
        step, batches = monitor.session.step, window.to_replay()
        parameters = [p for optimizer in self._optimizers for p in optimizers.parameters(optimizer)]
        corrupted = [
            p for p in parameters if p.grad is not None and not measuring.is_finite(p.grad)
        ]
        lead = rerun(monitor, list(window.calls), verdicts.damaged(verdict.loss), corrupted)
        # With no batches to replay, what the rerun shows of the module itself is all there will be.
        if lead and (lead.is_certain or (not batches and lead.finding.phase != "input")):
            monitor.reporter.submit(self._found(lead.finding, None))
            return
        updates = (
            (len(batches) + SPARE_UPDATES) * max(1, len(self._optimizers))
            if batches
            else SEARCH_STEPS
        )
        self._search = _Search(
            step, verdict.loss, deque(batches), list(window.calls), lead, bool(batches), updates
        )
        if not monitor.reporter.is_finishing and not (
            is_distributed() and torch.distributed.get_rank()
        ):
            terminal.show(verdicts.notice(verdict.loss, step, replays=bool(batches)))

    def _after_update(self, event: events.UpdateEnded) -> None:
        if self._withheld is not None:
            for parameter, gradient in self._withheld:
                parameter.grad = gradient
            self._withheld = None
            self._monitor.session.step -= 1
        self._step_ended()

    def _step_ended(self) -> None:
        search, self._wanted_until = self._search, 0
        if search is None or not search.replays:
            self._window.clear()
        if search is not None:
            search.updates_left -= 1
            if search.updates_left < 0:
                self._give_up(search, f"it did not come again in the next {SEARCH_STEPS} steps")
        if (
            search is not None
            or self._monitor.sees_ops
            or self._monitor.settings.full_from is not None
        ):
            self._set_level()

    def _give_up(self, search: _Search, why: str) -> None:
        monitor = self._monitor
        if search.replays and search.updates_left < 0 and not search.queue:
            monitor.batches.pinned = None
            verdicts.report(monitor, verdicts.unrepeatable(search.loss, search.step), search.step)
        elif search.lead is not None:
            monitor.reporter.submit(self._found(search.lead.finding, None), raises=False)
        else:
            verdicts.report(monitor, verdicts.not_found(search.loss, search.step, why), search.step)
        self._search = None

    def _found(self, finding: Finding, evidence: object) -> Finding:
        """An error ends the search, with the buffers as they were before the bad step."""
        if finding.severity != "error":
            return finding
        if self._search is not None:
            self._search = None
            self._window.restore_buffers()
        if not self._monitor.sees_ops:
            finding = verdicts.with_unknown_origin(finding)
        folder = self._monitor.settings.rescue
        if folder is None or "rescue" in finding.details:
            return finding
        return rescue.save(Path(folder), finding, self._window, self._optimizers)

    def _crashed(self, ending: BaseException) -> None:
        if self._search is None:
            symptoms.explain_error(self._monitor, self._window, ending, self._found)

    def _before_finish(self, ending: BaseException | None) -> None:
        if self._search is not None:
            self._give_up(self._search, "it did not come again before the program ended")
            return
        if isinstance(ending, SystemExit) and ending.code:
            self._crashed(ending)
        if not isinstance(ending, Exception):
            self._leaks.report()


def _same_tensors(these: Any, those: Any) -> bool:
    left, right = list(tensors_in(these)), list(tensors_in(those))
    return (
        bool(left)
        and len(left) == len(right)
        and all(
            a.shape == b.shape
            and a.dtype == b.dtype
            and bool(torch.isclose(a, b, 0, 0, equal_nan=True).all())
            for a, b in zip(left, right, strict=True)
        )
    )
