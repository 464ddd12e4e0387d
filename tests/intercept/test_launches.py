"""Triton's interpreter runs its kernels on the CPU. These tests need `pip install triton`."""

import importlib.util

import pytest
from support import mark

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton"),
]

PROGRAM = """
import torch
import triton
import triton.language as tl

@triton.jit
def logarithm(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, tl.log(tl.load(source + at)))

x = {given}  # given
y = torch.{make}(x)
logarithm[(1,)](x, y, SIZE=4)  # launch
print((y * 2).sum())
"""


@pytest.mark.parametrize("make", ["empty_like", "zeros_like"])
@pytest.mark.parametrize(
    ("given", "blamed"),
    [("torch.ones(4)", []), ("-torch.ones(4)", ["launch"]), ("torch.zeros(4) / 0", ["given"])],
)
def test_a_nan_is_blamed_on_the_launch_that_wrote_it(run, make, given, blamed):
    program = PROGRAM.format(given=given, make=make)
    outcome = run(program, env={"TRITON_INTERPRET": "1"}, fresh=True)
    assert [mark(finding["location"]) for finding in outcome.alarms] == blamed
