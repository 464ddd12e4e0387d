"""A session with the index and graph checks alone, which ties each fault to rows of the batch."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchsan import features
from torchsan.api.preflight.batches import Batch
from torchsan.api.preflight.rows import bad_rows, long_rows
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import OpLog
from torchsan.core.rules import Call
from torchsan.core.session import Session
from torchsan.core.sites import Site
from torchsan.findings import Finding, SanitizerError
from torchsan.settings import Settings

FEATURES = ("intercept.overrides", "process.workers", "checks.graph")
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
        if self.monitor is not None:
            self.monitor.fire(self.monitor.hooks.program_failed, failure)
        return self.take("error") or self._too_long(failure)

    def _too_long(self, failure: Exception) -> list[Finding]:
        """A sequence that outgrows a sliced position table fails as a clash of two sizes."""
        clash = SIZE_CLASH.search(str(failure))
        if clash is None or self.monitor is None or self.batch is None:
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
            # Past `_Monitor`, as the rows are known.
            Monitor.report(self.monitor, fault, Site.of_traceback(failure.__traceback__))
        except SanitizerError as error:
            return [error.finding]
        return []  # The code is ignored.

    def take(self, severity: str) -> list[Finding]:
        """The findings of that severity that came up, unraised, since the last call."""
        taken = [each for each in self.unraised if each.severity == severity]
        self.unraised = [each for each in self.unraised if each.severity != severity]
        return taken


class _AtOnce(OpLog):
    """A sync costs little here, and an error must be known before the next op."""

    def defers(self, tensor: Tensor) -> bool:
        return False


class _Monitor(Monitor):
    session: PreflightSession

    def submit(self, finding: Finding, **how: Any) -> None:
        super().submit(finding, **how)
        if finding.severity != "note" and not self.session.is_child:
            self.session.unraised.append(finding)

    def report(self, fault: Fault, site: Site | None = None, **how: Any) -> None:
        batch, call = self.session.batch, how.get("evidence")
        graph = fault.details.get("graph")
        rows = fault.details.get("graphs", [graph] if isinstance(graph, int) else [])
        if batch is not None and isinstance(call, Call):
            with self.checking():
                rows = bad_rows(call, batch.data, batch.size)
        details = {**fault.details, "rows": rows}
        super().report(dataclasses.replace(fault, details=details), site, **how)


def _equip(session: Session) -> None:
    session.monitor = monitor = _Monitor(session)
    monitor.flags = _AtOnce(session)
    features.install(monitor, FEATURES)
