"""What happens around each call of a compiled graph."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchsan._compat import autograd, compiler, dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.core.events import CompiledCheckFailed, CompiledRan, PreconditionBroken
from torchsan.core.monitor import Monitor, active
from torchsan.core.patches import patched
from torchsan.findings import SanitizerError
from torchsan.intercept.compiled import flags, gradients
from torchsan.intercept.compiled.flags import Flag
from torchsan.intercept.compiled.kept import Kept
from torchsan.intercept.compiled.rerun import Graph, Moment

OUT_OF_BOUNDS = "index out of bounds"
"""As Inductor's own check says it."""


@dataclasses.dataclass
class _Piece:
    """A graph that Inductor has compiled with a flag."""

    names: list[str]
    has_checks: bool = True
    ignored: Exception | None = None
    """PyTorch's error for a fault that is not reported. The program must not go on past it."""


@dataclasses.dataclass
class _Call:
    graph: Graph
    monitor: Monitor
    args: Sequence[Any]
    moment: Moment
    flags: list[tuple[Tensor, _Piece]]


class _Running(threading.local):
    call: _Call | None = None
    is_compiling = False


_running = _Running()


def wrapping(call_backend: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(output_graph: Any, module: fx.GraphModule, inputs: Any) -> Any:
        graph = None
        # Compiled autograd passes its inputs in a list, which the graph empties.
        is_boxed = any(isinstance(each, list) for each in inputs)
        if not is_boxed and (monitor := active()):
            with monitor.session.contained("the checks inside compiled regions"):
                if not compiler.is_to_be_saved(output_graph):
                    graph = Graph(output_graph, module)
        before, _running.is_compiling = _running.is_compiling, graph is not None
        try:
            compiled = call_backend(output_graph, module, inputs)
        finally:
            _running.is_compiling = before
        return compiled if graph is None else _region(graph, compiled)

    return wrapped


def with_flag(call_inductor: Callable[..., Any]) -> Callable[..., Any]:
    def flagged(inductor: Any, module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        piece, monitor = _Piece([node.name for node in module.graph.nodes]), active()
        place = None
        if monitor is not None and _running.is_compiling and type(inductor).__call__ is flagged:
            with monitor.session.contained("the index checks inside compiled regions"):
                owner, name = compiler.joint_passes()
                if callable(getattr(owner, name)) and flags.add_flag(module):
                    place = owner, name
        if monitor is None or place is None:
            return call_inductor(inductor, module, inputs, **options)

        def checking(run_passes: Callable[..., Any]) -> Callable[..., Any]:
            def checked(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
                with monitor.session.contained():
                    flags.add_checks(joint, piece.names)
                return run_passes(joint, *args, **kwargs)

            return checked

        with patched(*place, checking):
            return _without_flag(call_inductor(inductor, module, inputs, **options), piece)

    return flagged


def _without_flag(compiled: Callable[..., Any], piece: _Piece) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        *results, flag = compiled(*args)
        if piece.has_checks and not dispatch.is_wrapped(flag):
            call = _running.call
            if call is None or call.monitor.log.capturing(flag):
                compiler.assert_later(flag[0] <= 0, OUT_OF_BOUNDS)
            else:
                call.flags.append((flag, piece))
        return results

    return dispatch.uncompiled(run, callees=False)


def _region(graph: Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        monitor = None if torch.compiler.is_compiling() else active()
        call = None
        if monitor is not None:
            moment = Moment(monitor.sites.live(), monitor.session.step, monitor.batches.now())
            call = _Call(graph, monitor, args, moment, [])
        outer, _running.call = _running.call, call
        first_node = autograd.next_sequence_number()
        try:
            results = compiled(*args)
        except (IndexError, RuntimeError) as error:
            if call is not None and not isinstance(error, SanitizerError | torch.OutOfMemoryError):
                _explain(call, error)
            raise
        finally:
            _running.call = outer
        if call is not None and (call.flags or call.monitor.sees_ops):
            with call.monitor.checking():
                _look(call, results, first_node)
            for _, piece in call.flags:
                plain, piece.ignored = piece.ignored, None
                if plain is not None:
                    raise plain
        return results

    return dispatch.uncompiled(run, callees=False)


def _explain(call: _Call, error: Exception) -> None:
    """A kernel has raised that had no check before it. On an accelerator it is too late to ask."""
    monitor = call.monitor
    if all(each.is_cpu for each in tensors_in(call.args)):
        with monitor.checking():
            if refusal := call.graph.refusal(monitor, call.moment, call.args):
                monitor.reporter.send(refusal[0], plain=error)


def precondition_broken(event: PreconditionBroken) -> bool:
    """A kernel that compiled code has called is refused. Its line comes from the eager graph."""
    call = _running.call
    refusal = call and call.graph.refusal(call.monitor, call.moment, call.args)
    if not call or not refusal or refusal[0].fault.message != event.fault.message:
        return False
    call.monitor.reporter.send(refusal[0], plain=event.plain, raises=event.raises)
    return True


def _look(call: _Call, results: Any, first_node: int) -> None:
    monitor, graph = call.monitor, call.graph
    waits = any(monitor.log.defers(each) for each in tensors_in(results))
    waiting = [(flag, piece) for flag, piece in call.flags if _may_be_set(monitor, flag, piece)]
    if not waiting and not monitor.sees_ops:
        return
    kept, moment = Kept(call.args, sparing=waits), call.moment
    for flag, piece in waiting:
        # The next replay of a CUDA graph overwrites its results.
        read = functools.partial(_flag_read, monitor, graph, moment, kept, piece, flag.clone())
        monitor.log.ask(flag[:1], read)
    if monitor.sees_ops and isinstance(results, list | tuple):

        def again(given: dict[int, Tensor] | None = None) -> Sequence[Any]:
            args = kept.whole()
            return () if args is None else graph.results(monitor, moment, args, given)

        monitor.events.notify(CompiledRan(graph, "forward", _new(results, call.args), again))
        gradients.follow(monitor, graph, results, first_node, again)


def _new(results: Sequence[Any], args: Sequence[Any]) -> list[Tensor | None]:
    """The results that hold values of their own, and None for the others."""
    stored = (dispatch.stored_values(each) for each in tensors_in(args))
    given = {id(each.untyped_storage()) for each in stored if each is not None}
    values = [
        dispatch.stored_values(each) if isinstance(each, Tensor) else None for each in results
    ]
    return [None if v is None or id(v.untyped_storage()) in given else v for v in values]


def _may_be_set(monitor: Monitor, flag: Tensor, piece: _Piece) -> bool:
    if monitor.log.defers(flag):
        return True
    node = dispatch.tolist(flag)[0]
    piece.has_checks = node >= 0
    return bool(node > 0)


def _flag_read(
    monitor: Monitor,
    graph: Graph,
    moment: Moment,
    kept: Kept,
    piece: _Piece,
    numbers: Tensor,
    node: float,
    _: float,
) -> None:
    piece.has_checks = node >= 0
    if node <= 0:
        return
    flag = Flag(*dispatch.tolist(numbers))
    plain: Exception = RuntimeError(OUT_OF_BOUNDS)
    raises = not (monitor.settings.keep_going and monitor.log.defers(numbers))
    draft, eager = graph.refusal(monitor, moment, kept.or_zeros()) or (None, None)
    value = draft.fault.details.get("value") if draft else None
    # With other random numbers, or inputs that have changed since, the rerun may show another fault.
    if draft and (flag.bound < 0 or not isinstance(value, int) or flag.low <= value <= flag.high):
        plain = eager if eager and flag.bound < 0 else plain
        monitor.reporter.send(draft, plain=plain, raises=raises)
    else:
        site = graph.site(next(iter(piece.names[flag.node - 1 :]), None), moment.site)
        monitor.events.notify(CompiledCheckFailed(*flag[1:], site, moment.step, plain, raises))
    if raises:
        piece.ignored = plain
