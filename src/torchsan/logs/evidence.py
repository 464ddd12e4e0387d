"""What one pass over a log collects. Its size is bounded, whatever the size of the log."""

import itertools
import re
import textwrap
from dataclasses import dataclass

from torchsan.findings import Place
from torchsan.logs import allocations, tracebacks
from torchsan.logs.losses import Losses
from torchsan.logs.ranks import Ranks
from torchsan.logs.text import BEHIND, Window, line_around, line_start, rest_of_line
from torchsan.logs.tracebacks import EXCEPTION, Traceback
from torchsan.logs.wordings import Finder, Known, fields, is_mention, known

MOST_QUOTED = 400
MOST_SIGHTINGS = 50
MOST_STUDIED = 16
"""Of one wording in one window. Further ones are only counted."""

DEAD_CONTEXT = (
    "device-side assert triggered",
    "cudaErrorAssert",
    "CUDA_ERROR_ASSERT",
    "hipErrorAssert",
    "HSA_STATUS_ERROR_EXCEPTION",
)
"""Errors that prove a failed assert, even if its own lines are missing."""
AFTERMATH = (
    "CUBLAS_STATUS_",
    "CUDNN_STATUS_",
    "CUSPARSE_STATUS_",
    "CUFFT_",
    "HIPBLAS_STATUS_",
    "miopenStatus",
    "cublas runtime error",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine",
    "unspecified launch failure",
    "illegal memory access",
)
"""Errors that follow a failed assert, but have other causes as well."""

_ON_DEVICE = re.compile(r"thread: ?\[|Device-side assertion|CUDA error")
_BLOCKING = re.compile(
    r"""(?<!passing )(?:CUDA_LAUNCH_BLOCKING|HIP_LAUNCH_BLOCKING)["'\] ]{0,3}[= ] ?["']?1"""
)
# Since 2.0, PyTorch leaves out its warning about asynchronous errors when launches block.
_NO_WARNING = re.compile(r"triggered\s{1,9}(?:\[rank\d+\]: )?Compile with")
_COMMAND = re.compile(
    r"(?:^|[$>+#%!] ?|=\S{1,40} )"
    r"((?:python[\d.]{0,5}|torchrun|accelerate launch|deepspeed) [\w .,=/:@+\\-]{1,300}?) *$",
    re.MULTILINE,
)
_ENDINGS = (
    "Segmentation fault",
    "Bus error",
    "Aborted",
    "Killed",
    "KeyboardInterrupt",
    "Watchdog caught",
    "CANCELLED AT",
    "oom-kill",
)
"""How a run ends that shows no exception with a message."""
_ENDING = re.compile(rf"\b(?:{'|'.join(_ENDINGS)})\b|(?<![^\n])[A-Z]\w{{0,40}}Error(?![^\n])")
_NAN = re.compile(r"(?<![\w/\\.-])(?:nan|NaN)(?![\w/\\-])")
_LAUNCHER_ERROR = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")


@dataclass
class Sighting:
    """One known message, with all its repeats."""

    known: Known
    values: dict[str, int | str]
    quote: str
    line: int
    traceback: Traceback
    on_device: bool
    forward: tuple[Place, ...] = ()
    """For a backward op, the frames of its forward call."""
    count: int = 1
    last_line: int = 0


@dataclass(frozen=True)
class Crash:
    """The error that the host raised some time after a kernel had failed."""

    quote: str
    line: int
    traceback: Traceback
    proves_assert: bool
    blocking: bool


class Evidence:
    def __init__(self) -> None:
        self.sightings: dict[tuple[object, ...], Sighting] = {}
        self.crashes: list[Crash] = []
        self.losses = Losses()
        self.ranks = Ranks()
        self.commands: list[str] = []
        self.last_error: str | None = None
        self.ending: str | None = None
        """The first sign of a crash that raised nothing, or an exception without a message."""
        self.first_nan: tuple[int, str] | None = None
        """The number and the text of the first line that holds a NaN."""
        self.empty = True
        self._blocking_from: int | None = None

    def read(self, window: Window) -> None:
        finder = Finder(window)
        self.empty = self.empty and not window.text.strip()
        self._read_launch(finder)
        for entry in known().values():
            for wording in (*entry.asserts, *entry.errors):
                self._read_wording(finder, entry, wording)
        if len(self.crashes) < MOST_SIGHTINGS:
            for wording in (*DEAD_CONTEXT, *AFTERMATH):
                for found in itertools.islice(finder.find(wording), MOST_STUDIED):
                    self._read_crash(window, found, wording in DEAD_CONTEXT)
        self.losses.read(finder)
        self.ranks.read(finder)
        self._read_leftovers(finder)

    def _read_launch(self, finder: Finder) -> None:
        window = finder.window
        if not window.start:
            self.commands = _COMMAND.findall(window.text[:BEHIND])
        searching = self._blocking_from is None and finder.has("_LAUNCH_BLOCKING")
        if searching and (found := _BLOCKING.search(window.text)):
            self._blocking_from = window.line_at(found.start())

    def _read_wording(self, finder: Finder, entry: Known, wording: str) -> None:
        matches = list(finder.find(wording))
        sighting = None
        for found in matches[:MOST_STUDIED]:
            if seen := _sighting(finder.window, entry, found, wording in entry.asserts):
                sighting = self._fold(seen)
        if sighting:
            sighting.count += len(matches[MOST_STUDIED:])
            last = finder.window.line_at(matches[-1].start())
            sighting.last_line = max(sighting.last_line, last)

    def _fold(self, seen: Sighting) -> Sighting:
        frame = seen.traceback.own_frame
        key: tuple[object, ...] = (seen.known.name, seen.on_device)
        if len(self.sightings) < MOST_SIGHTINGS:
            key += (frame and (frame.file, frame.line), seen.values.get("op"))
        if key in self.sightings:
            self.sightings[key].count += 1
        return self.sightings.setdefault(key, seen)

    def _read_crash(self, window: Window, found: re.Match[str], proves_assert: bool) -> None:
        traceback = tracebacks.leading_to(window.text, found.start())
        if not traceback.raised and is_mention(window.text, found.start()):
            return
        line = window.line_at(found.start())
        after = window.text[found.start() : found.end() + 400]
        asked = self._blocking_from is not None and self._blocking_from <= line
        blocking = "asynchronously" not in after and (asked or bool(_NO_WARNING.search(after)))
        crash = Crash(_quote(found), line, traceback, proves_assert, blocking and proves_assert)
        self.crashes.append(crash)

    def _read_leftovers(self, finder: Finder) -> None:
        """What to quote if the log holds no fault that is known."""
        text, start = finder.window.text, finder.window.start
        if finder.has("Error", "Exception"):
            for error in EXCEPTION.finditer(text, start):
                if not (self.last_error and _LAUNCHER_ERROR.match(error[0])):
                    self.last_error = rest_of_line(text, error.start(), 300).strip()
        searching = not (self.last_error or self.ending) and finder.has("Error", *_ENDINGS)
        if searching and (found := _ENDING.search(text, start)):
            self.ending = rest_of_line(text, found.start(), 300).strip()
        searching = not self.first_nan and finder.has("nan", "NaN")
        if searching and (found := _NAN.search(text, start)):
            line = line_around(text, found.start()).strip()
            self.first_nan = finder.window.line_at(found.start()), line


def _quote(found: re.Match[str]) -> str:
    """The message around a match: from the exception's name, or the assert, to the end of it."""
    text = found.string
    start = line_start(text, found.start(), 160)
    openings = list(
        re.finditer(rf"{EXCEPTION.pattern}|[Aa]ssertion ", text[start : found.start() + 1])
    )
    start = start + openings[-1].start() if openings else found.start()
    rest = re.split(r"(?<=[.]) | CUDA kernel errors", rest_of_line(text, found.end() - 1, 120))[0]
    return textwrap.shorten(text[start : found.end() - 1] + rest, MOST_QUOTED, placeholder=" ...")


def _sighting(
    window: Window, entry: Known, found: re.Match[str], is_assert: bool
) -> Sighting | None:
    text, position = window.text, found.start()
    line = text[line_start(text, position, 400) : position]
    *exception, message = EXCEPTION.split(line + found[0])
    if not exception and is_mention(text, position):
        return None
    on_device = bool(_ON_DEVICE.search(message)) or (
        "AcceleratorError: " in line if exception else is_assert or "Assertion " in message
    )
    if on_device and not exception:
        traceback = Traceback(rank=tracebacks.rank_of(line))
    else:
        traceback = tracebacks.leading_to(text, position)
    quote, frame = _quote(found), traceback.own_frame
    if not re.search(entry.requires, f"{quote} {frame.source if frame else ''}"):
        return None
    forward = _forward_frames(text, position) if entry.phase == "backward" else ()
    line_number = window.line_at(position)
    values = fields(found)
    if entry.reads_allocation:
        allocation = allocations.read(text[position : position + allocations.MOST_TEXT])
        entry = known().get(f"{entry.name}-{allocation.cause}", entry)
        values, on_device = {**allocation.words}, False
    return Sighting(entry, values, quote, line_number, traceback, on_device, forward)


def _forward_frames(text: str, position: int) -> tuple[Place, ...]:
    """Anomaly mode prints the forward call of the failing op ahead of the backward traceback."""
    before = text[max(0, position - BEHIND) : position]
    _, found, rest = before.rpartition("Traceback of forward call")
    return tracebacks.frames_in(rest.partition("Traceback (most recent")[0]) if found else ()
