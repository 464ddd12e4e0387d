"""Graphs that were malformed as their constructor returned.

The next line may still mend one, so it is reported only if it is dropped as it is, or the run ends.
"""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

from torchsan.checks.graph import ids
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.checks.graph.pyg_graphs import Flaw
from torchsan.checks.graph.reporting import as_warning, report
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Remark

MOST_SUSPECTS = 1000


@dataclass
class Suspect:
    monitor: Monitor
    site: Site
    edges: GraphEvidence | None
    """Held only for as long as the graph holds the same ids."""
    watcher: weakref.ref[Any] | None = None
    fault: Fault | None = None

    def settle(self, _: object = None) -> None:
        edges, self.edges = self.edges, None
        with self.monitor.checking():
            if edges is not None:
                self.fault = ids.length_fault(edges) or ids.range_fault(edges)


_open: dict[int, Suspect] = {}
_dropped: dict[Site, Suspect] = {}


def add(monitor: Monitor, store: Any, flaw: Flaw, site: Site) -> None:
    def dropped(_: object) -> None:
        if suspect := _open.pop(key, None):
            suspect.settle()
            if suspect.fault and len(_dropped) < MOST_SUSPECTS:
                _dropped.setdefault(site, suspect)

    key = id(store)
    if len(_open) < MOST_SUSPECTS:
        _open[key] = Suspect(monitor, site, flaw.edges, weakref.ref(store, dropped))


def clear(store: Any) -> None:
    _open.pop(id(store), None)


def clear_all(graph: Any) -> None:
    """The program looks for malformed graphs itself."""
    for store in graph.stores:
        clear(store)


def report_all(monitor: Monitor) -> None:
    tables: list[dict[Any, Suspect]] = [_dropped, _open]
    known = {f.details.get("bound") for f in monitor.session.ledger.findings if f.family == "graph"}
    for table in tables:
        for key in [key for key, suspect in list(table.items()) if suspect.monitor is monitor]:
            suspect = table.pop(key)
            edges = suspect.edges
            suspect.settle()
            if suspect.fault is not None and suspect.fault.details["bound"] not in known:
                never = Remark("note", "the graph was never mended; no layer or batch has met it")
                fault = dataclasses.replace(as_warning(suspect.fault), remarks=(never,))
                report(monitor, fault, edges, suspect.site, suspect.site)
