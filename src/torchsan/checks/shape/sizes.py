"""Reads from a failure which two sizes do not fit, and words that in the user's terms."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torchsan.checks.shape import tracing
from torchsan.checks.shape.failure import Failure
from torchsan.checks.shape.history import Step
from torchsan.checks.shape.tracing import Axis
from torchsan.checks.shape.words import shape
from torchsan.findings.words import counted

_SHAPE = re.compile(r"\[\d+(?:, ?\d+)+\]|\(\d+(?:, ?\d+)+\)|(?<![\w\]])\[\d*\]")
_NO_SIZE = re.compile(
    r"\b(?:dim(?:ension)?|entry|number|index|operand|position|groups)[ =:]+-?\d+(?! ?,? but)"
    r"|\w\[\d\]|size\(-?\d\)|\d-?[Dd]\b|[A-Za-z_]\d+"
)
_RANK = re.compile(
    r"\d-?[Dd]\b(?! attn_mask is)|number of (?:spatial )?dim|Dimension out of range|too many ind"
    r"|must be a matrix|values to unpack|(?:zero|\d)-dimensional|number of subscripts"
)
_PAD = (
    "if the samples differ in length, pad them in a `collate_fn`, with "
    "`nn.utils.rnn.pad_sequence(samples, batch_first=True)`; if they are images, resize or crop "
    "them to one size, and convert them all to RGB"
)


@dataclass
class Mismatch:
    message: str
    tensor: Step | None
    """The one whose shapes are shown."""
    given: tuple[Axis, ...] = ()
    """The axes that do not fit. None do for a wrong number of dimensions."""
    other: Axis | None = None
    """The axis that they had to match, if the size is a tensor's."""
    wanted: int | None = None
    hint: str = ""
    """Holds whichever line decided the size."""
    fallback: str = ""
    """Holds if no layer was built with the wrong size."""
    is_layout: bool = False
    """The wanted size is there, on another axis."""


Reader = Callable[[Failure], Mismatch | None]


def read(failure: Failure) -> Mismatch | None:
    return next(filter(None, (reader(failure) for reader in _READERS)), None)


def _pair(message: str, given: Axis, other: Axis, **more: str) -> Mismatch:
    return Mismatch(message, given.step, (given,), other, other.size, **more)  # type: ignore[arg-type]


def _outer(step: Step, failure: Failure) -> Step:
    """An operand as the program passed it, before the views that the failing call took of it."""
    while step.is_view and tracing.call_of(step.site) in (None, tracing.call_of(failure.site)):
        step = step.operands[0]
    return step


def _factors(axis: Axis) -> str:
    sources = next((each.sources for each in tracing.decisions(axis)), [])
    sizes = [each.size for each in sources]
    if len(sizes) > 1 and len({each.step for each in sources}) == 1:
        return f" = {' x '.join(map(str, sizes))}" * (math.prod(sizes) == axis.size)
    return f" = {' + '.join(map(str, sizes))}" * (len(sizes) > 1 and sum(sizes) == axis.size)


def _product(failure: Failure) -> Mismatch | None:
    if failure.op not in tracing.PRODUCTS | {"mv", "addmv", "dot"}:
        return None
    left, right = failure.steps[-2:]
    if not (left.shape and right.shape) or _RANK.search(failure.text):
        return None
    given, other = Axis(left, len(left.shape) - 1), Axis(right, max(len(right.shape) - 2, 0))
    if given.size == other.size:
        return None
    if failure.layer is None or not tracing.is_of_weight(right):
        shapes = [shape(_outer(each, failure).shape) for each in (left, right)]
        found = _pair(
            f"the product of {shapes[0]} and {shapes[1]} needs {given.size} and {other.size} to "
            "be equal",
            given,
            other,
        )
        if len(right.shape) > 1 and right.shape[-1] == given.size:
            found.fallback = "if the second matrix lies the other way round, transpose it: `.mT`"
        return found
    whole = _outer(left, failure).shape
    takes = f"{failure.subject} takes {counted(other.size, 'feature')}"
    found = _pair(f"{takes}, and gets {given.size:,}{_factors(given)}", given, other)
    if len(whole) > 2 and math.prod(whole[1:]) == other.size:
        found.hint = f"a sample of {shape(whole)} has {other.size} values: pass `x.flatten(1)`"
    elif other.size in whole[1:-1]:
        found.hint = _moved(whole, whole.index(other.size, 1), -1, "features")
    elif len(whole) == 1 and other.size == 1:
        found.hint = "if these are samples with one feature each, pass `x.unsqueeze(1)`"
    found.is_layout = bool(found.hint)
    if len(whole) == 2 and math.prod(whole) == other.size and not found.hint:
        found.hint = "if the model got one sample with no batch dimension, pass `x.unsqueeze(0)`"
    return found


def _moved(sizes: tuple[int, ...], source: int, target: int, what: str) -> str:
    return (
        f"if dimension {source} of {shape(sizes)} holds the {what}, move it: "
        f"`x.movedim({source}, {target})`"
    )


def _convolution(failure: Failure) -> Mismatch | None:
    if failure.op != "convolution" or "channels" not in failure.text:
        return None
    image, weight = failure.steps[:2]
    if len(image.shape) != len(weight.shape):
        return None
    transposed, groups = failure.arguments["transposed"], failure.arguments["groups"]
    other = Axis(weight, 0 if transposed else 1)
    wanted, given = other.size * (1 if transposed else groups), Axis(image, 1)
    whole = _outer(image, failure).shape
    takes = f"{failure.subject} takes {counted(wanted, 'channel')}"
    found = _pair(
        f"{takes}, and gets {given.size}{_factors(given)} in {shape(whole)}", given, other
    )
    found.wanted, place = wanted, len(whole) - len(weight.shape) + 1
    if whole[-1] == wanted:
        found.hint = _moved(whole, len(whole) - 1, place, "channels")
    elif place == 0 and wanted == 1:
        found.hint = "if the first dimension is the batch, add the channel: `x.unsqueeze(1)`"
    found.is_layout = bool(found.hint)
    return found


def _too_small(failure: Failure) -> Mismatch | None:
    if not re.search("Kernel size can't be greater|Output size is too small", failure.text):
        return None
    if not failure.steps or len((image := failure.steps[0]).shape) < 2:
        return None
    rank = len(image.shape)
    dim = min(range(min(2, rank - 1), rank), key=image.shape.__getitem__)
    return Mismatch(
        f"{shape(image.shape)} is too small for the kernel of {failure.subject}",
        image,
        (Axis(image, dim),),
        hint="use a larger input, pad the convolutions, or leave out a stride or a pooling layer",
    )


def _batch_of_one(failure: Failure) -> Mismatch | None:
    given = dict(reversed(failure.operands)).get("input")
    if "more than 1 value per channel" not in failure.text or given is None:
        return None
    return Mismatch(
        f"{failure.subject} is in training, and {shape(given.shape)} has one value for each channel",
        given,
        (Axis(given, 0),),
        hint="give the training loader `drop_last=True`, and call `model.eval()` before predicting",
    )


def _joined(failure: Failure) -> Mismatch | None:
    steps = [step for step in failure.steps if step.shape != (0,) or failure.op == "stack"]
    if failure.op not in ("cat", "stack") or not steps:
        return None
    along = failure.arguments.get("dim", 0)

    def compared(step: Step) -> tuple[int, ...]:
        free = along % max(len(step.shape), 1) if failure.op == "cat" else None
        return tuple(-1 if dim == free else size for dim, size in enumerate(step.shape))

    usual = Counter(map(compared, steps)).most_common(1)[0][0]
    odd = next((step for step in steps if compared(step) != usual), None)
    if odd is None:
        return None
    other = next(step for step in steps if compared(step) == usual)
    in_loader = any(place.function == "default_collate" for place in failure.site.stack)
    verb = "a batch cannot be made of" if in_loader else f"`{failure.op}` cannot join"
    message = f"{verb} {shape(other.shape)} and {shape(odd.shape)}"
    if len(odd.shape) != len(other.shape):
        return Mismatch(f"{message}: their numbers of dimensions differ", odd, wanted=len(usual))
    dims = [dim for dim, size in enumerate(compared(odd)) if size != usual[dim]]
    found = _pair(
        f"{message}: dimension {dims[0]} differs", Axis(odd, dims[0]), Axis(other, dims[0])
    )
    if in_loader:
        found.hint = _PAD
    elif failure.op == "stack":
        found.fallback = _PAD.replace(" in a `collate_fn`,", "")
    elif len(dims) == 1:
        found.fallback = (
            f"if they are meant to be joined there, use `torch.cat(..., dim={dims[0]})`"
        )
    return found


def _reshaped(failure: Failure) -> Mismatch | None:
    found = re.search(r"shape '\[([-\d, ]*)\]' is invalid for input of size (\d+)", failure.text)
    fitting = (step for step in failure.steps if found and math.prod(step.shape) == int(found[2]))
    if found is None or (step := next(fitting, None)) is None:
        return None
    sizes = [int(each) for each in found[1].split(",") if each.strip()]
    left, asked = list(range(len(step.shape))), [size for size in sizes if size != -1]
    for size in asked[:]:
        if (dim := next((d for d in left if step.shape[d] == size), None)) is not None:
            left.remove(dim)
            asked.remove(size)
    if sizes[:1] == [-1] and left[:1] == [0] and len(left) > 1:
        left.remove(0)
    has, needs = math.prod(step.shape[dim] for dim in left), math.prod(asked)
    factors = f" = {' x '.join(str(step.shape[dim]) for dim in left)}" * (len(left) > 1)
    return Mismatch(
        f"{shape(step.shape)} has {counted(math.prod(step.shape), 'element')}, which cannot take "
        f"the shape {shape(sizes)}",
        step,
        tuple(Axis(step, dim) for dim in left),
        wanted=needs,
        fallback=f"the tensor has {has}{factors} where the new shape has {needs}: take that size "
        "from the tensor, as `x.flatten(1)` and `x.view(len(x), -1)` do",
    )


def _divided(failure: Failure) -> Mismatch | None:
    """`split` and `unflatten`, whose parts must make up one dimension."""
    parts = re.search(r"(split_sizes=|Provided sizes )\[([-\d, ]+)\]", failure.text)
    where = re.search(r"dim(?:ension)? (-?\d+)", failure.text)
    if not (parts and where and failure.steps and failure.steps[0].shape):
        return None
    step, sizes = failure.steps[0], [int(each) for each in parts[2].split(",")]
    given = Axis(step, int(where[1]) % len(step.shape))
    wanted = sum(sizes) if "split" in parts[1] else abs(math.prod(sizes))
    message = f"dimension {given.dim} of {shape(step.shape)} cannot be divided into {shape(sizes)}"
    return Mismatch(message, step, (given,), wanted=wanted)


def _not_contiguous(failure: Failure) -> Mismatch | None:
    if "size and stride" not in failure.text or not failure.steps or not failure.steps[0].shape:
        return None
    step = failure.steps[0]
    return Mismatch(
        f"`view` cannot reshape {shape(step.shape)}, whose elements are not in order in memory",
        step,
        (Axis(step, len(step.shape) - 1),),
        hint="use `.reshape(...)`, which copies where it has to",
        is_layout=True,
    )


def _broadcast(failure: Failure) -> Mismatch | None:
    if not re.search(r"at non-singleton dimension|Attempting to broadcast", failure.text):
        return None
    numbers = {int(each) for each in re.findall(r"\d+", failure.text)}
    for one in failure.steps:
        for two in failure.steps:
            for back in range(1, min(len(one.shape), len(two.shape)) + 1):
                given, other = (Axis(each, len(each.shape) - back) for each in (one, two))
                sizes = {given.size, other.size}
                if len(sizes - {1}) == 2 and sizes <= numbers:
                    return _unbroadcastable(given, other)
    return None


def _unbroadcastable(given: Axis, other: Axis) -> Mismatch:
    shapes = given.step.shape, other.step.shape
    found = _pair(
        f"{shape(shapes[0])} and {shape(shapes[1])} do not broadcast: dimension "
        f"{given.dim - len(shapes[0])} is {given.size} in one and {other.size} in the other",
        given,
        other,
    )
    short, long = sorted(shapes, key=len)
    if len(short) < len(long) and long[: len(short)] == short:
        index = ", ".join(["...", *["None"] * (len(long) - len(short))])
        found.hint = f"shapes are lined up from the right: write `x[{index}]` for {shape(short)}"
        found.is_layout = True
    return found


def _class_axis(failure: Failure) -> Mismatch | None:
    """The classes of a sequence's scores come last, and the loss wants them second."""
    named = dict(reversed(failure.operands))
    scores, target = named.get("input"), named.get("target")
    if not (scores and target and len(scores.shape) > 2 and scores.shape[:-1] == target.shape):
        return None
    if not any(place.function in ("cross_entropy", "nll_loss") for place in failure.site.stack):
        return None
    return Mismatch(
        f"{failure.subject} takes the classes in dimension 1, and the scores "
        f"{shape(scores.shape)} for the target {shape(target.shape)} have them last",
        scores,
        (Axis(scores, len(scores.shape) - 1),),
        hint="move the classes: `scores.movedim(-1, 1)`",
        is_layout=True,
    )


def _quoted_shapes(text: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, re.findall(r"\d+", each))) for each in _SHAPE.findall(text)]


def _name(failure: Failure, step: Step) -> str:
    name = next(name for name, each in failure.operands if each is step)
    if name == "state_dict":
        return f"the checkpoint's {shape(step.shape)}"
    name = failure.variables.get(step, name)
    is_plain = name in ("", "self", "other", "tensors", "tensor", "operands")
    return shape(step.shape) if is_plain else f"`{name}` {shape(step.shape)}"


def _rank(failure: Failure) -> Mismatch | None:
    data = [step for step in failure.steps if not tracing.is_of_weight(step)]
    quoted = _quoted_shapes(failure.text)
    pair = [step for sizes in quoted for step in data if step.shape == sizes]
    differ = len({len(step.shape) for step in pair}) > 1 and "same" in failure.text
    if not data or not (differ or _RANK.search(failure.text)):
        return None
    if differ:
        long = max(pair, key=lambda step: len(step.shape))
        short = min(pair, key=lambda step: len(step.shape))
        found = Mismatch(
            f"{failure.subject} needs one shape for {_name(failure, long)} and "
            f"{_name(failure, short)}",
            long,
            wanted=len(short.shape),
        )
        # A bare `squeeze()` of a batch of one leaves too few, and a column has one too many.
        made = tracing.rank_decided(short)
        if made is not None and made.op == "squeeze" and not short.shape:
            found.tensor, found.wanted = short, len(long.shape)
        return found
    if got := re.search(r"got (?:an? )?(\d)-?[Dd]\b", failure.text):
        data = [step for step in data if len(step.shape) == int(got[1])] or data
    places = {s: failure.text.lower().find(name or "?") for name, s in reversed(failure.operands)}
    step = max(pair or data, key=places.__getitem__)  # The one that the message names last.
    if failure.op in tracing.PRODUCTS:
        step = next((each for each in data if len(each.shape) != 2 + ("bmm" in failure.op)), step)
    count = counted(len(step.shape), "dimension")
    found = Mismatch(f"{failure.subject} cannot take {_name(failure, step)} with its {count}", step)
    ranks = {int(each) for each in re.findall(r"(\d)-?[Dd]\b", failure.text)} - {len(step.shape)}
    found.wanted = max(ranks, default=None)
    return found


def _quoted(failure: Failure) -> Mismatch | None:
    """Any other message: two sizes that it quotes, each looked up among the operands."""
    text, shapes = failure.text, _quoted_shapes(failure.text)
    sides = _differing(failure, shapes) or [(size, None) for size in _two_sizes(text)]
    sides.sort(key=lambda side: side[1] is None)
    taken = [axis.step for _, axis in sides if axis]
    for number in sorted(range(len(sides)), key=lambda n: len(_axes(failure, sides[n][0], []))):
        size, axis = sides[number]
        if axis is None and (axes := _axes(failure, size, taken)):
            sides[number] = size, axes[0]
            taken.append(axes[0].step)
    if len(sides) != 2 or not taken:
        return None
    sides.sort(key=lambda side: 2 if side[1] is None else tracing.is_of_weight(side[1].step))
    (_, given), (wanted, other) = sides
    assert given is not None
    against = (
        f"{wanted} in {_name(failure, other.step)}" if other else f"the {wanted} that it needs"
    )
    return Mismatch(
        f"{failure.subject} gets {given.size} in dimension {given.dim} of "
        f"{_name(failure, given.step)}, against {against}",
        given.step,
        (given,),
        other,
        wanted,
    )


def _differing(failure: Failure, shapes: list[tuple[int, ...]]) -> list[tuple[int, Axis | None]]:
    """Where the first two shapes that a message quotes differ."""
    distinct = list(dict.fromkeys(shapes))[:2]
    if len(distinct) < 2:
        return []
    short, long = sorted(distinct, key=len)
    shift = len(long) - len(short)
    if shift and "mask" in failure.text:
        shift = 0
    elif len(short) == 1 and "channels" in failure.text:
        shift = 1
    dims = [dim for dim, size in enumerate(short) if size != long[dim + shift]]
    dims.sort(key=lambda dim: 1 in (short[dim], long[dim + shift]))  # Those may broadcast.
    # A target has no dimension for the classes.
    dims = dims[-1:] if "target" in failure.text and shift else dims[:1]
    return [
        (sizes[dim], next((Axis(s, dim) for s in failure.steps if s.shape == sizes), None))
        for first in dims
        for sizes, dim in ((short, first), (long, first + shift))
    ]


def _two_sizes(text: str) -> list[int]:
    bare = _NO_SIZE.sub("", _SHAPE.sub(lambda found: found[0] * ("," not in found[0]), text))
    sizes = list(dict.fromkeys(map(int, re.findall(r"\d+", bare))))
    return sizes[:2] if len(sizes) > 1 else []


def _axes(failure: Failure, size: int, taken: list[Step]) -> list[Axis]:
    """The axes of this size, the likeliest first."""
    text = failure.text
    on_channels = re.search(r"channel|running_mean|num_features|classes", text)
    usual = 0 if re.search(r"batch[_ ]size", text) else 1 if on_channels else -1
    axes = [
        Axis(step, dim)
        for step in failure.steps
        for dim, length in enumerate(step.shape)
        if length == size and step not in taken
    ]

    def is_usual(axis: Axis) -> bool:
        rank = len(axis.step.shape)
        return rank == 1 or axis.dim == usual % rank

    return sorted(axes, key=lambda axis: not is_usual(axis))


_READERS: tuple[Reader, ...] = (
    *(_product, _convolution, _too_small, _joined, _reshaped, _divided, _not_contiguous),
    *(_broadcast, _class_axis, _batch_of_one, _rank, _quoted),
)
