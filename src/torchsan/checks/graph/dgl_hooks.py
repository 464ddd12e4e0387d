"""DGL: a graph is complete once it is built, so it is refused there.

The patches are on functions inside DGL, and so also hold after `from dgl import graph`.
"""

import dataclasses
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torchsan.checks.graph import batches, dgl_graphs, ids
from torchsan.checks.graph.dgl_graphs import Found, Relation
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.checks.graph.reporting import CHECKED, report
from torchsan.core import places
from torchsan.core.identity import ByIdentity
from torchsan.core.monitor import Monitor
from torchsan.core.notices import after, before
from torchsan.core.patches import patched
from torchsan.core.ranges import INTEGERS
from torchsan.core.sites import Site

WHOLE_GRAPH_USES = ("all_edges", "apply_edges", "multi_update_all", "update_all")
PARTIAL_USES = ("in_degrees", "out_degrees", "pull", "push", "send_and_recv")
CONSTRUCTORS = frozenset(
    {"graph", "heterograph", "create_block", "from_scipy", "bipartite_from_scipy"}
)
EDGE_CUTTERS = frozenset(
    {"readout_edges", "softmax_edges", "broadcast_edges", "unbatch", "slice_batch"}
)
"""These functions cut a batch's edges up by their counts."""
_NODES_ARGUMENT = re.compile(r'nodes(\["(?P<kind>.*)"\])?')
MOST_RECHECKED = 100_000
"""A use of a few nodes must not cost a pass over more edges than this, except the first."""


@dataclass
class Built:
    site: Site | None = None
    was_valid: bool = False
    has_inferred_counts: bool = False
    relations: list[Relation] | None = None
    edges_counted: Site | None = None
    """Where the program set the batch's edge counts, until they are used."""


built: ByIdentity[Built] = ByIdentity()
"""By the graph's structure, which its copies share."""
_given: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""The program's id tensors by address. DGL's views of them do not know who wrote to them."""


def install(monitor: Monitor) -> None:
    monitor.share(_patch)


def install_in_files(monitor: Monitor) -> None:
    monitor.share(_patch_files)


def _patch(undo: ExitStack) -> None:
    graph = sys.modules["dgl.heterograph"].DGLGraph
    patches = [
        (sys.modules["dgl.utils"], "graphdata2tensors", before(_check_cast)),
        (sys.modules["dgl.utils"], "prepare_tensor", after(_check_seeds)),
        (sys.modules["dgl.utils.checks"], "prepare_tensor", after(_check_seeds)),
        (sys.modules["dgl.convert"], "create_from_edges", before(_check_arrays)),
        (graph, "_init", after(_note)),
        (graph, "__setstate__", after(_note)),
        (graph, "add_edges", after(_check_added)),
        (graph, "set_batch_num_nodes", after(_check_node_sizes)),
        (graph, "set_batch_num_edges", after(_check_edge_sizes)),
        (graph, "batch_num_edges", before(_check_edge_order)),
        *((graph, name, before(_check_whole_use)) for name in WHOLE_GRAPH_USES),
        *((graph, name, before(_check_partial_use)) for name in PARTIAL_USES),
    ]
    for patch in patches:
        undo.enter_context(patched(*patch))
    undo.callback(built.clear)
    undo.callback(_given.clear)


def _patch_files(undo: ExitStack) -> None:
    module = sys.modules["dgl.data.graph_serialize"]
    undo.enter_context(patched(module, "load_graph_v2", after(_check_loaded)))


def _caller(*passing: str) -> FrameType:
    """The frame that called the patched function, through functions of these names."""
    frame = sys._getframe(1)
    while frame.f_back and (
        places.is_own(frame.f_code.co_filename) or frame.f_code.co_name in passing
    ):
        frame = frame.f_back
    return frame


def _check_cast(monitor: Monitor, data: Any, idtype: Any = None, *_: Any, **__: Any) -> None:
    if not isinstance(data, tuple) or len(data) != 2:
        return
    form, arrays = data if isinstance(data[0], str) else ("coo", data)
    if idtype is None and isinstance(arrays[0], Tensor):
        return  # Nothing is cast.
    dtype = idtype or torch.int64
    if form != "coo" or all(getattr(array, "dtype", None) is dtype for array in arrays):
        return
    try:
        source, target = (a if isinstance(a, Tensor) else torch.tensor(a) for a in arrays)
    except (TypeError, ValueError, RuntimeError):
        return  # DGL fails in the same way.
    if source.dim() == 1 and source.shape == target.shape and dtype in INTEGERS:
        edges = GraphEvidence("dgl", source, target, None, None)
        if fault := ids.cast_fault(edges, dtype):
            report(monitor, fault, edges, None)


def _check_arrays(monitor: Monitor, form: str, arrays: Any, *names: Any, **_: Any) -> None:
    source_type, name, target_type, sources, targets = names[:5]
    first, second = arrays[:2]
    if first.dtype not in INTEGERS or (form == "coo" and first.shape != second.shape):
        return  # DGL refuses these, and its error is then explained.
    monitor.session.checked[CHECKED] += 1
    _given.update({array.data_ptr(): array for array in (first, second)})
    relation = Relation((source_type, name, target_type), form, arrays, int(sources), int(targets))
    if found := relation.fault():
        report(monitor, *found, None)


def _check_seeds(monitor: Monitor, seeds: Tensor, graph: Any, given: Any, name: str) -> None:
    """DGL's samplers read outside the graph for a node that it lacks, and the process dies."""
    argument = _NODES_ARGUMENT.fullmatch(name)
    if argument is None or seeds.dtype not in INTEGERS:
        return
    kinds = [argument["kind"]] if argument["kind"] else graph.ntypes
    if len(kinds) != 1 or graph.is_block or kinds[0] not in graph.ntypes:
        return
    if monitor.log.defers(seeds):
        monitor.session.cannot_see("the seed nodes of DGL's samplers on an accelerator")
        return
    kind = None if kinds[0] == dgl_graphs.UNNAMED[0] else kinds[0]
    if fault := ids.seed_fault(seeds, graph.num_nodes(kinds[0]), kind):
        monitor.reporter.report(fault, origin=monitor.origins.of(seeds, fault.details["value"]))


def _note(monitor: Monitor, _: None, graph: Any, *__: Any, **___: Any) -> None:
    if built.get(graph._graph) is not None:
        return
    frame = _caller("__init__", "create_from_edges")
    name = frame.f_code.co_name
    was_valid = name in CONSTRUCTORS and frame.f_globals.get("__name__") == "dgl.convert"
    inferred = was_valid and (
        frame.f_locals["num_nodes"] is None if name == "graph" else frame.f_locals.get("need_infer")
    )
    built.set(graph._graph, Built(monitor.sites.live(), was_valid, bool(inferred)))


def _check_added(monitor: Monitor, _: None, graph: Any, *__: Any, **___: Any) -> None:
    if built.get(graph._graph) is None:
        built.set(graph._graph, Built(monitor.sites.live()))
    _check(monitor, graph)


def _check_loaded(monitor: Monitor, loaded: Any, *_: Any, **__: Any) -> None:
    for graph in loaded[0]:
        _check(monitor, graph, phase="input")


def _check_whole_use(monitor: Monitor, graph: Any, *_: Any, **__: Any) -> None:
    """DGL shares the id tensors that it was given, so they may have changed since."""
    note = built.get(graph._graph)
    if note is None or not note.was_valid or graph.device.type == "cpu":
        _check(monitor, graph)
    else:
        monitor.session.cannot_see("in-place changes to the ids of a DGL graph on an accelerator")


def _check_partial_use(monitor: Monitor, graph: Any, *_: Any, **__: Any) -> None:
    note = built.get(graph._graph)
    if note is None or not note.was_valid or graph.num_edges() <= MOST_RECHECKED:
        _check_whole_use(monitor, graph)


def _check(monitor: Monitor, graph: Any, number: int | None = None, **how: Any) -> bool:
    note = _note_of(graph)
    valid = True
    for relation in _relations(graph):
        if found := relation.fault():
            valid = False
            report(monitor, *_as_given(found, number), note.site, changed=note.was_valid, **how)
    note.was_valid |= valid
    return valid


def _note_of(graph: Any) -> Built:
    return built.get(graph._graph) or built.set(graph._graph, Built())


def _relations(graph: Any) -> list[Relation]:
    note = _note_of(graph)
    if note.relations is None:
        note.relations = dgl_graphs.relations(graph)
    return note.relations


def _as_given(found: Found, number: int | None) -> Found:
    """The fault in terms of the program's own tensors, and of the graph's place in its batch."""
    fault, edges = found
    if edges is None:
        return found

    def given(view: Tensor) -> Tensor:
        tensor = _given.get(view.data_ptr(), view)
        return tensor if tensor.shape == view.shape and tensor.is_contiguous() else view

    source, target = given(edges.source), given(edges.target)
    edges = dataclasses.replace(edges, source=source, target=target, graph_number=number)
    return ids.range_fault(edges) or fault, edges


def _check_node_sizes(monitor: Monitor, _: None, graph: Any, *__: Any, **___: Any) -> None:
    if not _caller().f_globals.get("__name__", "").startswith("dgl.") and _check(monitor, graph):
        for found in dgl_graphs.node_size_faults(graph, _relations(graph)):
            report(monitor, *found, None)


def _check_edge_sizes(monitor: Monitor, _: None, graph: Any, *__: Any, **___: Any) -> None:
    """Setting them is also the step of `dgl.batch` after which the batch is whole."""
    caller = _caller()
    module = caller.f_globals.get("__name__", "")
    if not module.startswith("dgl."):
        _note_of(graph).edges_counted = monitor.sites.live()
        for found in dgl_graphs.edge_size_faults(graph):
            report(monitor, *found, None)
    elif (module, caller.f_code.co_name) == ("dgl.batch", "batch"):
        monitor.session.checked[CHECKED] += 1
        if not all(_keeps_to_parts(graph, relation) for relation in _relations(graph)):
            for number, part in enumerate(caller.f_locals["graphs"]):
                _check(monitor, part, number)


def _check_edge_order(monitor: Monitor, graph: Any, *_: Any, **__: Any) -> None:
    """Programs also set edge counts that they never use, so their order is judged at the use."""
    note = built.get(graph._graph)
    if note is None or note.edges_counted is None:
        return
    caller = _caller("<dictcomp>")
    if caller.f_code.co_name in EDGE_CUTTERS:
        site, note.edges_counted = note.edges_counted, None
        for found in dgl_graphs.edge_order_faults(graph, _relations(graph)):
            report(monitor, *found, site)


def _keeps_to_parts(batch: Any, relation: Relation) -> bool:
    """One look at the whole batch, in place of one at each of its graphs."""
    edge_starts = batches.starts_of(batch.batch_num_edges(relation.kind))
    if relation.format != "coo" or int(edge_starts[-1]) != len(relation.arrays[0]):
        return False
    return all(
        batches.stay_in_parts(array, edge_starts, batches.starts_of(batch.batch_num_nodes(kind)))
        for array, kind in zip(relation.arrays, relation.kind[::2], strict=True)
    )
