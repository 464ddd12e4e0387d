"""Whether the program prints a nan or an inf. Its streams are tapped only once it has read one."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torchsan._compat import dispatch
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched

_WORD = re.compile(r"(?<![a-z])(nan|inf)(?:inity)?(?![a-z])", re.IGNORECASE)


class Reading(NamedTuple):
    """The moment at which a non-finite number went from a tensor to Python."""

    word: str
    printed_before: int


class Output:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._is_tapped = False
        self.printed: Counter[str] = Counter()

    def reading(self, holds: str) -> Reading:
        if not self._is_tapped:
            self._is_tapped = True
            self._monitor.share(_tap)
        word = holds.removeprefix("-")
        return Reading(word, self.printed[word])

    def has_shown(self, reading: Reading) -> bool:
        return self.printed[reading.word] > reading.printed_before


def _tap(undo: ExitStack) -> None:
    for stream in {id(each): each for each in (sys.stdout, sys.stderr)}.values():
        if hasattr(stream, "__dict__"):
            undo.enter_context(patched(stream, "write", _counting))


def _counting(write: Callable[[str], int]) -> Callable[[str], int]:
    @dispatch.uncompiled
    def counted(text: str) -> int:
        if isinstance(text, str) and (monitor := active()):
            monitor.sinks.output.printed.update(word.lower() for word in _WORD.findall(text))
        return write(text)

    return counted
