"""Exact ways round a missing kernel: a wider dtype, a dense copy, or the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.kernel import integers, refusals
from torchsan.checks.kernel.gap import Gap, layout_of, locate
from torchsan.checks.kernel.task import NoRoute, Task, finish, leaves
from torchsan.findings import SanitizerError
from torchsan.findings.words import dtype_name

MOST_DENSE_VALUES = 1 << 27
_DEEPEST = 3

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_WITHOUT_INF = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.complex32, *_FLOAT8)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
INTEGERS = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, *_SIGNED)
_PARAMETERS = ("weight", "bias", "running_mean", "running_var", "q")
"""They may be float32 in an op whose result is not."""
_TIED_TO_THEIR_DTYPE = {
    "nextafter": "the next value in another dtype is another value",
    "hash_tensor": "the hash in another dtype is another number",
}
_UNIFORM = ("rand", "rand_like", "uniform")


@dataclass(frozen=True)
class Repair:
    result: Any
    means: str
    """Completes "it was computed ...", as `in float32` does."""
    carrier: torch.dtype | None = None
    """The dtype to cast to, if that is what the repair comes down to."""


Route = Callable[[Task, Gap, int], Repair]


def repair(task: Task, gap: Gap, depth: int = 0) -> Repair:
    """Compute `task` by the first route that works, or raise NoRoute and write nothing."""
    if task.op.is_view:
        raise NoRoute("the result is a view, and a converted copy would not share its memory")
    if task.is_foreach and len({each.dtype for each in task.targets()}) > 1:
        raise NoRoute("the op has already changed some of its tensors")
    reasons = []
    for route in _routes(gap) if depth < _DEEPEST else ():
        try:
            return route(task, gap, depth + 1)
        except NoRoute as reason:
            reasons.append(str(reason))
        except SanitizerError:
            raise
        except Exception as error:
            if not refusals.read(error):
                first_line = str(error).partition("\n")[0]
                raise NoRoute(f"by another route it fails too: {first_line}") from None
    if gap.kind == "backend":
        reasons.append("there is no other form of its tensors that the op takes")
    reasons.append(f"no dtype that holds every {dtype_name(gap.dtype)} value has this kernel")
    raise NoRoute(reasons[0])


def _routes(gap: Gap) -> list[Route]:
    if gap.layout in ("nested", "quantized") or gap.device == "meta":
        return []
    elsewhere: list[Route] = [_dense] if gap.layout else []
    elsewhere += [_on_cpu] if gap.device != "cpu" else []
    if gap.kind == "backend":
        return elsewhere
    if gap.kind == "mixture":
        return [_in_common_dtype]
    if gap.kind == "indices":
        return [_with_long_indices]
    if gap.dtype in NARROW_FLOATS:
        return [_in_float32, *elsewhere]
    if gap.dtype in INTEGERS:
        # The CPU's own kernel comes before any route through floats.
        return elsewhere[::-1] if gap.device != "cpu" else [_as_integers, *elsewhere]
    return elsewhere


def _attempt(task: Task, depth: int) -> Any:
    """Run a converted call, whose kernel may be missing in its turn."""
    try:
        return task.run()
    except Exception as error:
        if (refusal := refusals.read(error)) is None:
            raise
    return repair(task, locate(refusal, task.name, task.tensors()), depth).result


def _as_integers(task: Task, gap: Gap, depth: int) -> Repair:
    assert gap.dtype is not None
    _require_portable(task)
    result, carrier = integers.compute(task, gap.dtype)
    means = f"in {dtype_name(carrier)}" if carrier else "with Python's integers"
    first = next(leaves(result), None)
    if isinstance(first, Tensor) and first.is_floating_point():
        return Repair(result, f"{means}, and its result is {dtype_name(first.dtype)}", first.dtype)
    return Repair(result, means, carrier)


def _require_portable(task: Task) -> None:
    if task.name in _TIED_TO_THEIR_DTYPE:
        raise NoRoute(_TIED_TO_THEIR_DTYPE[task.name])


def _in_float32(task: Task, gap: Gap, depth: int) -> Repair:
    assert gap.dtype is not None
    _require_portable(task)
    if task.name in _UNIFORM:
        raise NoRoute("rounding a wider draw could reach the upper bound")
    real = gap.dtype.to_real()
    narrow = {torch.float32: real}
    sent = task
    if real == torch.float16:  # The other narrow floats have no complex dtype.
        narrow[torch.complex64] = torch.complex32
    for wide, dtype in sorted(narrow.items(), key=lambda pair: pair[1] == gap.dtype):
        sent = sent.recast(dtype, wide) if _mentions(task, dtype) else sent
    stays_wide = any(
        (leaf.dtype if isinstance(leaf, Tensor) and leaf.dim() else leaf) is wide
        for name, leaf in task.leaves()
        for wide in narrow
        if name not in (*_PARAMETERS, *task.outs)
    )

    def bring(position: int, result: Tensor) -> Tensor:
        if stays_wide or result.dtype not in narrow:
            return result
        if real in _WITHOUT_INF and not layout_of(result):
            _require_range(result, real)
        return result.to(narrow[result.dtype])

    carrier = torch.complex64 if gap.dtype.is_complex else torch.float32
    return Repair(finish(task, sent, sent.run(), bring), f"in {dtype_name(carrier)}", carrier)


def _mentions(task: Task, dtype: torch.dtype) -> bool:
    return any(getattr(leaf, "dtype", leaf) is dtype for _, leaf in task.leaves())


def _require_range(result: Tensor, dtype: torch.dtype) -> None:
    """A dtype without Inf would turn an overflow into its largest value, or into NaN."""
    limits = torch.finfo(dtype)
    beyond = result[result.abs() > limits.max * (1 + limits.eps / 4)]
    if beyond.numel():
        raise NoRoute(
            f"the result holds {beyond[0].item():g}, and {dtype_name(dtype)} ends at {limits.max:g}"
        )


def common_dtype(first: torch.dtype | None, second: torch.dtype | None) -> torch.dtype | None:
    """The narrowest dtype that holds every value of both."""
    if first is None or second is None:
        return None
    if first in INTEGERS and second in INTEGERS:
        ranges = [torch.iinfo(each) for each in (first, second) if each != torch.bool]
        holders = [
            each
            for each in INTEGERS[1:]
            if all(
                torch.iinfo(each).min <= r.min and r.max <= torch.iinfo(each).max for r in ranges
            )
        ]
        return min(holders, key=lambda each: each.itemsize, default=None)
    # As elsewhere in PyTorch, an integer takes the dtype of the float that it meets.
    floats = [each for each in (first, second) if each not in INTEGERS]
    wide = [each for each in floats if each not in _FLOAT8]
    return wide[0] if wide else floats[0] if len(floats) == 1 else torch.float32


def _in_common_dtype(task: Task, gap: Gap, depth: int) -> Repair:
    common = common_dtype(gap.dtype, gap.other)
    if common is None or gap.dtype is None or gap.other is None:
        raise NoRoute(f"no dtype holds both {dtype_name(gap.dtype)} and {dtype_name(gap.other)}")
    if not all(torch.can_cast(common, each.dtype) or task.outs for each in task.targets()):
        raise NoRoute(f"the result is {dtype_name(common)}, which the tensor cannot hold")
    sent = task.recast(gap.dtype, common).recast(gap.other, common)

    def bring(position: int, result: Tensor) -> Tensor:
        for target in task.targets():
            if target.dtype in _WITHOUT_INF:
                _require_range(result.float(), target.dtype)
        return result

    result = finish(task, sent, _attempt(sent, depth), bring)
    return Repair(result, f"in {dtype_name(common)}", common)


def _with_long_indices(task: Task, gap: Gap, depth: int) -> Repair:
    if gap.dtype not in INTEGERS[1:]:
        raise NoRoute(f"{dtype_name(gap.dtype)} values are not positions or class numbers")

    def send(parameter: str, leaf: Any) -> Any:
        if not (task.picks(parameter) and isinstance(leaf, Tensor) and leaf.dtype == gap.dtype):
            return leaf
        if leaf.dtype == torch.uint64 and bool((leaf.long() < 0).any()):
            raise NoRoute("an index is 2**63 or more")
        return leaf.long()

    return Repair(_attempt(task.mapped(send), depth), "with int64 indices", torch.int64)


def _dense(task: Task, gap: Gap, depth: int) -> Repair:
    if "softmax" in task.name:
        raise NoRoute("the entries that are left out could count as 0, or as -inf")
    if any(map(layout_of, task.targets())):
        raise NoRoute(f"the op writes into the {gap.layout} tensor")

    def send(parameter: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not layout_of(leaf):
            return leaf
        if leaf.numel() > MOST_DENSE_VALUES:
            raise NoRoute(
                f"a dense copy would hold {leaf.numel():,} values (the limit is "
                f"{MOST_DENSE_VALUES:,})"
            )
        return leaf.to_dense()

    return Repair(_attempt(task.mapped(send), depth), "on a dense copy")


def _on_cpu(task: Task, gap: Gap, depth: int) -> Repair:
    places = [getattr(leaf, "device", leaf) for _, leaf in task.leaves()]
    device = next(each for each in places if isinstance(each, torch.device) and each.type != "cpu")

    def send(parameter: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return leaf.cpu() if isinstance(leaf, Tensor) else leaf

    sent = task.mapped(send)
    result = finish(task, sent, _attempt(sent, depth), lambda _, each: each.to(device))
    return Repair(result, "on the CPU")
