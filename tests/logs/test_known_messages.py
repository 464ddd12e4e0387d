"""Each known message gives one finding, of the right code, with the numbers that it holds."""

import re
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from torchsan.findings import catalogue
from torchsan.logs.wordings import known

INDEX, LABEL = "index-out-of-range", "label-out-of-range"
PROBABILITY, EDGE = "probability-out-of-range", "edge-out-of-range"
SHAPE = "shape-mismatch"

ASSERTS = {
    INDEX: [
        "srcIndex < srcSelectDimSize",
        'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"',
        'idx_dim >= 0 && idx_dim < index_size && "scatter gather kernel index out of bounds"',
        'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"',
        "input[emb] < numRows",
        '!has_invalid_index && "Invalid input index in EmbeddingBag: index out of range"',
        'index >= -sizes[i] && index < sizes[i] && "index out of bounds"',
        '-sizes[i] <= index && index < sizes[i] && "index out of bounds"',
        'index >= -sizes_[i] && index < sizes_[i] && "index out of bounds"',
        "indexValue >= 0 && indexValue < src.sizes[dim]",
        "indexValue >= 0 && indexValue < tensor.sizes[dim]",
        "dstIndex < dstAddDimSize",
        "dstIndex < static_cast<IndexType>(dstAddDimSize)",
        "dstIndex < dstCopyDimSize",
        'idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"',
        'idx >= -self_dim_size && idx < self_dim_size && "index out of bounds"',
        'idx < numel && idx >= -numel && "cuda_take_put_kernel() index out of bounds"',
        "maxind >= 0 && maxind < outputImageSize",
        "index >= 0 && index < outputImageSize",
        "index out of bounds: 0 <= tmp4 < 32000",
        "index out of bounds: 0 <= tmp12 < 1 + ks0",
        "index out of bounds: 0 <= tl.broadcast_to(tmp4, [XBLOCK, R0_BLOCK]) < 512",
    ],
    LABEL: [
        "t >= 0 && t < n_classes",
        "cur_target >= 0 && cur_target < n_classes",
        "t < n_classes",
        'target_k >= 0 && target_k < dim && "target index is out of bounds"',
    ],
    PROBABILITY: [
        "input >= 0. && input <= 1.",
        "*input >= 0. && *input <= 1.",
        "input_val >= zero && input_val <= one",
        "target_val >= zero && target_val <= one",
        "0 <= p1 && p1 <= 1",
        "0 <= p4 && p4 <= 1",
    ],
    "nan-refused": [
        "THCNumerics<T>::ge(val, zero)",
        "val >= zero",
        "!THCNumerics<scalar_t>::isnan(val)",
        "!at::_isnan(val)",
        "!_isinf(val)",
        "probability tensor contains either `inf`, `nan` or element < 0",
    ],
    "invalid-sampling-weights": [
        "sum > accZero",
        "cumdist[size - 1] > static_cast<scalar_t>(0)",
        "!THCNumerics<scalar_t>::lt(val, zero)",
        "!(val < zero)",
    ],
    "invalid-distribution-parameter": [
        'lambda >= 0 && "invalid Poisson rate, expected rate to be non-negative"'
    ],
    "negative-count": ["repeat >= 0"],
    "invalid-offsets": ["end >= begin"],
    "size-mismatch": ["*totalElements <= srcSize", "result_size == cumsum_ptr[size - 1]"],
    "assertion-failed": ["input[0] != 0", "", "rows_left > 0"],
}
ASSERT_LINES = {
    "cuda": "Kernel.cu:88: run: block: [0,0,0], thread: [{thread},0,0] Assertion `{text}` failed.",
    "rocm": "Kernel.hip:88: void run(long *): Device-side assertion `{text}' failed.",
}


@pytest.mark.parametrize("line", ASSERT_LINES.values(), ids=ASSERT_LINES)
@pytest.mark.parametrize(("code", "text"), [(c, t) for c, all_ in ASSERTS.items() for t in all_])
def test_a_device_assert_is_folded_and_translated(explain, line, code, text):
    log = "\n".join(line.format(thread=thread, text=text) for thread in range(40))
    (finding,) = explain(log).findings
    assert (finding.code, finding.details["log_lines"]) == (code, 40)
    assert finding.details["traceback_reliable"] is False


OTHER_BUILDS = [
    ("index out of range at /build/aten/src/TH/generic/THTensorMath.c:343", INDEX, {}),
    (
        "index out of range: Tried to access index 512 out of table with 511 rows.",
        INDEX,
        {"value": 512},
    ),
    ("Invalid index in gather at /build/TH/generic/THTensorMath.c:600", INDEX, {}),
    ("Assertion `cur_target >= 0 && cur_target < n_classes' failed. at /THNN/C.c:87", LABEL, {}),
    ("Assertion `x >= 0. && x <= 1.' failed. input value should be between 0~1", PROBABILITY, {}),
    ("kernel, /tmp/cache/ab/cab.cpp:21, index out of bounds: 0 <= tmp4 < 10L", INDEX, {}),
    ("value cannot be converted to type Half without overflow: -1e+09", "constant-overflow", {}),
    ("\"LayerNormKernelImpl\" not implemented for 'Half'", "missing-kernel", {"dtype": "float16"}),
    ("\"triu_tril\" not implemented for 'BFloat16'", "missing-kernel", {"dtype": "bfloat16"}),
    ("\"mul_cuda\" not implemented for 'Float8_e4m3fn'", "missing-kernel", {}),
    ("\"exp\" not implemented for 'torch.LongTensor'", "missing-kernel", {"dtype": "int64"}),
    ("_th_addmm is not implemented for type torch.cuda.LongTensor", "missing-kernel", {}),
    ("_th_addmm_out not supported on CPUType for Half", "missing-kernel", {"dtype": "float16"}),
    ("MPS does not support cumsum op with int64 input", "missing-kernel", {"dtype": "int64"}),
    ("No available kernel.  Aborting execution.", "missing-kernel", {}),
    ("Conv3D is not supported on MPS", "missing-kernel", {}),
    ("BFloat16 is not supported on MPS", "missing-kernel", {}),
    ("Cannot convert a MPS Tensor to float64 dtype as the MPS", "missing-kernel", {}),
    (
        "The operator 'aten::index.Tensor' is not current implemented for the MPS device.",
        "missing-kernel",
        {"backend": "MPS"},
    ),
    (
        "Could not run 'torchvision::nms' with arguments from the 'CUDA' backend.",
        "missing-kernel",
        {"backend": "CUDA"},
    ),
    ("Unknown combination of data type kInt and language kCuda", "missing-kernel", {}),
    ("Encountered an index error. Please ensure that all indices in 'edge_index' point", EDGE, {}),
    ("Check failed: HasVertex(src) && HasVertex(dst) Invalid vertices: src=9 dst=6", EDGE, {}),
    ("Current CUDA Device does not support bfloat16.", "missing-kernel", {"dtype": "bfloat16"}),
    ("MPS: Unsupported Border padding mode", "missing-kernel", {}),
    ("Detected more unique values in `target` than expected.", LABEL, {}),
    ("the logits of block 3 hold NaN", "nan-refused", {}),
    ("Loss became infinite or NaN at iteration=40!", "nan-loss", {}),
    ("Minimum loss scale reached (0.0001).", "nan-gradient", {}),
    ("Current loss scale already at minimum - cannot decrease scale anymore.", "nan-gradient", {}),
]


@pytest.mark.parametrize(("message", "code", "details"), OTHER_BUILDS)
def test_messages_of_other_versions_and_devices(explain, message, code, details):
    log = (
        f'Traceback (most recent call last):\n  File "a.py", line 3, in f\nRuntimeError: {message}'
    )
    (finding,) = explain(log).findings
    assert (finding.code, finding.location.line) == (code, 3)
    assert finding.details.items() >= {**details, "traceback_reliable": True}.items()


X, SEVEN, EDGES = torch.zeros(3, 4), tensor([7]), tensor([[0, 1], [1, 5]])
NAN = X * torch.nan
PAST_THREE = {"value": 7, "bound": 3}


def pyg():
    import torch_geometric

    return torch_geometric


def dgl():
    return pytest.importorskip("dgl")


def anomaly():
    with torch.autograd.detect_anomaly():
        (X.clone().requires_grad_().sqrt() * 0).sum().backward()


def clip_nan():
    weight = torch.nn.Parameter(X)
    weight.grad = NAN
    torch.nn.utils.clip_grad_norm_([weight], 1, error_if_nonfinite=True)


LIVE = [
    (lambda: F.embedding(SEVEN, X), INDEX, {}),
    (lambda: F.embedding(SEVEN, X.clone(), max_norm=1.0), INDEX, {"value": 7}),
    (lambda: F.embedding_bag(SEVEN[None], X), INDEX, PAST_THREE),
    (lambda: F.embedding_bag(SEVEN[None], X.double(), mode="sum"), INDEX, {"value": 7}),
    (lambda: X[SEVEN], INDEX, PAST_THREE),
    (lambda: X.index_select(1, SEVEN), INDEX, {"value": 7, "bound": 4}),
    (lambda: X.gather(0, tensor([[-100]])), INDEX, {"value": -100, "bound": 3}),
    (lambda: X.index_copy(0, SEVEN, X[:1]), INDEX, PAST_THREE),
    (lambda: X.take(tensor([77])), INDEX, {"value": 77, "bound": 12}),
    (lambda: F.one_hot(SEVEN, 3), INDEX, {}),
    (lambda: F.max_unpool1d(X[None], torch.full((1, 3, 4), 77), 2), INDEX, {"value": 77}),
    (lambda: torch.searchsorted(X[0, :1], 1.0, sorter=SEVEN), INDEX, {}),
    (lambda: F.cross_entropy(X[:1], SEVEN), LABEL, {"value": 7}),
    (lambda: F.multi_margin_loss(X[:1], SEVEN), LABEL, {}),
    (lambda: F.multilabel_margin_loss(X, torch.full((3, 4), 7)), LABEL, {}),
    (lambda: F.binary_cross_entropy(X + 2, X), PROBABILITY, {}),
    (lambda: F.binary_cross_entropy(X, X + 2), PROBABILITY, {}),
    (lambda: torch.bernoulli(X + 2), PROBABILITY, {}),
    (lambda: torch.poisson(X - 1), "invalid-distribution-parameter", {}),
    (lambda: torch.normal(X, X - 1), "invalid-distribution-parameter", {}),
    (lambda: torch.multinomial(X, 1), "invalid-sampling-weights", {}),
    (lambda: X[:1].repeat_interleave(-SEVEN, 0), "negative-count", {}),
    (lambda: torch.bincount(-SEVEN), "negative-count", {}),
    (lambda: X.masked_scatter(X == 0, X[0]), "size-mismatch", {}),
    (lambda: F.ctc_loss(X[:, None], tensor([[1]]), [9], [1]), "size-mismatch", {}),
    (lambda: F.embedding_bag(tensor([1]), X, tensor([1])), "invalid-offsets", {}),
    (lambda: torch._assert_async(tensor(0)), "assertion-failed", {}),
    (lambda: torch.multinomial(NAN, 1), "nan-refused", {}),
    (lambda: torch.distributions.Normal(NAN, 1), "nan-refused", {}),
    (lambda: torch.distributions.Categorical(logits=NAN), "nan-refused", {}),
    (lambda: torch.distributions.Normal(torch.cat([X + 0.5] * 9 + [NAN]), 1), "nan-refused", {}),
    (lambda: torch.linalg.svd(NAN), "nan-refused", {}),
    (lambda: torch.histc(NAN), "nan-refused", {}),
    (lambda: int(NAN.sum().item()), "nan-refused", {}),
    (anomaly, "nan-gradient", {}),
    (clip_nan, "nan-gradient", {}),
    (lambda: X.half().masked_fill(X == 0, -1e9), "constant-overflow", {"dtype": "float16"}),
    (lambda: X.int().fill_(2**40), "constant-overflow", {"dtype": "int32"}),
    (lambda: X.long().fill_(torch.inf), "constant-overflow", {"dtype": "int64"}),
    (lambda: torch.cdist(X.half(), X.half()), "missing-kernel", {"dtype": "float16"}),
    (lambda: torch.fft.rfft(X.bfloat16()), "missing-kernel", {"dtype": "bfloat16"}),
    (lambda: torch.linalg.inv(X[:, :3].half()), "missing-kernel", {"dtype": "float16"}),
    (lambda: X.half().quantile(0.5), "missing-kernel", {}),
    (lambda: X.bfloat16().numpy(), "missing-kernel", {"dtype": "bfloat16"}),
    (lambda: X.clone().requires_grad_().igamma(X).sum().backward(), "missing-kernel", {}),
    (lambda: X.long().mean(), "missing-kernel", {"dtype": "int64"}),
    (lambda: X.to_sparse().softmax(0), "missing-kernel", {"backend": "SparseCPU"}),
    (
        lambda: torch.sparse_coo_tensor(EDGES, X[0, :2], (3, 3), check_invariants=True),
        EDGE,
        {"value": 5, "bound": 3},
    ),
    (lambda: X @ X, SHAPE, {"value": 4, "bound": 3}),
    (lambda: X + X.T, SHAPE, {"value": 4, "bound": 3}),
    (lambda: X.sum(5), SHAPE, {}),
    (lambda: X.view(5), SHAPE, {"value": 12}),
    (lambda: torch.cat([X, X.T]), SHAPE, {"value": 3, "bound": 4}),
    (lambda: torch.stack([X, X.T]), SHAPE, {}),
    (lambda: F.conv1d(X, torch.ones(1, 2, 1)), SHAPE, {"value": 3, "bound": 2}),
    (lambda: F.cross_entropy(X, EDGES[0]), SHAPE, {"value": 3, "bound": 2}),
    (lambda: F.binary_cross_entropy(X[:, :1], X[:, 0]), SHAPE, {}),
    (lambda: torch.nn.GRU(4, 2)(X, X), SHAPE, {}),
    (lambda: X @ X.T.double(), "dtype-mismatch", {"dtype": "float32"}),
    (lambda: F.conv1d(X.double(), X[None], X[0, :1]), "dtype-mismatch", {"dtype": "float64"}),
    (lambda: X + X.to("meta"), "device-mismatch", {}),
    (lambda: pyg().nn.GCNConv(4, 4)(X, EDGES), EDGE, {"value": 5, "bound": 3}),
    (lambda: pyg().nn.SAGEConv(4, 4)(X, EDGES), EDGE, {"bound": 3}),
    (lambda: pyg().nn.SAGEConv(4, 4)(X, EDGES.flip(0)), EDGE, {"value": 5, "bound": 3}),
    (lambda: pyg().data.Data(X, EDGES).validate(), EDGE, {"value": 5, "bound": 3}),
    (lambda: pyg().nn.SAGEConv(4, 4)(X, EDGES.float()), "malformed-edges", {}),
    (lambda: dgl().graph(([0], [5]), num_nodes=3), EDGE, {"value": 5, "bound": 3}),
    (lambda: dgl().graph(([0], [1])).ndata.update(x=X), "feature-count-mismatch", {"value": 3}),
    (lambda: dgl().nn.GraphConv(4, 4)(dgl().graph(([0], [2])), X), "zero-in-degree", {}),
]


def log_of(call):
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off.
    with pytest.raises(Exception) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("call", "code", "details"), LIVE)
def test_what_the_installed_libraries_raise(explain, call, code, details):
    (finding,) = explain(log_of(call)).findings
    assert (finding.code, finding.location.file) == (code, __file__)
    assert finding.details.items() >= {**details, "traceback_reliable": True}.items()


@pytest.mark.parametrize(
    "call",
    [
        lambda: [][0],
        lambda: X.numpy()[7],
        lambda: X.numpy() @ X.numpy(),
        lambda: X.numpy().reshape(5),
        lambda: X[0, 0][0],
        lambda: torch.distributions.Normal(X, -1.0),
        lambda: 10.0**400,
    ],
)
def test_another_error_is_not_guessed_at(explain, call):
    log = log_of(call)
    report = explain(log)
    assert not report.findings
    assert re.findall(r"^\w+Error: .{,30}", log, re.MULTILINE)[-1] in report.unseen[0]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            "Expected all tensors to be on the same device, but got mat1 is on cpu, different from "
            "other tensors on cuda:0 (when checking argument in method wrapper_CUDA_addmm)",
            "one tensor is on cpu, and another on cuda:0",
        ),
        (
            "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) "
            "should be the same",
            "the tensors of one op are on different devices",
        ),
        (
            "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) "
            "should be the same",
            "one tensor is float16, and another float32",
        ),
        (
            "size mismatch, m1: [64 x 9216], m2: [4096 x 10] at THTensorMath.cpp:41",
            "a layer or a matrix product takes 4096 features, and gets 9216",
        ),
    ],
)
def test_mismatches_of_other_devices_and_releases(explain, error, message):
    assert [each.message for each in explain(f"RuntimeError: {error}").findings] == [message]


@pytest.mark.parametrize("entry", known().values(), ids=known())
def test_an_entry_agrees_with_the_catalogue(entry):
    assert catalogue.lookup(entry.code).family == entry.family
    assert set(entry.narrower) <= set(known())
