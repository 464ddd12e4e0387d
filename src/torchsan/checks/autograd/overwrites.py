"""The write behind "modified by an inplace operation", and the op that had saved the tensor."""

import functools
import re
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import autograd, dispatch, graphs
from torchsan._compat.ops import OpInfo, op_info
from torchsan.checks.autograd.passes import Passes
from torchsan.checks.autograd.verdict import Verdict, failed_at
from torchsan.core import events, optimizers, places
from torchsan.core.fault import Context, Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site

CODE = "saved-tensor-overwritten"
KEPT_WRITES = 64
"""Of each storage; and of so many storages, the writes can be found without the tensor."""
FIRST_STEPS = 4
"""After these, `watch` takes it that an optimizer steps at the same line."""

_FIGURES = re.compile(
    r"\[(?P<shape>[\d, ]*)\]\].* version (?P<now>\d+); expected version (?P<saved>\d+)"
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_ASSIGNMENTS = ("copy", "index_put", "_index_put_impl", "fill", "zero", "set", "resize")


class Write(NamedTuple):
    site: Site
    info: OpInfo


Writes = dict[int, Write]
"""A storage's latest writes, by the version that each found."""


class Overwrites:
    def __init__(self, monitor: Monitor, passes: Passes) -> None:
        self._monitor = monitor
        self._passes = passes
        self._tag = monitor.tags.declare("writes")
        self._recent: deque[Writes] = deque(maxlen=KEPT_WRITES)
        self._updates: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        monitor.rules.after(lambda info: info.written, self._written)
        monitor.events.subscribe(events.UpdateEnded, self._updated)

    def _written(self, call: Call) -> None:
        if self._monitor.thread.in_optimizer or (call.site is None and autograd.in_backward()):
            return
        write = Write(call.site or self._monitor.sites.live(), call.info)
        for tensor in call.info.written_tensors(call.bound):
            # Autograd moves the version after the op has returned, but for a foreach op.
            if (version := dispatch.version(tensor)) is None:
                continue
            if (writes := self._tag.get(tensor)) is None:
                self._tag.set(tensor, writes := {})
                self._recent.append(writes)
            writes[version - call.info.is_foreach] = write
            if len(writes) > KEPT_WRITES:
                del writes[next(iter(writes))]

    def _updated(self, event: events.UpdateEnded) -> None:
        monitor = self._monitor
        if (
            monitor.sees_ops
            or monitor.session.step < FIRST_STEPS
            or event.optimizer not in self._updates
        ):
            self._updates[event.optimizer] = monitor.sites.live(3)

    def explain(self, text: str, roots: list[Tensor]) -> Verdict | None:
        if (figures := _FIGURES.search(text)) is None:
            return None
        now, then = int(figures["now"]), int(figures["saved"])
        shape = [int(size) for size in re.findall(r"\d+", figures["shape"])]
        node, saved = _refused(text, roots, shape, now)
        here = self._passes.latest[-1].site
        maker = self._passes.maker_of(node) if node else None
        remarks = [failed_at(here)]
        thing = f"a tensor of shape {shape}"
        if saved is not None:
            role = "result" if saved.name.startswith(("result", "output")) else "input"
            thing = f"the {role} of `{graphs.op_of(node)}` (shape {shape})"
        write = self._write(saved, then, now)
        update = self._update_of(saved.tensor) if saved and not write else None
        if saved and not (write or update) and now == then + 1:
            write = self._last_write(saved.tensor)
        if write is not None:
            name = dispatch.schema(write.info.op).name.partition("::")[2]
            writer = "an assignment" if write.info.name in _ASSIGNMENTS[:3] else f"`{name}`"
            site, message = write.site, f"{writer} overwrote {thing}, which the backward pass needs"
            hint: Any = functools.partial(_hint, write.info)
        elif update is not None:
            site, hint = update, self._hint_for_update(node)
            message = (
                f"an optimizer step changed a weight (shape {shape}) that a backward pass needs"
            )
        else:
            site, hint = here, "make the in-place op write to a copy: `x = x + y` for `x += y`"
            message = f"an op that was not seen overwrote {thing}, which the backward pass needs"
            remarks.pop()
        fault = Fault(
            CODE,
            message,
            hint,
            label=f"it was saved at version {then}, and is at version {now}",
            details={"shape": shape, "version": now, "saved_version": then},
            remarks=tuple(remarks),
        )
        draft = Draft(
            fault,
            site,
            op=write and write.info.op,
            phase="forward" if write else "optimizer" if update else "backward",
        )
        if maker is not None:
            saver = f"`{graphs.op_of(node)}` saved it" + " inside the call" * (not maker.is_exact)
            draft = draft.with_origin(f"{saver} at", maker.site)
        return Verdict(draft, bool(write or update))

    def _write(self, saved: graphs.Saved | None, then: int, now: int) -> Write | None:
        if saved is not None:
            return (self._tag.get(saved.tensor) or {}).get(then)
        # The node of a write to a view does not show what it has saved.
        fitting = [each[then] for each in self._recent if then in each and max(each) == now - 1]
        return fitting[-1] if len({write.site.line for write in fitting}) == 1 else None

    def _last_write(self, tensor: Tensor) -> Write | None:
        """Of an earlier cell of a notebook, from which only the origins are kept."""
        origin = self._monitor.origins.of(tensor)
        if origin is None or not self._monitor.origins.tag.is_inherited:
            return None
        info = op_info(functools.reduce(getattr, origin.op.split("."), torch.ops))
        return Write(origin.site, info) if info.written else None

    def _update_of(self, tensor: Tensor) -> Site | None:
        values = dispatch.stored_values(tensor)
        for optimizer, site in list(self._updates.items()) if values is not None else ():
            for weight in map(dispatch.stored_values, optimizers.parameters(optimizer)):
                if weight is not None and weight.untyped_storage() is values.untyped_storage():  # type: ignore[union-attr]
                    return site
        return None

    def _hint_for_update(self, node: Any) -> str:
        *earlier, this = self._passes.latest
        number = autograd.sequence_number(node)
        if any(each.site is this.site and each.next_node > number for each in earlier):
            return (
                "the loss depends on the graph of an earlier step: `detach()` the tensor that is "
                "kept between steps or compute it in each, and drop `retain_graph=True`"
            )
        return (
            "run the forward pass of the second loss after this step, or call `backward` on both "
            "losses before either optimizer steps"
        )


def _refused(
    text: str, roots: list[Tensor], shape: list[int], version: int
) -> tuple[Any, graphs.Saved | None]:
    """The node that raised, and its tensor. The engine runs the latest node first."""
    nodes = graphs.behind(roots)
    for node in sorted(nodes, key=autograd.sequence_number, reverse=True):
        for saved in graphs.saved_by(node):
            fits = dispatch.version(saved.tensor) == version and not saved.tensor.is_nested
            fits = fits and list(saved.tensor.shape) == shape
            if fits and graphs.refusal_of(node).partition("Hint")[0] == text.partition("Hint")[0]:
                return node, saved
    return None, None


def _hint(info: OpInfo, context: Context) -> str:
    if getattr(context.module, "inplace", False) is True:
        return f"build this `{type(context.module).__name__}` with `inplace=False`"
    if any(places.is_functional(place.file) for place in context.stack):
        return "leave out `inplace=True`"
    if sign := _OPERATORS.get(info.name):
        return (
            f"make a new tensor: `a = a {sign} b` in place of `a {sign}= b` or `a.{info.name}_(b)`. "
            "For a part of a tensor, `a = a.clone()` first"
        )
    if info.name in _ASSIGNMENTS or info.outs or info.is_random:
        return (
            "write to a copy, with `a = a.clone()` just before this line, or write after `backward`"
        )
    return f"make a new tensor: `a = a.{info.name}(...)` in place of `a.{info.name}_(...)`"
