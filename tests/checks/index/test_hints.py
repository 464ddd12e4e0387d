"""The hint names the cause that the numbers and the model show."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import error_of
from torch import nn

T, zeros = torch.tensor, torch.zeros


def lookup(name, ids, **options):
    """Look `ids` up in a table of 8 rows that a model holds under `name`."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(name, nn.Embedding(8, 4, **options))

        def forward(self, ids):
            return getattr(self, name)(ids)

    return Model()(ids)


def loss(labels, classes):
    return F.cross_entropy(zeros(len(labels), classes), T(labels))


HINTS = {
    "added token": (lambda: lookup("words", T([0, 9])), "`nn.Embedding(10, 4)`"),
    "a later column": (
        lambda: lookup("words", T([[8, 11], [1, 2]])[:, 0]),
        "`nn.Embedding(12, 4)`",
    ),
    "a later batch": (lambda: F.cross_entropy(zeros(2, 3), T([1, 3, 5, 0])[:2]), "at least 6"),
    "labels in a table": (
        lambda: F.cross_entropy(zeros(2, 3), T([[40, 0], [25, 4]])[:, 1]),
        "at least 5",
    ),
    "raw ids beside": (lambda: lookup("words", T([[9, 70412]] * 2)[:, 0]), "`nn.Embedding(10, 4)`"),
    "ids from 1": (lambda: lookup("users", T([1, 8])), "count from 1, subtract 1"),
    "raw ids": (lambda: lookup("users", T([70412, 3])), "return_inverse=True"),
    "-100 as a token": (lambda: lookup("words", T([3, -100])), "labels == -100"),
    "-1 as padding": (lambda: lookup("words", T([3, -1])), "`ids + 1`, with an embedding of 9"),
    "-1 as the last": (lambda: zeros(8).gather(0, T([-1])), "if it means the last, write 7"),
    "signed bytes": (lambda: F.embedding(T([97, -61]), zeros(256, 2)), "`torch.uint8`"),
    "randint": (lambda: zeros(1)[torch.randint(1, 2, (3,))], "should be 1 here"),
    "positions by name": (lambda: lookup("pos_embed", T([7, 8, 9])), "sequence of 10 is longer"),
    "positions after padding": (
        lambda: lookup("position_embeddings", T([7, 8]), padding_idx=1),
        "sequence of 7 is longer than the 6 positions",
    ),
    "positions by arange": (lambda: lookup("table", torch.arange(11)), "position table"),
    "not positions": (lambda: lookup("type_of_post", T([0, 8])), "`nn.Embedding(9, 4)`"),
    "token types": (lambda: lookup("token_type_embeddings", T([8])), "`token_type_ids`"),
    "NaN cast": (lambda: zeros(3)[T([math.inf]).long()], "cast to an integer"),
    "empty tensor": (lambda: zeros(0, 4)[T([0])], "can be empty"),
    "differences": (lambda: zeros(24).gather(0, T([-3, -5])), "(-5 here)"),
    "length as an index": (lambda: zeros(5)[T([2, 5])], "are lengths, subtract 1"),
    "last bin": (lambda: zeros(2)[torch.bucketize(T([9.0]), T([1.0, 2.0]))], "2 edges make 3 bins"),
    "swapped axes": (lambda: zeros(4, 9)[T([7]), T([1])], "fits dimension 1"),
    "larger tensor": (lambda: zeros(4)[T([7])], "a larger tensor"),
    "labels from 1": (lambda: loss([1, 5, 3], 5), "`labels - 1`"),
    "more classes": (lambda: loss([0, 6], 5), "at least 7"),
    "void label": (lambda: loss([0, 255], 5), "`ignore_index=255`"),
    "padded label": (lambda: loss([0, 3, -1], 5), "`ignore_index=-1`"),
    "signed classes": (lambda: loss([-1, 1], 2), "`(labels > 0).long()`"),
    "one output": (lambda: loss([0, 1], 1), "BCEWithLogitsLoss"),
    "one_hot of -100": (lambda: F.one_hot(T([2, -100]), 3), "`keep = labels != -100`"),
    "logits": (lambda: nn.BCELoss()(T([2.5, -1.0]), zeros(2)), "(they span -1 to 2.5)"),
    "rounding": (lambda: nn.BCELoss()(T([1.0000001]), zeros(1)), "only rounding"),
    "pixels": (lambda: nn.BCELoss()(zeros(2), T([0.0, 255.0])), "scale them to 0 to 1"),
    "sampling logits": (lambda: torch.multinomial(T([2.0, -1.0]), 1), "`logits.softmax(-1)`"),
    "lengths as offsets": (lambda: F.embedding_bag(T([0, 0]), zeros(1, 2), T([1, 1])), "cumsum"),
    "noise cluster": (lambda: torch.bincount(T([0, -1])), "`values[values >= 0]`"),
}


@pytest.mark.parametrize("name", HINTS)
def test_the_hint_names_the_cause(name):
    program, words = HINTS[name]
    assert words in error_of(program).hint


def test_a_probability_just_above_one_is_not_shown_as_one():
    finding = error_of(lambda: torch.bernoulli(T([1.0000001])))
    assert finding.message.startswith("1.0000001")
