"""One edge type of a graph, in the same form for every library."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

EdgeType = tuple[str, str, str]
"""The source's node type, the relation, and the target's node type."""


@dataclass(frozen=True)
class GraphEvidence:
    """What the checks look at, and what a reproducer needs to build the fault again."""

    library: Literal["pyg", "dgl", "sparse"]
    source: Tensor
    target: Tensor
    source_count: int | None
    """None if the graph does not say how many nodes it has."""
    target_count: int | None
    edge_type: EdgeType | None = None
    """None in a graph with one type of node and edge."""
    attribute: str = "edge_index"
    """Under which name PyG holds the ids."""
    graph_number: int | None = None
    """The graph's position in its batch. The ids and counts are the graph's own."""

    @property
    def ends(self) -> tuple[tuple[Tensor, int | None], tuple[Tensor, int | None]]:
        return (self.source, self.source_count), (self.target, self.target_count)

    @property
    def type_name(self) -> str | None:
        return self.edge_type and f"({', '.join(self.edge_type)})"

    @property
    def whose(self) -> str:
        """Words to follow "edge 3" or "the edges", or none."""
        kind = f" of {self.type_name}" if self.edge_type else ""
        name = f" in `{self.attribute}`" if self.attribute != "edge_index" else ""
        number = self.graph_number
        return kind + name + ("" if number is None else f" in graph {number} of the batch")
