"""Node ids: their range, their dtype, and the shape that holds them."""

from typing import Any

import torch
from torch import Tensor

from torchsan.checks.graph.causes import REMAP, Stray, likely_cause
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.core.fault import Fault
from torchsan.core.ranges import INTEGERS
from torchsan.findings.words import counted, dtype_name, number

SHOWN_EDGES = 8


def within(ids: Tensor, count: int | None) -> bool:
    """One pass over the ids, and no copy of contiguous integers."""
    if not ids.numel():
        return True
    low, high = (ids if ids.dtype in INTEGERS else ids.long()).aminmax()
    return low.item() >= 0 and (count is None or high.item() < count)


def outside(ids: Tensor, count: int | None) -> Tensor:
    ids = ids.long()  # A narrower dtype would wrap the count.
    return ids < 0 if count is None else (ids < 0) | (ids >= count)


def valid_ids(count: int) -> str:
    return {0: "none is valid", 1: "valid: only 0"}.get(count, f"valid: 0 to {count - 1}")


def describe_bad(edges: GraphEvidence, bad: Tensor) -> dict[str, Any]:
    """The details of any fault of single edges, given a mask of them."""
    shown = bad.nonzero()[:SHOWN_EDGES, 0].tolist()
    return {
        "count": int(bad.sum()),
        "edges": len(bad),
        "edge_type": edges.type_name,
        "graph": edges.graph_number,
        "bad_edges": [
            {"edge": at, "source": int(edges.source[at]), "target": int(edges.target[at])}
            for at in shown
        ],
    }


def bad_share(details: dict[str, Any]) -> str:
    first, count = details["bad_edges"][0], details["count"]
    share = f"{count:,} of {counted(details['edges'], 'edge')} {'is' if count == 1 else 'are'} bad"
    return f"{share}{':' if count == 1 else ', the first'} {first['source']} -> {first['target']}"


def range_fault(edges: GraphEvidence) -> Fault | None:
    if all(within(ids, count) for ids, count in edges.ends):
        return None
    bad_source, bad_target = (outside(ids, count) for ids, count in edges.ends)
    details = describe_bad(edges, bad_source | bad_target)
    first = details["bad_edges"][0]
    side = 0 if bad_source[first["edge"]] else 1
    end = ("source", "target")[side]
    ids, bound = edges.ends[side]
    kind = edges.edge_type
    if edges.source_count == edges.target_count and (kind is None or kind[0] == kind[2]):
        ids = torch.cat([edges.source, edges.target])
    if bound is None:
        limit = "node ids start at 0"
    else:
        nodes = counted(bound, f"`{kind[2 * side]}` node" if kind else "node").replace(",", "")
        limit = f"the graph has {nodes} ({valid_ids(bound)})"
    return Fault(
        code="edge-out-of-range",
        message=f"edge {first['edge']}{edges.whose} names {end} node {first[end]}, but {limit}",
        hint=likely_cause(Stray(edges, first[end], bound, ids.long())),
        label=bad_share(details),
        details={"value": first[end], "bound": bound, "end": end, **details},
    )


def seed_fault(seeds: Tensor, count: int, kind: str | None) -> Fault | None:
    """For the nodes that a sampler starts from, or that a subgraph is to keep."""
    if within(seeds, count):
        return None
    bad = seeds[outside(seeds, count)]
    value = int(bad[0])
    nodes = counted(count, f"`{kind}` node" if kind else "node").replace(",", "")
    return Fault(
        code="edge-out-of-range",
        message=f"node {value} is asked for, but the graph has {nodes} ({valid_ids(count)})",
        hint=f"if {value} stands for padding or for a walk that ended early, leave it out"
        if value < 0
        else "if the ids are those of a larger graph or of another node type, map them to this "
        "graph's: a subgraph keeps its nodes' old ids in `ndata[dgl.NID]`",
        label=f"out of range: {len(bad):,} of {counted(len(seeds), 'id')}",
        details={"value": value, "bound": count, "count": len(bad)},
    )


def cast_fault(edges: GraphEvidence, dtype: torch.dtype) -> Fault | None:
    """For ids that are about to be cast to the integer type `dtype`."""
    changed = [ids.to(dtype).to(ids.dtype) != ids for ids, _ in edges.ends]
    bad = changed[0] | changed[1]
    if not bad.any():
        return None
    at = int(bad.nonzero()[0])
    culprit = edges.ends[0 if changed[0][at] else 1][0][at]
    value, name = culprit.item(), dtype_name(dtype)
    names = f"edge {at}{edges.whose} names node {number(value)}"
    if isinstance(value, float) and not value.is_integer():
        return malformed(
            f"{names}, which is not a whole number",
            "if a column of weights or a missing value (NaN) is among the ids, take it out",
            value=value,
            count=int(bad.sum()),
        )
    details = describe_bad(edges, bad)
    return Fault(
        code="edge-id-overflow",
        message=f"{names}, which {name} cannot hold: it becomes {culprit.to(dtype).item()}",
        hint=f"keep the ids as `torch.long`, or renumber them first: {REMAP}",
        label=bad_share(details),
        details={
            "value": int(value),
            "bound": torch.iinfo(dtype).max + 1,
            "dtype": name,
            **details,
        },
    )


def shape_fault(edge_index: Tensor, whose: str = "") -> Fault | None:
    shape = list(edge_index.shape)
    if len(shape) == 2 and shape[0] == 2:
        return None
    if not edge_index.numel():
        hint = "write a graph with no edges as `torch.empty(2, 0, dtype=torch.long)`"
    elif len(shape) == 2 and shape[1] == 2:
        hint = "if each row is one edge, transpose it: `edge_index.t().contiguous()`"
    elif len(shape) == 2 and shape[0] == shape[1]:
        hint = "if it is an adjacency matrix, list its edges: `adjacency.nonzero().t()`"
    else:
        hint = "put the sources in row 0 and the targets in row 1: `torch.stack([source, target])`"
    message = f"`edge_index`{whose} has shape {shape}, but must be [2, number of edges]"
    return malformed(message, hint, shape=shape)


def dtype_fault(ids: Tensor, whose: str = "") -> Fault | None:
    if ids.dtype in (torch.int32, torch.int64):
        return None
    name = dtype_name(ids.dtype)
    return malformed(
        f"the node ids{whose} are {name}, but must be int64 or int32",
        "make them with `dtype=torch.long`. `torch.Tensor(...)` and an empty list give floats, "
        "which also round ids above 16777216",
        dtype=name,
    )


def length_fault(edges: GraphEvidence) -> Fault | None:
    sources, targets = len(edges.source), len(edges.target)
    if sources == targets:
        return None
    return malformed(
        f"the edges{edges.whose} have {counted(sources, 'source')}, "
        f"but {counted(targets, 'target')}",
        "if edges were filtered, apply one mask to both the sources and the targets",
        value=targets,
        bound=sources,
    )


def malformed(message: str, hint: str, **details: Any) -> Fault:
    return Fault(code="malformed-edges", message=message, hint=hint, details=details)
