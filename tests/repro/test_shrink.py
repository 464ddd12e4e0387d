"""The shrinker and the text of an input, against conditions of the tests' own."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsan.repro.program import Input, Program
from torchsan.repro.shrink import shrink

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def program_of(**tensors):
    return Program({name: Input(values) for name, values in tensors.items()}, ())


def rebuilt(program):
    names = {"torch": torch, "tensors": program.tensors}
    exec("\n".join(program.set_up), names)
    return names


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(), min_size=1, max_size=80), st.sampled_from(DTYPES))
def test_floats_come_back_exactly(numbers, dtype):
    values = torch.tensor(numbers, dtype=torch.float64).to(dtype)
    again = rebuilt(program_of(x=values))["x"]
    torch.testing.assert_close(again, values, rtol=0, atol=0, equal_nan=True)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 3000), st.data())
def test_two_rows_that_matter_are_found_wherever_they_are(rows, data):
    pair = data.draw(st.sets(st.integers(0, rows - 1), min_size=2, max_size=2))
    program = program_of(ids=torch.arange(rows) + 2, features=torch.randn(rows, 8))

    def holds_both(candidate):
        ids, features = (each.values for each in candidate.inputs.values())
        return len(ids) == len(features) and all(row + 2 in ids for row in pair)

    small = shrink(program, holds_both, seconds=60)
    assert small.inputs["ids"].values.tolist() == [row + 2 for row in sorted(pair)]
    assert small.inputs["features"].values.tolist() == [[0.0], [0.0]]


def test_strides_stay_only_where_they_matter():
    def is_column_major(candidate):
        x = rebuilt(candidate)["x"]
        return 7 in x and min(x.shape) > 1 and x.stride(0) == 1

    program = program_of(x=torch.arange(24).view(4, 6).t())
    assert "empty_strided((2, 2), (1, 6)" in shrink(program, is_column_major, 60).source()
    same_values = shrink(program, lambda p: rebuilt(p)["x"].unique().numel() == 24, 60)
    assert "strided" not in same_values.source()


def test_with_no_time_left_the_program_stays_as_it_is():
    program = program_of(x=torch.randn(50))
    assert shrink(program, lambda candidate: True, seconds=0) is program
