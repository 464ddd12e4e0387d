"""A report that is ready to paste into an issue tracker.

Whatever comes from the user's program stands in a code block or a code span, where a tracker
makes no markup, link or mention of it.
"""

import re
from collections.abc import Iterator

from torchsan.findings import Finding, Report
from torchsan.render.details import reproducer
from torchsan.render.terminal import finding_text, printable
from torchsan.render.verdict import verdict


def to_markdown(report: Report) -> str:
    parts = ["## torchsan report", _block(verdict(report))]
    for finding in report.findings:
        parts += _section(finding)
    if report.versions:
        versions = [f"- {_span(f'{name} {version}')}" for name, version in report.versions.items()]
        parts += ["### Versions", "\n".join(versions)]
    return "\n\n".join(parts) + "\n"


def _section(finding: Finding) -> Iterator[str]:
    yield f"### {_span(f'{finding.severity}[{finding.code}]')}"
    yield _block(finding_text(finding).plain)
    if repro := reproducer(finding):
        needs = ", ".join(map(_span, repro.files))
        yield "This script shows the fault without torchsan" + (
            f". It reads {needs}, to be attached:" if needs else ":"
        )
        yield _block(repro.source.rstrip("\n"), "python")


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, language: str = "text") -> str:
    fence = _fence(text, 3)
    lines = "\n".join(map(printable, text.split("\n")))
    return f"{fence}{language}\n{lines}\n{fence}"


def _span(text: str) -> str:
    fence = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{printable(text)}{padding}{fence}"
