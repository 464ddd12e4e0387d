"""Follows each NaN and Inf from the op that bore it, on the storages that hold it."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor, nn

from torchsan._compat import autograd, dispatch
from torchsan.checks.fault import Fault
from torchsan.checks.nonfinite import causes, sources
from torchsan.checks.nonfinite.evidence import INF, NAN, NEG_INF, Evidence, Operand
from torchsan.engine import measuring
from torchsan.engine.plans import ARRIVALS, UNWRITTEN, Plan, covers_storage, tensors_in
from torchsan.engine.sites import Site
from torchsan.findings import Phase

if TYPE_CHECKING:
    from torchsan.engine.monitor import Monitor

MOST_HOPS = 24
LITERAL_SIZE = 16
"""A list of up to so many numbers with an Inf in it is taken for a constant, not for data."""

Kind = Literal["accident", "input", "constant"]


class Hop(NamedTuple):
    op: str
    site: Site
    phase: Phase
    holds: str


@dataclass(eq=False)
class Birth:
    hop: Hop
    kind: Kind
    step: int
    evidence: Evidence
    fault: Fault | None = None
    """The cause, where it does not follow from `evidence`."""
    parent: Birth | None = None
    """The deliberate Inf that this op turned into a NaN."""
    tested: bool = False
    """The program has looked for it, with `isnan` or the like."""
    extras: dict[str, Any] = field(default_factory=dict)
    """For other features. Nothing here goes to another process."""
    serial: int = field(default_factory=itertools.count().__next__)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "extras": {}}


@dataclass(frozen=True)
class Trail:
    birth: Birth
    hops: tuple[Hop, ...]
    computed: bool = False
    """Whether it has been through an op that does more than move it."""

    @property
    def is_accident(self) -> bool:
        return self.birth.kind != "constant" or self.birth.hop.holds == NAN

    def through(self, hop: Hop, *, computes: bool) -> Trail:
        last = self.hops[-1]
        if last.site is hop.site and last[2:] == hop[2:]:
            hops = self.hops
        else:  # Keep both ends of a long way.
            full = len(self.hops) >= MOST_HOPS
            hops = (*self.hops[: MOST_HOPS // 2], *self.hops[MOST_HOPS // 2 + full :], hop)
        return Trail(self.birth, hops, self.computed or computes)


@dataclass(eq=False)
class Cell:
    """What is known of a storage. On an accelerator it is filled in when the flags are read."""

    trail: Trail | None = None
    low: float | None = None
    high: float | None = None


class Input(NamedTuple):
    operand: Operand
    trail: Trail | None = None
    tensor: Callable[[], Tensor | None] = lambda: None
    is_bad: bool = False


@dataclass(frozen=True)
class Moment:
    """An op as it ran, without its tensors."""

    plan: Plan
    site: Site
    phase: Phase
    step: int
    node: str | None
    options: dict[str, Any]
    in_logdet: bool


class Trails:
    def __init__(self, mark: str, monitor: Monitor) -> None:
        self.mark = mark
        self._monitor = monitor
        self.born: list[Callable[[Birth, Plan, dict[str, Any] | None], None]] = []
        """Called with each birth and the op's arguments by name; on an accelerator, with None."""
        self.explainers: list[Callable[[Birth], Fault | None]] = []
        """Asked for a birth's cause, before the `nonfinite` family is."""
        self.last_slogdet: Site | None = None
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

    def cause(self, birth: Birth) -> Fault:
        explained = (explain(birth) for explain in self.explainers)
        return next(filter(None, explained), None) or birth.fault or causes.explain(birth.evidence)

    def found_in(self, tensor: Tensor, user: str) -> Trail:
        """A trail that starts here, for a NaN or Inf whose birth was not seen."""
        result = measuring.measured("result", tensor)
        evidence = Evidence(user, "input", (), result)
        hop = Hop(f"torchsan.{user}", self._monitor.sites.here(), "input", evidence.bore)
        fault = sources.was_there(hop.holds, user)
        return Trail(Birth(hop, "input", self._monitor.session.step, evidence, fault), (hop,))

    def overwritten(self, values: Tensor) -> None:
        """Finite values were written to `values`."""
        storage = values.untyped_storage()
        cell = getattr(storage, self.mark, None)
        if cell is None or cell.trail is None:
            return
        if covers_storage(values) or (
            cell.trail.is_accident and measuring.is_finite(values.new_empty(0).set_(storage))
        ):
            delattr(storage, self.mark)

    def follow(
        self, plan: Plan, bound: dict[str, Any], values: Tensor, before: Tensor | None
    ) -> None:
        """Give `values`, a result that may be non-finite, its trail. `before` is its old content."""
        result = measuring.measured("result", values)
        if not result.holds:
            return
        self.any_born = True
        inputs, tensors = [], []
        for name, argument in _operands(plan, bound):
            each, source = self._input(name, argument, values, before)
            inputs.append(each)
            tensors.append(source)
        position = count = None
        if _is_news(result, inputs):
            bad = measuring.offenders(values, result)
            position, count = measuring.first_position(bad), int(bad.sum())
            result = dataclasses.replace(
                result, value=measuring.value_at(values, values.shape, position)
            )
            if plan.is_pointwise:
                inputs = [
                    _at(each, t, values, position) for each, t in zip(inputs, tensors, strict=True)
                ]
        is_literal = plan.name in ARRIVALS and _is_literal(values, result)
        moment = self._moment(plan, bound)
        trail = self._judge(moment, inputs, result, position, count, bound, is_literal)
        storage = values.untyped_storage()
        rest = None if covers_storage(values) else getattr(storage, self.mark, None)
        setattr(storage, self.mark, Cell(foremost([trail, rest and rest.trail])))

    def _input(
        self, name: str, argument: Any, values: Tensor, before: Tensor | None
    ) -> tuple[Input, Tensor | None]:
        if not isinstance(argument, Tensor):
            operand = measuring.of_number(name, argument)
            return Input(operand, is_bad=bool(operand.holds)), None
        cell = self.cell(argument)
        source = dispatch.stored_values(argument)
        if source is values and before is None:
            trail = cell and cell.trail
            return Input(measuring.outline(name, argument), trail, is_bad=bool(trail)), None
        source = before if source is values else source
        if source is None:
            return Input(measuring.outline(name, argument)), None
        if self._monitor.flags.defers(source):
            self._monitor.flags.read()
        operand = measuring.measured(name, source)
        return Input(
            operand, cell and cell.trail, weakref.ref(argument), bool(operand.holds)
        ), source

    def follow_later(self, plan: Plan, bound: dict[str, Any], values: Tensor) -> None:
        """As `follow`, with no sync: only ranges are taken, and judged when the flags are read."""
        ends = measuring.ends(values)
        if not ends:
            return
        moment, outline = self._moment(plan, bound), measuring.outline("result", values)
        known = [self._input_later(name, argument) for name, argument in _operands(plan, bound)]
        storage = values.untyped_storage()
        rest = None if covers_storage(values) else getattr(storage, self.mark, None)
        cell = Cell()
        setattr(storage, self.mark, cell)

        def judge(numbers: list[float]) -> None:
            low, high = numbers
            result = dataclasses.replace(outline, low=low, high=high)
            trail = None
            if result.holds:
                self.any_born = True
                trail = self._judge(
                    moment, [each() for each in known], result, None, None, None, False
                )
            cell.trail = foremost([trail, rest and rest.trail])
            if rest is None:
                cell.low, cell.high = low, high

        self._monitor.flags.later(ends, judge)

    def _input_later(self, name: str, argument: Any) -> Callable[[], Input]:
        if not isinstance(argument, Tensor):
            operand = measuring.of_number(name, argument)
            return lambda: Input(operand, is_bad=bool(operand.holds))
        outline, cell, tensor = (
            measuring.outline(name, argument),
            self.cell(argument),
            weakref.ref(argument),
        )
        is_parameter = isinstance(argument, nn.Parameter)

        def resolve() -> Input:
            if cell is not None:
                operand = dataclasses.replace(outline, low=cell.low, high=cell.high)
                return Input(operand, cell.trail, tensor, bool(cell.trail))
            return Input(outline, None, tensor) if is_parameter else Input(outline)

        return resolve

    def _moment(self, plan: Plan, bound: dict[str, Any]) -> Moment:
        monitor, site = self._monitor, self._monitor.sites.here()
        node = autograd.running_node() if autograd.in_backward() else None
        derived = node is not None and monitor.sites.live().is_autograds_own
        options = {
            name: value
            for name, value in bound.items()
            if isinstance(value, int | float | str | list)
            and not any(True for _ in tensors_in(value))
        }
        name = re.sub(r"\d*Backward\d*$", "", node.name()) if derived else None
        return Moment(
            plan,
            site,
            monitor.phase(),
            monitor.session.step,
            name,
            options,
            site is self.last_slogdet,
        )

    def _judge(
        self,
        moment: Moment,
        inputs: list[Input],
        result: Operand,
        position: tuple[int, ...] | None,
        count: int | None,
        bound: dict[str, Any] | None,
        is_literal: bool,
    ) -> Trail:
        plan = moment.plan
        operands = tuple(each.operand for each in inputs)
        evidence = Evidence(
            plan.name, moment.phase, operands, result, position, count, moment.options, moment.node
        )
        hop = Hop(plan.label, moment.site, moment.phase, evidence.bore)

        def born(
            kind: Kind, fault: Fault | None = None, parent: Birth | None = None, at: Hop = hop
        ) -> Trail:
            birth = Birth(at, kind, moment.step, evidence, fault, parent)
            if kind == "accident":
                for notice in self.born:
                    notice(birth, plan, bound)
            return Trail(birth, (at,), computed=kind == "accident")

        def untraced(each: Input) -> Trail:
            held = min(each.operand.holds, default=hop.holds)
            if each.operand.shape is None:
                # `logdet` picks a constant NaN where the sign from `slogdet` is negative.
                if held == NAN and moment.in_logdet:
                    return born("accident", causes.NEGATIVE_DETERMINANT)
                return born(
                    "constant", sources.written_as_constant(held), at=hop._replace(holds=held)
                )
            tensor = each.tensor()
            made = None if tensor is None else self._monitor.origins.makers(tensor)[0]
            if made is not None and any(f".{name}." in made.op for name in UNWRITTEN):
                at = Hop(made.op, made.site, "forward", held)
                return born("input", sources.never_written(held, plan.name), at=at)
            if held != NAN and (plan.moved or held == NEG_INF):
                return born(
                    "constant", sources.written_as_constant(held), at=hop._replace(holds=held)
                )
            cause = sources.in_parameter if isinstance(tensor, nn.Parameter) else sources.was_there
            return born("input", cause(held, plan.name), at=hop._replace(phase="input", holds=held))

        if plan.name in ARRIVALS:
            if is_literal:
                return born("constant", sources.written_as_constant(hop.holds))
            return born(
                "input", sources.came_in(hop.holds, plan.name), at=hop._replace(phase="input")
            )
        bad = [each for each in inputs if each.is_bad]
        with_nan = [
            each
            for each in bad
            if NAN in each.operand.holds
            or (each.trail and each.trail.hops[-1].holds == NAN and each.operand.low is None)
        ]
        trail = foremost([each.trail or untraced(each) for each in with_nan or bad])
        if (
            trail is None
            and plan.moved
            and (plan.name not in ("_to_copy", "copy") or hop.holds == NAN)
        ):
            # Such an op bears nothing, so the value was there before.
            return untraced(
                next((each for each in inputs if each.operand.low is None), Input(result))
            )
        if trail is None:
            return born("accident")
        if hop.holds == NAN and not trail.is_accident:
            return born("accident", parent=trail.birth)
        return trail.through(hop, computes=not plan.moved and trail.hops[-1].site is not hop.site)


def _operands(plan: Plan, bound: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers that the result's values can come from."""
    for name, argument in bound.items():
        if name in plan.outs or (plan.moved and name not in plan.moved):
            continue
        if name == "self" and plan.name in ("fill", "zero", "full_like", "new_full"):
            continue
        if isinstance(argument, int | float):
            if name in _NUMBER_OPERANDS:
                yield name, argument
        else:
            yield from ((name, tensor) for tensor in tensors_in(argument))


_NUMBER_OPERANDS = frozenset(
    ["self", "other", "s", "value", "fill_value", "exponent", "scalar", "min", "max", "threshold", "alpha", "weight", "padding_value", "start", "end", "nan", "posinf", "neginf"]
)


def _is_news(result: Operand, inputs: list[Input]) -> bool:
    """Whether the result may hold more than what an operand passed on, so elements are worth a look."""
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


def _is_literal(values: Tensor, result: Operand) -> bool:
    """Whether an Inf that came from outside looks typed in: a few numbers, or a mask of 0 and -inf."""
    if NAN in result.holds:
        return False
    return (values.dim() < 2 and values.numel() <= LITERAL_SIZE) or (
        result.holds == {NEG_INF} and result.high in (0, -math.inf)
    )


def foremost(trails: list[Any]) -> Any:
    """The earliest accident, else the earliest deliberate value."""
    return min(
        filter(None, trails), key=lambda t: (not t.is_accident, t.birth.serial), default=None
    )
