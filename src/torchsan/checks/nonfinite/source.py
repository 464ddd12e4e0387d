"""A NaN or Inf's history: the op that bore it, and the ops that it has been through."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchsan.checks.nonfinite import causes
from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.core.batches import Rows
from torchsan.core.fault import Fault
from torchsan.core.sites import Site
from torchsan.findings import Phase

MOST_HOPS = 24

Kind = Literal[
    "accident",  # Computed from finite values.
    "input",  # Came with data.
    "unwritten",  # Lay in memory from `torch.empty`.
    "unseen",  # Was there when first seen.
    "presumed",  # Was there when first seen, and looks like a mask.
    "constant",  # Written on purpose.
]
_WEAK_EVIDENCE = {"unwritten": 1, "unseen": 2}
"""Such a value may since have been overwritten, or may only be another's consequence."""


class Hop(NamedTuple):
    op: str
    site: Site
    phase: Phase
    holds: str

    @property
    def name(self) -> str:
        return self.op.split(".")[1].strip("_")


@dataclass(eq=False)
class Birth:
    hop: Hop
    kind: Kind
    step: int
    evidence: Evidence
    fault: Fault | None = None
    """The cause, where it does not follow from `evidence`."""
    parent: Birth | None = None
    """The deliberate Inf that this op turned into a NaN."""
    tested: bool = False
    """The program has looked for it, with `isnan` or the like."""
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def cause(self) -> Fault:
        return self.fault or causes.explain(self.evidence)


class Trail(NamedTuple):
    birth: Birth
    hops: tuple[Hop, ...]
    computed: bool = False
    """Whether it has been through an op that does more than move it."""
    rows: Rows | None = None

    @property
    def holds(self) -> str:
        return self.hops[-1].holds

    @property
    def is_accident(self) -> bool:
        return self.birth.kind not in ("constant", "presumed") or self.birth.hop.holds == NAN

    @property
    def is_weak(self) -> bool:
        return self.birth.kind in _WEAK_EVIDENCE

    def through(self, hop: Hop, *, computes: bool) -> Trail:
        hops = self.hops
        if hops[-1][1:] != hop[1:]:
            # Of a long way, keep both ends.
            middle = MOST_HOPS // 2
            hops = (*hops[:middle], *hops[middle + (len(hops) >= MOST_HOPS) :], hop)
        return self._replace(hops=hops, computed=self.computed or computes)


@dataclass(eq=False)
class Cell:
    """What is known of a storage. On an accelerator it is filled in when the flags are read."""

    trail: Trail | None = None
    low: float | None = None
    high: float | None = None


def foremost(trails: Iterable[Trail | None]) -> Trail | None:
    """The earliest accident, else the earliest deliberate value."""

    def rank(trail: Trail) -> tuple[int, ...]:
        return not trail.is_accident, _WEAK_EVIDENCE.get(trail.birth.kind, 0), trail.birth.serial

    return min(filter(None, trails), key=rank, default=None)
