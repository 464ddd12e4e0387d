"""The loss and the gradient norm in a training log, and where they stop being finite."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchsan.logs.text import Window, line_start
from torchsan.logs.tracebacks import rank_of
from torchsan.logs.wordings import Finder, is_mention

MOST_SERIES = 64
MOST_HISTORY = 200
LASTING = 3
"""Loss scaling makes a gradient norm non-finite now and then; this many at the end is no skip."""
_TAIL = 1 << 14

_NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)(?![\w/]|-[a-z])"
_READING = re.compile(
    r"(?P<name>loss(?:es|[a-z\d]|[_/](?!scal|weight|fn|func|type|thresh|max|min|best|clip|cap|lim)\w{1,20})?"
    r"|grad(?:ient)?[ _-]?norm|gnorm)"
    r"(?: (?:(?:at|after|for|on) [a-z]{1,10} )?\d{1,12}(?= ?:| is )| \([^()\n]{1,20}\))?"
    r"""['"]?(?: {0,3}(?::|=>?|->)[ \t]{0,12}| {1,12}(?:(?:is|became|becomes) )?|\t)"""
    rf"""['"\[(]?(?:tensor\(\[?|np\.float\d\d\()?(?P<number>{_NUMBER})""",
    re.IGNORECASE,
)
_QUALIFIER = re.compile(r"(?:\b(?:val\w*|eval|test|train\w*) |[a-z_/]{1,24})\Z", re.IGNORECASE)
# Settings and running bests name a loss without being a reading of it.
_NO_READING = re.compile(
    r"(?:best|(?<![a-z])m(?:in|ax)(?:imum)?|lowest|clip|prev(?:ious)?|stop)"
    r"[ _/-]?(?:[a-z]{1,12}[ _/-])?\Z",
    re.IGNORECASE,
)
_NOT_STARTED = re.compile(r"\| 0/\d+ \[")  # A progress bar before its first step.
_HELD_OUT = re.compile(r"val|test", re.IGNORECASE)
_STEP = re.compile(
    r"""\b(?:global_)?(?:step|iter(?:ation)?|it)['"]?[\s:=\[(]{1,12}(\d{1,12})""", re.I
)
_HEADER = re.compile(r"(?<![^\n\r])[A-Za-z_/ \t|,]{0,200}[Ll]oss[A-Za-z_/ \t|,]{0,200}(?![^\n\r])")
_ROW = re.compile(r"(?<![^\n\r])[ |]*+\d[^\n\r]{0,400}")
_CELL_BREAK = re.compile(r" *[|,\t] *| {2,}")


@dataclass(frozen=True)
class Turn:
    """The first reading of a series that is not finite."""

    value: float
    line: int
    quote: str
    step: int | None
    rank: int | None
    before: tuple[float, ...]
    history: tuple[dict[str, Any], ...]
    skipped: bool
    """Whether the log says that the program passed over this step."""


@dataclass
class Series:
    name: str
    is_loss: bool
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    turn: Turn | None = None
    bad: int = 0
    streak: int = 0
    """How many readings at the end are not finite."""
    zero_loss: bool = False
    """Whether the loss was exactly 0 at the last one, which is how `Trainer` logs a NaN loss."""

    @property
    def faulty(self) -> bool:
        if not self.is_loss:
            return self.streak >= (1 if self.zero_loss else LASTING)
        # A validation loss that comes and goes is NaN for the steps that have none.
        return self.streak == self.bad or not _HELD_OUT.search(self.name)


class Losses:
    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        self._history: deque[dict[str, Any]] = deque(maxlen=MOST_HISTORY)
        self._charted: str | None = None
        self._columns: list[str] = []

    def faulty(self) -> list[Series]:
        """The series that turned, the earliest first."""
        turned = [
            (series.turn.line, series)
            for series in self.series.values()
            if series.turn and series.faulty
        ]
        return [series for _, series in sorted(turned, key=lambda pair: pair[0])]

    def read(self, finder: Finder) -> None:
        window = finder.window
        if not finder.has("oss", "OSS", "norm", "Norm"):
            return
        # Of a window with only finite numbers, the last readings are all that is ever shown.
        calm = not finder.has("nan", "NaN", "NAN", "Nan") and not (
            finder.has("inf", "Inf") and re.search(r"[Ii]nf(?:inity)?\b", window.text)
        )
        start = max(window.start, window.end - _TAIL) if calm else window.start
        readings = [*self._named(window, start), *self._tabled(window, start)]
        for position, name, number in sorted(readings, key=lambda reading: reading[0]):
            self._note(window, position, name, float(number))

    def _named(self, window: Window, start: int) -> Iterator[tuple[int, str, str]]:
        for found in _READING.finditer(window.text, start):
            position = found.start()
            if position >= window.end:
                return
            before = window.text[max(0, position - 30) : position]
            if not (_NO_READING.search(before) or is_mention(window.text, position)):
                qualifier = _QUALIFIER.search(before)
                yield position, (qualifier[0] if qualifier else "") + found["name"], found["number"]

    def _tabled(self, window: Window, start: int) -> Iterator[tuple[int, str, str]]:
        """The loss columns of a table, such as a CSV file or an epoch's summary."""
        if not self._columns:
            for header in _HEADER.finditer(window.text, start, start + _TAIL):
                if len(cells := _cells(header[0])) > 1:
                    self._columns, start = cells, header.end()
                    break
            else:
                return
        for row in _ROW.finditer(window.text, start):
            cells = _cells(row[0])
            if row.start() >= window.end or len(cells) < len(self._columns):
                continue
            losses = {
                name: cell
                for name, cell in zip(self._columns, cells, strict=False)
                if "oss" in name and re.fullmatch(_NUMBER, cell, re.IGNORECASE)
            }
            # A logger that writes validation to rows of its own leaves the other cells NaN.
            finite = {name for name, cell in losses.items() if math.isfinite(float(cell))}
            validating = any(map(_HELD_OUT.search, finite))
            for name, cell in losses.items():
                if name in finite or not (validating or _HELD_OUT.search(name)):
                    yield row.start(), name, cell

    def _note(self, window: Window, position: int, name: str, value: float) -> None:
        if name not in self.series and len(self.series) == MOST_SERIES:
            return
        if not math.isfinite(value) and _NOT_STARTED.search(_line(window, position)):
            return
        series = self.series.get(name) or Series(name, "loss" in name.lower())
        self.series[name] = series
        if series.turn is None:
            self._chart(window, position, series, value)
        if math.isfinite(value):
            if not (series.is_loss and series.recent):
                # A mean is NaN until it has a value, and a scaled step that overflows is skipped.
                series.turn, series.bad = None, 0
            series.recent.append(value)
            series.streak = 0
            return
        series.bad += 1
        series.streak += 1
        series.zero_loss = bool(self._history) and self._history[-1]["loss"] == 0
        series.turn = series.turn or self._turn(window, position, series, value)

    def _chart(self, window: Window, position: int, series: Series, value: float) -> None:
        if series.is_loss:
            self._charted = self._charted or series.name
        if series.name == self._charted:
            step = _step(_line(window, position))
            if step is None:
                step = self._history[-1]["step"] + 1 if self._history else 0
            self._history.append({"step": step, "loss": value, "grad_norm": None})
        elif not series.is_loss and self._history:
            self._history[-1]["grad_norm"] = value

    def _turn(self, window: Window, position: int, series: Series, value: float) -> Turn:
        line = _line(window, position)
        around = window.text[max(0, position - 100) : position + 200]
        return Turn(
            value,
            window.line_at(position),
            line.strip(" >"),
            _step(line),
            rank_of(line),
            tuple(series.recent),
            tuple(self._history),
            skipped=bool(re.search(r"[Ss]kipp(?:ing|ed)\b(?! iter)", around)),
        )


def _cells(line: str) -> list[str]:
    return _CELL_BREAK.split(line.strip(" \t|"))


def _line(window: Window, position: int) -> str:
    start = line_start(window.text, position, 160)
    return window.text[start : position + 100].replace("\r", "\n").partition("\n")[0]


def _step(line: str) -> int | None:
    return int(found[1]) if (found := _STEP.search(line)) else None
