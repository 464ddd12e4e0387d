"""The findings of a session: one for each cause, and what became of the errors that were raised."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torchsan.core import places
from torchsan.findings import Finding, Remark, SanitizerError
from torchsan.findings.error import error_for
from torchsan.render import terminal

MOST_FINDINGS = 1000
_RANK = {"note": 0, "warning": 1, "error": 2}
_COURIERS = (
    "concurrent.futures",
    "multiprocessing",
    "threading",
    "torch.multiprocessing",
    "torch.nn.parallel.parallel_apply",
    "torch.utils.data._utils",
)
"""Modules that catch an error only to hand it on."""


@dataclass
class Entry:
    finding: Finding
    count: int = 0
    stands: bool = False
    """False while every time that it was raised, the program caught it."""
    in_flight: int = 0
    shown: bool = False

    def verdict(self) -> Finding:
        finding = dataclasses.replace(self.finding, count=self.count)
        if self.stands or self.in_flight:
            return finding
        caught = Remark("note", "the program caught this error and went on")
        return dataclasses.replace(finding, severity="note", remarks=(*finding.remarks, caught))


class Ledger:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._entries: dict[object, Entry] = {}
        self._raised: weakref.WeakSet[SanitizerError] = weakref.WeakSet()
        self._holders: list[list[SanitizerError]] = []
        self._changed = changed
        self._lock = threading.RLock()
        self.overflowed = False

    @property
    def findings(self) -> list[Finding]:
        return [entry.verdict() for entry in list(self._entries.values())]

    def known(self, cause: object, severity: str) -> Finding | None:
        """The finding for this cause, if there is one that is at least as severe."""
        entry = self._entries.get(cause)
        return entry.finding if entry and _RANK[entry.finding.severity] >= _RANK[severity] else None

    def record(self, finding: Finding, count: int = 1, *, shown: bool = False) -> None:
        """Add a finding that is not raised."""
        entry = self._enter(finding, count)
        entry.shown |= shown
        if not entry.stands and entry.finding.severity == finding.severity:
            entry.stands = True
            self._changed()

    def error(self, finding: Finding, plain: Exception | None, count: int = 1) -> SanitizerError:
        """Add a finding, and give the exception to raise for it."""
        error = explained_error(finding, plain)
        self.adopt(error, count)
        for held in self._holders:
            held.append(error)
        return error

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[list[SanitizerError]]:
        """Keep the errors raised in the block, for code that would lose them."""
        held: list[SanitizerError] = []
        self._holders.append(held)
        try:
            yield held
        finally:
            self._holders = [each for each in self._holders if each is not held]

    def adopt(self, error: SanitizerError, count: int = 1) -> None:
        """Follow an error that is about to be raised, to see whether the program catches it."""
        entry = self._enter(error.finding, count)
        entry.in_flight += 1
        error._on_release = self.settle
        self._raised.add(error)
        if not entry.stands:
            self._changed()

    def replace(self, error: SanitizerError, finding: Finding) -> None:
        """More has been found out about an error that is on its way."""
        entry = self._entries.pop(error.finding.cause, None) or Entry(finding, 1)
        entry.finding = finding
        _reword(error, finding)
        self._entries[finding.cause] = entry

    def drop_errors_of(self, family: str) -> None:
        """Those that have been neither raised nor shown make way for one that knows more."""
        for cause, entry in list(self._entries.items()):
            finding = entry.finding
            if (finding.family, finding.severity) == (family, "error") and not entry.shown:
                del self._entries[cause]

    def amend_first_error(self, amend: Callable[[Finding], Finding]) -> bool:
        """Change the first error that stands, in its exceptions too. False if there is none yet."""
        errors = (
            e for e in list(self._entries.values()) if e.stands and e.finding.severity == "error"
        )
        if (entry := next(errors, None)) is None:
            return False
        entry.finding = amend(entry.finding)
        for error in list(self._raised):
            if error.finding.cause == entry.finding.cause:
                _reword(error, entry.finding)
        return True

    def merge(self, finding: Finding) -> None:
        """Add a child process's finding. If its error was raised here too, this verdict holds."""
        entry = self._entries.get(finding.cause)
        if entry is None or entry.stands:
            self.record(finding, finding.count)

    def settle(self, error: SanitizerError, *, stands: bool | None = None) -> None:
        """Decide whether a raised error stands, or was caught by the program."""
        if error._on_release is None:
            return
        error._on_release = None
        if entry := self._entries.get(error.finding.cause):
            entry.in_flight -= 1
            stood = entry.stands
            entry.stands |= _only_handed_on(error) if stands is None else stands
            if not stood:
                self._changed()

    def close(self, ending: BaseException | None) -> None:
        """Settle every error, given the exception that ends the program, if any."""
        for error in sanitizer_errors(ending):
            if error._on_release == self.settle:
                self.settle(error, stands=True)
            elif not (entry := self._entries.get(error.finding.cause)) or not entry.stands:
                self.record(error.finding, 0 if entry else 1)
        for error in list(self._raised):
            self.settle(error)

    def unshown(self, *, notes: bool) -> Iterator[Finding]:
        """The findings whose verdict is in and that were not yet given out."""
        for entry in list(self._entries.values()):
            decided = entry.stands or not entry.in_flight
            if decided and not entry.shown and (notes or entry.verdict().severity != "note"):
                entry.shown = True
                yield entry.verdict()

    def _enter(self, finding: Finding, count: int) -> Entry:
        with self._lock:
            entry = self._entries.get(finding.cause)
            if entry is None or _RANK[finding.severity] > _RANK[entry.finding.severity]:
                entry = Entry(finding, entry.count if entry else 0)
                if len(self._entries) < MOST_FINDINGS or finding.severity == "error":
                    self._entries[finding.cause] = entry
                else:
                    self.overflowed = True
            entry.count += count
            return entry


def explained_error(finding: Finding, plain: Exception | None) -> SanitizerError:
    """The exception for a finding, which a traceback shows whole."""
    error = error_for(finding, plain)
    error.add_note("\n" + terminal.finding_text(finding).plain)
    return error


def _reword(error: SanitizerError, finding: Finding) -> None:
    error.finding = finding
    if error.__notes__:
        error.__notes__[:1] = explained_error(finding, None).__notes__


def sanitizer_errors(error: BaseException | None) -> list[SanitizerError]:
    """torchsan's errors among an exception, its causes and the members of its group."""
    found: dict[int, BaseException] = {}
    waiting = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in found:
            found[id(each)] = each
            waiting += [each.__cause__, each.__context__]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return [e for e in found.values() if isinstance(e, SanitizerError) and hasattr(e, "finding")]


def _only_handed_on(error: BaseException) -> bool:
    """A traceback starts at the frame that caught the exception."""
    if error.__traceback__ is None:
        return False
    if isinstance(error, IndexError) and places.without_own_frames(error.__traceback__) is None:
        return False  # No Python code caught it: it ended a `for` loop over `__getitem__`.
    catcher = error.__traceback__.tb_frame
    name = catcher.f_globals.get("__name__", "")
    return places.is_own(catcher.f_code.co_filename) or name.startswith(_COURIERS)
