"""The accelerator's path. Every machine runs it on CPU tensors, and counts the reads."""

import pytest
import torch
import torch.nn.functional as F
from checks.index.rows import ROWS
from support import error_of, findings_of, mark, trained
from torch import nn
from torch.profiler import profile

import torchsan
from torchsan.core import oplog, ranges

LEVELS = pytest.mark.parametrize("level", ["full", "watch"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(oplog.OpLog, "defer_on_cpu", request.param == "cpu")
    return request.param


def language_model(device, depth):
    layers = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(10, 8), *layers, nn.Linear(8, 10)).to(device)


def step(model, optimizer, ids, labels):
    optimizer.zero_grad()
    F.cross_entropy(model(ids), labels).backward()  # culprit
    optimizer.step()


@LEVELS
@pytest.mark.parametrize("depth", [1, 8])
def test_a_step_reads_from_the_device_once(level, depth, monkeypatch):
    monkeypatch.setattr(oplog.OpLog, "defer_on_cpu", True)
    model, ids = language_model("cpu", depth), torch.arange(10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    lists, take = [], ranges.Buffer.take
    monkeypatch.setattr(ranges.Buffer, "take", lambda buffer: lists.append(1) or take(buffer))

    def reads():
        step(model, optimizer, ids, ids)
        step(model, optimizer, ids, ids)
        lists.clear()
        with profile() as profiler:
            step(model, optimizer, ids, ids)
        syncs = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
        return len(lists) + sum(event.name in syncs for event in profiler.events())

    plain = reads()
    with torchsan.guard(level=level):
        assert reads() == plain + 1


@LEVELS
@pytest.mark.parametrize(("bad_id", "bad_label"), [(12, 0), (0, 12)])
def test_a_bad_index_stops_the_step_before_the_update(device, level, bad_id, bad_label):
    model = language_model(device, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = [parameter.clone() for parameter in model.parameters()]
    ids, labels = (torch.tensor([1, last], device=device) for last in (bad_id, bad_label))
    with pytest.raises(IndexError) as caught, torchsan.guard(level=level):
        step(model, optimizer, ids, labels)
    finding = caught.value.finding
    assert (finding.details["value"], finding.details["bound"], mark(finding.location)) == (
        12,
        10,
        "culprit",
    )
    assert all(map(torch.equal, before, model.parameters()))
    assert ids.tolist() == [1, bad_id]


@LEVELS
def test_every_device_assert_is_caught_and_the_device_lives_on(device, level):
    for row in ROWS:
        finding = error_of(lambda: row.faulty(device), level=level)  # noqa: B023
        assert (finding.code, finding.details.get("bound")) == (row.code, row.bound), row
        assert findings_of(lambda: row.healthy(device), level=level) == [], row  # noqa: B023


@LEVELS
def test_results_are_unchanged(device, level):
    def weights(guard):
        torch.manual_seed(0)
        model, ids = language_model(device, 2), torch.arange(10, device=device)
        optimizer = torch.optim.Adam(model.parameters())
        with guard:
            for _ in range(3):
                step(model, optimizer, ids, ids)
        return list(model.parameters())

    assert all(map(torch.equal, weights(torchsan.guard(level=level)), weights(torch.enable_grad())))


FAULTS = {
    "log-of-zero": lambda w: (w * 0).log(),  # culprit
    "outside-domain": lambda w: (w - 2).sqrt(),  # culprit
    "division-by-zero": lambda w: w / (w - 1),  # culprit
    "overflow": lambda w: (w * 100).exp(),  # culprit
    "infinite-gradient": lambda w: (w - 1).sqrt(),  # culprit
    "fully-masked-row": lambda w: (w - torch.inf).softmax(0),  # culprit
}


@pytest.mark.parametrize("code", FAULTS)
def test_full_names_the_cause_from_ranges_alone(device, code):
    weight = nn.Parameter(torch.ones(2, device=device))
    finding = error_of(lambda: trained([weight], lambda: FAULTS[code](weight).sum()))
    assert (finding.code, mark(finding.location)) == (code, "culprit")
    assert weight.tolist() == [1, 1]


def test_masks_and_handled_values_are_silent(device):
    weight = nn.Parameter(torch.ones(2, device=device))
    mask = torch.tensor([0, -torch.inf], device=device)

    def program():
        trained([weight], lambda: (weight + mask).softmax(0)[0], steps=3)
        (torch.zeros(2, device=device) / 0).nan_to_num().sum().item()

    assert findings_of(program) == []


def test_a_result_that_is_read_is_blamed(device):
    finding = error_of(lambda: (torch.zeros(2, device=device) / 0).sum().item())  # culprit
    assert mark(finding.location) == "culprit"


@pytest.mark.gpu
@LEVELS
def test_streams_and_graph_capture_keep_working(level):
    table, ids = nn.Embedding(10, 4).cuda(), torch.arange(4, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad(), torchsan.guard(level=level) as run:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = table(ids)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            captured = table(ids)
        graph.replay()
    assert torch.equal(captured, expected)
    assert run.findings == []
