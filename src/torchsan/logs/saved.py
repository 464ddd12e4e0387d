"""A saved JSON report, which may have been edited or cut short since it was written."""

from __future__ import annotations

import functools
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from torchsan.findings import Finding, Place, Remark, Report
from torchsan.findings.report import ReportError
from torchsan.logs.text import UnreadableError

MOST_CHARACTERS = 50_000_000
OPENING = re.compile(r'\s*\{\s*"(?:schema"\s*:\s*\d+\s*[,}]|(?:findings|checked)"\s*:\s*[\[{])')


def load(stored: str) -> Report:
    if len(stored) > MOST_CHARACTERS:
        raise UnreadableError(f"it is a report of more than {MOST_CHARACTERS // 10**6} MB")
    try:
        report = Report.from_json(stored)
        _check(report, Report, "report")
    except (ReportError, RecursionError) as error:
        raise UnreadableError(f"it starts like a saved report, but {error}") from None
    return report


def _check(value: Any, kind: Any, path: str) -> None:
    """Raise ReportError where a value is not of its field's type. A later release may add words."""
    form, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if form is types.UnionType:
        if value is not None:
            _check(value, arguments[0], path)
    elif form is not Any and not isinstance(value, str if form is Literal else form):
        raise ReportError(f"{path} cannot be {value!r:.60}")
    elif form is tuple:
        for index, item in enumerate(value):
            _check(item, arguments[0], f"{path}[{index}]")
    elif form is Mapping:
        for key, item in value.items():
            _check(item, arguments[1], f"{path}[{key!r:.60}]")
    elif form in (Report, Finding, Remark, Place):
        for name, hint in _hints(form).items():
            _check(getattr(value, name), hint, f"{path}.{name}")


_hints = functools.cache(typing.get_type_hints)
