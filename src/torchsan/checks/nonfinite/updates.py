"""Judges the loss before the backward pass, and the gradients before the optimizer applies them."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, hooks
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import other_causes
from torchsan.checks.nonfinite.damage import MOST_SKIPS
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.held import LOSS, Harm
from torchsan.checks.nonfinite.source import Trail, foremost
from torchsan.core import measuring
from torchsan.core.events import UpdateJudged
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.engine import intent
from torchsan.intercept import steps

HUGE = 1e15
"""Beyond this gradient norm or learning rate, an optimizer's own arithmetic may overflow."""
GRADIENTS = "the gradients that the optimizer was about to apply"


def install(monitor: Monitor) -> None:
    updates, on = _Updates(monitor), monitor.hooks
    on.before_scaling.append(updates.before_scaling)
    on.before_backward.append(updates.before_backward)
    on.before_update.append(updates.before_update)
    if monitor.settings.level == "full":
        on.after_update.append(updates.after_update)
    on.scaler_stepped.append(updates.scaler_stepped)
    on.before_finish.append(updates.before_finish)


class _Updates:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._loss: float | None = None
        self._bad_loss_at: Site | None = None
        self._last_loss_is_bad = False
        self._reported = 0
        self._skips: tuple[Site | None, int] = None, 0
        self._states: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def before_scaling(self, outputs: Any) -> None:
        # The scaled loss may overflow in good health. The loss itself may not.
        self._check_roots(list(tensors_in(outputs)), into_grad=True)

    def before_backward(self, roots: list[Tensor], into_grad: bool) -> None:
        if not self._monitor.scaling:
            self._check_roots(roots, into_grad)
        if self._last_loss_is_bad and into_grad and self._steps_are_compiled():
            self._judge(None, None, [], routine=True)
            self._monitor.thread.skips_backward = True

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
            defers = monitor.flags.defers(values)
            if defers and monitor.flags.capturing(values):
                continue
            is_loss = into_grad and values.numel() == 1 and not values.is_complex()
            if is_loss and defers:
                noted = functools.partial(self._note_loss, site=monitor.sites.live())
                monitor.flags.later([values.detach().clone()], noted)
            elif is_loss:
                self._note_loss([dispatch.item(values)])
            if monitor.sees_ops:
                monitor.sinks.with_trail(root, functools.partial(self._root_is_bad, is_loss))

    def _note_loss(self, numbers: list[float], site: Site | None = None) -> None:
        self._last_loss_is_bad = not math.isfinite(numbers[0]) and not self._batch_is_empty()
        if not self._monitor.session.history:
            rows = self._monitor.losses_before_any_update
            step = rows[-1]["step"] + 1 if rows else 0
            rows.append({"step": step, "loss": numbers[0], "grad_norm": None})
        if self._last_loss_is_bad:
            self._bad_loss_at = site or self._monitor.sites.live()
        if self._last_loss_is_bad or self._bad_loss_at is None:
            self._loss = numbers[0]

    def _batch_is_empty(self) -> bool:
        """Poisson sampling makes such batches by design. Their mean loss is NaN, with no gradient."""
        batch = self._monitor.batches.now()
        return batch is not None and batch.size == 0

    def _root_is_bad(self, is_loss: bool, trail: Trail, site: Site) -> None:
        if self._batch_is_empty():
            return
        harm = Harm(trail, LOSS, site)
        if is_loss and not trail.birth.tested and not intent.tests_for_nan(site):
            self._monitor.sinks.report(harm)
        elif is_loss or trail.holds == NAN:  # It may test the gradients next, and skip the update.
            self._monitor.sinks.suspects.add(harm)

    def before_update(self, optimizer: Optimizer) -> None:
        monitor = self._monitor
        gradients = steps.gradient_values(optimizer)
        if gradients and not gradients[0].is_cpu and monitor.flags.capturing(gradients[0]):
            return
        norm = self._norm(gradients)
        bad = [] if math.isfinite(norm) else [g for g in gradients if not measuring.is_finite(g)]
        if monitor.thread.in_scaler and bad:
            # A fused optimizer is told of the overflow, and skips the update itself.
            monitor.thread.resting = True
            return
        monitor.thread.updated = True
        routine = not bad and self._is_routine(optimizer, norm)
        self._judge(optimizer, norm if gradients else None, bad, routine)
        monitor.thread.resting = routine

    def _judge(
        self, optimizer: Optimizer | None, norm: float | None, bad: list[Tensor], routine: bool
    ) -> None:
        monitor, sinks = self._monitor, self._monitor.sinks
        loss, bad_loss_at = self._loss, self._bad_loss_at
        # A scaler skips the step, but no smaller scale will mend a bad loss.
        left_to_scaler = self._last_loss_is_bad and optimizer is None and not monitor.is_finishing
        self._loss, self._bad_loss_at, self._last_loss_is_bad = None, None, False
        monitor.session.history.append(
            {"step": monitor.session.step, "loss": loss, "grad_norm": norm}
        )
        # A program that tests its loss may have dropped that batch, or mended its gradients.
        dropped = bad_loss_at is None or (not left_to_scaler and intent.tests_for_nan(bad_loss_at))
        tripped = bool(bad) or not dropped
        for agree in monitor.hooks.agree if optimizer is not None else ():
            tripped = agree(tripped)
        if left_to_scaler or (bad and bad_loss_at):
            for harm in sinks.suspects.losses():
                sinks.report(harm)
        if bad and monitor.sees_ops and sinks.reported == self._reported:
            trail = foremost(map(monitor.trails.of, bad)) or monitor.trails.start(
                bad[0], "unseen", lambda held: other_causes.was_there(held, "step")
            )
            sinks.report(Harm(trail, GRADIENTS, monitor.sites.live()))
        explained, self._reported = sinks.reported > self._reported, sinks.reported
        verdict = UpdateJudged(optimizer, loss, tripped, explained, routine)
        for hook in monitor.hooks.update_judged:
            hook(verdict)

    def _norm(self, gradients: list[Tensor]) -> float:
        """The L2 norm, read together with every waiting flag. It may overflow on finite values."""
        flags = self._monitor.flags
        norms = measuring.partial_norms(gradients) if gradients else []
        # What `soon` does on the CPU, written out: going through it costs `watch` 3% on a tiny model.
        if gradients and gradients[0].is_cpu and gradients[-1].is_cpu and flags.is_idle:
            return math.hypot(*map(dispatch.item, norms))
        found: list[float] = []
        flags.soon(norms, found.extend)
        flags.read()
        return math.hypot(*found)

    def _is_routine(self, optimizer: Optimizer, norm: float) -> bool:
        """Whether a step cannot bear a NaN from these gradients, so its many ops need no look."""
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
            and all(parameter.element_size() >= 4 for parameter in steps.parameters(optimizer))
        )

    def after_update(self, optimizer: Optimizer) -> None:
        """A step whose ops were not seen, or that wrote through `.data`, may have spoilt a weight."""
        monitor = self._monitor
        weights = [
            w for w in map(dispatch.stored_values, steps.parameters(optimizer)) if w is not None
        ]
        if not weights or monitor.flags.defers(weights[0]):
            return  # On an accelerator it shows in the next loss, with no further sync.
        if math.isfinite(self._norm(weights)):
            return
        for weight in weights:
            if NAN in measuring.measured("", weight).holds:
                trail = monitor.trails.of(weight)
                if trail is None and weight.grad is not None:
                    trail = monitor.trails.start(
                        weight, "accident", other_causes.in_step, "optimizer"
                    )
                if trail is not None and trail.birth.kind == "accident":
                    monitor.sinks.report(Harm(trail, "a parameter", monitor.sites.live()))

    def scaler_stepped(self, scaler: Any, optimizer: Optimizer) -> None:
        monitor = self._monitor
        if monitor.thread.updated:
            self._skips = None, 0
            return
        # The scaler has skipped the step, and has waited for the device to find that out.
        monitor.flags.read()
        gradients = steps.gradient_values(optimizer)
        trail = foremost(map(monitor.trails.of, gradients))
        site = trail.birth.hop.site if trail else None
        skips = self._skips[1] + 1 if self._skips[0] is site else 1
        self._skips = site, skips
        hopeless = skips >= MOST_SKIPS and hooks.scaler_scale(scaler) < 1
        if trail is not None:
            trail.birth.tested = True
            no_overflow = "overflow" not in trail.birth.cause.code
            if hopeless or (skips >= MOST_SKIPS and no_overflow):
                words = f"the gradients, so the GradScaler has skipped {skips} steps in a row"
                monitor.sinks.report(Harm(trail, words, monitor.sites.live()))
        self._judge(None, None, gradients if hopeless and trail is None else [], routine=True)

    def before_finish(self, ending: BaseException | None) -> None:
        """A last accumulation window may never reach the optimizer."""
        self._monitor.flags.read()
        if self._monitor.uses_compile and not self._states and self._loss is not None:
            self._monitor.session.cannot_see("optimizer steps inside compiled regions")
        if self._bad_loss_at is not None:
            self._judge(None, None, [], routine=True)


def _is_odd(group: dict[str, Any]) -> bool:
    rate = group.get("lr")
    return group.get("eps") == 0 or (isinstance(rate, float) and not abs(rate) < HUGE)
