"""A finding in the form of a compiler's diagnostic."""

import contextlib
import os
import sys
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import TextIO

from rich.cells import cell_len
from rich.text import Text

from torchsan.findings import Finding, Place, Remark, Report
from torchsan.findings.words import counted

WIDTH = 100
MOST_CALLERS = 5
STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
MARGIN = "bold blue"


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs") else char
        for char in text.replace("\t", " ")
    )


def where(place: Place) -> str:
    """`file:line`, as short as it can be while an editor or a reader can still find it."""
    _, found, inside = place.file.rpartition(f"site-packages{os.sep}")
    file = inside if found else place.file
    with contextlib.suppress(ValueError, OSError):
        file = str(PurePath(file).relative_to(os.getcwd()))
    return f"{file}:{place.line}"


def facts(finding: Finding) -> Iterator[Remark]:
    """What is known beside the message and the hint, in the order that every format shows it."""
    if finding.module:
        kind = finding.details.get("module_class", finding.module)
        yield Remark("module", finding.module + f" ({kind})" * (kind != finding.module))
    if moment := _moment(finding):
        yield Remark("when", moment)
    yield from finding.remarks
    if callers := _callers(finding):
        yield Remark("stack", "\n".join(callers))


def _moment(finding: Finding) -> str:
    parts = []
    if finding.phase in ("backward", "optimizer"):
        parts.append("in the backward pass" if finding.phase == "backward" else "in the optimizer")
    if finding.step:
        parts.append(f"after {counted(finding.step, 'optimizer step')}")
    if finding.rank is not None:
        parts.append(f"on rank {finding.rank}")
    if finding.count > 1:
        parts.append(counted(finding.count, "time"))
    return ", ".join(parts)


def _callers(finding: Finding) -> list[str]:
    """The user's frames, innermost first, with each run of library frames folded into a count."""
    if sum(not place.library for place in finding.stack) < 2 or finding.severity == "note":
        return []
    lines, folded = [], 0
    for place in reversed(finding.stack):
        if place.library:
            folded += 1
            continue
        through = f", through {counted(folded, 'library frame')}" if folded else ""
        lines.append(f"{where(place)} in {place.function}{through}")
        folded = 0
    return lines if len(lines) <= MOST_CALLERS + 1 else [*lines[:MOST_CALLERS], "..."]


def _excerpt(place: Place, label: str, style: str, gutter: str) -> Iterator[Text]:
    column = "" if place.column is None else f":{place.column + 1}"
    yield Text.assemble(gutter, ("--> ", MARGIN), printable(where(place)) + column)
    if not place.source:
        return
    source = place.source.rstrip()
    start = len(source) - len(source.lstrip()) if place.column is None else place.column
    indent = " " * cell_len(printable(source[:start]))
    carets = "^" * max(1, cell_len(printable(source[start : place.end_column])))
    yield Text(f"{gutter} |", MARGIN)
    yield Text.assemble((f"{place.line} | ", MARGIN), printable(source))
    pointer = f"{carets} {printable(label)}".rstrip()
    yield Text.assemble((f"{gutter} | ", MARGIN), indent, (pointer, style))
    yield Text(f"{gutter} |", MARGIN)


def _remark(remark: Remark, gutter: str) -> Iterator[Text]:
    title = printable(remark.title)
    indent = " " * (len(gutter) + len(title) + 5)
    text = f"{remark.text} {where(remark.place)}" if remark.place else remark.text
    lines = [
        line
        for paragraph in text.split("\n")
        for line in textwrap.wrap(
            printable(paragraph),
            max(40, WIDTH - len(indent)),
            break_long_words=False,
            break_on_hyphens=False,
        )
    ] or [""]
    if remark.place and remark.place.source:
        lines.append(printable(remark.place.source.strip()))
    yield Text.assemble((f"{gutter} = ", MARGIN), (f"{title}: ", "bold"), lines[0])
    yield from (Text(indent + line) for line in lines[1:])


def finding_text(finding: Finding) -> Text:
    style = STYLES.get(finding.severity, "bold")
    place = finding.location
    gutter = " " * len(str(place.line) if place else " ")
    heading = printable(f"{finding.severity}[{finding.code}]")
    lines = [Text.assemble((heading, style), (f": {printable(finding.message)}", "bold"))]
    remarks = list(facts(finding))
    if place:
        lines += _excerpt(place, finding.label, style, gutter)
    if finding.label and not (place and place.source):
        remarks.insert(0, Remark("note", finding.label))
    if finding.hint:
        remarks.append(Remark("help", finding.hint))
    for remark in remarks:
        lines += _remark(remark, gutter)
    return Text("\n").join(lines)


def closing_line(report: Report) -> Text:
    """One line: what was found, what was checked, and what could not be."""
    tally = Counter(finding.severity for finding in report.findings)
    found = ", ".join(counted(tally[name], name) for name in STYLES if tally[name])  # type: ignore[index]
    checked = ", ".join(counted(count, noun) for noun, count in report.checked.items() if count)
    parts = [found or "no findings", f"checked {checked or 'nothing'} at level {report.level}"]
    if report.ending and (tally["error"] or tally["warning"]):
        parts.insert(1, f"{report.ending}, which the findings may explain")
    elif report.ending:
        parts[:1] = [
            f"{report.ending}, and torchsan found no cause for that",
            *[found] * bool(found),
        ]
    if report.unseen:
        parts.append("not checked: " + ", ".join(report.unseen))
    is_clear = not (tally["warning"] or report.ending)
    style = "bold red" if report.failed else "bold green" if is_clear else "bold yellow"
    return Text.assemble(("torchsan: ", style), printable("; ".join(parts)))


def show(text: Text | str, stream: TextIO | None = None) -> None:
    """Write to stderr: in colour on a terminal, plain when piped or under NO_COLOR."""
    stream = stream or sys.stderr
    if isinstance(text, str):
        text = Text("\n".join(map(printable, text.split("\n"))))
    # A closed or broken stderr must not take the program down.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if stream.isatty() and not os.environ.get("NO_COLOR"):
            from rich.console import Console

            Console(file=stream, soft_wrap=True, force_jupyter=False).print(text)
        else:
            stream.write(text.plain + "\n")
        stream.flush()


def show_finding(finding: Finding) -> None:
    show(finding_text(finding) + "\n")
