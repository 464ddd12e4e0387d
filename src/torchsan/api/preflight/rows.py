"""From the bad elements of an op's operand back to the rows of the batch that they came from."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.index.offence import EachElement, counts_up
from torchsan.core import preconditions
from torchsan.core.rules import Call


def bad_rows(call: Call, batch: Any, size: int | None) -> list[int]:
    """The rows, of `size` if that is known, that make `call` fail. Empty if there is no telling."""
    precondition = preconditions.table().get(call.op)
    rules = precondition.rules(*call.args, **call.kwargs) if precondition else ()
    rule = next((rule for rule in rules if not rule.holds()), None)
    if not isinstance(rule, EachElement):
        return []
    values, offenders = rule.subject.cpu(), rule.offenders(rule.subject).cpu()
    graph_of_node = getattr(batch, "batch", None)
    if isinstance(graph_of_node, Tensor) and offenders.shape[:1] == graph_of_node.shape:
        return graph_of_node.cpu()[_rows(offenders)].unique().tolist()
    size, tables = _tables(batch, size)
    if size <= 1:
        return [0] * size
    is_batch_data = any(torch.equal(table.double(), values.double()) for _, table in tables)
    if not is_batch_data and not values.is_floating_point() and counts_up(values):
        return long_rows(batch, size, len(values[~offenders].unique()), len(values.unique()))
    if offenders.shape[:1] == (size,):
        return _rows(offenders)
    # The operand was flattened, shifted or filtered: look for its bad values in the batch.
    hits = [torch.isin(table.double(), values[offenders].double()) for _, table in tables]
    if exact := [hit for hit in hits if hit.sum() == offenders.sum()]:
        return _rows(exact[0])
    if offenders.shape[1:2] == (size,):
        return _rows(offenders.transpose(0, 1))
    if offenders.dim() == 1 and len(offenders) % size == 0:
        rows = _rows(offenders.view(size, -1))
        if any(set(rows) <= set(_rows(hit)) for hit in hits):
            return rows
    return []


def _rows(marks: Tensor) -> list[int]:
    return marks.reshape(len(marks), -1).any(1).nonzero().flatten().tolist()


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, name)


def _tables(batch: Any, size: int | None) -> tuple[int, list[tuple[str, Tensor]]]:
    """The number of rows, and the batch's tensors by name with the rows along dimension 0."""
    named = [(name, tensor.cpu()) for name, tensor in _tensors(batch) if tensor.dim()]
    rows = size or statistics.mode([len(tensor) for _, tensor in named] or [0])
    return rows, [
        (name, tensor if len(tensor) == rows else tensor.transpose(0, 1))
        for name, tensor in named
        if rows in tensor.shape[:2]
    ]


def long_rows(batch: Any, size: int | None, limit: int, length: int) -> list[int]:
    """The rows with more than `limit` tokens, if the batch is padded to `length`."""
    _, tables = _tables(batch, size)
    # A model that predicts the next token sees one token less than the batch has.
    fitting = [
        (table.shape[1] - length, "attention_mask" not in name, number)
        for number, (name, table) in enumerate(tables)
        if table.dim() > 1 and table.shape[1] - length in (0, 1)
    ]
    if not fitting:
        return []
    unseen, is_data, number = min(fitting)
    table = tables[number][1]
    lengths = _unpadded_lengths(table) if is_data else table.count_nonzero(1)
    return _rows(lengths - unseen > limit)


def _unpadded_lengths(table: Tensor) -> Tensor:
    """The padding is the value of which a row has the longest run at its start or its end."""
    table = table.reshape(*table.shape[:2], -1)
    sides = table, table.flip(1)
    runs = torch.stack([_leading(side, side[:, :1]) for side in sides])
    side, row = divmod(int(runs.argmax()), len(table))
    padding = _leading(sides[side], sides[side][row, 0]) if runs.max() > 1 else 0 * runs[0]
    return table.shape[1] - padding


def _leading(table: Tensor, value: Tensor) -> Tensor:
    return (table == value).all(-1).cumprod(1).sum(1)
