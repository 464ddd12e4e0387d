"""The libraries are optional, may be imported at any time, and may change."""

import runpy
import sys

import pytest
import torch
from support import ROOT, error_of, findings_of

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")


def test_neither_is_imported_by_torchsan(run):
    outcome = run(
        """
        import sys, torch, torchsan
        torchsan.check_graph(torch.eye(2).to_sparse())
        print([name for name in ("dgl", "torch_geometric") if name in sys.modules])
        """,
        fresh=True,
    )
    assert (outcome.stdout, outcome.findings) == ("[]\n", [])


@pytest.mark.slow
def test_a_library_that_is_the_first_to_import_torch_is_hooked(run):
    pytest.importorskip("dgl")
    outcome = run(
        """
        from dgl import graph
        from torch_geometric.data import Batch, Data
        import torch
        graph(([0], [-1]), num_nodes=2)
        Batch.from_data_list([Data(edge_index=torch.tensor([[0], [2]]), num_nodes=2)])
        """,
        "--keep-going",
        fresh=True,
    )
    assert [(f["details"]["value"], f["location"]["line"]) for f in outcome.findings] == [
        (-1, 4),
        (2, 5),
    ]


def test_a_version_that_the_hooks_do_not_fit_gets_a_note(monkeypatch, capfd):
    from torch_geometric.data import Batch, Data, HeteroData

    original = Data.__init__
    monkeypatch.delattr(HeteroData, "to_homogeneous")
    with torchsan.guard():
        assert Data.__init__ is original
        assert Batch.from_data_list([Data(x=torch.ones(1))]).num_nodes == 1
    assert "the graph checks in PyG (off" in " ".join(capfd.readouterr().err.split())


@pytest.mark.parametrize("name", ["graph_dgl.py", "graph_pyg.py"])
def test_the_example_and_its_mend(name, monkeypatch, capsys):
    def example(*flags):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    finding = error_of(example)
    assert (finding.details["value"], finding.details["bound"]) == (64, 64)
    assert (finding.location.function, "start at 1" in finding.hint) == ("ratings_graph", True)
    assert findings_of(lambda: example("--remap")) == []
    assert "256 nodes, 17081 edges" in capsys.readouterr().out
