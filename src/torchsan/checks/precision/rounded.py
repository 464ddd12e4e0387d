"""Ids, times and positions that a float rounds, followed to an op that needs their last digits.

As a feature or a weight, a rounded integer is ordinary rounding, and is not reported.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat.ops import CASTS
from torchsan.checks.precision import dtypes, integer_faults
from torchsan.checks.precision.held import HeldLosses
from torchsan.checks.precision.integer_faults import COMPARISONS
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.runs import Run, cast_dtypes, ends, first, largest, made_by, share_of
from torchsan.checks.precision.wide_copies import WideCopies
from torchsan.checks.precision.wraps import WIDENED
from torchsan.core.events import PreconditionBroken, ValueRead
from torchsan.core.monitor import Monitor

NARROW = dtypes.SIXTEEN_BIT | {torch.float32}
LARGE_INTEGERS = frozenset((torch.int16, torch.int32, torch.int64))
PROMOTERS = frozenset(["cat", "stack", "mul", "div", "add", "sub"])
"""They convert an integer operand themselves."""
ARITHMETIC = frozenset(["mul", "div", "add", "sub", "rsub", "neg", "mm", "bmm"])
COUNTERS = frozenset(("linspace", "cumsum", "sum"))
"""They make positions and counts, where their true results are whole."""
KEEPS_INTEGERS = frozenset(("round", "floor", "trunc", "ceil"))
PERIODIC = frozenset(("sin", "cos", "polar", "remainder", "fmod"))
TELLS_APART = frozenset(("_unique2", "unique_consecutive", "isin"))
ORDERS = frozenset(("argmax", "argmin", "searchsorted", "bucketize"))
MOST_HOPS = 4
VISIBLE_ERROR = 0.1
FEWEST_ROUNDED = 3
NOT_IDS = "they are sizes whose last digits do not matter, and not ids"


class Rounded(NamedTuple):
    cause: LostValue
    merges: bool
    """Whether integers that differed became equal."""
    hops: int = 0
    """The arithmetic ops since."""
    is_count: bool = False
    """A rounded count does for a ratio or a difference, but not as a length."""


class RoundedIntegers:
    def __init__(self, monitor: Monitor, copies: WideCopies, held: HeldLosses) -> None:
        self._monitor = monitor
        self._copies = copies
        self._held = held
        self._overshoot: tuple[float, LostValue] | None = None
        """The last integer that rounding took past the largest true one."""
        monitor.events.subscribe(PreconditionBroken, self._index_refused)
        monitor.events.subscribe(ValueRead, self._value_read)

    def wants(self, run: Run) -> bool:
        if run.carried:
            return run.carries(Rounded)
        if run.name in CASTS:
            source, target = cast_dtypes(run)
            if source is torch.float32 and target in dtypes.SIXTEEN_BIT:
                return made_by(self._monitor.origins, run.operands[-1], "arange")
            return target in NARROW and (source in LARGE_INTEGERS or source is torch.float64)
        if run.name == "arange":
            return bool(run.dtypes & NARROW)
        if run.name in COUNTERS:
            return bool(run.dtypes) and run.dtypes <= dtypes.SIXTEEN_BIT
        if run.name == "div" and run.dtypes <= LARGE_INTEGERS:
            return not run.bound.get("rounding_mode")
        return run.name in PROMOTERS and bool(run.dtypes & LARGE_INTEGERS and run.dtypes & NARROW)

    def look(self, run: Run) -> None:
        if len(run.outputs) == 0:
            for rounded in run.causes(Rounded) if run.name == "_local_scalar_dense" else ():
                self._read(rounded, "a number that the program reads")
            return
        actual = run.outputs[0]
        if earlier := run.causes(Rounded):
            self._follow(run, actual, earlier[0])
        elif actual.dtype in NARROW and not run.info.is_foreach:
            self._check(run, actual)

    def _check(self, run: Run, actual: Tensor) -> None:
        dtype = actual.dtype
        end = dtypes.whole_numbers_end(dtype)
        sources = [each for each in run.operands if each.dtype in WIDENED - {dtype}]
        if all(max(map(abs, ends(each))) <= end for each in sources or [actual]):
            return
        outputs = run.again(WIDENED, torch.float64)
        if not outputs or (run.name in COUNTERS and not _counts(run, outputs[0])):
            return
        for source in sources or outputs:
            exact, held = source.double(), source.to(dtype)
            changed = (held != exact) & (exact.abs() > end) & held.isfinite()
            if changed.any():
                true, got = first(changed, exact, held)
                fault = integer_faults.rounded(true, got, dtype)
                fault = dataclasses.replace(fault, label=share_of(changed, "are rounded"))
                merges = len(held.unique()) < len(exact.unique())
                cause = LostValue.here(self._monitor, run, fault)
                is_count = run.name == "sum"
                is_ramp = not sources or made_by(self._monitor.origins, source, "arange")
                if merges and is_ramp and not is_count:
                    self._held.hold(cause)
                # `/` between integers stands for `//` often enough to be taken for a cast.
                computes = run.name in ARITHMETIC and not run.dtypes <= LARGE_INTEGERS
                self._carry(actual, outputs[0], Rounded(cause, merges, int(computes), is_count))
                return

    def _follow(self, run: Run, actual: Tensor, earlier: Rounded) -> None:
        name, cause = run.name, earlier.cause
        if name in TELLS_APART:
            if earlier.merges and not earlier.is_count:
                self._held.hold(cause, "values that differed are taken for the same")
            return
        passes_on = bool(run.info.moved) or name in KEEPS_INTEGERS
        if not (passes_on or name in ARITHMETIC | PERIODIC | COMPARISONS | ORDERS):
            return
        outputs = run.again(WIDENED, torch.float64, Rounded)
        if not outputs or outputs[0].shape != actual.shape:
            return
        exact = outputs[0]
        if damage := _damage(run, actual, exact, earlier):
            self._held.hold(cause, damage)
            if actual.dtype in dtypes.INTEGERS and ends(actual)[1] > ends(exact)[1]:
                self._overshoot = ends(actual)[1], cause
        elif name not in PERIODIC and earlier.hops < MOST_HOPS:
            is_shift = name in ("add", "sub") and len(run.operands) == 1 and _is_whole(exact)
            passes_on |= is_shift and not (earlier.is_count and name == "sub")
            self._carry(actual, exact, earlier._replace(hops=earlier.hops + (not passes_on)))

    def _carry(self, actual: Tensor, exact: Tensor, rounded: Rounded) -> None:
        if actual.dtype in dtypes.FLOATS and all(map(math.isfinite, ends(actual))):
            self._copies.attach(actual, exact, actual != exact, rounded)

    def _value_read(self, event: ValueRead) -> None:
        tensor, words = event.tensor, event.words
        carried = self._copies.carried_by(tensor) if self._copies.alive else None
        if carried is None or not isinstance(rounded := carried.cause, Rounded):
            return
        self._read(rounded, words)
        if rounded.hops or tensor.dtype is not torch.float32 or rounded.is_count:
            return
        if rounded.merges:
            self._held.hold(rounded.cause, f"values that differed are equal in {words}")
        elif event.to == "python" and (~carried.values.isnan()).sum() >= FEWEST_ROUNDED:
            self._held.hold(rounded.cause, f"the rounded values reach {words}", NOT_IDS)

    def _read(self, rounded: Rounded, words: str) -> None:
        if rounded.is_count and not rounded.hops:
            self._held.hold(rounded.cause, f"the count reaches {words}", "it need not be exact")

    def _index_refused(self, refusal: PreconditionBroken) -> bool:
        """Timestep 999 is 1000 in bfloat16, which is one past the table."""
        value, cause = self._overshoot or (None, None)
        is_past = refusal.fault.details.get("value") == value
        return cause is not None and is_past and self._held.explain_refusal(cause, refusal)


def _is_whole(values: Tensor) -> bool:
    return torch.equal(values, values.round())


def _counts(run: Run, exact: Tensor) -> bool:
    """Whether the result is a ramp of integers, or the count of a mask."""
    return _is_whole(exact) and all(largest(run.before(each)) <= 1 for each in run.operands)


def _damage(run: Run, actual: Tensor, exact: Tensor, earlier: Rounded) -> str | None:
    """How the op's result shows that the lost digits mattered."""
    name = run.name
    among_themselves = len(run.carried) > 1
    if earlier.is_count and name not in CASTS:
        return None
    if name in ORDERS:
        # Near ties are ordinary in 16 bits, and so is their order.
        is_id = earlier.merges and not earlier.hops and torch.float32 in run.dtypes
        wrong = (actual != exact) & is_id
    elif name in COMPARISONS:
        tells_apart = name in ("eq", "ne") or among_themselves
        wrong = (actual != exact) & (tells_apart and not earlier.hops)
    elif actual.dtype in dtypes.INTEGERS:
        wrong = (actual != exact.trunc()) & (not earlier.hops)
    elif name in ("remainder", "fmod") and not earlier.hops:
        wrong = (actual - exact).abs() >= 1
    elif name in PERIODIC:
        wrong = (actual - exact).abs() > VISIBLE_ERROR * max(1, largest(exact))
    elif name == "sub":
        wrong = (actual - exact).abs() > VISIBLE_ERROR * largest(exact)
        wrong |= (actual == 0) & (exact != 0) & (among_themselves and not earlier.hops)
    else:
        return None
    if not wrong.any():
        return None
    true, got = first(wrong, exact, actual)
    subject = "the cast back" if name in CASTS else f"`{name}`"
    return f"{subject} gives {_shown(got)} in place of {_shown(true)}"


def _shown(value: complex) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int) else f"{value:.3g}"
