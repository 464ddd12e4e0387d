"""The accelerator's path. Every machine runs it on the simulated device."""

import multiprocessing
import weakref
from collections import Counter

import pytest
import simulated
import torch
import torch.nn.functional as F
from checks.index.rows import ROWS
from support import both_levels, error_of, findings_of, mark, sampled, trained
from torch import nn

import torchsan
from torchsan._compat import devices
from torchsan.core import oplog

LEVELS = both_levels


DEVICES = {"sim": pytest.mark.simulated, "cpu": pytest.mark.slow, "cuda": pytest.mark.gpu}


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in DEVICES.items()])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("monkeypatch").setattr(oplog.OpLog, "defer_on_cpu", True)
    return request.param


def language_model(device, depth):
    layers = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(10, 8), *layers, nn.Linear(8, 10)).to(device)


def step(model, optimizer, ids, labels):
    optimizer.zero_grad()
    F.cross_entropy(model(ids), labels).backward()  # culprit
    optimizer.step()


def counts(program):
    program()
    program()
    simulated.reset()
    program()
    return simulated.state.counts.copy()


@pytest.mark.simulated
@LEVELS
@pytest.mark.parametrize("depth", [1, 4])
def test_a_step_syncs_once(level, depth):
    model, ids = language_model("sim", depth), torch.arange(10, device="sim")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert counts(lambda: step(model, optimizer, ids, ids))["syncs"] == 0
    with torchsan.guard(level=level):
        assert counts(lambda: step(model, optimizer, ids, ids))["syncs"] == 1


@pytest.mark.simulated
@pytest.mark.parametrize("op", [torch.exp, lambda x: x.t() * 2, lambda x: x.mul_(1)])
def test_an_op_costs_one_launch_and_no_allocation(op):
    x = torch.ones(3, 4, device="sim")
    plain = counts(lambda: op(x))
    with torchsan.guard():
        assert counts(lambda: op(x)) == plain + Counter(launches=1)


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
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", sampled(ROWS, 6), ids=lambda row: row.name)
def test_every_device_assert_is_caught_and_the_device_lives_on(device, level, row):
    finding = error_of(lambda: row.faulty(device), level=level)
    assert (finding.code, finding.details.get("bound")) == (row.code, row.bound)
    assert findings_of(lambda: row.healthy(device), level=level) == []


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


@LEVELS
@pytest.mark.parametrize("skips", [True, False])
def test_bad_gradients_that_the_program_skips_or_fixes_are_silent(device, level, skips):
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def program():
        for size in (2, 0, 2):
            optimizer.zero_grad()
            ((weight * torch.ones(size, device=device)).mean() * weight.sum()).backward()
            if not skips:
                weight.grad.nan_to_num_()
            elif not weight.grad.isfinite().all():
                continue
            optimizer.step()

    assert [each for each in findings_of(program, level=level) if each.severity != "note"] == []


def large(device):
    """Too large to be kept until the read."""
    values = torch.ones(8, 4096, device=device)
    values[5, 7] = -3
    return values


@pytest.mark.parametrize("log", [torch.log, torch.log_, lambda x: x.t().log().t()])
def test_operands_that_are_gone_are_computed_again(device, log):
    weight, data = nn.Parameter(torch.ones((), device=device)), large(device)
    finding = error_of(lambda: trained([weight], lambda: log(data * weight + 1).sum()))
    assert (finding.code, finding.details["count"]) == ("outside-domain", 1)
    assert sorted(finding.details["position"]) == [5, 7]
    assert finding.details["operands"][0]["value"] == -2


def test_a_random_op_is_not_run_again(device):
    weight, data = nn.Parameter(torch.ones((), device=device)), large(device)

    def loss():
        noisy = data * weight + torch.rand_like(data)
        states.append(torch.get_rng_state())
        return noisy.log().sum()  # culprit

    states = []
    finding = error_of(lambda: trained([weight], loss))
    assert (finding.code, mark(finding.location)) == ("outside-domain", "culprit")
    assert torch.equal(states[0], torch.get_rng_state())


def test_a_nan_has_the_rows_of_its_batch(device):
    weight = nn.Parameter(torch.ones((), device=device))

    def program():
        for batch in torch.utils.data.DataLoader(large("cpu"), batch_size=8):
            trained([weight], lambda: (batch.to(device) * weight).sqrt().sum())  # noqa: B023

    assert error_of(program).details["batch_rows"] == [5]


def test_an_index_that_was_mixed_on_the_device_has_its_origin(device):
    def program():
        ids = torch.arange(5, device=device)
        padding = torch.full((2,), 12, device=device)  # origin
        F.embedding(torch.cat([ids, padding, ids + 1]), torch.ones(10, 2, device=device)).tolist()

    finding = error_of(program)
    assert (finding.details["position"], mark(finding.origin)) == ([5], "origin")


def test_a_fault_that_is_read_for_a_look_at_an_integer_op_is_raised(device, capfd):
    def program():
        torch.ones(3, device=device).take(torch.tensor([3], device=device))  # culprit
        torch.ones(2, dtype=torch.uint8, device=device) * 2

    assert mark(error_of(program).location) == "culprit"
    assert "bug" not in capfd.readouterr().err


def test_a_wrap_that_starts_in_a_later_step_is_found(device):
    weight = nn.Parameter(torch.ones((), device=device))
    levels = iter([10, 20, 30, 200, 200, 200])

    def loss():
        image = torch.full((4,), next(levels), dtype=torch.uint8, device=device)
        brighter = image + image  # culprit
        return (brighter.float() * weight).sum()

    (finding,) = findings_of(lambda: trained([weight], loss, steps=6))
    assert (finding.code, mark(finding.location)) == ("integer-wraparound", "culprit")


@pytest.mark.parametrize("size", [4, 1 << 16])
@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
def test_what_an_unseen_kernel_wrote_is_not_blamed_on_the_next_op(device, make, size):
    def program():
        output = make(size, device=device)
        with torch._C._DisableTorchDispatch():
            output.fill_(torch.nan)
        total = (output * 2).sum()
        del output
        total.item()

    finding = error_of(program)
    assert finding.code in ("nonfinite-input", "uninitialized-memory")
    assert "extension" in finding.hint or "compiled kernel" in finding.hint


def test_an_optimizer_may_write_through_views(device, capfd):
    weight = nn.Parameter(torch.ones(2, dtype=torch.complex64, device=device))
    optimizer = torch.optim.Adam([weight], foreach=True)
    with torchsan.guard():
        weight.abs().sum().backward()
        optimizer.step()
    assert "bug" not in capfd.readouterr().err


def test_the_log_keeps_no_tensor_alive(device):
    with torchsan.guard():
        result = weakref.ref(torch.ones(2, device=device, requires_grad=True).exp() * 2)
        assert result() is None


def test_a_fault_from_before_an_ignore_block_is_not_dropped_in_it(device):
    table = torch.ones(3, 2, device=device)

    def program():
        rows = F.embedding(torch.tensor([3], device=device), table)  # culprit
        with torchsan.ignore():
            rows.tolist()

    assert mark(error_of(program).location) == "culprit"


@pytest.mark.simulated
@pytest.mark.parametrize("codes", [(), ("index-out-of-range",)])
def test_an_ignored_index_is_left_to_the_device(codes):
    table, ids = torch.ones(3, 2, device="sim"), torch.tensor([3], device="sim")
    with torchsan.guard(), torchsan.ignore(*codes):
        with pytest.raises(RuntimeError, match=simulated.ASSERTED):
            F.embedding(ids, table)
        simulated.reset()


@pytest.mark.simulated
def test_an_expanded_index_is_kept_at_its_own_size(monkeypatch):
    index = torch.arange(100, device="sim")[:, None].expand(100, 64)
    source, sizes, on_device = torch.ones(100, 64, device="sim"), [], simulated._on_device

    def measured(host, *rest):
        sizes.append(host.untyped_storage().nbytes() * (host.dtype is torch.int64))
        return on_device(host, *rest)

    monkeypatch.setattr(simulated, "_on_device", measured)
    with torchsan.guard():
        source.gather(0, index)
    assert max(sizes) == 800


@pytest.mark.simulated
def test_a_late_copy_is_judged_by_what_arrives():
    def copied(value):
        on_host = (torch.tensor([value], device="sim") / 0.5).log().to("cpu", non_blocking=True)
        simulated.synchronize()
        (on_host * 2).tolist()

    assert findings_of(lambda: copied(1.0)) == []
    assert error_of(lambda: copied(-1.0)).code == "outside-domain"


@pytest.mark.simulated
def test_nothing_is_read_or_kept_while_a_graph_is_captured(capfd):
    table, ids = torch.ones(3, 2, device="sim"), torch.tensor([1], device="sim")
    with torchsan.guard() as run:
        table.exp()
        simulated.reset()
        with simulated.capture():
            F.embedding(ids, table).exp()
            torch.ones(2).tolist()
        assert simulated.state.counts == Counter(launches=2, allocations=2)
    assert run.findings == []
    assert capfd.readouterr().err.rstrip().endswith(f"not checked: {oplog.GRAPHS}")


@pytest.mark.simulated
@LEVELS
def test_a_forked_process_leaves_the_device_alone(level, capfd):
    with torchsan.guard(level=level):
        F.embedding(torch.tensor([1], device="sim"), torch.ones(3, 2, device="sim"))
        work = lambda: nn.Linear(2, 2)(torch.ones(2)).tolist()  # noqa: E731
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    assert child.exitcode == 0
    assert "bug" not in capfd.readouterr().err


@pytest.mark.simulated
@pytest.mark.parametrize("option", ["fix", "shadow"])
def test_a_device_without_float64(option, capfd):
    simulated.state.has_float64 = False
    devices.has_float64.cache_clear()
    with torchsan.guard(**{option: True}):
        image = torch.full((2,), 200, dtype=torch.uint8, device="sim")
        total = torch.tensor(2**24 + 1, device="sim").float()
        for _ in range(3):
            total += (image + image).sum()
    devices.has_float64.cache_clear()
    said = capfd.readouterr().err
    assert "has no float64" in said
    assert "bug" not in said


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
