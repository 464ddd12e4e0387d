"""What `--fix` computes wider, and what it refuses."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, cli, error_of, mark

import torchsan

EPS = 1e-12


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + EPS)


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)  # culprit


def running(x):
    return x.new_zeros(4), x.new_ones(4)


NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, (3,), eps=EPS),
    "group_norm": lambda x: F.group_norm(x, 2, eps=EPS),
    "rms_norm": lambda x: F.rms_norm(x, (3,), eps=EPS),
    "batch_norm": lambda x: F.batch_norm(
        x, *running(x), x.new_ones(4), x.new_ones(4) / 3, True, eps=EPS
    ),
    "batch_norm in eval": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_zeros(4), eps=EPS),
    "instance_norm": lambda x: F.instance_norm(x, eps=EPS),
    "local_response_norm": lambda x: F.local_response_norm(x, 2, k=EPS),
    "normalize": lambda x: F.normalize(x, eps=EPS),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x, eps=EPS),
    "by hand": layer_norm,
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", NORMS)
def test_every_norm_of_zeros_equals_float32(name, context):
    zeros = torch.zeros(2, 4, 3)
    with torchsan.guard(fix=True) as run, context():
        result = NORMS[name](zeros.half())
    assert result.dtype is torch.float16
    assert torch.equal(result, NORMS[name](zeros).half())
    needed_it = not NORMS[name](zeros.half()).isfinite().all()
    assert [(f.severity, f.code) for f in run.findings] == [("note", "vanishing-eps")] * needed_it


def test_a_repair_is_one_note_and_spares_the_rows_that_work():
    x = torch.tensor([[900.0, 3, -2, 1], [0.3, 0.7, -1.1, 2]]).half()
    with torchsan.guard(fix=True) as run:
        results = [rms_norm(x) for _ in range(3)]
    [note] = run.findings
    assert (note.severity, note.count, mark(note.location)) == ("note", 3, "culprit")
    assert "x.float()" in note.hint
    torch.testing.assert_close(results[0][0], rms_norm(x.float())[0].half())
    assert torch.equal(results[0][1], rms_norm(x)[1])


def test_a_variance_that_underflows_is_not_taken_for_zero():
    x = torch.tensor([1e-4, -1e-4]).half()
    with torchsan.guard(fix=True):
        assert layer_norm(x).tolist() == [1, -1]


@pytest.mark.parametrize("outlier", [300.0, 900.0, 20_000.0])
def test_the_gradient_of_a_repaired_overflow_is_float32s(outlier):
    def gradient(dtype):
        x = torch.tensor([outlier, 40, -20, 10], dtype=dtype, requires_grad=True)
        (rms_norm(x) * torch.tensor([50, 1, -2, 3], dtype=dtype)).sum().backward()
        return x.grad

    with torchsan.guard(fix=True):
        repaired = gradient(torch.float16)
    torch.testing.assert_close(
        repaired.float(), gradient(torch.float32), rtol=0.02, atol=0.1 / outlier
    )


def test_no_repair_moves_the_fault_into_the_gradient():
    def program():
        rows = torch.zeros(1, 4, dtype=torch.float16, requires_grad=True)
        F.normalize(rows).sum().backward()  # culprit

    finding = error_of(program, fix=True)
    assert (finding.code, mark(finding.location)) == ("vanishing-eps", "culprit")
    assert "gradient" in finding.remarks[0].text


def test_a_zero_row_that_gets_no_gradient_is_repaired():
    rows = torch.tensor([[0.0, 0], [3, 4]]).half().requires_grad_()
    with torchsan.guard(fix=True):
        F.normalize(rows)[1, 0].backward()
    torch.testing.assert_close(rows.grad, torch.tensor([[0, 0], [0.128, -0.096]]).half())


@pytest.mark.parametrize("fill", [torch.Tensor.masked_fill, torch.Tensor.masked_fill_])
def test_a_mask_keeps_its_true_value(fill):
    hidden = torch.tensor([[False, True], [True, True]])
    with torchsan.guard(fix=True):
        weights = fill(torch.ones(2, 2).half(), hidden, -1e9).softmax(-1)
    assert weights.tolist() == [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda: torch.full((2,), 1e9, dtype=torch.float16), "constant-overflow"),
        (lambda: torch.tensor(300.0).half().requires_grad_().square().backward(), "dtype-overflow"),
    ],
)
def test_a_result_that_does_not_fit_stays_an_error(program, expected):
    assert error_of(program, fix=True).code == expected


def test_no_tensor_is_kept_alive():
    with torchsan.guard(fix=True):
        x = torch.tensor([900.0, 1]).half()
        kept = [weakref.ref(each.untyped_storage()) for each in (x, x * x, rms_norm(x))]
        del x
        gc.collect()
        assert [each() for each in kept] == [None] * 3


def test_the_example_fails_and_is_repaired(tmp_path):
    example = Path(ROOT, "examples", "layer_norm_float16.py")
    failed = cli(tmp_path, "run", example)
    assert failed.status == 66
    assert "error[vanishing-eps]" in failed.stderr
    assert "module: LayerNorm" in failed.stderr
    fixed = cli(tmp_path, "run", "--fix", example)
    assert (fixed.status, "nan" in fixed.stdout) == (0, False)
    assert "note[vanishing-eps]" in fixed.stderr
