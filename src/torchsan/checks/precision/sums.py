"""Addends that are too small for what they are added to, and get lost step after step."""

import dataclasses
import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan._compat.tensors import tensors_in
from torchsan.checks.precision import dtypes, rounding
from torchsan.checks.precision.runs import Run, first, largest
from torchsan.core.events import Ending
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.core.tags import Tag
from torchsan.findings import Phase

UPDATES = frozenset(
    ["add", "sub", "lerp", "addcmul", "addcdiv", "_fused_adam", "_fused_adamw", "_fused_sgd"]
)
PASSES_ON = {"mul": 0, "clone": 0, "copy": -1, "index": 0, "index_put": -1}
"""The other steps of a moving average and of `counts[i] += 1`, with the operand that goes on."""
SCATTERS = frozenset(("index_add", "scatter_add", "index_put", "scatter_reduce"))

LEAST_STEPS = 16
JUDGED_EVERY = 1000
"""Updates are judged late, because a warm-up loses its first ones in good health."""
SUM_SHARE = 0.2
UPDATE_SHARE = 0.6
CONVERGED = 1 / 32
"""An iteration that comes to rest with addends this small, beside its largest, has arrived."""
MOST_TALLIES = 4096
MOST_LINKS = 4


@dataclass(eq=False)
class Tally:
    """All that one line has added to its own earlier results."""

    site: Site
    op: str
    phase: Phase
    dtype: torch.dtype
    kind: rounding.Accumulator = "sum"
    steps: int = 0
    added: float = 0
    lost: float = 0
    example: tuple[float, float] = (0, 0)
    largest: float = 0
    latest: float = 0
    """With `largest`, of the amounts that one op was to add."""
    settled: bool = False
    """It was reported, or the program makes up for what it loses."""


Links = dict[Site, int]
"""On a storage: the last few lines that added to its values, and how often each has."""


class RunningSums:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._links_tag: Tag[Links] = monitor.tags.declare("sum")
        self._steps: Tag[list[Site]] = monitor.tags.declare("sum_step")
        """On the difference between two states of a sum: the lines that add to that sum."""
        self._tallies: dict[Site, Tally] = {}
        monitor.events.subscribe(Ending, self._finish)

    def wants(self, run: Run) -> bool:
        if not run.dtypes & dtypes.SIXTEEN_BIT:
            is_counter = run.name == "add" and run.operands[0].numel() == 1
            return (
                is_counter
                and torch.float32 in run.dtypes
                and self._monitor.thread.phase() == "forward"
            )
        if self._monitor.thread.in_optimizer:
            # Its moments lose addends too, and forget them by design.
            return run.name in UPDATES and run.operands[0].requires_grad
        if run.name in UPDATES or _is_decay(run):
            return True
        return run.name in PASSES_ON and any(map(self._links, run.operands))

    def look(self, run: Run) -> None:
        site = self._monitor.sites.live()
        # A decay is an update of its own only where nothing is added in between.
        only_decays = _is_decay(run) and self._links(run.operands[0]).keys() <= {site}
        if run.name in PASSES_ON and not only_decays:
            if len(run.outputs) == 1 and (run.name != "mul" or len(run.operands) == 1):
                self._links_tag.set(run.outputs[0], self._links(run.operands[PASSES_ON[run.name]]))
            return
        self._notice_compensation(run)
        totals = list(tensors_in(run.bound["self"]))
        if run.name == "add" and not run.written and site in self._links(run.operands[-1]):
            totals = run.operands[-1:]
        steps = 0
        for total, output in zip(totals, run.outputs, strict=False):
            links = dict(self._links(total))
            links[site] = links.pop(site, 0) + 1
            steps = max(steps, links[site])
            self._links_tag.set(output, dict(list(links.items())[-MOST_LINKS:]))
        if steps > 1 and (tally := self._tally(run, site)) and not tally.settled:
            self._count(run, tally, totals, steps)

    def _notice_compensation(self, run: Run) -> None:
        """Kahan's summation takes the old total from the new, and sets that against the addend."""
        for operand in run.operands:
            for site in self._steps.get(operand) or ():
                if site in self._tallies:
                    self._tallies[site].settled = True
        if run.name == "sub" and len(run.operands) == 2:
            old, new = map(self._links, run.operands)
            stepped = [site for site in old.keys() & new.keys() if abs(old[site] - new[site]) == 1]
            self._steps.set(run.outputs[0], stepped)

    def _links(self, tensor: Tensor) -> Links:
        return self._links_tag.get(tensor) or {}

    def _tally(self, run: Run, site: Site) -> Tally | None:
        if site not in self._tallies and len(self._tallies) < MOST_TALLIES:
            dtype = run.outputs[0].dtype
            self._tallies[site] = Tally(site, run.info.label, self._monitor.thread.phase(), dtype)
        return self._tallies.get(site)

    def _count(self, run: Run, tally: Tally, totals: list[Tensor], steps: int) -> None:
        wide = torch.float64 if tally.dtype is torch.float32 else torch.float32
        exact = run.again(dtypes.FLOATS, wide) or []
        for total, actual, true in zip(totals, run.outputs, exact, strict=False):
            before = run.before(total)
            if before.shape != actual.shape or actual.dtype is not tally.dtype:
                continue
            addend = true - before
            lost = addend.abs() * (actual == before)
            added, lost_now = addend.abs().sum().item(), lost.sum().item()
            at_rest = added == tally.latest and added < CONVERGED * tally.largest
            if at_rest or not math.isfinite(added):
                continue
            tally.latest, tally.largest = added, max(added, tally.largest)
            tally.added += added
            tally.lost += lost_now
            # A copy of a model that holds its moving average gets no gradients.
            if total.is_leaf and total.grad is not None:
                tally.kind = "weights"
            elif tally.kind == "sum" and (addend * before < 0).any():
                tally.kind = "state"
            if lost_now and (tally.steps < steps or not tally.example[1]):
                tally.example = tuple(first(lost == lost.max(), before, addend))
        is_new_step, tally.steps = steps > tally.steps, max(steps, tally.steps)
        if tally.kind == "sum" or (is_new_step and steps % JUDGED_EVERY == 0):
            self._judge(tally)

    def _judge(self, tally: Tally) -> None:
        share = tally.lost / tally.added if tally.added else 0
        limit = SUM_SHARE if tally.kind == "sum" else UPDATE_SHARE
        if tally.settled or tally.steps < LEAST_STEPS or share < limit:
            return
        tally.settled = True
        fault = rounding.lost_update(tally.kind, share, tally.steps, *tally.example, tally.dtype)
        if tally.kind == "weights" and loss_falls(self._monitor):
            fault = dataclasses.replace(fault, severity="note")
        self._monitor.reporter.report(fault, tally.site, op=tally.op, phase=tally.phase)

    def _finish(self, event: Ending) -> None:
        for tally in self._tallies.values():
            self._judge(tally)


def loss_falls(monitor: Monitor) -> bool:
    """If so, the updates that remain are enough to learn from."""
    losses = [row["loss"] for row in monitor.session.history if row["loss"] is not None]
    if (part := len(losses) // 4) == 0:
        return False
    early, late = statistics.fmean(losses[:part]), statistics.fmean(losses[-part:])
    return bool(early - late > abs(early) / 10)


def _is_decay(run: Run) -> bool:
    factor = run.bound.get("other")
    return run.name == "mul" and isinstance(factor, float) and 0 < abs(factor - 1) < 0.01


class ScatteredSums:
    """Ops that add many values to one element, and round after each."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def wants(self, run: Run) -> bool:
        return (
            run.name in SCATTERS
            and run.operands[0].dtype in dtypes.SIXTEEN_BIT
            and (run.name != "index_put" or bool(run.bound.get("accumulate")))
        )

    def look(self, run: Run) -> None:
        for actual, true in zip(
            run.outputs, run.again(dtypes.SIXTEEN_BIT, torch.float32) or (), strict=False
        ):
            # Addends that cancel leave an error that is large only beside their small sum.
            floor = max(largest(true), 16 * largest(run.operands[-1]))
            stalled = actual.isfinite() & ((actual - true).abs() > SUM_SHARE * floor)
            if stalled.any():
                exact, got = first(stalled, true, actual)
                fault = rounding.stalled_sum(run.name, exact, got, actual.dtype)
                self._monitor.reporter.report(fault, op=run.info.label)
