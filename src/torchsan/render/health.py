"""The geometry of the page's view of a run's health. Positions are shares of 0 to 1."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchsan.findings import Finding, Report
from torchsan.render import charts
from torchsan.render.details import as_float, rows

MOST_OPTIMIZERS = 4
TITLES = {**charts.TITLES, "lr": "Learning rate"}
DECADES = (-6, -5, -4, -3, -2, -1)
"""A ratio's shade counts how many of these powers of ten it reaches."""

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    name: str
    cells: list[tuple[float, float, int]]
    """Each with its start, its width and its shade."""
    last: str


@dataclass(frozen=True)
class Panel:
    """One optimizer's."""

    title: str
    curves: list[charts.Curve]
    layers: list[Layer]
    steps: tuple[float, float]

    def place(self, step: float) -> float:
        first, last = self.steps
        return min(1.0, max(0.0, (step - first) / (last - first)))


@dataclass(frozen=True)
class Mark:
    """The findings of one step."""

    step: int
    findings: list[Finding]


def _stepped(value: object) -> list[tuple[float, Row]]:
    found = ((as_float(row.get("step")), row) for row in rows(value))
    by_step = {step: row for step, row in found if step is not None and math.isfinite(step)}
    return sorted(by_step.items(), key=lambda each: each[0])


def panels(report: Report) -> list[Panel]:
    updates = _stepped(report.series.get("training") if isinstance(report.series, Mapping) else ())
    numbers = list(dict.fromkeys(str(row.get("optimizer")) for _, row in updates))
    if len(numbers) > MOST_OPTIMIZERS:  # They are made anew all the time.
        numbers = numbers[:1]
    found = []
    for count, number in enumerate(numbers, 1):
        own = [
            each for each in updates if len(numbers) == 1 or str(each[1].get("optimizer")) == number
        ]
        # The last steps, with a NaN that ended the run, lie beyond the last update that was kept.
        later = [each for each in _stepped(report.history) if each[0] > own[-1][0]]
        own += [
            (step, {**row, "lr": own[-1][1].get("lr")}) for step, row in later if len(numbers) == 1
        ]
        if len(own) > 1:
            found.append(_panel(f"Optimizer {count}" if len(numbers) > 1 else "", own))
    return found


def _panel(title: str, updates: list[tuple[float, Row]]) -> Panel:
    steps = first, last = updates[0][0], updates[-1][0]
    curves = charts.curves([row for _, row in updates], TITLES)
    ratios = [
        ((step - first) / (last - first), row["update_ratios"])
        for step, row in updates
        if isinstance(row.get("update_ratios"), Mapping)
    ]
    names = dict.fromkeys(name for _, by_layer in ratios for name in by_layer)
    return Panel(title, curves, [_layer(name, ratios) for name in names], steps)


def _layer(name: str, ratios: Sequence[tuple[float, Row]]) -> Layer:
    values = [as_float(by_layer.get(name)) for _, by_layer in ratios]
    shades = [sum(value >= 10.0**power for power in DECADES) if value else 0 for value in values]
    ends = [at for at, _ in ratios[1:]] + [1.0]
    cells = []
    for shade, group in itertools.groupby(
        zip(shades, ratios, ends, strict=True), lambda each: each[0]
    ):
        run = list(group)
        cells.append((run[0][1][0], run[-1][2] - run[0][1][0], shade))
    known = [value for value in values if value is not None]
    return Layer(str(name), cells, f"{known[-1]:.1e}" if known and known[-1] else "0")


def marks(report: Report) -> list[Mark]:
    shown = [f for f in report.findings if f.severity != "note" and isinstance(f.step, int)]
    by_step = itertools.groupby(sorted(shown, key=lambda f: f.step), lambda f: f.step)
    return [Mark(step, list(findings)) for step, findings in by_step]
