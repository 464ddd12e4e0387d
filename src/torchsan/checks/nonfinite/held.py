"""Harm that the program may yet turn out to handle, and how gravely it counts in the end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchsan.checks.nonfinite.evidence import NAN, NEG_INF
from torchsan.checks.nonfinite.source import Trail
from torchsan.core.sites import Site
from torchsan.engine import intent
from torchsan.engine.output import Output, Reading
from torchsan.findings import Severity, catalogue

LOSS = "the loss"


class Harm(NamedTuple):
    trail: Trail
    words: str
    site: Site
    reading: Reading | None = None
    """For a value that the program has only read, and may never show or use."""
    may_be_dropped: bool = False
    """It was read into a list with good values, or a library has read it for itself."""


class Suspects:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._by_birth: dict[Site, Harm] = {}

    def add(self, harm: Harm) -> None:
        site = harm.trail.birth.hop.site
        site.pin_module()
        known = self._by_birth.get(site)
        if known is None or known.trail.birth.tested or _outweighs(harm, known):
            self._by_birth[site] = harm

    def drop(self, trail: Trail) -> None:
        self._by_birth.pop(trail.birth.hop.site, None)

    def losses(self) -> list[Harm]:
        return [harm for harm in self._by_birth.values() if harm.words == LOSS]

    def due(self, *, at_end: bool) -> Iterator[tuple[Harm, Severity]]:
        """Those that are ready for a verdict. A value that is read now may be printed much later."""
        for harm in list(self._by_birth.values()):
            is_shown = harm.reading is None or self._output.has_shown(harm.reading)
            if harm.trail.birth.tested:
                self.drop(harm.trail)
                if harm.reading and is_shown:
                    yield harm, "note"
            elif (severity := _severity(harm, is_shown)) != "note" or is_shown or at_end:
                self.drop(harm.trail)
                yield harm, severity


def _outweighs(harm: Harm, known: Harm) -> bool:
    if harm.words == LOSS:
        return True
    is_plainer = harm.reading is None or known.may_be_dropped > harm.may_be_dropped
    return known.reading is not None and is_plainer and not intent.may_test_later(known.site)


def _severity(harm: Harm, is_shown: bool) -> Severity:
    trail = harm.trail
    if harm.words == LOSS:
        return "note" if intent.tests_outside_torch(harm.site) else "error"
    if intent.may_test_later(harm.site):
        return "note"
    if trail.holds == NAN:
        is_dropped = harm.may_be_dropped and not is_shown
        return "note" if is_dropped or trail.birth.kind == "constant" else "error"
    # A log-probability of -inf is an answer. One from an underflow, or in a total, is none.
    is_total = any(hop.name in ("sum", "mean") for hop in trail.hops)
    was_lost = catalogue.lookup(trail.birth.cause.code).family == "precision"
    return "warning" if is_shown and (trail.holds != NEG_INF or is_total or was_lost) else "note"
