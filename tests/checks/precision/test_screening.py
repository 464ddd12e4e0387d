import contextlib
import itertools

import torch

import torchsan
from torchsan.checks import precision
from torchsan.checks.precision import screening

DTYPES = (
    *(torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64),
)
CALLS = (
    *(torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.maximum, torch.eq, torch.dot),
    torch.bitwise_left_shift,
    lambda a, b: a.to(b.dtype),
    lambda a, b: a.clone().copy_(b),
    lambda a, b: torch._foreach_copy_([a.clone()], [b]),
    lambda a, b: torch.cat([a, b]),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.sum(dtype=b.dtype),
    lambda a, b: a.cumsum(0, dtype=b.dtype),
    lambda a, b: a.index_put((torch.tensor([0]),), b, accumulate=True),
    lambda a, b: a.masked_fill(a > 0, 3),
    lambda a, b: torch.arange(3, dtype=b.dtype),
    lambda a, b: a < 2**63,
)


def test_no_observer_wants_a_call_that_is_screened_out(monkeypatch):
    prepare, verdicts, screened_out, missed = precision._Watcher._prepare, [], [], []

    def lets_all_pass(name, dtypes):
        verdicts.append((screening.may_be_wanted(name, dtypes), name, dtypes))
        return True

    def checked(watcher, run):
        observers = prepare(watcher, run)
        if verdicts and not verdicts[-1][0] and not watcher._copies.alive:
            (missed if observers else screened_out).append(verdicts[-1])
        verdicts.clear()
        return observers

    monkeypatch.setattr(precision, "may_be_wanted", lets_all_pass)
    monkeypatch.setattr(precision._Watcher, "_prepare", checked)
    with torchsan.guard(keep_going=True, ignore=["precision"]):
        for call, left, right in itertools.product(CALLS, DTYPES, DTYPES):
            with contextlib.suppress(RuntimeError):
                call(torch.tensor([1.0], dtype=left), torch.tensor([1.0], dtype=right))
    assert missed == []
    assert len(screened_out) > 100
