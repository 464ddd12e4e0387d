"""Where a NaN or Inf does harm: a loss, a gradient, a weight, a result. Only there is it reported."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch, hooks
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF
from torchsan.engine import measuring, plans, steps, story
from torchsan.engine.monitor import Call, Monitor
from torchsan.engine.plans import Plan, tensors_in
from torchsan.engine.sites import Site
from torchsan.engine.trails import Trail, foremost

WATCHED_OPS = plans.NAN_TESTS | plans.COMPARISONS | plans.CHOICES | {"_local_scalar_dense"}
INITIALISERS = frozenset(["copy", "uniform", "normal", "fill", "zero", "set"])
HUGE_GRADIENT = 1e15
"""Beyond this norm an optimizer's own arithmetic may overflow."""
MOST_SKIPS = 8
"""A GradScaler that skips so many steps in a row for one cause that is no overflow will not recover."""
RECENT_OPS = 200

_ANY_TEST = re.compile(r"is(nan|finite|inf)\b|\b(\w+) != \2\b")
_TEST_OUTSIDE_TORCH = re.compile(
    r"\b(math|np|numpy|pd|pandas)\.(isn|isfinite|isinf|nan[a-z_]|notn|ma\.)|\.(dropna|fillna|isna)\("
    r"|from (math|numpy) import .*is(nan|finite)|\b(\w+) [!=]= \6\b"
)


class Harm(NamedTuple):
    trail: Trail
    words: str
    site: Site


def is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def install(monitor: Monitor) -> None:
    monitor.sinks = sinks = Sinks(monitor)
    on = monitor.hooks
    on.before_scaling.append(sinks.before_scaling)
    on.before_backward.append(sinks.before_backward)
    on.before_update.append(sinks.before_update)
    on.after_update.append(sinks.after_update)
    on.scaler_stepped.append(sinks.scaler_stepped)
    on.value_leaves.append(sinks.value_leaves)
    on.op_failed.append(sinks.op_failed)
    on.program_failed.append(sinks.program_failed)
    on.finish.append(lambda ending: sinks.report_suspects())


class Sinks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._suspects: dict[Site, Harm] = {}
        """Harm that the program may yet turn out to handle, by the site of its birth."""
        self._last_noticed: tuple[Harm, int] | None = None
        self._loss: float | None = None
        self._skips: tuple[Site | None, int] = None, 0
        self._trusted: set[int] = set()

    def _with_trail(self, tensor: Tensor, then: Callable[[Trail, Site], None]) -> None:
        """Call `then` if `tensor` holds a NaN or Inf now: at once, or when the flags are read."""
        monitor = self._monitor
        cell = monitor.trails.cell(tensor)
        if cell is None:
            return
        site = monitor.sites.here()
        values = dispatch.stored_values(tensor)
        assert values is not None

        def judge(ends: list[float]) -> None:
            if cell.trail and not all(map(math.isfinite, ends)):
                then(cell.trail, site)

        monitor.flags.soon(measuring.ends(values), judge)

    def before_scaling(self, outputs: Any) -> None:
        # The scaled loss may overflow in good health. The loss itself may not.
        self._check_roots(list(tensors_in(outputs)), into_grad=True)

    def before_backward(self, roots: list[Tensor], into_grad: bool) -> None:
        if not self._monitor.scaling:
            self._check_roots(roots, into_grad)

    def _check_roots(self, roots: list[Tensor], into_grad: bool) -> None:
        for root in roots:
            values = dispatch.stored_values(root)
            if values is None or self._monitor.flags.capturing(values):
                continue
            is_loss = into_grad and values.numel() == 1 and not values.is_complex()
            if is_loss:
                self._monitor.flags.soon([values.detach().clone()], self._note_loss)
            self._with_trail(root, functools.partial(self._root_is_bad, is_loss))

    def _note_loss(self, numbers: list[float]) -> None:
        self._loss = numbers[0]

    def _root_is_bad(self, is_loss: bool, trail: Trail, site: Site) -> None:
        if not is_loss and trail.hops[-1].holds != NAN:
            return
        harm = Harm(trail, "the loss", site)
        if is_loss and not _program_mentions(_ANY_TEST, site) and not trail.birth.tested:
            self.report(harm)
        else:  # It may test the gradients next, and skip the update.
            self._suspect(harm)

    def before_update(self, optimizer: Optimizer) -> None:
        monitor = self._monitor
        gradients = [
            v for g in steps.gradients(optimizer) if (v := dispatch.stored_values(g)) is not None
        ]
        if gradients and monitor.flags.capturing(gradients[0]):
            return
        norm = self.gradient_norm(gradients)
        bad = [] if math.isfinite(norm) else [g for g in gradients if not measuring.is_finite(g)]
        loss, self._loss = self._loss, None
        monitor.session.history.append(
            {"step": monitor.session.step, "loss": loss, "grad_norm": norm if gradients else None}
        )
        # A fused optimizer is told of an overflow, and skips the update itself.
        if monitor.thread.in_scaler and bad:
            monitor.thread.resting = True
            return
        if not monitor.sees_ops:
            monitor.fire(monitor.hooks.unseen_update, optimizer, loss, bool(bad))
            return
        site = monitor.sites.live() if bad or self._suspects else None
        for harm in list(self._suspects.values()):
            if harm.words == "the loss" and bad and not _program_mentions(_ANY_TEST, harm.site):
                self.report(harm)
        if bad and site is not None:
            trail = foremost([monitor.trails.of(each) for each in bad]) or monitor.trails.found_in(
                bad[0], "step"
            )
            self.report(Harm(trail, "the gradients that the optimizer was about to apply", site))
        monitor.thread.resting = not bad and self._is_routine(optimizer, norm)

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        """The L2 norm, read together with every waiting flag. It may overflow on finite values."""
        found: list[float] = []
        if gradients:
            norms = dispatch.norms(gradients)
            if len({(each.device, each.dtype) for each in norms}) == 1:
                norms = [torch.linalg.vector_norm(torch.stack(norms))]
            self._monitor.flags.soon(norms, found.extend)
        self._monitor.flags.read()
        return math.hypot(*found)

    def _is_routine(self, optimizer: Optimizer, norm: float) -> bool:
        """Whether a step cannot bear a NaN from these gradients, so its many small ops need no look."""
        had_step = id(optimizer) in self._trusted
        self._trusted.add(id(optimizer))
        kind = type(optimizer)
        return (
            had_step
            and norm < HUGE_GRADIENT
            and kind.__module__.startswith("torch.optim.")
            and kind is not torch.optim.LBFGS
            and not self._monitor.settings.shadow
            and all(
                group.get("eps") != 0
                and (isinstance(group.get("lr"), Tensor) or abs(group.get("lr", 0)) < HUGE_GRADIENT)
                for group in optimizer.param_groups
            )
            and all(p.element_size() >= 4 for p in steps.parameters(optimizer))
        )

    def after_update(self, optimizer: Optimizer) -> None:
        self.report_suspects()

    def scaler_stepped(self, scaler: Any, optimizer: Optimizer) -> None:
        monitor = self._monitor
        if not monitor.trails.any_born or not any(hooks.scaler_found_inf(scaler, optimizer)):
            self._skips = None, 0
            return
        trail = foremost([monitor.trails.of(each) for each in steps.gradients(optimizer)])
        if trail is None:
            return
        trail.birth.tested = True
        site = trail.birth.hop.site
        skips = self._skips[1] + 1 if self._skips[0] is site else 1
        self._skips = site, skips
        is_overflow = "overflow" in monitor.trails.cause(trail.birth).code
        if skips >= MOST_SKIPS and (not is_overflow or hooks.scaler_scale(scaler) < 1):
            words = f"the gradients, so the GradScaler has skipped {skips} steps in a row"
            self.report(Harm(trail, words, monitor.sites.live()))

    def value_leaves(self, tensor: Tensor, words: str) -> None:
        self._monitor.flags.read()  # The program is about to wait for the device in any case.
        if not self._monitor.thread.in_optimizer and (trail := self._monitor.trails.of(tensor)):
            harm = Harm(trail, words, self._monitor.sites.here())
            self._noticed(harm)
            # Data or a marker that is only looked at has done no harm yet.
            if (
                trail.is_accident
                and trail.computed
                and not (self._monitor.scaling and trail.birth.hop.phase == "backward")
            ):
                self._suspect(harm)

    def notice_op(self, plan: Plan, bound: dict[str, Any], result: Any) -> None:
        """An op that reads, tests or chooses by its operand."""
        operand, other = bound["self"], bound.get("other")
        if plan.name == "_local_scalar_dense":
            if (
                not (isinstance(result, float) and math.isfinite(result))
                and operand.is_floating_point()
            ):
                self.value_leaves(operand, "a result that the program reads")
            else:
                self._monitor.flags.read()
        elif plan.name in plans.CHOICES:
            if any(not each.is_floating_point() for each in tensors_in(result)):
                self._with_trail(operand, functools.partial(self._decides, plan.name))
        elif (
            plan.name in plans.NAN_TESTS
            or other is operand
            or (isinstance(other, float) and math.isinf(other))
        ):
            for tensor in tensors_in([operand, other]):
                self._with_trail(tensor, self._tested)

    def _decides(self, op: str, trail: Trail, site: Site) -> None:
        if trail.hops[-1].holds == NAN and trail.computed:
            self._suspect(Harm(trail, f"`{op}`, whose choice it decides", site))

    def _tested(self, trail: Trail, site: Site) -> None:
        trail.birth.tested = True
        self._noticed(Harm(trail, "a test", site))

    def _noticed(self, harm: Harm) -> None:
        self._last_noticed = harm, self._monitor.ops_seen

    def notice_write(self, tensor: Tensor, before: Tensor | None) -> None:
        """An op has written in place, and the values may be non-finite."""
        weight = is_weight(tensor)

        def judge(trail: Trail, site: Site) -> None:
            if trail.birth.kind != "accident" and not (trail.is_accident and trail.computed):
                return
            if (
                (weight
                and trail.hops[-1].holds != NEG_INF)
                or (weight
                and self._monitor.phase() == "optimizer")
            ):
                if before is not None and not self._monitor.settings.keep_going:
                    self._undo_and_report(tensor, before, Harm(trail, "a parameter", site))
                else:
                    self.report(Harm(trail, "a parameter", site))
            elif trail.hops[-1].holds == NAN and any(
                tensor is b for m in site.modules[:1] for b in m.buffers(recurse=False)
            ):
                self._suspect(Harm(trail, "a buffer of the model", site))

        self._with_trail(tensor, judge)

    def _undo_and_report(self, tensor: Tensor, before: Tensor, harm: Harm) -> None:
        try:
            self.report(harm)
        except Exception:
            tensor.copy_(before)
            raise

    def op_failed(self, call: Call, error: Exception) -> Any:
        """Decompositions and the like refuse a NaN."""
        if isinstance(error, torch.linalg.LinAlgError) or re.search(
            r"(?i)\b(nan|inf|finite)", str(error)
        ):
            trail = foremost([self._monitor.trails.of(each) for each in tensors_in(call.args)])
            if trail and trail.is_accident:
                words = f"`{plans.plan_for(call.op).name}`, which cannot take it"
                self.report(Harm(trail, words, self._monitor.sites.here()), plain=error)
        return NotImplemented

    def program_failed(self, error: Exception) -> None:
        """The program, or `torch.distributions`, noticed a NaN and gave up: say where it is from."""
        if self._last_noticed is None:
            return
        harm, ops = self._last_noticed
        failed_at = Site.of_traceback(error.__traceback__).location
        tested_at = harm.site.location
        if not (
            failed_at
            and tested_at
            and harm.trail.is_accident
            and self._monitor.ops_seen - ops < RECENT_OPS
        ):
            return
        if failed_at.file == tested_at.file and 0 <= failed_at.line - tested_at.line <= 3:
            self.report(harm._replace(words=f"a test, which raised {type(error).__name__}"))

    def _suspect(self, harm: Harm) -> None:
        site = harm.trail.birth.hop.site
        _ = site.module  # The modules may be gone by the time that it is reported.
        known = self._suspects.get(site)
        if known is None or known.trail.birth.tested or harm.words == "the loss":
            self._suspects[site] = harm

    def report_suspects(self) -> None:
        suspects, self._suspects = self._suspects, {}
        for harm in suspects.values():
            if harm.trail.birth.tested:
                continue
            held = harm.trail.hops[-1].holds
            severity = "error" if held == NAN or harm.words == "the loss" else "warning"
            # A log-probability of -inf is an answer, and a test in Python cannot be seen.
            if held == NEG_INF or _program_mentions(_TEST_OUTSIDE_TORCH, harm.site):
                severity = "note"
            self.report(harm, severity=severity, raises=False)

    def report(self, harm: Harm, severity: Any = "error", **how: Any) -> None:
        monitor = self._monitor
        birth = harm.trail.birth
        self._suspects.pop(birth.hop.site, None)
        fault, culprit, origin = story.tell(harm.trail, harm.words, harm.site, monitor)
        if harm.site.silences(fault.code):
            return
        monitor.report(
            dataclasses.replace(fault, severity=severity),
            culprit.site,
            op=culprit.op,
            phase=culprit.phase,
            step=birth.step,
            origin=origin,
            evidence=birth,
            **how,
        )


def _program_mentions(pattern: re.Pattern[str], site: Site) -> bool:
    return any(_file_mentions(pattern, place.file) for place in site.stack if not place.library)


@functools.lru_cache(maxsize=256)
def _file_mentions(pattern: re.Pattern[str], file: str) -> bool:
    return any(pattern.search(line.partition("#")[0]) for line in linecache.getlines(file))
