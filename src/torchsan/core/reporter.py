"""The reporter: turns a fault into a finding, at once or after it has waited for its verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch

from torchsan.core.batches import Batches, Rows, rows_of
from torchsan.core.fault import Context, Fault
from torchsan.core.ignoring import covers, ignored_codes
from torchsan.core.origins import Origin
from torchsan.core.session import Session
from torchsan.core.sites import Site, Sites
from torchsan.core.threads import Checking, ThreadState
from torchsan.findings import Finding, Phase, Remark, catalogue

P = TypeVar("P")
Until = Literal["update", "end"]


@dataclass(frozen=True)
class Draft:
    """A fault with what is known around it. What is left out is taken from the running program."""

    fault: Fault
    site: Site
    op: object = None
    phase: Phase | None = None
    step: int | None = None
    origin: Origin | None = None
    rows: Rows | None = None
    evidence: object = None
    """For the enrichers."""

    def draft(self) -> Draft:
        return self

    def with_origin(self, words: str, site: Site | None) -> Draft:
        """With the finding's other line, if that is known, and the words that lead up to it."""
        if site is None:
            return self
        remarks = (Remark("origin", words, site.location), *self.fault.remarks)
        fault = dataclasses.replace(self.fault, remarks=remarks)
        return dataclasses.replace(self, fault=fault, origin=Origin(site, ""))


class Pending(Protocol):
    def draft(self) -> Draft | None:
        """The verdict, asked for when the wait is over. None if there is nothing to report."""


class Reporter:
    def __init__(
        self, session: Session, thread: ThreadState, sites: Sites, batches: Batches
    ) -> None:
        self._session = session
        self._thread = thread
        self._sites = sites
        self._batches = batches
        self.ignored = set(session.settings.ignore)
        self.enrichers: list[Callable[[Finding, Any], Finding]] = []
        """Each may add to a new finding. It also gets the draft's `evidence`."""
        self.is_finishing = False
        self._held: dict[Hashable, tuple[Pending, Until]] = {}
        self._dismissed: set[Hashable] = set()

    def ignores(self, code: str, site: Site) -> bool:
        return code in self.ignored or site.silences(code) or covers(ignored_codes.get(), code)

    def report(
        self,
        fault: Fault,
        site: Site | None = None,
        *,
        plain: Exception | None = None,
        raises: bool | None = None,
        **known: Any,
    ) -> None:
        """Make a finding of `fault`, at the running op or at `site`. An error is raised.

        `plain` is the exception that PyTorch raises for it; the error then takes its class and
        text, and is raised under `--keep-going` too. `raises` overrules both. `known` are the
        other fields of a `Draft`.
        """
        self.send(Draft(fault, site or self._sites.here(), **known), plain=plain, raises=raises)

    def send(
        self, draft: Draft, *, plain: Exception | None = None, raises: bool | None = None
    ) -> None:
        if self.ignores(draft.fault.code, draft.site):
            return
        finding = self.finding(draft)
        if not self._session.ledger.known(finding.cause, finding.severity):
            for enrich in self.enrichers:
                with Checking(self._thread):
                    finding = enrich(finding, draft.evidence)
        self.submit(finding, plain=plain, raises=raises)

    def submit(
        self, finding: Finding, *, plain: Exception | None = None, raises: bool | None = None
    ) -> None:
        """Raise or record a finding that is complete."""
        session = self._session
        if raises is None:
            raises = plain is not None or not session.settings.keep_going
        if finding.severity == "error" and raises and not self.is_finishing:
            raise session.ledger.error(finding, plain) from None
        session.ledger.record(finding)
        if not session.is_child and not self.is_finishing:
            session.show()

    def hold(self, key: Hashable, pending: Pending, until: Until = "update") -> None:
        """Let a verdict wait for the end of the next update or of the run. It is then not raised."""
        if key not in self._dismissed:
            self._held[key] = pending, until

    def held(self, key: Hashable) -> Any:
        return self._held[key][0] if key in self._held else None

    def all_held(self, kind: type[P]) -> dict[Hashable, P]:
        held = list(self._held.items())
        return {key: pending for key, (pending, _) in held if isinstance(pending, kind)}

    def refine(self, key: Hashable, **changes: Any) -> None:
        """Change fields of the fault of a held `Draft`."""
        if isinstance(draft := self.held(key), Draft):
            refined = dataclasses.replace(draft, fault=dataclasses.replace(draft.fault, **changes))
            self._held[key] = refined, self._held[key][1]

    def dismiss(self, key: Hashable, *, for_good: bool = False) -> None:
        self._held.pop(key, None)
        if for_good:
            self._dismissed.add(key)

    def is_dismissed(self, key: Hashable) -> bool:
        return key in self._dismissed

    def release(self, moment: Until) -> None:
        """Report the verdicts that have waited for this moment, oldest first."""
        for key, (pending, until) in list(self._held.items()):
            if moment in (until, "end") and self._held.pop(key, None) is not None:
                with Checking(self._thread):
                    if (draft := pending.draft()) is not None:
                        self.send(draft, raises=False)

    def finding(self, draft: Draft) -> Finding:
        fault, site, origin = draft.fault, draft.site, draft.origin
        modules = site.modules
        context = Context(
            path=site.module and site.module[0],
            module=modules[0] if modules else None,
            model=modules[-1] if modules else None,
            location=site.location,
            stack=site.stack,
            origin=origin.site.location if origin else None,
            origin_op=origin.op if origin else None,
        )
        details, remarks = dict(fault.details), list(fault.remarks)
        if context.origin is not None and not any(remark.title == "origin" for remark in remarks):
            value = details.get("value")
            subject = str(value) if isinstance(value, int) else "the value"
            remarks.insert(0, Remark("origin", f"{subject} was made at", context.origin))
        if site.module is not None:
            details["module_class"] = site.module[1]
        if rows := draft.rows or rows_of(self._batches.now(), (), ()):
            remarks.insert(0, rows.remark())
            details.update(batch=rows.batch.number, batch_rows=list(rows.rows))
        return Finding(
            code=fault.code,
            family=catalogue.lookup(fault.code).family,
            severity=fault.severity,
            message=fault.message,
            hint=fault.hint if isinstance(fault.hint, str) else fault.hint(context),
            phase=draft.phase or self._thread.phase(),
            op=None if draft.op is None else str(draft.op),
            module=context.path,
            location=site.location,
            stack=site.stack,
            origin=context.origin,
            step=self._session.step if draft.step is None else draft.step,
            rank=torch.distributed.get_rank() if is_distributed() else None,
            details=details,
            label=fault.label,
            remarks=tuple(remarks),
        )


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
