"""A PyG layer with `cached=True` keeps its first graph, and ignores any other that it is given."""

import inspect
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat import dispatch, hooks
from torchsan.checks.graph import pyg_graphs
from torchsan.checks.graph.reporting import as_warning
from torchsan.core.fault import Fault
from torchsan.core.ignoring import EVERY_CODE, ignoring
from torchsan.core.monitor import Monitor, active
from torchsan.core.notices import Function
from torchsan.core.patches import patched
from torchsan.findings.words import counted

CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")
_MIXER = 0x2545F4914F6CDD1D


class Graph(NamedTuple):
    nodes: int
    edges: int
    checksum: int
    """It does not depend on the order of the edges."""


class _Seen(NamedTuple):
    graph: Graph
    tensor: weakref.ref[Tensor]
    version: int | None


_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


def install(monitor: Monitor) -> None:
    monitor.share(_patch)


def _patch(undo: ExitStack) -> None:
    for kind in _caching_layers():
        undo.enter_context(patched(kind, hooks.PLAIN_CALL, _compared))
    undo.callback(_seen.clear)


def _caching_layers() -> Iterator[type]:
    for kind in vars(sys.modules["torch_geometric.nn.conv"]).values():
        if isinstance(kind, type) and set(CACHES) & set(inspect.get_annotations(kind)):
            yield kind


def _compared(call: Function) -> Function:
    def checked(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not getattr(layer, "cached", False):
            return call(layer, *args, **kwargs)
        stale = _check(layer, [*args, *kwargs.values()])
        if stale is None:
            return call(layer, *args, **kwargs)
        return _explained(*stale, lambda: call(layer, *args, **kwargs))

    return dispatch.uncompiled(checked, callees=False)


@dispatch.uncompiled
def _check(layer: Any, values: list[Any]) -> tuple[Monitor, Fault] | None:
    if (monitor := active()) is None:
        return None
    with monitor.checking():
        tensors = [each for each in values if isinstance(each, Tensor)]
        edges = next((t for t in tensors if not t.is_floating_point() or _is_sparse(t)), None)
        is_filled = any(getattr(layer, name, None) is not None for name in CACHES)
        seen = _seen.get(layer) if is_filled else None
        if edges is None or (is_filled and seen is None):
            return None
        if seen and seen.tensor() is edges and seen.version == dispatch.version(edges):
            return None
        if (graph := _graph(edges, tensors[0].size(layer.node_dim))) is None:
            return None
        if seen is not None and graph != seen.graph:
            return monitor, _fault(type(layer).__name__, seen.graph, graph)
        _seen[layer] = _Seen(graph, weakref.ref(edges), dispatch.version(edges))
    return None


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided


def _graph(edges: Tensor, nodes: int) -> Graph | None:
    if _is_sparse(edges):  # PyG takes it as transposed.
        edges = edges.to_sparse_coo().coalesce().indices().flip(0)
    ids = pyg_graphs.dense(edges)
    if ids is None or ids.dim() != 2 or len(ids) != 2:
        return None
    mixed = (ids[0].long() * nodes + ids[1]) * _MIXER
    return Graph(nodes, ids.shape[1], int(((mixed ^ (mixed >> 29)) * _MIXER).sum()))


def _explained(monitor: Monitor, fault: Fault, call: Function) -> Any:
    """Whatever else goes wrong inside the layer follows from the cache."""
    site = monitor.sites.live()
    if monitor.reporter.ignores(fault.code, site):
        return call()
    try:
        with ignoring(EVERY_CODE):
            result = call()
    except (IndexError, RuntimeError) as error:
        monitor.reporter.report(fault, site, plain=error)
        raise
    monitor.reporter.report(as_warning(fault), site)
    return result


def _fault(kind: str, cached: Graph, given: Graph) -> Fault:
    def size(graph: Graph) -> str:
        return f"{counted(graph.nodes, 'node')} and {counted(graph.edges, 'edge')}"

    other = "other edges" if cached[:2] == given[:2] else f"a graph of {size(given)}"
    return Fault(
        "stale-graph-cache",
        f"this `{kind}` has `cached=True`, so it goes on using its first graph, of {size(cached)}, "
        f"although it is given {other}",
        "pass `cached=False`: the cache is only for a layer that sees one graph, with the same edges "
        "in training and evaluation",
    )
