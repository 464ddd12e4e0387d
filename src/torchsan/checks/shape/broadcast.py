"""A column (N, 1) meets a vector (N,), and the N x N result is averaged as if it had N values.

Nothing is watched at the broadcast. The first time that a line reduces a tensor to one number, that
tensor's history is searched.
"""

import math
from collections.abc import Iterator

from torchsan.checks.shape import tracing, words
from torchsan.checks.shape.history import COPIES, RESHAPES, SLICES, Step
from torchsan.checks.shape.tracing import Axis
from torchsan.core import places
from torchsan.core.fault import Fault
from torchsan.findings import Remark

MOST_SEARCHED = 64
_LOSSES = frozenset(("mse_loss", "smooth_l1_loss", "huber_loss"))
_REDUCTIONS = _LOSSES | {"mean", "sum", "nanmean", "nansum", "linalg_vector_norm", "count_nonzero"}
_TAKES_ROWS = SLICES | {"stack", "index", "index_select", "cat"}


def fault_behind(result: Step) -> tuple[Fault, Step, Step | None] | None:
    """For a result with no dimensions: the fault, the step that broadcast, and the origin."""
    if result.op not in _REDUCTIONS or not result.operands:
        return None
    first = result.operands[0]
    while first.op in RESHAPES and first.operands:
        first = first.operands[0]
    whole = first.shape
    if len(whole) < 2 or whole[0] != whole[1] or whole[0] < 2:
        return None
    found, steps = None, [result if result.op in _LOSSES else first]
    for step in steps:
        operands = [_unexpanded(each) for each in step.operands]
        squares = [each for each in operands if each.shape == whole]
        if not _keeps_elements(step) or len(steps) > MOST_SEARCHED:
            return None  # A true matrix takes part, so pairs are meant.
        steps += (each for each in squares if each not in steps)
        if not squares:
            if (pair := _column_and_vector(operands, whole)) is None or _is_meant(step, *pair):
                return None
            found = min(found or (step, *pair), (step, *pair), key=lambda each: each[0].order)
    return found and _fault(result, *found)


def _keeps_elements(step: Step) -> bool:
    return step.is_pointwise or step.op in COPIES | _LOSSES | {"where", "log_sigmoid_forward"}


def _unexpanded(step: Step) -> Step:
    """A loss function expands both of its arguments before it subtracts them."""
    while step.op == "expand" and step.site is not None and _is_in_loss(step):
        step = step.operands[0]
    return step


def _is_in_loss(step: Step) -> bool:
    return step.site is not None and any(
        (place.function or "").endswith("_loss") and places.is_functional(place.file)
        for place in step.site.stack[-3:]
    )


def _column_and_vector(operands: list[Step], whole: tuple[int, ...]) -> tuple[Step, Step] | None:
    """Masks (N, 1, H, W) and (N, H, W) count too."""
    column = next((each for each in operands if each.shape == (whole[0], 1, *whole[2:])), None)
    vector = next((each for each in operands if each.shape == whole[1:]), None)
    return (column, vector) if column and vector else None


def _is_meant(step: Step, column: Step, vector: Step) -> bool:
    if _is_in_loss(step):
        return False
    if any(tracing.decisions(Axis(each, 0))[-1].axis.step.is_weight for each in (column, vector)):
        return True  # One length is a layer's, and only happens to equal that of the batch.
    sources = set(_same_values(column))
    if any(each in sources for each in _same_values(vector)):
        return True  # A tensor against itself.
    return _is_made_a_column(column)


def _same_values(last: Step) -> Iterator[Step]:
    """The steps that `last` was computed from element by element."""
    steps, count = [last], math.prod(last.shape)
    for step in steps:
        yield step
        if (_keeps_elements(step) or step.is_view) and len(steps) < MOST_SEARCHED:
            steps += (s for s in step.operands if math.prod(s.shape) == count and s not in steps)


def _is_made_a_column(column: Step) -> bool:
    """Whether every column that went into it was a vector, until `unsqueeze` or `None`."""
    steps = [column]
    for step in steps:
        same = [each for each in step.operands if each.shape == step.shape]
        if step.is_view and step.op not in _TAKES_ROWS and not same:
            source = step.operands[0].shape
            if step.op in RESHAPES | {""} and len(source) != len(step.shape) - 1 and step.site:
                return len(source) == len(step.shape)
            continue
        if not (same and (step.is_view or _keeps_elements(step))):
            return False
        steps += (each for each in same if each not in steps and len(steps) < MOST_SEARCHED)
    return True


def _fault(result: Step, step: Step, column: Step, vector: Step) -> tuple[Fault, Step, Step | None]:
    whole, count = words.shape((column.shape[0], *vector.shape)), column.shape[0]
    made = tracing.decisions(Axis(column, 1))[0].axis.step
    remarks = words.made_at("origin", "the dimension of size 1 was set", made)
    if result.site is not None and step.site is not None and result.site.line != step.site.line:
        remarks += (
            Remark("reduced", f"all {count * count:,} pairs count at", result.site.location),
        )
    fault = Fault(
        "silent-broadcast",
        f"{words.shape(column.shape)} and {words.shape(vector.shape)} broadcast to {whole}, so "
        f"each of the {count} samples is paired with all the others",
        f"give both one shape: `.squeeze(1)` on the {words.shape(column.shape)} tensor, or "
        "`.unsqueeze(1)` on the other; if all pairs are meant, write `a.squeeze(1)[:, None]`",
        details={"shape": list(column.shape), "other_shape": list(vector.shape)},
        severity="warning",
        remarks=remarks,
    )
    return fault, step, made
