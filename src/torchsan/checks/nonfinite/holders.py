"""Names the parameters, buffers and gradients that a NaN or Inf has got into."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchsan._compat.modules import plain_path
from torchsan.checks.nonfinite.traces import Source
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.core.sites import Sites
from torchsan.findings import Remark


class Holder(NamedTuple):
    kind: Literal["parameter", "buffer", "gradient of"]
    name: str


def of(source: Source, sites: Sites, tracker: Tracker, with_gradients: bool) -> list[Holder]:
    """Parameters first, as they are the worst place for it."""
    found = []
    for holder, tensor in _named_tensors(sites, with_gradients):
        trace = None if is_lazy(tensor) else tracker.known(tensor)
        # A source may have been copied, but not its evidence.
        if trace and trace.source.evidence is source.evidence:
            found.append(holder)
    return list(dict.fromkeys(found))


def remark(holders: list[Holder]) -> Remark:
    (kind, name), *others = holders
    more = f", and {len(others):,} more of the model's tensors" if others else ""
    return Remark("it is in", f"the {kind} `{plain_path(name)}`{more}")


def _named_tensors(sites: Sites, with_gradients: bool) -> Iterator[tuple[Holder, Tensor]]:
    models = sites.models()
    parameters = [each for model in models for each in model.named_parameters()]
    yield from ((Holder("parameter", name), tensor) for name, tensor in parameters)
    for model in models:
        yield from ((Holder("buffer", name), tensor) for name, tensor in model.named_buffers())
    for name, tensor in parameters if with_gradients else ():
        if tensor.is_leaf and tensor.grad is not None:
            yield Holder("gradient of", name), tensor.grad
