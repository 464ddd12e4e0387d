"""A NaN or Inf's history: the op that produced it, and the ops that it has been through."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchsan.checks.nonfinite import causes
from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.core.batches import Batch, Rows
from torchsan.core.fault import Fault
from torchsan.core.origins import Origin
from torchsan.core.sites import Site
from torchsan.findings import Phase

MOST_HOPS = 24

Kind = Literal[
    "produced",  # Computed from finite values.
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
class Source:
    hop: Hop
    kind: Kind
    step: int
    evidence: Evidence
    fault: Fault | None = None
    """The cause, where it does not follow from `evidence`."""
    parent: Source | None = None
    """The deliberate Inf that this op turned into a NaN."""
    origin: Origin | None = None
    """Where the operand went wrong, if `fault` says more about the same op."""
    tested: bool = False
    """The program has looked for it, with `isnan` or the like."""
    was_read: bool = False
    batch: Batch | None = None
    time: int = field(default_factory=time.perf_counter_ns)
    """Only its order counts."""

    @property
    def cause(self) -> Fault:
        return self.fault or causes.explain(self.evidence)


class Trace(NamedTuple):
    source: Source
    hops: tuple[Hop, ...]
    computed: bool = False
    """Whether it has been through an op that does more than move it."""
    rows: Rows | None = None

    @property
    def holds(self) -> str:
        return self.hops[-1].holds

    @property
    def is_unintended(self) -> bool:
        return self.source.kind not in ("constant", "presumed") or self.source.hop.holds == NAN

    @property
    def is_weak(self) -> bool:
        return self.source.kind in _WEAK_EVIDENCE

    @property
    def is_guess(self) -> bool:
        """Whether the value, or the Inf that it was made from, was there when first seen."""
        source = self.source
        return any(each and each.kind in ("unseen", "presumed") for each in (source, source.parent))

    def through(self, hop: Hop, *, computes: bool) -> Trace:
        hops = self.hops
        if hops[-1][1:] != hop[1:]:
            # Of a long way, keep both ends.
            middle = MOST_HOPS // 2
            hops = (*hops[:middle], *hops[middle + (len(hops) >= MOST_HOPS) :], hop)
        return self._replace(hops=hops, computed=self.computed or computes)


class Use(enum.IntEnum):
    """What the program has done with the value, from the least to the most grave."""

    MAY_BE_DROPPED = 0
    """An Inf among good values, a value that a library reads, or a loss whose update was skipped."""
    UNKNOWN = 1
    """Read into Python, where it may be handled in a way that torchsan cannot see."""
    NUMBER = 2
    """Read into Python as a result of its own."""
    RESULT = 3
    LOSS = 4


class Damage(NamedTuple):
    trace: Trace
    words: str
    """What it has reached."""
    site: Site
    use: Use = Use.RESULT


def foremost(traces: Iterable[Trace | None]) -> Trace | None:
    """The earliest unintended value, else the earliest deliberate value."""

    def rank(trace: Trace) -> tuple[int, ...]:
        return (
            not trace.is_unintended,
            _WEAK_EVIDENCE.get(trace.source.kind, 0),
            trace.source.time,
        )

    return min(filter(None, traces), key=rank, default=None)
