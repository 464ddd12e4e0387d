"""--target cuda."""

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, mark

from torchsan.checks.kernel.target import table

LINKS = torch.tensor([[0, 1], [1, 1]])


def test_integer_matmul_is_a_warning_and_still_runs():
    def program():
        for _ in range(2):
            assert (LINKS @ LINKS).tolist() == [[1, 1], [1, 2]]  # culprit

    (finding,) = findings_of(program, target="cuda")
    assert (finding.code, finding.severity, finding.count) == ("missing-on-target", "warning", 2)
    assert (mark(finding.location), finding.details["dtype"]) == ("culprit", "int64")
    assert "`op(x.double()).long()`" in finding.hint
    assert findings_of(program) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: LINKS[0].int() @ LINKS[1].int(),
        lambda: torch.einsum("ij,jk->ik", LINKS, LINKS),
        lambda: torch.histogram(LINKS.float(), 2),
        lambda: F.interpolate(LINKS.byte()[None, None], 4, mode="bilinear"),
    ],
)
def test_other_ops_that_cuda_lacks(call):
    assert [each.code for each in findings_of(call, target="cuda")] == ["missing-on-target"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_training_step_in_floats_is_silent(dtype):
    def program():
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8).to(dtype)
        tokens = F.embedding(LINKS * LINKS, torch.randn(2, 8, dtype=dtype))
        F.cross_entropy(layer(tokens).flatten(0, 1), LINKS.flatten()).backward()

    assert findings_of(program, target="cuda") == []


@pytest.mark.parametrize(("version", "found"), [("2.13.0", ["warning"]), ("2.14.1+cu130", [])])
def test_each_release_has_its_own_table(version, found, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", version)
    findings = findings_of(lambda: LINKS.half().angle(), target="cuda")
    assert [each.severity for each in findings] == found
    assert "CUDA kernels that differ" not in " ".join(capsys.readouterr().err.split())


def test_the_table_names_real_ops_and_its_torch():
    assert table().torch[0].isdigit()
    for name, row in table().ops.items():
        assert hasattr(torch.ops.aten, name)
        assert row["lacks"] and not set(row["lacks"]) & set(row["has"])


@pytest.mark.parametrize(("version", "severity"), [("2.9.1", "warning"), ("3.0.0+cu130", "note")])
def test_another_release_than_the_tables_is_owned_up_to(version, severity, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", version)
    (finding,) = findings_of(lambda: LINKS @ LINKS, target="cuda")
    assert finding.severity == severity
    assert "CUDA kernels that differ" in " ".join(capsys.readouterr().err.split())
