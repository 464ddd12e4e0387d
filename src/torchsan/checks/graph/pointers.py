"""The pointers of a compressed layout: where each row's (or column's) entries begin."""

import torch
from torch import Tensor

from torchsan.checks.graph.ids import malformed
from torchsan.core.fault import Fault
from torchsan.findings.words import counted


def in_order(pointers: Tensor, entries: int) -> Tensor:
    """The nearest pointers that start at 0, never decrease, and end at `entries`."""
    ordered = pointers.clamp(0, entries)
    ordered[..., 0] = 0
    ordered[..., -1] = entries
    return ordered.cummax(-1).values


def pointer_fault(pointers: Tensor, entries: int, line: str) -> Fault | None:
    """`line` is "row" or "column"."""
    if not pointers.numel() or torch.equal(pointers, in_order(pointers, entries)):
        return None
    lines = pointers.reshape(-1, pointers.shape[-1])
    pointers = lines[(lines != in_order(lines, entries)).any(1)][0]
    drops = (pointers.diff() < 0).nonzero()
    if pointers[0] != 0:
        value = int(pointers[0])
        fact = f"start at {value}, not at 0"
    elif len(drops):
        at = int(drops[0]) + 1
        value = int(pointers[at])
        fact = f"drop from {int(pointers[at - 1])} to {value} at position {at}"
    else:
        value = int(pointers[-1])
        fact = f"end at {value}, but there are {counted(entries, 'entry', 'entries')}"
    return malformed(
        f"the {line} pointers {fact}",
        f"the pointers are 0 and then the running total of each {line}'s entries: if these are "
        "counts, take their `cumsum`; if they start at 1, subtract 1",
        value=value,
        bound=entries,
    )


def expanded(pointers: Tensor) -> Tensor:
    """The row of each entry, for pointers of one matrix that are in order."""
    return torch.repeat_interleave(pointers.diff())
