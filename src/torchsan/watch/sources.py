"""Finds the source of a NaN or Inf in a rerun of the tape."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan.checks.nonfinite import measuring, other_causes
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.traces import Damage, Trace, Use, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.updates import GRADIENTS
from torchsan.core.events import UpdateStarts
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Finding
from torchsan.watch.rerun import Rerun
from torchsan.watch.tape import Entry


class Search(NamedTuple):
    finding: Finding | None
    is_clean: bool = False
    """All of it ran again, and was fine."""
    is_marker: bool = False
    """A module writes the NaN into its output, and computes nothing from it."""


def of_bad_step(
    monitor: Monitor, entries: Sequence[Entry], saw_all_glue: bool, together: Optimizer | None
) -> Search:
    """`together` is the optimizer of a sharded model, whose ranks all make this call."""
    rerun, here, suspects = Rerun(monitor, entries, together is not None), monitor.sites.live(), []

    def damage(inner: Monitor) -> Damage | None:
        for entry, root in rerun.roots:
            if trace := _traced(inner, [root]):
                return Damage(trace, "the loss", entry.site, Use.LOSS)
        return None

    def judge(inner: Monitor) -> None:
        verdicts = inner.part(Verdicts)
        for held in verdicts.held(Use.LOSS):
            verdicts.dismiss(held)
        found = damage(inner)
        if together is not None:
            inner.events.notify(UpdateStarts(together, by_scaler=False))
            if found is None:
                return
        if found is None and (trace := _traced(inner, rerun.gradients)):
            found = Damage(trace, GRADIENTS, here)
        if found is None and rerun.failure is None and not rerun.is_whole:
            found = _in_results(inner, rerun, "the loss", here)
        if found is not None:
            suspects.append(found)
            if trace := _with_known_source(inner, rerun, entries, found.trace, saw_all_glue):
                verdicts.report(found._replace(trace=trace))

    rerun.run(judge, is_enough=lambda: _has_bad_root(rerun))
    finding = (
        rerun.error if rerun.error and rerun.error.family in ("nonfinite", "precision") else None
    )
    return Search(finding, is_clean=rerun.is_whole and bool(rerun.roots) and not suspects)


def of_result(
    monitor: Monitor, entries: Sequence[Entry], words: str, site: Site, has_stopped: bool = False
) -> Search:
    """`has_stopped`: the program has ended on the result, so an Inf is not meant either."""
    rerun, markers = (
        Rerun(monitor, [e for e in entries if e.has_ended and e.kind != "backward"]),
        [],
    )

    def judge(inner: Monitor) -> None:
        if found := _in_results(inner, rerun, words, site, has_stopped):
            inner.part(Verdicts).report(found)
        results = (each for tensors in rerun.results.values() for each in tensors)
        trace = _traced(inner, results)
        markers.append(
            bool(trace and trace.source.kind in ("constant", "input") and not trace.computed)
        )

    rerun.run(judge)
    is_marker = any(markers)
    return Search(None if is_marker else rerun.error, is_marker=is_marker)


def _has_bad_root(rerun: Rerun) -> bool:
    return bool(rerun.roots) and not measuring.is_finite(rerun.roots[-1][1].detach())


def _traced(inner: Monitor, tensors: Iterable[Tensor]) -> Trace | None:
    return foremost(map(inner.part(Tracker).of, tensors))


def _in_results(
    inner: Monitor, rerun: Rerun, words: str, site: Site, or_inf: bool = False
) -> Damage | None:
    """A NaN that a call gives. An infinite result may be meant."""
    results = (each for e, tensors in rerun.results.items() if e.kind == "call" for each in tensors)
    traces: Iterable[Trace] = filter(None, map(inner.part(Tracker).of, results))
    traces = (each for each in traces if each.holds == NAN or (or_inf and each.is_unintended))
    trace = foremost(each for each in traces if not each.is_guess)
    return trace and Damage(trace, words, site)


def _with_known_source(
    inner: Monitor, rerun: Rerun, entries: Sequence[Entry], trace: Trace, saw_all_glue: bool
) -> Trace | None:
    """A value that was there when first seen may be from a call without a gradient, or a batch."""
    if not trace.is_guess:
        return trace
    tracker = inner.part(Tracker)
    teachers = (e for e in rerun.results if e.kind == "call" and not e.context.with_grad)
    known = filter(None, (tracker.of(each) for e in teachers for each in rerun.results[e]))
    if better := foremost(each for each in known if each.is_unintended and not each.is_guess):
        return better
    if saw_all_glue and (rerun.is_whole or trace.source.kind != "unseen"):
        return trace
    for entry in entries:
        for kept in entry.kept if entry.kind == "batch" else ():
            if kept.is_intact and not measuring.is_finite(kept.tensor):
                inner.batches.pinned = entry.batch
                start = (kept.tensor, "input", other_causes.in_batch)
                return inner.sites.from_site(entry.site, tracker.start, start, {})
    return None
