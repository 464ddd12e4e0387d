"""What each rank of a job says in a log, and which of them failed first."""

import re
import signal
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torchsan.findings import Remark
from torchsan.findings.words import counted, ranks_named
from torchsan.logs import tracebacks
from torchsan.logs.text import Window, line_start, rest_of_line
from torchsan.logs.tracebacks import EXCEPTION, Traceback
from torchsan.logs.wordings import Finder

MOST_PARTIES = 4
MOST_STUDIED = 64
"""Tracebacks in one window."""

_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout:\s+WorkNCCL\((?:SeqNum=(?P<number>\d{1,18}),\s+)?"
    r"OpType=(?P<op>\w{1,40})(?:,\s+NumelIn=(?P<size>\d{1,18}))?"
)
_GROUP = re.compile(r"\[PG (?:ID )?\d{1,9}(?: PG GUID (\w{1,40}))?[^][]{0,60}Rank \d{1,6}\]")
_ENQUEUED = re.compile(r"[Ll]ast enqueued\s+(?:NCCL\s+)?work: (-?\d{1,18})")
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,6})\]")
_FOLLOWS = re.compile(
    r"Connection (?:closed|reset) by peer|gloo/transport|Broken pipe|Socket Timeout|Watchdog caught"
    r"|remote process exit|communicator was aborted|ncclRemoteError|Failed to recv|SignalException"
    r"|ChildFailedError|CalledProcessError|Process(?:Exited|Raised)Exception|RendezvousClosed"
    r"|is setting up NCCL communicator|RendezvousConnectionError"
)
"""Errors that a rank or its launcher gets because another rank has gone."""
_EXITS = (
    r"Root Cause[^\n]{0,40}(?s:.{0,400}?)rank +: (?P<rank>\d{1,6})(?s:.{0,200}?)"
    r"exitcode +: (?P<status>-?\d{1,3})",
    r"failed \(exitcode: (?P<status>-?\d{1,3})\) local_rank: (?P<rank>\d{1,6})",
    r"process (?P<rank>\d{1,6}) terminated with signal (?P<status>SIG[A-Z]{2,6})",
)
"""The launcher's word on the first rank that ended. The first form has its global number."""
_SIGNALS = {6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV", signal.SIGTERM: "SIGTERM"}
"""By their numbers on Linux, whatever system reads the log."""
_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_UNEVEN = ("send", "recv", "all_to_all", "coalesced", "gather", "scatter")
"""Their ranks need not log the same op or size."""


class Timeout(NamedTuple):
    number: int | None
    op: str
    size: int | None


class Raised(NamedTuple):
    line: int
    quote: str
    traceback: Traceback


class Exit(NamedTuple):
    form: int
    line: int
    quote: str
    rank: int
    status: str


class Answer(NamedTuple):
    entry: str
    """Its name among the known messages."""
    values: dict[str, Any]
    line: int
    remarks: list[Remark]
    rank: int | None = None
    traceback: Traceback = Traceback()


class Ranks:
    def __init__(self) -> None:
        self._timeouts: dict[int, Timeout] = {}
        self._first_timeout: tuple[int, str] | None = None
        self._groups: set[str] = set()
        self._enqueued: dict[int, int] = {}
        self._raised: dict[int | None, Raised] = {}
        """Each rank's last exception of its own: an earlier one was caught, or is its cause."""
        self._followers: set[int] = set()
        self._exit: Exit | None = None
        self._launcher_failed = False

    def read(self, finder: Finder) -> None:
        window = finder.window
        if finder.has("NCCL"):
            self._read_watchdog(window)
        if finder.has("Error", "Exception"):
            self._read_exceptions(window)
        if finder.has("exitcode", "terminated"):
            for form, pattern in enumerate(_EXITS):
                for found in _own(window, re.compile(pattern)):
                    if self._exit is None or form < self._exit.form:
                        place = found.start("status")
                        quote = _line(window, place).strip()
                        facts = int(found["rank"]), found["status"]
                        self._exit = Exit(form, window.line_at(place), quote, *facts)

    def _read_watchdog(self, window: Window) -> None:
        for found in _own(window, _TIMEOUT):
            number, size = (found[name] and int(found[name]) for name in ("number", "size"))
            op = found["op"].lower().strip("_").removesuffix("_base")
            rank = _rank_at(window, found.start()) or 0
            self._timeouts.setdefault(rank, Timeout(number, _OPS.get(op, op), size))  # type: ignore[arg-type]
            if self._first_timeout is None:
                quote = rest_of_line(window.text, found.start(), 300).strip()
                self._first_timeout = window.line_at(found.start()), quote
        for found in _own(window, _ENQUEUED):
            if group := _GROUP.search(_line(window, found.start())):
                self._groups.add(group[1] or group[0].partition("Rank")[0])
            if (speaker := _rank_at(window, found.start())) is not None:
                self._enqueued.setdefault(speaker, int(found[1]))

    def _read_exceptions(self, window: Window) -> None:
        latest: dict[int | None, int] = {}
        for found in _own(window, EXCEPTION):
            rank = _rank_at(window, found.start())
            if _FOLLOWS.search(window.text[found.start() : found.start() + 300].partition("\n")[0]):
                self._followers.update([] if rank is None else [rank])
            else:
                latest[rank] = found.end()
        self._launcher_failed |= "ChildFailedError" in window.text
        for rank, position in list(latest.items())[:MOST_STUDIED]:
            traceback = tracebacks.leading_to(window.text, position)
            if traceback.frames:
                start = line_start(window.text, position, 160)
                heading = EXCEPTION.search(window.text, start)
                quote = rest_of_line(window.text, heading.start() if heading else start, 300)
                self._raised[rank] = Raised(window.line_at(position), quote.strip(), traceback)

    def answer(self) -> Answer | None:
        """The first real failure, if the log is that of a job which failed."""
        if not (self._timeouts or self._exit or self._launcher_failed):
            return None
        # A rank that went on to wait for the others had got over its exception.
        waited = {*self._timeouts, *self._followers}
        raised = {rank: each for rank, each in self._raised.items() if rank not in waited}
        if self._timeouts or len(raised) > 1:
            raised.pop(None, None)
        first = self._exit
        if first and not first.status.isdecimal() and first.rank not in {*waited, *raised}:
            return self._ended(first)
        if raised:
            rank = min(raised, key=lambda each: raised[each].line)
            return self._failed(rank, raised)
        if self._first_timeout is not None:
            return self._timed_out(*self._first_timeout)
        if first is not None and first.rank not in waited:
            return self._ended(first)
        return Answer("launcher-only", {}, first.line, [_quoted(first)]) if first else None

    def _aftermath(self, rank: int | None) -> list[Remark]:
        others = {*self._timeouts, *self._followers} - {rank}
        parts = [f"the errors of {ranks_named(others)}"] if others else []
        parts += ["the launcher's `ChildFailedError`"] * self._launcher_failed
        return [Remark("aftermath", f"{' and '.join(parts)} came only from this")] if parts else []

    def _failed(self, rank: int | None, raised: dict[int | None, Raised]) -> Answer:
        line, quote, traceback = raised[rank]
        remarks = [Remark(f"log line {line}", quote)]
        if others := [each for each in raised if each is not None and each != rank]:
            remarks.append(Remark("also", f"{ranks_named(others)} raised an exception after it"))
        if rank is None and self._exit is not None:
            rank = self._exit.rank
        values = {"who": "a rank" if rank is None else f"rank {rank}", "error": quote}
        return Answer("rank-raised", values, line, remarks + self._aftermath(rank), rank, traceback)

    def _ended(self, first: Exit) -> Answer:
        how = f"exit status {first.status}" if first.status.isdecimal() else first.status
        if first.status.startswith("-"):
            how = _SIGNALS.get(-int(first.status), f"signal {first.status[1:]}")
        entry = {"SIGKILL": "rank-killed", "SIGTERM": "rank-killed"}.get(how, "rank-crashed")
        entry = "rank-exited" if first.status.isdecimal() else entry
        remarks = [_quoted(first), *self._aftermath(first.rank)]
        return Answer(entry, {"rank": first.rank, "how": how}, first.line, remarks, first.rank)

    def _timed_out(self, line: int, quote: str) -> Answer:
        by_call = defaultdict(list)
        for rank, timeout in sorted(self._timeouts.items()):
            by_call[timeout].append(rank)
        parties = sorted(by_call.items(), key=lambda party: (len(party[1]), party[1]))
        remarks = [Remark(f"log line {line}", quote)]
        remarks += [Remark(ranks_named(r), _waited(each)) for each, r in parties[:MOST_PARTIES]]
        (mine, few), (theirs, many) = parties[0], parties[-1]
        values = {"who": ranks_named(few), "call": _call(mine), "number": mine.number}
        values = {name: value for name, value in values.items() if value is not None}
        if len(self._groups) <= 1 and _differ(mine, theirs):
            values |= {"others": ranks_named(many), "other_call": _call(theirs)}
            return Answer("watchdog-mismatch", values, line, remarks, few[0])
        highest = max(*self._timeouts, *self._enqueued, 0)
        silent = [rank for rank in range(highest + 1) if rank not in self._timeouts]
        first = min(each.number or 0 for each in by_call)
        behind = [rank for rank in silent if self._enqueued.get(rank, first) < first]
        if behind:
            remarks.append(Remark(ranks_named(behind), "had not made this collective"))
        elif silent:
            words = "no timeout in this log: the first place to look, if the log is whole"
            remarks.append(Remark(ranks_named(silent), words))
        values |= {"who": ranks_named(many), "call": _call(theirs)}
        values |= {"absent": ranks_named(behind)} if behind else {}
        return Answer("watchdog", values, line, remarks, behind[0] if behind else None)


def _own(window: Window, pattern: re.Pattern[str]) -> Iterable[re.Match[str]]:
    return (f for f in pattern.finditer(window.text, window.start) if f.start() < window.end)


def _line(window: Window, position: int) -> str:
    return rest_of_line(window.text, line_start(window.text, position, 400), 400)


def _rank_at(window: Window, position: int) -> int | None:
    """NCCL's own `[Rank 1]` counts within a group, so Python's prefix comes first."""
    before = window.text[line_start(window.text, position, 400) : position]
    if found := _GLOBAL_RANK.findall(before):
        return int(found[-1])
    in_group = re.findall(r"Rank (\d{1,6})\]", before)
    return int(in_group[-1]) if in_group else tracebacks.rank_of(before)


def _quoted(first: Exit) -> Remark:
    return Remark(f"log line {first.line}", first.quote)


def _differ(one: Timeout, other: Timeout) -> bool:
    is_same_call = one.number is not None and one.number == other.number
    return is_same_call and one != other and not {one.op, other.op} <= set(_UNEVEN)


def _call(timeout: Timeout) -> str:
    size = "" if timeout.size is None else f" of {counted(timeout.size, 'element')}"
    return f"`{timeout.op}`{size}"


def _waited(timeout: Timeout) -> str:
    number = "" if timeout.number is None else f"collective {timeout.number}, "
    is_tiny = (timeout.op, timeout.size) == ("all_reduce", 1)
    return f"timed out in {number}{_call(timeout)}" + ": a barrier, or one number" * is_tiny
