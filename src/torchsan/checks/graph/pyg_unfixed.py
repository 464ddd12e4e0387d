"""Graphs that were malformed as their constructor returned.

The next line may still fix one, so its verdict is held until the run ends.
"""

import dataclasses
import weakref
from typing import Any

from torchsan.checks.graph import ids, reporting
from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.core.fault import Fault
from torchsan.core.identity import ByIdentity
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark

MOST_HELD = 1000
_NEVER = Remark("note", "the graph was never fixed; no layer or batch has met it")


class _Unfixed:
    def __init__(
        self, monitor: Monitor, store: Any, edges: GraphEvidence | None, site: Site
    ) -> None:
        self.monitor = monitor
        self._site = site
        self._edges = edges
        """Kept only for as long as the graph holds the same ids."""
        self._fault: Fault | None = None
        self._store = weakref.ref(store, self._dropped)

    def _measure(self) -> None:
        edges, self._edges = self._edges, None
        with self.monitor.checking():
            if edges is not None:
                self._fault = ids.length_fault(edges) or ids.range_fault(edges)

    def _dropped(self, _: object) -> None:
        """Of the graphs that one line has built and dropped, the first stands for all."""
        reporter, key = self.monitor.reporter, ("dropped graph", self._site)
        if reporter.held(self):
            reporter.dismiss(self)
            self._measure()
            if self._fault and not reporter.held(key):
                reporter.hold(key, self, "end")

    def draft(self) -> Draft | None:
        edges, findings = self._edges, self.monitor.session.ledger.findings
        self._measure()
        met = (f for f in findings if f.family == "graph" and _NEVER not in f.remarks)
        if self._fault is None or self._fault.details["bound"] in {
            f.details.get("bound") for f in met
        }:
            return None
        fault = dataclasses.replace(self._fault, severity="warning", remarks=(_NEVER,))
        return reporting.draft(self.monitor, fault, edges, self._site, self._site)


_by_store: ByIdentity[weakref.ref[_Unfixed]] = ByIdentity()


def hold(monitor: Monitor, store: Any, edges: GraphEvidence | None, site: Site) -> None:
    if len(_by_store) < MOST_HELD:
        unfixed = _Unfixed(monitor, store, edges, site)
        _by_store.set(store, weakref.ref(unfixed))
        monitor.reporter.hold(unfixed, unfixed, "end")


def dismiss(store: Any) -> None:
    if (reference := _by_store.get(store)) and (unfixed := reference()):
        unfixed.monitor.reporter.dismiss(unfixed)


def dismiss_all(graph: Any) -> None:
    """The program looks for malformed graphs itself."""
    for store in graph.stores:
        dismiss(store)
