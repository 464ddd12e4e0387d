"""Follows the values that 16-bit floats lose, to the op whose result they make wrong."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd
from torchsan.checks.precision import dtypes, lost, underflow
from torchsan.checks.precision.lost import LostValue, NanCauses
from torchsan.checks.precision.repairs import Repairs, report_lost
from torchsan.checks.precision.runs import Run, ends, first, largest, share_of
from torchsan.checks.precision.underflow import MAY_SATURATE, MAY_UNDERFLOW, Underflow
from torchsan.checks.precision.wide_copies import WideCopies
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.findings import Remark
from torchsan.findings.words import number

CHOICES = frozenset(("argmax", "argmin", "max", "min", "topk"))
LEAST_ERROR = 0.005
"""`1 / (1 + exp(x))` overflows in good health. Its result is off by less than this."""


FOLLOWED = (LostValue, Underflow)


class Output(NamedTuple):
    actual: Tensor
    true: Tensor
    """From the operands' true values, in float32."""
    inherited: Tensor
    """Where an earlier lost value makes a difference."""
    doomed: Tensor
    """Where float32 gives a NaN or Inf too, from the operands as they are."""


class Floats:
    def __init__(self, monitor: Monitor, copies: WideCopies, nan_causes: NanCauses) -> None:
        self._monitor = monitor
        self._copies = copies
        self._nan_causes = nan_causes
        self._repairs = Repairs(monitor)

    def wants(self, run: Run) -> bool:
        return (
            torch.float16 in run.dtypes
            or (torch.bfloat16 in run.dtypes and run.name in MAY_SATURATE | lost.CLAMPS)
            or run.carries(FOLLOWED)
        )

    def look(self, run: Run) -> None:
        narrow = next((each for each in run.outputs if each.dtype in dtypes.SIXTEEN_BIT), None)
        eps = None if narrow is None else lost.lost_eps(run, narrow.dtype)
        repaired = self._repairs.of_running_node()
        if not (repaired or self._goes_on(run) or self._is_doubtful(run, eps)):
            return
        if not run.is_repeatable:
            return
        carries = run.carries(FOLLOWED)
        earlier = min(run.causes(LostValue), key=lambda cause: cause.is_margin, default=repaired)
        blamed = None
        for output in self._compare(run, carries):
            if not output.actual.is_floating_point():
                if run.name in CHOICES and output.inherited.any():
                    self._judge_choice(run, output, earlier)
            elif output.actual.dtype in dtypes.FLOATS:
                cause = self._follow(run, output, earlier, eps, every_element=repaired is not None)
                blamed = blamed or cause
        self._nan_causes.blame(run, blamed)

    def _goes_on(self, run: Run) -> bool:
        """Whether what an operand has lost may show in the result."""
        if run.carries(FOLLOWED if self._repairs.allowed else LostValue):
            return True
        if not run.carries(Underflow) or self._is_scaled():
            return False
        return underflow.is_at_edge(run) or underflow.decides(run)

    def _is_scaled(self) -> bool:
        """A GradScaler looks for its scale by overflowing."""
        return self._monitor.scaling and autograd.in_backward()

    def _is_doubtful(self, run: Run, eps: float | None) -> bool:
        if self._is_scaled():
            return False
        may_vanish = eps or self._keeps_small_values(run)
        for output in run.outputs:
            if output.dtype is torch.float16 and not all(map(math.isfinite, ends(output))):
                return True
            if may_vanish and output.dtype in dtypes.SIXTEEN_BIT and _is_fragile(output).any():
                return True
        return underflow.may_start(self._monitor, run) and underflow.is_at_edge(run)

    def _keeps_small_values(self, run: Run) -> bool:
        """A repair starts from true results: an eps is no stand-in for a variance that vanished."""
        return run.name in MAY_UNDERFLOW and self._repairs.allowed

    def _compare(self, run: Run, carries: bool) -> list[Output]:
        plain = run.again(dtypes.SIXTEEN_BIT, torch.float32)
        true = run.again(dtypes.SIXTEEN_BIT, torch.float32, FOLLOWED) if carries else plain
        if plain is None or true is None or len(true) != len(run.outputs):
            return []
        return [
            Output(actual, wide, (wide != base) & (wide == wide), ~base.isfinite())
            for actual, wide, base in zip(run.outputs, true, plain, strict=True)
            if actual.shape == wide.shape and actual.numel()
        ]

    def _follow(
        self,
        run: Run,
        output: Output,
        earlier: LostValue | None,
        eps: float | None,
        *,
        every_element: bool,
    ) -> LostValue | None:
        """Judge one result, and pass on what it has lost. Gives the cause of a NaN or Inf in it."""
        actual, true, inherited, doomed = output
        monitor, dtype = self._monitor, actual.dtype
        broken = ~actual.isfinite() & true.isfinite()
        differs = (actual != true) & true.isfinite()
        cause: LostValue | None = None
        vanished = underflow.carried_cause(run)
        if earlier and (every_element or (inherited & (broken if broken.any() else differs)).any()):
            cause, touched = earlier, differs if every_element else inherited & differs | broken
        elif vanished and (doomed & broken).any() and true.isfinite().all():
            cause, touched = vanished, inherited & differs | broken
        elif broken.any() and dtype is torch.float16 and not (doomed & broken).any():
            cause, touched = lost.of_nonfinite(monitor, run, first(broken, true)[0], dtype), broken
        elif eps and dtype in dtypes.SIXTEEN_BIT:
            cause, touched = lost.of_eps(monitor, run, eps, dtype), differs
        else:
            starts = self._keeps_small_values(run) or underflow.may_start(monitor, run)
            touched = differs & (inherited | starts)
        if earlier and self._is_saturated(run, output, earlier):
            return None
        if cause is None:
            if (kept := touched & actual.isfinite() & _is_fragile(actual)).any():
                vanished = vanished or underflow.cause_in(monitor, run, actual, true)
                self._copies.attach(actual, true, kept, Underflow(vanished))
            return None

        wrong = touched & _is_far_off(actual, true) if not cause.is_margin else torch.tensor(False)
        if self._repairs.allowed:
            fits = true.to(dtype).isfinite()
            if every_element or wrong.any() or (broken & fits).any():
                self._repairs.make(cause, actual, true, touched)
            kept = touched & _is_fragile(actual) & (actual != true)
            self._repairs.carried(cause, actual, self._copies.attach(actual, true, kept, cause))
        elif wrong.any():
            exact, got = first(wrong, true, actual)
            self._report_hidden(run, cause, f"{number(got)} in place of {number(exact)}", wrong)
        else:  # From a NaN on, its trace does the following.
            self._copies.attach(
                actual, true, touched & _is_fragile(actual) & ~actual.isnan(), cause
            )
        return cause if broken.any() else None

    def _is_saturated(self, run: Run, output: Output, cause: LostValue) -> bool:
        """Whether the Inf is replaced on purpose. If a library does that, the user cannot know."""
        at_limit = dtypes.span(output.actual.dtype)[1] / 2
        replaces = run.name == "nan_to_num" or (
            run.name in lost.CLAMPS
            and not cause.is_margin
            and output.actual.isfinite().all()
            and largest(output.actual) > at_limit
        )
        if replaces and not cause.is_margin:
            place = self._monitor.sites.here().stack[-1]
            remark = Remark("effect", f"`{run.name}` replaces the inf by another value, at", place)
            severity = "warning" if place.library else "note"
            report_lost(self._monitor, cause, severity=severity, remarks=(remark,))
        return bool(replaces)

    def _judge_choice(self, run: Run, output: Output, cause: LostValue | None) -> None:
        if cause is None or cause.is_margin:
            cause = underflow.carried_cause(run) if underflow.decides(run) else None
        if cause is None:
            return
        if self._repairs.allowed:
            self._repairs.make(cause, output.actual, output.true, output.inherited)
        else:
            right, got = first(output.inherited, output.true, output.actual)
            self._report_hidden(run, cause, f"index {got} in place of {right}", output.inherited)

    def _report_hidden(self, run: Run, cause: LostValue, result: str, wrong: Tensor) -> None:
        count = share_of(wrong, "are wrong")
        hidden = "" if cause.is_margin else "the inf is hidden: "
        text = f"{hidden}`{run.name}` gives {result}{f' ({count})' if count else ''}, at"
        remark = Remark("damage", text, self._monitor.sites.here().location)
        fault = dataclasses.replace(cause.fault, remarks=(remark,))
        draft = Draft(fault, cause.site, cause.op, cause.phase)
        # Clipping gives its norm back, and a loop that scales its own loss tests that.
        if is_tested := self._nan_causes.is_tested(run):
            cause.site.pin_module()
            self._monitor.reporter.hold(("hidden inf", cause.site), _UnlessTested(draft, is_tested))
        else:
            self._monitor.reporter.send(draft)


class _UnlessTested(NamedTuple):
    verdict: Draft
    is_tested: Callable[[], bool]

    def draft(self) -> Draft | None:
        return None if self.is_tested() else self.verdict


def _is_small(values: Tensor) -> Tensor:
    return values.abs() < torch.finfo(values.dtype).smallest_normal


def _is_fragile(values: Tensor) -> Tensor:
    """Where rounding can have changed the kind of a value, and not only its last digits."""
    return ~values.isfinite() | _is_small(values) | (values.abs() == 1)


def _is_far_off(actual: Tensor, true: Tensor) -> Tensor:
    error = (actual - true).abs()
    floor = max(LEAST_ERROR, largest(true) / 100)
    return actual.isfinite() & (error > true.abs() / 4) & (error > floor)
