"""The geometry of the page's charts. The template draws them; positions are shares of 0 to 1."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from torchsan.render.details import as_float, rows

LIMITS: dict[str, tuple[float, float, float]] = {
    "float16": (-65504, 65504, 2**-24),
    "bfloat16": (-(2 - 2**-7) * 2**127, (2 - 2**-7) * 2**127, 2**-133),
    "float32": (-(2 - 2**-23) * 2**127, (2 - 2**-23) * 2**127, 2**-149),
    "float64": (-sys.float_info.max, sys.float_info.max, 5e-324),
    "float8_e4m3fn": (-448, 448, 2**-9),
    "float8_e5m2": (-57344, 57344, 2**-16),
    "uint8": (0, 255, 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 1) for bits in (8, 16, 32, 64)},
}
"""A dtype's lowest and highest value, and its smallest above 0."""
TITLES = {"loss": "Loss", "grad_norm": "Gradient norm"}
LOG_SCALE_FROM = 100
"""A curve whose values span this ratio gets a logarithmic axis."""

Tick = tuple[float, str]


def short(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 100_000 else f"{value:.3g}"


@dataclass(frozen=True)
class Curve:
    title: str
    runs: list[list[tuple[float, float]]]
    """Stretches of finite points."""
    breaks: list[float]
    """Where the value is NaN or Inf."""
    first_break: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    logarithmic: bool


def curves(history: Sequence[Mapping[str, Any]], titles: Mapping[str, str] = TITLES) -> list[Curve]:
    steps = [as_float(row.get("step")) for row in history]
    found = []
    for key, title in titles.items():
        points = [
            (step, value)
            for step, row in zip(steps, history, strict=True)
            if step is not None
            and math.isfinite(step)
            and (value := as_float(row.get(key))) is not None
        ]
        if len(points) > 1:
            found.append(_curve(title, points))
    return found


def memory_curves(series: object) -> list[Curve]:
    """By turn, which goes on while there are no updates. The ticks name the optimizer's steps."""
    readings = rows(series.get("memory")) if isinstance(series, Mapping) else []
    found = []
    for key, title in {"host": "Host memory", "device": "Device memory"}.items():
        columns = ([as_float(row.get(name)) for name in ("turn", "step", key)] for row in readings)
        table = [[*filter(_is_finite, row)] for row in columns if all(map(_is_finite, row))]
        if len(table) < 2:
            continue
        has_steps = table[-1][1] > table[0][1]
        curve = _curve(title, [(turn, value / 2**20) for turn, _, value in table], from_zero=True)
        shown = [table[i] for i in sorted({0, len(table) // 2, len(table) - 1})]
        labels = [f"{step if has_steps else turn:.0f}" for turn, step, _ in shown]
        ticks = [(at, label) for (at, _), label in zip(curve.x_ticks, labels, strict=True)]
        unit = "step" if has_steps else "pass"
        found.append(dataclasses.replace(curve, title=f"{title} in MiB, by {unit}", x_ticks=ticks))
    return found


def _is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def _scale(low: float, high: float) -> Callable[[float], float]:
    # Halved, so that the span of two huge values cannot overflow.
    span = high / 2 - low / 2
    return lambda value: (value / 2 - low / 2) / span if span else 0.5


def _curve(title: str, points: list[tuple[float, float]], from_zero: bool = False) -> Curve:
    steps = [step for step, _ in points]
    if any(later <= step for step, later in itertools.pairwise(steps)):
        # Steps that start again each epoch would fold the curve back on itself.
        places = [float(place) for place in range(len(points))]
    else:
        places = steps
    values = [value for _, value in points]
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = 0.0 if from_zero else min(finite), max(finite)
    logarithmic = low > 0 and high > LOG_SCALE_FROM * low
    warp: Callable[[float], float] = math.log10 if logarithmic else float
    x, y = _scale(places[0], places[-1]), _scale(warp(low), warp(high))
    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else low / 2 + high / 2
    stretches = itertools.groupby(zip(places, values, strict=True), lambda p: math.isfinite(p[1]))
    broken = [index for index, value in enumerate(values) if not math.isfinite(value)]
    return Curve(
        title,
        [[(x(at), y(warp(value))) for at, value in run] for whole, run in stretches if whole],
        [x(places[index]) for index in broken],
        f"{values[broken[0]]} at step {steps[broken[0]]:.0f}" if broken else "",
        [(x(places[i]), f"{steps[i]:.0f}") for i in sorted({0, len(steps) // 2, len(steps) - 1})],
        [(y(warp(value)), short(value)) for value in sorted({low, middle, high})],
        logarithmic,
    )


@dataclass(frozen=True)
class Bar:
    name: str
    facts: str
    span: tuple[float, float] | None
    mark: float | None
    """The operand's value at the first bad element."""


@dataclass(frozen=True)
class Ranges:
    dtype: str
    smallest: str
    holds: list[tuple[float, float]]
    """The stretches of the axis that the dtype can hold, apart from 0."""
    ticks: list[Tick]
    bars: list[Bar]


def _misfit(details: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The value as an operand, if it is a finite one that the dtype cannot hold."""
    lowest, highest, smallest = LIMITS[details["dtype"]]
    value = as_float(details.get("value"))
    if not value or not math.isfinite(value):
        return []
    fits = lowest <= value <= highest and abs(value) >= smallest
    return [] if fits else [{"name": "value", "value": value}]


def ranges(details: Mapping[str, Any]) -> Ranges | None:
    """The operands on an axis that is logarithmic on both sides of 0."""
    dtype = str(details.get("dtype"))
    if dtype not in LIMITS or not (operands := rows(details.get("operands")) or _misfit(details)):
        return None
    lowest, highest, smallest = LIMITS[dtype]
    triples = [[as_float(each.get(key)) for key in ("low", "high", "value")] for each in operands]
    values = [smallest, highest, *itertools.chain(*triples)]
    decades = [math.log10(abs(value)) for value in values if value and math.isfinite(value)]
    margin = (max(decades) - min(decades)) / 10
    half = _scale(min(decades) - margin, max(decades) + margin)

    def place(value: float) -> float:
        reach = min(1.0, half(math.log10(abs(value)))) if value else 0.0
        return 0.5 + math.copysign(reach, value) / 2

    def bar(operand: Mapping[str, Any], triple: list[float | None]) -> Bar:
        low, high, value = triple
        span, facts = None, []
        if low is not None and high is not None and low <= high:
            span = place(low), place(high)
            facts.append(short(low) if low == high else f"{short(low)} to {short(high)}")
        if value is not None and not value == low == high:
            facts.append(f"{short(value)} at the fault")
        mark = None if value is None or math.isnan(value) else place(value)
        return Bar(str(operand.get("name", "operand")), "; ".join(facts), span, mark)

    sides = [(smallest, highest), (lowest, -smallest)] if lowest else [(smallest, highest)]
    marked = {lowest, 0, highest, *((-1, 1) if smallest < 1 else ())}
    return Ranges(
        dtype,
        short(smallest),
        [(place(start), place(end)) for start, end in sides],
        [(place(value), short(value)) for value in sorted(marked)],
        [bar(operand, triple) for operand, triple in zip(operands, triples, strict=True)],
    )
