"""Tags each value that is cut from an autograd graph, and the values that are computed from it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchsan._compat import autograd, dispatch, graphs
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import base_of, covers_storage, is_plain, tensors_in
from torchsan.checks.autograd import grad_mode
from torchsan.checks.autograd.kinds import Cut, Marks, merged
from torchsan.checks.autograd.reach import Reach
from torchsan.checks.autograd.round_trips import Read, RoundTrips
from torchsan.core import events, places
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site


def _computes(info: OpInfo) -> bool:
    is_own_rule = info.is_arrival or info.name == "_local_scalar_dense"
    return not (info.is_idle or info.is_foreach or info.takes_only_sizes or is_own_rule)


def _are_sizes(items: list[Any]) -> bool:
    return not items or type(items[0]) is int


def has_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Cuts:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._tag = monitor.tags.declare("cuts", travels=True)
        self.trips = RoundTrips(monitor)
        self.reach: Reach | None = None
        """Set during an inspection."""
        self.on_graph_op: Callable[[Call, list[Tensor]], None] | None = None
        """During an inspection, gets each op that makes a node, with its operands."""
        self._call_inputs: Any = None
        self._is_rerun = monitor.session.is_trial
        self._gradient: Cut | None = None
        self._last_in_model: dict[str, Marks] = {}
        monitor.share(grad_mode.patch)
        monitor.rules.after(_computes, self._computed, backward=False)
        monitor.rules.after(["detach"], self._detached, backward=False)
        monitor.rules.after(["_local_scalar_dense"], self._read_as_number)
        monitor.rules.after(["lift_fresh"], self._arrived)
        monitor.events.subscribe(events.ValueRead, self._read)
        monitor.events.subscribe(events.BackwardStarts, self._backward_starts)
        monitor.events.subscribe(events.BackwardEnded, self._backward_ended)
        if monitor.settings.level == "watch":
            monitor.events.subscribe(events.CallStarts, self._call_starts)
            monitor.events.subscribe(events.CallEnded, self._call_ended)

    def of(self, tensor: Tensor) -> Marks:
        """A detached tensor shares its storage with the original, which is not cut."""
        base = base_of(tensor)
        if tensor.requires_grad and (base.grad_fn is not None or isinstance(base, Parameter)):
            return ()
        return self._tag.get(tensor) or ()

    def behind(self, loss: Tensor) -> Marks:
        """In a rerun, the cuts inside the calls that `watch` did not see into take their place."""
        inner = self._last_in_model
        return merged(
            each
            for cut in self.of(loss)
            for each in (inner.get(cut.op, (cut,)) if cut.kind == "call" else (cut,))
        )

    def cut(self, kind: str, site: Site, tensors: Sequence[Tensor], op: str = "") -> Cut:
        monitor = self._monitor
        origin = monitor.origins.of(tensors[0]) if tensors and not tensors[0].is_leaf else None
        cut = Cut(kind, site, op, origin and origin.site, step=monitor.session.step)
        if self.reach is None:
            return cut
        return cut._replace(weights=self.reach.weights(tensors), near=self.reach.near(tensors))

    def frozen(self, weight: Tensor) -> None:
        monitor = self._monitor
        # A GAN freezes one of its networks in each step, which `watch` need not note again.
        if monitor.sees_ops or not monitor.session.step or not self._tag.get(weight):
            self._tag.set(weight, (Cut("frozen", monitor.sites.live()),))

    def _computed(self, call: Call) -> None:
        site, results = call.site, call.results
        if site is None or (results and self.reach is None and self._is_simple(call, results)):
            return
        if not self._monitor.thread.in_optimizer:
            self._follow(call, site)

    def _is_simple(self, call: Call, results: Sequence[Tensor]) -> bool:
        """Deal with nearly every op: one that stays in its graph, or hands on one operand's cuts."""
        attribute, found = self._tag.attribute, None
        for operand in call.args:
            if getattr(operand, "requires_grad", False):
                if torch.is_grad_enabled():
                    return results[0].is_floating_point() and results[-1].is_floating_point()
                found = grad_mode.switched_off.cuts
                if not found:
                    return False
                break
        else:
            for operand in call.args:
                if is_plain(operand):
                    marks = getattr(operand.untyped_storage(), attribute, None)
                    if not marks or marks is found:
                        continue
                    if not found or (len(found) == 1 and found[0] in marks):
                        found = marks
                    elif len(marks) > 1 or marks[0] not in found:
                        return False
                elif isinstance(operand, Tensor) or (
                    type(operand) is list and not _are_sizes(operand)
                ):
                    return False
        if call.info.written:
            return False
        for result in results if found else ():
            setattr(result.untyped_storage(), attribute, found)
        return not self._is_rerun

    def _follow(self, call: Call, site: Site) -> None:
        operands = list(tensors_in(call.args))
        results = list(tensors_in(call.result)) if call.values is None else [call.values]
        if call.info.name == "copy" and covers_storage(operands[0]):
            del operands[0]
            self._tag.drop(results[0])
        live = [each for each in operands if each.requires_grad]
        cuts = [cut for each in operands if not each.requires_grad for cut in self.of(each)]
        if not torch.is_grad_enabled():
            results = [each for each in results if not isinstance(each, Parameter)]
            if live or self.reach is not None:
                cuts = self._without_grad(site, live, operands) + cuts
        elif live:
            discrete = [each for each in results if not has_gradient(each)]
            if len(discrete) < len(results) and self.on_graph_op is not None:
                self.on_graph_op(call, operands)
                if self.reach is not None and call.values is not None and call.values.numel() == 1:
                    self.trips.note_scalar(call.values, site, self.reach.weights(live))
            results = discrete
            if discrete:
                name = call.info.name.replace("_to_copy", "to")
                cuts.insert(0, self.cut("integer", site, live, name))
        if cuts:
            self._mark(results, merged(cuts) if len(cuts) > 1 else tuple(cuts), site)

    def _mark(self, tensors: Iterable[Tensor], marks: Marks, site: Site) -> None:
        for tensor in tensors:
            self._tag.set(tensor, marks)
            if self._is_rerun and site.modules:
                self._last_in_model[type(site.modules[-1]).__name__] = marks

    def _without_grad(self, site: Site, live: list[Tensor], operands: list[Tensor]) -> list[Cut]:
        kind, switch = (
            "no_grad" if site.outside_function is site else "function",
            site.outside_function,
        )
        if known := grad_mode.switched_off.cuts:
            kind, switch = known[0][:2]
        if self.reach is None:
            return [Cut(kind, switch)]
        bases = map(base_of, operands)
        if any(isinstance(base, Parameter) and not base.requires_grad for base in bases):
            self.reach.with_frozen_weights.add(switch)
        return [self.cut(kind, switch, live)] if live else []

    def _detached(self, call: Call) -> None:
        tensor = call.args[0]
        if tensor.requires_grad and (kind := graphs.spelling_of_detach(places.is_own)):
            if autograd.in_backward() or self._monitor.thread.in_optimizer:
                return
            site = self._monitor.sites.live()
            self._mark([tensor], (self.cut(kind, site, [tensor]),), site)

    def _read_as_number(self, call: Call) -> None:
        if call.site is not None and isinstance(call.result, int | float):
            self._note_read(call.args[0], "number", call.result, call.site)

    def _read(self, event: events.ValueRead) -> None:
        if event.to != "terminal" and event.to != "file" and event.tensor.dim():
            self._note_read(event.tensor, "numpy", None, None)

    def _note_read(self, tensor: Tensor, kind: str, value: float | None, site: Site | None) -> None:
        cuts, node = self.of(tensor), None
        if not (cuts or tensor.requires_grad):
            return
        site = site or self._monitor.sites.live()
        if not cuts:
            cuts = (self.cut(kind, site, [tensor]),)
            if self.reach is not None and (made_by := autograd.node_behind(tensor)):
                node = autograd.sequence_number(made_by)
        elif cuts[0].kind == "detach" and cuts[0].site.line == site.line:
            cuts = (cuts[0]._replace(kind=kind), *cuts[1:])
        self.trips.note_read(Read(value, site, cuts, node))

    def _arrived(self, call: Call) -> None:
        tensor, site = call.result, call.site
        if site is None or self._monitor.thread.in_optimizer or not tensor.is_floating_point():
            return
        if cuts := self.trips.cuts_of(tensor, site):
            self._mark([tensor], cuts, site)

    def _backward_starts(self, event: events.BackwardStarts) -> None:
        if not event.into_grad:
            self._gradient = self.cut("gradient", self._monitor.sites.live(), event.roots)

    def _backward_ended(self, event: events.BackwardEnded) -> None:
        if self._gradient is None:
            self.trips.start_anew()
            return
        marks, self._gradient = (self._gradient,), None
        with self._monitor.checking():
            for gradient in tensors_in(event.gradients):
                if not gradient.requires_grad:
                    self._tag.set(gradient, marks)

    def end_inspection(self) -> None:
        self.reach = self.on_graph_op = None
        self.trips.forget_scalars()

    def _call_starts(self, event: events.CallStarts) -> None:
        self._call_inputs = None if event.is_backward else event

    def _call_ended(self, event: events.CallEnded) -> None:
        call, self._call_inputs = self._call_inputs, None
        if call is None or self._monitor.sees_ops:
            return
        with dispatch.without_torch_function(), dispatch.without_modes():
            if getattr(event.result, "requires_grad", False):
                return
            results = [each for each in tensors_in(event.result) if not each.requires_grad]
            if not results:
                return
            if not (marks := () if torch.is_grad_enabled() else grad_mode.switched_off.cuts):
                tensors = tensors_in([results, call.args, call.kwargs])
                own = Cut("call", self._monitor.sites.live(), type(call.function).__name__)
                marks = merged([*(cut for each in tensors for cut in self.of(each)), own])
            for result in results:
                self._tag.set(result, marks)
