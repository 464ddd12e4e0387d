"""A reproducer before it is text: named inputs, the faulty lines, and a check of them."""

from __future__ import annotations

import dataclasses
import math
import re
import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchsan._compat.tensors import unexpanded

MOST_INLINE = 64
"""A tensor with more values goes into the safetensors file."""
WIDTH = 100
_IMPLIED_DTYPE = {float: torch.float32, int: torch.int64, bool: torch.bool}
_TO_LAYOUT = {
    torch.strided: "",
    torch.sparse_coo: ".to_sparse()",
    torch.sparse_csr: ".to_sparse_csr()",
    torch.sparse_csc: ".to_sparse_csc()",
    torch.sparse_bsr: ".to_sparse_bsr((1, 1))",
    torch.sparse_bsc: ".to_sparse_bsc((1, 1))",
}


@dataclass(frozen=True, eq=False)
class Input:
    values: Tensor
    """Dense, and on the CPU."""
    device: str = "cpu"
    requires_grad: bool = False
    layout: torch.layout = torch.strided
    is_users: bool = True
    """False once its values have been replaced by a constant."""

    @cached_property
    def constant(self) -> Any:
        """The value of every element, if they are all alike."""
        distinct = unexpanded(self.values)
        if not distinct.numel():
            return 0
        first = distinct[(0,) * distinct.dim()]
        return first.item() if distinct.numel() == 1 or bool((distinct == first).all()) else None

    @property
    def stored(self) -> int:
        """How many values the script or its file has to hold."""
        if self.constant is not None:
            return min(1, self.values.numel())
        return unexpanded(self.values).numel()

    @property
    def in_file(self) -> bool:
        return self.stored > MOST_INLINE

    def expression(self, name: str) -> str:
        values, distinct = self.values, unexpanded(self.values)
        shape, dtype = tuple(values.shape), values.dtype
        if self.constant is not None and (values.numel() != 1 or not self.is_users):
            text = _filled(shape, self.constant, dtype)
        else:
            text = f'tensors["{name}"]' if self.in_file else _inline(distinct)
            if not distinct.is_contiguous():
                room = f"{tuple(distinct.shape)}, {distinct.stride()}, dtype={dtype}"
                text = f"torch.empty_strided({room}).copy_({text})"
            if distinct.shape != values.shape:
                text += f".expand{shape}"
        text += _TO_LAYOUT[self.layout] + (f".to({self.device!r})" * (self.device != "cpu"))
        return text + ".requires_grad_()" * self.requires_grad


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Input]
    body: tuple[str, ...]
    check: tuple[str, ...] = ()
    """Ends in an assertion that fails. Empty where the body raises by itself."""
    assumption: tuple[str, ...] = ()
    """An assertion that fails before the body, where it is not safe to run that."""
    imports: tuple[str, ...] = ()
    keeps_sizes: bool = False
    """Its fault lies in its shapes, and a cut could add a second one behind the first."""

    def having(self, **inputs: Input) -> Program:
        return dataclasses.replace(self, inputs={**self.inputs, **inputs})

    def without_unused_inputs(self) -> Program:
        words = set(re.findall(r"\w+", " ".join(self.body)))
        used = {name: each for name, each in self.inputs.items() if name in words}
        return dataclasses.replace(self, inputs=used)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Fresh copies of what goes into the file."""
        return {
            name: unexpanded(each.values).clone(memory_format=torch.contiguous_format)
            for name, each in self.inputs.items()
            if each.in_file
        }

    @property
    def header(self) -> list[str]:
        functional = any("F." in line for line in (*self.body, *self.check))
        return ["import torch", *["import torch.nn.functional as F"] * functional, *self.imports]

    @property
    def set_up(self) -> list[str]:
        return [_wrapped(f"{name} = {each.expression(name)}") for name, each in self.inputs.items()]

    def source(self) -> str:
        header, set_up = self.header, self.set_up
        if any(each.in_file for each in self.inputs.values()):
            header = ["from pathlib import Path", "", *header]
            header.append("from safetensors.torch import load_file")
            set_up.insert(0, 'tensors = load_file(Path(__file__).with_suffix(".safetensors"))')
        paragraphs = (header, set_up, [*self.assumption, *self.body, *self.check])
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def literal(value: Any, dtype: torch.dtype = torch.float64) -> str:
    """Python source for an op's argument. A float gets the fewest digits that `dtype` needs."""
    match value:
        case list() | tuple():
            return f"[{', '.join(literal(item, dtype) for item in value)}]"
        case complex():
            return f"complex({literal(value.real)}, {literal(value.imag)})"
        case float() if not math.isfinite(value):
            return str(value).replace("nan", "torch.nan").replace("inf", "torch.inf")
        case float() if dtype != torch.float64 and not value.is_integer():
            shorter = [float(f"{value:.{digits}g}") for digits in range(1, 18)]
            return repr(shorter[torch.tensor(shorter, dtype=dtype).tolist().index(value)])
        case torch.device():
            return repr(str(value))
    return repr(value)


def _dtype_argument(dtype: torch.dtype, sample: Any) -> str:
    return "" if _IMPLIED_DTYPE.get(type(sample)) == dtype else f", dtype={dtype}"


def _inline(values: Tensor) -> str:
    sample = values[(0,) * values.dim()].item()
    numbers = literal(values.tolist(), values.dtype)
    return f"torch.tensor({numbers}{_dtype_argument(values.dtype, sample)})"


def _filled(shape: tuple[int, ...], value: Any, dtype: torch.dtype) -> str:
    if value in (0, 1) and not str(value).startswith("-"):
        sizes = ", ".join(map(str, shape)) or "()"
        return f"torch.{'ones' if value else 'zeros'}({sizes}{_dtype_argument(dtype, 0.0)})"
    return f"torch.full({shape}, {literal(value, dtype)}{_dtype_argument(dtype, value)})"


def _wrapped(line: str) -> str:
    """After the `=`, every space of an input's line lies inside brackets."""
    how: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    name, _, expression = line.partition(" = ")
    return textwrap.fill(
        expression, WIDTH, initial_indent=f"{name} = ", subsequent_indent="    ", **how
    )
