"""The findings of one run, and their stored form: strict JSON, schema 1."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchsan.findings.finding import Finding, Place, Remark

SCHEMA = 1


class ReportError(ValueError):
    """A stored report cannot be read."""


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...] = ()
    level: str | None = None
    """None for a report that was not made by a run."""
    checked: Mapping[str, int] = field(default_factory=dict)
    """How many of each thing were checked, by its name in the singular."""
    unseen: tuple[str, ...] = ()
    """What could not be checked, in words."""
    history: tuple[Mapping[str, Any], ...] = ()
    """`step`, `loss` and `grad_norm` of the last steps."""
    versions: Mapping[str, str] = field(default_factory=dict)
    ending: str | None = None
    """How the program ended, in words, unless that was in good order or at a finding."""
    series: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """Readings from the whole run, by the family that took them."""

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def to_json(self) -> str:
        stored = {"schema": SCHEMA, **dataclasses.asdict(self)}
        for key in ("ending", "series"):
            if not stored[key]:
                del stored[key]
        return json.dumps(_strict(stored), indent=2, allow_nan=False, default=str) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Report:
        try:
            stored = json.loads(text)
            if stored["schema"] != SCHEMA:
                raise ReportError(
                    f"its schema is {stored['schema']!r}, and this torchsan reads schema {SCHEMA}"
                )
            return _build(
                cls,
                stored,
                findings=tuple(map(_finding, stored["findings"])),
                unseen=tuple(stored.get("unseen", ())),
                history=tuple(stored.get("history", ())),
            )
        except json.JSONDecodeError as error:
            raise ReportError(f"it is not valid JSON: {error}") from None
        except KeyError as error:
            raise ReportError(f"the key {error} is missing") from None
        except (TypeError, AttributeError) as error:
            raise ReportError(f"it does not have the form of a report: {error}") from None


def _strict(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value


def _build(kind: Any, stored: Mapping[str, Any], **parsed: Any) -> Any:
    """Keys that a later release added are passed over."""
    known = {
        each.name: stored[each.name]
        for each in dataclasses.fields(kind)
        if each.name in stored or _is_required(each)
    }
    return kind(**{**known, **parsed})


def _is_required(each: dataclasses.Field[Any]) -> bool:
    return each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING


def _place(stored: Mapping[str, Any] | None) -> Place | None:
    return None if stored is None else _build(Place, stored)


def _finding(stored: Mapping[str, Any]) -> Finding:
    return _build(
        Finding,
        stored,
        location=_place(stored.get("location")),
        origin=_place(stored.get("origin")),
        stack=tuple(map(_place, stored.get("stack", ()))),
        remarks=tuple(
            _build(Remark, each, place=_place(each.get("place")))
            for each in stored.get("remarks", ())
        ),
    )
