"""A batch is one graph made of parts. `starts` holds where each part begins, and then the total."""

import torch
from torch import Tensor

from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.checks.graph.ids import bad_share, describe_bad
from torchsan.core.fault import Fault
from torchsan.findings.words import counted


def starts_of(sizes: Tensor) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


def stay_in_parts(ids: Tensor, edge_starts: Tensor, node_starts: Tensor) -> bool:
    """Whether each part's edges, along the last dimension, name only that part's nodes."""
    if not ids.numel():
        return True
    # On arrays this small NumPy, which PyG and DGL both need, takes under half of torch's time.
    # It gets copies, as a tensor that it has seen can no longer be resized.
    values, edges, nodes = (
        each.to("cpu", torch.long, copy=True).numpy() for each in (ids, edge_starts, node_starts)
    )
    sizes = edges[1:] - edges[:-1]
    return bool(((values >= nodes[:-1].repeat(sizes)) & (values < nodes[1:].repeat(sizes))).all())


def crossing_fault(
    edges: GraphEvidence, source_starts: Tensor, target_starts: Tensor
) -> Fault | None:
    """For edges in any order, whose ids are in range."""
    source_part, target_part = (
        torch.searchsorted(starts.to(ids.device), ids.contiguous(), right=True) - 1
        for (ids, _), starts in zip(edges.ends, (source_starts, target_starts), strict=True)
    )
    if torch.equal(source_part, target_part):
        return None
    details = describe_bad(edges, source_part != target_part)
    first = details["bad_edges"][0]
    here, there = int(source_part[first["edge"]]), int(target_part[first["edge"]])
    return Fault(
        code="edge-crosses-graphs",
        message=f"edge {first['edge']}{edges.whose} leads from node {first['source']} in graph "
        f"{here} of the batch to node {first['target']} in graph {there}",
        hint="if the edges were made for the whole batch at once, make them within each graph; if "
        "it was batched by hand, check the graphs' sizes and the amount added to each one's ids",
        label=bad_share(details),
        details={
            **details,
            "value": first["target"],
            "bound": int(target_starts[here + 1]),
            "graph": here,
        },
    )


def misfiled_fault(edges: GraphEvidence, edge_starts: Tensor, node_starts: Tensor) -> Fault | None:
    """For edges that each lie within a part, and that are to be cut up at `edge_starts`."""
    if stay_in_parts(edges.source, edge_starts, node_starts):
        return None
    counted_to = torch.repeat_interleave(edge_starts.diff()).to(edges.source.device)
    starts = node_starts.to(edges.source.device)
    lies_in = torch.searchsorted(starts, edges.source.contiguous(), right=True) - 1
    details = describe_bad(edges, counted_to != lies_in)
    first = details["bad_edges"][0]
    here, there = int(counted_to[first["edge"]]), int(lies_in[first["edge"]])
    return Fault(
        code="batch-count-mismatch",
        message=f"the batch's edge counts give edge {first['edge']}{edges.whose} to graph {here}, "
        f"but it joins nodes of graph {there}",
        hint="the edges of a batch must be in the order of its graphs, and new ones go at the end: "
        "if edges were added to the batch, add them to each graph and batch again",
        label=bad_share(details),
        details={
            **details,
            "value": first["source"],
            "bound": int(node_starts[here + 1]),
            "graph": here,
        },
    )


def total_fault(sizes: Tensor, count: int, unit: str) -> Fault | None:
    total = int(sizes.sum())
    if total == count:
        return None
    return Fault(
        code="batch-count-mismatch",
        message=f"the sizes of the batch's graphs add up to {counted(total, unit)}, "
        f"but the batch has {count:,}",
        hint=f"if {unit}s were added or removed since the sizes were taken, count them again",
        details={"value": total, "bound": count},
    )
