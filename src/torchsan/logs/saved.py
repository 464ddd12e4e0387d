"""A saved JSON report, which may have been edited or cut short since it was written."""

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

# One line may stand before it, such as the fence of a code block.
_OPENING = re.compile(r'\s*+(?:[^{\n]{1,200}\n\s*+)?\{\s*"(?P<key>\w+)"\s*:')
_KEYS = re.compile(r'(?=.*?"schema"\s*:).*?"findings"\s*:\s*\[', re.DOTALL)


def is_report(head: str) -> bool:
    """Whether a file that starts so is a report, whose keys a tool may have put in another order."""
    opening = _OPENING.match(head)
    return bool(opening and (opening["key"] in ("findings", "checked") or _KEYS.match(head)))


def load(stored: str) -> Report:
    if len(stored) > MOST_CHARACTERS:
        raise UnreadableError(f"it is a report of more than {MOST_CHARACTERS // 10**6} MB")
    try:
        report = Report.from_json(stored[stored.index("{") :].rstrip("` \r\n"))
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
