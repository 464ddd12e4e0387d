"""Features have one row for each node, or for each edge."""

from typing import Literal

from torchsan.core.fault import Fault
from torchsan.findings.words import counted


def count_fault(
    name: str,
    rows: int,
    count: int,
    unit: Literal["node", "edge"],
    whose: str = "",
    nodes: int | None = None,
) -> Fault | None:
    """`nodes` helps to explain a surplus of edges."""
    if rows == count:
        return None
    if unit == "node":
        hint = "if nodes were added, dropped or cut off, do the same to each of their attributes"
    elif count == 2 * rows:
        hint = (
            "there are twice as many edges: if reverse edges were added, repeat their features, "
            "as `to_undirected(edge_index, edge_attr)` does"
        )
    elif count - rows == nodes:
        hint = (
            "there is one more edge for each node: if self-loops were added, give them features, "
            "as `add_self_loops(edge_index, edge_attr)` does"
        )
    else:
        hint = "if edges were added, dropped or merged, do the same to their features"
    return Fault(
        code="feature-count-mismatch",
        message=f"`{name}`{whose} has {counted(rows, 'row')} for {counted(count, unit)}",
        hint=hint,
        details={"value": rows, "bound": count, "attribute": name},
    )


def operand_fault(what: str, rows: int, count: int, unit: Literal["node", "edge"]) -> Fault | None:
    """For features that are handed to a kernel, and have no name."""
    if rows == count:
        return None
    return Fault(
        code="feature-count-mismatch",
        message=f"{what} have {counted(rows, 'row')} for {counted(count, unit)}",
        hint=f"if the graph is a sampled block or a subgraph, take the features of its own {unit}s; "
        f"if {unit}s were added or dropped, do the same to their features",
        details={"value": rows, "bound": count},
    )


def inferred_count_fault(name: str, rows: int, count: int, whose: str = "") -> Fault:
    return Fault(
        code="isolated-nodes-dropped",
        message=f"`{name}`{whose} has {counted(rows, 'row')}, but the graph has only "
        f"{counted(count, 'node')}: their number was inferred from the largest id in its edges",
        hint=f"if the last nodes have no edges, give the graph its size, here `num_nodes={rows}`",
        details={"value": rows, "bound": count, "attribute": name},
    )
