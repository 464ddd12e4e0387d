"""In the checked program: finds the calls behind an error, and leaves copies in the spool."""

import dataclasses
import sys
import weakref
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from torchsan import files
from torchsan._compat import autograd
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import causes
from torchsan.checks.nonfinite.traces import Source
from torchsan.checks.nonfinite.tracker import SourceFound, Tracker
from torchsan.core.events import BackwardStarts
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.findings import Finding, Place
from torchsan.repro import case, spool
from torchsan.repro.case import Case, KeptCall, KeptGraph
from torchsan.repro.recent import Recent, Seen, is_readable, target_of
from torchsan.repro.spool import NoReproducer

MOST_CANDIDATES = 4
MOST_SOURCES = 64
MOST_BYTES_OF_SOURCES = 256 << 20
_GONE = "the operands of the op were gone, or too large to keep, when the fault came to light"


class Capturer:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._recent = Recent(monitor)
        self._sources: weakref.WeakKeyDictionary[Source, tuple[list[KeptCall], int]] = (
            weakref.WeakKeyDictionary()
        )
        """A source lives as long as a tensor holds its NaN. With the bytes that its calls take."""

    def install(self) -> None:
        monitor = self._monitor
        monitor.rules.around(lambda info: not info.is_idle, self._recent.around_op)
        monitor.events.subscribe(BackwardStarts, self._recent.before_backward)
        monitor.events.subscribe(SourceFound, lambda event: self._found(*event))
        monitor.reporter.enrichers.append(self._enrich)
        self._monitor.session.undo.callback(self._recent.clear)
        self._monitor.session.undo.callback(self._sources.clear)

    def _found(self, source: Source, info: OpInfo, bound: dict[str, Any] | None) -> None:
        sizes = [size for _, size in self._sources.values()]
        if len(sizes) >= MOST_SOURCES or sum(sizes) > MOST_BYTES_OF_SOURCES:
            return
        try:
            calls = self._calls_at_source(source, info, bound)
        except NoReproducer:
            return  # The reason comes up again if it does damage.
        size = sum(case.size_of(each.values) for call in calls for each in call.operands)
        self._sources[source] = calls, size
        if calls and get_worker_info() is not None:
            folder = self._monitor.session.spool.folder
            path = spool.for_source(folder, source.hop.op, source.hop.site.location)
            if not path.exists():
                Case(calls).save(path)

    def _calls_at_source(
        self, source: Source, info: OpInfo, bound: dict[str, Any] | None
    ) -> list[KeptCall]:
        location = source.hop.site.location
        here = self._recent.at(location)
        if source.fault is causes.NEGATIVE_DETERMINANT:
            return _kept(seen for seen in here if seen.info.name == "_linalg_slogdet")
        if source.evidence.node and bound is None:  # The node has long since run.
            return _kept((seen for seen in here if seen.node is not None), backward=True)
        if source.evidence.node:
            return self._forward_call()
        if bound is None:
            return self._calls_at(location, source.hop.op)
        target = target_of(bound)
        calls = self._recent.newest_first()
        own = next((seen for seen in calls if seen.info is info and seen.target == target), None)
        if own is not None and (own.site.location, info.label) != (location, source.hop.op):
            return [*self._from_blamed_to(own, source), *self._calls_at(location, source.hop.op)]
        if info.written:
            return _kept([own] if own else [])
        return [_keep(info, bound)]

    def _from_blamed_to(self, last: Seen, source: Source) -> list[KeptCall]:
        """An earlier op is to blame, say for an eps that became 0: keep the ops in between."""
        blamed = source.hop.op, source.hop.site.location
        way = self._recent.way(lambda seen: (seen.info.label, seen.site.location) == blamed, last)
        if way is None:
            return []
        earlier = None
        for seen, argument in reversed(way):
            earlier = argument, dataclasses.replace(_keep(seen.info, seen.bound), earlier=earlier)
        return [dataclasses.replace(_keep(last.info, last.bound), earlier=earlier)]

    def _forward_call(self) -> list[KeptCall]:
        seen = self._recent.forward_of_running_node()
        return _kept([seen] if seen else [], backward=True)

    def _enrich(self, finding: Finding, evidence: object) -> Finding:
        if finding.severity == "error" and finding.family in spool.FAMILIES:
            folder = self._monitor.session.spool.folder
            try:
                self._case(finding, evidence).save(spool.for_finding(folder, finding))
            except NoReproducer as reason:
                folder.mkdir(mode=0o700, exist_ok=True)
                files.write_text(spool.for_reason(folder, finding), str(reason))
        return finding

    def _case(self, finding: Finding, evidence: object) -> Case:
        if finding.family == "graph" and not isinstance(evidence, Call):
            return Case([], _kept_graph(finding, evidence))
        if finding.family == "shape":
            from torchsan.repro import mismatches

            return Case([mismatches.kept_call(evidence)])  # type: ignore[arg-type]
        calls = self._calls(finding, evidence) or self._calls_at(finding.location, finding.op)
        if not calls:
            raise NoReproducer(_GONE)
        return Case(calls, shadow=self._monitor.settings.shadow)

    def _calls(self, finding: Finding, evidence: object) -> list[KeptCall]:
        if isinstance(evidence, Source):
            if evidence.kind != "produced":
                return self._calls_that_took(evidence, finding.op)
            return self._sources.get(evidence, ([], 0))[0]
        if not isinstance(evidence, Call):
            return []
        forward = self._forward_call() if autograd.in_backward() else []
        return [*forward, _keep(evidence.info, evidence.bound)]

    def _calls_that_took(self, source: Source, op: str | None) -> list[KeptCall]:
        """No op produced the value, so the script shows what the blamed op, or the next, made of it."""

        def holds_it(tensor: Tensor) -> bool:
            trace = self._monitor.part(Tracker).of(tensor)
            return trace is not None and trace.source is source

        takers = [
            seen
            for seen in reversed(self._recent.newest_first())
            if not seen.info.moved
            and not seen.info.is_arrival
            and any(map(holds_it, tensors_in(seen.bound)))
        ]
        if not takers:
            raise NoReproducer("no op computed this value, and none that took it in was seen")
        return _kept(sorted(takers, key=lambda seen: seen.info.label != op))

    def _calls_at(self, location: Place | None, op: str | None) -> list[KeptCall]:
        return _kept(seen for seen in self._recent.at(location) if seen.info.label == op)


def _kept_graph(finding: Finding, edges: object) -> KeptGraph:
    from torchsan.checks.graph.evidence import GraphEvidence

    if not isinstance(edges, GraphEvidence):
        in_dgl = any("dgl" in Path(place.file).parts for place in finding.stack if place.library)
        return KeptGraph("dgl" if in_dgl or "torch_geometric" not in sys.modules else "pyg")
    ends = {"source": edges.source, "target": edges.target}
    copies = {name: ids.detach().to("cpu", copy=True) for name, ids in ends.items()}
    counts = edges.source_count, edges.target_count
    return KeptGraph(edges.library, copies, counts, edges.edge_type)


def _kept(calls: Iterable[Seen], *, backward: bool = False) -> list[KeptCall]:
    return [
        _keep(seen.info, seen.bound, (seen.gradients or []) if backward else None)
        for seen in islice(calls, MOST_CANDIDATES)
    ]


def _keep(info: OpInfo, bound: dict[str, Any], gradients: list[Any] | None = None) -> KeptCall:
    if info.op.namespace != "aten":
        raise NoReproducer(f"`{info.label}` is not one of PyTorch's own ops")
    if not all(map(is_readable, tensors_in([bound, gradients]))):
        raise NoReproducer("an operand is a nested, quantized or wrapped tensor")
    return case.keep(info, bound, gradients)
