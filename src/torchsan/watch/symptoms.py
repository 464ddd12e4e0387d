"""Faults that `watch` meets away from an update: a NaN in a result, and an error that ends the run."""

import dataclasses
import functools
import math
import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.modules import parameters_of
from torchsan.checks.nonfinite import measuring, python_tests, reads
from torchsan.checks.nonfinite.damage import CANNOT_TELL
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.python_tests import TestedInPython
from torchsan.checks.nonfinite.refusals import is_deliberate, stops_just_after
from torchsan.checks.nonfinite.traces import Use
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core import patches
from torchsan.core.events import ResultsWanted, ValueRead
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site, has_programs_words
from torchsan.findings import Finding
from torchsan.intercept import module_calls
from torchsan.watch import sources, verdicts
from torchsan.watch.rerun import Rerun
from torchsan.watch.tape import Tape

STEADY_UPDATES = 8

_ABOUT_NAN = re.compile(r"(?i)\bnan\b")


class _Leak(NamedTuple):
    monitor: Monitor
    search: sources.Search
    words: str
    site: Site
    use: Use
    step: int
    is_loss: bool

    def draft(self) -> None:
        """The rerun's finding is complete, so it is submitted as it is."""
        reporter, finding = self.monitor.reporter, self.search.finding
        fault = verdicts.left_the_program(self.words, self.site.location)
        if self.search.is_marker or reporter.ignores(
            finding.code if finding else fault.code, self.site
        ):
            return
        if finding is None and self.site.is_in_package:
            return  # Libraries use NaN as a marker, and with no line there is nothing to act on.
        if finding is None:
            severity = "note" if self.use <= Use.UNKNOWN else fault.severity
            verdicts.report(self.monitor, dataclasses.replace(fault, severity=severity), self.step)
            return
        if self.use is Use.UNKNOWN:
            remarks = (*finding.remarks, CANNOT_TELL)
            finding = dataclasses.replace(finding, severity="warning", remarks=remarks)
        elif self.use is Use.MAY_BE_DROPPED:
            finding = dataclasses.replace(finding, severity="note")
        reporter.submit(finding, raises=False)


class Leaks:
    """A NaN of unknown source that the program reads. Its verdict waits, as at `full`."""

    def __init__(self, monitor: Monitor, tape: Tape) -> None:
        self._monitor = monitor
        self._tape = tape
        self._searched: dict[Site, sources.Search] = {}
        self._was_tested = False
        self.noticed_at: Site | None = None
        """Where the program last tested a NaN or Inf, or read a NaN, since the last good update."""
        self._item_patch = ExitStack()
        self._updates = STEADY_UPDATES
        monitor.session.undo.callback(self._item_patch.close)
        monitor.events.subscribe(ValueRead, self._read)
        monitor.events.subscribe(TestedInPython, lambda event: self.forget())
        monitor.rules.after(reads.TESTS | reads.COMPARISONS, self._test)
        self.expect_results()

    def expect_results(self) -> None:
        if self._updates >= STEADY_UPDATES:
            self._item_patch.enter_context(patches.shared(module_calls.patch_item))
        self._updates = 0

    def after_good_update(self) -> None:
        """Optimizers call `item` for each parameter, so steady training goes without that patch."""
        self._was_tested, self.noticed_at = False, None
        reporter = self._monitor.reporter
        for key, leak in reporter.all_held(_Leak).items():
            if leak.is_loss:  # Its batch was skipped.
                reporter.hold(key, leak._replace(use=Use.MAY_BE_DROPPED))
        self._updates += 1
        if self._updates == STEADY_UPDATES:
            self._item_patch.close()

    def _test(self, call: Call) -> None:
        tensor = call.args[0]
        if reads.is_test(call) and isinstance(tensor, Tensor) and not self._monitor.sees_ops:
            self._monitor.log.ask(tensor, functools.partial(self._tested, call.site))

    def _tested(self, site: Site | None, low: float, high: float) -> None:
        if not (math.isfinite(low) and math.isfinite(high)):
            self.noticed_at = site
        if math.isnan(low):
            self._was_tested = True
            self.forget()

    def _read(self, event: ValueRead) -> None:
        monitor, tensor = self._monitor, event.tensor
        if monitor.scaling or event.to == "file" or not tensor.is_floating_point():
            return
        values = dispatch.stored_values(tensor)
        if values is None or self._was_tested or monitor.thread.in_optimizer:
            return
        if measuring.looks_finite(values):
            return
        trace = monitor.part(Tracker).of(tensor)
        if trace and not trace.is_guess and (monitor.sees_ops or not _has_16_bits(self._tape)):
            return
        if NAN not in measuring.measured("", values).holds:
            return
        self.noticed_at = site = monitor.sites.live()
        if python_tests.is_under_way():
            return
        use = Use.RESULT if event.to == "terminal" else reads.use_in_python(values, NAN, site)
        # Now, as the tape and the weights move on.
        if site not in self._searched:
            self._searched[site] = sources.of_result(monitor, self._tape.entries, event.words, site)
        if trace and not trace.is_guess:  # The glue may only have met what a module had lost.
            if (earlier := self._searched[site].finding) and earlier.family == "precision":
                monitor.reporter.submit(earlier, raises=False)
                trace.source.tested = True
            return
        is_loss = tensor.requires_grad and tensor.numel() == 1
        leak = _Leak(
            monitor, self._searched[site], event.words, site, use, monitor.session.step, is_loss
        )
        monitor.reporter.hold((_Leak, site), leak, "update" if use is Use.RESULT else "end")
        monitor.part(reads.Reads).expect_python_test(until_tested=True)

    def forget(self) -> None:
        for key in self._monitor.reporter.all_held(_Leak):
            self._monitor.reporter.dismiss(key)


def _has_16_bits(tape: Tape) -> bool:
    calls = [entry for entry in tape.entries if entry.kind == "call"]
    modules = (entry.function for entry in calls if isinstance(entry.function, torch.nn.Module))
    has_narrow_weights = any(p.element_size() == 2 for each in modules for p in parameters_of(each))
    return has_narrow_weights or any(entry.context.autocast for entry in calls)


def explain_error(
    monitor: Monitor,
    tape: Tape,
    ending: BaseException,
    leaks: Leaks,
    complete: Callable[[Finding, None], Finding],
) -> None:
    """Run the step again, for the cause or the origin that lies in ops that were not seen."""
    errors, ledger = sanitizer_errors(ending), monitor.session.ledger
    known = errors[0].finding if errors else None
    if not tape.entries or isinstance(ending, MemoryError | torch.OutOfMemoryError):
        return
    if known and known.family in ("nonfinite", "precision", "graph"):
        return
    is_about_nan = (
        str(known.details.get("value")) == NAN if known else _is_about_nan(ending, leaks.noticed_at)
    )
    finding = None
    if isinstance(ending, Exception) and not tape.entries[-1].has_ended:
        finding = None if known and is_about_nan else _repeated(monitor, tape, ending)
    if is_about_nan and finding is None:
        site = Site.of_traceback(ending.__traceback__)
        words = "the model's output"
        finding = sources.of_result(monitor, tape.entries, words, site, has_stopped=True).finding
        if finding is None and any(e.kind == "backward" and e.has_ended for e in tape.entries):
            finding = sources.of_bad_step(monitor, tape.entries, False, None).finding
    if finding is None:
        return
    finding = complete(finding, None)
    if finding.family in ("nonfinite", "precision"):
        leaks.forget()  # An error's message may have printed the same NaN.
    if errors:
        ledger.replace(errors[0], finding)
    else:
        ledger.drop_errors_of(finding.family)  # They were made from the exception alone.
        monitor.reporter.submit(finding, raises=False)


def run_calls(monitor: Monitor, tape: Tape, wanted: ResultsWanted) -> None:
    """A call that did not end is run again by `explain_error`."""
    if not tape.entries or not tape.entries[-1].has_ended:
        return
    rerun = Rerun(monitor, [entry for entry in tape.entries if entry.kind != "backward"])
    rerun.run(judge=lambda inner: None)
    calls = (results for entry, results in rerun.results.items() if entry.kind == "call")
    wanted.results.extend(tensor for results in calls for tensor in results)


def _repeated(monitor: Monitor, tape: Tape, ending: Exception) -> Finding | None:
    """The exception's finding, if it comes again. Compiled code has words of its own for it."""
    rerun = Rerun(monitor, tape.entries)
    rerun.run(judge=lambda inner: None)
    if rerun.failure is None:
        return None
    errors = sanitizer_errors(rerun.failure)
    is_same = _first_line(rerun.failure) == _first_line(ending)
    return (
        (errors[0].finding if errors else rerun.error) if is_same or monitor.uses_compile else None
    )


def _first_line(error: BaseException) -> str:
    return re.sub(r"\d+", "", str(error).partition("\n")[0])


def _is_about_nan(ending: BaseException, noticed_at: Site | None) -> bool:
    """A library's words count, and the program's own do not."""
    is_librarys = isinstance(ending, Exception) and not has_programs_words(ending)
    return (
        isinstance(ending, torch.linalg.LinAlgError)
        or (is_librarys and bool(_ABOUT_NAN.search(str(ending))))
        or (noticed_at is not None and stops_just_after(ending, noticed_at))
        or _stops_at_nan(ending)
    )


def _stops_at_nan(ending: BaseException) -> bool:
    """As in `if not math.isfinite(loss): sys.exit(1)`."""
    if ending.__traceback__ is None or not is_deliberate(ending):
        return False
    *_, (frame, _) = traceback.walk_tb(ending.__traceback__)
    return any(
        not measuring.is_finite(value) if isinstance(value, Tensor) else not math.isfinite(value)
        for value in frame.f_locals.values()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    )
