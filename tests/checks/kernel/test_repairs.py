"""With --fix: results, dtypes, writes and gradients, and the repairs that are not made."""

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, cli, error_of, findings_of, mark

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLOAT8 = torch.float8_e4m3fn
MATRIX = torch.tensor([[4.0, 1.0, 0.5], [1.0, 3.0, 0.25], [0.5, 0.25, 2.0]])
TOP = torch.tensor([2**64 - 1, 5], dtype=torch.uint64)


def fixed(call):
    with torchsan.guard(fix=True) as run:
        result = call()
    assert {(each.code, each.severity) for each in run.findings} == {("missing-kernel", "note")}
    return result


FLOAT_CALLS = {
    "inv": torch.linalg.inv,
    "pinv": torch.linalg.pinv,
    "cholesky": torch.linalg.cholesky,
    "qr": lambda x: torch.linalg.qr(x).R,
    "eigh": lambda x: torch.linalg.eigh(x).eigenvalues,
    "logdet": torch.logdet,
    "solve": lambda x: torch.linalg.solve(x, x[0] + 1),
    "nuclear norm": lambda x: torch.linalg.matrix_norm(x, "nuc"),
    "quantile": lambda x: x.quantile(0.3, dim=1),
    "fft": lambda x: torch.fft.rfft(x).abs().to(x.dtype),
    "cdist": lambda x: torch.cdist(x, x * 2, p=1),
    "pdist": F.pdist,
    "avg_pool3d": lambda x: F.avg_pool3d(x[None, None], (1, 2, 2)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("call", FLOAT_CALLS.values(), ids=FLOAT_CALLS)
def test_half_precision_results_and_gradients_agree_with_float64(call, dtype):
    def with_gradient(x):
        result = call(x.requires_grad_())
        return result, *torch.autograd.grad(result.sum(), x)

    slack = 4 * torch.finfo(dtype).eps
    found = fixed(lambda: with_gradient(MATRIX.to(dtype)))
    for got, wanted in zip(found, with_gradient(MATRIX.double()), strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), wanted, rtol=slack, atol=slack)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_repair_equals_the_edit_that_its_note_gives(context):
    with context():
        x = MATRIX.half()
        assert torch.equal(fixed(lambda: torch.linalg.inv(x)), torch.linalg.inv(x.float()).half())
        assert torch.equal(fixed(lambda: x.quantile(0.3)), x.float().quantile(0.3).half())


@pytest.mark.parametrize(
    ("dtype", "spectrum"), [(torch.float16, torch.complex32), (torch.bfloat16, torch.complex64)]
)
def test_the_dtype_of_a_spectrum(dtype, spectrum):
    assert fixed(lambda: torch.fft.fft(MATRIX.to(dtype))).dtype == spectrum


def test_a_named_result_keeps_its_names():
    assert fixed(lambda: torch.linalg.svd(MATRIX.half())).S.dtype == torch.float16
    values, indices = fixed(lambda: TOP.max(0))
    assert (values.item(), indices.item(), indices.dtype) == (2**64 - 1, 0, torch.int64)


def test_in_place_writes_through_a_view():
    whole = torch.tensor([[1, 2], [65535, 4]], dtype=torch.uint16)
    column = whole[:, 0]
    assert fixed(lambda: column.add_(2)) is column
    assert whole.tolist() == [[3, 2], [1, 4]]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int64, torch.float32])
def test_out_is_resized_and_takes_the_wrapped_result(dtype):
    out, x = torch.empty(0, dtype=dtype), torch.tensor([1, 7], dtype=torch.uint16)
    assert fixed(lambda: torch.sub(x, 2, out=out)) is out
    assert (out.tolist(), out.dtype) == ([65535, 5], dtype)


def test_out_of_an_op_that_refuses_above_the_mode():
    out = torch.empty(0, dtype=torch.float16)
    fixed(lambda: torch.quantile(MATRIX.half(), 0.5, dim=1, out=out))
    assert out.tolist() == [1.0, 1.0, 0.5]


@pytest.mark.parametrize(
    ("call", "values", "dtype"),
    [
        (lambda: torch.tensor([1, 2]).mean(), 1.5, torch.float32),
        (lambda: F.avg_pool2d(MATRIX[None].byte(), 2)[0, 0], [2.25], torch.float32),
        (lambda: F.l1_loss(torch.tensor([1]).byte(), torch.tensor([3]).byte()), 2, torch.float32),
        (lambda: F.one_hot(torch.tensor(1, dtype=torch.int32)), [0, 1], torch.int64),
        (lambda: torch.tensor([False, True]).argmax(), 1, torch.int64),
        (lambda: torch.ones(256, dtype=torch.bool) @ torch.ones(256).bool(), True, torch.bool),
        (lambda: torch.arange(2, dtype=torch.uint32), [0, 1], torch.uint32),
        (lambda: torch.tensor([2**32 - 1]).to(torch.uint32) % 2**32, [2**32 - 1], torch.uint32),
        (lambda: torch.tensor([65535]).to(torch.uint16) + torch.tensor([1]), [65536], torch.int64),
        (lambda: MATRIX[0].to(FLOAT8) * torch.full((3,), 1e3), [4e3, 1e3, 500], torch.float32),
        (lambda: MATRIX[0].to(FLOAT8).sum(), 5.5, FLOAT8),
        (lambda: MATRIX[0][torch.tensor([2], dtype=torch.int16)], [0.5], torch.float32),
        (lambda: (-MATRIX.triu()).to_sparse().max(), 0.0, torch.float32),
        (lambda: MATRIX.to(torch.uint16).tril()[1], [1, 3, 0], torch.uint16),
        (
            lambda: F.interpolate(torch.tensor([[[2**40 + 1]]]), size=2)[0, 0],
            [2**40 + 1] * 2,
            torch.int64,
        ),
    ],
)
def test_values_and_dtypes(call, values, dtype):
    result = fixed(call)
    assert (result.tolist(), result.dtype) == (values, dtype)


def test_narrow_labels_and_ids_train_as_int64_ones_do():
    def gradient(ids, labels):
        table = MATRIX.clone().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(F.embedding(ids, table), labels), table)[0]

    ids = torch.tensor([2, 0, 2])
    assert torch.equal(fixed(lambda: gradient(ids.to(torch.uint16), ids.int())), gradient(ids, ids))


@pytest.mark.pristine
def test_a_refusal_inside_a_composite_op_is_not_taken_for_a_mismatch():
    labels = torch.tensor([1, 0], dtype=torch.int32)
    found = findings_of(lambda: F.cross_entropy(torch.ones(2, 3), labels), fix=True)
    assert [(each.family, each.severity, each.count) for each in found] == [("kernel", "note", 1)]


def test_a_bad_id_behind_a_missing_kernel_is_found_and_not_repaired():
    finding = error_of(lambda: F.embedding(torch.tensor([7]).to(torch.uint16), MATRIX), fix=True)
    assert (finding.code, finding.details["value"]) == ("index-out-of-range", 7)


def test_a_sparse_product_in_a_dtype_without_the_kernel():
    sparse = MATRIX.half().to_sparse_csr()
    assert torch.equal(fixed(lambda: sparse @ MATRIX.half()), (MATRIX @ MATRIX).half())


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: MATRIX.half() & MATRIX.half(), "no dtype that holds every float16 value"),
        (lambda: MATRIX.to(FLOAT8) * 200, "the result holds 800, and float8_e4m3fn ends at 448"),
        (lambda: torch.tensor([2**24 + 1, 1]).mean(), "float32 does not hold all integers"),
        (lambda: F.interpolate(torch.tensor([[[2**53 + 1]]]), 2), "integers from 2**53 up"),
        (lambda: torch.rand_like(TOP[1:]), "fractions, which uint64 would drop"),
        (lambda: TOP[1:] % -3, "the result holds -1, which uint64 cannot"),
        (lambda: torch.ones(2, dtype=torch.int32).normal_(), "fractions, which int32 would drop"),
        (lambda: F.softmin(MATRIX.byte(), 0), "uint8 cannot hold a score that was negated"),
        (lambda: TOP + torch.tensor([-1, 1]), "no dtype holds both uint64 and int64"),
        (lambda: TOP % -3, "both a negative value"),
        (lambda: MATRIX.to(FLOAT8).nextafter(MATRIX.to(FLOAT8)), "the next value"),
        (lambda: MATRIX.to_sparse().softmax(0), "could count as 0, or as -inf"),
        (lambda: MATRIX.to_sparse()[:1], "the result is a view"),
        (lambda: torch.zeros(10**5, 10**5, layout=torch.sparse_coo).max(), "10,000,000,000 values"),
        (lambda: torch.linalg.inv(torch.zeros(2, 2).half()), "singular"),
    ],
)
def test_where_no_route_is_exact_the_error_stands_and_says_why(call, reason):
    finding = error_of(call, fix=True)
    assert finding.code == "missing-kernel"
    assert reason in {each.title: each.text for each in finding.remarks}["not repaired"]


def test_a_refused_repair_writes_nothing():
    weights = MATRIX.to(FLOAT8)
    error_of(lambda: weights.mul_(200), fix=True)
    assert torch.equal(weights.float(), MATRIX)


def test_a_repair_is_one_note_with_its_line_count_and_edit():
    def program():
        for _ in range(4):
            torch.linalg.det(MATRIX.bfloat16())  # culprit

    (note,) = findings_of(program, fix=True)
    assert (mark(note.location), note.count) == ("culprit", 4)
    assert "`op(x.float()).bfloat16()`" in note.hint


def test_the_example_multiplies_on_a_second_device_and_here(tmp_path):
    done = cli(tmp_path, "run", "--fix", ROOT / "examples/integer_multiply.py")
    assert (done.status, done.stdout) == (0, "[256] torch.int32 on toy\n256 torch.uint32 on cpu\n")
    assert "no kernel for int32 on the toy device, so it was computed on the CPU" in done.stderr
