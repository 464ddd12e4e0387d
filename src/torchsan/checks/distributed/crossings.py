"""Follows NaN and Inf through collectives: what this rank sent, and what it only received."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch, distributed
from torchsan._compat.ops import OpInfo, op_info
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite.evidence import NAN, Evidence
from torchsan.checks.nonfinite.source import Birth, Cell, Hop, Trail, foremost
from torchsan.core import measuring
from torchsan.core.fault import Fault
from torchsan.core.ignoring import EVERY_CODE, ignored_codes
from torchsan.core.monitor import Monitor
from torchsan.core.origins import UNKNOWN
from torchsan.core.rules import Kernel
from torchsan.core.sites import Site

MOST_SENT = 4096
NO_TRANSFER = frozenset(
    ["barrier", "monitored_barrier", "check_for_nan", "wait_tensor", "_wrap_tensor_autograd"]
)
ONLY_SEND = frozenset(["send", "isend"])
ONLY_RECEIVE = frozenset(["recv", "recv_any_source", "irecv"])

RECEIVED = Fault(
    "nonfinite-input",
    "the gradients came out of a collective non-finite, and no rank saw a nan or inf go in",
    "if each rank's gradients are finite, their sum overflowed: reduce them in float32. If a rank "
    "runs compiled code, or runs without torchsan, the value may have been born there",
)


def is_local_accident(trail: Trail) -> bool:
    return trail.is_accident and trail.birth.kind != "unseen"


class Crossings:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._sent: deque[Cell] = deque(maxlen=MOST_SENT)
        self._latest: OpInfo | None = None
        """The last collective since the last update."""

    def sent(self) -> Iterable[Trail]:
        """The accidents that left this rank since the last update. Its own shard may be fine."""
        trails = filter(None, (cell.trail for cell in self._sent))
        return (trail for trail in trails if is_local_accident(trail) and not trail.birth.tested)

    def forget(self) -> None:
        self._sent.clear()
        self._latest = None

    def around(self, op: Any, kernel: Kernel) -> Kernel:
        if op is torch.ops.aten.copy_.default:
            return functools.partial(self._copy, kernel)
        if op.namespace not in distributed.COLLECTIVES or op_info(op).name in NO_TRANSFER:
            return kernel
        info = op_info(op)

        def followed(*args: Any, **kwargs: Any) -> Any:
            result = kernel(*args, **kwargs)
            with self._monitor.checking():
                self._crossed(info, info.bind(args, kwargs), result)
            return result

        return followed

    def _copy(self, kernel: Kernel, target: Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
        """Some collectives end with a copy from a buffer that was filled in a thread of gloo's."""
        monitor = self._monitor
        if self._latest is not None and type(source) is Tensor:
            with monitor.checking():
                makers, arrival = monitor.origins.makers(source), monitor.trails.cell(target)
                if isinstance(arrival, _Arrival) and makers is UNKNOWN:
                    self._arrives(source, arrival.info, arrival.own)
                elif (
                    makers[0].is_allocation
                    and monitor.phase() == "backward"
                    and _says_nothing(monitor.trails.cell(source))
                ):
                    self._arrives(source, self._latest, [])  # DDP's bucket, after a comm hook.
        return kernel(target, source, *args, **kwargs)

    def _crossed(self, info: OpInfo, bound: dict[str, Any], result: Any) -> None:
        monitor, self._latest = self._monitor, info
        inputs = {name: each for name, each in bound.items() if not name.startswith("out")}
        outputs = [each for name, each in bound.items() if name not in inputs]
        cells = map(monitor.trails.cell, () if info.name in ONLY_RECEIVE else tensors_in(inputs))
        own = [cell for cell in cells if cell is not None and not isinstance(cell, _Arrival)]
        self._sent.extend(own)
        if info.name in ONLY_SEND:
            return
        # With neither an output nor a result, it works in place.
        for tensor in list(tensors_in([outputs, result])) or tensors_in(inputs):
            self._arrives(tensor, info, own)

    def _arrives(self, tensor: Tensor, info: OpInfo, own: list[Cell]) -> None:
        values = dispatch.stored_values(tensor)
        if values is not None and values.dtype in measuring.SCANNED:
            arrival = _Arrival(values, info, own, self._monitor)
            setattr(values.untyped_storage(), self._monitor.trails.mark, arrival)


class _Arrival(Cell):
    """A collective returns before its values are there, so they are measured at their first use."""

    def __init__(self, values: Tensor, info: OpInfo, own: list[Cell], monitor: Monitor) -> None:
        self._storage = weakref.ref(values.untyped_storage())
        self._dtype = values.dtype
        self.info = info
        self.own = own
        self._phase = monitor.phase()
        self._step = monitor.session.step

    @functools.cached_property
    def trail(self) -> Trail | None:  # type: ignore[override]
        if (storage := self._storage()) is None:
            return None
        result = measuring.measured("result", measuring.all_of(storage, self._dtype))
        if not result.holds:
            return None
        evidence = Evidence(self.info.name, self._phase, (), result)
        hop = Hop(self.info.label, _elsewhere(), self._phase, evidence.bore)
        # Outside the backward pass, another rank's Inf may well be a mask or a marker.
        is_accident = NAN in result.holds or self._phase == "backward"
        birth = Birth(hop, "unseen" if is_accident else "constant", self._step, evidence, RECEIVED)
        return foremost([*(cell.trail for cell in self.own), Trail(birth, (hop,))])

    def __reduce__(self) -> tuple[Any, ...]:
        return Cell, ()


def _says_nothing(cell: Cell | None) -> bool:
    """Whether there is no cell, or only that of an earlier arrival that was found finite."""
    return cell is None or (isinstance(cell, _Arrival) and vars(cell).get("trail", ...) is None)


def was_received(trail: Trail) -> bool:
    return trail.birth.fault is RECEIVED


@functools.cache
def _elsewhere() -> Site:
    """The site of a birth on another rank. Every code is silenced there: that rank reports it."""
    token = ignored_codes.set(frozenset([EVERY_CODE]))
    site = Site(())
    ignored_codes.reset(token)
    return site
