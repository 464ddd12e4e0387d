"""Keeps the weights whole when a step goes bad, and hunts for the line."""

from __future__ import annotations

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
from torchsan.checks.nonfinite import other_causes
from torchsan.core import measuring, patches
from torchsan.core.blame import is_distributed
from torchsan.core.events import UpdateJudged
from torchsan.core.monitor import Monitor
from torchsan.findings import Finding
from torchsan.intercept import exact_results, module_calls, steps
from torchsan.render import terminal
from torchsan.watch import rescue, symptoms, verdicts
from torchsan.watch.rerun import Lead, rerun
from torchsan.watch.window import KeptBatch, KeptCall, Window

HUNT_STEPS = 200
"""With no batches to replay, so many steps are checked in full for the fault to come again."""
SPARE_UPDATES = 2
"""After the last replayed batch is fetched, a loop that reads ahead has yet to run it."""


@dataclass
class _Hunt:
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
        self._hunt: _Hunt | None = None
        self._withheld: list[tuple[Tensor, Any]] | None = None
        self._leaks = symptoms.Leaks(monitor, self._window)
        self._eager = ExitStack()
        self._always_full = monitor.sees_ops
        self._in_opening = monitor.session.has_opening
        self._for_opening = ExitStack()
        self._steps_in_full = False

    def install(self) -> None:
        monitor, on = self._monitor, self._monitor.hooks
        monitor.share(module_calls.patch)
        monitor.session.undo.callback(self._eager.close)
        monitor.session.undo.callback(self._for_opening.close)
        if self._in_opening and monitor.mode is not None:
            self._for_opening.enter_context(patches.shared(exact_results.patch))
        on.batch_again.append(self._batch_again)
        on.batch_fetched.append(self._batch_fetched)
        on.outermost_call.append(self._outermost_call)
        on.after_backward.append(self._window.trained_on)
        on.update_judged.append(self._judged)
        on.after_update.append(self._after_update)
        on.value_leaves.append(self._value_leaves)
        on.enrich.append(self._found)
        on.crashed.append(self._crashed)
        on.before_finish.append(self._before_finish)
        self._set_level()

    def _set_level(self) -> None:
        monitor, settings = self._monitor, self._monitor.settings
        if self._in_opening and monitor.ops_seen >= settings.opening_ops:
            self._in_opening = False
            self._for_opening.close()
        asked = settings.full_from is not None and monitor.session.step >= settings.full_from
        closely = asked or self._hunt is not None
        monitor.sees_ops = closely or self._always_full or self._in_opening
        if closely != self._steps_in_full:
            self._steps_in_full = closely
            self._eager.close()
            if closely:
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def _batch_fetched(self, dataset: object, content: Any) -> None:
        if self._hunt is None:
            self._window.keep_batch(dataset, content)

    def _outermost_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._in_opening:
            self._set_level()
            self._monitor.look()
        if not (module.training and torch.is_grad_enabled()):
            self._leaks.expect_results()
        if self._hunt is None:
            self._window.keep_call(module, args, kwargs)
            return
        # A loop that reads ahead runs a batch long after it was fetched.
        with self._monitor.checking():
            for call in self._hunt.calls:
                if call.module() is module and _same_tensors(
                    [args, kwargs], [call.args, call.kwargs]
                ):
                    call.random.restore()
                    self._monitor.batches.pinned = call.batch

    def _batch_again(self, dataset: object) -> Any:
        hunt, monitor = self._hunt, self._monitor
        kept = (
            next((each for each in hunt.queue if each.dataset == id(dataset)), None)
            if hunt
            else None
        )
        if hunt is None or kept is None:
            return NotImplemented
        hunt.queue = deque(each for each in hunt.queue if each is not kept)
        with monitor.checking():
            kept.random.restore()
            monitor.batches.pinned = kept.batch
            for tensor in tensors_in(kept.content):
                if not measuring.is_finite(tensor) and not monitor.trails.cell(tensor):
                    monitor.trails.start(tensor, "input", other_causes.in_batch)
        return kept.content

    def _value_leaves(self, tensor: Tensor, words: str) -> None:
        if self._hunt is None:
            self._leaks.notice(tensor, words)

    def _judged(self, verdict: UpdateJudged) -> None:
        monitor, hunt = self._monitor, self._hunt
        if verdict.optimizer is not None and verdict.optimizer not in self._optimizers:
            self._optimizers[verdict.optimizer] = None
        tripped = verdict.tripped and verdicts.UNTRACED not in monitor.settings.ignore
        if tripped:
            self._leaks.forget()
            self._window.restore_buffers()
            if hunt is None and not verdict.explained:
                self._trip(verdict)
        else:
            self._leaks.after_good_update()
        if verdict.optimizer is None:  # A GradScaler has skipped the step.
            self._step_ended()
            monitor.look()
        elif tripped or (self._hunt is not None and self._hunt.replays):
            # An optimizer passes over a parameter that has no gradient.
            self._withheld = [(p, p.grad) for p in steps.parameters(verdict.optimizer)]
            for parameter, _ in self._withheld:
                parameter.grad = None
        elif not verdict.routine:
            monitor.sees_ops = True  # For this step alone, which could spoil the weights itself.

    def _trip(self, verdict: UpdateJudged) -> None:
        monitor, window = self._monitor, self._window
        step, batches = monitor.session.step, window.to_replay()
        parameters = [p for optimizer in self._optimizers for p in steps.parameters(optimizer)]
        spoilt = [p for p in parameters if p.grad is not None and not measuring.is_finite(p.grad)]
        lead = rerun(monitor, list(window.calls), verdicts.harmed(verdict.loss), spoilt)
        # With no batches to replay, what the rerun shows of the module itself is all there will be.
        if lead and (lead.is_certain or (not batches and lead.finding.phase != "input")):
            monitor.submit(self._found(lead.finding, None))
            return
        updates = (
            (len(batches) + SPARE_UPDATES) * max(1, len(self._optimizers))
            if batches
            else HUNT_STEPS
        )
        self._hunt = _Hunt(
            step, verdict.loss, deque(batches), list(window.calls), lead, bool(batches), updates
        )
        if not monitor.is_finishing and not (is_distributed() and torch.distributed.get_rank()):
            terminal.show(verdicts.notice(verdict.loss, step, replays=bool(batches)))

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._withheld is not None:
            for parameter, gradient in self._withheld:
                parameter.grad = gradient
            self._withheld = None
            self._monitor.session.step -= 1
        self._step_ended()

    def _step_ended(self) -> None:
        hunt = self._hunt
        if hunt is None or not hunt.replays:
            self._window.clear()
        if hunt is not None:
            hunt.updates_left -= 1
            if hunt.updates_left < 0:
                self._give_up(hunt, f"it did not come again in the next {HUNT_STEPS} steps")
        if (
            hunt is not None
            or self._monitor.sees_ops
            or self._monitor.settings.full_from is not None
        ):
            self._set_level()

    def _give_up(self, hunt: _Hunt, why: str) -> None:
        monitor = self._monitor
        if hunt.replays and hunt.updates_left < 0 and not hunt.queue:
            monitor.batches.pinned = None
            verdicts.report(monitor, verdicts.unrepeatable(hunt.loss, hunt.step), hunt.step)
        elif hunt.lead is not None:
            monitor.submit(self._found(hunt.lead.finding, None), raises=False)
        else:
            verdicts.report(monitor, verdicts.not_found(hunt.loss, hunt.step, why), hunt.step)
        self._hunt = None

    def _found(self, finding: Finding, evidence: object) -> Finding:
        """An error ends the hunt, with the buffers as they were before the bad step."""
        if finding.severity != "error":
            return finding
        if self._hunt is not None:
            self._hunt = None
            self._window.restore_buffers()
        if not self._monitor.sees_ops:
            finding = verdicts.owning_up_to_no_origin(finding)
        folder = self._monitor.settings.rescue
        if folder is None or "rescue" in finding.details:
            return finding
        return rescue.save(Path(folder), finding, self._window, self._optimizers)

    def _crashed(self, ending: BaseException) -> None:
        if self._hunt is None:
            symptoms.explain_error(self._monitor, self._window, ending, self._found)

    def _before_finish(self, ending: BaseException | None) -> None:
        if self._hunt is not None:
            self._give_up(self._hunt, "it did not come again before the program ended")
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
