import itertools

import pytest
import torch
from support import both_levels, findings_of, mark
from torch.utils.data import DataLoader, DistributedSampler

DATA = torch.randn(24, 2)


def loader(data=DATA, epoch=0, **options):
    sampler = DistributedSampler(data, num_replicas=2, rank=0, **options)
    sampler.set_epoch(epoch)
    return DataLoader(data, 3, sampler=sampler)


def train(*passes):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batches in passes:
        for batch in batches:  # culprit
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()


def cut_short():
    yield from itertools.islice(loader(), 2)


def then_evaluated(epoch):
    yield from loader(epoch=epoch)
    list(loader())


@both_levels
@pytest.mark.parametrize("data", [DATA, list(DATA)], ids=["tensor", "list"])
def test_the_same_order_twice(level, data):
    [finding] = findings_of(lambda: train(loader(data), loader(data)), level=level)
    assert (finding.code, finding.severity) == ("repeated-shuffle", "warning")
    assert mark(finding.location) == "culprit"


def test_the_same_first_batches_again_and_again():
    [finding] = findings_of(lambda: train(cut_short(), cut_short(), cut_short()))
    assert finding.code == "repeated-shuffle"


@pytest.mark.parametrize(
    "program",
    [
        lambda: train(loader(), loader(epoch=1)),
        lambda: train(loader(), loader(seed=1)),
        lambda: train(loader(shuffle=False), loader(shuffle=False)),
        lambda: train(then_evaluated(0), then_evaluated(1), then_evaluated(2)),
        lambda: train(cut_short(), loader()),
        lambda: train(loader(), loader(DATA + 1)),
        lambda: (train(loader()), train(loader())),
    ],
    ids=["set_epoch", "seed", "no shuffle", "evaluation", "warm-up", "other data", "two models"],
)
def test_look_alikes_stay_silent(program):
    assert findings_of(program) == []
