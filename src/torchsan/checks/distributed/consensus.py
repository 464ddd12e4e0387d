"""Before an update the ranks judge it together, and a rank that stops tells the others why."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch.distributed as dist
from torch.optim import Optimizer

from torchsan.checks.distributed import crossings, teams
from torchsan.checks.distributed.job import Job, follow_groups, this_job
from torchsan.checks.nonfinite import message
from torchsan.checks.nonfinite.held import Harm
from torchsan.checks.nonfinite.source import Trail, foremost
from torchsan.checks.nonfinite.updates import GRADIENTS
from torchsan.core import measuring
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.spool import Rank
from torchsan.findings import Finding, SanitizerError
from torchsan.intercept import steps
from torchsan.process import new_processes
from torchsan.render import terminal
from torchsan.watch.verdicts import UNTRACED

OUT_OF_STEP = "whether the ranks agree on each update (one did not step with the others)"


class Vote(NamedTuple):
    """What one rank knows of an update. The highest of each number is what all know."""

    tripped: int = False
    bad_gradients: int = False
    born: int = False
    """The rank knows the op that bore the NaN."""
    stops: int = False
    """It is about to raise an error for it."""
    bad_loss_on: int = -1


class Consensus:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._crossings = crossings.Crossings(monitor)
        self._optimizer: Optimizer | None = None
        self._suspected: int | None = None
        """The rank whose loss was non-finite when `watch` tripped."""

    def install(self) -> None:
        monitor, on = self._monitor, self._monitor.hooks
        monitor.share(follow_groups)
        monitor.share(teams.follow_wrappers)
        on.around_op.append(self._crossings.around)
        on.before_update.insert(0, self._before_update)
        on.agree.append(self._agree)
        on.update_judged.append(lambda verdict: self._forget_update())
        on.enrich.append(self._enrich)
        on.before_finish.insert(0, self._before_finish)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def _forget_update(self) -> None:
        self._optimizer = None
        self._crossings.forget()

    def _agree(self, tripped: bool) -> bool:
        job = this_job() if dist.is_initialized() else None
        if job is None or self._optimizer is None:
            return tripped
        trails = self._bad_gradients(self._optimizer) if tripped else []
        harm = self._own_harm(trails)
        own = self._vote(job.rank, tripped, trails, harm)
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
        if verdict.bad_gradients and harm is not None:
            self._report(job, harm)
        elif verdict.bad_gradients and not self._monitor.settings.keep_going:
            self._stop_for_others(
                job, joint, any(map(crossings.was_received, filter(None, trails)))
            )
        return bool(verdict.tripped)

    def _bad_gradients(self, optimizer: Optimizer) -> list[Trail | None]:
        """The trail of each non-finite gradient."""
        gradients = steps.gradient_values(optimizer)
        return [self._monitor.trails.of(g) for g in gradients if not measuring.is_finite(g)]

    def _own_harm(self, trails: list[Trail | None]) -> Harm | None:
        own = filter(crossings.is_local_accident, filter(None, trails))
        trail = foremost(own) or foremost(self._crossings.sent())
        return trail and Harm(trail, GRADIENTS, self._monitor.sites.live())

    def _vote(
        self, rank: Rank, tripped: bool, trails: list[Trail | None], harm: Harm | None
    ) -> Vote:
        monitor, stops = self._monitor, False
        if harm is not None:
            fault, culprit, _ = message.tell(harm, monitor)
            stops = not (
                monitor.ignores(fault.code, culprit.site) or harm.site.silences(fault.code)
            )
        loss = monitor.session.history[-1]["loss"]
        bad_loss_on = -1 if loss is None or math.isfinite(loss) else rank.number
        return Vote(tripped, bool(trails), harm is not None, stops, bad_loss_on)

    def _report(self, job: Job, harm: Harm) -> None:
        try:
            self._monitor.sinks.report(harm)
        except SanitizerError as error:
            job.announce(error.finding, self._monitor.session.step)  # Even if it is a repeat.
            raise

    def _stop_for_others(self, job: Job, joint: Vote | None, received: bool) -> None:
        """Some gradients are non-finite, and not from an op of this rank's."""
        if received if joint is None else joint.stops:
            self._follow(job, wait=True)
        is_unexplained = received if joint is None else not joint.born
        if is_unexplained and self._monitor.settings.level == "full":
            self._monitor.report(crossings.RECEIVED, phase="backward")

    def _before_finish(self, ending: BaseException | None) -> None:
        if isinstance(ending, SystemExit):  # As in `mp.spawn`, which catches what ends a rank.
            ending = ending.__context__
        if ending is None or sanitizer_errors(ending) or not new_processes.may_be_aftermath(ending):
            return
        if (job := this_job()) is None:
            return
        self._leave_the_hunt()
        # A sibling's finding reaches the report in any case, and the store may be gone.
        if not any(report.failed for report in self._monitor.session.spool.reports()):
            self._follow(job, wait=False)

    def _follow(self, job: Job, *, wait: bool) -> None:
        """Stop with the finding of the rank that has stopped, if there is one."""
        monitor, session = self._monitor, self._monitor.session
        finding = job.announced(session.step, wait=wait)
        if finding is None or finding.rank == job.rank.number:
            return
        self._leave_the_hunt()
        reports_here = any(rank.number == finding.rank for rank in session.spool.ranks())
        session.ledger.record(finding, 0, shown=not reports_here)
        if not (session.is_child or reports_here):
            place = f" at {terminal.where(finding.location)}" if finding.location else ""
            terminal.show(
                f"torchsan: rank {job.rank.number} stops, as rank {finding.rank} found "
                f"{finding.code}{place}"
            )
        if not monitor.is_finishing:
            raise session.ledger.error(finding, None, count=0)

    def _leave_the_hunt(self) -> None:
        """A replay that another rank cut short says nothing about this one."""
        settings = self._monitor.settings
        self._monitor.settings = dataclasses.replace(settings, ignore=(*settings.ignore, UNTRACED))

    def _enrich(self, finding: Finding, evidence: object) -> Finding:
        if (job := this_job()) is None:
            return finding
        if finding.code == UNTRACED and finding.severity == "error":
            return dataclasses.replace(finding, rank=self._suspected)  # Every rank makes this one.
        # At the end of a program the process group is gone.
        finding = dataclasses.replace(finding, rank=job.rank.number)
        if finding.severity == "error" and not self._monitor.is_finishing:
            job.announce(finding, self._monitor.session.step)
        return finding
