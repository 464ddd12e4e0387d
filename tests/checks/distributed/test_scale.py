"""Many ranks in one process: real watchdogs on a real store, with states made up for them."""

import types
from collections import Counter

import pytest
import torch.distributed as dist

from torchsan.checks.distributed import channel, records
from torchsan.checks.distributed.records import Collective, State
from torchsan.checks.distributed.watchdog import Watchdog
from torchsan.render import terminal

SCREEN = 24


class SimulatedRank:
    """Is both the store that its watchdog talks to, and the process that it may stop."""

    def __init__(self, store, state, size):
        self.store, self.state = store, state
        self.traffic, self.findings, self.stopped = Counter(), [], False
        self.watchdog = Watchdog(channel.Channel(self, "job", 0), size, 60, self)

    def __getattr__(self, name):
        request = getattr(self.store, name)

        def counted(*args):
            answer = request(*args)
            self.traffic.update(requests=1, bytes=size_of([args, answer]))
            return answer

        return counted

    def on_this_machine(self):
        return {}

    def ignores(self, hang):
        return False

    def note(self, finding):
        self.findings.append(finding)

    def stop(self, finding, *, is_own):
        self.findings += [finding] * is_own
        self.stopped = True


def size_of(value):
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | bytes) else 1


def state(rank, size, op, line):
    def call(number, op, line):
        payload = (None, None, None) if op == "barrier" else ([64], "float32", 64)
        frames = [["train.py", line, "main", f"    dist.{op}(...)"]]
        return Collective("0", records.pack(range(size)), number, op, *payload, frames=frames)

    recent = [call(number, "all_reduce", 10) for number in range(1, 5)]
    recent += [call(5, op, line)] if op else []
    waits, here = [recent[-1].key] * bool(op), [["train.py", line, "main", "    save()"]]
    return State(rank, {"0": len(recent)}, recent, waits, blocked=bool(op), frames=here)


@pytest.fixture
def simulate(monkeypatch):
    def simulate(size, doing, seconds):
        store = dist.HashStore()
        ranks = [SimulatedRank(store, state(r, size, *doing(r)), size) for r in range(size)]
        for second in seconds:
            monkeypatch.setattr(channel, "time", types.SimpleNamespace(time=float(second).__abs__))
            for rank in ranks:
                if not rank.stopped:
                    rank.watchdog.turn(rank.state, second)
        return ranks

    return simulate


@pytest.mark.parametrize("many", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_one_odd_rank_costs_each_other_rank_the_same_at_any_size(simulate, many):
    most = {}
    for size in (8, many):
        ranks = simulate(size, lambda r: ("broadcast", 30) if r == 5 else ("barrier", 40), range(6))
        assert all(rank.stopped for rank in ranks)
        [(writer, [finding])] = [(rank, rank.findings) for rank in ranks if rank.findings]
        assert (finding.rank, finding.location.line, finding.origin.line) == (5, 30, 40)
        assert len(terminal.finding_text(finding).plain.splitlines()) <= SCREEN
        others = [rank.traffic for rank in ranks if rank is not writer]
        most[size] = {name: max(each[name] for each in others) for name in ("requests", "bytes")}
        print(size, most[size], writer.traffic)
    assert most[many]["requests"] <= most[8]["requests"]
    assert most[many]["bytes"] <= 1.1 * most[8]["bytes"]  # The numbers have more digits.


@pytest.mark.slow
def test_ranks_at_a_hundred_places_still_fit_one_screen(simulate):
    ranks = simulate(1024, lambda r: ("barrier" if r % 2 else "broadcast", r % 100 + 1), range(6))
    [finding] = [finding for rank in ranks for finding in rank.findings]
    lines = terminal.finding_text(finding).plain.splitlines()
    assert len(lines) <= SCREEN, "\n".join(lines)
    assert len(finding.details["ranks"]) <= 8


def test_a_slow_rank_gives_one_note_and_stops_nobody(simulate):
    ranks = simulate(16, lambda r: (None, 20) if r == 7 else ("barrier", 40), range(54, 66))
    [note] = [finding for rank in ranks for finding in rank.findings]
    assert (note.severity, note.origin.line) == ("note", 20)
    assert note.message.endswith("in `barrier` for rank 7")
    assert not any(rank.stopped for rank in ranks)


@pytest.mark.parametrize("late", range(4))
def test_a_mismatch_is_reported_while_another_rank_is_not_there_yet(simulate, late):
    odd = (late + 2) % 4
    doing = {late: (None, 20), odd: ("broadcast", 30)}
    ranks = simulate(4, lambda r: doing.get(r, ("barrier", 40)), range(12))
    [finding] = [finding for rank in ranks for finding in rank.findings]
    assert (finding.code, finding.rank) == ("collective-mismatch", odd)
    assert (finding.location.line, finding.origin.line) == (30, 40)
