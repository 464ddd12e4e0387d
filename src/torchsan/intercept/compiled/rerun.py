"""Runs a compiled graph again op by op, on copies, with each op blamed on its own line."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn

from torchsan._compat import compiler, dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.core.batches import Batch
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft, Reporter
from torchsan.core.sites import Site, Sites
from torchsan.intercept.compiled.sources import Sources

T = TypeVar("T")


class Moment(NamedTuple):
    """When and from where a graph was called."""

    site: Site
    step: int
    batch: Batch | None


class Graph:
    """A copy of dynamo's graph from before the backend, which may change it."""

    def __init__(self, output_graph: Any, module: fx.GraphModule) -> None:
        parts = {name: part for name, part in module.named_modules() if hasattr(part, "graph")}
        nodes = [node for part in parts.values() for node in part.graph.nodes]
        tensors = [each for node in nodes for each in tensors_in(compiler.example(node))]
        self._module = module
        self._copies = {part: _copy(part.graph) for part in parts.values()}
        self._sources = Sources(output_graph, nodes)
        self._with_grad = torch.is_grad_enabled()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in {each.device.type for each in tensors}
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        }
        self._may_run_twice = all(
            node.op != "call_module"
            and (node.op != "call_function" or compiler.may_run_twice(node.target))
            for node in nodes
        )

    def site(self, name: str | None, caller: Site) -> Site:
        node = next((each for each in self._copies[self._module].nodes if each.name == name), None)
        return caller if node is None else self._sources.site(node, caller)

    def refusal(
        self, monitor: Monitor, moment: Moment, args: Sequence[Any]
    ) -> tuple[Draft, Exception | None] | None:
        """The fault that stops the graph when it runs eagerly, and PyTorch's exception for it."""

        def run(inner: Monitor, copies: list[Any]) -> tuple[Draft, Exception | None] | None:
            try:
                self._forward(inner, moment, copies)
            except _Refused as refused:
                return refused.args
            return None

        return self._in_trial(monitor, moment, args, run, _Refusing)

    def results(
        self,
        monitor: Monitor,
        moment: Moment,
        args: Sequence[Any],
        gradients: dict[int, Tensor] | None = None,
    ) -> Sequence[Any]:
        """The graph's results with their tags; given theirs by position, the inputs' gradients."""

        def run(inner: Monitor, copies: list[Any]) -> Sequence[Any]:
            results = self._forward(inner, moment, copies)
            if gradients:
                roots = [results[at] for at in gradients]
                with inner.checking():
                    given = [_copied(each, monitor, inner) for each in gradients.values()]
                results = torch.autograd.grad(roots, leaves(copies), given, allow_unused=True)
            with inner.checking():
                inner.log.read()
                for result in tensors_in(results):
                    _copy_tags(result, inner, result, monitor)
            return results

        def leaves(copies: list[Any]) -> list[Tensor]:
            return [each for each in tensors_in(copies) if each.requires_grad]

        return self._in_trial(monitor, moment, args, run, _Silent) or ()

    def _forward(self, inner: Monitor, moment: Moment, args: Sequence[Any]) -> Any:
        sites = inner.sites
        assert isinstance(sites, _NodeSites)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self._with_grad))
            for device, dtype in self._autocast.items():
                modes.enter_context(torch.autocast(device, dtype))
            return self._interpret(self._module, sites, moment.site, args)

    def _interpret(self, part: Any, sites: "_NodeSites", caller: Site, args: Sequence[Any]) -> Any:
        interpreter = fx.Interpreter(part, graph=self._copies[part])
        interpreter.extra_traceback = False
        run_node = interpreter.run_node

        def at_its_site(node: fx.Node) -> Any:
            if compiler.only_calls_its_graph(node.target):
                (body, *operands), _ = interpreter.fetch_args_kwargs_from_env(node)
                return self._interpret(body, sites, caller, operands)
            sites.node = functools.cache(lambda: self._sources.site(node, caller))
            try:
                return run_node(node)
            finally:
                sites.node = None

        interpreter.run_node = at_its_site  # type: ignore[method-assign,assignment]
        return interpreter.run(*args)

    def _in_trial(
        self,
        monitor: Monitor,
        moment: Moment,
        args: Sequence[Any],
        run: Callable[[Monitor, list[Any]], T],
        reporter: type[Reporter],
    ) -> T | None:
        """In a new thread, which has none of this one's modes and is in no backward pass."""
        tensors = list(tensors_in(args))
        if not self._may_run_twice or any(map(dispatch.is_wrapped, tensors)):
            return None
        outcome: list[T] = []

        def trial() -> None:
            # The compiled graph may have done what eager PyTorch refuses, or has no memory for.
            with contextlib.suppress(Exception), _session(monitor, moment, reporter) as inner:
                copies = []
                with inner.checking():
                    copies = [_copied(each, monitor, inner) for each in args]
                outcome.append(run(inner, copies))

        devices = {each.device for each in tensors if not each.is_cpu}
        kind = next((device.type for device in devices), "cpu")
        for device in devices:
            torch.accelerator.synchronize(device)
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            thread = threading.Thread(target=trial, name="torchsan")
            thread.start()
            thread.join()
        return outcome[0] if outcome else None


def _copy(graph: fx.Graph) -> fx.Graph:
    copy, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        nodes[node] = copy.node_copy(node, nodes.__getitem__)
        nodes[node].name = node.name
        Sources.copy(node, nodes[node])
    return copy


def _copied(value: Any, outer: Monitor, inner: Monitor) -> Any:
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, nn.Parameter):
        copy = nn.Parameter(copy, value.requires_grad)
    elif value.requires_grad:
        with torch.enable_grad():
            copy = copy.clone()  # The graph may write to it, which a leaf does not allow.
    _copy_tags(value, outer, copy, inner)
    return copy


def _copy_tags(source: Tensor, known_to: Monitor, target: Tensor, told_to: Monitor) -> None:
    old, new = dispatch.stored_values(source), dispatch.stored_values(target)
    if old is not None and new is not None:
        told_to.tags.unpack(new.untyped_storage(), known_to.tags.pack(old.untyped_storage()))


class _NodeSites(Sites):
    node: Callable[[], Site] | None = None

    def live(self, *args: Any) -> Site:
        return self.node() if self.node else super().live(*args)


class _Refused(BaseException):
    """Not an Exception, so that nothing on its way contains it."""


class _Silent(Reporter):
    def send(self, draft: Draft, **how: Any) -> None:
        pass


class _Refusing(Reporter):
    def send(self, draft: Draft, *, plain: Exception | None = None, **how: Any) -> None:
        if draft.fault.severity == "error" and (plain or how.get("raises")):
            raise _Refused(draft, plain)


@contextlib.contextmanager
def _session(monitor: Monitor, moment: Moment, reporter: type[Reporter]) -> Iterator[Monitor]:
    session = monitor.session.trial(moment.step, keep_going=False, shadow=False, repro=None)
    inner = session.monitor = Monitor(session, reporter, _NodeSites)
    inner.log.may_sync = True
    inner.batches.pinned = moment.batch
    session.open()
    try:
        # This may run while the device's own thread for backward passes waits for it.
        with torch.autograd.set_multithreading_enabled(False):
            yield inner
    finally:
        session.close()
