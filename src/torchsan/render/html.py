"""A report as one page that needs no script and no network."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from torchsan.findings import Finding, Place, Report
from torchsan.render import charts, details, health, terminal
from torchsan.render.verdict import verdict


@functools.cache
def _page() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        prose=_prose,
        where=terminal.where,
        percent="{:.2%}".format,
        plain_op=lambda op: re.sub(r"^aten\._*(\w+?)_*\.\w+$", r"\1", op),
    )
    return pages.get_template("page.html")


def to_html(report: Report) -> str:
    panels = health.panels(report)
    return _page().render(
        report=report,
        verdict=verdict(report),
        memory=charts.memory_curves(report.series),
        health=panels,
        marks=health.marks(report),
        curves=[] if panels else charts.curves(details.rows(report.history)),
        facts=terminal.facts,
        ranges=charts.ranges,
        rows=details.rows,
        reproducer=details.reproducer,
        highlighted=_highlighted,
        stop_place=_stop_place,
        bounded_ends=_bounded_ends,
        is_missing=_is_missing,
    )


def _visible(value: object) -> object:
    """Spell out control characters, such as those that reverse the direction of a line."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(terminal.printable, value.split("\n")))


def _prose(text: str) -> Markup:
    """Text whose `code spans` are set as code. Nothing else in it is markup."""
    parts = re.split(r"`([^`]+)`", str(_visible(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _highlighted(place: Place) -> tuple[str, str, str]:
    """A source line in three parts: before the blamed expression, it, and after it."""
    source = (place.source or "").rstrip()
    start = len(source) - len(source.lstrip()) if place.column is None else place.column
    end = place.end_column or len(source)
    return source[:start].lstrip(), source[start:end], source[end:]


def _stop_place(stop: Mapping[str, Any]) -> str:
    return terminal.where(Place(str(stop["file"]), stop.get("line", 0))) if stop.get("file") else ""


def _bounded_ends(finding: Finding) -> list[str]:
    """The ends of the bad edges whose ids must be below `bound`."""
    facts = finding.details
    if finding.code == "edge-crosses-graphs":  # Its bound is where one graph of the batch ends.
        return []
    if "value" not in facts or ("end" in facts and not facts.get("edge_type")):
        return ["source", "target"]
    # The ends of a typed edge or a matrix have sizes of their own, and `bound` is that of one.
    first = details.rows(facts["bad_edges"])[0]
    return [facts.get("end") or ("source" if first.get("source") == facts["value"] else "target")]


def _is_missing(node: object, bound: object) -> bool:
    return isinstance(node, int) and (node < 0 or (isinstance(bound, int) and node >= bound))
