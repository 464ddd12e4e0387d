"""Sees every op: notes where it ran, and scans what it gave."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch, needs, ops, reentry
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import damage
from torchsan.checks.nonfinite.weights import Weights
from torchsan.core import measuring
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call, Kernel
from torchsan.findings import SanitizerError
from torchsan.intercept import exact_results

LOSES_ITS_OPERAND = frozenset(
    [
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "div",
        "pow",
        "exp",
        "acos",
        "asin",
        "atanh",
        "addcdiv",
    ]
)
"""In place, these are the likely culprits, so their operand is copied first."""
INITIALISERS = frozenset(["copy", "uniform", "normal", "fill", "zero", "set"])
LARGEST_ARRIVAL = 1 << 28
"""A larger array may be a memory-mapped file, which a scan would read whole."""


def install(monitor: Monitor) -> None:
    needs.require(needs.MODE)
    mode = monitor.mode = _Mode(monitor)
    settings = monitor.settings
    # These options have no meaning without a look at each op.
    monitor.sees_ops = (
        settings.level == "full" or settings.fix or settings.shadow or bool(settings.target)
    )
    monitor.hooks.finish.append(mode.finish)


class _Route:
    """How one op is run and looked at in this session."""

    __slots__ = ("decomposes", "info", "is_plain", "kernel", "may_call_others")

    def __init__(self, op: Any, monitor: Monitor, mode: dispatch.BottomMode) -> None:
        self.info = info = ops.op_info(op)
        self.decomposes = dispatch.is_composite(op)
        self.may_call_others = self.decomposes or not (info.is_idle or info.is_pointwise)
        kernel: Kernel = dispatch.raw_call(op)
        if self.decomposes:
            kernel = exact_results.around(op, functools.partial(mode.decompose, op), kernel)
        if self.decomposes or info.autocasts_inside:
            callers = ops.AUTOCAST_INSIDE.get(info.name, ())
            kernel = reentry.under_callers_autocast(op, callers, kernel)
        for wrap in () if self.decomposes else monitor.hooks.around_op:
            with monitor.session.contained():
                kernel = wrap(op, kernel)
        self.kernel = kernel
        self.is_plain = not (info.written or info.moved or info.name in _SPECIAL or info.is_foreach)


_SPECIAL = (
    ops.UNWRITTEN | ops.ARRIVALS | damage.WATCHED_OPS | ops.ONLY_FIRST_RESULT | {"_linalg_slogdet"}
)


class _Mode(dispatch.BottomMode):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor
        self._routes: dict[int, _Route] = {}
        self._weights = Weights(monitor)
        self._is_open = True

    def finish(self, ending: BaseException | None) -> None:
        self._is_open = False
        self._monitor.session.checked["op"] += self._monitor.ops_seen

    @dispatch.uncompiled
    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        monitor = self._monitor
        route = self._routes.get(id(op))
        if route is None:
            if not dispatch.is_operator(op):
                monitor.session.cannot_see(f"the inside of {op.name()}")
                return op(*args, **kwargs)
            route = self._routes[id(op)] = _Route(op, monitor, self)
        if types and (verdict := self._for_subclasses(op, types, args, kwargs)) is not _PLAIN:
            return verdict
        if not self._is_open or not monitor.sees_ops:
            return op(*args, **kwargs)
        if route.may_call_others:
            reentry.honour_lazy_signs()
            if route.decomposes:
                return route.kernel(*args, **kwargs)
        info = route.info
        before = self._before(info, args) if info.written else None
        try:
            result = route.kernel(*args, **kwargs)
        except SanitizerError:
            raise
        except Exception as error:
            result = self._after_failure(Call(op, args, kwargs), error)
            if result is NotImplemented:
                raise
        monitor.ops_seen += 1
        if info.is_idle:
            if info.is_located_view and torch.is_grad_enabled() and args[0].requires_grad:
                try:
                    monitor.sites.note_forward(monitor.sites.live())
                except Exception as error:
                    monitor.session.bug(error)
            return result
        try:
            with dispatch.without_modes():
                site = None
                if autograd.graph_task_id() == -1 or torch.is_grad_enabled():
                    site = monitor.sites.live()
                    monitor.sites.note_forward(site)
                # Nearly every op ends here, so this path is written out.
                if (
                    route.is_plain
                    and type(result) is Tensor
                    and _is_dense_on_cpu(result)
                    and not monitor.flags.defer_on_cpu
                ):
                    if site is not None:
                        monitor.origins.made(result, site, info)
                    dtype = result.dtype
                    if dtype not in measuring.SCANNED or (
                        dtype in measuring.SUMMED and cmath.isfinite(result.sum().item())
                    ):
                        return result
                self._look_closely(info, args, kwargs, result, site, before)
        except SanitizerError:
            raise
        except Exception as error:
            monitor.session.bug(error)
        return result

    def _for_subclasses(self, op: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
        own = [kind for kind in types if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__]  # type: ignore[attr-defined]
        if not own:
            return _PLAIN
        if any(map(dispatch.is_tracing_class, own)):
            return op(*args, **kwargs)
        for kind in own:
            if not kind.__module__.startswith("torch.distributed"):
                self._monitor.session.cannot_see(f"ops on the tensor subclass {kind.__name__}")
        # The subclass goes first, and the plain ops that it runs come back here.
        return NotImplemented

    def _before(self, info: OpInfo, args: Any) -> Tensor | None:
        target = args[0] if args and info.written[0] == "self" else None
        if (
            not isinstance(target, Tensor)
            or not target.is_floating_point()
            or self._monitor.flags.defers(target)
        ):
            return None
        is_weight = damage.is_weight(self._weights.behind(target)) and info.name not in INITIALISERS
        is_needed = is_weight or info.name in LOSES_ITS_OPERAND
        if is_needed and dispatch.stored_values(target) is target:
            with self._monitor.checking():
                return target.clone()
        return None

    def _after_failure(self, call: Call, error: Exception) -> Any:
        for hook in self._monitor.hooks.op_failed:
            with self._monitor.checking():
                if (result := hook(call, error)) is not NotImplemented:
                    return result
        return NotImplemented

    def _look_closely(
        self, info: OpInfo, args: Any, kwargs: Any, result: Any, site: Any, before: Tensor | None
    ) -> None:
        monitor = self._monitor
        bound = info.bind(args, kwargs)
        if info.name in damage.WATCHED_OPS and (monitor.trails.any_born or monitor.flags.waiting):
            with monitor.checking():
                monitor.sinks.notice_op(info, bound, result)
        if info.name == "_linalg_slogdet":
            monitor.trails.last_slogdet = site
        results = list(tensors_in(result))
        if info.name in ops.ONLY_FIRST_RESULT:
            results = results[:1]
        written = info.written_tensors(bound)
        if site is not None and written and autograd.rebases_view(written[0], args):
            monitor.sites.note_next_node(site)
        fresh = [tensor for tensor in results if not any(tensor is each for each in written)]
        calls = info.single_calls(bound)
        for number, tensor in enumerate(fresh + written):
            values = dispatch.stored_values(tensor)
            if values is None or monitor.flags.capturing(values):
                continue
            own = calls[number % len(calls)]
            if written:
                own = ops.without_other_statistics(own, tensor)
            if info.name == "set" and hasattr(values.untyped_storage(), monitor.origins.mark):
                continue  # A view of a storage that is known, here or from a worker.
            # The scan comes first, as it asks whether the memory had been written before.
            if _is_worth_a_scan(info, values):
                old = before if number == len(fresh) else None
                self._scan(info, own, tensor, values, old, in_place=number >= len(fresh))
            if site is not None:
                moved = (
                    [own.get(name) for name in info.moved] if info.moved and number == 0 else None
                )
                monitor.origins.note(values, site, info, moved)

    def _scan(
        self,
        info: OpInfo,
        bound: dict[str, Any],
        tensor: Tensor,
        values: Tensor,
        before: Tensor | None,
        in_place: bool,
    ) -> None:
        monitor = self._monitor
        if monitor.flags.defers(values) and not (info.name in ops.ARRIVALS and values.is_cpu):
            monitor.trails.follow_later(info, bound, values)
        elif _looks_finite(values):
            if in_place:
                monitor.trails.overwritten(values)
            return
        else:
            with monitor.checking():
                monitor.trails.follow(info, bound, values, before)
        if in_place:
            with monitor.checking():
                monitor.sinks.notice_write(self._weights.behind(tensor), before)


_PLAIN = object()


def _is_dense_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _is_worth_a_scan(info: OpInfo, values: Tensor) -> bool:
    if info.name in ops.ARRIVALS and values.numel() > LARGEST_ARRIVAL:
        return False
    return values.dtype in measuring.SCANNED and info.name not in ops.UNWRITTEN


def _looks_finite(values: Tensor) -> bool:
    """A sum can overflow on finite values, so False needs confirming."""
    if values.dtype in measuring.SUMMED:
        return cmath.isfinite(values.sum().item())
    return all(math.isfinite(end.item()) for end in measuring.ends(values))
