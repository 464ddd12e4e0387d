"""Names the parameters, buffers and gradients that a NaN or Inf has got into."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchsan._compat.modules import plain_path
from torchsan.checks.nonfinite.source import Birth
from torchsan.findings import Remark

if TYPE_CHECKING:
    from torchsan.core.monitor import Monitor


class Holder(NamedTuple):
    kind: Literal["parameter", "buffer", "gradient of"]
    name: str


def of(birth: Birth, monitor: Monitor) -> list[Holder]:
    """Parameters first, as they are the worst place for it."""
    found = []
    for holder, tensor in _named_tensors(monitor):
        cell = None if is_lazy(tensor) else monitor.trails.cell(tensor)
        # A birth may have been copied, but not its evidence.
        if cell and cell.trail and cell.trail.birth.evidence is birth.evidence:
            found.append(holder)
    return list(dict.fromkeys(found))


def remark(holders: list[Holder]) -> Remark:
    (kind, name), *others = holders
    more = f", and {len(others):,} more of the model's tensors" if others else ""
    return Remark("it is in", f"the {kind} `{plain_path(name)}`{more}")


def _named_tensors(monitor: Monitor) -> Iterator[tuple[Holder, Tensor]]:
    models = monitor.sites.models()
    parameters = [each for model in models for each in model.named_parameters()]
    yield from ((Holder("parameter", name), tensor) for name, tensor in parameters)
    for model in models:
        yield from ((Holder("buffer", name), tensor) for name, tensor in model.named_buffers())
    for name, tensor in parameters:
        if tensor.is_leaf and tensor.grad is not None:
            yield Holder("gradient of", name), tensor.grad
