"""The table of what must hold before a kernel may run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from torch import Tensor

from torchsan.core.fault import Fault


@dataclass
class Rule(ABC):
    """A condition on the values of one argument, the `subject`.

    On the CPU torchsan asks `holds`. On an accelerator it must not wait for the answer: it keeps
    the flag from `broken`, launches the kernel on `harmless`, and reads all flags together later.
    Until then it keeps a copy of the rule, so a rule holds no large tensor beside its subject.
    Under torch.compile `broken` and `harmless` are traced into the graph: they write nothing in place.
    """

    subject: Tensor

    @abstractmethod
    def broken(self) -> Tensor:
        """One bool on the subject's device, computed without a sync."""

    @abstractmethod
    def fault(self) -> Fault:
        """The details. Called only if the rule is broken."""

    def holds(self) -> bool:
        return not self.broken()

    def harmless(self) -> Tensor | None:
        """Without a sync: the subject's values if the rule holds, else some that the kernel takes.

        None if there are none. torchsan then waits for `holds` on every device. A rule that only
        warns gives the subject itself.
        """
        return None

    def limits(self) -> tuple[int, int, int | None] | None:
        """If that is all it asks: the least and the greatest element, and one more that is allowed.

        An accelerator then needs fewer launches than for `broken` and `harmless`.
        """
        return None

    def with_copy(self, copy: Tensor) -> Self:
        """The rule as it is kept until the read."""
        return replace(self, subject=copy)

    def cpu_raises(self) -> bool:
        """Whether the CPU kernel safely refuses this subject, so that it can be asked for its error."""
        return True


class IndexRule(Rule):
    """A rule whose subject holds positions in something of the size `bound`."""

    bound: int


Rules = Callable[..., Iterable[Rule]]
R = TypeVar("R", bound=Rules)


@dataclass(frozen=True)
class Precondition:
    rules: Rules
    layout: str = ""
    """The start of the kernel's dispatch key: `Sparse` for `SparseCPU` and `SparseCUDA`."""
    echo: bool = False
    """A backward op that meets its forward op's indices again. It needs them made harmless only."""


_TABLE: dict[Any, Precondition] = {}


def precondition(*ops: Any, layout: str = "", echo: bool = False) -> Callable[[R], R]:
    """File a function under op overloads, such as the default one and the one with `out`.

    It gets the op's arguments in the op's own order, less trailing defaults, and yields its rules.
    """

    def file(rules: R) -> R:
        for op in ops:
            if op in _TABLE:
                raise ValueError(f"{op} already has a precondition")
            _TABLE[op] = Precondition(rules, layout, echo)
        return rules

    return file


def table() -> Mapping[Any, Precondition]:
    """The preconditions of the families that have been imported."""
    return _TABLE
