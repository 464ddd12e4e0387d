"""The finding codes. Each file in `codes/` holds the entries of one topic."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchsan.findings.finding import Family


@dataclass(frozen=True)
class Code:
    name: str
    family: Family
    summary: str
    meaning: str
    faulty: str
    """A whole program that gives this code; with `log`, a log that `torchsan explain` gives it for."""
    fix: str
    mended: str
    intended: str
    """When the pattern is no mistake."""
    options: str = ""
    """The options of `torchsan run` that `faulty` needs."""
    log: bool = False


@functools.cache
def codes() -> Mapping[str, Code]:
    found = [
        Code(name, **entry)
        for file in sorted(Path(__file__).with_name("codes").glob("*.toml"))
        for name, entry in tomllib.loads(file.read_text(encoding="utf-8")).items()
    ]
    return {code.name: code for code in found}


def lookup(name: str) -> Code:
    """The entry of a code. Raises ValueError, with the nearest name, for an unknown one."""
    if name in codes():
        return codes()[name]
    import difflib

    near = difflib.get_close_matches(str(name), codes(), n=1)
    guess = f"did you mean `{near[0]}`? " if near else ""
    raise ValueError(f"unknown code {name!r}: {guess}`torchsan codes` lists them all")
