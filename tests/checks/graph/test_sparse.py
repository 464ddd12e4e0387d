import io

import pytest
import torch
from support import error_of, findings_of, mark

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")

RANGE, FORM = "edge-out-of-range", "malformed-edges"
t, two, blocks = torch.tensor, torch.ones(2), torch.ones(2, 2, 2)
STARTS = t([0, 1, 2])

FAULTS = [
    (RANGE, 3, 3, lambda: torch.sparse_coo_tensor([[0, 1], [2, 3]], two, (2, 3))),  # culprit
    (RANGE, -1, None, lambda: torch.sparse_coo_tensor([[0, -1]], two)),  # culprit
    (RANGE, 4, 4, lambda: torch.sparse_coo_tensor([[0], [1], [4]], [1.0], (2, 2, 4))),  # culprit
    (RANGE, 3, 3, lambda: torch.sparse_csr_tensor(STARTS, t([2, 3]), two, (2, 3))),  # culprit
    (RANGE, -1, None, lambda: torch.sparse_csr_tensor(STARTS, t([2, -1]), two)),  # culprit
    (RANGE, 3, 3, lambda: torch.sparse_csc_tensor(STARTS, t([2, 3]), two, (3, 2))),  # culprit
    (RANGE, 2, 2, lambda: torch.sparse_bsr_tensor(STARTS, t([1, 2]), blocks, (4, 4))),  # culprit
    (RANGE, 3, 3, lambda: torch.sparse_bsc_tensor(STARTS, t([2, 3]), blocks, (6, 4))),  # culprit
    (FORM, 1, 2, lambda: torch.sparse_csr_tensor(STARTS + 1, t([0, 1]), two, (2, 2))),  # culprit
    (FORM, 1, 2, lambda: torch.sparse_csr_tensor(t([0, 1, 1]), t([0, 1]), two, (2, 2))),  # culprit
    (FORM, 3, 4, lambda: torch.sparse_csr_tensor(STARTS, t([0, 1]), two, (3, 2))),  # culprit
    (FORM, 0, None, lambda: torch.sparse_coo_tensor([[1, 0]], two, (2,), is_coalesced=True)),  # culprit
]  # fmt: skip


@pytest.mark.parametrize(("code", "value", "bound", "program"), FAULTS)
def test_a_malformed_tensor_is_refused_as_it_is_built(code, value, bound, program, level):
    finding = error_of(program, level=level)
    assert (finding.code, finding.details["value"], finding.details.get("bound")) == (
        code,
        value,
        bound,
    )
    assert (finding.family, mark(finding.location)) == ("graph", "culprit")


@pytest.mark.parametrize(("code", "value", "bound", "program"), FAULTS)
def test_it_is_also_found_where_flags_are_read_later(code, value, bound, program, monkeypatch):
    monkeypatch.setattr("torchsan.core.oplog.OpLog.defer_on_cpu", True)
    assert error_of(program).details["value"] == value


def test_a_file_is_checked_as_it_is_loaded(level):
    file = io.BytesIO()
    torch.save(torch.sparse_coo_tensor([[0, 5]], two, (3,)), file)
    file.seek(0)
    assert error_of(lambda: torch.load(file, weights_only=False), level=level).details["value"] == 5


def test_what_torch_builds_itself_passes(level, capfd):
    def program():
        dense = torch.eye(4).repeat(2, 1, 1)
        for tensor in (
            dense.to_sparse(),
            dense.to_sparse(2),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
            dense.to_sparse_bsr((2, 1)),
            dense.to_sparse_bsc((1, 2)),
            torch.zeros(0, 3).to_sparse_csr(),
        ):
            file = io.BytesIO()
            torch.save(tensor, file)
            file.seek(0)
            assert torchsan.check_graph(torch.load(file)) == []
            torch.empty_like(tensor)
        values = torch.ones(2, requires_grad=True)
        matrix = torch.sparse_coo_tensor([[0, 1], [2, 0]], values, (2, 3))
        table = torch.nn.Embedding(9, 2, sparse=True)
        product = torch.sparse.mm(torch.sparse.softmax(matrix * matrix, 1), table(t([8, 0, 8])))
        product.sum().backward()
        torch.optim.SparseAdam(table.parameters()).step()
        assert values.grad is not None

    assert findings_of(program, level=level) == []
    assert "bug" not in capfd.readouterr().err
