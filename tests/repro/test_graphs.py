"""A graph's fault is built again in the library that the user had."""

import runpy

import dgl
import pytest
import torch
import torch_geometric.data as pyg
from support import ROOT
from torch_geometric.nn import GINEConv, SimpleConv

import torchsan


def ids(*values):
    return torch.tensor(values)


@pytest.mark.parametrize("example", ["graph_pyg.py", "graph_dgl.py"])
def test_the_examples_17081_edges_shrink_to_one(reproduce, monkeypatch, example):
    monkeypatch.setattr("sys.argv", [example])
    built = reproduce(lambda: runpy.run_path(ROOT / "examples" / example, run_name="__main__"))
    assert sum(built.holds.values()) == 1
    assert f"torch.tensor([{built.finding.details['value']}])" in built.source
    assert str(built.finding.details["value"]) in str(built.failure())


def batch(**attributes):
    return pyg.Batch.from_data_list([pyg.Data(**attributes), pyg.Data(**attributes)])


def stale_features():
    graph = pyg.Data(num_nodes=3, edge_index=torch.ones(2, 8).long(), edge_attr=torch.ones(4, 3))
    GINEConv(torch.nn.Linear(3, 3))(torch.ones(3, 3), graph.edge_index, graph.edge_attr)


def unshifted():
    graphs = batch(
        x=torch.randn(4, 2), edge_index=ids([0, 1], [1, 2]), contacts=ids([0, 3], [1, 2])
    )
    return SimpleConv()(graphs.x, graphs.contacts.t())


def cut_in_two():
    graph = dgl.graph((ids(0, 1, 2), ids(1, 2, 3)))
    graph.set_batch_num_nodes(ids(2, 2))
    graph.set_batch_num_edges(ids(2, 1))
    dgl.unbatch(graph)


FAULTS = {
    "raw ids": (
        lambda: batch(x=torch.ones(5, 1), edge_index=ids([0, 704, 1], [1, 709, 800])),
        "(found 704)",
    ),
    "pairs": (
        lambda: batch(x=torch.ones(5, 1), edge_index=torch.ones(40, 2).long()),
        "size '2' in the first dimension",
    ),
    "stale features": (stale_features, "1 rows for 2 edges"),
    "unshifted": (unshifted, "should be 3, but is 1"),
    "negative id": (lambda: dgl.graph((ids(0, -1, 2), ids(1, 2, 0))), "DGL accepted"),
    "int32 ids": (
        lambda: dgl.graph((ids(0, 2**32 + 1), ids(1, 0)), idtype=torch.int32),
        "the ids became",
    ),
    "crossing": (cut_in_two, "from one graph into another"),
    "coo": (
        lambda: torch.sparse_coo_tensor(ids([0, 1, 6], [1, 2, 0]), torch.rand(3), (5, 3)),
        "found index 6",
    ),
    "csr": (
        lambda: torch.sparse_csr_tensor(ids(0, 1, 3), ids(0, 1, 9), torch.rand(3), (2, 4)),
        "col_indices < ncols",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_fault_shows_without_torchsan(reproduce, fault):
    program, words = FAULTS[fault]
    failure = reproduce(program).failure()
    assert words in str(failure)
    assert not isinstance(failure, torchsan.SanitizerError)


def test_names_of_types_stay_text(reproduce):
    name = '\'] = exit(3) #\n{x}"""'

    def build():
        graph = pyg.HeteroData()
        graph[name].num_nodes, graph["b"].num_nodes = 2, 3
        graph[name, "to", "b"].edge_index = ids([0, 2], [1, 1])
        pyg.Batch.from_data_list([graph, graph])

    assert repr(name) in str(reproduce(build).failure())
