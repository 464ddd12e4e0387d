"""Sees a graph's attributes being used as an index: in a layer, or in the program's own code."""

import dataclasses
import threading
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torchsan._compat import dispatch
from torchsan.checks.graph import (
    ids,
    pyg_failures,
    pyg_graphs,
    pyg_history,
    pyg_shifts,
    pyg_unfixed,
)
from torchsan.checks.graph.pyg_graphs import Flaw, dense
from torchsan.checks.graph.pyg_tables import Tables
from torchsan.checks.graph.reporting import as_warning
from torchsan.core.events import PreconditionBroken, PreconditionChecked, ValueRead
from torchsan.core.monitor import Monitor
from torchsan.core.preconditions import IndexRule
from torchsan.core.ranges import INTEGERS
from torchsan.core.rules import Call

LOOKUPS = ("embedding", "_embedding_bag", "nll_loss", "one_hot", "multi_margin")
"""These ops index a model's own table or its classes, never the rows of a batch."""
READS = ("index", "index_select", "gather", "embedding")


class Indexing(threading.local):
    def __init__(self, monitor: Monitor, tables: Tables) -> None:
        self._monitor = monitor
        self._tables = tables
        self._cause: Flaw | None = None
        """Why the index that was last seen is about to be refused."""

    def used(self, event: PreconditionChecked) -> None:
        call, rule = event
        self._cause = None
        if not isinstance(rule, IndexRule) or (index := dense(rule.subject)) is None:
            return
        held = pyg_history.holder(index)
        if self._monitor.log.defers(index):
            # The verdict comes with the next read, and a graph made in the step may be gone by then.
            graph = held[0]._parent() if held else next(pyg_history.recent_graphs(), None)
            self._monitor.log.hold(graph)
        if held is not None:
            self._judge(call, rule, *held, index)
        elif index.dim() and index.is_cpu and not any(index.stride()[1:]):
            line = (
                index if index.dim() == 1 else index.as_strided(index.shape[:1], index.stride()[:1])
            )
            for found in pyg_shifts.copies_in(line, rule.bound):
                self._judge(call, rule, *found)
            if pyg_history.rewired and rule.holds():
                self._check_rewired(rule.bound)

    def _check_rewired(self, bound: int) -> None:
        """A layer that adds self-loops indexes with a copy of the edges: go by the node count."""
        waiting = list(pyg_history.rewired)
        pyg_history.rewired.clear()
        for reference in waiting:
            if (store := reference()) is None or (graph := store._parent()) is None:
                continue
            if pyg_graphs.node_count(graph, store)[0] != bound or not pyg_failures.in_layer():
                pyg_history.rewired.append(reference)
            elif flaw := pyg_graphs.crossing_flaw(graph, store):
                pyg_history.report(self._monitor, flaw._replace(fault=as_warning(flaw.fault)))

    def refused(self, event: PreconditionBroken) -> bool:
        cause, self._cause = self._cause, None
        flaw = cause or pyg_failures.behind_index(event.fault)
        if flaw is not None:
            error = dataclasses.replace(flaw.fault, severity="error")
            pyg_history.report(
                self._monitor, flaw._replace(fault=error), plain=event.plain, raises=event.raises
            )
        return flaw is not None

    def leaves(self, event: ValueRead) -> None:
        values = dense(event.tensor)
        if values is None or values.dtype not in INTEGERS or event.to == "file":
            return
        held = pyg_history.holder(values)
        if held and (flaw := pyg_shifts.flaw_of(*held, values, None, False)):
            pyg_history.report(self._monitor, flaw._replace(fault=as_warning(flaw.fault)))

    def _judge(self, call: Call, rule: IndexRule, store: Any, key: str, index: Tensor) -> None:
        judged = pyg_history.history(store).judged
        use = key, rule.bound, index.storage_offset(), dispatch.version(index)
        if use in judged:
            return
        judged.add(use)
        op = call.info.name
        flaw = self._shift_flaw(call.args[0], op, rule.bound, store, key, index)
        flaw = flaw or self._id_flaw(store, key, rule, op)
        if flaw is None:
            return
        judged.discard(use)
        if rule.holds():
            pyg_history.report(self._monitor, flaw)
        else:
            self._cause = flaw

    def _shift_flaw(
        self, indexed: Any, op: str, rows: int, store: Any, key: str, index: Tensor
    ) -> Flaw | None:
        is_table = op.startswith(LOOKUPS) or isinstance(indexed, Parameter)
        bound = None if self._tables.has(store, key, rows) else rows
        flaw = pyg_shifts.flaw_of(store, key, index, bound, is_table)
        if flaw is None:
            return None
        for cause in pyg_history.pinned_flaws(store):
            name = cause.fault.details.get("attribute")
            if name and pyg_graphs.rows(store._parent(), store, name) == rows:
                flaw = cause  # The shift is right, and the indexed features are too many or few.
        if pyg_failures.in_layer():
            return flaw
        rests_on_rows = op in READS and not pyg_shifts.flaw_of(store, key, index, None, is_table)
        if rests_on_rows and self._tables.may_be_one(indexed, rows, store, key, flaw):
            return None
        return flaw._replace(fault=as_warning(flaw.fault))

    def _id_flaw(self, store: Any, key: str, rule: IndexRule, op: str) -> Flaw | None:
        """What indexing lets pass: a negative id, or one of another graph in the batch."""
        graph, past = store._parent(), pyg_history.assignment((store, key))
        key = "src" if key == "dst" else key
        if key not in pyg_graphs.id_keys(graph, store):
            return None
        as_batched = past is not None and past.batched and pyg_graphs.is_batch(graph)
        if as_batched and not pyg_history.is_changed((store, key)):
            # Batching has checked it, and has left the fault of ids that were left over for now.
            return Flaw(past.cause, subject=(store, key)) if past and past.cause else None
        if self._monitor.log.defers(rule.subject):
            self._monitor.session.cannot_see(
                "edges between the graphs of a batch on an accelerator"
            )
            return None
        if not ids.within(rule.subject, None):
            return pyg_graphs.range_flaw(graph, store, key, pyg_graphs.edges_of(graph, store, key))
        if not ids.within(rule.subject, rule.bound):
            return None
        if op in READS and rule.bound != pyg_graphs.node_count(graph, store)[0]:
            pyg_unfixed.dismiss(store)  # The nodes are the rows of some other tensor.
        flaw = pyg_graphs.crossing_flaw(graph, store) if key == "edge_index" else None
        return flaw and flaw._replace(fault=as_warning(flaw.fault))
