"""Whole programs on CUDA, for `make test-gpu`. Those that can also run on the CPU do, as slow tests."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import error_of, findings_of, mark
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import torchsan

each_level = pytest.mark.parametrize("level", ["watch", "full"])
DEVICES = pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)
on_cuda = pytest.mark.gpu


@pytest.fixture(params=DEVICES)
def device(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield request.param
    assert torch.ones(2, device=request.param).sum().item() == 2, "the device lives on"


class Rater(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, ids):
        x = self.words(ids)  # lookup
        return self.head(x * (18.5 - ids).sqrt()[:, None])  # root


def train(model, device, last_id=0):
    optimizer = torch.optim.AdamW(model.parameters())
    for ids in DataLoader(torch.tensor([*range(18), 1, last_id]), 4):
        ids = ids.to(device)
        loss = F.cross_entropy(model(ids), ids % 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def assert_unchanged(program, level):
    """Atomic sums on a GPU differ a little from run to run."""
    results = []
    for guard in (contextlib.nullcontext(), run := torchsan.guard(level)):
        torch.compiler.reset()
        torch.manual_seed(0)
        with guard:
            results.append(program())
    assert [each for each in run.findings if each.severity != "note"] == []
    assert "bug in torchsan" not in str(run._report().unseen)
    assert results[1] == pytest.approx(results[0], rel=1e-3)


@each_level
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_a_model_trains_and_its_late_faults_get_their_lines(device, mode, level):
    def build():
        model = Rater().to(device)
        return torch.compile(model, mode=mode) if mode else model

    assert_unchanged(lambda: train(build(), device), level)
    finding = error_of(lambda: train(build(), device, last_id=20), level=level)
    assert (finding.details["value"], mark(finding.location), finding.step) == (20, "lookup", 4)
    finding = error_of(lambda: train(build(), device, last_id=19), level=level)
    assert (finding.code, mark(finding.location)) == ("outside-domain", "root")


@each_level
def test_autocast_with_a_scaler_and_loader_workers(device, level):
    def program():
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**20)
        for x in DataLoader(torch.randn(64, 2, 6), 4, num_workers=1, pin_memory=device == "cuda"):
            with torch.autocast(device, torch.float16):
                loss = model(x.to(device, non_blocking=True)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss.item()

    assert_unchanged(program, level)


@each_level
def test_an_lstm_with_dropout_and_ctc(device, level):
    def loss(last_label):
        lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.2).to(device)
        scores = lstm(torch.randn(7, 2, 4).to(device))[0].log_softmax(2)
        labels = torch.tensor([1, 2, last_label], dtype=torch.int32)  # As cuDNN wants them.
        result = F.ctc_loss(scores, labels, (7, 7), (1, 2))
        result.backward()
        return result.isfinite().item()

    assert_unchanged(lambda: loss(4), level)
    assert error_of(lambda: loss(5), level=level).code == "label-out-of-range"


@each_level
def test_an_error_that_cuda_raises_on_the_host_can_be_caught(device, level):
    def program():
        with pytest.raises(RuntimeError, match="non-negative"):
            torch.tensor([1, -1], device=device).bincount()

    assert [each.severity for each in findings_of(program, level=level)] == ["note"]


@on_cuda
@each_level
@pytest.mark.parametrize("backend", ["MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_fused_attention_with_a_length_that_is_no_multiple_of_its_tile(backend, level):
    if backend == "FLASH_ATTENTION" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere")

    def program():
        x = torch.randn(2, 2, 37, 16, device="cuda", dtype=torch.float16, requires_grad=True)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            F.scaled_dot_product_attention(x, x, x, is_causal=True).float().mean().backward()
        return x.grad.float().norm().item()

    assert_unchanged(program, level)


@on_cuda
@each_level
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_that_the_program_captures_in_a_cuda_graph(compiled, level):
    def program():
        model = Rater().cuda()
        forward = torch.compile(model) if compiled else model
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        ids, graph = torch.arange(8, device="cuda"), torch.cuda.CUDAGraph()
        side, losses = torch.cuda.Stream(), []
        for context in (torch.cuda.stream(side), torch.cuda.stream(side), torch.cuda.graph(graph)):
            torch.cuda.synchronize()
            optimizer.zero_grad()
            with context:
                loss = forward(ids).square().mean()
                loss.backward()
                optimizer.step()
            losses.append(loss.detach())
            del loss
        for _ in range(3):
            graph.replay()
        return losses[-1].item()

    assert_unchanged(program, level)


@on_cuda
@each_level
def test_what_only_cuda_takes(level):
    def program():
        ids, table = torch.tensor([0, 1, 2], device="cuda"), torch.rand(3, 2, device="cuda")
        bags = F.embedding_bag(ids, table, ids[1:])
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return bags.index_add(0, -ids[1:], table[1:]).flatten().tolist()
        finally:
            torch.use_deterministic_algorithms(False)

    assert_unchanged(program, level)


@on_cuda
def test_bad_ends_of_groups_do_not_reach_the_kernel():
    x = torch.ones(32, 16, dtype=torch.bfloat16, device="cuda")
    experts = torch.ones(2, 16, 16, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor([16, 48], dtype=torch.int32, device="cuda")
    with contextlib.suppress(torchsan.SanitizerError), torchsan.guard() as run:
        torch._grouped_mm(x, experts, ends)
    assert run.findings[0].code == "invalid-offsets"
    assert x.sum().item() == 512


@each_level
def test_ddp_on_one_rank(device, level, tmp_path):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        wrap = nn.parallel.DistributedDataParallel
        assert_unchanged(lambda: train(wrap(Rater().to(device)), device), level)
    finally:
        torch.distributed.destroy_process_group()
