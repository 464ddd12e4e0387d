"""Decides whether an exception is a mismatch, and reports it."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchsan._compat.modules import parameters_of
from torchsan._compat.tensors import base_of, tensors_in
from torchsan.checks.shape import broadcast, placement, size_faults, sizes, tracing, words
from torchsan.checks.shape import failure as failures
from torchsan.checks.shape.failure import Failure
from torchsan.checks.shape.history import History, Step
from torchsan.core.events import Crashed, OperandsRefused, ProgramFailed, ResultsWanted
from torchsan.core.fault import Fault
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.findings import Finding, Phase, Remark
from torchsan.findings.words import dtype_name
from torchsan.logs import wordings

_CLASSES = (RuntimeError, ValueError, IndexError, AssertionError, TypeError)
_ABOUT_SIZES = re.compile(
    r"(?i)size|shape|\bdim|channel|\d-?D\b|elements|matrix|length|columns|to unpack"
)
_ABOUT_OTHER_THINGS = re.compile(
    r"memory|allocate|overflow|out of bounds|index -?\d+ (?:is )?out of range|inplace operation"
    r"|k not in range|k out of range|singular|definite|converge|not implemented"
)


class Mismatches:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._history = History(monitor, self._reduced)
        self._last: tuple[str, Failure, Phase] | None = None
        """The op that failed last, with the text of its error."""
        self._errors_before = 0
        monitor.rules.on_failure.append(self._op_failed)
        monitor.events.subscribe(ProgramFailed, self._count_errors, first=True)
        monitor.events.subscribe(ProgramFailed, lambda event: self._program_failed(event.error))
        monitor.events.subscribe(Crashed, lambda event: self._crashed(event.error))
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
        failure = failures.of_op(self._history, call, error, monitor.sites.here())
        if (draft := self._draft(failure)) is not None:
            self._last = str(error), failure, monitor.thread.phase()
            if not monitor.events.offer(OperandsRefused(error)):
                monitor.reporter.send(draft, plain=error)
        return NotImplemented

    def _crashed(self, error: Exception) -> None:
        """At `watch`, an error that ends the program is worth a look inside the model's calls."""
        monitor = self._monitor
        raised = next((e for e in sanitizer_errors(error) if e.finding.family == "shape"), None)
        if raised is None or self._last is None or self._last[0] != str(raised):
            return
        _, failure, phase = self._last
        if self._see_again(failure) and (draft := self._draft(failure, phase)) is not None:
            finding = monitor.reporter.finding(draft)
            monitor.session.ledger.replace(
                raised, dataclasses.replace(finding, op=raised.finding.op)
            )

    def _see_again(self, failure: Failure) -> bool:
        """Give the results of calls that were not seen the histories that a rerun finds for them."""
        monitor, results = self._monitor, list[Tensor]()
        unseen = [] if monitor.sees_ops else tracing.unseen_behind(failure.steps)
        if unseen:
            monitor.events.notify(ResultsWanted(results))
        made = [self._history.of(base_of(tensor)) for tensor in reversed(results)]
        for step in unseen:
            alike = [s for s in made if (s.shape, s.dtype) == (step.shape, step.dtype) and s.site]
            # Two models may give the same shape.
            if len({tracing.call_of(each.site) for each in alike}) == 1:
                step.operands, step.is_view = (alike[0],), True
        return any(step.operands for step in unseen)

    def _count_errors(self, event: ProgramFailed) -> None:
        self._errors_before = self._errors()

    def _errors(self) -> int:
        findings = self._monitor.session.ledger.findings
        return sum(finding.count for finding in findings if finding.severity == "error")

    def _program_failed(self, error: Exception) -> None:
        is_explained = sanitizer_errors(error) or self._errors() > self._errors_before
        if is_explained or not _may_be_mismatch(error):
            return
        phase = None
        if self._last is not None and self._last[0] == str(error):
            _, failure, phase = self._last
        elif (found := failures.of_traceback(self._history, error)) is not None:
            failure = found
        else:
            return
        if (draft := self._draft(failure, phase)) is not None:
            if self._see_again(failure):
                draft = self._draft(failure, phase) or draft
            self._monitor.reporter.send(draft, raises=False)

    def _draft(self, failure: Failure, phase: Phase | None = None) -> Draft | None:
        models = failure.site.modules[-1:]
        # Under `inference_mode` a view does not tell that it is of a weight.
        for model in (*models, *self._monitor.sites.models()):
            self._history.note_weights(model)
        for name, step in failure.operands:
            step.is_weight |= name in ("weight", "running_mean")  # A loss's or a norm's buffer.
        if not any(next(parameters_of(model), None) is not None for model in models):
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
        return Draft(
            fault, failure.site, failure.label, phase, origin=_origin(made), evidence=failure
        )

    def _size_fault(self, failure: Failure, models: list[Module]) -> tuple[Fault, Any] | None:
        if not _is_about_sizes(failure) or (mismatch := sizes.read(failure)) is None:
            return None
        models = [*models, *self._monitor.sites.models()]
        return size_faults.fault(
            failure, mismatch, self._history, models, self._has_worked(failure)
        )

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
    text = failure.text
    has_words = _ABOUT_SIZES.search(text) and not _ABOUT_OTHER_THINGS.search(text)
    return bool(has_words and not failure.may_be_foreign) or _known(text) is not None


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
