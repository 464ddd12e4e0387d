"""Family `precision`: runs doubtful ops again in a wider dtype, and follows what was lost.

Each observer says which calls it wants to see. Values that a dtype lost travel on as wide copies, so a
fault is reported, or repaired, only where it changes a result.
"""

from typing import Any

import torch

from torchsan import families
from torchsan._compat import devices, dispatch, ops
from torchsan._compat.ops import OpInfo
from torchsan.checks.precision import dtypes
from torchsan.checks.precision.arrivals import RoundedArrivals
from torchsan.checks.precision.cancellation import Differences, Divergences
from torchsan.checks.precision.constants import RefusedConstants
from torchsan.checks.precision.float8 import SaturatingCasts
from torchsan.checks.precision.floats import Floats
from torchsan.checks.precision.gradients import VanishingGradients
from torchsan.checks.precision.held import HeldLosses
from torchsan.checks.precision.lost import NanCauses
from torchsan.checks.precision.on_device import DeviceLooks
from torchsan.checks.precision.rounded import RoundedIntegers
from torchsan.checks.precision.runs import Observer, Run
from torchsan.checks.precision.screening import dtypes_of, may_be_wanted
from torchsan.checks.precision.shadow import Shadow
from torchsan.checks.precision.sums import RunningSums, ScatteredSums
from torchsan.checks.precision.wide_copies import WideCopies
from torchsan.checks.precision.wrapped_data import WrappedData
from torchsan.checks.precision.wraps import ComparedConstants, Wraps
from torchsan.core.events import Ending
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Kernel
from torchsan.findings import SanitizerError

ON_ACCELERATOR = (
    "lost updates on the accelerator, and floats that are lost after the first step "
    "(--shadow looks for them, with a sync for each op)"
)
NO_FLOAT64 = "integer wrap-around, lossy casts and running sums on a device that has no float64"
_NEED_EVERY_CALL = (RunningSums, VanishingGradients)
_NEED_FLOAT64 = (RoundedIntegers, RoundedArrivals, Wraps, ComparedConstants, RunningSums)


def install(monitor: Monitor) -> None:
    monitor.rules.around(_computes, _Watcher(monitor).around)
    differences, wrapped = Differences(monitor), WrappedData(monitor)
    Divergences(monitor)
    if families.has("nonfinite"):
        from torchsan.checks.precision.nan_causes import refine_by_operands

        refine_by_operands(monitor, differences, wrapped)


def _computes(info: OpInfo) -> bool:
    return not (info.is_idle or info.is_allocation or info.is_arrival)


def _nan_causes(monitor: Monitor) -> NanCauses:
    if not families.has("nonfinite"):
        return NanCauses()
    from torchsan.checks.precision.nan_causes import TracedNanCauses

    return TracedNanCauses(monitor)


def _may_count(total: torch.Tensor) -> bool:
    return total.numel() == 1


class _Watcher:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        settings = monitor.settings
        self._may_sync = settings.fix or settings.shadow
        self._copies = copies = WideCopies(monitor.tags.declare("wide_copy"))
        self._nan_causes = nan_causes = _nan_causes(monitor)
        self._looks = DeviceLooks(monitor)
        held = HeldLosses(monitor)
        self._arrivals = RoundedArrivals(monitor, held)
        # The shadow goes first: it judges an op's own result, not a repaired one.
        self._observers: list[Observer] = [
            *([Shadow(monitor)] if settings.shadow else []),
            RunningSums(monitor),
            ScatteredSums(monitor),
            SaturatingCasts(monitor),
            RoundedIntegers(monitor, copies, held),
            self._arrivals,
            Wraps(monitor, copies, held, nan_causes),
            ComparedConstants(monitor),
            VanishingGradients(monitor),
            Floats(monitor, copies, nan_causes),
        ]
        RefusedConstants(monitor, copies)
        monitor.events.subscribe(Ending, lambda event: copies.close())

    def around(self, info: OpInfo, kernel: Kernel) -> Kernel:
        copies, looks, float32 = self._copies.alive, self._looks, torch.float32
        name, shadow = info.name, self._monitor.settings.shadow
        always = name in ops.CASTS or shadow
        matters = {"add": _may_count, "sub": self._arrivals.has_arrived}.get(info.name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if looks.is_on:
                looks.stop()
            # Nearly every op of a float32 program ends here.
            if (
                args
                and getattr(args[0], "dtype", None) is float32
                and not (copies or always or (matters and matters(args[0])))
            ):
                return kernel(*args, **kwargs)
            if not (copies or shadow or may_be_wanted(name, dtypes_of(args, kwargs))):
                return kernel(*args, **kwargs)
            if args and not copies and self._is_past_looking(info, args, kwargs):
                return kernel(*args, **kwargs)
            return self._observe(Run(info, args, kwargs), kernel, args, kwargs)

        return watched

    def _is_past_looking(self, info: OpInfo, args: Any, kwargs: Any) -> bool:
        """On an accelerator, arithmetic in floats is left to the op log once each line has run."""
        first = args[0]
        if getattr(first, "dtype", None) not in dtypes.FLOATS or self._may_sync:
            return False
        if info.name in ops.CASTS:
            other = args[1].dtype if info.written and len(args) > 1 else kwargs.get("dtype")
            if other is not None and other not in dtypes.FLOATS:
                return False
        return self._monitor.log.defers(first) and not self._looks.is_opening

    def _observe(self, run: Run, kernel: Kernel, args: Any, kwargs: Any) -> Any:
        monitor = self._monitor
        observers: list[Observer] = []
        try:
            observers = self._prepare(run)
        except SanitizerError:  # A look begins with a read of the log.
            raise
        except Exception as error:
            monitor.session.bug(error)
        result = kernel(*args, **kwargs)
        if observers or run.carried:
            with monitor.checking():
                run.finished(result)
                for tensor in run.written:
                    self._copies.overwritten(tensor)
                if all(map(self._can_read, run.outputs)):
                    for observer in observers:
                        observer.look(run)
        return result

    def _prepare(self, run: Run) -> list[Observer]:
        monitor, copies = self._monitor, self._copies
        if monitor.thread.in_check or (run.info.is_pointwise and not run.operands):
            return []
        device = self._device_of(run)
        if device is not None and self._must_not_read(run, device):
            return []
        if copies.alive and (copied := [each for each in run.operands if copies.on(each)]):
            with monitor.checking():
                run.carried = {id(t): found for t in copied if (found := copies.carried_by(t))}
        observers = [observer for observer in self._observers if observer.wants(run)]
        if observers and device is not None:
            observers = self._for_device(run, device, observers)
        if not observers:
            return []
        if not all(map(self._can_read, run.operands)):
            return []
        if run.written:
            with monitor.checking():
                run.keep_operands()
        return observers

    def _device_of(self, run: Run) -> torch.device | None:
        """The accelerator that the op reads from or writes to."""
        deferred = (each.device for each in run.operands if self._monitor.log.defers(each))
        asked = run.bound.get("device")
        return next(deferred, asked if asked is not None and asked.type != "cpu" else None)

    def _must_not_read(self, run: Run, device: torch.device) -> bool:
        target = run.bound.get("device") or (run.written and run.written[0].device)
        is_in_flight = run.bound.get("non_blocking") and target and target.type != device.type
        return bool(is_in_flight) or device.type == "meta" or self._monitor.log.captures(device)

    def _for_device(self, run: Run, device: torch.device, wanted: list[Observer]) -> list[Observer]:
        session = self._monitor.session
        if not devices.has_float64(device):
            session.cannot_see(NO_FLOAT64)
            wanted = [each for each in wanted if not isinstance(each, _NEED_FLOAT64)]
        if self._may_sync or self._monitor.log.may_sync:
            return wanted
        session.cannot_see(ON_ACCELERATOR)
        self._nan_causes.note_constants(run)
        wanted = [each for each in wanted if not isinstance(each, _NEED_EVERY_CALL)]
        return wanted if wanted and self._looks.starts(run) else []

    def _can_read(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and dispatch.stored_values(tensor) is tensor
