"""A log as clean text, in windows of bounded size however long its lines are."""

import html
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import webencodings

BLOCK = 1 << 19
BEHIND = 1 << 15
"""Characters kept before a window's own part: room for a traceback."""
AHEAD = 1 << 11
"""Characters kept after it: room for the rest of a message."""

_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_JSON_STRING = re.compile(r'(?:": ?|\n +)("[^"\\\n]*+(?:\\.[^"\\\n]*+)++")')
_ENTITY = re.compile(r"&(?:[a-z]{2,4}|#\d{2,3}|#x[0-9a-f]{2});")
# Pasting drops or spells out the escape character, and leaves the rest of the sequence.
_ESCAPE = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]")
_PASTED_COLOUR = re.compile(r"(?:\^\[|\\x1b|\\033|\\u001b|[←␛\ufffd])?\[\d[\d;]{0,20}m(?![]s])")
# Copied from Colab or VS Code, the files and line numbers of a traceback come as links.
_LINK = re.compile(r"\[((?:[^][\n]|\[\d{1,9}\]){1,400}+)\]\((?:https?|file|vscode)[^\s)]{1,600}+\)")
_COLOUR_SIGN = re.compile(r"\[(?:0|00|39|39;49)m")


class UnreadableError(ValueError):
    """The input is neither a log nor a report."""


@dataclass(frozen=True)
class Window:
    """`text[start:end]` is in this window alone; the rest is context shared with its neighbours."""

    text: str
    start: int
    end: int
    lines_before: int

    def line_at(self, position: int) -> int:
        return self.lines_before + self.text.count("\n", 0, position) + 1


def decode(stream: BinaryIO) -> Iterator[str]:
    blocks, _ = webencodings.iter_decode(iter(lambda: stream.read(BLOCK), b""), "utf-8")
    return iter(blocks)


def refuse_binary(head: str) -> None:
    # NULs alone prove nothing: a log that two processes wrote to has holes full of them.
    rest = head.replace("\0", "")[:BEHIND]
    if head and 50 * len(_CONTROL.findall(rest)) >= len(rest):
        raise UnreadableError("it is a binary file, not a log (if it is compressed, unpack it)")


def line_start(text: str, position: int, reach: int) -> int:
    """Where the line at `position` starts, but at most `reach` characters back."""
    floor = max(0, position - reach)
    return max(floor, text.rfind("\n", floor, position) + 1, text.rfind("\r", floor, position) + 1)


def rest_of_line(text: str, start: int, most: int) -> str:
    return text[start : start + most].replace("\r", "\n").partition("\n")[0]


def line_around(text: str, position: int) -> str:
    """The line at `position`, or as much of a long one as can be quoted."""
    return text[line_start(text, position, 160) : position] + rest_of_line(text, position, 100)


def _unquote(found: re.Match[str]) -> str:
    try:
        # A line break inside a string is no line of the file, so it must not be counted as one.
        inner: str = json.loads(found[1]).replace("\n", "\r")
    except ValueError:
        return found[0]
    return f"{found[0].removesuffix(found[1])}\r{inner}\r"


def clean(text: str) -> str:
    """Take off what terminals, web pages and JSON loggers put on. `\\r` stays as a soft break."""
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\xa0", " ")
    if "\\" in text:
        text = _JSON_STRING.sub(_unquote, text)
    text = _ESCAPE.sub("", text)
    if _COLOUR_SIGN.search(text):
        text = _PASTED_COLOUR.sub("", text)
    if "](" in text:
        text = _LINK.sub(r"\1", text)
    return _ENTITY.sub(lambda found: html.unescape(found[0]), text)


def _cleaned(blocks: Iterable[str]) -> Iterator[str]:
    """Cut at a line's end, or else at a space, so that no escape or JSON string is cut in two."""
    rest = ""
    for block in blocks:
        text = rest + block
        floor = max(0, len(text) - BEHIND)
        cut = text.rfind("\n", floor) + 1 or text.rfind(" ", floor // 2, floor) + 1 or floor
        rest = text[cut:]
        yield clean(text[:cut])
    yield clean(rest)


def windows(blocks: Iterable[str]) -> Iterator[Window]:
    text, start, lines = "", 0, 0
    for block in itertools.chain(_cleaned(blocks), [None]):
        text += block or ""
        if block is not None and len(text) - start < BLOCK // 2:
            continue
        end = len(text) if block is None else len(text) - AHEAD
        yield Window(text, start, end, lines)
        dropped = max(0, end - BEHIND)
        lines += text.count("\n", 0, dropped)
        text, start = text[dropped:], end - dropped
