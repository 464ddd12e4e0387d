"""The origin is the line that made the value. Views, copies, casts, cat and padding only move it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import error_of, mark


def bad():
    return torch.arange(4) * 3  # origin


def fine():
    return torch.ones(4, dtype=torch.long)


def written():
    ids = fine()
    ids[2] = 9  # origin
    return ids


def written_through_a_mask():
    ids = torch.arange(4)
    ids[ids == 2] = 9  # origin
    return ids


def shifted_in_place():
    ids = torch.arange(4)
    ids += 6  # origin
    return ids


def filled_in():
    ids = torch.empty(2, 4, dtype=torch.long)
    ids[0] = bad()
    ids[1] = fine()
    return ids


def other_element_written():
    ids = bad()
    ids[0] = 1
    return ids


WAYS = [
    lambda: bad().view(2, 2).t().contiguous(),
    lambda: bad().float().clone().long(),
    lambda: torch.cat([fine(), bad(), fine()]),
    lambda: torch.stack([bad(), fine()]).flip(0),
    lambda: F.pad(bad(), (1, 1)),
    lambda: F.pad(fine(), (1, 1), value=9),  # origin
    lambda: bad()[torch.tensor([3, 0])].repeat(2),
    lambda: bad().masked_fill(torch.arange(4) == 0, 1),
    lambda: fine().masked_fill(torch.arange(4) == 0, 9),  # origin
    lambda: torch.where(torch.arange(4) > 1, bad(), fine()),
    lambda: torch.nn.utils.rnn.pad_sequence([bad(), fine()[:2]]),
    lambda: torch.nn.utils.rnn.pad_sequence([fine(), fine()[:2]], padding_value=9),  # origin
    lambda: torch.from_numpy(np.array([9])),  # origin
    written,
    written_through_a_mask,
    shifted_in_place,
    filled_in,
    other_element_written,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("make", WAYS)
def test_the_line_that_made_the_value(make, mode):
    def program():
        with mode():
            F.embedding(make(), torch.zeros(9, 2))

    assert mark(error_of(program).origin) == "origin"


def test_a_value_from_before_the_guard_has_no_origin():
    ids = bad()
    assert error_of(lambda: F.embedding(torch.cat([fine(), ids]), torch.zeros(9, 2))).origin is None


def test_ids_from_a_buffer_of_bytes():
    def program():
        ids = torch.frombuffer(bytearray(b"\x01\x09"), dtype=torch.uint8)  # origin
        torch.zeros(3)[ids.long()]

    assert mark(error_of(program).origin) == "origin"
