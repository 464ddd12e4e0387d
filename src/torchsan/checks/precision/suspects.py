"""Lost integers that may have been meant. Their verdict waits for what the program does next."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torchsan.checks.nonfinite.held import Harm
from torchsan.checks.precision.lost import LostValue
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Remark

MAY_BE_MEANT = Remark("intent", "healthy programs do this too; if yours means it, nothing is wrong")


@dataclass
class _Suspect:
    cause: LostValue
    remarks: tuple[Remark, ...]


def _line(site: Site) -> object:
    return site.location and (site.location.file, site.location.line)


class Suspects:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._waiting: dict[object, _Suspect] = {}
        self._cleared: set[object] = set()
        monitor.hooks.after_update.append(lambda optimizer: self._report())
        monitor.hooks.finish.append(lambda ending: self._report())

    def is_cleared(self, site: Site) -> bool:
        return _line(site) in self._cleared

    def clear(self, cause: LostValue) -> None:
        """The program has shown that it means what this line does."""
        self._cleared.add(_line(cause.site))
        self._waiting.pop(_line(cause.site), None)

    def accuse(self, cause: LostValue, damage: str | None = None) -> None:
        """The running op depends on what was lost. With no `damage` to show, that is a note."""
        line = _line(cause.site)
        known = self._waiting.get(line)
        if line in self._cleared or (known and known.cause.fault.severity == "warning"):
            return
        cause.site.pin_module()
        if damage is None:
            fault = dataclasses.replace(cause.fault, severity="note")
            self._waiting[line] = _Suspect(dataclasses.replace(cause, fault=fault), ())
        else:
            remark = Remark("damage", f"{damage}, at", self._monitor.sites.here().location)
            self._waiting[line] = _Suspect(cause, (remark,))

    def convict(self, cause: LostValue, refusal: Fault, **how: Any) -> bool:
        """The running op refuses an index for what was lost. Gives whether that was reported."""
        monitor = self._monitor
        if cause.fault.severity == "note" or monitor.ignores(cause.fault.code, cause.site):
            return False
        self._waiting.pop(_line(cause.site), None)
        remark = Remark("damage", f"{refusal.message}, at", monitor.sites.here().location)
        fault = dataclasses.replace(cause.fault, severity="error", remarks=(remark,))
        monitor.report(fault, cause.site, op=cause.op, phase=cause.phase, **how)
        return True

    def _report(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for suspect in waiting.values():
            cause = suspect.cause
            if cause.trail and not cause.trail.birth.tested and cause.fault.severity != "note":
                harm = Harm(cause.trail, "a cast to an integer, whose result is used", cause.site)
                self._monitor.sinks.report(harm, raises=False)
                continue
            remarks = (MAY_BE_MEANT,) if cause.fault.severity == "note" else ()
            fault = dataclasses.replace(cause.fault, remarks=(*suspect.remarks, *remarks))
            self._monitor.report(fault, cause.site, op=cause.op, phase=cause.phase)
