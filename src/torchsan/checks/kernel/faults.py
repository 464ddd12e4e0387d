"""What is said of a missing kernel."""

from collections.abc import Sequence

import torch

from torchsan.checks.kernel.gap import Gap
from torchsan.checks.kernel.routes import INTEGERS, NARROW_FLOATS, Repair, common_dtype
from torchsan.core.fault import Fault
from torchsan.findings import Remark
from torchsan.findings.words import cast_call, dtype_name

CODE = "missing-kernel"
_LAYOUT_HELP = {
    "quantized": "give the op floats, `x.dequantize()`, or use its form in `torch.ao.nn.quantized`",
    "nested": "run the op on each part, `x.unbind()`, or on `x.to_padded_tensor(0)` with a mask",
    "mkldnn": "give the op a dense tensor: `x.to_dense()`",
}


def missing(gap: Gap, working: Sequence[torch.dtype], remarks: Sequence[Remark] = ()) -> Fault:
    return Fault(
        code=CODE,
        message=statement(gap),
        hint=_edit(gap, _best(gap, working)),
        label=_label(gap),
        details=details(gap, working),
        remarks=(*kernels_remark(working), *remarks),
    )


def repaired(gap: Gap, repair: Repair) -> Fault:
    return Fault(
        code=CODE,
        severity="note",
        message=f"{statement(gap)}, so it was computed {repair.means}",
        hint="to do without `--fix`, " + _edit_of(gap, repair),
        label="repaired",
        details={**details(gap, ()), "repair": repair.means},
    )


def statement(gap: Gap) -> str:
    function = f"`{gap.function}`" if gap.function else "this op"
    place = "the CPU" if gap.device == "cpu" else f"the {gap.device} device"
    dtype = dtype_name(gap.dtype) if gap.dtype else None
    if gap.kind == "numpy":
        return f"a {dtype} tensor cannot go to NumPy, which has no such dtype"
    if gap.kind == "mixture":
        return f"{function} has no kernel for {dtype} together with {dtype_name(gap.other)}"
    if gap.kind == "indices":
        return f"{function} has no kernel for indices or labels of {dtype or 'this dtype'}"
    if gap.kind == "backend" and not gap.layout:
        return f"{function} has no kernel on {place}, for any dtype"
    if gap.kind == "backend":
        return f"{function} has no kernel for {gap.layout} tensors on {place}"
    subject = " ".join(filter(None, (gap.layout, dtype))) or "this dtype"
    return f"{function} has no kernel for {subject} on {place}"


def details(gap: Gap, working: Sequence[torch.dtype]) -> dict[str, object]:
    return {
        "dtype": gap.dtype and dtype_name(gap.dtype),
        "device": gap.device,
        "layout": gap.layout or "strided",
        **({"other_dtype": dtype_name(gap.other)} if gap.other else {}),
        **({"working_dtypes": list(map(dtype_name, working))} if working else {}),
    }


def kernels_remark(working: Sequence[torch.dtype]) -> tuple[Remark, ...]:
    return (Remark("kernels", "it runs in " + ", ".join(map(dtype_name, working))),) * bool(working)


def _label(gap: Gap) -> str:
    words = [gap.layout, dtype_name(gap.dtype) if gap.dtype else None]
    return f"the tensor is {' '.join(filter(None, words))}" if any(words) else ""


def _best(gap: Gap, working: Sequence[torch.dtype]) -> torch.dtype | None:
    """The dtype to cast to: the nearest one that works, or is likely to."""
    if gap.dtype in INTEGERS:
        order = [torch.int64, torch.float32]
    elif gap.dtype is not None and gap.dtype.is_complex:
        order = [torch.complex64, torch.float32]
    else:
        order = [torch.float32, torch.int64]
    usable = [each for each in (*order, *working) if each in working or not working]
    return next((each for each in usable if each != gap.dtype), None)


def _edit_of(gap: Gap, repair: Repair) -> str:
    if repair.carrier is None and gap.kind == "dtype":
        return {
            "on a dense copy": "give the op a dense tensor: `x.to_dense()`",
            "on the CPU": _VIA_CPU,
        }.get(repair.means, _VIA_NUMPY)
    if gap.dtype in INTEGERS and repair.means == "in float64":
        return f"write `op(x.double()).{cast_call(gap.dtype)}`, which is exact below 2**53"
    return _edit(gap, repair.carrier)


_VIA_CPU = "run the op on the CPU and move the result back: `op(x.cpu()).to(x.device)`"
_VIA_NUMPY = "compute it in NumPy, which has these kernels: `torch.from_numpy(op(x.numpy()))`"


def _edit(gap: Gap, to: torch.dtype | None) -> str:
    if gap.kind == "backend":
        return _backend_edit(gap)
    if gap.kind == "numpy":
        return f"widen it first, which loses nothing: `x.{cast_call(to)}.numpy()`"
    if gap.kind == "indices":
        return "convert the indices or labels: `ids.long()`"
    if gap.kind == "mixture":
        common = common_dtype(gap.dtype, gap.other) or torch.int64
        return f"cast both operands to one dtype: `x.{cast_call(common)}`"
    if gap.dtype is None or to is None:
        return "give the op float32 tensors: `x.float()`"
    there_and_back = f"`op(x.{cast_call(to)}).{cast_call(gap.dtype)}`"
    if gap.dtype in INTEGERS and to.is_floating_point and gap.device != "cpu":
        floats = f"give the op `x.{cast_call(to)}`"
        return f"if the result is meant to be floats, {floats}; if not, {_VIA_CPU}"
    if gap.dtype in INTEGERS and to.is_floating_point:
        return f"give the op floats: `x.{cast_call(to)}`"
    if gap.dtype == torch.uint64:
        return f"if the values are below 2**63, write {there_and_back}; if not, {_VIA_NUMPY}"
    if gap.dtype.is_complex and not to.is_complex:
        return "the op takes real numbers: give it `x.abs()` or `x.real`"
    if gap.dtype.is_floating_point and to in INTEGERS:
        return "the op takes integers: give it `x.long()`, or `x.bool()` for a mask"
    if gap.dtype in NARROW_FLOATS and (gap.function or "").startswith(("fft", "stft", "polar")):
        return f"give the op `x.{cast_call(to)}`, and cast back once the values are real again"
    return f"compute it in {dtype_name(to)} and cast the result back: {there_and_back}"


def _backend_edit(gap: Gap) -> str:
    if gap.layout:
        return _LAYOUT_HELP.get(
            gap.layout,
            "give the op a dense tensor, `x.to_dense()`; if only the stored entries count, give "
            f"it `x.{'coalesce().' * (gap.layout == 'sparse_coo')}values()`",
        )
    if gap.device == "meta":
        return (
            "a meta tensor has no values: load the weights, or call `module.to_empty(device=...)`"
        )
    if gap.device == "cpu":
        return (
            "move the tensors to a device that has the op, or install a build with its CPU kernel"
        )
    return _VIA_CPU
