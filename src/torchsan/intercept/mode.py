"""Sees every op: runs the rules that are filed under it, and notes where it ran."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch, needs, ops, reentry
from torchsan._compat.tensors import WITHOUT_TENSORS, is_plain, is_whole
from torchsan.core.events import Ending
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call, Check, Kernel, Route
from torchsan.core.sites import Site
from torchsan.findings import SanitizerError
from torchsan.intercept import exact_results


def install(monitor: Monitor) -> None:
    needs.require(needs.MODE)
    mode = monitor.mode = _Mode(monitor)
    settings = monitor.settings
    # These options have no meaning without a look at each op.
    monitor.sees_ops = (
        settings.level == "full" or settings.fix or settings.shadow or bool(settings.target)
    )
    monitor.events.subscribe(Ending, mode.finish)


class _Route:
    """How one op is run and looked at in this session."""

    def __init__(
        self, op: Any, monitor: Monitor, mode: dispatch.BottomMode, is_backward: bool
    ) -> None:
        """`is_backward`: for the op's calls in a backward pass that records no graph."""
        self.info = info = ops.op_info(op)
        self.may_be_glue = not (info.is_foreach or op.namespace == "profiler")
        """A foreach op goes over all weights or gradients."""
        self.decomposes = dispatch.is_composite(op)
        self.may_call_others = self.decomposes or not (info.is_idle or info.is_pointwise)
        self.stays_real = info.name in ops.REAL_INSIDE and op.namespace == "aten"
        self.gives_new = not (info.written or info.is_foreach or info.is_arrival or info.is_idle)
        self.gives_self = info.name == "lift_fresh" or (
            info.written == ("self",) and not (info.is_foreach or info.is_arrival or info.is_idle)
        )
        self.moves_first = self.gives_new and info.moved == info.parameters[:1]
        kernel: Kernel = dispatch.raw_call(op)
        if self.decomposes:
            kernel = exact_results.around(op, functools.partial(mode.decompose, op), kernel)
        if self.decomposes or info.autocasts_inside:
            callers = ops.AUTOCAST_INSIDE.get(info.name, ())
            kernel = reentry.under_callers_autocast(op, callers, kernel)
        route = Route((), kernel, ())
        if not self.decomposes:
            with monitor.session.contained():
                route = monitor.rules.route(info, kernel, is_backward)
        self.before, self.kernel, self.after = route
        self.is_located_view = info.is_located_view and not is_backward
        self.has_site = not (info.is_idle or is_backward)
        self.is_unwanted = info.is_idle and not (self.decomposes or self.before or self.after)


class _Mode(dispatch.BottomMode):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor
        self._routes: dict[int, _Route] = monitor.rules.routes
        self._is_open = True

    def finish(self, event: Ending) -> None:
        self._is_open = False
        self._monitor.session.checked["op"] += self._monitor.ops_seen

    @dispatch.uncompiled
    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        monitor = self._monitor
        is_backward = _graph_task_id() != -1 and not _is_grad_enabled()
        key = id(op) + is_backward
        route = self._routes.get(key)
        if route is None:
            if not dispatch.is_operator(op):
                monitor.session.cannot_see(f"the inside of {op.name()}")
                return op(*args, **kwargs)
            route = self._routes[key] = _Route(op, monitor, self, is_backward)
        has_subclass = types and types != (Tensor,)
        if has_subclass and (done := self._for_subclasses(op, types, args, kwargs)) is not _PLAIN:
            return done
        if not route.may_be_glue:
            reentry.count_writes()
        if not self._is_open or not (monitor.sees_ops or (monitor.sees_glue and route.may_be_glue)):
            return op(*args, **kwargs)
        if route.may_call_others and not (route.stays_real and args[0].dtype not in _COMPLEX):
            reentry.honour_lazy_signs()
            if route.decomposes:
                return route.kernel(*args, **kwargs)
        call = None
        if route.before:
            call = Call(route.info, args, kwargs)
            self._run_before(route.before, call)
        try:
            result = route.kernel(*args, **kwargs)
        except SanitizerError:
            raise
        except Exception as error:
            result = self._after_failure(call or Call(route.info, args, kwargs), error)
            if result is NotImplemented:
                raise
        monitor.ops_seen += 1
        try:
            if route.is_located_view and _is_grad_enabled() and args[0].requires_grad:
                monitor.sites.note_view(2)
            if route.is_unwanted:
                return result
            call = call or Call(route.info, args, kwargs)
            # This mode is off while it runs. Only tracing puts another below it.
            if has_subclass or dispatch.mode_count():
                with dispatch.without_modes():
                    self._run_after(route, call, result)
            else:
                self._run_after(route, call, result)
        except SanitizerError:
            raise
        except Exception as error:
            monitor.session.bug(error)
        return result

    def _run_after(self, route: _Route, call: Call, result: Any) -> None:
        monitor, info, site = self._monitor, route.info, None
        call.result = result
        if route.gives_new:
            if is_plain(result):
                call.values, call.results = result, (result,)
            elif type(result) is tuple:
                results = result[: info.real_results]
                results = [each for each in results if each is not None]  # type: ignore[assignment]
                call.results = results if all(map(is_plain, results)) else None
            elif type(result) in WITHOUT_TENSORS:
                call.results = ()
        elif route.gives_self and result is call.args[0] and is_plain(result):
            call.results = (result,)
        if route.has_site:
            call.site = site = monitor.sites.live(3)
            monitor.sites.note_forward(site, result)
        # The rules come first, as they may ask what the memory held before.
        for check in route.after:
            check(call)
        if site is None:
            return
        if route.moves_first and call.values is not None and is_plain(call.args[0]):
            monitor.origins.moved(result, call.args[0])
        elif call.results is None or info.moved or (info.written and not is_whole(result)):
            self._note_origins(call, site)
        else:
            for values in call.results:
                monitor.origins.made(values, site, info)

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

    def _run_before(self, checks: Sequence[Check], call: Call) -> None:
        try:
            with dispatch.without_modes() if dispatch.mode_count() else _AS_IT_IS:
                for check in checks:
                    check(call)
        except SanitizerError:
            raise
        except Exception as error:
            self._monitor.session.bug(error)

    def _after_failure(self, call: Call, error: Exception) -> Any:
        for rule in self._monitor.rules.on_failure:
            with self._monitor.checking():
                if (result := rule(call, error)) is not NotImplemented:
                    return result
        return NotImplemented

    def _note_origins(self, call: Call, site: Site) -> None:
        monitor, info, outputs = self._monitor, call.info, call.outputs()
        written = next((output.tensor for output in outputs if output.in_place), None)
        if written is not None and autograd.rebases_view(written, call.args):
            monitor.sites.note_next_node(site)
        for output in outputs:
            if not (info.adopts_storage and monitor.origins.tag.get(output.values)):
                moves = info.moved and output.is_first
                moved = [output.bound.get(name) for name in info.moved] if moves else None
                monitor.origins.note(output.values, site, info, moved)


_graph_task_id, _is_grad_enabled = autograd.graph_task_id, torch.is_grad_enabled
_PLAIN = object()
_AS_IT_IS = contextlib.nullcontext()
_COMPLEX = frozenset((torch.complex32, torch.complex64, torch.complex128))
