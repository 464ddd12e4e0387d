"""Shapes, steps and histories as a finding spells them."""

import re
from collections.abc import Sequence

from torchsan.checks.shape import tracing
from torchsan.checks.shape.failure import layer_at, layer_name
from torchsan.checks.shape.history import Step
from torchsan.findings import Remark
from torchsan.render.terminal import where

MOST_SHOWN = 6
_SPELLINGS = {
    "lift_fresh": "a list or a NumPy array",
    "set": "a file or another process",
    "_to_copy": "a cast",
    "addmm": "`linear`",
    "mm": "`matmul`",
    "bmm": "`matmul`",
    "slice": "a slice",
    "select": "indexing",
    "index": "indexing",
}


def shape(sizes: Sequence[int]) -> str:
    return str(tuple(sizes))


def maker(step: Step) -> str:
    """The layer or the function that made a step."""
    if step.site is not None and step.site.module and layer_at(step.site) is not None:
        return layer_name(*step.site.module)
    name = re.sub(r"^_unsafe_|^_|native_|_with_indices|_with_sizes", "", step.op)
    return _SPELLINGS.get(step.op, f"`{name}`")


def made_at(title: str, text: str, step: Step | None) -> tuple[Remark, ...]:
    """Where the user's line only calls a library, the library's line and module are named too."""
    if step is None or step.site is None or step.site.location is None:
        return ()
    site, inner = step.site, tracing.place_of(step.site)
    if inner is not None and inner.library and site.module:
        text += f" in {layer_name(*site.module)}, {where(inner)}, called"
    return (Remark(title, f"{text} at", site.location),)


def sizes(last: Step) -> tuple[Remark, ...]:
    """The last few shapes on the way to a tensor, the oldest first."""
    changes = [s for s, given in tracing.calls(last) if given is None or given.shape != s.shape]
    lines = [
        f"{shape(step.shape)} from {maker(step)} at {where(place)}"
        for step in changes
        if step.site and (place := tracing.place_of(step.site))
    ]
    if len(lines) > MOST_SHOWN:
        lines[MOST_SHOWN - 1 : -1] = ["..."]
    return (Remark("shapes", "\n".join(reversed(lines))),) if lines else ()
