"""Judges the loss and the gradients before the optimizer applies them, and the weights after."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, hooks
from torchsan._compat.tensors import is_plain
from torchsan.checks.nonfinite import measuring, other_causes
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.skips import MOST_SKIPS, Skips
from torchsan.checks.nonfinite.traces import Damage, Trace, Use, foremost
from torchsan.checks.nonfinite.tracker import ScalarIsBad, Tracker
from torchsan.core import events, optimizers
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site

HUGE = 1e15
"""Beyond this gradient norm or learning rate, an optimizer's own arithmetic may overflow."""
GRADIENTS = "the gradients that the optimizer was about to apply"


class UpdateJudged(NamedTuple):
    optimizer: Optimizer | None
    """None if there is no update: a GradScaler skipped it, or the program has ended."""
    loss: float | None
    tripped: bool
    """The loss or a gradient is non-finite, and the program has not handled that."""
    explained: bool
    """A finding for that has been made."""
    routine: bool
    """The step itself cannot produce a NaN."""


class RerunStarts(NamedTuple):
    """Offered before `watch` runs a sharded model again. Taken if some rank cannot take part."""

    optimizer: Optimizer
    is_ready: bool


class RerunEnded(NamedTuple):
    optimizer: Optimizer | None
    found: bool


class _Losses:
    """The backward passes since the last update."""

    def __init__(self) -> None:
        self.count = self.bad = 0
        self.shown: float | None = None
        """The last one, or the last bad one."""
        self.last_is_bad = False
        self.gave_bad_gradients = False


class Updates:
    def __init__(self, monitor: Monitor, tracker: Tracker, verdicts: Verdicts) -> None:
        self._monitor = monitor
        self._tracker = tracker
        self._verdicts = verdicts
        self.agree: Callable[[bool], bool] | None = None
        """Once before each update: turns this process's verdict, True for bad, into that of all."""
        self._losses = _Losses()
        self._window = 0
        """How many backward passes the shortest update has had."""
        self._reported = 0
        self._has_updated = False
        """Since the GradScaler last stepped, the optimizer has."""
        self._skips: tuple[Site | None, int] = None, 0
        self._states: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        on = monitor.events.subscribe
        # The scaled loss may overflow in good health. The loss itself may not.
        on(events.LossScaled, lambda event: self._check_roots(event.losses, into_grad=True))
        on(events.BackwardStarts, self._before_backward)
        on(events.BackwardEnded, self._after_backward)
        on(events.UpdateStarts, self._before_update)
        if monitor.settings.level == "full":
            on(events.UpdateEnded, self._after_update)
        monitor.rules.before(["nan_to_num"], self._test)
        on(events.ScalerStepped, self._scaler_stepped)
        on(events.Ending, self._ending)

    @property
    def last_loss_is_bad(self) -> bool:
        return self._losses.last_is_bad

    def _before_backward(self, event: events.BackwardStarts) -> None:
        if not self._monitor.scaling:
            self._check_roots(event.roots, event.into_grad)
        if self._losses.last_is_bad and event.into_grad and self._steps_are_compiled():
            self._judge(None, None, [], routine=True)
            event.skip()

    def _after_backward(self, event: events.BackwardEnded) -> None:
        if self._losses.last_is_bad or self._monitor.log.waiting:
            self._monitor.log.in_turn(self._judge_backward)

    def _test(self, call: Call) -> None:
        """On an accelerator the program may have fixed its gradients by the time of the read."""
        log, tensor = self._monitor.log, call.args[0]

        def judge(low: float, high: float) -> None:
            if self._losses.last_is_bad and not math.isfinite(high - low):
                self._losses.gave_bad_gradients = True

        if log.waiting and is_plain(tensor):
            log.ask(tensor, judge)

    def _judge_backward(self) -> None:
        losses = self._losses
        if not losses.last_is_bad:
            return
        with self._monitor.checking():
            gradients = [g for each in list(self._states) for g in optimizers.gradient_values(each)]
            losses.gave_bad_gradients = not all(map(measuring.is_finite, gradients))
            # A loop that updates its weights by hand never comes to an optimizer's step.
            for damage in self._verdicts.held(Use.LOSS) if losses.bad >= MOST_SKIPS else ():
                # One that has tested its gradients so far is about to test these.
                if not (damage.trace.source.tested or self._monitor.part(Skips).count):
                    self._verdicts.report(damage)

    def _steps_are_compiled(self) -> bool:
        """No hook runs in an optimizer step that torch.compile has traced."""
        monitor = self._monitor
        unseen = monitor.uses_compile and not self._states and monitor.settings.level == "watch"
        return unseen and hooks.in_compiled_function()

    def _check_roots(self, roots: list[Tensor], into_grad: bool) -> None:
        monitor = self._monitor
        for root in roots:
            is_plain = into_grad and type(root) is Tensor and root.is_cpu and not root.dim()
            values = root if is_plain else dispatch.stored_values(root)
            if values is None:
                continue
            defers = monitor.log.defers(values)
            if defers and monitor.log.capturing(values):
                continue
            is_loss = into_grad and values.numel() == 1 and not values.is_complex()
            if is_loss and defers:
                monitor.log.ask(values, self._note_loss)
            elif is_loss:
                self._note_loss(dispatch.item(values))
            if monitor.sees_ops or defers or not is_loss or self._losses.last_is_bad:
                self._tracker.if_traced(root, functools.partial(self._root_is_bad, is_loss))

    def _note_loss(self, loss: float, _: float = 0) -> None:
        losses = self._losses
        losses.last_is_bad = not math.isfinite(loss) and not self._batch_is_empty()
        losses.count += 1
        losses.bad += losses.last_is_bad
        if losses.last_is_bad:
            self._monitor.events.notify(ScalarIsBad())
        if losses.last_is_bad or not losses.bad:
            losses.shown = loss
        if not self._monitor.session.history:
            rows = self._verdicts.early_losses
            rows.append(
                {"step": rows[-1]["step"] + 1 if rows else 0, "loss": loss, "grad_norm": None}
            )

    def _batch_is_empty(self) -> bool:
        """Poisson sampling makes such batches by design. Their mean loss is NaN, with no gradient."""
        batch = self._monitor.batches.now()
        return batch is not None and batch.size == 0

    def _root_is_bad(self, is_loss: bool, trace: Trace, site: Site) -> None:
        """The program may test the gradients next, and skip the update."""
        if (is_loss or trace.holds == NAN) and not self._batch_is_empty():
            self._verdicts.hold(Damage(trace, "the loss", site, Use.LOSS))

    def _before_update(self, event: events.UpdateStarts) -> None:
        monitor, optimizer = self._monitor, event.optimizer
        gradients = optimizers.gradient_values(optimizer)
        if gradients and not gradients[0].is_cpu and monitor.log.capturing(gradients[0]):
            return
        norm = self._norm(gradients)
        bad = [] if math.isfinite(norm) else [g for g in gradients if not measuring.is_finite(g)]
        if event.by_scaler and bad:
            # A fused optimizer is told of the overflow, and skips the update itself.
            monitor.thread.resting = True
            return
        self._has_updated = event.by_scaler
        routine = not bad and self._is_routine(optimizer, norm)
        self._judge(optimizer, norm if gradients else None, bad, routine)
        monitor.thread.resting = routine

    def _judge(
        self, optimizer: Optimizer | None, norm: float | None, bad: list[Tensor], routine: bool
    ) -> None:
        monitor, verdicts = self._monitor, self._verdicts
        losses, self._losses = self._losses, _Losses()
        session = monitor.session
        session.history.append({"step": session.step, "loss": losses.shown, "grad_norm": norm})
        standing, loss_stands = (
            self._standing(losses, optimizer, bool(bad)) if losses.bad else ([], False)
        )
        if optimizer is not None and losses.count and not losses.bad:
            self._window = min(self._window or losses.count, losses.count)
        tripped = bool(bad) or loss_stands
        if self.agree is not None and optimizer is not None:
            tripped = self.agree(tripped)
        for damage in standing:
            verdicts.report(damage)
        if bad and monitor.sees_ops and verdicts.reported == self._reported:
            trace = foremost(map(self._tracker.of, bad)) or self._tracker.start(
                bad[0], "unseen", lambda held: other_causes.was_there(held, "step")
            )
            verdicts.report(Damage(trace, GRADIENTS, monitor.sites.live()))
        explained, self._reported = verdicts.reported > self._reported, verdicts.reported
        monitor.events.notify(UpdateJudged(optimizer, losses.shown, tripped, explained, routine))

    def _standing(
        self, losses: _Losses, optimizer: Optimizer | None, has_bad_gradients: bool
    ) -> tuple[list[Damage], bool]:
        """The bad losses that the program has not handled, and whether there is one, traced or not."""
        held, at_end = self._verdicts.held(Use.LOSS), self._monitor.reporter.is_finishing
        # A scaler skips the step, but no smaller scale will fix a bad loss.
        if has_bad_gradients or (optimizer is None and not at_end):
            return held, True
        was_skipped = 0 < self._window <= losses.count if at_end else not losses.last_is_bad
        was_fixed = losses.gave_bad_gradients and optimizer is not None
        standing = []
        for damage in held:
            source = damage.trace.source
            if source.tested or (was_skipped and source.was_read) or was_fixed:
                self._verdicts.dismiss(damage)
            else:
                standing.append(damage)
        return standing, bool(standing) if held else not (was_skipped or was_fixed)

    def _norm(self, tensors: list[Tensor]) -> float:
        """The L2 norm, read together with the whole log. It may overflow on finite values."""
        log = self._monitor.log
        norms = measuring.partial_norms(tensors) if tensors else []
        # What `ask` does on the CPU, written out: going through it costs `watch` 3% on a tiny model.
        if tensors and tensors[0].is_cpu and tensors[-1].is_cpu and log.is_idle:
            return math.hypot(*map(dispatch.item, norms))
        found: list[float] = []
        for norm in norms:
            log.ask(norm, lambda low, high: found.append(high))
        log.read()
        return math.hypot(*found)

    def _is_routine(self, optimizer: Optimizer, norm: float) -> bool:
        """Whether a step cannot produce a NaN from these gradients, so its ops need no look."""
        if self._states.get(optimizer) != id(optimizer.state):  # It is new, or has loaded a state.
            self._states[optimizer] = id(optimizer.state)
            return False
        if not norm < HUGE or any(map(_is_odd, optimizer.param_groups)):
            return False
        kind, settings = type(optimizer), self._monitor.settings
        return not self._monitor.sees_ops or (
            kind.__module__.startswith("torch.optim.")
            and kind is not torch.optim.LBFGS
            and not settings.shadow
            and all(parameter.element_size() >= 4 for parameter in optimizers.parameters(optimizer))
        )

    def _after_update(self, event: events.UpdateEnded) -> None:
        """A step whose ops were not seen, or that wrote through `.data`, may corrupt a weight."""
        log = self._monitor.log
        stored = map(dispatch.stored_values, optimizers.parameters(event.optimizer))
        weights = [weight for weight in stored if weight is not None]
        if not weights or log.capturing(weights[0]):
            return
        if not log.defers(weights[0]):
            if not all(map(measuring.looks_finite, weights)):
                self._find_corrupted(weights, self._monitor.sites.live())
            return
        site = self._monitor.sites.live()
        updated = [each for each in weights if each.grad is not None]

        def judge(low: float, high: float) -> None:
            if math.isnan(high):
                self._find_corrupted(updated, site)

        for norm in measuring.partial_norms(updated) if updated else ():
            log.ask(norm, judge)

    def _find_corrupted(self, weights: list[Tensor], site: Site) -> None:
        tracker = self._tracker
        for weight in weights:
            if NAN in measuring.measured("", weight).holds:
                trace = tracker.of(weight)
                # On an accelerator the gradient may have been cleared by now.
                if trace is None and (weight.grad is not None or self._monitor.log.defers(weight)):
                    trace = tracker.start(
                        weight, "produced", other_causes.in_step, "optimizer", site
                    )
                if trace is not None and trace.source.kind == "produced":
                    self._verdicts.report(Damage(trace, "a parameter", site))

    def _scaler_stepped(self, event: events.ScalerStepped) -> None:
        monitor = self._monitor
        if self._has_updated:
            self._has_updated, self._skips = False, (None, 0)
            return
        # The scaler has skipped the step, and has waited for the device to find that out.
        monitor.log.read()
        gradients = optimizers.gradient_values(event.optimizer)
        trace = foremost(map(self._tracker.of, gradients))
        site = trace.source.hop.site if trace else None
        skips = self._skips[1] + 1 if self._skips[0] is site else 1
        self._skips = site, skips
        hopeless = skips >= MOST_SKIPS and hooks.scaler_scale(event.scaler) < 1
        if trace is not None:
            trace.source.tested = True
            no_overflow = "overflow" not in trace.source.cause.code
            if hopeless or (skips >= MOST_SKIPS and no_overflow):
                words = f"the gradients, so the GradScaler has skipped {skips} steps in a row"
                self._verdicts.report(Damage(trace, words, monitor.sites.live()))
        self._judge(None, None, gradients if hopeless and trace is None else [], routine=True)

    def _ending(self, event: events.Ending) -> None:
        """A last accumulation window may never reach the optimizer."""
        monitor = self._monitor
        if monitor.uses_compile and not self._states and self._losses.count:
            monitor.session.cannot_see("optimizer steps inside compiled regions")
        if self._losses.bad:
            self._judge(None, None, [], routine=True)


def _is_odd(group: dict[str, Any]) -> bool:
    rate = group.get("lr")
    return group.get("eps") == 0 or (isinstance(rate, float) and not abs(rate) < HUGE)
