"""`check_graph`."""

import sys

import torch

from torchsan._compat import dispatch
from torchsan.checks.graph import dgl_graphs, pyg_graphs, pyg_unfixed, sparse
from torchsan.core.fault import Fault
from torchsan.core.sites import Sites
from torchsan.findings import Finding

SPARSE_LAYOUTS = frozenset({torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *sparse.BLOCKED})


def check_graph(graph: object) -> list[Finding]:
    """The faults of a PyG graph, a DGL graph or a sparse tensor; none if it is well formed.

    It needs no guard, raises no finding, prints nothing and leaves the graph as it is. The graph
    is taken to be complete. Each finding's location is this call.
    """
    with dispatch.without_modes(), torch.no_grad():
        faults = _faults(graph)
    site = Sites().live()
    return [
        Finding(
            code=fault.code,
            family="graph",
            severity=fault.severity,
            message=fault.message,
            hint=str(fault.hint),
            phase="input",
            location=site.location,
            stack=site.stack,
            details=fault.details,
            label=fault.label,
        )
        for fault in faults
    ]


def _faults(graph: object) -> list[Fault]:
    if pyg_graphs.is_graph(graph):
        pyg_unfixed.dismiss_all(graph)
        return [flaw.fault for flaw in pyg_graphs.flaws(graph)]
    if "dgl" in sys.modules and isinstance(graph, sys.modules["dgl"].DGLGraph):
        return [fault for fault, _ in dgl_graphs.faults(graph)]
    if isinstance(graph, torch.Tensor) and graph.layout in SPARSE_LAYOUTS:
        return [rule.fault() for rule in sparse.rules_of(graph) if not rule.holds()]
    what = "a dense tensor" if isinstance(graph, torch.Tensor) else f"`{type(graph).__name__}`"
    raise TypeError(
        f"check_graph takes a PyG graph, a DGL graph or a sparse tensor, not {what}. For a bare "
        "`edge_index`, pass `Data(edge_index=edge_index, num_nodes=...)`"
    )
