"""`preflight` lists every malformed graph of a data set."""

import dgl
import pytest
import torch
from dgl.dataloading import GraphDataLoader
from support import mark
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, GraphConv, TopKPooling, global_mean_pool

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")


def ring(size):
    nodes = torch.arange(size)
    return torch.stack([nodes, nodes.roll(-1)])


def graph(edges=4, weights=None, **more):
    weight = torch.ones(weights or edges)
    return Data(x=torch.ones(4, 2), edge_index=ring(edges), edge_weight=weight, **more)  # built


class OnDemand(torch.utils.data.Dataset):
    def __init__(self, build, sizes):
        self.build, self.sizes = build, sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, item):
        return self.build(self.sizes[item])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GraphConv(2, 2)

    def forward(self, x, edge_index, edge_weight=None):
        return self.conv(x, edge_index, edge_weight)


def places(finding):
    return [(each["batch"], each["rows"], each["samples"]) for each in finding.details["batches"]]


SIZES = [4, 5, 6, 4, 4, 4, 4, 4, 5]


@pytest.mark.parametrize("workers", [0, 1])
def test_every_graph_with_a_bad_edge_is_listed(workers):
    loader = DataLoader(OnDemand(graph, SIZES), 3, num_workers=workers)
    (finding,) = torchsan.preflight(Net(), loader)
    assert (finding.code, mark(finding.location)) == ("edge-out-of-range", "built")
    assert places(finding) == [(0, [1, 2], [1, 2]), (2, [2], [8])]


def test_graphs_that_were_built_beforehand():
    loader = DataLoader([graph(size) for size in SIZES], 3)
    (finding,) = torchsan.preflight(Net(), loader)  # called
    assert (mark(finding.location), finding.details["value"]) == ("called", 4)
    assert places(finding) == [(0, [1, 2], [1, 2]), (2, [2], [8])]


def test_typed_graphs():
    def shop(item):
        typed = HeteroData(user={"x": torch.ones(2, 1)}, item={"x": torch.ones(3, 1)})
        typed["user", "buys", "item"].edge_index = torch.tensor([[0], [item]])  # built
        return typed

    (finding,) = torchsan.preflight(lambda batch: None, DataLoader(OnDemand(shop, [2, 0, 3, 1]), 2))
    assert (mark(finding.location), places(finding)) == ("built", [(1, [0], [2])])


def test_graphs_that_are_not_batched():
    (finding,) = torchsan.preflight(Net(), [graph(size) for size in SIZES])
    assert finding.code == "edge-out-of-range"
    assert [each["batch"] for each in finding.details["batches"]] == [1, 2, 8]


@pytest.mark.parametrize("build", [list, lambda graphs: OnDemand(graphs.__getitem__, range(6))])
def test_features_that_a_layer_fails_on(build):
    graphs = build([graph(weights=count) for count in (4, 3, 4, 4, 5, 4)])
    (finding,) = torchsan.preflight(Net(), DataLoader(graphs, 2))
    assert (finding.code, finding.severity) == ("feature-count-mismatch", "error")
    assert places(finding) == [(0, [1], [1]), (2, [0], [4])]


def test_an_attribute_that_batching_did_not_shift():
    loader = DataLoader([graph(root=torch.tensor([1])) for _ in range(4)], 2)
    (finding,) = torchsan.preflight(lambda batch: batch.x[batch.root], loader)
    assert finding.code == "wrong-batch-shift"
    assert places(finding) == [(0, [1], [1]), (1, [1], [3])]


@pytest.mark.parametrize("target", [-1, 2])
def test_dgl_graphs(target):
    def edge(target):
        return dgl.graph(([0], [target]), num_nodes=2)  # built

    loader = GraphDataLoader(OnDemand(edge, [1, target, 1, 1, target, 1]), batch_size=2)
    (finding,) = torchsan.preflight(lambda batch: batch.in_degrees(), loader)
    assert (finding.details["value"], mark(finding.location)) == (target, "built")
    assert [each["samples"] for each in finding.details["batches"]] == [[0, 1], [4, 5]]


def test_sparse_tensors():
    def run(edges):
        return torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (4, 4))  # built

    (finding,) = torchsan.preflight(run, [ring(4), ring(5), ring(3)])
    assert (finding.code, mark(finding.location)) == ("edge-out-of-range", "built")
    assert [each["batch"] for each in finding.details["batches"]] == [1]


def test_healthy_graphs_pass(capfd):
    first, pool, last, masses = GCNConv(2, 2), TopKPooling(2), GATConv(2, 2), torch.ones(8, 2)

    def run(batch):
        x = first(batch.x + masses[batch.kind], batch.edge_index)
        x, edges, _, owner, *_ = pool(x, batch.edge_index, batch=batch.batch)
        return global_mean_pool(last(x, edges), owner)

    graphs = [graph(kind=torch.arange(4)) for _ in range(4)]
    assert torchsan.preflight(run, DataLoader(graphs, 2)) == []
    assert "bug" not in capfd.readouterr().err
