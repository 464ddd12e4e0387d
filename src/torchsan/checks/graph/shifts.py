"""What batching added to an attribute, judged by the tensor that the attribute then indexes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan.core.fault import Fault
from torchsan.findings.words import counted


@dataclass(frozen=True)
class Shifted:
    """Values of a batched attribute. The three tensors have one shape."""

    name: str
    values: Tensor
    shifts: Tensor
    graphs: Tensor
    """Which graph each value came from."""


def misplaced_fault(attribute: Shifted, rows: str, starts: Sequence[int]) -> Fault | None:
    """The attribute indexes `rows`, of which each graph has its own, beginning at `starts`."""
    bounds = torch.tensor(starts, device=attribute.values.device)
    due = bounds[attribute.graphs]
    wrong = attribute.shifts != due
    if not wrong.any() or not _fits(attribute, bounds).all():
        return None
    graph, shift, own = _first(attribute, wrong)
    did = f"shifted by {shift}" if shift else "not shifted"
    fix = (
        "define `__inc__` in a subclass of `Data`, "
        f'to return the graph\'s number of {rows} for "{attribute.name}"'
    )
    if not attribute.shifts.any() and rows == "nodes":
        fix = (
            f"name it `{attribute.name}_index` (with the graphs along its last dimension), or {fix}"
        )
    return _fault(
        attribute,
        wrong,
        f"`{attribute.name}` is used to index the batch's {rows}, but was {did} in batching: "
        f"{own} in graph {graph} should have become {own + starts[graph]}",
        fix,
        starts[-1],
    )


def needless_fault(attribute: Shifted, node_starts: Sequence[int], is_table: bool) -> Fault | None:
    """The attribute was shifted for its name alone, and indexes nothing that was batched."""
    bounds = torch.tensor(node_starts, device=attribute.values.device)
    wrong = attribute.shifts != 0
    if not wrong.any() or (not is_table and _fits(attribute, bounds).all()):
        return None
    graph, shift, own = _first(attribute, wrong)
    return _fault(
        attribute,
        wrong,
        f"`{attribute.name}` does not hold node ids, but batching shifted it as if it did: "
        f"{own} in graph {graph} became {own + shift}",
        "PyG shifts each attribute that has `index` in its name: rename it, or define `__inc__` "
        "in a subclass of `Data`, to return 0 for it",
        node_starts[-1],
    )


def overlap_fault(attribute: Shifted, node_starts: Sequence[int]) -> Fault | None:
    """The attribute was shifted by the node counts, but numbers something that there is more of."""
    bounds = torch.tensor(node_starts, device=attribute.values.device)
    due = bounds[attribute.graphs + 1]
    wrong = (attribute.values >= due) & (due < node_starts[-1])
    if not wrong.any() or not torch.isin(attribute.values[wrong], attribute.values[~wrong]).any():
        return None
    graph, _, own = _first(attribute, wrong)
    nodes = counted(node_starts[graph + 1] - node_starts[graph], "node")
    return _fault(
        attribute,
        wrong,
        f"`{attribute.name}` was shifted by the node counts in batching, but graph {graph} has "
        f"{nodes} and ids as large as {own}, which run into those of a later graph",
        "if it numbers hyperedges or another kind of node, define `__inc__` in a subclass of "
        "`Data`, to return how many of them the graph has; otherwise the id is out of range",
        node_starts[-1],
    )


def _fits(attribute: Shifted, bounds: Tensor) -> Tensor:
    own = attribute.values - attribute.shifts
    return (own >= 0) & (own < bounds.diff()[attribute.graphs])


def _first(attribute: Shifted, wrong: Tensor) -> tuple[int, int, int]:
    """The graph, the shift and the value before batching."""
    graph, shift, value = (
        int(each[wrong][0]) for each in (attribute.graphs, attribute.shifts, attribute.values)
    )
    return graph, shift, value - shift


def _fault(attribute: Shifted, wrong: Tensor, message: str, hint: str, bound: int) -> Fault:
    graph, shift, own = _first(attribute, wrong)
    count = int(wrong.sum())
    return Fault(
        code="wrong-batch-shift",
        message=message,
        hint=hint,
        label=f"wrong in the batch: {count:,} of {counted(wrong.numel(), 'value')}",
        details={
            "value": own + shift,
            "bound": bound,
            "count": count,
            "graph": graph,
            "attribute": attribute.name,
        },
    )
