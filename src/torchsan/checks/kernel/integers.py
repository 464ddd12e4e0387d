"""Integer and bool ops without a kernel. No value passes through a float that cannot hold it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.kernel import refusals
from torchsan.checks.kernel.task import NoRoute, Task, finish, leaves
from torchsan.findings.words import dtype_name

_TOP_BIT = 1 << 63


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SUMS = _names(
    "add mul sum nansum prod cumsum cumprod trace mm bmm mv dot vdot addmm addmv addr addbmm "
    "baddbmm addcmul convolution col2im _trilinear index_add scatter_add _sparse_addmm "
    "_sparse_sparse_matmul _sparse_mm_reduce_impl segment_reduce _embedding_bag "
    "_embedding_bag_forward_only"
)
"""Sums of products. For bool they are `or` and `and`, as in NumPy."""
_WRAPPING = _SUMS | _names(
    "sub rsub neg pow lcm linalg_cross bitwise_not bitwise_and bitwise_or bitwise_xor "
    "bitwise_left_shift __lshift_ __ilshift_ arange index_put _index_put_impl put scatter "
    "_unsafe_masked_index_put_accumulate"
)
"""Their low bits depend on their operands' low bits only."""
_MOVING = _names(
    "flip gather take index index_select index_copy index_fill masked_fill masked_select "
    "masked_scatter tril triu where nonzero count_nonzero logical_and logical_or logical_xor "
    "logical_not pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d _unsafe_masked_index "
    "isin eq ne _to_sparse repeat_interleave"
)
"""They only move values, or test them for equality."""
_ORDERING = _names(
    "lt le gt ge max min amax amin aminmax argmax argmin maximum minimum fmax fmin clamp clamp_min "
    "clamp_max hardtanh threshold sort topk kthvalue median nanmedian mode cummax cummin "
    "searchsorted bucketize _unique2 unique_dim unique_consecutive"
)
_COUNTING = _names(
    "sum nansum prod cumsum cumprod trace argmax argmin nonzero count_nonzero searchsorted "
    "bucketize bincount"
)
"""Their result is int64 for every integer dtype."""
_WHOLE = _SUMS | _names(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d max_pool2d_with_indices "
    "max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d "
    "im2col round frac hardshrink bernoulli"
)
"""They give whole numbers for whole numbers, but may have kernels for floats only."""
_AVERAGING = _names("avg_pool2d avg_pool3d")
"""Their int64 kernel drops the fraction."""
_SCORING = _names("_softmax _log_softmax log_sigmoid_forward logaddexp")
"""Functions such as `softmin` prepare their operand in its own dtype."""
_ON_PYTHON_INTEGERS: dict[str, Callable[..., int]] = {
    "div": operator.floordiv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": operator.mod,
    "bitwise_right_shift": operator.rshift,
    "__rshift_": operator.rshift,
    "__irshift_": operator.rshift,
    "abs": abs,
    "relu": abs,
    "sign": bool,
    "sgn": bool,
    "gcd": math.gcd,
    "lcm": math.lcm,
    "pow": lambda base, exponent: pow(base, exponent, 2 * _TOP_BIT),
}
"""For values from 0 up, where int64 would take the top bit for a sign."""


def compute(task: Task, dtype: torch.dtype) -> tuple[Any, torch.dtype | None]:
    """The result of `task`, and the dtype that it was computed in; None for Python's integers."""
    if task.op.namespace != "aten":
        raise NoRoute("what an op from outside PyTorch does with integers is not known")
    if task.name in _SCORING and not dtype.is_signed:
        raise NoRoute(f"{dtype_name(dtype)} cannot hold a score that was negated or masked")
    has_top_bit = dtype == torch.uint64 and any(map(_has_top_bit, task.operands()))
    # The lcm of two small values can reach the top bit.
    if task.name in _ON_PYTHON_INTEGERS and (has_top_bit or task.name == "lcm"):
        return _with_python(task, dtype), None
    if has_top_bit and task.name not in _WRAPPING | _MOVING | _ORDERING:
        raise NoRoute("no other dtype holds its values from 2**63 up")
    if dtype != torch.int64 and task.name not in _AVERAGING:
        try:
            return _with_int64(task, dtype, has_top_bit), torch.int64
        except Exception as error:
            if not refusals.read(error):
                raise
    return _with_float64(task, dtype), torch.float64


def _stored(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _has_top_bit(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return value >= _TOP_BIT
    return value.dtype == torch.uint64 and bool((_stored(value.to(torch.int64)) < 0).any())


def _require_unsigned(task: Task) -> None:
    for each in task.operands():
        is_signed = not isinstance(each, Tensor) or each.dtype.is_signed
        if is_signed and bool((each < 0).any() if isinstance(each, Tensor) else each < 0):
            raise NoRoute("no dtype holds both a negative value and those from 2**63 up")


def _with_int64(task: Task, dtype: torch.dtype, has_top_bit: bool) -> Any:
    # Taking 2**63 off each value keeps the order of uint64. For other ops the bits are enough.
    shifted = has_top_bit and task.name in _ORDERING

    def send(parameter: str, leaf: Any) -> Any:
        if not task.is_value(parameter, leaf) or parameter in task.outs:
            return leaf
        if isinstance(leaf, Tensor):
            return leaf.to(torch.int64) ^ -_TOP_BIT if shifted else leaf
        if shifted:
            return leaf - _TOP_BIT
        return leaf - 2 * _TOP_BIT if leaf >= _TOP_BIT else leaf

    is_asked_for = task.arguments.get("dtype") == dtype or bool(task.written)
    counts = task.name in _COUNTING and not is_asked_for

    def bring(position: int, result: Tensor) -> Tensor:
        if result.dtype != torch.int64 or counts or (position and task.name != "aminmax"):
            return result
        if any(isinstance(each, float) and each % 1 for each in task.operands()):
            raise NoRoute(f"an argument has a fraction, which {dtype_name(dtype)} would drop")
        if has_top_bit:
            return (result ^ -_TOP_BIT if shifted else result).to(dtype)
        return _narrowed(task, result, dtype)

    if shifted:
        _require_unsigned(task)
    sent = task.recast(dtype, torch.int64).mapped(send)
    return finish(task, sent, sent.run(), bring)


def _narrowed(task: Task, result: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = result.to(dtype)
    if task.name not in (_SUMS if dtype == torch.bool else _WRAPPING):
        values = _stored(result)
        is_lost = _stored(narrow).to(torch.int64) != values
        lost = values[is_lost if dtype.is_signed else is_lost | (values < 0)]
        if lost.numel():
            raise NoRoute(f"the result holds {int(lost[0])}, which {dtype_name(dtype)} cannot")
    return narrow


def _with_python(task: Task, dtype: torch.dtype) -> Any:
    if task.is_foreach:
        raise NoRoute("no other dtype holds its values from 2**63 up")
    _require_unsigned(task)
    function, operands = _ON_PYTHON_INTEGERS[task.name], task.operands()
    shape = torch.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Tensor)))
    columns = [
        each.expand(shape).flatten().tolist()
        if isinstance(each, Tensor)
        else [each] * shape.numel()
        for each in operands
    ]
    values = [function(*row) % (2 * _TOP_BIT) for row in zip(*columns, strict=True)]
    exact = torch.tensor(values, dtype=torch.uint64, device="cpu").view(shape)
    result = exact.to(task.tensors()[0].device, dtype)
    for target in task.targets():
        return (target if target.shape == shape else target.resize_(shape)).copy_(result)
    return result


def _with_float64(task: Task, dtype: torch.dtype) -> Any:
    """A result with fractions gets the default float dtype, as that of `torch.sigmoid` does."""
    fractions = NoRoute(f"the result has fractions, which {dtype_name(dtype)} would drop")
    is_whole = task.name in _WHOLE
    # `rand_like(ids)` asks for the dtype of `ids`.
    is_asked_for = (
        task.arguments.get("dtype") == dtype or torch.Tag.nondeterministic_seeded in task.op.tags
    )
    if not is_whole and (is_asked_for or any(each.dtype == dtype for each in task.targets())):
        raise fractions
    tensors = [each for each in task.operands() if isinstance(each, Tensor)]
    floats = [each.dtype for each in tensors if each.is_floating_point()]
    real = floats[0] if floats else torch.get_default_dtype()
    sent = task.recast(dtype, torch.float64).recast(real, torch.float64)
    integers = [each.double() for each in tensors if each.dtype == dtype]
    _require_exact(integers, torch.float64 if is_whole else real)
    if task.name in _SUMS:
        # No partial sum is larger than the sum of the terms' sizes.
        sizes = sent.mapped(lambda name, leaf: abs(leaf) if sent.is_value(name, leaf) else leaf)
        _require_exact([next(leaves(sizes.run()))], torch.float64)

    def bring(position: int, result: Tensor) -> Tensor:
        if result.dtype == torch.complex128:
            return result.to(torch.promote_types(real, torch.complex64))
        if result.dtype != torch.float64:
            return result
        if not is_whole:
            return result.to(real)
        if bool(_stored(result).frac().any()):
            raise fractions
        return _narrowed(task, result.long(), dtype)

    return finish(task, sent, sent.run(), bring)


def _require_exact(tensors: list[Tensor], dtype: torch.dtype) -> None:
    bits = 1 - int(math.log2(torch.finfo(dtype).eps))
    if any(bool((_stored(each).abs() >= 2**bits).any()) for each in tensors):
        raise NoRoute(
            f"only floats have this kernel, and {dtype_name(dtype)} does not hold all integers "
            f"from 2**{bits} up"
        )
