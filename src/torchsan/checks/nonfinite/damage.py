"""Reports a NaN or Inf that has done damage: at once, or once the program has had its turn."""

import dataclasses
from collections import deque
from typing import Any, NamedTuple

from torchsan.checks.nonfinite import holders, message
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF
from torchsan.checks.nonfinite.traces import Damage, Trace, Use
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.batches import rows_of
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft, Until
from torchsan.core.session import HISTORY_STEPS
from torchsan.findings import Place, Remark, Severity, catalogue

UNTRACED = "nonfinite-untraced"

CANNOT_TELL = Remark(
    "note",
    "torchsan cannot tell what becomes of a Python number, and saw no test of this one; if the "
    "program handles it, add `# torchsan: ignore` to the line that reads it",
)


class Verdicts:
    def __init__(self, monitor: Monitor, tracker: Tracker) -> None:
        self._monitor = monitor
        self._reporter = monitor.reporter
        self._tracker = tracker
        self.reported = 0
        """Of damage that was certain, and may account for a bad update."""
        self.early_losses: deque[dict[str, Any]] = deque(maxlen=HISTORY_STEPS)
        """Stands in for the session's history, in a loop that updates its weights by hand."""
        self._waiting: Damage | None = None
        self._is_last_word = False
        self._blamed_forward: set[Place | None] = set()

    def report(self, damage: Damage, **how: Any) -> None:
        """An error, for damage that is certain."""
        key = _key(damage.trace)
        if (held := self._reporter.held(key)) and held.damage.use is Use.LOSS and not how:
            damage = held.damage  # That is where the program could have stopped it.
        self._reporter.dismiss(key)
        self._waiting = damage if self._waits_for_rerun(damage) else None
        self.reported += self._waiting is None
        if draft := self.draft(damage, "error"):
            self._reporter.send(draft, **how)

    def warn(self, damage: Damage) -> None:
        if draft := self.draft(damage, "warning"):
            self._reporter.send(draft)

    def hold(self, damage: Damage) -> None:
        """The program may yet test the value. Of one source's damage, the gravest is kept."""
        damage.trace.source.hop.site.pin_module()
        known = self._reporter.held(_key(damage.trace))
        if known is None or known.damage.trace.source.tested or damage.use > known.damage.use:
            # Numbers are often collected for an epoch, and tested only then.
            until: Until = "end" if damage.use <= Use.NUMBER else "update"
            self._reporter.hold(_key(damage.trace), _Held(self, damage), until)

    def dismiss(self, damage: Damage) -> None:
        self._reporter.dismiss(_key(damage.trace))

    def held(self, use: Use) -> list[Damage]:
        return [h.damage for h in self._reporter.all_held(_Held).values() if h.damage.use is use]

    def draft(self, damage: Damage, severity: Severity) -> Draft | None:
        monitor, source = self._monitor, damage.trace.source
        if self._waits_for_rerun(damage):
            return None
        # Under `--keep-going`, the gradient of a line that was blamed is no second cause.
        line = source.hop.site.location
        if source.hop.phase == "backward" and line in self._blamed_forward:
            return None
        if source.hop.phase == "forward" and severity == "error" and monitor.settings.keep_going:
            self._blamed_forward.add(line)
        held_in = holders.of(source, monitor.sites, self._tracker, damage.use is not Use.LOSS)
        history = list(monitor.session.history or self.early_losses)
        fault, culprit, origin = message.tell(damage, history, held_in)
        if damage.site.silences(fault.code):
            return None
        doubt = [CANNOT_TELL] * (damage.use in (Use.UNKNOWN, Use.NUMBER) and severity == "warning")
        return Draft(
            dataclasses.replace(fault, severity=severity, remarks=(*fault.remarks, *doubt)),
            culprit.site,
            op=culprit.op,
            phase=culprit.phase,
            step=monitor.session.step if source.kind == "input" else source.step,
            origin=origin,
            rows=damage.trace.rows or rows_of(source.batch, (), ()),
            evidence=source,
        )

    def _waits_for_rerun(self, damage: Damage) -> bool:
        """Its source, or an earlier one, may lie in ops that `watch` did not see."""
        trace, monitor = damage.trace, self._monitor
        if monitor.settings.level != "watch" or self._is_last_word:
            return False
        may_have_another = trace.is_guess or damage.use is Use.LOSS
        return trace.source.kind == "unseen" or (may_have_another and not monitor.sees_ops)

    def report_without_rerun(self) -> bool:
        """The rerun has shown nothing, so a source that was seen in the glue stands."""
        damage, self._waiting = self._waiting, None
        if damage is None or damage.trace.is_guess:
            return False
        self._is_last_word = True
        try:
            if draft := self.draft(damage, "error"):
                self._reporter.send(draft)
        finally:
            self._is_last_word = False
        return True


class _Held(NamedTuple):
    verdicts: Verdicts
    damage: Damage

    def draft(self) -> Draft | None:
        is_handled = self.damage.trace.source.tested
        return None if is_handled else self.verdicts.draft(self.damage, _severity(self.damage))


def _key(trace: Trace) -> object:
    return "nonfinite", trace.source.hop.site


def _severity(damage: Damage) -> Severity:
    trace, use = damage.trace, damage.use
    if use is Use.LOSS:
        return "error"
    if use is Use.MAY_BE_DROPPED:
        return "note"
    if trace.holds == NAN:
        if trace.source.kind == "constant":
            return "note"
        return "warning" if use is Use.UNKNOWN else "error"
    # A log-probability of -inf is an answer. One from an underflow, or in a total, is none.
    is_total = any(hop.name in ("sum", "mean") for hop in trace.hops)
    was_lost = catalogue.lookup(trace.source.cause.code).family != "nonfinite"
    return "warning" if trace.holds != NEG_INF or is_total or was_lost else "note"
