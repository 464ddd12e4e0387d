"""What the script holds for each family, and that it shows the fault with no torchsan."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checks.index.rows import ROWS
from support import sampled
from torch import nn

import torchsan
from torchsan.core.oplog import OpLog


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def train(function, values):
    parameter = nn.Parameter(values)
    function(parameter * 1).sum().backward()
    torch.optim.SGD([parameter], lr=0.1).step()


def test_a_bad_id_keeps_its_value_and_bound_and_nothing_else(reproduce):
    ids = torch.randint(50_257, (8, 512))
    ids[5, 487] = 50_257
    built = reproduce(lambda: nn.Embedding(50_257, 16)(ids))
    assert built.source == (
        "import torch\n"
        "import torch.nn.functional as F\n\n"
        "weight = torch.zeros(50257, 1)\n"
        "indices = torch.tensor([[50257]])\n\n"
        "F.embedding(indices, weight)\n"
    )
    assert type(built.failure()) is IndexError
    assert built.holds == {"indices": 1}


@pytest.mark.parametrize(
    "row", [row for row in ROWS if row.cpu_raises][::5], ids=lambda row: row.name
)
def test_an_index_fault_gives_the_same_finding_again(reproduce, row):
    built = reproduce(row.faulty)
    assert isinstance(built.failure(), IndexError | RuntimeError)
    with torchsan.guard():
        again = built.failure().finding
    assert again.code == row.code
    if "position" in built.finding.details:
        assert (again.details["value"], again.details.get("bound")) == (row.value, row.bound)


def test_a_kernel_that_checks_nothing_is_not_run(reproduce):
    counts = torch.tensor([4, -1])
    built = reproduce(lambda: torch.ones(2).repeat_interleave(counts, output_size=3))
    assert str(built.failure()) == "out of range: tensor([-1])"
    assert built.source.endswith("torch.repeat_interleave(repeats, output_size=3)\n")


def masked_softmax():
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[5] = True
    return leaf(4, 8, 8).masked_fill(mask, -torch.inf).softmax(-1)


def masked_label():
    logits = leaf(8, 8).masked_fill(torch.eye(8, dtype=torch.bool), -torch.inf)
    return F.cross_entropy(logits, torch.arange(8))


def missing_value():
    table = np.ones((16, 4), dtype=np.float32)
    table[3, 2] = np.nan
    return torch.from_numpy(table) @ leaf(4, 3)


def too_many_letters():
    scores = leaf(6, 3, 5).log_softmax(-1)
    return F.ctc_loss(scores, torch.randint(1, 5, (3, 8)), [6, 6, 6], [2, 8, 1])


FORWARD = {
    "torch.log(x)": (lambda: leaf(30, 20).log(), "nan"),
    "x.sqrt_()": (lambda: (leaf(30, 20) * 1).sqrt_(), "nan"),
    "torch.exp(x)": (lambda: (leaf(300) * 50).exp(), "inf"),
    "x / y": (lambda: leaf(30, 20).relu() / leaf(20).relu(), "nan"),
    "x.softmax(dim=-1)": (masked_softmax, "nan"),
    "torch.logdet(matrix)": (lambda: torch.logdet(leaf(5, 5) / 10 - torch.eye(5)), "nan"),
    "torch.mean(x)": (lambda: leaf(0, 4).mean(), "nan"),
    "F.nll_loss(x, target)": (masked_label, "inf"),
    "x @ y": (missing_value, "nan"),
    "F.ctc_loss(": (too_many_letters, "inf"),
}


@pytest.mark.parametrize("call", FORWARD)
def test_a_forward_nan_shrinks_to_the_culprit_on_a_value_or_two(reproduce, call):
    loss, held = FORWARD[call]
    built = reproduce(lambda: loss().sum().backward())
    assert f"result = {call}" in built.source
    assert str(built.failure()).startswith(f"the result holds {held}")
    assert sum(built.holds.values()) <= 2


def rotation(matrix):
    u, _, vh = torch.linalg.svd(matrix)
    return u @ vh * torch.rand(3, 3)


BACKWARD = {
    "torch.acos(x)": (torch.acos, torch.tensor([0.1, 1.0, 0.3])),
    "x.clone().sqrt_()": (lambda x: x.abs().sqrt_(), torch.tensor([1.0, 0.0, 3.0])),
    "torch.linalg.svd(": (rotation, torch.eye(3).repeat(4, 1, 1)),
}


@pytest.mark.parametrize("call", BACKWARD)
def test_a_backward_fault_has_the_forward_op_and_the_backward_call(reproduce, call):
    built = reproduce(lambda: train(*BACKWARD[call]))
    forward, backward, _ = built.source.splitlines()[-3:]
    assert forward.startswith(f"result = {call}")
    assert "backward(" in backward
    assert str(built.failure()).startswith("the gradient holds")


def test_a_masked_gradient_comes_in_as_the_zero_that_it_was(reproduce):
    values = torch.tensor([4.0, 0.0, 9.0])
    built = reproduce(lambda: train(lambda x: torch.where(x > 0, x.sqrt(), 0), values))
    assert "gradient = torch.zeros(1)" in built.source
    assert str(built.failure()).startswith("the gradient holds nan")


def test_an_optimizers_foreach_op_is_shown_on_one_parameter(reproduce):
    def step():
        parameters = [leaf(5), leaf(7)]
        (parameters[0].sum() + parameters[1][1:].sum()).backward()
        torch.optim.Adam(parameters, eps=0, foreach=True).step()

    built = reproduce(step)
    assert "x.addcdiv_(tensor1, tensor2, value=" in built.source
    assert str(built.failure()).startswith("the result holds nan")


def test_operands_have_the_dtype_that_autocast_gave_them(reproduce):
    def overflow():
        with torch.autocast("cpu", torch.float16):
            ((leaf(30, 30) * 200) @ (leaf(30, 30) * 200)).sum().backward()

    built = reproduce(overflow)
    assert built.source.count("dtype=torch.float16") == 2
    assert "dtype=torch.float16" in str(built.failure())


def test_many_values_that_all_matter_go_into_a_safetensors_file(reproduce):
    ranks = torch.randperm(100)
    ranks[40] = 100
    built = reproduce(lambda: torch.searchsorted(torch.rand(100), torch.rand(3), sorter=ranks))
    assert 'sorter = tensors["sorter"]' in built.source
    assert built.holds == {"sorter": 100}
    assert "out of range" in str(built.failure())


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.tensor([3, -1]).bincount(),
        lambda: (torch.tensor([1.0, -2.0], requires_grad=True) * 1).log().sum().backward(),
    ],
    ids=["index", "nonfinite"],
)
def test_the_accelerator_path_gives_a_script_too(reproduce, monkeypatch, program):
    monkeypatch.setattr(OpLog, "defer_on_cpu", True)
    built = reproduce(program, then=monkeypatch.undo)
    assert built.holds == {"x": 1}
    assert built.failure()


def by_hand_layer_norm():
    x = torch.zeros(4, 16, dtype=torch.float16, requires_grad=True)
    centred = x - x.mean(-1, keepdim=True)
    (centred / (centred.square().mean(-1, keepdim=True) + 1e-12).sqrt()).sum().backward()


def test_a_lost_eps_comes_with_the_steps_to_its_nan(reproduce):
    built = reproduce(by_hand_layer_norm)
    assert "step1 = x + 1e-12\nstep2 = torch.sqrt(step1)\nresult = x2 / step2\n" in built.source
    assert str(built.failure()).startswith("the result holds nan")


def test_a_constant_that_does_not_fit_is_refused_again(reproduce):
    built = reproduce(lambda: torch.randn(4, 9).half().masked_fill(torch.rand(4, 9) > 0.5, -1e9))
    assert built.source.endswith("torch.masked_fill(x, mask, -1000000000.0)\n")
    assert "without overflow" in str(built.failure())


def test_an_integer_that_wraps_is_compared_with_64_bits(reproduce):
    def count():
        cells = torch.tensor([1, 2, 13], dtype=torch.int8) * 10
        torch.zeros(200).index_add_(0, cells.long(), torch.ones(3))

    built = reproduce(count)
    assert str(built.failure()) == "the result is [-126], and in 64 bits [130]"


KERNELS = {
    "torch.linalg.inv(matrix)": lambda: torch.linalg.inv(torch.randn(3, 3).half()),
    "torch.fft.rfft(x)": lambda: torch.fft.rfft(torch.randn(4, 16).bfloat16()),
    "x % 7": lambda: torch.ones(4, dtype=torch.uint64) % 7,
    "torch.max(x)": lambda: torch.eye(5).to_sparse().max(),
}


@pytest.mark.parametrize("call", KERNELS)
def test_a_missing_kernel_needs_none_of_the_users_values(reproduce, call):
    with pytest.raises(RuntimeError) as plain:
        KERNELS[call]()
    built = reproduce(KERNELS[call])
    assert built.source.endswith(f"\n{call}\n")
    assert str(built.failure()) == str(plain.value)
    assert built.holds == {}


def test_a_mismatch_keeps_its_shapes_and_none_of_the_data(reproduce):
    built = reproduce(lambda: nn.Linear(400, 120, bias=False)(torch.rand(64, 576)))
    assert built.source == (
        "import torch\n\nx = torch.zeros(64, 576)\ny = torch.zeros(400, 120)\n\nx @ y\n"
    )
    assert not any(built.holds.values())


@pytest.mark.parametrize(
    ("program", "words"),
    sampled(
        [
            (
                lambda: nn.GRU(3, 5)(torch.rand(7, 2, 3), torch.rand(1, 4, 5)),
                "Expected hidden size",
            ),
            (lambda: nn.BatchNorm2d(3)(torch.rand(2, 5, 4, 4)), "should contain 5 elements not 3"),
            (lambda: F.cross_entropy(torch.rand(6, 3), torch.ones(4).long()), "batch_size (6)"),
            (lambda: nn.Conv2d(3, 4, 3)(torch.rand(2, 3, 8, 8).double()), "(double)"),
            (lambda: torch.rand(4, 6).view(5, -1), "is invalid for input"),
            (lambda: torch.cat([torch.rand(4, 6), torch.rand(4, 7)]), "size 6 but got size 7"),
            (lambda: torch.rand(4) + torch.rand(4, device="meta"), "device"),
        ],
        2,
    ),
)
def test_a_mismatch_from_a_layer_a_function_or_an_op(reproduce, program, words):
    built = reproduce(program)
    assert words in str(built.failure())
