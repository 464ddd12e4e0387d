"""A kernel that calls other ops gives what it gives without a dispatch mode."""

import pytest
import torch
import torch.nn.functional as F

import torchsan

pytestmark = pytest.mark.pristine
ENCODER = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()


@torch.library.custom_op("torchsan_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def both(function, *inputs):
    plain = function(*inputs)
    with torchsan.guard():
        return plain, function(*inputs)


@pytest.fixture
def x():
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.einsum("ij,jk", x, x),
        lambda x: torch.tensordot(x, x, 1),
        lambda x: F.bilinear(x, x, x.expand(4, 4, 4)),
        lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
        lambda x: torch.linalg.tensorinv(x, 1),
        lambda x: torch.sparse.mm(x.to_sparse(), x),
        lambda x: ENCODER.requires_grad_(False)(x[None]),
        square,
    ],
    ids=["einsum", "tensordot", "bilinear", "cdist", "tensorinv", "sparse", "encoder", "custom op"],
)
def test_autocast_reaches_the_same_parts(x, function, grad_mode):
    with grad_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(*both(function, x), rtol=0, atol=0)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [torch.linalg.pinv, torch.fft.hfft2, lambda z: torch.linalg.vecdot(z, z), torch.cov],
)
def test_a_conjugate_inside_a_kernel_counts(x, function, grad_mode):
    with grad_mode():
        torch.testing.assert_close(*both(function, torch.complex(x, x.T)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda rows: F.linear(rows, torch.ones(3, 4)),
        lambda rows: rows @ rows.transpose(1, 2),
        lambda rows: rows.reshape(2, -1, 2, 2),
        lambda rows: rows.chunk(2, -1)[0].contiguous(),
    ],
    ids=["linear", "matmul", "reshape", "chunk"],
)
def test_a_composite_op_keeps_its_kernel_for_nested_tensors(x, function, grad_mode):
    with grad_mode():
        plain, checked = both(function, torch.nested.nested_tensor([x, x[:2]]))
        torch.testing.assert_close(plain.unbind(), checked.unbind(), rtol=0, atol=0)
