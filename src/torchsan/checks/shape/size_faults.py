"""Chooses which of the lines that decided two sizes to blame, and says how to fix it."""

import inspect
from collections.abc import Iterable

from torch.nn import Module, RNNBase
from torch.nn.parameter import is_lazy

from torchsan._compat.modules import modules_of, parameters_of
from torchsan.checks.shape import tracing, words
from torchsan.checks.shape.failure import Failure, layer_at, layer_name
from torchsan.checks.shape.history import RESHAPES, SLICES, TRANSPOSES, History, Step
from torchsan.checks.shape.sizes import Mismatch
from torchsan.checks.shape.tracing import Axis, Decision
from torchsan.core.fault import Fault

CODE = "shape-mismatch"
_FILLED = frozenset(("zeros", "ones", "full", "eye", "arange", "linspace", "empty", "new_zeros"))
"""A tensor from one of these is no data: the program chose its size."""


def fault(
    failure: Failure, mismatch: Mismatch, history: History, models: list[Module], has_worked: bool
) -> tuple[Fault, Step | None]:
    """The fault, and the step that is its origin. `has_worked`: the failing layer has run before."""
    tensor = mismatch.tensor
    if tensor is not None and not mismatch.given:
        return _rank_fault(mismatch, tensor)
    if tensor is not None and mismatch.is_layout:
        made = _layout_decided(mismatch.given[0], failure)
        return _arranged(mismatch, mismatch.hint, tensor, made)
    ours = [each for axis in mismatch.given for each in tracing.decisions(axis)]
    theirs = tracing.decisions(mismatch.other) if mismatch.other else []
    blamed = _blamed(mismatch, ours, theirs, models, has_worked)
    if tensor is not None and (layer := _sequence_first(mismatch)):
        made = tracing.decisions(Axis(history.of(next(parameters_of(layer))), 0))[-1].axis.step
        fix = (
            f"if the batch comes first, build the `{type(layer).__name__}` with `batch_first=True`"
        )
        return _arranged(mismatch, fix, tensor, made, "the layer was built")
    remarks = _decided("origin", blamed)
    rest = theirs if blamed in ours else ours
    if mismatch.other is not None:
        remarks += _decided("other side", next((each for each in rest if each != blamed), None))
    if tensor is not None:
        is_theirs = blamed in theirs and mismatch.other and not (blamed and blamed.is_weight)
        remarks += words.sizes(mismatch.other.step if is_theirs and mismatch.other else tensor)
    hint = mismatch.hint or (blamed and _hint(failure, mismatch, blamed, blamed in ours))
    details = _details(mismatch)
    if len(mismatch.given) == 1:
        details |= {"value": mismatch.given[0].size, "bound": mismatch.wanted}
    hint = hint or mismatch.fallback or "make the two sizes agree where one of them is set"
    found = Fault(CODE, mismatch.message, hint, details=details, remarks=remarks)
    return found, blamed.axis.step if blamed else None


def _details(mismatch: Mismatch) -> dict[str, object]:
    steps = {"shape": mismatch.tensor, "other_shape": mismatch.other and mismatch.other.step}
    return {key: list(step.shape) for key, step in steps.items() if step}


def _decided(title: str, decision: Decision | None) -> tuple[words.Remark, ...]:
    if decision is None:
        return ()
    axis, sizes = decision.axis, [str(each.size) for each in decision.sources]
    text = f"{axis.size} was set"
    if sizes:
        parts = (" x " if axis.step.is_view else " + ").join(sizes)
        text = f"{parts} became {axis.size} by {words.maker(axis.step)}"
    return words.made_at(title, text, axis.step)


def _blamed(
    mismatch: Mismatch,
    ours: list[Decision],
    theirs: list[Decision],
    models: list[Module],
    has_worked: bool,
) -> Decision | None:
    shared = {each.axis for each in ours} & {each.axis for each in theirs}
    own = [each for each in (*ours, *theirs) if each.axis not in shared]
    seen = [each for each in own or ours if each.axis.step.site is not None]
    sizes = [axis.size for axis in mismatch.given]
    # A layer that has never worked is where a fix goes, unless another's size is rarer.
    untried = next((each for each in theirs if each.is_weight and each in seen), None)
    untried = None if has_worked else untried
    for each in seen if len(sizes) == 1 else ():
        wanted = [mismatch.wanted] if each in ours else sizes
        if any(source.size in wanted for source in each.sources):
            # This call was given the right size. After an exact stride, the upsampling is wrong.
            is_exact = _is_strided(each) and not each.sources[0].size % each.axis.size
            return untried or ((ours if each in ours else theirs)[0] if is_exact else each)
    weights = [] if has_worked else [each for each in seen if each.is_weight]
    is_product = any(each.axis.step.op in RESHAPES for each in ours)
    if is_product and len(sizes) == 1 and mismatch.other is not None and mismatch.wanted:
        whole, needed = max(sizes[0], 1), mismatch.wanted
        weights = [w for w in weights if w in theirs or _may_give(w.axis.size, whole, needed)]
    if weights:
        layers = {module for model in models for module in modules_of(model)}
        rarest = min(weights, key=lambda d: (_layers_with(d.axis.size, layers), d in ours))
        only_weights = not theirs and all(each.is_weight for each in ours if not each.sources)
        if untried or only_weights or _layers_with(rarest.axis.size, layers) <= 1:
            return rarest
    data = [each for each in seen if not each.is_weight]
    if any(each.axis.step.site is None and not each.is_weight for each in own):
        # Part of the way was not seen, and the cause may lie there.
        data = [each for each in data if each.axis.step.op in _FILLED]
    filled = [each for each in data if each.axis.step.op in _FILLED | SLICES]
    roots = [each for each in data if not each.sources]
    if mismatch.wanted is None:
        return next(iter(data), None)
    return next(iter(filled or roots or data or weights), None)


def _sequence_first(mismatch: Mismatch) -> Module | None:
    """A recurrent layer that took the length of the sequences for the size of the batch."""
    if mismatch.other is None or len(mismatch.given) != 1:
        return None
    for axis, other in ((mismatch.given[0], mismatch.other), (mismatch.other, mismatch.given[0])):
        for step, given in tracing.calls(axis.step):
            layer = layer_at(step.site) if step.site else None
            if isinstance(layer, RNNBase) and not layer.batch_first and given is not None:
                if axis.dim == 0 and given.shape[:2] == (other.size, axis.size):
                    return layer
                break
    return None


def _is_strided(decision: Decision) -> bool:
    op, sources = decision.axis.step.op, decision.sources
    has_stride = "pool" in op or op == "convolution"
    return has_stride and bool(sources) and sources[0].size >= 2 * decision.axis.size > 0


def _may_give(part: int, whole: int, wanted: int) -> bool:
    """A factor of a size is no suspect if no value of it gives the size that is wanted."""
    return not part or bool(whole % part) or not wanted % (whole // part)


def _layout_decided(axis: Axis, failure: Failure) -> Step | None:
    """The latest call that arranged the dimensions."""
    for step, given in tracing.calls(axis.step):
        if tracing.call_of(step.site) == tracing.call_of(failure.site):
            continue
        if given is None or given.shape != step.shape or step.op in TRANSPOSES:
            return step
    return None


def _layers_with(size: int, layers: Iterable[Module]) -> int:
    """A size that only one layer has is the likelier to be a slip."""
    return sum(
        any(
            not is_lazy(each) and size in each.shape for each in parameters_of(layer, recurse=False)
        )
        for layer in layers
    )


def _hint(failure: Failure, mismatch: Mismatch, blamed: Decision, is_ours: bool) -> str:
    axis, step = blamed.axis, blamed.axis.step
    side = mismatch.given[0] if is_ours or mismatch.other is None else mismatch.other
    wanted = mismatch.wanted if is_ours else mismatch.given[0].size
    size = side.size if is_ours else mismatch.wanted
    if blamed.is_weight:
        is_direct = len(mismatch.given) == 1 and axis.size == side.size
        if not is_direct:
            return ""
        otherwise = f"; if {size} is meant, the other side has to change" * is_ours
        return _rebuild(failure, blamed, is_ours, size, wanted) + otherwise
    if "pool" in step.op or step.op == "convolution":
        source = blamed.sources[0].size if blamed.sources else 0
        if _is_strided(blamed) and source % axis.size:
            return (
                f"a stride rounds the odd size {source} down to {axis.size}, so upsampling cannot "
                "restore it: pad the input to a multiple of all the strides together, or resize "
                "with `F.interpolate(x, size=skip.shape[2:])`"
            )
        if source == wanted:
            return (
                f"to keep the size {source}, give {words.maker(step)} `padding='same'` and no "
                "stride, or shrink the other branch in the same way"
            )
        if 0 < source < axis.size == size and wanted == axis.size + 1:
            return f"give {words.maker(step)} `output_padding=1`, so that it gives {wanted}"
    if step.op in RESHAPES and any(each.size == wanted for each in blamed.sources):
        return (
            f"the reshape of {words.shape(blamed.sources[0].step.shape)} to "
            f"{words.shape(step.shape)} does not keep the {wanted}: keep that dimension, as "
            "`x.flatten(1)` does, or reshape the other tensor too"
        )
    if step.op in _FILLED and axis.size == size:
        return (
            f"make the tensor with {wanted} in place of {size}; if that size varies, as a last "
            "batch does, take it from the other tensor's `shape`"
        )
    if mismatch.fallback or wanted is None:
        return ""
    other = Decision(mismatch.other, [], None) if mismatch.other and is_ours else None
    if other is not None and failure.layer is not None and tracing.is_of_weight(other.axis.step):
        rebuilt = _rebuild(failure, other, False, wanted, size)
        return f"give it an input that leads to {wanted}; if {size} is meant, {rebuilt}"
    return f"make that size {wanted}, or the other one {size}" if axis.size == size else ""


def _rebuild(
    failure: Failure, blamed: Decision, is_ours: bool, size: int | None, wanted: int | None
) -> str:
    """Names the constructor's argument that has the wrong size."""
    site = blamed.user.site if blamed.user and is_ours else None
    layer = (site and layer_at(site)) if is_ours and not failure.owner else failure.layer
    if layer is None:
        return f"make that weight with {wanted} in place of {size}"
    name = layer_name(*site.module) if site and site.module else failure.subject
    arguments = [
        argument
        for kind in type(layer).__mro__
        for argument in inspect.signature(kind.__init__).parameters  # type: ignore[misc]
        if vars(layer).get(argument) in (size, (size,)) and type(vars(layer)[argument]) is not bool
    ]
    outputs = [each for each in arguments if each.startswith(("out", "hidden", "embedding"))]
    argument = next(iter((outputs if is_ours else []) or arguments), None)
    setting = f"`{argument}={wanted}`" if argument else f"{wanted} in place of {size}"
    return f"build {name} with {setting}"


def _rank_fault(mismatch: Mismatch, tensor: Step) -> tuple[Fault, Step | None]:
    made, rank, wanted = tracing.rank_decided(tensor), len(tensor.shape), mismatch.wanted
    ones = [dim for dim, size in enumerate(tensor.shape) if size == 1]
    if made is not None and made.op == "squeeze" and (wanted or rank + 1) > rank:
        hint = (
            "`squeeze()` also removes the batch dimension when the batch has one sample: name the "
            "dimensions, as in `squeeze(-1)`, or use `flatten(1)`"
        )
    elif wanted is not None and wanted < rank and ones:
        hint = f"remove the extra dimension of {words.shape(tensor.shape)}: `.squeeze({ones[-1]})`"
    elif wanted is not None and wanted > rank:
        hint = (
            f"give it {wanted} dimensions: `.unsqueeze(0)` adds the batch to a single sample, and "
            "`.unsqueeze(1)` adds one channel or feature"
        )
    elif wanted == rank - 1 and "`target`" in mismatch.message:
        hint = "if the target is one-hot, pass the class numbers: `target.argmax(1)`"
    else:
        hint = "add or remove dimensions where the tensor is made, or change what this call expects"
    if wanted is not None and wanted < rank and ones:
        made = tracing.decisions(Axis(tensor, ones[-1]))[0].axis.step
    return _arranged(mismatch, hint, tensor, made)


def _arranged(
    mismatch: Mismatch, hint: str, tensor: Step, made: Step | None, text: str = ""
) -> tuple[Fault, Step | None]:
    if made is not None and not text:
        came = f"{words.shape(made.shape)} came from {words.maker(made)}"
        text = "the dimension of size 1 was set" if made.is_weight else came
    remarks = (*words.made_at("origin", text, made), *words.sizes(tensor))
    return Fault(CODE, mismatch.message, hint, details=_details(mismatch), remarks=remarks), made
