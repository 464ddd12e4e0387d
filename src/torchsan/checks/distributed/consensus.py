"""Before an update the ranks judge it together, and a rank that stops tells the others why."""

import dataclasses
import math
from typing import NamedTuple

import torch.distributed as dist
from torch.optim import Optimizer

from torchsan.checks.distributed import collectives, teams
from torchsan.checks.distributed.job import Job, this_job
from torchsan.checks.nonfinite import measuring
from torchsan.checks.nonfinite.damage import UNTRACED, Verdicts
from torchsan.checks.nonfinite.traces import Damage, Trace, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.updates import (
    GRADIENTS,
    RerunEnded,
    RerunStarts,
    UpdateJudged,
    Updates,
)
from torchsan.core import optimizers
from torchsan.core.events import Ending, UpdateStarts
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.peer_failures import may_follow_from_peer
from torchsan.core.spool import Rank
from torchsan.findings import Finding, SanitizerError
from torchsan.render import terminal

OUT_OF_STEP = "whether the ranks agree on each update (one did not step with the others)"


class Vote(NamedTuple):
    """What one rank knows of an update. The highest of each number is what all know."""

    tripped: int = False
    bad_gradients: int = False
    has_source: int = False
    """The rank knows the op that produced the NaN."""
    stops: int = False
    """It is about to raise an error for it."""
    bad_loss_on: int = -1


class Consensus:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._collectives = collectives.Collectives(monitor)
        self._optimizer: Optimizer | None = None
        self._suspected: int | None = None
        """The rank whose loss was non-finite when `watch` tripped."""

    def install(self) -> None:
        monitor, on = self._monitor, self._monitor.events.subscribe
        on(UpdateStarts, self._before_update, first=True)
        on(UpdateJudged, lambda event: self._forget_update())
        on(
            RerunStarts,
            lambda event: self._on_any_rank(event.optimizer, not event.is_ready) is not False,
        )
        on(RerunEnded, self._rerun_ended)
        on(Ending, lambda event: self._before_finish(event.error), first=True)
        monitor.part(Updates).agree = self._agree
        monitor.reporter.enrichers.append(self._enrich)

    def _before_update(self, event: UpdateStarts) -> None:
        self._optimizer = event.optimizer

    def _forget_update(self) -> None:
        self._optimizer = None
        self._collectives.forget()

    def _agree(self, tripped: bool) -> bool:
        job = this_job() if dist.is_initialized() else None
        if job is None or self._optimizer is None:
            return tripped
        traces = self._bad_gradients(self._optimizer) if tripped else []
        damage = self._own_damage(traces)
        own = self._vote(job.rank, tripped, traces, damage)
        joint = None
        if team := teams.team_of(self._optimizer):
            if numbers := job.highest(team, own):
                joint = Vote(*numbers)
            else:
                self._follow(job, wait=False)
                self._monitor.session.cannot_see(OUT_OF_STEP)
        verdict = joint or own
        if verdict.tripped and self._suspected is None and verdict.bad_loss_on >= 0:
            self._suspected = verdict.bad_loss_on
        if verdict.bad_gradients and damage is not None:
            self._report(job, damage)
        elif verdict.bad_gradients and not self._monitor.settings.keep_going:
            self._stop_for_others(
                job, joint, any(map(collectives.was_received, filter(None, traces)))
            )
        return bool(verdict.tripped)

    def _on_any_rank(self, optimizer: Optimizer | None, holds: bool) -> bool | None:
        """None if the ranks cannot be asked."""
        job = this_job() if dist.is_initialized() else None
        team = teams.team_of(optimizer) if job and optimizer else None
        numbers = job.highest(team, [holds]) if job and team else None
        return None if numbers is None else bool(numbers[0])

    def _rerun_ended(self, event: RerunEnded) -> None:
        found = self._on_any_rank(event.optimizer, event.found)
        if found is not False and not event.found and (job := this_job()):
            if not self._monitor.settings.keep_going:
                self._follow(job, wait=bool(found))
            elif found:
                self._stop_searching()

    def _bad_gradients(self, optimizer: Optimizer) -> list[Trace | None]:
        """The trace of each non-finite gradient."""
        gradients = optimizers.gradient_values(optimizer)
        return [self._monitor.part(Tracker).of(g) for g in gradients if not measuring.is_finite(g)]

    def _own_damage(self, traces: list[Trace | None]) -> Damage | None:
        own = filter(collectives.is_local, filter(None, traces))
        trace = foremost(own) or foremost(self._collectives.sent())
        return trace and Damage(trace, GRADIENTS, self._monitor.sites.live())

    def _vote(
        self, rank: Rank, tripped: bool, traces: list[Trace | None], damage: Damage | None
    ) -> Vote:
        monitor, stops = self._monitor, False
        if damage is not None:
            draft = monitor.part(Verdicts).draft(damage, "error")
            stops = draft is not None and not monitor.reporter.ignores(draft.fault.code, draft.site)
        loss = monitor.session.history[-1]["loss"]
        bad_loss_on = -1 if loss is None or math.isfinite(loss) else rank.number
        return Vote(tripped, bool(traces), damage is not None, stops, bad_loss_on)

    def _report(self, job: Job, damage: Damage) -> None:
        try:
            self._monitor.part(Verdicts).report(damage)
        except SanitizerError as error:
            job.announce(error.finding, self._monitor.session.step)  # Even if it is a repeat.
            raise

    def _stop_for_others(self, job: Job, joint: Vote | None, received: bool) -> None:
        """Some gradients are non-finite, and not from an op of this rank's."""
        if received if joint is None else joint.stops:
            self._follow(job, wait=True)
        is_unexplained = received if joint is None else not joint.has_source
        if is_unexplained and self._monitor.settings.level == "full":
            self._monitor.reporter.report(collectives.RECEIVED, phase="backward")

    def _before_finish(self, ending: BaseException | None) -> None:
        if isinstance(ending, SystemExit):  # As in `mp.spawn`, which catches what ends a rank.
            ending = ending.__context__
        if ending is None or sanitizer_errors(ending) or not may_follow_from_peer(ending):
            return
        if (job := this_job()) is None:
            return
        self._stop_searching()
        # A sibling's finding reaches the report in any case, and the store may be gone.
        if not any(report.failed for report in self._monitor.session.spool.reports()):
            self._follow(job, wait=False)

    def _follow(self, job: Job, *, wait: bool) -> None:
        """Stop with the finding of the rank that has stopped, if there is one."""
        monitor, session = self._monitor, self._monitor.session
        finding = job.announced(session.step, wait=wait)
        if finding is None or finding.rank == job.rank.number:
            return
        self._stop_searching()
        reports_here = any(rank.number == finding.rank for rank in session.spool.ranks())
        session.ledger.record(finding, 0, shown=not reports_here)
        if not (session.is_child or reports_here):
            place = f" at {terminal.where(finding.location)}" if finding.location else ""
            terminal.show(
                f"torchsan: rank {job.rank.number} stops, as rank {finding.rank} found "
                f"{finding.code}{place}"
            )
        if not monitor.reporter.is_finishing:
            raise session.ledger.error(finding, None, count=0)

    def _stop_searching(self) -> None:
        """A search that another rank cut short says nothing about this one."""
        self._monitor.reporter.ignored.add(UNTRACED)

    def _enrich(self, finding: Finding, evidence: object) -> Finding:
        if (job := this_job()) is None:
            return finding
        if finding.code == UNTRACED and finding.severity == "error":
            return dataclasses.replace(finding, rank=self._suspected)  # Every rank makes this one.
        # At the end of a program the process group is gone.
        finding = dataclasses.replace(finding, rank=job.rank.number)
        if finding.severity == "error" and not self._monitor.reporter.is_finishing:
            job.announce(finding, self._monitor.session.step)
        return finding
