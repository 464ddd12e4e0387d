"""Follows each NaN and Inf from the op that produced it, on the storages that hold it."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchsan._compat import dispatch
from torchsan._compat.ops import SCRATCH_ARGUMENTS, OpInfo
from torchsan._compat.tensors import covers_storage, tensors_in
from torchsan.checks.nonfinite import measuring, other_causes
from torchsan.checks.nonfinite.evidence import INF, NAN, NEG_INF, Evidence, Operand
from torchsan.checks.nonfinite.propagation import Event, Input, trace_of
from torchsan.checks.nonfinite.traces import Hop, Kind, Source, Trace, foremost
from torchsan.core import batches, ranges, recompute
from torchsan.core.batches import Batch
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.records import Entry, Logged, Slot
from torchsan.core.rules import Call, Output
from torchsan.core.sites import Site
from torchsan.findings import Phase
from torchsan.findings.words import dtype_name

LITERAL_SIZE = 16
"""A list of up to so many numbers with an Inf in it is taken for a constant, not for data."""
MOST_MASKS = 4096
MOST_RECOMPUTED = 3
"""A line that makes a NaN in each step, which the program handles, is run again only so often."""

_NUMBER_OPERANDS = frozenset(
    "self other s value fill_value exponent scalar min max alpha weight start end".split()  # noqa: SIM905
)
_OVERWRITERS = frozenset(["fill", "zero", "full_like", "new_full"])


class SourceFound(NamedTuple):
    """An op has produced a NaN or Inf. A handler may give the source a better cause."""

    source: Source
    info: OpInfo
    bound: dict[str, Any] | None
    """The op's arguments by name; None if the op ran before the log was read."""


class ScalarIsBad(NamedTuple):
    """An unintended NaN or Inf has reached a single number, which the program may well test next."""


class Tracker:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._log = monitor.log
        self._slots = monitor.log.slots
        self._last_slogdet: Site | None = None
        self._has_found = False
        self._masks: dict[tuple[Site | None, str], tuple[list[object], Trace]] = {}
        self.in_python: Trace | None = None
        """The unintended value that the program last read, until the next update."""
        self._recomputed: Counter[Site] = Counter()
        monitor.log.on_nonfinite = self._follow_logged
        monitor.rules.after(["_linalg_slogdet"], self._note_slogdet)

    @property
    def may_have_traces(self) -> bool:
        return self._has_found or self._slots.is_inherited

    def known(self, tensor: Tensor) -> Trace | None:
        """The trace on the tensor's storage as of the last read, whatever this view holds."""
        slot = self._slots.get(tensor)
        return slot.fact if slot else None

    def of(self, tensor: Tensor) -> Trace | None:
        """The trace of a NaN or Inf that `tensor` holds now. On an accelerator this syncs."""
        if (slot := self._slots.get(tensor)) is None:
            return None
        self._log.read()
        return slot.fact if slot.fact and not measuring.is_finite(tensor) else None

    def if_traced(self, tensor: Tensor, then: Callable[[Trace, Site], None]) -> None:
        """Call `then` if `tensor` holds a NaN or Inf now: at once, or when the log is read."""
        slot, values = self._slots.get(tensor), dispatch.stored_values(tensor)
        if slot is None or values is None:
            return
        site = self._monitor.sites.here()

        def judge(low: float, high: float) -> None:
            if slot.fact and not (math.isfinite(low) and math.isfinite(high)):
                then(slot.fact, site)

        self._log.ask(values, judge)

    def start(
        self,
        values: Tensor,
        kind: Kind,
        explain: Callable[[str], Fault],
        phase: Phase = "input",
        site: Site | None = None,
    ) -> Trace:
        """Start a trace here or at `site`, for a NaN or Inf whose source was not seen."""
        monitor = self._monitor
        evidence = Evidence("detach", phase, (), measuring.measured("result", values))
        hop = Hop("aten.detach.default", site or monitor.sites.here(), phase, evidence.produced)
        source = Source(hop, kind, monitor.session.step, evidence, explain(hop.holds))
        trace = _with_rows(Trace(source, (hop,)), values, monitor.batches.now())
        self._keep(values, trace)
        return trace

    def adopt(self, slot: Slot, trace: Trace, is_scalar: bool) -> None:
        """Take over a trace that a rerun has found."""
        self._has_found, slot.fact = True, trace
        if is_scalar and trace.is_unintended and trace.computed:
            self._monitor.events.notify(ScalarIsBad())

    def overwritten(self, values: Tensor) -> None:
        """Finite values were written to `values`."""
        if (trace := self.known(values)) and (
            covers_storage(values)
            or (trace.is_unintended and measuring.is_finite(measuring.whole_storage(values)))
        ):
            self._slots.drop(values)

    def follow_now(self, call: Call, output: Output) -> None:
        """Give a result that may be non-finite its trace."""
        low, high = ranges.range_of(output.values)
        if math.isfinite(low) and math.isfinite(high):
            return
        entry = self._log.entry(call, output)
        if any(each.slot for _, each in _operands(entry) if isinstance(each, Logged)):
            self._log.read()  # An operand may have come from an accelerator.
        trace = self._follow(entry, low, high, (call, output))
        self._keep(output.values, trace)
        is_mask = trace.source.kind == "constant" and trace.holds == NEG_INF
        if is_mask and call.site and call.values is not None and len(self._masks) < MOST_MASKS:
            self._masks[call.site, call.info.label] = self._mask_inputs(call), trace

    def repeats_mask(self, call: Call) -> bool:
        """Give a result with -inf the trace of its line's last mask, if it is made the same way."""
        inputs, trace = self._masks.get((call.site, call.info.label), (None, None))
        if trace is None or call.values is None or inputs != self._mask_inputs(call):
            return False
        if trace.source.hop.site is call.site:
            source, monitor = trace.source, self._monitor
            source.step, source.batch = monitor.session.step, monitor.batches.now()
            source.tested = source.was_read = False
        self._slots.set(call.values, Slot(trace))
        return True

    def _mask_inputs(self, call: Call) -> list[object]:
        arguments = [*call.args, *call.kwargs.values()]
        numbers = [each for each in arguments if isinstance(each, float)]
        return [*numbers, *map(self.known, tensors_in(arguments))]

    def _follow_logged(self, entry: Entry, low: float, high: float) -> None:
        slot = entry.result.slot
        assert slot is not None
        self._has_found = True
        slot.fact = foremost([self._follow(entry, low, high, None), slot.fact])

    def _keep(self, values: Tensor, trace: Trace) -> None:
        self._has_found = True
        rest = None if covers_storage(values) else self.known(values)
        self._slots.set(values, Slot(foremost([trace, rest])))
        if values.numel() == 1 and trace.is_unintended and trace.computed:
            self._monitor.events.notify(ScalarIsBad())

    def _follow(
        self, entry: Entry, low: float, high: float, running: tuple[Call, Output] | None
    ) -> Trace:
        """The trace of a result with this range. Elements are looked at where they are still there."""
        info, logged = entry.info, entry.result
        result = Operand("result", dtype_name(logged.dtype), tuple(logged.shape), low, high)
        operands = list(_operands(entry))
        inputs, values = [_by_range(*each) for each in operands], None
        sources: list[Tensor | None] = []
        is_certain: bool | None = True
        if running or not _passes_mask_on(result, inputs):
            values = self._log.recall(logged)
            sources = [self._recall(each, running) for _, each in operands]
            if not running and _is_news(result, inputs):
                values, sources, is_certain = self._regained(entry, operands, values, sources)
            inputs = list(map(self._measured, inputs, sources))
            if running and running[1].in_place:
                inputs = self._with_unwritten_target(inputs, operands, running[1].values)
        position = count = None
        if values is not None and _is_news(result, inputs):
            bad = measuring.offenders(values, result)
            position, count = ranges.first_position(bad), int(bad.sum())
            value = measuring.value_at(values, values.shape, position)
            result = dataclasses.replace(result, value=value)
            if info.is_pointwise:
                inputs = [
                    _at(*each, values, position) for each in zip(inputs, sources, strict=True)
                ]
        evidence = Evidence(
            info.name,
            entry.phase,
            tuple(each.operand for each in inputs),
            result,
            position,
            count,
            {name: value for name, value in entry.bound.items() if _is_option(value)},
            entry.node and re.sub(r"\d*Backward\d*$", "", entry.node),
        )
        is_loading = self._monitor.batches.pinned is not None
        slogdet = self._last_slogdet
        trace = trace_of(
            Event(
                info,
                entry.site,
                entry.step,
                evidence,
                inputs,
                is_literal=info.is_arrival and _is_literal(values, result, is_loading),
                in_logdet=slogdet is not None and slogdet.location == entry.site.location,
                in_python=self.in_python,
                saw_every_op=self._monitor.sees_ops,
            )
        )
        if trace.source.evidence is evidence:
            if trace.source.kind == "produced" and not is_certain:
                _doubt(trace.source, inputs, is_refuted=is_certain is not None)
            trace.source.batch = entry.batch
            if trace.source.kind == "produced":
                bound = running[1].bound if running else None
                self._monitor.events.notify(SourceFound(trace.source, info, bound))
        return trace if values is None else _with_rows(trace, values, entry.batch)

    def _regained(
        self,
        entry: Entry,
        operands: list[tuple[str, Any]],
        values: Tensor | None,
        sources: list[Tensor | None],
    ) -> tuple[Tensor | None, list[Tensor | None], bool | None]:
        """The result and the operands, with those that are gone computed again.

        Last comes whether these are the operands that the op got, or None if that is not known.
        """
        pairs = list(zip((each for _, each in operands), sources, strict=True))
        gone = [each for each, source in pairs if source is None and isinstance(each, Logged)]
        if values is not None and not gone:
            return values, sources, True
        self._recomputed[entry.site] += 1
        again = None
        if self._recomputed[entry.site] <= MOST_RECOMPUTED:
            try:
                # The result is computed even where it was kept, to see that the operands give it.
                again = recompute.recomputed([entry.result._replace(kept=None), *gone], self._slots)
            except recompute.Differs:
                return values, sources, False
        if again is None:
            return values, sources, None if gone else True
        found = dict(zip(map(id, gone), again[1:], strict=True))
        return again[0], [found.get(id(each), source) for each, source in pairs], True

    def _recall(self, argument: Any, running: tuple[Call, Output] | None) -> Tensor | None:
        """An operand as the op got it."""
        if not isinstance(argument, Logged):
            return None
        if argument.kept is None and running and not running[0].info.is_foreach:
            return running[0].before if running[1].is_first else None
        return self._log.recall(argument)

    def _measured(self, by_range: Input, tensor: Tensor | None) -> Input:
        values = None if tensor is None else dispatch.stored_values(tensor)
        if tensor is None or values is None:
            return by_range
        operand = measuring.measured(by_range.operand.name, values)
        made = self._monitor.origins.makers(tensor)[0]
        return Input(
            operand,
            bool(operand.holds),
            by_range.trace,
            by_range.is_parameter,
            made if made.is_allocation else None,
        )

    def _with_unwritten_target(
        self, inputs: list[Input], operands: list[tuple[str, Any]], target: Tensor
    ) -> list[Input]:
        """The target's origin is still that from before the op."""
        made = self._monitor.origins.makers(target)[0]
        known = {
            "is_parameter": isinstance(target, nn.Parameter),
            "unwritten": made if made.is_allocation else None,
        }
        return [
            each._replace(**known) if isinstance(seen, Logged) and seen.kept is None else each  # type: ignore[arg-type]
            for each, (_, seen) in zip(inputs, operands, strict=True)
        ]

    def _note_slogdet(self, call: Call) -> None:
        self._last_slogdet = call.site


def _operands(entry: Entry) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers that the result's values can come from."""
    info = entry.info
    for name, argument in entry.bound.items():
        if name in info.outs or (info.moved and name not in info.moved):
            continue
        if (name == "self" and info.name in _OVERWRITERS) or name in SCRATCH_ARGUMENTS:
            continue
        if not isinstance(argument, int | float):
            items = argument if isinstance(argument, list) else [argument]
            yield from ((name, each) for each in items if isinstance(each, Logged))
        elif name in _NUMBER_OPERANDS:
            yield name, argument


def _is_option(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(each, Logged) for each in value)
    return isinstance(value, int | float | str)


def _by_range(name: str, argument: Any) -> Input:
    """What is known of an operand without a look at its elements."""
    if not isinstance(argument, Logged):
        operand = Operand(name, type(argument).__name__, None, argument, argument, argument)
        return Input(operand, bool(operand.holds))
    slot = argument.slot or Slot()
    operand = Operand(name, dtype_name(argument.dtype), tuple(argument.shape), slot.low, slot.high)
    return Input(operand, slot.fact is not None, slot.fact, issubclass(argument.kind, nn.Parameter))


def _doubt(source: Source, inputs: list[Input], is_refuted: bool) -> None:
    """An op is not blamed for what a kernel that is no op may have written to its operand."""
    operands = (each.operand for each in inputs if not each.is_parameter)
    is_unknown = any(each.low is None and "float" in each.dtype for each in operands)
    is_unknown &= source.hop.phase != "optimizer"  # It overwrites its weights and its state.
    if is_refuted or is_unknown or source.cause.code == "nonfinite-result":
        source.kind = "unseen"
        source.fault = other_causes.may_have_been_there(source.hop.holds, source.evidence.op)


def _passes_mask_on(result: Operand, inputs: list[Input]) -> bool:
    """Healthy steps are full of these, so they must cost no sync."""
    bad = [each for each in inputs if each.is_bad]
    is_deliberate = not any(each.trace and each.trace.is_unintended for each in bad)
    return bool(bad) and is_deliberate and NAN not in result.holds


def _is_news(result: Operand, inputs: list[Input]) -> bool:
    """Whether the result may hold more than an operand passed on, so elements are worth a look."""
    passed_on = [each.operand.holds for each in inputs if each.is_bad]
    if NAN in result.holds:
        return not any(NAN in holds for holds in passed_on)
    return not passed_on or result.holds == {INF, NEG_INF}


def _at(each: Input, tensor: Tensor | None, values: Tensor, position: tuple[int, ...]) -> Input:
    own = None if tensor is None else dispatch.stored_values(tensor)
    value = None if own is None else measuring.value_at(own, values.shape, position)
    if value is None:
        return each
    operand = dataclasses.replace(each.operand, value=value)
    return each._replace(operand=operand, is_bad=not math.isfinite(value))


def _with_rows(trace: Trace, values: Tensor, batch: Batch | None) -> Trace:
    if trace.rows is not None or not trace.is_unintended or not batches.splits(batch, values.shape):
        return trace
    bad = ~ranges.comparable(values).isfinite()
    rows = dispatch.tolist(bad.reshape(len(bad), -1).any(1).nonzero().flatten())
    return trace._replace(rows=batches.rows_of(batch, values.shape, rows))


def _is_literal(values: Tensor | None, result: Operand, is_loading: bool) -> bool:
    """Whether an Inf from outside looks typed in: a few numbers, or a mask of 0 and -inf."""
    if values is None or NAN in result.holds:
        return False
    # A storage that cannot be resized is borrowed, as from NumPy.
    is_data = is_loading or not values.untyped_storage().resizable()
    is_short = values.dim() < 2 and values.numel() <= LITERAL_SIZE and not is_data
    return is_short or (result.holds == {NEG_INF} and result.high in (0, -math.inf))
