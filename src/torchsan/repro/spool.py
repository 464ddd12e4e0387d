"""Where in the session's spool the operands of a finding wait, whichever process found it."""

import hashlib
from pathlib import Path

from torchsan.findings import Finding, Place

FAMILIES = ("index", "graph", "kernel", "shape", "nonfinite", "precision")
"""Those whose faults a few calls can show. The others depend on the whole program."""


class NoReproducer(Exception):
    """Says why, in words that follow "none was written, because"."""


def for_finding(spool: Path, finding: Finding) -> Path:
    return _named(spool, finding.cause, finding.message, finding.rank)


def for_source(spool: Path, op: str | None, location: Place | None) -> Path:
    """A worker cannot know which of its NaNs will do damage in the main process."""
    return _named(spool, op, location and (location.file, location.line))


def for_reason(spool: Path, finding: Finding) -> Path:
    return for_finding(spool, finding).with_suffix(".txt")


def _named(spool: Path, *key: object) -> Path:
    return spool / f"repro-{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.pt"
