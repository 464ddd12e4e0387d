"""Without --fix: each wording of a missing kernel, at both levels."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import both_levels, error_of, findings_of, mark

import torchsan
from torchsan.checks.kernel import refusals
from torchsan.checks.kernel.faults import statement
from torchsan.checks.kernel.gap import locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EYE = torch.eye(4)
with warnings.catch_warnings(action="ignore"):
    COMPRESSED = EYE.to_sparse_csr()
SIGNAL = torch.arange(16.0)
LABELS = torch.arange(4)

# The input, the call, and words of the message.
ROWS = [
    (EYE.to(torch.uint16), lambda x: x - x, "`sub` has no kernel for uint16 on the CPU"),
    (EYE.bool(), lambda x: x @ x, "no kernel for bool"),
    (EYE.to(torch.float8_e5m2), lambda x: x.exp(), "`exp` has no kernel for float8_e5m2"),
    (EYE.half(), lambda x: torch.linalg.inv(x), "`linalg.inv` has no kernel for float16"),
    (EYE.half(), lambda x: torch.linalg.pinv(x), "`linalg.pinv` has no kernel for float16"),
    (EYE.bfloat16(), lambda x: torch.logdet(x), "`logdet` has no kernel for bfloat16"),
    (EYE.half(), lambda x: torch.linalg.lstsq(x, x), "`linalg.lstsq` has no kernel for float16"),
    (SIGNAL.bfloat16(), lambda x: torch.fft.rfft(x), "`fft.rfft` has no kernel for bfloat16"),
    (SIGNAL.half(), lambda x: torch.stft(x, 4, return_complex=True), "`stft` has no kernel"),
    (SIGNAL.half(), lambda x: x.quantile(0.5), "`quantile` has no kernel for float16"),
    (LABELS, lambda x: x.mean(), "`mean` has no kernel for int64"),
    (LABELS, lambda x: x.std(), "no kernel for int64"),
    (LABELS.int(), lambda x: torch.linalg.norm(x), "no kernel for int32"),
    (LABELS.bool(), lambda x: x.argmax(), "`argmax` has no kernel for bool"),
    (EYE.bfloat16(), lambda x: torch.polar(x, x), "`polar` has no kernel for bfloat16"),
    (EYE.cfloat(), lambda x: x.relu(), "no kernel for complex64"),
    (EYE, lambda x: x & x, "`bitwise_and` has no kernel for float32"),
    (EYE.to(torch.float8_e4m3fn), lambda x: x * EYE, "float8_e4m3fn together with float32"),
    (LABELS.int(), lambda x: F.cross_entropy(EYE, x), "indices or labels of int32"),
    (LABELS.to(torch.uint16), lambda x: F.embedding(x, EYE), "indices or labels of uint16"),
    (LABELS.short(), lambda x: EYE[x], "indices or labels of int16"),
    (EYE.to_sparse(), lambda x: x.max(), "`max` has no kernel for sparse_coo tensors"),
    (EYE.to_sparse(), lambda x: x + EYE, "`add` has no kernel for sparse_coo tensors"),
    (EYE.to_sparse(), lambda x: x.reshape(-1), "`reshape` has no kernel for sparse_coo"),
    (EYE.to_sparse(), lambda x: x.norm(dim=1), "no kernel for sparse_coo tensors"),
    (COMPRESSED, lambda x: x[LABELS], "no kernel for sparse_csr tensors"),
    (EYE.bfloat16(), lambda x: x.numpy(), "a bfloat16 tensor cannot go to NumPy"),
    (EYE.to_mkldnn(), lambda x: x.exp(), "no kernel for mkldnn tensors"),
]


@both_levels
@pytest.mark.parametrize(("tensor", "call", "words"), ROWS, ids=[row[2] for row in ROWS])
def test_a_missing_kernel_is_named_at_its_line(tensor, call, words, level):
    with pytest.raises(Exception) as plain:
        call(tensor)
    with pytest.raises(type(plain.value)) as caught, torchsan.guard(level=level) as run:
        call(tensor)
    assert str(caught.value)[:100] == str(plain.value)[:100]
    (finding,) = run.findings
    assert (finding.code, finding.severity) == ("missing-kernel", "error")
    assert words in finding.message
    assert finding.details["dtype"] == str(tensor.dtype).removeprefix("torch.")
    assert finding.location.line == call.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            "\"addmm_cuda\" not implemented for 'Long'",
            "`addmm` has no kernel for int64 on the cuda",
        ),
        (
            "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Int'",
            "indices or labels of int32",
        ),
        (
            "The operator 'aten::linalg_eig' is not currently implemented for the MPS device.",
            "`linalg.eig` has no kernel on the mps device, for any dtype",
        ),
        (
            "Could not run 'torchvision::nms' with arguments from the 'CUDA' backend.",
            "`nms` has no kernel on the cuda device",
        ),
        ("MPS does not support cumsum op with int64 input", "`cumsum` has no kernel"),
    ],
)
def test_the_wordings_of_other_devices(message, words):
    assert words in statement(locate(refusals.read(RuntimeError(message)), None, []))


@both_levels
@pytest.mark.parametrize(
    "call",
    [
        lambda: EYE.bool() - EYE.bool(),
        lambda: torch.linalg.inv(EYE * 0),
        lambda: torch.fft.rfft(SIGNAL, n=-1),
    ],
)
def test_other_errors_pass_untouched(call, level):
    with pytest.raises(RuntimeError) as caught, torchsan.guard(level=level, fix=True) as run:
        call()
    assert not isinstance(caught.value, torchsan.SanitizerError)
    assert run.findings == []


def test_the_programs_own_error_is_not_a_missing_kernel():
    with pytest.raises(ValueError), torchsan.guard() as run:
        raise ValueError("Unsupported dtype torch.float16")
    assert run.findings == []


def test_the_dtypes_that_work_and_the_cast_are_given():
    finding = error_of(lambda: torch.linalg.cholesky(torch.eye(500).half()))
    assert finding.details["working_dtypes"] == ["float32", "float64", "complex64", "complex128"]
    assert "`op(x.float()).half()`" in finding.hint


def test_trying_dtypes_leaves_the_tensors_and_the_rng_alone():
    counts = torch.ones(3, dtype=torch.int16)
    state = torch.get_rng_state()
    assert "float32" in error_of(counts.normal_).details["working_dtypes"]
    assert counts.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_fallback_of_the_programs_own_is_one_note():
    def program():
        for _ in range(3):
            try:
                torch.linalg.svdvals(EYE.half())
            except NotImplementedError as error:
                assert "not implemented for 'Half'" in str(error)

    (finding,) = findings_of(program)
    assert (finding.severity, finding.count) == ("note", 3)


def test_a_backward_kernel_is_blamed_on_its_forward_line():
    def program():
        x = torch.eye(4).to_sparse().requires_grad_()
        y = torch.sin(x)  # culprit
        torch.sparse.sum(y).backward()

    finding = error_of(program)
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")
    assert error_of(program, level="watch").phase == "backward"


def test_an_op_of_another_package_with_no_kernel_here():
    with torch.library._scoped_library("gpu_only", "DEF") as library:
        library.define("blur(Tensor x) -> Tensor")
        library.impl("blur", lambda x: x, "CUDA")
        finding = error_of(lambda: torch.ops.gpu_only.blur(EYE), fix=True)
    assert finding.message == "`blur` has no kernel on the CPU, for any dtype"


def test_overridden_ops_give_the_same_bits_and_gradients():
    def program():
        x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
        parts = (torch.fft.rfft(x).abs(), x.quantile(0.3), torch.linalg.solve(x, x.T))
        return [*parts, *torch.autograd.grad(sum(each.sum() for each in parts), x)]

    with torchsan.guard(fix=True) as run:
        checked = program()
    assert all(map(torch.equal, checked, program()))
    assert run.findings == []
