"""Assertions that a program or a library leaves to the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan.checks.index.offence import Offence
from torchsan.core.fault import Fault
from torchsan.core.preconditions import Rule, precondition

aten = torch.ops.aten


@dataclass
class Asserted(Rule):
    text: str

    def broken(self) -> Tensor:
        return (self.subject == 0).any()

    def harmless(self) -> Tensor:
        return self.subject.masked_fill(self.subject == 0, 1)

    def fault(self) -> Fault:
        condition = self.subject.bool()
        return Fault(
            code="assertion-failed",
            message="an assertion on a tensor failed" + (f": {self.text}" if self.text else ""),
            hint="the condition given to `torch._assert_async` is false: if a library makes this "
            "check, the last frame of the stack shows what it requires of your input",
            details=Offence.of(condition, ~condition, None).details,
        )


@precondition(aten._assert_async.default, aten._assert_async.msg)
def asserted(condition: Tensor, text: str = "") -> Iterator[Rule]:
    if condition.numel() == 1:
        yield Asserted(condition, text)
