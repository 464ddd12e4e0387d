"""A call that failed, in a form that can be run again on converted arguments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

POSITIONS = frozenset(
    {"index", "indices", "offsets", "offset2bag", "sorter", "lengths", "pivots", "LU_pivots"}
    | {"mask", "condition", "targets", "input_lengths", "target_lengths"}
)
"""Parameters that pick values, and hold none."""
_LABELLED = ("nll_loss", "cross_entropy", "multi_margin_loss", "multilabel_margin_loss")


class NoRoute(Exception):
    """There is no exact way round a missing kernel. The text says why."""


@dataclass(frozen=True)
class Task:
    op: Any
    name: str
    """`add`, for the in-place and foreach forms too."""
    arguments: Mapping[str, Any]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    numbers: frozenset[str]
    """The parameters where a Python number is a value, and not a size or a dimension."""
    is_pointwise: bool
    is_foreach: bool

    def run(self) -> Any:
        return self.op(**self.arguments)

    def picks(self, parameter: str) -> bool:
        if parameter == "target" and self.name.startswith(_LABELLED):
            return not self.arguments[parameter].is_floating_point()
        return parameter in POSITIONS or self.name == "one_hot"

    def leaves(self) -> Iterator[tuple[str, Any]]:
        for parameter, value in self.arguments.items():
            for leaf in leaves(value):
                yield parameter, leaf

    def tensors(self) -> list[Tensor]:
        return [leaf for _, leaf in self.leaves() if isinstance(leaf, Tensor)]

    def is_value(self, parameter: str, leaf: Any) -> bool:
        if isinstance(leaf, Tensor):
            return not self.picks(parameter)
        return parameter in self.numbers and isinstance(leaf, int | float)

    def operands(self) -> list[Any]:
        """The tensors and numbers whose values the op reads."""
        return [
            leaf
            for parameter, leaf in self.leaves()
            if self.is_value(parameter, leaf) and parameter not in self.outs
        ]

    def targets(self) -> list[Tensor]:
        return [
            leaf
            for name, leaf in self.leaves()
            if name in self.written and isinstance(leaf, Tensor)
        ]

    def mapped(self, change: Callable[[str, Any], Any]) -> Task:
        def visit(parameter: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(parameter, item) for item in value]
            return change(parameter, value)

        arguments = {name: visit(name, value) for name, value in self.arguments.items()}
        return dataclasses.replace(self, arguments=arguments)

    def recast(self, old: torch.dtype, new: torch.dtype) -> Task:
        """The same call with values of dtype `new` wherever it has, or asks for, `old`."""

        def change(parameter: str, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and not self.picks(parameter):
                # `out=` takes the result after it was rounded or wrapped in the operands' dtype.
                is_result = self.is_pointwise and parameter in self.outs
                follows = is_result and leaf.dtype != torch.bool and self.name != "frexp"
                return leaf.to(new, copy=follows) if leaf.dtype == old or follows else leaf
            return new if leaf is old else leaf

        return self.mapped(change)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def finish(task: Task, sent: Task, result: Any, bring: Callable[[int, Tensor], Tensor]) -> Any:
    """Turn the `result` of `sent` into that of `task`, and write to what `task` writes to.

    `bring` converts a result, given its position. Nothing is written if it refuses one.
    """
    results = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
    own = {id(copy): each for copy, each in zip(sent.targets(), task.targets(), strict=True)}
    positions = {id(each): 0 if task.is_foreach else n for n, each in enumerate(results)}
    brought = {
        id(each): bring(positions.get(id(each), 0), each)
        for each in (*results, *sent.targets())
        if own.get(id(each)) is not each
    }
    for key, target in own.items():
        if key in brought:
            if target.shape != brought[key].shape:
                target.resize_(brought[key].shape)
            target.copy_(brought[key])

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(rebuilt, value))
        return own.get(id(value), brought.get(id(value), value))

    return rebuilt(result)
