"""Turns autograd's exceptions into findings."""

import dataclasses

from torch import Tensor

from torchsan._compat import autograd
from torchsan.checks.autograd import freed, no_graph
from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.overwrites import Overwrites
from torchsan.checks.autograd.passes import Passes
from torchsan.checks.autograd.verdict import Verdict
from torchsan.core import events, frames
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark
from torchsan.logs.wordings import known, read_error

REFUSED = "autograd-refusal"
_ABOUT_NON_LEAF = {"copy-of-non-leaf": "self", "non-leaf-in-optimizer": "param"}
"""The name that the raising function of torch has for the tensor."""


class Failures:
    def __init__(self, monitor: Monitor, passes: Passes, cuts: Cuts) -> None:
        self._monitor = monitor
        self._passes = passes
        self._cuts = cuts
        self._overwrites = Overwrites(monitor, passes)
        self._waiting: tuple[str, Draft] | None = None
        """At `watch`, a rerun may find more once the exception has ended the program."""
        monitor.events.subscribe(events.BackwardFailed, self._backward_failed)
        monitor.events.subscribe(events.ProgramFailed, self._program_failed)

    def _explained(self, text: str, roots: list[Tensor]) -> Verdict | None:
        if read_error("overwritten", text) is not None:
            return self._overwrites.explain(text, roots)
        if read_error("freed-graph", text) is not None:
            return freed.explain(self._passes, roots)
        if read_error("no-graph", text) is not None:
            return no_graph.explain(self._cuts, roots, self._passes)
        return None

    def _backward_failed(self, event: events.BackwardFailed) -> None:
        monitor, text = self._monitor, str(event.error)
        if (verdict := self._explained(text, event.roots)) is None:
            return
        if verdict.is_complete or monitor.sees_ops:
            monitor.reporter.send(verdict.draft, plain=event.error)
        else:
            note = Remark(
                "note", "`--level full` sees the ops inside the model, and names the line"
            )
            fault = verdict.draft.fault
            fault = dataclasses.replace(fault, remarks=(*fault.remarks, note))
            self._waiting = text, dataclasses.replace(verdict.draft, fault=fault)

    def _program_failed(self, event: events.ProgramFailed) -> None:
        monitor, error, text = self._monitor, event.error, str(event.error)
        if any(
            (f.family, f.severity) == ("autograd", "error") for f in monitor.session.ledger.findings
        ):
            return
        if self._waiting is not None and self._waiting[0] == text:
            monitor.reporter.send(self._waiting[1], plain=error)
        elif (draft := self._refusal(error)) is not None:
            monitor.reporter.send(draft, plain=error)

    def _refusal(self, error: Exception) -> Draft | None:
        """An op that autograd does not allow, of which only the exception is left."""
        entries = (entry for entry in known().values() if entry.code == REFUSED)
        entry = next((e for e in entries if read_error(e.name, str(error)) is not None), None)
        site = Site.of_traceback(error.__traceback__)
        if entry is None or not site.stack or site.is_programs_raise:
            return None
        fault = Fault(REFUSED, entry.messages[-1], entry.advice)
        if entry.name not in _ABOUT_NON_LEAF:
            return Draft(fault, site)
        frame, _ = frames.of_error(error)[-1]
        tensor = frame.f_locals.get(_ABOUT_NON_LEAF[entry.name])
        node = autograd.node_behind(tensor) if isinstance(tensor, Tensor) else None
        if node is None or (maker := self._passes.maker_of(node)) is None:
            return Draft(fault, site)
        fault = dataclasses.replace(fault, label="this makes the tensor")
        return Draft(fault, maker.site).with_origin("PyTorch refuses it at", site)
