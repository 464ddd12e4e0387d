import warnings

import dgl
import pytest
import torch
from support import both_levels, findings_of, mark
from torch_geometric.data import Batch, Data, TemporalData

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")

t = torch.tensor
PATH = t([[0, 1], [1, 2]])


def codes(graph):
    return [finding.code for finding in torchsan.check_graph(graph)]


def test_it_returns_every_fault_and_prints_nothing(capfd):
    graph = Data(x=torch.ones(2, 1), edge_index=PATH, edge_attr=torch.ones(3))
    findings = torchsan.check_graph(graph)  # here
    assert [(each.code, mark(each.location)) for each in findings] == [
        ("edge-out-of-range", "here"),
        ("feature-count-mismatch", "here"),
    ]
    assert capfd.readouterr() == ("", "")


def test_pyg_forms_and_batches():
    assert codes(Data(edge_index=PATH.float())) == ["malformed-edges"]
    assert codes(TemporalData(src=t([0, 1]), dst=t([1]))) == ["malformed-edges"]
    bad = Data(x=torch.ones(2, 1), edge_index=PATH)
    assert codes(Batch.from_data_list([bad, Data(x=torch.ones(3, 1), edge_index=PATH)])) == [
        "edge-crosses-graphs"
    ]


def test_a_graph_without_a_node_count_causes_no_warning():
    with warnings.catch_warnings(action="error"):
        assert codes(Data(edge_index=PATH)) == []


def test_dgl_batch_sizes_and_sparse_pointers():
    graph = dgl.graph(tuple(PATH))
    graph.set_batch_num_nodes(t([1, 2]))
    assert codes(graph) == ["edge-crosses-graphs"]
    matrix = torch.sparse_csr_tensor(t([0, 2, 1]), t([0, 1]), torch.ones(2), (2, 2))
    assert codes(matrix) == ["malformed-edges"]


@both_levels
def test_under_a_guard_it_still_only_returns(level):
    def program():
        assert codes(Data(x=torch.ones(2, 1), edge_index=PATH)) == ["edge-out-of-range"]

    assert findings_of(program, level=level) == []


@pytest.mark.parametrize("other", [PATH, [[0], [1]], None])
def test_anything_else_is_refused_by_name(other):
    with pytest.raises(TypeError, match="takes a PyG graph, a DGL graph or a sparse tensor"):
        torchsan.check_graph(other)
