"""Integers that leave their dtype's range, followed until the program shows what it wants of them.

A wrap is meant if its bits go on into a mask, a shift or a remainder, or if a later op undoes it.
It is a fault if the value is used as a number.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat.ops import CASTS
from torchsan._compat.tensors import tensors_in
from torchsan.checks.precision import dtypes, integer_faults, intended_wraps
from torchsan.checks.precision.held import HeldLosses
from torchsan.checks.precision.integer_faults import COMPARISONS, LEFT_SHIFTS
from torchsan.checks.precision.lost import CLAMPS, CONSTANTS, WRITERS, LostValue, NanCauses
from torchsan.checks.precision.runs import (
    SELECTORS,
    Run,
    cast_dtypes,
    cast_source,
    ends,
    first,
    share_of,
)
from torchsan.checks.precision.wide_copies import WideCopies
from torchsan.core.events import PreconditionBroken, ValueRead
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor

PRODUCTS = frozenset(["mul", "pow", "prod", "cumprod"])
SUMS = intended_wraps.ADDITIONS | {"mm", "bmm", "addmm", "mv", "dot", "arange"}
MAY_WRAP = PRODUCTS | SUMS | {"abs", "convolution"}
MAY_WRAP_INT64 = PRODUCTS | {"add", "sum", "cumsum"}
"""Most int64 ops work on indices, and are not worth a second run."""
FOLLOWED = CASTS | MAY_WRAP | CLAMPS | COMPARISONS
READS_NO_VALUES = frozenset(
    ["full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones", "fill", "zero"]
)
WIDENED = dtypes.WRAPPING | dtypes.FLOATS
SCALINGS = CASTS | {"mul", "div", "add", "sub"}
ANGLES = frozenset(("sin", "cos"))
MOST_HOPS = 8
"""So far a wrapped value is followed among floats, in case it ends as a NaN or as an angle."""


class Wrapped(NamedTuple):
    cause: LostValue
    offset: float | None = None
    """The constant that was taken off bytes, if that is how they wrapped."""
    is_difference: bool = False


class Tainted(NamedTuple):
    """Floats that were computed from wrapped integers."""

    cause: LostValue
    hops: int
    knows_truth: bool
    """Whether the copy holds what the floats would have been, and not only marks them."""


class Wraps:
    def __init__(
        self, monitor: Monitor, copies: WideCopies, held: HeldLosses, nan_causes: NanCauses
    ) -> None:
        self._monitor = monitor
        self._copies = copies
        self._held = held
        self._nan_causes = nan_causes
        self._entering: tuple[int, list[Wrapped]] = -1, []
        """The wraps among the operands of an op, and how many ops came before it."""
        monitor.events.subscribe(ValueRead, self._value_read)
        monitor.events.subscribe(PreconditionBroken, self._index_refused)

    def wants(self, run: Run) -> bool:
        if run.carries((Wrapped, Tainted)):
            self._entering = self._monitor.ops_seen, run.causes(Wrapped)
            return True
        if run.name in CASTS:
            source, target = cast_dtypes(run)
            return target in dtypes.WRAPPING and source in WIDENED and not _holds(target, source)
        if run.dtypes <= {torch.bool} or not run.dtypes <= dtypes.WRAPPING | {torch.bool}:
            return False
        if run.name in WRITERS or run.name == "constant_pad_nd":
            # PyTorch lets a negative constant into uint8. -1 is a common way to write 255.
            return torch.uint8 in run.dtypes and min(run.numbers(CONSTANTS), default=0) < -1
        if run.name in LEFT_SHIFTS:
            return True
        if run.dtypes <= {torch.int64, torch.bool}:
            return run.name in MAY_WRAP_INT64
        return run.name in MAY_WRAP or bool(run.bound.get("accumulate"))

    def look(self, run: Run) -> None:
        if wrapped := run.causes(Wrapped):
            self._follow(run, wrapped[0])
        elif tainted := run.causes(Tainted):
            self._taint(run, *tainted[0])
        elif len(run.outputs) == 1 and run.outputs[0].dtype in dtypes.WRAPPING:
            self._check(run, run.outputs[0])

    def _check(self, run: Run, actual: Tensor) -> None:
        exact = _unwrapped(run)
        if exact is None:
            return
        low, high = dtypes.span(actual.dtype)
        least, most = ends(exact)
        if low - 1 < least and most < high + 1:
            return
        exact = exact.to(actual.device, torch.float64).trunc().expand_as(actual)
        wrong = _differs(actual, exact)
        site, origins = self._monitor.sites.here(), self._monitor.origins
        is_shift = run.name in LEFT_SHIFTS
        if not wrong.any() or self._held.is_intended(site):
            return
        if is_shift and intended_wraps.of_a_shift(run, origins):
            return
        true, got = first(wrong, exact, actual)
        fault = _fault(run, true, got, actual.dtype)
        fault = dataclasses.replace(fault, label=share_of(wrong, "do not fit"))
        if not is_shift and intended_wraps.at_the_wrap(run, wrong, origins):
            fault = dataclasses.replace(fault, severity="note")
        is_difference = run.name == "sub" and len(run.operands) == 2
        cause = LostValue.here(self._monitor, run, fault)
        if run.name in CASTS and not math.isfinite(true):
            cause.deeper = self._nan_causes.behind_cast(cast_source(run), site)
        wrapped = Wrapped(cause, intended_wraps.offset_of(run), is_difference)
        self._copies.attach(actual, exact.nan_to_num(math.inf), wrong, wrapped)

    def _follow(self, run: Run, wrapped: Wrapped) -> None:
        cause = wrapped.cause
        if run.name in READS_NO_VALUES:
            return
        if intended_wraps.by_its_use(run, cause, self._monitor.origins):
            for each in run.causes(Wrapped):
                self._held.dismiss(each.cause)
            return
        selectors = tensors_in([run.bound.get(name) for name in SELECTORS])
        selects = any(id(each) in run.carried for each in selectors)
        followed = (run.name in FOLLOWED or run.info.moved) and run.outputs and not selects
        outputs = run.again(WIDENED, torch.float64, Wrapped) if followed else None
        if outputs and outputs[0].shape == run.outputs[0].shape:
            actual, exact = run.outputs[0], outputs[0].double()
            if actual.dtype in dtypes.WRAPPING | {torch.bool}:
                wrong = _differs(actual, exact)
                if not wrong.any():
                    if run.name in SUMS | CASTS:
                        self._held.dismiss(cause)
                    return
                if actual.dtype is not torch.bool:
                    self._copies.attach(actual, exact, wrong, wrapped)
                    return
        if intended_wraps.as_a_range_test(run, wrapped.offset):
            self._held.hold(cause)
            return
        use = "a cast to float" if run.name in CASTS else f"`{run.name.strip('_')}`"
        self._held.hold(cause, f"the wrong value goes into {use}")
        self._taint(run, cause, 0, knows_truth=True)

    def _taint(self, run: Run, cause: LostValue, hops: int, knows_truth: bool) -> None:
        if cause.fault.severity == "note" or self._held.is_intended(cause.site):
            return
        self._nan_causes.blame(run, cause)
        again = knows_truth and run.name in SCALINGS | ANGLES
        exact = run.again(WIDENED, torch.float64, (Wrapped, Tainted)) if again else None
        if exact and run.name in ANGLES and _is_same_angle(run.outputs[0], exact[0]):
            self._held.dismiss(cause)
            return
        tainted = Tainted(cause, hops + 1, knows_truth=bool(exact))
        for output, true in zip(run.outputs, exact or run.outputs, strict=False):
            if output.dtype in dtypes.FLOATS and hops < MOST_HOPS:
                self._copies.attach(output, true, output.isfinite(), tainted)

    def _index_refused(self, refusal: PreconditionBroken) -> bool:
        """An index that wrapped below 0 is refused for its wrap, not for the size of the table."""
        ops_seen, wrapped = self._entering
        if ops_seen != self._monitor.ops_seen or not wrapped:
            return False
        cause = wrapped[0].cause
        if (
            not math.isfinite(cause.fault.details["value"])
            or refusal.fault.details.get("value", 0) >= 0
        ):
            return False
        return self._held.explain_refusal(cause, refusal)

    def _value_read(self, event: ValueRead) -> None:
        tensor, words = event.tensor, event.words
        carried = self._copies.carried_by(tensor) if self._copies.alive else None
        if carried and isinstance(wrapped := carried.cause, Wrapped):
            is_code = wrapped.is_difference and event.to in ("python", "numpy")
            unless = "the differences are a delta code that is added up again" if is_code else None
            self._held.hold(wrapped.cause, f"the wrong value reaches {words}", unless)


class ComparedConstants:
    """A comparison first wraps its constant into the tensor's dtype: no byte is below 256."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def wants(self, run: Run) -> bool:
        constant = run.bound.get("other")
        if run.name not in COMPARISONS or type(constant) is not int or run.carried:
            return False
        dtype = run.operands[0].dtype
        return dtype in dtypes.WRAPPING and not _within(dtype, constant, constant)

    def look(self, run: Run) -> None:
        exact = run.again(WIDENED, torch.float64)
        if exact and (wrong := run.outputs[0] != exact[0]).any():
            fault = integer_faults.compared_beyond(
                run.name, run.bound["other"], run.operands[0].dtype
            )
            fault = dataclasses.replace(fault, label=share_of(wrong, "get the wrong answer"))
            self._monitor.reporter.report(fault, op=run.info.label)


def _unwrapped(run: Run) -> Tensor | None:
    if run.name in CASTS:
        return cast_source(run)
    if run.name in LEFT_SHIFTS:
        value, count = (
            run.before(torch.as_tensor(run.bound[name])).double() for name in ("self", "other")
        )
        return value * count.exp2()
    outputs = run.again(WIDENED, torch.float64)
    return outputs[0] if outputs else None


def _fault(run: Run, true: float, got: int, dtype: torch.dtype) -> Fault:
    if run.name in CASTS:
        from_float = cast_source(run).is_floating_point()
        return integer_faults.cast_out_of_range(true, got, dtype, from_float=from_float)
    return integer_faults.wraparound(
        "<<" if run.name in LEFT_SHIFTS else run.name, true, got, dtype
    )


def _within(dtype: torch.dtype, least: float, most: float) -> bool:
    low, high = dtypes.span(dtype)
    return low <= least and most <= high


def _holds(target: torch.dtype, source: torch.dtype) -> bool:
    return not source.is_floating_point and _within(target, *dtypes.span(source))


def _differs(actual: Tensor, exact: Tensor) -> Tensor:
    """float64 rounds the largest integers, but by far less than a wrap moves them."""
    return ~torch.isclose(actual.double(), exact, rtol=1e-12, atol=0.5)


def _is_same_angle(actual: Tensor, exact: Tensor) -> bool:
    """A phase or a hue wraps by whole turns."""
    return torch.allclose(actual.double(), exact, rtol=0, atol=0.01)
