"""An out-of-memory error that ends the program: its cause, and the lines that hold the memory."""

import dataclasses
from collections import Counter
from typing import Any

from torch import OutOfMemoryError
from torch.nn import Parameter

from torchsan._compat.autograd import node_behind
from torchsan._compat.tensors import tensors_in
from torchsan.checks.memory import census
from torchsan.checks.memory.leaks import Leaks
from torchsan.checks.memory.sampling import Sampling
from torchsan.checks.memory.usage import Block, Usage, distinct
from torchsan.core import events, frames
from torchsan.core.fault import Fault
from torchsan.core.monitor import Monitor
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site, has_programs_words
from torchsan.findings import Place, Remark
from torchsan.findings.words import size
from torchsan.logs import allocations
from torchsan.logs.wordings import Known, known, read_error

CODE = "out-of-memory"
MOST_LINES = 5
_WORKERS = ("shared-memory", "worker-killed")


class Exhaustion:
    def __init__(self, monitor: Monitor, leaks: Leaks, sampling: Sampling) -> None:
        self._monitor = monitor
        self._leaks = leaks
        self._sampling = sampling
        self._failed_op: tuple[str, Any, list[list[int]], Site] | None = None
        monitor.rules.on_failure.append(self._op_failed)
        monitor.events.subscribe(events.ProgramFailed, lambda event: self._explain(event.error))

    def _op_failed(self, call: Call, error: Exception) -> Any:
        if _place_of(error):
            shapes = [list(each.shape) for each in tensors_in(call.args) if not each.is_nested]
            self._failed_op = str(error), call.op, shapes[:MOST_LINES], self._monitor.sites.here()
        return NotImplemented

    def _explain(self, error: Exception) -> None:
        if not isinstance(error, MemoryError | OutOfMemoryError) and has_programs_words(error):
            return
        reporter, site = self._monitor.reporter, Site.of_traceback(error.__traceback__)
        if place := _place_of(error):
            if draft := self._out_of_memory(error, place, site):
                reporter.send(draft, plain=error)
            return
        # The loader raises an error of its own from that of its signal handler.
        text = f"{error} {error.__cause__ or ''}"
        for entry in (known()[name] for name in _WORKERS if read_error(name, text) is not None):
            reporter.report(Fault(entry.code, entry.messages[-1], entry.advice), site, plain=error)
            return

    def _out_of_memory(self, error: Exception, place: str, site: Site) -> Draft | None:
        allocation = allocations.read(str(error))
        request, cause = allocation.figures.get("request", 0), allocation.cause
        try:
            usage = Usage(census.holders(frame for frame, _ in frames.of_error(error)))
            uses = _uses(usage, place)
            grown = self._leaks.compare(usage, self._sampling.now)
        except MemoryError:
            usage, uses, grown = Usage([]), [], []
        held = sum(block.size for *_, block in uses)
        op, label = None, ""
        if self._failed_op and self._failed_op[0] == str(error):
            _, op, shapes, site = self._failed_op
            label = f"on tensors of shape {', '.join(map(str, shapes))}" if shapes else ""
        if cause == "unknown":
            cause = "request" if request > held else "full"
        remarks = self._holdings(uses)
        details = {"cause": cause, "bytes": held, "allocator": allocation.figures}
        leak = next((each for each in grown if each.growth.size > held / 3), None)
        if leak is not None and cause in ("full", "fragmentation"):
            self._leaks.forget_waiting()
            draft = self._leaks.draft(leak, usage, site)
            fault = dataclasses.replace(
                draft.fault,
                code=CODE,
                severity="error",
                message=f"out of memory on the {place}, as {draft.fault.message}",
                details={**draft.fault.details, **details, "cause": "leak"},
                remarks=(*draft.fault.remarks, Remark("runs out", "at", site.location), *remarks),
            )
            return dataclasses.replace(draft, fault=fault)
        if isinstance(error, MemoryError):
            return None  # Python's or NumPy's, and no tensor is known to be the cause.
        entry = known()[f"{place}-{cause}"]
        message = entry.message(allocation.words)
        return Draft(Fault(CODE, message, _hint(entry), label, details, remarks=remarks), site, op)

    def _holdings(self, uses: list[tuple[str, str, Block]]) -> tuple[Remark, ...]:
        roles: Counter[str] = Counter()
        lines: Counter[tuple[str, Place | None]] = Counter()
        for role, holder, block in uses:
            roles[role] += block.size
            origin = self._monitor.origins.of(block.tensor)
            if origin and (place := origin.site.location):
                lines[
                    f"of {role}, allocated at",
                    dataclasses.replace(place, column=None, end_column=None),
                ] += block.size
            else:
                lines[f"of {role}{holder}", None] += block.size
        if not uses:
            return ()
        split = ", ".join(f"{size(count)} of {role}" for role, count in roles.most_common())
        largest = (each for each in lines.most_common(MOST_LINES) if each[1] >= roles.total() / 50)
        return (
            Remark("in use", split),
            *(Remark("held", f"{size(count)} {words}", place) for (words, place), count in largest),
        )


def _hint(entry: Known) -> str:
    return entry.advice or entry.causes[0]


def _place_of(error: Exception) -> str | None:
    if isinstance(error, MemoryError) or read_error("host", str(error)) is not None:
        return "host"
    return "device" if read_error("device", str(error)) is not None else None


def _uses(usage: Usage, place: str) -> list[tuple[str, str, Block]]:
    """Each storage of the host or the device once, with its role and the words for its holder."""
    found: dict[object, tuple[str, str, Block]] = {}
    for holder in usage.holders:
        for block in distinct(holder.tensors):
            role, words = "other tensors", f" in {holder.words}"
            if isinstance(block.tensor, Parameter):
                role, words = "weights", ""
            elif holder.name.endswith(".grad"):
                role, words = "gradients", ""
            elif holder.in_optimizer:
                role = "optimizer state"
            elif node_behind(block.tensor) is not None:
                role = "activations"
            if role == "weights" or block.key not in found:
                found[block.key] = role, words, block
    graph = usage.graph(tensor for holder in usage.holders for tensor in holder.tensors)
    saved = [("activations", " that autograd has saved", block) for block in graph.blocks]
    return [
        use for use in (*found.values(), *saved) if (use[2].key[0] == "cpu") == (place == "host")
    ]
