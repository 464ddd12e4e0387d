"""The traceback that leads to a message, as Python, IPython, rich or pytest prints it."""

import re
from dataclasses import dataclass

from torchsan.findings import Place
from torchsan.logs.text import BEHIND, line_start

EXCEPTION = re.compile(
    r"(?<!except )\b(?:[A-Z]\w{0,40}(?:Error|Exception)|Exception)\*{0,2}:\*{0,2} +(?=\S)"
)

_RANK = re.compile(r"\[(?:rank ?|Rank |default|\d+,)(\d{1,6})\]|^ *(\d{1,4}): ")
_FRAMES = (
    r"""File\s["“](?P<file>[^"”\n]{1,400})["”],[\s>]+line[\s>]+(?P<line>\d{1,9})"""
    r"(?:,[\s>]+in[\s>]+(?P<function>[\w<>.]+))?",
    r"(?P<file>(?:Cell|Input) In ?\[\d+\])(?:, line (?P<line>\d{1,9}))?(?:, in (?P<function>\w+))?",
    r"(?<![^\s│])(?P<file>\S{1,400}\.py|<ipython-input-[\w-]+>)"
    r"(?::(?P<line>\d{1,9})[,:]?)? (?: *│\n│ )?in (?: *│\n│ )?(?P<function>[\w<>.]+)",
)
_BROKEN_PATH = re.compile(r"(?<=\S{40}) │\n│ (?!in )(?=\S)")  # At the edge of rich's box.
_ARROW = re.compile(r"(?:-+>|❱) *(\d{1,9}) ([^\n\r]*)")
_LIBRARY = re.compile(
    r"(?:site|dist)-packages|[/\\]lib[/\\]python\d|^<frozen|^torch[/\\]"
    r"|torchinductor_|torch_geometric\."  # Code that a library generated.
)
_OWN = re.compile(r"[/\\]torchsan[/\\](?:checks|core|intercept|process|watch|_compat)[/\\]")
_MOST_SOURCE = 200


@dataclass(frozen=True)
class Traceback:
    frames: tuple[Place, ...] = ()
    raised: bool = False
    """Whether the message is that of a Python exception."""
    rank: int | None = None

    @property
    def own_frame(self) -> Place | None:
        """The innermost frame of the user's own code."""
        return next((frame for frame in reversed(self.frames) if not frame.library), None)


def rank_of(line: str) -> int | None:
    """The rank in a line's prefix. PyTorch's own comes after a launcher's, and wins."""
    tags = _RANK.findall(line[:120])
    return int("".join(tags[-1])) if tags else None


def leading_to(text: str, position: int) -> Traceback:
    """The traceback whose message has reached `position`."""
    before = text[max(0, position - BEHIND) : position + 1]
    rank = rank_of(before[line_start(before, len(before), 400) :])
    lines = before.replace("\r", "\n").split("\n")
    if rank is not None:
        lines = [line for line in lines if rank_of(line) in (rank, None)]
    before = "\n".join(lines).rpartition("Traceback (most recent")[2]
    headings = list(EXCEPTION.finditer(before))
    end = len(before) - 1
    raised = bool(headings) and before.count("\n", headings[-1].end()) < 3
    if raised:
        end = headings.pop().start()
    start = headings[-1].end() if headings else 0
    return Traceback(frames_in(before[start:end]), raised, rank)


def frames_in(text: str) -> tuple[Place, ...]:
    text = _BROKEN_PATH.sub("", text)
    headings = sorted(
        (found for form in _FRAMES for found in re.finditer(form, text)), key=re.Match.start
    )
    ends = [*(found.start() for found in headings), len(text)][1:]
    frames = (
        _frame(found, text[found.end() : end]) for found, end in zip(headings, ends, strict=True)
    )
    return tuple(frame for frame in frames if frame.line and not _OWN.search(frame.file))


def _frame(heading: re.Match[str], body: str) -> Place:
    line = int(heading["line"] or 0)
    lines = re.split(r"[\n\r]", body)
    if arrow := _ARROW.search(body):
        line, source = int(arrow[1]), arrow[2]
    elif len(lines) == 1:  # The log was flattened to one line.
        source = re.sub(r"\s[~^]{3,}.*|\s(?:\[rank\d+\]:|[\w.]*\.$).*", "", body)
    else:
        # The source stands under its heading, behind a prefix of the same width.
        prefix = heading.start() - line_start(heading.string, heading.start(), 200)
        below = [text for text in lines[1:-1] if text.strip()]
        indented = (text[prefix:] for text in below if text.startswith("  ", prefix))
        source = next(indented, "".join(below[:1]))
    source = source.strip(" \t>│")
    return Place(
        heading["file"],
        line,
        heading["function"],
        source if 0 < len(source) <= _MOST_SOURCE else None,
        library=bool(_LIBRARY.search(heading["file"])),
    )
