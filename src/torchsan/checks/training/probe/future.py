"""A prediction of the next token that depends on its own target."""

import functools
import itertools
from typing import NamedTuple

from torch import Tensor

from torchsan.checks.training.probe.dependence import Dependence, other_values, region_of
from torchsan.checks.training.run import Run
from torchsan.core.reporter import Draft

CODE = "future-leak"
POSITIONS = 6
LEAST_TARGETS = 4


class Target(NamedTuple):
    values: Tensor
    ignored: int | None


class Alignment(NamedTuple):
    """The loss's target is the input, moved by `shift` along the axis of time."""

    time: int
    shift: int
    counts: Tensor
    """By row and position: whether the target counts."""


def alignment(x: Tensor, targets: list[Target]) -> Alignment | None:
    for target, time, shift in itertools.product(targets, (1, 0), (1, 0)):
        # An autoencoder's target is its input.
        is_float = x.is_floating_point()
        if is_float != target.values.is_floating_point() or (is_float and not shift):
            continue
        rows = x.movedim(time, 1)
        size, length, *rest = rows.shape
        for values in _as_rows(target.values.to(x.device), size, length, rest):
            counts = values != target.ignored if target.ignored is not None else values == values
            counts = counts if x.is_floating_point() else counts & (values >= 0)
            given = rows[:, shift:][:, : values.shape[1]]
            compared, known = values[:, : given.shape[1]], counts[:, : given.shape[1]]
            is_same = bool((compared == given)[known].all())
            if is_same and known.sum() >= LEAST_TARGETS and len(compared[known].unique()) > 1:
                return Alignment(time, shift, known.reshape(*known.shape[:2], -1).all(-1))
    return None


def _as_rows(values: Tensor, size: int, length: int, rest: list[int]) -> list[Tensor]:
    """The ways to read a target, which may have been flattened, by row and position."""
    found = []
    for steps in (length, length - 1):
        if values.numel() == size * steps * values.new_empty(rest).numel():
            found += [
                values.reshape(size, steps, *rest),
                values.reshape(steps, size, *rest).movedim(0, 1),
            ]
    return found


def _layouts(output: Tensor, size: int, length: int) -> list[tuple[tuple[int, ...], int, int]]:
    """The ways to read an output: a shape to view it in, and its axes of rows and of time."""
    found = []
    for steps in (length, length - 1):
        for row, time in ((0, 1), (1, 0), (0, 2)):
            if output.dim() > max(row, time) and (output.shape[row], output.shape[time]) == (
                size,
                steps,
            ):
                found.append((tuple(output.shape), row, time))
        if output.dim() <= 2 and len(output) == size * steps:
            found += [((size, steps, -1), 0, 1), ((steps, size, -1), 1, 0)]
    return found


def _at(
    layout: tuple[tuple[int, ...], int, int], row: int, position: int, output: Tensor
) -> Tensor:
    shape, rows, time = layout
    return output.reshape(shape).movedim((rows, time), (0, 1))[row, position]


def verdict(run: Run, dependence: Dependence, aligned: Alignment) -> Draft | None:
    x, output, (time, shift, counts) = dependence.x.detach(), dependence.output, aligned
    if output is None:
        return None
    size, length = x.movedim(time, 1).shape[:2]
    # A position of padding may attend to everything, so only those whose own token is a target.
    row = int(counts.sum(1).argmax())
    real = [
        t for t in range(1, min(counts.shape[1], length - 1)) if counts[row, t - 1 : t + 1].all()
    ]
    positions = sorted({real[n * len(real) // POSITIONS] for n in range(POSITIONS)}) if real else []
    other = other_values(x, (1 - time, time))

    def those_with(
        layout: tuple[tuple[int, ...], int, int], start: int, count: int | None
    ) -> list[int]:
        """The positions whose output depends on the inputs that begin `start` after it."""
        return [
            t
            for t in positions
            if dependence.holds(
                functools.partial(_at, layout, row, t),
                region_of(x, time, t + start, count and t + start + count),
                other,
            )
        ]

    # Where sizes agree by chance, each way to read the output has to show the leak.
    layouts = _layouts(output, size, length)
    leaks = [those_with(layout, 1, None) for layout in layouts]
    if not (layouts and positions):
        return None
    if shift and all(2 * len(each) >= len(positions) for each in leaks):
        return _leak(run, dependence, time, layouts[0], row, leaks[0], len(positions))
    for layout, leaking in zip(layouts, leaks, strict=True):
        is_causal = not (shift or leaking) and those_with(layout, -1, 1)
        if is_causal and 2 * len(those_with(layout, 0, 1)) > len(positions):
            message = (
                "the target at each position is the input at that position, which this causal model "
                "sees: it learns to copy, and not to predict the next token"
            )
            hint = "shift the targets by one: `inputs, targets = tokens[:, :-1], tokens[:, 1:]`"
            return run.draft(CODE, message, hint, dependence.subject.site)
    return None


def _leak(
    run: Run,
    dependence: Dependence,
    time: int,
    layout: tuple[tuple[int, ...], int, int],
    row: int,
    leaking: list[int],
    tested: int,
) -> Draft:
    x, subject, position = dependence.x.detach(), dependence.subject, leaking[len(leaking) // 2]
    traced = Dependence(subject, dependence.place, run.monitor.sites)
    pick = functools.partial(_at, layout, row, position)
    region, other = region_of(x, time, position + 1), other_values(x, (1 - time, time))
    step, _ = traced.crossing(pick, region, other)
    through = f"; they first meet in `{step.name}`" if step else ""
    if step is not None and step.name.startswith("conv"):
        hint = "pad the convolution on the left only, by `dilation * (kernel_size - 1)`"
    elif step is not None and step.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        hint = (
            "a model that predicts the next step cannot be bidirectional; check `batch_first` too"
        )
    else:
        hint = (
            "let each position see only itself and earlier ones: in attention with `is_causal=True` "
            "or a mask of `tril()`, and use no statistic over the whole sequence"
        )
    return run.draft(
        CODE,
        f"the prediction at position {position} depends on later inputs, where its own target is "
        f"({len(leaking)} of {tested} positions that were tried){through}",
        hint,
        step.site if step else subject.site,
        ("the model is called at", subject.site),
        op=step and step.name,
        count=len(leaking),
    )
