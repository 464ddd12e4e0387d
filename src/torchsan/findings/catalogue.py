"""The finding codes. Each family keeps its own in `codes.toml`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from torchsan import families


@dataclass(frozen=True)
class Code:
    name: str
    family: str
    summary: str
    meaning: str
    faulty: str
    """A whole program that gives this code; with `log`, a log that `torchsan explain` gives it for."""
    fix: str
    fixed: str
    intended: str
    """When the pattern is no mistake."""
    options: str = ""
    """The options of `torchsan run` that `faulty` needs."""
    log: bool = False
    ranks: int = 1
    """How many processes run each of the two programs, as under `torchrun`."""


def codes() -> Mapping[str, Code]:
    return _codes(tuple(families.FAMILIES))


@functools.cache
def _codes(packages: tuple[str, ...]) -> Mapping[str, Code]:
    return {
        name: Code(name, family, **entry)
        for family, table in families.tables("codes.toml", packages)
        for name, entry in table.items()
    }


def named_by(name: str) -> tuple[str, ...]:
    """The codes that a code or a family's name stands for. Raises ValueError for an unknown name."""
    if name in families.names():
        return tuple(code.name for code in codes().values() if code.family == name)
    return (lookup(name).name,)


def lookup(name: str) -> Code:
    """The entry of a code. Raises ValueError, with the nearest name, for an unknown one."""
    if name in codes():
        return codes()[name]
    import difflib

    near = difflib.get_close_matches(str(name), {*codes(), *families.names()} - {name}, n=1)
    guess = f"did you mean `{near[0]}`? " if near else ""
    raise ValueError(f"unknown code {name!r}: {guess}`torchsan codes` lists them all")
