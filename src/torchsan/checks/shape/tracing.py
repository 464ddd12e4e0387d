"""Follows a size, a number of dimensions, a dtype or a device back to the line that decided it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torchsan.checks.shape.history import COPIES, SLICES, Step
from torchsan.core import places
from torchsan.core.sites import Site
from torchsan.findings import Place

MOST_FOLLOWED = 2000
MOST_IN_ROUND_TRIP = 16

PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm"))
_RESIZES = ("upsample", "_upsample", "adaptive", "_adaptive")
"""An argument gives the size of their result, unless that is a multiple of the input's."""


class Axis(NamedTuple):
    step: Step
    dim: int

    @property
    def size(self) -> int:
        return self.step.shape[self.dim]


class Decision(NamedTuple):
    """A call gave `axis` its size, from those of `sources` or from an argument."""

    axis: Axis
    sources: list[Axis]
    user: Step | None
    """The step that took `axis` in."""
    is_weight: bool = False


def place_of(site: Site) -> Place | None:
    """The innermost line outside torch, even if it is a library's."""
    return next((p for p in reversed(site.stack) if not places.is_in("torch", p.file)), None)


def call_of(site: Site | None) -> object:
    """Equal for the ops of one call, such as the views and the product inside `nn.Linear`."""
    return site and (place_of(site), site.module)


def decisions(start: Axis) -> list[Decision]:
    """Each call that changed the size on its way, the latest first."""
    found: list[Decision] = []
    waiting: deque[tuple[Axis, Step | None, bool]] = deque([(start, None, False)])
    seen: set[Axis] = set()
    while waiting and len(seen) < MOST_FOLLOWED:
        axis, user, is_weight = waiting.popleft()
        if axis in seen:
            continue
        seen.add(axis)
        sources, is_weight = _outside_call(axis), is_weight or is_of_weight(axis.step)
        taker = user if is_weight or axis.step.site is None else axis.step
        if same := [each for each in sources if each.size == axis.size]:
            waiting.appendleft((same[0], taker, is_weight))
            continue
        found.append(Decision(axis, sources, user, is_weight and not sources))
        waiting += ((each, taker, is_weight) for each in sources)
    return found


def _outside_call(axis: Axis) -> list[Axis]:
    call, inside = call_of(axis.step.site), [axis]
    outside: list[Axis] = []
    for each in inside:
        for source in _sources(each):
            step = source.step
            is_inside = call_of(step.site) == call if step.site else step.is_view
            group = inside if is_inside else outside
            if source not in group:
                group.append(source)
    return outside


def _sources(axis: Axis) -> list[Axis]:
    """The axes of an op's operands that give one axis of its result its size."""
    (step, dim), size = axis, axis.size
    operands, rank = step.operands, len(step.shape)
    if not operands:
        return []
    first, last = operands[0], operands[-1]
    if step.op.startswith(_RESIZES) and dim >= 2:
        is_scaled = "upsample" in step.op and first.shape[dim] and not size % first.shape[dim]
        return [Axis(first, dim)] if is_scaled else []
    if step.is_view:
        return _viewed(axis, first)
    if step.op in PRODUCTS and len(operands) >= 2:
        return [Axis(last if dim == rank - 1 else operands[-2], dim)]
    if step.op == "convolution" and dim == 1 and len(operands) > 1:
        weight = operands[1]
        return [Axis(weight, 0 if weight.shape[0] == size else 1)]
    if step.op == "embedding" and len(operands) == 2:
        return [Axis(first, 1) if dim == rank - 1 else Axis(last, dim)]
    if step.op == "stack":
        added = next(d for d in range(rank) if step.shape[d + 1 :] == first.shape[d:])
        return [] if dim == added else [Axis(first, dim - (dim > added))]
    if step.op == "cat":
        return [Axis(each, dim) for each in operands if len(each.shape) == rank]
    if "pool" in step.op or "pad" in step.op or step.op in ("convolution", "repeat"):
        return [Axis(first, dim)] if len(first.shape) == rank else []
    for each in sorted(operands, key=lambda each: each.is_weight):
        from_right = dim - rank + len(each.shape)
        for place in (from_right,) if step.is_pointwise else (dim, from_right):
            if 0 <= place < len(each.shape) and each.shape[place] == size:
                return [Axis(each, place)]
    return []


def _viewed(axis: Axis, source: Step) -> list[Axis]:
    (view, dim), size = axis, axis.size
    if view.op in SLICES:
        return [Axis(source, dim)]
    if size == 1:
        place = dim - len(view.shape) + len(source.shape)
        if view.shape[: dim + 1] == source.shape[: dim + 1]:
            return [Axis(source, dim)]
        if sorted(view.shape) == sorted(source.shape):
            return [Axis(source, source.shape.index(1))]
        return [Axis(source, place)] if view.shape[dim:] == source.shape[max(place, 0) :] else []
    stride = view.stride[dim]
    axes = list(enumerate(zip(source.shape, source.stride, strict=False)))
    same = [Axis(source, d) for d, each in axes if each == (size, stride)]
    return same[:1] or [
        Axis(source, d)
        for d, (length, gap) in axes
        if length > 1 and gap < stride * size and stride < gap * length
    ]


def main_operand(step: Step) -> Step | None:
    """The operand that stands for the data: no weight, and the most like the result."""
    operands = step.operands[-2:-1] if step.op in PRODUCTS else step.operands
    data = [each for each in operands if not is_of_weight(each)] or operands
    return max(data, key=lambda s: (s.shape == step.shape, math.prod(s.shape)), default=None)


def is_of_weight(step: Step) -> bool:
    while not step.is_weight and step.operands and (step.is_view or step.op in COPIES):
        step = step.operands[0]
    return step.is_weight


def calls(last: Step) -> Iterator[tuple[Step, Step | None]]:
    """The result of each call on the data's way, the latest first, with what went into it."""
    step: Step | None = last
    for _ in range(MOST_FOLLOWED):
        if step is None:
            return
        given = _given_to_call(step)
        if step.site is not None:
            yield step, given
        step = given


def _given_to_call(last: Step) -> Step | None:
    """Follows the main operand first. A recurrent layer's leads to a state that it made itself."""
    call, inside, seen = call_of(last.site), [last], set()
    while inside:
        step = inside.pop()
        if step is not last and not (call_of(step.site) == call if step.site else step.is_view):
            return step
        data = [each for each in step.operands if is_of_weight(last) or not is_of_weight(each)]
        new = [each for each in dict.fromkeys(data) if each not in seen]
        seen.update(new)
        inside += sorted(new, key=lambda each: each is main_operand(step))
    return None


def rank_decided(last: Step) -> Step | None:
    """The latest call that changed the number of dimensions."""
    for step, given in calls(last):
        if given is None or len(given.shape) != len(step.shape):
            return step
    return None


def unseen_behind(last: Iterable[Step]) -> list[Step]:
    """The tensors in these histories that no op was seen to make."""
    steps = list(dict.fromkeys(last))
    seen = set(steps)
    for step in steps:
        new = [each for each in step.operands if each not in seen and len(seen) < MOST_FOLLOWED]
        steps += dict.fromkeys(new)
        seen.update(new)
    return [step for step in steps if not (step.site or step.operands or step.is_weight)]


def first_with(last: Step, trait: Callable[[Step], object]) -> Step:
    """Where a dtype or a device came in. Of several places, the user's own, and then the earliest."""
    wanted, found, seen = trait(last), [], {last}
    waiting = [last]
    for step in waiting:
        same = [each for each in step.operands if trait(each) == wanted]
        if not same and step.op == "_to_copy":
            same = list(_before_round_trip(step, lambda each: trait(each) == wanted))
        if not same:
            found.append(step)
        if len(seen) < MOST_FOLLOWED:
            waiting += (each for each in dict.fromkeys(same) if each not in seen)
            seen.update(same)

    def worth(step: Step) -> tuple[bool, bool, bool, int]:
        is_librarys = step.site is None or step.site.is_in_package
        return step.site is None, is_librarys, step.is_weight and not is_of_weight(last), step.order

    return min(found or [last], key=worth)


def _before_round_trip(cast: Step, is_wanted: Callable[[Step], bool]) -> Iterable[Step]:
    """A norm computes in float32 and casts back: the dtype is then that of its input."""

    def scope(step: Step) -> object:
        place = step.site and place_of(step.site)
        return place and step.site and (place.file, step.site.module or place.function)

    inside = list(cast.operands)
    for step in inside:
        if is_wanted(step):
            yield step
        elif len(inside) < MOST_IN_ROUND_TRIP and scope(step) in (None, scope(cast)):
            inside += (each for each in step.operands if each not in inside)
