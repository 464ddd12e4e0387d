"""Where CUDA's kernels differ from the CPU's, and what a substitute must leave as it is."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import error_of, findings_of
from torch._subclasses import FakeTensorMode

import torchsan.checks.index  # noqa: F401 (it fills the table)
from torchsan.core.oplog import OpLog
from torchsan.core.preconditions import table

aten, T = torch.ops.aten, torch.tensor


def rules_on_cuda(op, *args, **kwargs):
    """The rules for tensors of these sizes on CUDA, each with the real values as its subject."""
    with FakeTensorMode():
        fakes = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")
            if torch.is_tensor(each)
            else each
            for each in args
        ]
        rules = list(table()[op].rules(*fakes, **kwargs))
    real = {id(fake): each for fake, each in zip(fakes, args, strict=True)}
    return [dataclasses.replace(rule, subject=real[id(rule.subject)]) for rule in rules]


def holds_on_cuda(*call, **kwargs):
    return all(rule.holds() for rule in rules_on_cuda(*call, **kwargs))


def test_a_substitute_keeps_the_strides_of_the_result():
    x, index = torch.rand(4, 5), torch.randint(4, (3, 6)).T
    (rule,) = table()[aten.index.Tensor].rules(x, [index])
    assert x[rule.harmless()].stride() == x[index].stride() != x[index.contiguous()].stride()


def test_a_substitute_keeps_the_random_draws():
    def draws(weights):
        return torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(0))

    weights = torch.ones(9, 20).T
    (rule,) = table()[aten.multinomial.default].rules(weights, 1)
    assert torch.equal(draws(rule.harmless()), draws(weights))
    assert not torch.equal(draws(weights.contiguous()), draws(weights))


def test_cuda_does_not_read_the_first_offset_of_a_bag():
    call = aten._embedding_bag.default, torch.zeros(3, 2), T([0, 1, 2])
    assert holds_on_cuda(*call, T([2, 1, 3]))
    assert not holds_on_cuda(*call, T([0, 2, 1]))
    assert not holds_on_cuda(*call, T([0, -1]))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


WRITES = [aten.index_add.default, aten.index_copy_.default, aten.scatter_add.default]


@pytest.mark.parametrize("op", WRITES, ids=str)
def test_a_negative_index_of_a_write_is_refused(op):
    assert not holds_on_cuda(op, torch.zeros(3), 0, T([-1]), torch.ones(1))


@pytest.mark.parametrize("op", WRITES, ids=str)
def test_but_deterministic_writes_on_cuda_count_from_the_end(op, deterministic):
    assert holds_on_cuda(op, torch.zeros(3), 0, T([-3]), torch.ones(1))
    assert not holds_on_cuda(op, torch.zeros(3), 0, T([-4]), torch.ones(1))
    assert not holds_on_cuda(aten.gather.default, torch.zeros(3), 0, T([-1]))
    assert error_of(lambda: op(torch.zeros(3), 0, T([-1]), torch.ones(1))).details["value"] == -1


def test_labels_that_go_to_cudnn_are_checked():
    def call(label):
        targets = T([1, label], dtype=torch.int32)
        return aten._cudnn_ctc_loss.default, torch.zeros(5, 1, 4), targets, [5], [2], 0, True, False

    assert holds_on_cuda(*call(3))
    assert rules_on_cuda(*call(4))[0].fault().code == "label-out-of-range"


def bag(ids, **options):
    return F.embedding_bag(T(ids), torch.ones(3, 2), T([0, 1]), include_last_offset=True, **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_short_last_offset_is_a_warning(mode):
    (finding,) = findings_of(lambda: bag([1, 2], mode=mode))
    assert (finding.code, finding.severity) == ("invalid-offsets", "warning")
    assert (finding.details["value"], finding.details["bound"]) == (1, 2)


def test_ids_after_the_last_offset_are_checked_where_they_are_read():
    assert error_of(lambda: bag([1, 7], mode="max")).details["value"] == 7
    assert error_of(lambda: bag([1, 7], padding_idx=0)).details["value"] == 7
    assert [each.severity for each in findings_of(lambda: bag([1, 7]))] == ["warning"]
    call = torch.ones(3, 2), T([1, 7]), T([0, 1]), False, 0, False, None, True
    assert not rules_on_cuda(aten._embedding_bag.default, *call)[1].holds()


def experts(ends):
    return torch.ones(8, 4), torch.ones(2, 4, 4), T(ends, dtype=torch.int32)


@pytest.mark.parametrize(("ends", "value"), [([6, 3], 3), ([4, 9], 9), ([-1, 8], -1)])
def test_bad_ends_of_groups_are_a_warning_where_the_op_runs(ends, value):
    findings = findings_of(lambda: torch._grouped_mm(*experts(ends)), ignore=["nonfinite"])
    assert [(f.code, f.severity, f.details["value"]) for f in findings] == [
        ("invalid-offsets", "warning", value)
    ]


@pytest.mark.parametrize("ends", [[0, 8], [3, 8], [8, 8]])
def test_empty_and_uneven_groups_are_silent(ends):
    assert findings_of(lambda: torch._grouped_mm(*experts(ends))) == []


def test_the_grouped_kernel_gets_harmless_ends_for_bad_or_unaligned_ones():
    def rule(ends):
        (found,) = table()[aten._grouped_mm.default].rules(*experts(ends))
        return dataclasses.replace(found, multiple=4, asserts=True)

    assert rule([4, 7]).holds()
    for ends, words in (([3, 8], "no multiple of 4"), ([8, 4], "must not decrease")):
        fault = rule(ends).fault()
        assert (fault.severity, words in fault.message) == ("error", True)
        assert rule(rule(ends).harmless().tolist()).holds()


def test_a_size_in_a_hint_covers_the_whole_batch_on_an_accelerator_too(monkeypatch):
    monkeypatch.setattr(OpLog, "defer_on_cpu", True)
    batch = T([[8, 11], [1, 2]])
    finding = error_of(lambda: F.embedding(batch[:, 0], torch.zeros(8, 4)))
    assert "`nn.Embedding(12, 4)`" in finding.hint


def test_a_program_can_catch_what_cuda_raises_on_the_host(monkeypatch):
    def program():
        with pytest.raises(RuntimeError, match="non-negative"):
            T([1, -1]).bincount()

    monkeypatch.setattr(OpLog, "defer_on_cpu", True)
    assert [each.severity for each in findings_of(program)] == ["note"]
