"""A report as SARIF 2.1.0, which GitHub's code scanning and other tools show on the line."""

import json
import os
import re
import sys
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote

from torchsan.findings import Finding, Place, Remark, Report, catalogue
from torchsan.render.terminal import facts, printable

SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
ROOT = "%SRCROOT%"
NOWHERE = "unknown-location"
"""GitHub refuses a whole file for one result without a location."""

Json = dict[str, Any]


def to_sarif(report: Report) -> str:
    root = _repository()
    codes = list(dict.fromkeys(finding.code for finding in report.findings))
    version = report.versions.get("torchsan") or sys.modules["torchsan"].__version__
    notices = [f"not checked: {what}" for what in report.unseen]
    notices += [report.ending] if report.ending else []
    run = {
        "tool": {
            "driver": {"name": "torchsan", "version": str(version), "rules": [*map(_rule, codes)]}
        },
        "invocations": [
            {
                "executionSuccessful": True,
                "toolExecutionNotifications": [
                    {"level": "note", "message": _message(text)} for text in notices
                ],
            }
        ],
        "originalUriBaseIds": {ROOT: {"uri": root.as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(each, codes.index(each.code), root) for each in report.findings],
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _repository() -> Path:
    """Code scanning finds a file by its path from the top of the repository."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def _rule(name: str) -> Json:
    code = catalogue.codes().get(name)
    if code is None:
        return {"id": name}  # From a report of a later release.
    return {
        "id": name,
        "shortDescription": _message(code.summary),
        "fullDescription": _message(code.meaning.partition("\n")[0]),
        "help": _message(f"{code.fix}\n\n`torchsan codes {name}` shows an example."),
        "properties": {"tags": [code.family]},
    }


def _result(finding: Finding, rule: int, root: Path) -> Json:
    remarks = [*facts(finding), *[Remark("help", finding.hint)] * bool(finding.hint)]
    placed = [remark for remark in remarks if remark.place is not None]
    lines = [finding.message, *[finding.label] * bool(finding.label)]
    lines += [_line(remark) for remark in remarks if remark.title != "stack"]
    location = _location(finding.location, root)
    result = {
        "ruleId": finding.code,
        "ruleIndex": rule,
        "level": finding.severity,
        "message": _message("\n".join(lines)),
        "locations": [location],
        "occurrenceCount": max(finding.count, 1),
        "relatedLocations": [
            {"id": number, **_location(remark.place, root), "message": _message(remark.title)}
            for number, remark in enumerate(placed, 1)
        ],
        "properties": {"phase": finding.phase, "step": finding.step},
    }
    if finding.stack:
        frames = [{"location": _location(place, root)} for place in reversed(finding.stack)]
        result["stacks"] = [{"frames": frames}]
    return result


def _line(remark: Remark) -> str:
    place = remark.place
    where = f" {PureWindowsPath(place.file).name}:{place.line}" if place else ""
    return f"{remark.title}: {remark.text}{where}"


def _message(text: str) -> Json:
    """In a message braces are placeholders and `[text](target)` is a link, so both are escaped."""
    text = "\n".join(map(printable, text.split("\n")))
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", text).replace("](", "\\](")}


def _location(place: Place | None, root: Path) -> Json:
    if place is None:
        return {"physicalLocation": {"artifactLocation": {"uri": NOWHERE}}}
    region: Json = {"startLine": max(place.line, 1)}
    if place.column is not None and place.end_column is not None:
        region |= {"startColumn": place.column + 1, "endColumn": place.end_column + 1}
    return {"physicalLocation": {"artifactLocation": _artifact(place.file, root), "region": region}}


def _artifact(file: str, root: Path) -> Json:
    """A log may come from another machine, with another kind of path."""
    path: PurePath = (
        PureWindowsPath(file) if re.match(r"[A-Za-z]:|.*\\", file) else PurePosixPath(file)
    )
    if not path.anchor or Path(file).is_absolute():
        local = Path(os.path.abspath(path.as_posix()))
        if local.is_relative_to(root):
            return {"uri": _quoted(local.relative_to(root)), "uriBaseId": ROOT}
        path = local
    return {"uri": "file:///" + _quoted(path).replace("%3A", ":", 1).lstrip("/")}


def _quoted(path: PurePath) -> str:
    return quote(path.as_posix(), errors="backslashreplace")
