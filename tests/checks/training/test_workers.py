"""DataLoader workers that repeat each other."""

import numpy as np
import pytest
import torch
from checks.training.tables import Programs
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore")
programs = Programs()
faulty, healthy = programs.faulty, programs.healthy
NOISE = torch.Generator()


class Noisy(Dataset):
    def __init__(self, draw):
        self.draw = draw
        self.transforms = [np.random.default_rng(0)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(index + float(self.draw(self, index)))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(float, self.rows(get_worker_info()))


def train_on(dataset, workers=2, epochs=1, trains=True, **options):
    weight = torch.ones((), requires_grad=True)
    loader = DataLoader(dataset, batch_size=2, num_workers=workers, **options)
    for _ in range(epochs):
        for x in loader:  # culprit
            if trains:
                (weight * x).sum().backward()


def own(dataset, index):
    return dataset.transforms[0].random()


@faulty("repeated-data", "`dataset.transforms[0]`")
def a_generator_in_the_dataset():
    train_on(Noisy(own))


@faulty("repeated-data", "`NOISE`")
def a_generator_in_the_module():
    train_on(Noisy(lambda *_: torch.rand((), generator=NOISE)))


@faulty("repeated-data", "`np.random` in each epoch")
def seeded_by_the_workers_id_alone():
    train_on(Noisy(lambda *_: np.random.rand()), workers=1, epochs=2, worker_init_fn=np.random.seed)


@faulty("repeated-data", "each sample comes 2 times")
def a_stream_that_is_not_split():
    train_on(Stream(lambda worker: range(6)))


@healthy
def the_global_generators():
    train_on(Noisy(lambda *_: np.random.rand() + torch.rand(())), epochs=2)


@healthy
def a_validation_set_with_fixed_noise():
    train_on(Noisy(own), trains=False)


@healthy
def one_shuffle_that_the_workers_split():
    train_on(Stream(lambda worker: np.random.default_rng(0).permutation(12)[worker.id :: 2]))


@healthy
def a_constant_stream():
    train_on(Stream(lambda worker: [1] * 6))


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
