"""An output for one sample of a batch that depends on the other samples."""

import torch
from torch import Tensor

from torchsan.checks.training.probe.dependence import Dependence, Step, other_values, region_of
from torchsan.checks.training.run import Run
from torchsan.core.reporter import Draft
from torchsan.findings import Severity

_ATTENDING = ("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("matmul", "mm", "addmm", "einsum", "cdist", "linear")
_BY_INDEX = ("index_add", "scatter", "index_put", "index_reduce", "segment", "sparse", "spmm")
_STATISTICS = ("std", "var", "std_mean", "var_mean")


def _is_mixed(dependence: Dependence, axis: int, output_axis: int) -> bool:
    x = dependence.x.detach()
    size, other = x.shape[axis], other_values(x, (axis,))

    def sample(number: int, output: Tensor) -> Tensor:
        return output.unflatten(output_axis, (size, -1)).select(output_axis, number)

    # A recurrence along the batch reaches only later samples.
    return dependence.holds(
        lambda y: sample(size - 1, y), ~region_of(x, axis, size - 1), other
    ) or (dependence.holds(lambda y: sample(0, y), region_of(x, axis, 1), other))


def verdict(run: Run, dependence: Dependence, has_time_second: bool) -> Draft | None:
    x, output, subject = dependence.x.detach(), dependence.output, dependence.subject
    size, declared = len(x), subject.batch_size
    if output is None or size < 2 or _has_edges(subject.inputs, dependence.place):
        return None
    is_flattened = x.dim() > 1 and output.dim() <= 2 and len(output) == size * x.shape[1]
    # The rows of what a loader gave are then steps in time, or the items of one set.
    is_no_batch = declared is not None and (declared == 1 or size % declared)
    if is_no_batch or not (len(output) == size or is_flattened) or not _is_mixed(dependence, 0, 0):
        return None
    severity: Severity = "warning"
    is_declared = declared == size and x.shape[1:2] != (size,)
    if not (is_declared or has_time_second) and _may_be_time_first(dependence):
        if declared is not None or x.stride(0) < x.stride(1):
            return None
        severity = "note"
    traced = Dependence(subject, dependence.place, run.monitor.sites)
    other = other_values(x, (0,))
    for number in (size - 1, 0):
        own = region_of(x, 0, number, number + 1)
        pick = lambda y, number=number: y.unflatten(0, (size, -1))[number]  # noqa: E731
        if traced.holds(pick, ~own, other):
            break
    step, earlier = traced.crossing(pick, ~own, other)
    if step is not None and _is_by_design(step, traced.steps, size):
        return None
    view = next((each for each in reversed(earlier) if _scrambles(each)), None)
    if step is None and view is None:
        # Nothing of the sample's own is mixed in: rows are compared with another input's, or moved.
        if output.shape[:2] == (size, size):
            return None
        severity = "note"
    return _draft(run, traced, step, view, severity)


def _has_edges(inputs: list[Tensor], place: int) -> bool:
    """The rows are then the nodes of a graph, or a sequence with its mask."""
    size = len(inputs[place])
    return any(
        each.shape == (size, size) or (len(each) == 2 != size and not each.is_floating_point())
        for number, each in enumerate(inputs)
        if number != place and each.dim() == 2
    )


def _may_be_time_first(dependence: Dependence) -> bool:
    """Whether the second axis works as a batch does, and the data do not speak against that."""
    x, output, subject = dependence.x.detach(), dependence.output, dependence.subject
    assert output is not None
    if x.dim() < 2 + x.is_floating_point():
        return False
    size = x.shape[1]
    if size == 1:
        return output.shape[1:2] == (1,)
    if output.dim() <= 2 and len(output) == len(x) * size:
        return not _rows_are_samples(x)
    axes = [axis for axis in (1, 0) if output.shape[axis : axis + 1] == (size,)]
    apart = [axis for axis in axes if not _is_mixed(dependence, 1, axis)]
    if not apart or _rows_are_samples(x):
        return False
    # The samples of a batch may change places. Positions, with their embeddings, may not.
    others = [each for each in subject.inputs if size in each.shape[:2]]
    if subject.draws or any(each.shape[:2] != x.shape[:2] for each in others):
        return True
    inputs = enumerate(subject.inputs)
    rolled = dependence.output_for(
        {n: t.roll(1, 1) for n, t in inputs if t.shape[:2] == x.shape[:2]}
    )
    limit = float(output.detach().abs().max()) * (1e-4 if output.element_size() >= 4 else 0.05)
    return rolled is None or torch.allclose(rolled, output.roll(1, apart[0]), rtol=0, atol=limit)


def _rows_are_samples(x: Tensor) -> bool:
    """The steps of one sample are more alike than those of two."""
    across, along = (x.double().diff(dim=axis).abs().mean() for axis in (0, 1))
    return x.numel() >= 200 and bool(along < 0.75 * across)


def _is_by_design(step: Step, steps: list[Step], size: int) -> bool:
    """Similarities of all pairs, messages along edges, batch statistics, one unbatched sequence."""
    shape, inputs = step.values.shape, step.input_shapes
    is_pairs = shape[:2] == (size, size) and (
        len(shape) == 2 if step.name in _PRODUCTS else any(1 in each[:2] for each in inputs)
    )
    has_edges = step.name in _PRODUCTS and (size, size) in inputs
    if is_pairs or has_edges or any(word in step.name for word in _BY_INDEX):
        return True
    if step.name in _ATTENDING:
        return len(inputs[0]) == 2 or inputs[0][1] == 1
    # A hand-written batch norm takes a mean and a variance for each feature.
    per_feature = [
        each
        for each in steps
        if each.name in ("mean", *_STATISTICS)
        and each.input_shapes[0][:1] == (size,)
        and each.values.numel() > 1
        and each.values.shape[0] != size
    ]
    is_among = any(each is step for each in per_feature)
    return is_among and (len(per_feature) > 1 or step.name in _STATISTICS)


def _scrambles(step: Step) -> bool:
    """A `view` that was written for a `transpose`: the same sizes in another order."""
    if step.name not in ("view", "reshape"):
        return False
    before, after = (
        [n for n in each if n != 1] for each in (step.input_shapes[0], step.values.shape)
    )
    return before[:1] != after[:1] and before[0] in after[1:]


def _draft(
    run: Run, traced: Dependence, step: Step | None, view: Step | None, severity: Severity
) -> Draft:
    subject, name = traced.subject, step.name if step else ""
    through = f": they first meet in `{name}`" if step else ""
    origin = "the model is called at", subject.site
    if view is not None and view.site is not None:
        before, after = list(view.input_shapes[0]), list(view.values.shape)
        through += f"{', after' if step else ':'} `{view.name}` reads {before} as {after}"
        hint = f"`{view.name}` keeps the order of the elements: swap axes with `transpose`"
        origin = ("the axes are mixed up at", view.site) if step else origin
    elif name in _ATTENDING:
        hint = "this layer takes the first axis for time: give it `batch_first=True`"
    else:
        hint = "check the `dim` and the shapes of this call: it works along the axis of the batch"
    if severity == "note":
        hint = f"if the first axis of the input is time, this is meant. If not, {hint}"
    blamed = step or view
    return run.draft(
        "samples-mixed",
        f"the output for one sample depends on the other {len(traced.x) - 1} of its batch{through}",
        hint,
        blamed.site if blamed else subject.site,
        origin,
        severity,
        blamed and blamed.name,
        shape=list(traced.x.shape),
    )
