"""An op, or the program itself, stops at a NaN or Inf: says where that came from."""

import math
import re
from typing import Any

import torch

from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.reads import Reads
from torchsan.checks.nonfinite.traces import Damage, Trace, foremost
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.events import Ending, PreconditionBroken, ProgramFailed
from torchsan.core.monitor import Monitor
from torchsan.core.oplog import Slot
from torchsan.core.rules import Call
from torchsan.core.sites import Site, has_programs_words
from torchsan.logs import wordings

RECENT_OPS = 200
NEAR_LINES = 3
LINES_TO_A_STOP = 12

_NAMES_IT = re.compile(r"(?i)\b(nan|inf|finite)")


class Refusals:
    def __init__(
        self, monitor: Monitor, tracker: Tracker, verdicts: Verdicts, reads: Reads
    ) -> None:
        self._monitor = monitor
        self._tracker = tracker
        self._verdicts = verdicts
        self._reads = reads
        self._factored: Slot | None = None
        monitor.rules.before(lambda info: info.name.endswith("_ex"), self._note_factored)
        monitor.rules.on_failure.append(self._op_failed)
        monitor.events.subscribe(PreconditionBroken, self._precondition_broken)
        monitor.events.subscribe(ProgramFailed, lambda event: self._gave_up(event.error))
        monitor.events.subscribe(Ending, self._ending, first=True)

    def _note_factored(self, call: Call) -> None:
        """`cholesky` and the like raise in a second op, which gets only their error code."""
        self._factored = self._monitor.log.slots.get(call.args[0])

    def _op_failed(self, call: Call, error: Exception) -> Any:
        if isinstance(error, torch.linalg.LinAlgError) or _NAMES_IT.search(str(error)):
            trace = foremost(map(self._tracker.of, tensors_in(call.args)))
            if call.info.name == "_linalg_check_errors" and self._factored:
                self._monitor.log.read()
                trace = self._factored.fact
            if trace and trace.is_unintended:
                self._verdicts.report(
                    _refused(trace, call, self._monitor.sites.here()), plain=error
                )
        return NotImplemented

    def _precondition_broken(self, event: PreconditionBroken) -> bool:
        trace, value = event.subject_fact, event.fault.details.get("value")
        if not (isinstance(value, float) and not math.isfinite(value) and isinstance(trace, Trace)):
            return False
        if not trace.is_unintended or trace.source.kind == "unseen":
            return False
        damage = _refused(trace, event.call, event.site)
        self._verdicts.report(damage, plain=event.plain, raises=event.raises)
        return True

    def _ending(self, event: Ending) -> None:
        if isinstance(event.error, SystemExit) and event.error.code:
            self._gave_up(event.error)

    def _gave_up(self, ending: BaseException) -> None:
        """The program, or `torch.distributions`, noticed a NaN and stopped just below that line."""
        if self._reads.last_noticed is None:
            return
        monitor, (damage, ops) = self._monitor, self._reads.last_noticed
        is_recent = monitor.ops_seen - ops < RECENT_OPS and (monitor.sees_ops or monitor.sees_glue)
        is_next = stops_just_after(ending, damage.site) or _is_anomaly(ending)
        if is_recent and is_next and damage.trace.is_unintended:
            words = f"code that then raises {type(ending).__name__}"
            self._verdicts.report(Damage(damage.trace, words, damage.site), raises=False)


def _is_anomaly(ending: BaseException) -> bool:
    """`detect_anomaly` tests each gradient, at the line of its forward op."""
    has_its_words = wordings.read_error("anomaly", str(ending)) is not None
    return has_its_words and not has_programs_words(ending)


def stops_just_after(ending: BaseException, site: Site) -> bool:
    failed = Site.of_traceback(ending.__traceback__)
    if not (failed.line and site.line and failed.line[0] == site.line[0]):
        return False
    reach = LINES_TO_A_STOP if is_deliberate(ending) else NEAR_LINES
    return 0 <= failed.line[1] - site.line[1] <= reach


def is_deliberate(ending: BaseException) -> bool:
    """Whether the program's own code ended the run, with `raise`, `assert` or `sys.exit`."""
    return isinstance(ending, SystemExit) or Site.of_traceback(ending.__traceback__).is_raise


def _refused(trace: Trace, call: Call, site: Site) -> Damage:
    name = call.info.name
    words = "a matrix decomposition" if name.startswith("_linalg") else f"`{name}`"
    return Damage(trace, f"{words}, which cannot take it", site)
