"""A log of any size is read in windows, with the same result and in bounded memory."""

import io
import itertools
import tracemalloc

import pytest

from torchsan import logs
from torchsan.logs import text

CRASH = (
    "Traceback (most recent call last):\r\n"
    '  File "net.py", line 12, in forward\r\n'
    "    picked = table[slots]\r\n"
    "\x1b[31mIndexError\x1b[0m: index 123 is out of bounds for dimension 0 with size 100\r\n"
)
ASSERT = "a.cu:1: f: block: [0,0,0], thread: [1,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"


@pytest.mark.parametrize("edge", [text.BLOCK, text.BLOCK - text.AHEAD])
@pytest.mark.parametrize("shift", range(0, len(CRASH), 13))
def test_a_crash_across_the_edge_of_a_window(explain, edge, shift):
    lines, rest = divmod(edge - shift, 100)
    filler = "." * 99 + "\n"
    (finding,) = explain("." * rest + filler * lines + CRASH + filler * 100).findings
    assert finding.location.source == "picked = table[slots]"
    expected = {"value": 123, "bound": 100, "log_line": lines + 4, "log_lines": 1}
    assert finding.details.items() >= expected.items()


def test_every_assert_line_is_counted_once(explain):
    assert explain(ASSERT * 20_000).findings[0].details["log_lines"] == 20_000


class Endless(io.RawIOBase):
    """`blocks` blocks of `filler` and then a crash, without ever holding them."""

    def __init__(self, filler, blocks):
        block = (filler * (text.BLOCK // len(filler))).encode()
        self.blocks = itertools.chain(itertools.repeat(block, blocks), [CRASH.encode()])

    def read(self, size):
        return next(self.blocks, b"")


@pytest.mark.parametrize("filler", ["step 1 loss 2.0, lr 0.001, 1203 tokens a second\n", "x"])
def test_memory_does_not_grow_with_the_log(filler):
    tracemalloc.start()
    try:
        report = logs.read(Endless(filler, 40))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.findings[0].details["value"] == 123
    assert peak < 20 * text.BLOCK
