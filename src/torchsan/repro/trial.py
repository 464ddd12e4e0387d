"""Runs a program twice: to see what torchsan finds in it, and what it shows when run plainly."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torchsan._features import equip
from torchsan.engine.session import Session
from torchsan.engine.trails import Birth
from torchsan.findings import Finding, SanitizerError
from torchsan.repro.program import Program
from torchsan.settings import Settings

_NUMBERS = re.compile(r"\[[\d, ]*\]|-?\d[\d.e+-]*")


@dataclass(frozen=True)
class Outcome:
    """Two programs with equal outcomes have the same fault."""

    findings: tuple[tuple[object, ...], ...]
    refused: bool
    """Whether torchsan stopped it with an error."""
    exception: str | None
    wording: str
    """The exception's text, without the numbers that shrinking changes."""


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @contextlib.contextmanager
    def sitting(self) -> Iterator[None]:
        """Keep torchsan's patches in place, idle, so that a trial need not set them up again."""
        idle = Session(self._settings, equip)
        with idle.undo, warnings.catch_warnings(action="ignore"):
            equip(idle)
            yield

    def outcome(self, program: Program) -> Outcome:
        return Outcome(*self._checked(program), *_plainly(program))

    def agrees(self, program: Program, wanted: Outcome) -> bool:
        # torchsan goes first, as a kernel that checks nothing may crash on some other fault.
        checked = self._checked(program)
        return checked[0] == wanted.findings and Outcome(*checked, *_plainly(program)) == wanted

    def _checked(self, program: Program) -> tuple[tuple[tuple[object, ...], ...], bool]:
        """With the cause of the first NaN or Inf, as so short a program has no loss to damage."""
        session = Session(self._settings, equip)
        session.show = lambda **_: None  # type: ignore[method-assign]
        session.open()
        monitor = session.monitor
        assert monitor is not None
        births: list[Birth] = []
        monitor.trails.born.append(lambda birth, *_: births.append(birth))
        ending = None
        try:
            _run(program, *program.body)
        except Exception as error:
            ending = error if isinstance(error, SanitizerError) else None
        causes = [(monitor.trails.cause(birth).code,) for birth in births[:1]]
        session.close(ending)
        return (*causes, *map(_identity, session.ledger.findings)), ending is not None


def _plainly(program: Program) -> tuple[str | None, str]:
    try:
        _run(program, *program.body, *program.check)
    except AssertionError:
        return "AssertionError", ""
    except Exception as error:
        return type(error).__name__, _NUMBERS.sub("", str(error).partition("\n")[0])
    return None, ""


def _identity(finding: Finding) -> tuple[object, ...]:
    """A bad index or id stays the same number against the same bound. A count may shrink."""
    names_an_element = finding.family == "graph" or "position" in finding.details
    if finding.family in ("index", "graph") and names_an_element:
        return finding.code, str(finding.details.get("value")), finding.details.get("bound")
    return (finding.code,)


def _run(program: Program, *lines: str) -> None:
    source = "\n".join([*program.header, *program.set_up, *lines])
    exec(compile(source, "repro.py", "exec"), {"tensors": program.tensors})
