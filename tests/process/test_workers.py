"""Threads, pools and DataLoader workers are checked, and what they hand on stays an error."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import error_of, findings_of, mark
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchsan


def bad_lookup():
    ids = torch.arange(3) + 1  # origin
    return torch.zeros(3)[ids]  # culprit


def test_an_error_that_ends_a_thread_is_shown_and_raised_when_the_guard_ends(capsys):
    def program():
        thread = threading.Thread(target=bad_lookup)
        thread.start()
        thread.join()

    finding = error_of(program)
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")
    assert "Traceback" not in capsys.readouterr().err


def test_a_pool_that_is_older_than_the_guard_is_checked_while_it_lasts():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert mark(error_of(lambda: pool.submit(bad_lookup).result()).origin) == "origin"
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0


def test_an_error_in_a_future_that_nobody_reads_stands():
    with ThreadPoolExecutor(1) as pool:
        assert error_of(lambda: pool.submit(bad_lookup).exception()).severity == "error"


def test_an_error_from_a_future_that_the_program_catches_is_a_note():
    def program():
        with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError):
            pool.submit(bad_lookup).result()

    assert [finding.severity for finding in findings_of(program)] == ["note"]


class Samples(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 6

    def __getitem__(self, number):
        return self.make(number)


def loader(make):
    return DataLoader(Samples(make), batch_size=2, num_workers=1)


def test_an_error_in_a_worker_keeps_its_finding():
    with pytest.raises(IndexError) as caught, torchsan.guard() as run:
        list(loader(lambda number: bad_lookup()))
    assert mark(caught.value.finding.location) == "culprit"
    assert [finding.severity for finding in run.findings] == ["error"]


def test_an_error_that_a_worker_catches_is_a_note():
    def tolerant(number):
        try:
            return bad_lookup()
        except IndexError:
            return torch.zeros(3)

    assert [f.severity for f in findings_of(lambda: list(loader(tolerant)))] == ["note"]


def test_a_label_made_in_a_worker_has_its_origin_batch_and_row():
    def label(number):
        return torch.tensor(number) - 2 * (number // 4)  # origin

    def program():
        for labels in loader(label):
            F.cross_entropy(torch.zeros(2, 3), labels)

    finding = error_of(program)
    assert mark(finding.origin) == "origin"
    assert (finding.details["batch"], finding.details["batch_rows"]) == (1, [1])


def test_a_nan_produced_in_a_worker_is_blamed_there():
    def scaled(number):
        return torch.ones(1) * (number - 3) / (number - 3)  # culprit

    def program():
        model = nn.Linear(1, 1)
        for batch in loader(scaled):
            model(batch).sum().backward()

    finding = error_of(program)
    assert (finding.code, mark(finding.location)) == ("division-by-zero", "culprit")
    assert (finding.details["batch"], finding.details["batch_rows"]) == (1, [1])


def test_a_spawned_worker_is_checked(run):
    outcome = run(
        """
        import torch
        from torch.utils.data import DataLoader

        def collate(samples):
            return torch.zeros(3)[torch.tensor(samples)]  # culprit

        if __name__ == "__main__":
            list(DataLoader([1, 5], collate_fn=collate, num_workers=1, multiprocessing_context="spawn"))
        """
    )
    assert outcome.status == 66
    assert [mark(finding["location"]) for finding in outcome.findings] == ["culprit"]
