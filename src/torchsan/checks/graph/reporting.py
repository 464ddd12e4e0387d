"""Reports a graph's fault at the line that built the graph, which may be long before its use."""

import dataclasses
from typing import Any

from torchsan.checks.graph.evidence import GraphEvidence
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark

CHECKED = "graph"


def report(
    monitor: Monitor,
    fault: Fault,
    edges: GraphEvidence | None,
    built: Site | None,
    used: Site | None = None,
    *,
    changed: bool = False,
    plain: Exception | None = None,
    raises: bool | None = None,
    **known: Any,
) -> None:
    if found := draft(monitor, fault, edges, built, used, changed):
        monitor.reporter.send(dataclasses.replace(found, **known), plain=plain, raises=raises)


def draft(
    monitor: Monitor,
    fault: Fault,
    edges: GraphEvidence | None,
    built: Site | None,
    used: Site | None,
    changed: bool = False,
) -> Draft | None:
    """With `changed`, the ids were written in place since `built`: that write is to blame."""
    used = used or monitor.sites.live()
    if monitor.reporter.ignores(fault.code, used):
        return None
    origin = _origin(monitor, fault, edges)
    site, remarks = built or used, list(fault.remarks)
    if changed and origin is not None:
        remarks.append(Remark("note", "this changed ids in place, in the graph of", site.location))
        site = origin.site
    elif changed:
        remarks.append(Remark("note", "the ids were changed in place after this line"))
    if used.location is not None and used.line != site.line:
        remarks.append(Remark("used", "the graph was used at", used.location))
    if origin is not None and origin.site.line == site.line:
        origin = None
    fault = dataclasses.replace(fault, remarks=tuple(remarks))
    return Draft(fault, site, origin=origin, evidence=edges)


def as_warning(fault: Fault) -> Fault:
    return dataclasses.replace(fault, severity="warning")


def _origin(monitor: Monitor, fault: Fault, edges: GraphEvidence | None) -> Origin | None:
    if edges is None or "end" not in fault.details:
        return None
    return monitor.origins.of(getattr(edges, fault.details["end"]), fault.details["value"])
