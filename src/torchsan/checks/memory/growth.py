"""How much a holder has gained over the censuses in which it grew each time."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from torchsan.findings.words import size


class Moment(NamedTuple):
    turn: int
    passes: int
    """Backward passes."""
    step: int


@dataclass(frozen=True)
class Growth:
    kind: str
    """What is measured: the holder's `tensors`, the storages behind each `view`, or their `graph`."""
    first_size: int
    first: Moment
    size: int
    last: Moment
    node: int | None
    """The number of the graph's newest node."""
    censuses: int = 1

    def continued(self, size: int, now: Moment, node: int | None) -> "Growth":
        return dataclasses.replace(self, size=size, last=now, node=node, censuses=self.censuses + 1)

    @property
    def gain(self) -> int:
        return self.size - self.first_size

    @property
    def per_step(self) -> int:
        """In a loop without updates, for each pass through the model."""
        return self.gain // max(
            1, self.last.step - self.first.step or self.last.turn - self.first.turn
        )

    @property
    def rate(self) -> str:
        unit = "step" if self.last.step > self.first.step else "pass through the model"
        return f"{size(self.per_step)} with each {unit}"
