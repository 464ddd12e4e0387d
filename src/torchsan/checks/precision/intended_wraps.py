"""The signs that a program means an integer to wrap: in the op that wraps, and in what it does next."""

import math

import torch
from torch import Tensor

from torchsan._compat.ops import CASTS, REPLACERS
from torchsan.checks.precision import dtypes, integer_faults
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.runs import Run, cast_dtypes, ends
from torchsan.core.origins import Origins

ADDITIONS = frozenset(["add", "sub", "rsub", "neg", "sum", "cumsum", "index_add", "scatter_add"])
FIRST_CHARACTERS = frozenset(b"0Aa")
LARGE = 2**53
WIDE_FIELD = 16
"""A shift by so many bits makes room for a second id."""


def at_the_wrap(run: Run, wrong: Tensor, origins: Origins) -> bool:
    """Whether the op that wrapped the elements in `wrong` may well mean to."""
    if any(each.is_floating_point() for each in run.operands):
        return False
    if run.name in CASTS:
        source, target = cast_dtypes(run)
        if source.itemsize == target.itemsize:
            return True  # The same bits, read with or without a sign.
    makers = _makers(run, origins)
    return (
        bool(makers & integer_faults.MODULAR_OPS - {"remainder", "fmod"})
        or integer_faults.scrambles(_multipliers(run), again=False)
        or _has_coefficients(run)
        or _sums_bytes(run)
        or _rolls_over(run, wrong)
        or _adds_words(run, makers)
    )


def of_a_shift(run: Run, origins: Origins) -> bool:
    """Most shifts mean to drop bits. Not one that drops all, or that packs a modest id."""
    width = torch.iinfo(run.outputs[0].dtype).bits
    (least, most), (_, count) = (
        ends(run.before(each)) if isinstance(each, Tensor) else (each, each)
        for each in (run.bound["self"], run.bound["other"])
    )
    if count >= width:
        return False
    is_id = least >= 0 and 2 ** (width - count) <= most < 2 ** (width * 3 / 4)
    return (
        count < WIDE_FIELD or not is_id or bool(_makers(run, origins) & integer_faults.MODULAR_OPS)
    )


def by_its_use(run: Run, cause: LostValue, origins: Origins) -> bool:
    """Whether the op treats its wrapped operand as one that the program expects."""
    true, got = cause.fault.details["value"], cause.fault.details["result"]
    if run.name in integer_faults.COMPARISONS and not math.isfinite(true):
        return True  # A cast nan or inf can only be found by its range.
    if true == -1 and (run.name in ("eq", "ne") or "loss" in run.name):
        return got in run.numbers(("other", "ignore_index"))  # Labels shifted down, so 0 is 255.
    if run.name in REPLACERS:
        return _saturates(run)
    if run.name == "bitwise_or" and "shift" in cause.op:
        # With the bits that were dropped it is a rotation; with any others, half of a packed key.
        return any("right_shift" in op or "rshift" in op for op in _makers(run, origins))
    return run.name in integer_faults.MODULAR_OPS or integer_faults.scrambles(
        _multipliers(run), again=True
    )


def offset_of(run: Run) -> float | None:
    """The constant that the op takes off bytes."""
    if run.name == "sub" and run.dtypes == {torch.uint8}:
        return next(iter(run.numbers(["other"])), None)
    return None


def as_a_range_test(run: Run, offset: float | None) -> bool:
    """`(c - 48) < 10` tests both ends at once, because what lies below 48 wraps to the top."""
    if offset is None or min(run.numbers(["other"]), default=0) <= 0:
        return False
    return run.name in ("lt", "le") or (run.name in ("gt", "ge") and offset in FIRST_CHARACTERS)


def _makers(run: Run, origins: Origins) -> set[str]:
    makers = (maker for operand in run.operands for maker in origins.makers(operand))
    return {maker.name for maker in makers if maker.op}


def _sums_bytes(run: Run) -> bool:
    """Whoever asks for a sum of arbitrary bytes in a byte wants a checksum."""
    asks = run.name in ("sum", "cumsum") and run.bound.get("dtype") is torch.uint8
    return asks and ends(run.before(run.operands[0]))[1] > 127


def _rolls_over(run: Run, wrong: Tensor) -> bool:
    """Whether the differences that wrapped are steps like the others, as those of a counter are."""
    if run.name != "sub" or len(run.operands) != 2:
        return False
    steps, high = run.outputs[0].double().abs(), dtypes.span(run.outputs[0].dtype)[1]
    usual = high / 32 if wrong.all() else ends(steps[~wrong])[1]
    return ends(steps)[1] <= min(4 * usual, high / 2)


def _adds_words(run: Run, makers: set[str]) -> bool:
    """Sums of hashes overflow int64. So do a stand-in for infinity, times, and counts that grow."""
    if run.name not in ADDITIONS or run.outputs[0].dtype is not torch.int64:
        return False
    ranges = [ends(run.before(each)) for each in run.operands]
    constants = run.numbers(["other"])
    extremes = [*constants, *(end for pair in ranges for end in pair)]
    if dtypes.span(torch.int64)[1] in extremes:
        return False
    if min(extremes) < 0 or max(constants, default=0) > LARGE:
        return True
    low, high = ranges[-1]
    are_times = run.operands[-1].numel() > 2 and low > 0.9 * high
    return not (are_times or makers <= ADDITIONS)


def _saturates(run: Run) -> bool:
    """Whether each wrapped value gives way to the end of the range, as in `s[s < a] = 255`."""
    actual = run.outputs[0]
    return actual.dtype in dtypes.WRAPPING and all(
        true.shape == actual.shape
        and (true.isnan() | (true.clamp(*dtypes.span(actual.dtype)) == actual.double())).all()
        for true, _ in run.carried.values()
    )


def _has_coefficients(run: Run) -> bool:
    """Whether a factor holds large primes or random words, as a family of hashes does."""
    if run.name != "mul" or len(run.operands) != 2:
        return False
    factors = [run.before(each) for each in run.operands]
    return any(
        ends(each)[1] > LARGE
        or (
            each.numel() <= 8
            and all(integer_faults.scrambles([n], again=False) for n in each.flatten().tolist())
        )
        for each in factors
    )


def _multipliers(run: Run) -> list[int]:
    if run.name != "mul":
        return []
    factors = [run.bound["self"], run.bound["other"]]
    scalars = [run.before(f).item() for f in factors if isinstance(f, Tensor) and not f.dim()]
    is_scaling = len(scalars) == 1 and any(isinstance(f, Tensor) and f.dim() for f in factors)
    return [f for f in (scalars if is_scaling else factors) if isinstance(f, int)]
