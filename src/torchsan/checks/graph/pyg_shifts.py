"""Judges what batching added to an attribute, once the attribute is used as an index."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.graph import pyg_history, shifts
from torchsan.checks.graph.pyg_graphs import Flaw, dense, holds_ids, overrides
from torchsan.core.identity import ByIdentity
from torchsan.core.ranges import INTEGERS

MOST_BATCHES = 8
FEWEST_COMPARED = 4
"""Fewer values than this may be equal by chance."""


@dataclass
class Layout:
    """How a batch is divided among its graphs, in plain numbers."""

    divisions: dict[int, list[tuple[str, list[int]]]] = field(default_factory=dict)
    """By their total: what is divided, and where each graph's share of it starts."""
    shifts: dict[tuple[Any, str], list[list[int]]] = field(default_factory=dict)
    """By store and integer attribute: each graph's shift, for each row that has its own."""
    doubted: dict[int, list[tuple[Any, str]]] = field(default_factory=dict)

    def is_in_step(self, name: tuple[Any, str], bound: int) -> bool:
        return any(starts[:-1] in self.shifts[name] for _, starts in self.divisions.get(bound, ()))


_layouts: ByIdentity[Layout] = ByIdentity()
_batches: deque[weakref.ref[Any]] = deque(maxlen=MOST_BATCHES)


def forget() -> None:
    _layouts.clear()
    _batches.clear()


def remember(batch: Any) -> None:
    _batches.append(weakref.ref(batch))


def _table(batch: Any, store: Any, name: str) -> Any:
    """PyG keeps `_slice_dict` and `_inc_dict` on the batch's global store."""
    table = vars(batch.stores[0]).get(name) or {}
    return table if store._key is None else table.get(store._key, {})


def _layout(batch: Any) -> Layout:
    if (layout := _layouts.get(batch)) is not None:
        return layout
    layout = _layouts.set(batch, Layout())
    for store in batch.stores:
        nodes = f"`{store._key}` nodes" if store._key else "nodes"
        found = [(nodes, store._mapping.get("ptr"))]
        added = _table(batch, store, "_inc_dict")
        for key, starts in _table(batch, store, "_slice_dict").items():
            found.append(("edges" if key == "edge_index" else f"rows of `{key}`", starts))
            values, shift = dense(store._mapping.get(key)), added.get(key)
            if values is not None and values.dtype in INTEGERS and isinstance(shift, Tensor):
                layout.shifts[store._key, key] = shift.reshape(len(shift), -1).t().tolist()
        for rows, starts in found:
            if isinstance(starts, Tensor) and starts.dim() == 1 and len(starts) > 2:
                numbers = starts.tolist()
                if numbers[-1] >= len(numbers):  # One row for each graph needs no index.
                    layout.divisions.setdefault(numbers[-1], []).append((rows, numbers))
    return layout


def is_foreign(store: Any, key: str, bound: int) -> bool:
    """Whether the attribute is of a batch of several graphs in which nothing has `bound` rows."""
    layout = _layout(store._parent())
    is_batched = (store._key, key) in layout.shifts and bool(layout.divisions)
    return is_batched and bound not in layout.divisions


def is_per_node(store: Any, key: str) -> bool:
    starts = _table(store._parent(), store, "_slice_dict").get(key)
    nodes = store._mapping.get("ptr")
    return starts is not None and nodes is not None and starts.tolist() == nodes.tolist()


def flaw_of(store: Any, key: str, index: Tensor, bound: int | None, is_table: bool) -> Flaw | None:
    """`index` is a view of the attribute. It indexes `bound` rows: a model's own, if `is_table`."""
    batch, name = store._parent(), (store._key, key)
    past, layout = pyg_history.assignment((store, key)), _layout(batch)
    if past is None or not past.batched or name not in layout.shifts:
        return None
    if pyg_history.is_changed((store, key)) or (bound and layout.is_in_step(name, bound)):
        return None
    divisions = [] if is_table or bound is None else layout.divisions.get(bound, [])
    nodes = store._mapping.get("ptr")
    by_name = "index" in key and not holds_ids(key)
    by_name = by_name and nodes is not None and not overrides(batch, "__inc__")
    if not (divisions or by_name) or (attribute := _shifted(store, key, index)) is None:
        return None
    fault = next(filter(None, (shifts.misplaced_fault(attribute, *d) for d in divisions)), None)
    if fault is None and by_name and "edge_index" in key:
        fault = shifts.overlap_fault(attribute, nodes.tolist())
    elif fault is None and by_name:
        fault = shifts.needless_fault(attribute, nodes.tolist(), is_table)
    return Flaw(fault, subject=(store, key)) if fault else None


def _shifted(store: Any, key: str, index: Tensor) -> shifts.Shifted | None:
    batch, values = store._parent(), dense(store[key])
    sizes = _table(batch, store, "_slice_dict")[key].diff().tolist()
    if values is None or not values.is_contiguous() or values.dtype is not index.dtype:
        return None
    dim = batch.__cat_dim__(key, values, store) or 0
    if values.storage_offset() or values.shape[dim] != sum(sizes):
        return None
    added, graphs = (
        torch.empty_like(values, dtype=torch.long),
        torch.empty_like(values, dtype=torch.long),
    )
    parts = zip(added.split(sizes, dim), graphs.split(sizes, dim), strict=True)
    for number, (shift, graph) in enumerate(parts):
        shift.copy_(_table(batch, store, "_inc_dict")[key][number])
        graph.fill_(number)
    view = index.shape, index.stride(), index.storage_offset()
    return shifts.Shifted(key, index, added.as_strided(*view), graphs.as_strided(*view))


def copies_in(index: Tensor, bound: int) -> Iterator[tuple[Any, str, Tensor]]:
    """The rows or columns of doubtful attributes that `index` is a copy of.

    Layers copy their edges to add self-loops, and users to make them contiguous.
    """
    for reference in list(_batches):
        if (batch := reference()) is None or bound not in (layout := _layout(batch)).divisions:
            continue
        if bound not in layout.doubted:
            layout.doubted[bound] = [n for n in layout.shifts if not layout.is_in_step(n, bound)]
        for store_key, key in layout.doubted[bound]:
            store = next((each for each in batch.stores if each._key == store_key), None)
            values = None if store is None else dense(store._mapping.get(key))
            if values is None or values.dim() != 2 or not values.is_cpu:
                continue
            for dim in (0, 1):
                length = values.shape[1 - dim]
                fits = length >= FEWEST_COMPARED and len(index) in (length, length + bound)
                for line in values.unbind(dim) if fits and values.shape[dim] <= 4 else ():
                    if torch.equal(line, index[:length]):
                        yield store, key, line
