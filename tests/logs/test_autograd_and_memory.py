"""Autograd's errors as the installed torch words them, and the ways in which memory runs out."""

import traceback

import pytest
import torch


def overwritten(x):
    x.exp().add_(1).sum().backward()


def freed(x):
    loss = x.exp().sum()
    loss.backward()
    loss.backward()


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (overwritten, "saved-tensor-overwritten"),
        (freed, "graph-freed"),
        (lambda x: x.detach().sum().backward(), "loss-without-graph"),
        (lambda x: x.add_(1), "autograd-refusal"),
        (lambda x: torch.autograd.grad(x.sum(), torch.ones(1)), "autograd-refusal"),
        (lambda x: torch.empty(1 << 50), "out-of-memory"),
    ],
)
def test_what_torch_raises(explain, call, code):
    with pytest.raises(RuntimeError) as caught:
        call(torch.ones(2, requires_grad=True))
    (finding,) = explain("".join(traceback.format_exception(caught.value))).findings
    assert (finding.code, finding.location.file) == (code, __file__)


@pytest.mark.parametrize(
    ("log", "code", "words"),
    [
        (
            "RuntimeError: MPS backend out of memory (MPS allocated: 17.00 GB, other allocations: "
            "1.00 GB, max allowed: 18.13 GB). Tried to allocate 256.00 MB on private pool.",
            "out-of-memory",
            "tensors take 17 GiB of its 18.13 GiB, and 256 MiB more",
        ),
        ("RuntimeError: CUDA error: out of memory", "out-of-memory", "on the device"),
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.",
            "out-of-memory",
            "killed",
        ),
        (
            "RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed.",
            "loader-worker-killed",
            "host's memory",
        ),
    ],
)
def test_other_systems(explain, log, code, words):
    (finding,) = explain(log).findings
    assert finding.code == code
    assert words in finding.message


def test_a_worker_that_crashed_for_another_reason_is_not_guessed_at(explain):
    log = "RuntimeError: DataLoader worker (pid 12) is killed by signal: Segmentation fault."
    assert not explain(log).findings
