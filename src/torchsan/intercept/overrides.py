"""Checks preconditions in front of the kernels themselves: at both levels, and in every thread."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch, profiler
from torchsan._compat.ops import op_info
from torchsan._compat.tensors import tensors_in, unexpanded
from torchsan.core import origins, preconditions
from torchsan.core.batches import rows_of
from torchsan.core.events import PreconditionBroken, PreconditionChecked
from torchsan.core.ignoring import EVERY_CODE
from torchsan.core.monitor import Monitor, active
from torchsan.core.oplog import OpLog
from torchsan.core.patches import Installer
from torchsan.core.preconditions import Precondition, Rule
from torchsan.core.rules import Call, Kernel
from torchsan.core.sites import Site
from torchsan.findings import Phase, SanitizerError, catalogue

CHECKED = "indexing op"
REFUSING_ON_CPU = (
    *("aten.embedding.default", "aten.nll_loss_forward.default", "aten.index.Tensor"),
    *("aten.gather.default", "aten.index_select.default"),
)
"""These are common, write to no operand, and test every index: `watch` waits for them to refuse."""


def install(monitor: Monitor) -> None:
    # By module, as a family that is imported later files more while these are still in place.
    for module in dict.fromkeys(each.rules.__module__ for each in preconditions.table().values()):
        monitor.share(_installer(module))


@functools.cache
def _installer(module: str) -> Installer:
    return functools.partial(_override_kernels, module)


def _override_kernels(module: str, undo: ExitStack) -> None:
    override = undo.enter_context(dispatch.kernel_overrides())
    backends = dispatch.backend_keys()
    for op, precondition in preconditions.table().items():
        if precondition.rules.__module__ != module:
            continue
        composite = dispatch.is_composite(op)
        keys = [dispatch.COMPOSITE] if composite else [precondition.layout + b for b in backends]
        for key in keys:
            # On the CPU a bad index never gets as far as the backward pass.
            if key != "CPU" or not precondition.echo or OpLog.defer_on_cpu:
                override(op, key, _checking(op, precondition, composite))


def _checking(op: Any, precondition: Precondition, composite: bool) -> Callable[[Kernel], Kernel]:
    refuses, info = str(op) in REFUSING_ON_CPU, op_info(op)

    def wrap(kernel: Kernel) -> Kernel:
        @dispatch.uncompiled
        def checked(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            monitor = active()
            if monitor is None or (composite and not _readable(args)):
                return kernel(keys, *args, **kwargs)
            monitor.thread.in_check = True
            try:
                if (
                    refuses
                    and not monitor.sees_ops
                    and not monitor.log.defers(args[0])
                    and not monitor.events.wanted(PreconditionChecked)
                ):
                    monitor.session.checked[CHECKED] += 1
                    try:
                        return kernel(keys, *args, **kwargs)
                    except (IndexError, RuntimeError):
                        pass  # Now it is worth finding out why.
                call = Call(info, args, kwargs)
                try:
                    hidden = profiler.unrecorded() if monitor.thread.profiled else nullcontext()
                    with dispatch.without_modes(), dispatch.without_torch_function(), hidden:
                        call = _enforce(monitor, precondition, call)
                except SanitizerError:
                    raise
                except Exception as error:
                    monitor.session.bug(error)
                # Still set, as kernels call each other: `embedding` goes on to `index_select`.
                monitor.thread.in_check = not composite
                return kernel(keys, *call.args, **call.kwargs)
            finally:
                monitor.thread.in_check = False

        return checked

    return wrap


def _readable(args: Sequence[Any]) -> bool:
    """A composite kernel also runs on meta, fake and batched tensors, and while tracing."""
    return not torch.compiler.is_compiling() and all(
        dispatch.stored_values(tensor) is tensor for tensor in tensors_in(args)
    )


def _enforce(monitor: Monitor, precondition: Precondition, call: Call) -> Call:
    """Check the call's rules, and give the call that is safe to launch."""
    monitor.session.checked[CHECKED] += not precondition.echo
    for rule in precondition.rules(*call.args, **call.kwargs):
        if not precondition.echo:
            monitor.events.notify(PreconditionChecked(call, rule))
        if monitor.log.defers(rule.subject):
            if monitor.log.capturing(rule.subject):
                break
            if (harmless := _deferred(monitor, precondition, rule, call)) is not None:
                call = _replaced(call, rule.subject, harmless)
                continue
        if not precondition.echo and not rule.holds():
            call = _refuse(monitor, rule, call)
    return call


def _refuse(monitor: Monitor, rule: Rule, call: Call) -> Call:
    plain = _plain_error(call) if rule.cpu_raises() else None
    harmless = None if plain else rule.harmless()
    goes_on = monitor.settings.keep_going and harmless is not None
    blame = _Blame(monitor, rule.subject, call.op)
    blame.report(rule, call, plain, raises=not goes_on)
    return _replaced(call, rule.subject, harmless) if goes_on and harmless is not None else call


def _deferred(
    monitor: Monitor, precondition: Precondition, rule: Rule, call: Call
) -> Tensor | None:
    """Leave the rule's verdict to the next read, and give what the kernel can take until then."""
    blame = None if precondition.echo else _Blame(monitor, rule.subject, call.op)
    # An ignored fault is left to PyTorch, so the kernel must get the program's own values.
    if blame is not None and blame.may_be_ignored(precondition):
        return None
    subject = rule.subject
    values = unexpanded(subject)
    low, high, exempt = rule.limits() or (0, 0, False)
    if exempt is False:
        if (harmless := rule.harmless()) is None:
            return None
        watched = None if blame is None else rule.broken()
    else:
        harmless, watched = values.clamp(low, high), values
        if exempt is not None:
            torch.where(values == exempt, values, harmless, out=harmless)
            watched, low, high = None if blame is None else harmless != values, 0, 0
        harmless = harmless if values is subject else harmless.expand_as(subject)
    if blame is None or watched is None:
        return harmless
    copy = values.detach().clone()
    copy = copy if values is subject else copy.expand_as(subject)
    shapes = _map_tensors(call, lambda t: copy if t is subject else _stand_in(t))
    kept = rule.with_copy(copy)

    def then(least: float, most: float) -> None:
        if least < low or most > high:
            plain = _plain_error(shapes) if kept.cpu_raises() else None
            blame.report(kept, shapes, plain, raises=not monitor.settings.keep_going)

    monitor.log.ask(watched, then)
    return harmless


def _stand_in(tensor: Tensor) -> Tensor:
    """Zeros of the same shape that take no memory."""
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


@functools.cache
def _codes_of(module: str) -> frozenset[str]:
    """Of the family that a precondition's module belongs to."""
    family = module.split(".")[-2]
    return frozenset(code.name for code in catalogue.codes().values() if code.family == family)


class _Blame:
    """What is known around a kernel at its launch."""

    def __init__(self, monitor: Monitor, subject: Tensor, op: Any) -> None:
        self._monitor = monitor
        self._op = op
        self._site: Site = monitor.sites.here()
        self._phase: Phase = monitor.thread.phase()
        self._step = monitor.session.step
        self._makers = monitor.origins.makers(subject)
        self._batch = monitor.batches.now()
        self._slot = monitor.log.slots.get(subject)

    def may_be_ignored(self, precondition: Precondition) -> bool:
        ignored = self._monitor.reporter.ignored | self._site.silenced
        codes = _codes_of(precondition.rules.__module__)
        return EVERY_CODE in ignored or not codes.isdisjoint(ignored)

    def report(self, rule: Rule, call: Call, plain: Exception | None, raises: bool) -> None:
        monitor, fault = self._monitor, rule.fault()
        fact = self._slot.fact if self._slot else None
        if monitor.events.offer(PreconditionBroken(fault, call, self._site, fact, plain, raises)):
            return
        value = fault.details.get("value")
        origin = origins.choose(self._makers, value if isinstance(value, int | float) else None)
        rows = rows_of(self._batch, fault.details.get("shape", ()), fault.details.get("rows", ()))
        monitor.reporter.report(
            fault,
            self._site,
            rows=rows,
            op=self._op,
            phase=self._phase,
            step=self._step,
            origin=origin,
            evidence=call,
            plain=plain,
            raises=raises,
        )


def _plain_error(call: Call) -> Exception | None:
    """What PyTorch raises for this call on the CPU. The program's tensors and RNG are left alone."""
    info, bound = call.info, call.bound
    written = {id(tensor) for name in info.written for tensor in tensors_in(bound.get(name))}
    copy = _map_tensors(call, lambda t: t.detach().to("cpu", copy=id(t) in written))
    kwargs = {name: value for name, value in copy.kwargs.items() if name != "generator"}
    try:
        with torch.random.fork_rng(devices=[]):
            call.op(*copy.args, **kwargs)
    except Exception as error:
        return error.with_traceback(None)
    return None


def _replaced(call: Call, subject: Tensor, harmless: Tensor) -> Call:
    """Only the first use is replaced: in `x[i, i]` each has a rule, and a bound, of its own."""
    spare = [harmless]
    written = call.info.written
    first = call.args[0] if written and call.args else None

    def swap(tensor: Tensor) -> Tensor:
        return spare.pop() if spare and tensor is subject and tensor is not first else tensor

    return _map_tensors(call, swap)


def _map_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    def visit(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        return change(value) if isinstance(value, Tensor) else value

    return Call(call.info, visit(call.args), {k: visit(v) for k, v in call.kwargs.items()})
