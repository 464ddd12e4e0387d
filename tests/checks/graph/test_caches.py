"""A layer with `cached=True` that is given another graph."""

import pytest
import torch
from support import both_levels, error_of, findings_of, mark
from torch_geometric import nn as gnn
from torch_geometric.utils import to_torch_csr_tensor

RING, STAR = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.tensor([[0, 0, 1], [1, 2, 0]])
LAYERS = {
    "GCNConv": lambda cached: gnn.GCNConv(2, 2, cached=cached),
    "SGConv": lambda cached: gnn.SGConv(2, 2, cached=cached),
    "APPNP": lambda cached: gnn.APPNP(2, 0.1, cached=cached),
}


def feed(layer, *graphs):
    for edges in graphs:
        layer(torch.ones(3, 2), edge_index=edges)  # culprit


@both_levels
@pytest.mark.parametrize("name", LAYERS)
def test_other_edges_on_as_many_nodes_are_a_warning(name, level):
    (finding,) = findings_of(lambda: feed(LAYERS[name](True), RING, STAR), level=level)
    assert (finding.code, finding.severity) == ("stale-graph-cache", "warning")
    assert mark(finding.location) == "culprit"
    assert findings_of(lambda: feed(LAYERS[name](False), RING, STAR), level=level) == []


@pytest.mark.filterwarnings("ignore")
def test_a_sparse_adjacency_is_compared_too():
    ring, star = (to_torch_csr_tensor(each, size=3) for each in (RING, STAR))
    assert findings_of(lambda: feed(LAYERS["GCNConv"](True), ring, ring.clone())) == []
    assert len(findings_of(lambda: feed(LAYERS["GCNConv"](True), ring, star))) == 1


def test_a_smaller_graph_is_an_error_with_pytorchs_text():
    def program():
        feed(layer := LAYERS["GCNConv"](True), RING)
        layer(torch.ones(2, 2), torch.tensor([[0], [1]]))

    finding = error_of(program)
    assert (finding.code, "3 nodes and 3 edges" in finding.message) == ("stale-graph-cache", True)


def test_the_same_edges_in_another_order_or_a_cleared_cache_are_healthy():
    def program():
        feed(layer := LAYERS["GCNConv"](True), RING, RING.flip(1))
        layer.reset_parameters()
        feed(layer, STAR, STAR)

    assert findings_of(program) == []


@pytest.mark.slow
def test_such_a_layer_still_compiles_whole_and_scripts():
    def program():
        model = gnn.Sequential(
            "x, edge_index", [(gnn.GCNConv(2, 2, normalize=False), "x, edge_index -> x")]
        )
        feed(torch.compile(model, backend="eager", fullgraph=True), RING)
        feed(torch.jit.script(gnn.GCNConv(2, 2, cached=True)), RING)

    assert findings_of(program) == []
