"""Runs a program twice: to see what torchsan finds in it, and what it shows when run plainly."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchsan.checks.nonfinite.traces import Source
from torchsan.checks.nonfinite.tracker import SourceFound
from torchsan.core.monitor import monitor_of
from torchsan.core.session import Session
from torchsan.findings import Finding
from torchsan.process.features import equip, install
from torchsan.repro.program import Program
from torchsan.settings import Settings

_NUMBERS = re.compile(r"\[[\d, ]*\]|-?\d[\d.e+-]*")


@dataclass(frozen=True)
class Checked:
    """What torchsan makes of a program."""

    findings: tuple[tuple[object, ...], ...]
    refused: bool
    is_unsafe: bool
    """It gives a kernel a bad value that the kernel does not check for."""


@dataclass(frozen=True)
class Outcome:
    """Two programs with equal outcomes have the same fault."""

    checked: Checked
    exception: str | None = None
    wording: str = ""
    """The exception's text, without the numbers that shrinking changes."""


class Judge:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Keep torchsan's patches in place, idle, so that a trial need not set them up again."""
        idle = Session(self._settings, equip)
        with idle.undo, warnings.catch_warnings(action="ignore"):
            install(idle)
            yield

    def outcome(self, program: Program) -> Outcome:
        return _plainly(program, self._checked(program))

    def agrees(self, program: Program, wanted: Outcome) -> bool:
        checked = self._checked(program)
        return checked == wanted.checked and _plainly(program, checked) == wanted

    def _checked(self, program: Program) -> Checked:
        """With the cause of the first NaN or Inf, as so short a program has no loss to damage."""
        try:
            names = _set_up(program)  # Unseen, so it is all one whether an input is inline.
        except Exception:
            return Checked((), refused=False, is_unsafe=False)
        session = Session(self._settings, equip, is_trial=True)
        session.open()
        monitor = monitor_of(session)
        assert monitor is not None
        sources: list[Source] = []
        monitor.events.subscribe(SourceFound, lambda event: sources.append(event.source))
        ending = None
        try:
            _run(names, *program.body)
        except Exception as error:
            ending = error
        causes = [(source.cause.code,) for source in sources[:1]]
        session.close(ending)
        findings = session.ledger.findings
        # An error has PyTorch's own text, if PyTorch has one.
        is_unsafe = any(each.family == "index" and each.message == str(ending) for each in findings)
        refused = any(each.severity == "error" for each in findings)
        return Checked((*causes, *map(_identity, findings)), refused, is_unsafe)


def _plainly(program: Program, checked: Checked) -> Outcome:
    rest = () if checked.is_unsafe else (*program.body, *program.check)
    try:
        _run(_set_up(program), *program.assumption, *rest)
    except AssertionError:
        return Outcome(checked, "AssertionError")
    except Exception as error:
        wording = _NUMBERS.sub("", str(error).partition("\n")[0])
        return Outcome(checked, type(error).__name__, wording)
    return Outcome(checked)


def _identity(finding: Finding) -> tuple[object, ...]:
    """A bad index or id stays the same number against the same bound. A count may shrink."""
    is_index = finding.family == "index" and "position" in finding.details
    if is_index or finding.code == "edge-out-of-range":
        return finding.code, str(finding.details.get("value")), finding.details.get("bound")
    return (finding.code,)


def _set_up(program: Program) -> dict[str, Any]:
    names: dict[str, Any] = {"tensors": program.tensors}
    _run(names, *program.header, *program.set_up)
    return names


def _run(names: dict[str, Any], *lines: str) -> None:
    exec(compile("\n".join(lines), "repro.py", "exec"), names)
