"""A session with the index and graph checks alone, which ties each fault to rows of the batch."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torchsan.api.preflight.batches import Batch
from torchsan.api.preflight.rows import bad_rows, long_rows
from torchsan.core.events import ProgramFailed
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor, monitor_of
from torchsan.core.reporter import Draft, Reporter
from torchsan.core.rules import Call
from torchsan.core.session import Session
from torchsan.core.sites import Site
from torchsan.core.threads import Checking
from torchsan.findings import Finding, SanitizerError
from torchsan.process import features
from torchsan.settings import Settings

FEATURES = (
    "torchsan.checks.index",
    "torchsan.checks.graph",
    "torchsan.intercept.overrides",
    "torchsan.process.workers",
)
SIZE_CLASH = re.compile(r"\((\d+)\) must match the [\w ]+ \((\d+)\) at non-singleton dimension")


class PreflightSession(Session):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, _equip)
        self.batch: Batch | None = None
        self.unraised: list[Finding] = []
        """What was reported without an exception, and is yet to be tied to its batch."""

    def open(self) -> None:
        super().open()
        # The caller gets the findings. A guard around it must not get every attempt's as well.
        self.outer = None

    @contextlib.contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        self.batch = batch
        try:
            yield
        finally:
            self.batch = None

    def show(self, *, notes: bool = False) -> None:
        """Nothing is printed until all batches of a finding are known."""

    def left_out(self, part: str) -> None:
        self.cannot_see(f"{part}, which `forward` does not take (pass a function with the loss)")

    def findings_for(self, failure: Exception) -> list[Finding]:
        """The faults behind an exception. One that has none is raised again."""
        if monitor := monitor_of(self):
            monitor.events.publish(ProgramFailed(failure))
        return self.take("error") or self._too_long(failure)

    def _too_long(self, failure: Exception) -> list[Finding]:
        """A sequence that outgrows a sliced position table fails as a clash of two sizes."""
        clash, monitor = SIZE_CLASH.search(str(failure)), monitor_of(self)
        if clash is None or monitor is None or self.batch is None:
            raise failure
        limit, length = sorted(map(int, clash.groups()))
        rows = long_rows(self.batch.data, self.batch.size, limit, length)
        if not rows:
            raise failure
        fault = Fault(
            code="size-mismatch",
            message=f"a sequence of {length} meets a tensor of size {limit}",
            hint=f"if the model has {limit} positions, truncate or split longer sequences",
            details={"value": length, "bound": limit, "rows": rows},
        )
        try:
            # Past `_Reporter`, as the rows are known.
            Reporter.send(monitor.reporter, Draft(fault, Site.of_traceback(failure.__traceback__)))
        except SanitizerError as error:
            return [error.finding]
        return []  # The code is ignored.

    def take(self, severity: str) -> list[Finding]:
        """The findings of that severity that came up, unraised, since the last call."""
        taken = [each for each in self.unraised if each.severity == severity]
        self.unraised = [each for each in self.unraised if each.severity != severity]
        return taken


class _Reporter(Reporter):
    _session: PreflightSession

    def submit(self, finding: Finding, **how: Any) -> None:
        super().submit(finding, **how)
        if finding.severity != "note" and not self._session.is_child:
            self._session.unraised.append(finding)

    def send(self, draft: Draft, **how: Any) -> None:
        batch, call, details = self._session.batch, draft.evidence, draft.fault.details
        graph = details.get("graph")
        rows = details.get("graphs", [graph] if isinstance(graph, int) else [])
        if batch is not None and isinstance(call, Call):
            with Checking(self._thread):
                rows = bad_rows(call, batch.data, batch.size)
        fault = dataclasses.replace(draft.fault, details={**details, "rows": rows})
        super().send(dataclasses.replace(draft, fault=fault), **how)


def _equip(session: Session) -> None:
    features.with_torch(session, _install)


def _install(session: Session) -> None:
    session.monitor = monitor = Monitor(session, _Reporter)
    monitor.log.may_sync = True  # That costs little here, and an error must precede the next op.
    features.install(session, FEATURES)
