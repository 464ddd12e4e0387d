"""Lost integers that may have been meant. Their verdict waits for what the program does next."""

import dataclasses
from typing import NamedTuple

from torchsan.checks.precision.lost import LostValue
from torchsan.core.events import PreconditionBroken
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark

MAY_BE_MEANT = Remark("intent", "healthy programs do this too; if yours means it, nothing is wrong")


class _Held(NamedTuple):
    cause: LostValue
    remarks: tuple[Remark, ...]

    def draft(self) -> Draft | None:
        cause = self.cause
        is_note = cause.fault.severity == "note"
        if not is_note and cause.deeper is not None and (draft := cause.deeper()):
            return draft
        fault = dataclasses.replace(cause.fault, remarks=(*self.remarks, *[MAY_BE_MEANT] * is_note))
        return Draft(fault, cause.site, cause.op, cause.phase)


class HeldLosses:
    def __init__(self, monitor: Monitor) -> None:
        self._sites = monitor.sites
        self._reporter = monitor.reporter

    def is_intended(self, site: Site) -> bool:
        return self._reporter.is_dismissed(_key(site))

    def dismiss(self, cause: LostValue) -> None:
        """The program has shown that it means what this line does."""
        self._reporter.dismiss(_key(cause.site), for_good=True)

    def hold(self, cause: LostValue, damage: str | None = None, unless: str | None = None) -> None:
        """The running op depends on what was lost. With no `damage` to show, that is a note.

        `unless` is the healthy case that would look the same.
        """
        known = self._reporter.held(_key(cause.site))
        if known and known.cause.fault.severity == "warning":
            return
        cause.site.pin_module()
        if damage is None:
            fault = dataclasses.replace(cause.fault, severity="note")
            held = _Held(dataclasses.replace(cause, fault=fault), ())
        else:
            remarks = [Remark("damage", f"{damage}, at", self._sites.here().location)]
            if unless:
                doubt = (
                    f"torchsan cannot tell what the values are for; if {unless}, nothing is wrong"
                )
                remarks.append(Remark("intent", doubt))
            held = _Held(cause, tuple(remarks))
        self._reporter.hold(_key(cause.site), held)

    def explain_refusal(self, cause: LostValue, refusal: PreconditionBroken) -> bool:
        """An op refuses an index for what was lost. Gives whether that was reported."""
        if cause.fault.severity == "note" or self._reporter.ignores(cause.fault.code, cause.site):
            return False
        self._reporter.dismiss(_key(cause.site))
        remark = Remark("damage", f"{refusal.fault.message}, at", refusal.site.location)
        fault = dataclasses.replace(cause.fault, severity="error", remarks=(remark,))
        draft = Draft(fault, cause.site, cause.op, cause.phase)
        self._reporter.send(draft, plain=refusal.plain, raises=refusal.raises)
        return True


def _key(site: Site) -> object:
    return "precision", site.line
