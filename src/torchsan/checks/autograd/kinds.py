"""The ways in which a value is cut from its autograd graph."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from torchsan.core.fault import Fault
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site

MOST_CUTS = 4


class Kind(NamedTuple):
    words: str
    hint: str
    rank: int = 0
    """Of several cuts before one loss, the lowest is blamed. A target is often cut on purpose."""


_IN_TORCH = (
    "stay with tensors and torch's functions: `torch.stack(values)` for `torch.tensor(values)`, "
    "and no `.item()` or `.numpy()` on the way to the loss"
)

KINDS = {
    "detach": Kind(
        "a detached copy",
        "use the tensor itself: no `.detach()` or `torch.tensor(x)` on the way to the loss",
    ),
    "data": Kind("`.data`", "use the tensor itself, without `.data`"),
    "integer": Kind(
        "the integer or boolean result of `{op}`",
        "compute the loss from the scores: `softmax` in place of `argmax`, `sigmoid` in place of "
        "a threshold, and no cast to an integer",
    ),
    "flat": Kind(
        "`{op}`, whose gradient is 0 everywhere,",
        "pass the gradient straight through: `x + (x.{op}() - x).detach()`",
    ),
    "number": Kind("a conversion to Python numbers", _IN_TORCH),
    "numpy": Kind("a conversion to NumPy or a list", _IN_TORCH),
    "gradient": Kind(
        "`torch.autograd.grad` without `create_graph`", "pass `create_graph=True` to this call"
    ),
    "no_grad": Kind(
        "switching grad mode off here",
        "compute what the loss needs outside `no_grad` and `inference_mode`, or switch grad mode on "
        "again; gradients pass through a layer that is only frozen",
        1,
    ),
    "sample": Kind(
        "`sample`",
        "draw with `rsample`, through which gradients pass; for a discrete choice, which has none, "
        "use `F.gumbel_softmax(logits, hard=True)`",
    ),
    "function": Kind(
        "a custom function or checkpoint with no input that requires grad",
        "for a checkpoint, pass `use_reentrant=False`; for a function, give the weights to `apply`",
        1,
    ),
    "frozen": Kind(
        "freezing the weights here",
        "call `requires_grad_(True)` on the weights that should train; if the gradient is for an "
        "input, call `requires_grad_()` on it before the forward pass",
        2,
    ),
    "call": Kind(
        "an op or a frozen weight inside this call",
        "look for `.detach()`, `.data`, `no_grad` or `argmax` in it, and for `requires_grad = False`",
        2,
    ),
    "guess": Kind("a tensor that is made from Python or NumPy numbers", _IN_TORCH, 3),
}


class Cut(NamedTuple):
    kind: str
    site: Site
    op: str = ""
    source: Site | None = None
    """Where the tensor that was cut off was made."""
    weights: int = 0
    """During an inspection: a bit for each leaf that the gradient would have reached."""
    near: frozenset[int] = frozenset()
    """During an inspection: the nodes just before the cut."""
    step: int = -1

    @property
    def words(self) -> str:
        return KINDS[self.kind].words.format(op=self.op)

    @property
    def hint(self) -> str:
        if self.kind == "detach" and any(each.function == "state_dict" for each in self.site.stack):
            return "use `parameters()`, as `state_dict()` gives detached copies"
        if self.op == "multinomial":
            return (
                "draw with `F.gumbel_softmax(logits, hard=True)`, through which gradients pass, or "
                "weigh the choice's `log_prob` by its reward"
            )
        return KINDS[self.kind].hint.format(op=self.op)

    def blamed_for(self, fault: Fault, step: int | None = None) -> Draft:
        fault = dataclasses.replace(fault, details={"cut": self.kind, **fault.details})
        draft = Draft(fault, self.site, phase="forward", step=step)
        return draft.with_origin("the tensor was made at", self.source)


Marks = tuple[Cut, ...]


def merged(cuts: Iterable[Cut]) -> Marks:
    """One cut for each site, in the order of the operands."""
    found: dict[Site, Cut] = {}
    for cut in cuts:
        other = found.setdefault(cut.site, cut)
        if other.weights | cut.weights != other.weights or cut.step > other.step:
            weights, near = other.weights | cut.weights, other.near | cut.near
            found[cut.site] = cut._replace(
                weights=weights, near=near, step=max(cut.step, other.step)
            )
    return tuple(found.values())[:MOST_CUTS]
