"""Makes a program's inputs smaller and plainer, for as long as it keeps the same fault.

Every candidate has fewer elements, or as many and less of the user's data, so the passes end.
"""

import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchsan._compat.tensors import unexpanded
from torchsan.repro.program import Program

Axis = tuple[str, int]
"""An input's name, and one of its dimensions."""
MOST_PIECES = 16


def shrink(program: Program, same_fault: Callable[[Program], bool], seconds: float) -> Program:
    deadline = time.monotonic() + seconds
    improved = True
    while improved:
        improved = False
        for candidates in (_fill_with_constants, _cut_axes, _forget_strides, _round_digits):
            while better := _first(candidates(program), same_fault, deadline):
                program, improved = better, True
    return program


def _first(
    candidates: Iterator[Program], same_fault: Callable[[Program], bool], deadline: float
) -> Program | None:
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, candidates)
    return next(filter(same_fault, in_time), None)


def _with_values(program: Program, name: str, values: Tensor, **changes: bool) -> Program:
    changed = dataclasses.replace(program.inputs[name], values=values, **changes)  # type: ignore[arg-type]
    return program.having(**{name: changed})


def _fill_with_constants(program: Program) -> Iterator[Program]:
    for name, each in program.inputs.items():
        constants = (1, 2) if name.endswith("lengths") else (0, 1)  # A length of 0 would mislead.
        for constant in constants if each.is_users else ():
            filled = torch.tensor(constant).to(each.values.dtype).expand(each.values.shape)
            yield _with_values(program, name, filled, is_users=False)


def _cut_axes(program: Program) -> Iterator[Program]:
    """Axes of one length may have to stay equal (a batch, say), so they are cut together too."""
    by_length: dict[int, list[Axis]] = defaultdict(list)
    for name, each in () if program.keeps_sizes else program.inputs.items():
        for dim, length in enumerate(each.values.shape):
            by_length[length].append((name, dim))
    groups = [
        (length, group)
        for length, axes in by_length.items()
        if length > 1
        for size in sorted({len(axes), len(axes) - 1, 2, 1} - {0}, reverse=True)
        for group in itertools.combinations(axes, size)
    ]
    for parts in (_halves, _all_but_a_piece):
        for length, group in groups:
            alike = all(program.inputs[name].constant is not None for name, _ in group)
            for part in parts(length, alike):
                yield _cut(program, group, part)


def _halves(length: int, alike: bool) -> Iterator[Sequence[range]]:
    half = length // 2
    yield from ([range(size)] for size in sorted({1, half}))
    if not alike:
        yield [range(half, length)]


def _all_but_a_piece(length: int, alike: bool) -> Iterator[Sequence[range]]:
    for size in sorted({-(-length // pieces) for pieces in (4, MOST_PIECES)}, reverse=True):
        for start in range(0, size if alike else length, size) if length > 2 else ():
            yield [range(start), range(min(start + size, length), length)]


def _cut(program: Program, group: Sequence[Axis], kept: Sequence[range]) -> Program:
    for name, dim in group:
        values = program.inputs[name].values
        if len(kept) == 1 or not values.stride(dim):
            values = values.narrow(dim, kept[0].start, sum(map(len, kept)))
        else:
            values = torch.cat([values.narrow(dim, part.start, len(part)) for part in kept], dim)
        program = _with_values(program, name, values)
    return program


def _forget_strides(program: Program) -> Iterator[Program]:
    for name, each in program.inputs.items():
        if each.constant is None and not each.values.is_contiguous():
            yield _with_values(program, name, each.values.contiguous())


def _round_digits(program: Program) -> Iterator[Program]:
    for name, each in program.inputs.items():
        if each.in_file or not each.is_users or not each.values.is_floating_point():
            continue
        distinct = unexpanded(each.values)
        numbers = distinct.flatten().tolist()
        for digits in (2, 4):
            rounded = torch.tensor(
                [float(f"{n:.{digits}g}") for n in numbers], dtype=distinct.dtype
            )
            if str(rounded.tolist()) == str(numbers):  # As text, since nan != nan.
                break
            yield _with_values(program, name, rounded.view(distinct.shape).expand_as(each.values))
