"""The kernels that the CPU has and CUDA lacks, from the generated tables in `cuda/`."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchsan.checks.kernel import faults, refusals
from torchsan.checks.kernel.gap import layout_of, locate
from torchsan.core.fault import Fault
from torchsan.findings import Remark
from torchsan.findings.words import cast_call, dtype_name

TABLES = Path(__file__).with_name("cuda")


@dataclass(frozen=True)
class Table:
    torch: str
    """The version that it was made from."""
    ops: Mapping[str, Mapping[str, Sequence[str]]]
    """For each op, the dtypes that CUDA `lacks`, and those that it `has`."""


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


@functools.cache
def _tables() -> list[Table]:
    found = (Table(**json.loads(file.read_bytes())) for file in TABLES.glob("*.json"))
    return sorted(found, key=lambda each: release(each.torch))


def table() -> Table:
    """That of the installed release, or else of the nearest one."""
    here = release(torch.__version__)
    return next((each for each in _tables() if release(each.torch) >= here), _tables()[-1])


def releases_since_table() -> int:
    """Above 0 if the installed torch is a later release than the table's, below 0 if earlier."""
    here, there = release(torch.__version__), release(table().torch)
    return (here > there) - (here < there)


def computed_in(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """The dtype of the kernel that these operands of a dense CPU op select."""
    if not tensors or not all(each.is_cpu and not layout_of(each) for each in tensors):
        return None
    floats = (each for each in tensors if each.is_floating_point() or each.is_complex())
    return next(floats, tensors[0]).dtype


def check(name: str, tensors: Sequence[Tensor]) -> Fault | None:
    row, dtype = table().ops[name], computed_in(tensors)
    if dtype is None or dtype_name(dtype) not in row["lacks"]:
        return None
    function = locate(refusals.Refusal("dtype"), name, tensors).function
    working = [getattr(torch, each) for each in row["has"]]
    # Releases add kernels, and seldom take one away.
    is_later = releases_since_table() > 0
    lacks = f"in torch {table().torch} it had" if is_later else "has"
    return Fault(
        code="missing-on-target",
        severity="note" if is_later else "warning",
        message=f"`{function}` ran here, but {lacks} no kernel for {dtype_name(dtype)} on CUDA",
        hint=f"if these tensors will be on the GPU, {_edit(dtype, working)}",
        label=f"the tensor is {dtype_name(dtype)}",
        details={"dtype": dtype_name(dtype), "device": "cuda", "working_dtypes": list(row["has"])},
        remarks=(
            *faults.kernels_remark(working),
            Remark("source", f"the op tests of torch {table().torch}"),
        ),
    )


def _edit(dtype: torch.dtype, working: Sequence[torch.dtype]) -> str:
    via_cpu = "run the op on the CPU: `op(x.cpu()).to(x.device)`"
    if dtype.is_floating_point and torch.float32 in working:
        return f"compute it in float32: `op(x.float()).{cast_call(dtype)}`"
    if not dtype.is_floating_point and not dtype.is_complex and torch.float64 in working:
        return (
            f"write `op(x.double()).{cast_call(dtype)}`, which is exact for values and sums "
            f"below 2**53, or {via_cpu}"
        )
    return via_cpu
