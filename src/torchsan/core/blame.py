"""From a check's fault to a finding: adds the line, the module, the origin and the batch."""

from __future__ import annotations

import torch

from torchsan.core.batches import Rows
from torchsan.core.fault import Context, Fault
from torchsan.core.origins import Origin
from torchsan.core.sites import Site
from torchsan.findings import Finding, Phase, Remark, catalogue


def finding_for(
    fault: Fault,
    site: Site,
    *,
    op: object,
    phase: Phase,
    step: int,
    origin: Origin | None,
    rows: Rows | None,
) -> Finding:
    context = _context(site, origin)
    details, remarks = dict(fault.details), list(fault.remarks)
    if context.origin is not None and not any(remark.title == "origin" for remark in remarks):
        value = details.get("value")
        subject = str(value) if isinstance(value, int) else "the value"
        remarks.insert(0, Remark("origin", f"{subject} was made at", context.origin))
    if site.module is not None:
        details["module_class"] = site.module[1]
    if rows is not None:
        remarks.insert(0, rows.remark())
        details.update(batch=rows.batch.number, batch_rows=list(rows.rows))
    return Finding(
        code=fault.code,
        family=catalogue.lookup(fault.code).family,
        severity=fault.severity,
        message=fault.message,
        hint=fault.hint if isinstance(fault.hint, str) else fault.hint(context),
        phase=phase,
        op=None if op is None else str(op),
        module=context.path,
        location=site.location,
        stack=site.stack,
        origin=context.origin,
        step=step,
        rank=torch.distributed.get_rank() if is_distributed() else None,
        details=details,
        label=fault.label,
        remarks=tuple(remarks),
    )


def _context(site: Site, origin: Origin | None) -> Context:
    modules = site.modules
    return Context(
        path=site.module and site.module[0],
        module=modules[0] if modules else None,
        model=modules[-1] if modules else None,
        location=site.location,
        stack=site.stack,
        origin=origin.site.location if origin else None,
        origin_op=origin.op if origin else None,
    )


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
