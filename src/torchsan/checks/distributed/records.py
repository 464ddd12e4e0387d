"""What the ranks tell each other: their collectives, and where they are. Plain data, as JSON."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchsan.findings import Place

PAIRED = ("send", "recv")
NEW_GROUP = "new_group"
"""Its calls are numbered like the collectives of a group of that name."""

Frames = Sequence[Sequence[Any]]
"""The fields of each `Place`, from the blamed line outwards."""
Ending = Literal["ended", "failed", "followed", "killed"]
"""`failed` is by an exception of its own, and `followed` by one that another rank's end caused."""


class Collective(NamedTuple):
    group: str
    """Within it the ranks number their calls alike. A sender and its receiver are a group too."""
    members: str
    """As `pack` spells them."""
    number: int
    op: str
    shape: Sequence[int] | None = None
    dtype: str | None = None
    size: int | None = None
    """How many elements every rank must have, if that is known."""
    peer: int | None = None
    """The root, or the other end."""
    issuer: str = "program"
    tracked: bool = True
    """Whether its end can be seen. On an accelerator that would take a call to the device."""
    step: int = 0
    batches: int = 0
    frames: Frames = ()
    silenced: Sequence[str] = ()

    @property
    def key(self) -> tuple[str, int]:
        return self.group, self.number

    @property
    def ranks(self) -> Sequence[int]:
        return unpack(self.members)

    def differs(self, other: "Collective") -> bool:
        """Whether the two cannot be parts of one collective."""
        if self.op in PAIRED:
            sent, room = (self, other) if self.op == "send" else (other, self)
            return (sent.size or 0) > (room.size or 0)
        if self.op == NEW_GROUP:
            return self.members != other.members
        if self.op != other.op:
            # NCCL's barrier is an all-reduce of one element, and passes for one.
            ops = {(each.op, each.size) for each in (self, other)}
            return self.tracked or ops != {("barrier", None), ("all_reduce", 1)}
        sized = self.size is not None and other.size is not None
        return (self.dtype, self.peer) != (other.dtype, other.peer) or (
            sized and self.size != other.size
        )


@dataclass(frozen=True)
class State:
    """One rank at one moment. Its counts only grow, so an old state is still true of the past."""

    rank: int
    counts: dict[str, int] = field(default_factory=dict)
    """How many collectives it has entered in each group."""
    recent: Sequence[Collective] = ()
    """Oldest first."""
    waits: Sequence[tuple[str, int]] = ()
    """The keys of those that had not ended while it stood still."""
    blocked: bool = False
    """It was inside the call of the last of `waits`, and had no other thread that may communicate."""
    counts_pairs: bool = True
    """False once its sends and receives can no longer be matched with those of their peers."""
    counts_all: bool = True
    """False if `counts` may lack a group that it has used."""
    frames: Frames = ()
    step: int = 0
    batches: int = 0
    ending: Ending | None = None
    cause: str | None = None
    """The exception or the signal that ended it."""
    answers: str | None = None
    """The last request for states that it has seen."""

    @functools.cached_property
    def entered(self) -> dict[tuple[str, int], Collective]:
        return {each.key: each for each in self.recent}

    @property
    def waiting_in(self) -> list[Collective]:
        return [self.entered[key] for key in self.waits]

    @property
    def collectives(self) -> list[Collective]:
        """Without `new_group`, which a rank also calls for groups that it is not in."""
        return [each for each in self.recent if each.op != NEW_GROUP]

    def is_behind(self, collective: Collective) -> bool:
        """Whether it is known not to have entered the collective."""
        if collective.op in PAIRED and not self.counts_pairs:
            return False
        count = self.counts.get(collective.group, 0 if self.counts_all else collective.number)
        return count < collective.number

    def to_data(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "State":
        recent = [Collective(*fields) for fields in data["recent"]]
        return cls(**{**data, "recent": recent, "waits": list(map(tuple, data["waits"]))})


def places_of(frames: Frames) -> list[Place]:
    return [Place(*fields) for fields in frames]


def pack(ranks: Iterable[int]) -> str:
    """A group's ranks in a few characters, if they are evenly spaced."""
    ranks = sorted(ranks)
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    if list(spaced) == ranks:
        return f"{spaced.start}:{spaced.stop}:{spaced.step}"
    return ",".join(map(str, ranks))


@functools.lru_cache(maxsize=256)
def unpack(members: str) -> Sequence[int]:
    if ":" in members:
        return range(*map(int, members.split(":")))
    return tuple(map(int, members.split(",")))


def next_after(rank: int, members: Sequence[int]) -> int:
    """Each rank compares itself with this one alone, so its traffic is the same in any group."""
    return members[(members.index(rank) + 1) % len(members)]
