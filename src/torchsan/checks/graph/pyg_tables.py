"""Tells a lookup table from the rows of a batch, when it has just as many.

A table stays as it is from batch to batch, and a batch's rows do not. So a wrong shift that rests
on the number of rows alone waits for the next batch.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from torchsan.checks.graph import pyg_history, pyg_shifts
from torchsan.checks.graph.pyg_graphs import Flaw, dense
from torchsan.checks.graph.reporting import as_warning, draft
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft

MOST_TABLES = 1024


class Doubt(NamedTuple):
    verdict: Draft | None
    store: weakref.ref[Any]
    indexed: weakref.ref[Any]
    """The storage of the tensor that may be a table."""

    def draft(self) -> Draft | None:
        return self.verdict


class Tables:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._known: set[tuple[str, int]] = set()
        """Each attribute that has indexed a table, with that table's rows."""
        self._reporter = monitor.reporter
        self._wrong: set[str] = set()
        """The attributes that are known to index the rows of their batch."""

    def has(self, store: Any, key: str, rows: int) -> bool:
        """Whether the attribute is known to index a table of that many rows."""
        if pyg_shifts.is_foreign(store, key, rows):
            self._add(key, rows)
        return (key, rows) in self._known

    def may_be_one(self, indexed: Tensor, rows: int, store: Any, key: str, flaw: Flaw) -> bool:
        """For an attribute that has the `flaw` unless `indexed` is a table."""
        if dense(indexed) is not indexed:
            return False
        used, storage = self._monitor.sites.live(), indexed.untyped_storage()
        held: dict[Any, Doubt] = self._reporter.all_held(Doubt)
        doubts = {use: doubt for use, doubt in held.items() if use[1] == key}
        earlier = [doubt for doubt in doubts.values() if doubt.store() is not store]
        buffers = (buffer for module in used.modules for buffer in module.buffers(recurse=False))
        if any(doubt.indexed() is storage for doubt in earlier) or _holds(buffers, storage):
            self._add(key, rows)
            return True
        is_batchs = indexed.requires_grad or _holds(store._mapping.values(), storage)
        if is_batchs or earlier or key in self._wrong:
            self._wrong.add(key)
            for use in doubts:
                self._reporter.dismiss(use)
            return False
        built, monitor = pyg_history.blamed(flaw), self._monitor
        verdict = None
        # If there is no second batch, one number for each node is most likely the node's kind.
        if not pyg_shifts.is_per_node(store, key):
            verdict = draft(monitor, as_warning(flaw.fault), None, built and built.site, used)
        verdict = verdict and dataclasses.replace(verdict, step=monitor.session.step)
        doubt = Doubt(verdict, weakref.ref(store), weakref.ref(storage))
        self._reporter.hold((Doubt, key, rows), doubt, "end")
        return True

    def _add(self, key: str, rows: int) -> None:
        self._reporter.dismiss((Doubt, key, rows))
        if len(self._known) < MOST_TABLES:
            self._known.add((key, rows))


def _holds(values: Iterable[object], storage: object) -> bool:
    tensors = (tensor for value in values if (tensor := dense(value)) is not None)
    return any(tensor.untyped_storage() is storage for tensor in tensors)
