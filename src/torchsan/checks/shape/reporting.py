"""Decides whether an exception is a mismatch, and reports it."""

import dataclasses
import re
from typing import Any

import torch
from torch.nn import Module

from torchsan._compat.tensors import tensors_in
from torchsan.checks.shape import broadcast, placement, size_faults, sizes, tracing, words
from torchsan.checks.shape import failure as failures
from torchsan.checks.shape.failure import Failure
from torchsan.checks.shape.history import History, Step
from torchsan.core.events import OperandsRefused, ProgramFailed
from torchsan.core.fault import Fault
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.findings import Finding, Remark
from torchsan.findings.words import dtype_name
from torchsan.logs import wordings

_CLASSES = (RuntimeError, ValueError, IndexError, AssertionError, TypeError)
_ABOUT_SIZES = re.compile(r"(?i)size|shape|\bdim|channel|\d-?D\b|elements|matrix|length|columns")
_ABOUT_OTHER_THINGS = re.compile(
    r"memory|allocate|overflow|out of bounds|index -?\d+ (?:is )?out of range|inplace operation"
    r"|k not in range|k out of range|singular|definite|converge|not implemented"
)


class Mismatches:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._history = History(monitor, self._reduced)
        self._left: tuple[str, Draft] | None = None
        """A mismatch that another family may know the cause of, with the text of its error."""
        self._errors_before = 0
        monitor.rules.on_failure.append(self._op_failed)
        monitor.events.subscribe(ProgramFailed, self._count_errors, first=True)
        monitor.events.subscribe(ProgramFailed, lambda event: self._program_failed(event.error))
        monitor.reporter.enrichers.append(self._with_origin_of_dtype)

    def _reduced(self, result: Step, call: Call) -> None:
        if (found := broadcast.fault_behind(result)) is not None:
            fault, step, made = found
            if step.site is not None:
                self._monitor.reporter.report(
                    fault, step.site, op=f"aten.{step.op}", origin=_origin(made)
                )

    def _op_failed(self, call: Call, error: Exception) -> Any:
        monitor = self._monitor
        if not _may_be_mismatch(error):
            return NotImplemented
        draft = self._draft(failures.of_op(self._history, call, error, monitor.sites.here()))
        if draft is None:
            return NotImplemented
        if monitor.events.offer(OperandsRefused(error)):
            self._left = str(error), dataclasses.replace(draft, phase=monitor.thread.phase())
        else:
            monitor.reporter.send(dataclasses.replace(draft, evidence=call), plain=error)
        return NotImplemented

    def _count_errors(self, event: ProgramFailed) -> None:
        self._errors_before = self._errors()

    def _errors(self) -> int:
        findings = self._monitor.session.ledger.findings
        return sum(finding.count for finding in findings if finding.severity == "error")

    def _program_failed(self, error: Exception) -> None:
        is_explained = sanitizer_errors(error) or self._errors() > self._errors_before
        if is_explained or not _may_be_mismatch(error):
            return
        if self._left is not None and self._left[0] == str(error):
            draft: Draft | None = self._left[1]
        else:
            failure = failures.of_traceback(self._history, error)
            draft = self._draft(failure) if failure else None
        if draft is not None:
            self._monitor.reporter.send(draft, raises=False)

    def _draft(self, failure: Failure) -> Draft | None:
        models = failure.site.modules[-1:]
        if not any(next(model.parameters(), None) is not None for model in models):
            models = self._monitor.sites.models()
        if failure.owner is not None:
            models = [failure.owner[1]]
        found: tuple[Fault, Step | None] | None = (
            placement.device_fault(failure, self._history)
            or placement.dtype_fault(failure, models)
            or self._size_fault(failure, models)
            or _from_text(failure)
        )
        if found is None:
            return None
        fault, made = found
        fault = dataclasses.replace(fault, remarks=(*fault.remarks, Remark("torch", failure.text)))
        return Draft(fault, failure.site, failure.label, origin=_origin(made))

    def _size_fault(self, failure: Failure, models: list[Module]) -> tuple[Fault, Any] | None:
        if "values to unpack" in failure.text:
            if not failures.is_unpacking(failure.error):
                return None
        elif not _is_about_sizes(failure):
            return None
        if (mismatch := sizes.read(failure)) is None:
            return None
        models = [*models, *self._monitor.sites.models()]
        return size_faults.fault(failure, mismatch, models, self._has_worked(failure))

    def _has_worked(self, failure: Failure) -> bool:
        """Whether the failing layer has taken another input, so that its weights are not to blame."""
        layer, session = failure.layer, self._monitor.session
        if layer is None or failure.owner is not None:
            return False
        if session.step and (session.is_trial or not self._monitor.sees_ops):
            return True

        def is_of_layer(step: Step) -> bool:
            uses_weights = any(map(tracing.is_of_weight, step.operands)) and step.op != "_to_copy"
            return uses_weights and step.site is not None and step.site.modules[:1] == [layer]

        return self._history.has_run(is_of_layer)

    def _with_origin_of_dtype(self, finding: Finding, evidence: object) -> Finding:
        """An op that has no kernel for a dtype is another family's, but the dtype has a history."""
        if finding.family != "kernel" or finding.origin or not isinstance(evidence, Call):
            return finding
        dtype = finding.details.get("dtype")
        tensors = [t for t in tensors_in(evidence.args) if dtype_name(t.dtype) == dtype]
        if not tensors or tensors[-1].is_nested:
            return finding
        made = tracing.first_with(self._history.of(tensors[-1]), placement.dtype_of)
        remarks = words.made_at("origin", f"{dtype} came from {words.maker(made)}", made)
        if not remarks or remarks[0].place == finding.location:
            return finding
        origin, remarks = remarks[0].place, (*remarks, *finding.remarks)
        return dataclasses.replace(finding, origin=origin, remarks=remarks)


def _origin(step: Step | None) -> Origin | None:
    return Origin(step.site, step.op) if step is not None and step.site is not None else None


def _may_be_mismatch(error: Exception) -> bool:
    others = (torch.OutOfMemoryError, torch.linalg.LinAlgError)
    return isinstance(error, _CLASSES) and not isinstance(error, others)


def _is_about_sizes(failure: Failure) -> bool:
    """With no op and no frame of a library, the error may be NumPy's or Python's own."""
    text = failure.text
    is_torchs = failure.op or failure.site.stack[-1].library or type(failure.error) is RuntimeError
    has_words = _ABOUT_SIZES.search(text) and not _ABOUT_OTHER_THINGS.search(text)
    return bool(is_torchs and has_words) or _known(text) is not None


def _known(text: str) -> tuple[wordings.Known, dict[str, Any]] | None:
    for name, entry in wordings.known().items():
        if entry.family == "shape" and (values := wordings.read_error(name, text)) is not None:
            return entry, values
    return None


def _from_text(failure: Failure) -> tuple[Fault, Step | None] | None:
    """A known message whose tensors were not found, as from a worker or from compiled code."""
    if (found := _known(failure.text)) is None:
        return None
    entry, values = found
    data = [step for step in failure.steps if not tracing.is_of_weight(step)]
    is_one_shape = entry.code == size_faults.CODE and len(data) == 1
    fault = Fault(
        entry.code,
        entry.message(values),
        entry.advice or "check whether " + "; or ".join(entry.causes),
        remarks=words.sizes(data[0]) if is_one_shape else (),
    )
    return fault, None
