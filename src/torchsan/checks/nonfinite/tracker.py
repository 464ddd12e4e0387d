"""Follows each NaN and Inf from the op that bore it, on the storages that hold it."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchsan._compat import autograd, dispatch
from torchsan._compat.ops import ARRIVALS, OpInfo
from torchsan._compat.tensors import covers_storage, tensors_in
from torchsan.checks.nonfinite.evidence import INF, NAN, NEG_INF, Evidence, Operand
from torchsan.checks.nonfinite.propagation import Event, Input, trail_of
from torchsan.checks.nonfinite.source import Birth, Cell, Hop, Kind, Trail, foremost
from torchsan.core import batches, measuring
from torchsan.core.fault import Fault
from torchsan.core.sites import Site
from torchsan.findings import Phase

if TYPE_CHECKING:
    from torchsan.core.monitor import Monitor

LITERAL_SIZE = 16
"""A list of up to so many numbers with an Inf in it is taken for a constant, not for data."""

_NUMBER_OPERANDS = frozenset(
    [
        "self",
        "other",
        "s",
        "value",
        "fill_value",
        "exponent",
        "scalar",
        "min",
        "max",
        "alpha",
        "weight",
        "start",
        "end",
    ]
)
_OVERWRITERS = frozenset(["fill", "zero", "full_like", "new_full"])


class Trails:
    def __init__(self, mark: str, monitor: Monitor) -> None:
        self.mark = mark
        self._monitor = monitor
        self.born: list[Callable[[Birth, OpInfo, dict[str, Any] | None], None]] = []
        """Called with each accident and the op's arguments by name; on an accelerator, with None."""
        self.last_slogdet: Site | None = None
        self.in_python: Trail | None = None
        """The accident that the program last read, until the next update."""
        self.any_born = False

    def cell(self, tensor: Tensor) -> Cell | None:
        values = dispatch.stored_values(tensor)
        return None if values is None else getattr(values.untyped_storage(), self.mark, None)

    def of(self, tensor: Tensor) -> Trail | None:
        """The trail of a NaN or Inf that `tensor` holds now. On an accelerator this syncs."""
        cell = self.cell(tensor)
        if cell is None:
            return None
        self._monitor.flags.read()
        return cell.trail if cell.trail and not measuring.is_finite(tensor) else None

    def start(
        self, values: Tensor, kind: Kind, explain: Callable[[str], Fault], phase: Phase = "input"
    ) -> Trail:
        """Start a trail here, for a NaN or Inf whose birth was not seen."""
        evidence = Evidence("detach", phase, (), measuring.measured("result", values))
        hop = Hop("aten.detach.default", self._monitor.sites.here(), phase, evidence.bore)
        birth = Birth(hop, kind, self._monitor.session.step, evidence, explain(hop.holds))
        trail = Trail(birth, (hop,))
        self._keep(values, trail)
        return trail

    def overwritten(self, values: Tensor) -> None:
        """Finite values were written to `values`."""
        storage = values.untyped_storage()
        cell = getattr(storage, self.mark, None)
        if cell is None or cell.trail is None:
            return
        if covers_storage(values) or (
            cell.trail.is_accident and measuring.is_finite(measuring.all_of(storage, values.dtype))
        ):
            delattr(storage, self.mark)

    def follow(
        self, info: OpInfo, bound: dict[str, Any], values: Tensor, before: Tensor | None
    ) -> None:
        """Give `values`, a result that may be non-finite, its trail. `before` is its old content."""
        result = measuring.measured("result", values)
        if not result.holds:
            return
        gathered = [self._input(*each, values, before) for each in _operands(info, bound)]
        inputs = [each for each, _ in gathered]
        position = count = None
        if _is_news(result, inputs):
            bad = measuring.offenders(values, result)
            position, count = measuring.first_position(bad), int(bad.sum())
            value = measuring.value_at(values, values.shape, position)
            result = dataclasses.replace(result, value=value)
            if info.is_pointwise:
                inputs = [_at(each, source, values, position) for each, source in gathered]
        event = self._event(info, bound)(inputs, result, position, count)
        if info.name in ARRIVALS:
            is_literal = _is_literal(values, result, self._monitor.batches.pinned is not None)
            event = dataclasses.replace(event, is_literal=is_literal)
        self._keep(values, self._trail(event, bound))

    def _keep(self, values: Tensor, trail: Trail) -> None:
        self.any_born = True
        batch = self._monitor.batches.now()
        if trail.rows is None and trail.is_accident and batches.splits(batch, values.shape):
            bad = ~measuring.comparable(values).isfinite()
            rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()
            trail = trail._replace(rows=batches.rows_of(batch, values.shape, rows))
        storage = values.untyped_storage()
        rest = None if covers_storage(values) else getattr(storage, self.mark, None)
        setattr(storage, self.mark, Cell(foremost([trail, rest and rest.trail])))

    def _input(
        self, name: str, argument: Any, values: Tensor, before: Tensor | None
    ) -> tuple[Input, Tensor | None]:
        """What is known of an operand, and its values as the op got them."""
        if not isinstance(argument, Tensor):
            return _of_number(name, argument), None
        cell, source = self.cell(argument), dispatch.stored_values(argument)
        if source is not None and self._monitor.flags.defers(source):
            self._monitor.flags.read()
        trail = cell.trail if cell else None
        source = before if source is values else source
        if source is None:
            operand, is_bad = measuring.outline(name, argument), trail is not None
        else:
            operand = measuring.measured(name, source)
            is_bad = bool(operand.holds)
        made = self._monitor.origins.makers(argument)[0]
        unwritten = made if made.is_allocation else None
        return Input(operand, is_bad, trail, isinstance(argument, nn.Parameter), unwritten), source

    def follow_later(self, info: OpInfo, bound: dict[str, Any], values: Tensor) -> None:
        """As `follow`, with no sync: only ranges are taken, and judged when the flags are read."""
        ends = measuring.ends(values)
        if not ends:
            return
        event, outline = self._event(info, bound), measuring.outline("result", values)
        inputs = [self._input_later(*each) for each in _operands(info, bound)]
        storage = values.untyped_storage()
        rest = None if covers_storage(values) else getattr(storage, self.mark, None)
        cell = Cell()
        setattr(storage, self.mark, cell)

        def judge(numbers: list[float]) -> None:
            result = dataclasses.replace(outline, low=numbers[0], high=numbers[1])
            trail = None
            if result.holds:
                self.any_born = True
                trail = self._trail(event([each() for each in inputs], result, None, None), None)
            cell.trail = foremost([trail, rest and rest.trail])
            if rest is None:
                cell.low, cell.high = numbers

        self._monitor.flags.later(ends, judge)

    def _input_later(self, name: str, argument: Any) -> Callable[[], Input]:
        if not isinstance(argument, Tensor):
            return functools.partial(_of_number, name, argument)
        outline, cell = measuring.outline(name, argument), self.cell(argument)
        alive = weakref.ref(argument)

        def resolve() -> Input:
            if cell is not None:
                operand = dataclasses.replace(outline, low=cell.low, high=cell.high)
                return Input(operand, cell.trail is not None, cell.trail)
            # No op of this session wrote it, so it still holds what the op got.
            tensor = alive()
            values = None if tensor is None else dispatch.stored_values(tensor)
            if values is None or self.cell(values) is not None:
                return Input(outline)
            operand = measuring.measured(name, values)
            return Input(operand, bool(operand.holds), None, isinstance(tensor, nn.Parameter))

        return resolve

    def _event(self, info: OpInfo, bound: dict[str, Any]) -> Callable[..., Event]:
        """Note the running op, without its tensors. The measurements may follow later."""
        monitor = self._monitor
        site, phase, step = monitor.sites.here(), monitor.phase(), monitor.session.step
        node = autograd.running_node() if phase == "backward" else None
        derived = None
        if node is not None and monitor.sites.live().is_autograds_own:
            derived = re.sub(r"\d*Backward\d*$", "", node.name())
        options = {
            name: value
            for name, value in bound.items()
            if isinstance(value, int | float | str | list) and next(tensors_in(value), None) is None
        }
        in_logdet = self.last_slogdet is not None and self.last_slogdet.location == site.location

        def event(inputs: list[Input], result: Operand, position: Any, count: Any) -> Event:
            operands = tuple(each.operand for each in inputs)
            evidence = Evidence(
                info.name, phase, operands, result, position, count, options, derived
            )
            return Event(
                info, site, step, evidence, inputs, in_logdet=in_logdet, in_python=self.in_python
            )

        return event

    def _trail(self, event: Event, bound: dict[str, Any] | None) -> Trail:
        trail = trail_of(event)
        if trail.birth.kind == "accident" and trail.birth.evidence is event.evidence:
            for notice in self.born:
                notice(trail.birth, event.info, bound)
        return trail


def _operands(info: OpInfo, bound: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers that the result's values can come from."""
    for name, argument in bound.items():
        if name in info.outs or (info.moved and name not in info.moved):
            continue
        if name == "self" and info.name in _OVERWRITERS:
            continue
        if not isinstance(argument, int | float):
            yield from ((name, tensor) for tensor in tensors_in(argument))
        elif name in _NUMBER_OPERANDS:
            yield name, argument


def _of_number(name: str, number: float) -> Input:
    operand = measuring.of_number(name, number)
    return Input(operand, bool(operand.holds))


def _is_news(result: Operand, inputs: list[Input]) -> bool:
    """Whether the result may hold more than an operand passed on, so elements are worth a look."""
    passed_on = [each.operand.holds for each in inputs if each.is_bad]
    if NAN in result.holds:
        return not any(NAN in holds for holds in passed_on)
    return not passed_on or result.holds == {INF, NEG_INF}


def _at(each: Input, source: Tensor | None, values: Tensor, position: tuple[int, ...]) -> Input:
    value = None if source is None else measuring.value_at(source, values.shape, position)
    if value is None:
        return each
    operand = dataclasses.replace(each.operand, value=value)
    return each._replace(operand=operand, is_bad=not math.isfinite(value))


def _is_literal(values: Tensor, result: Operand, is_loading: bool) -> bool:
    """Whether an Inf from outside looks typed in: a few numbers, or a mask of 0 and -inf."""
    # A storage that cannot be resized is borrowed, as from NumPy.
    is_data = is_loading or not values.untyped_storage().resizable()
    is_short = values.dim() < 2 and values.numel() <= LITERAL_SIZE and not is_data
    is_mask = result.holds == {NEG_INF} and result.high in (0, -math.inf)
    return NAN not in result.holds and (is_short or is_mask)
