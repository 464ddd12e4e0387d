"""What the program does with a NaN or Inf: it reads it, tests it, or lets it decide a choice."""

import functools
import math
from collections import Counter
from contextlib import ExitStack

from torch import Tensor

from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import measuring, python_tests
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.evidence import NAN
from torchsan.checks.nonfinite.skips import MOST_SKIPS, Tested
from torchsan.checks.nonfinite.traces import Damage, Source, Trace, Use
from torchsan.checks.nonfinite.tracker import ScalarIsBad, Tracker
from torchsan.core import patches
from torchsan.core.events import BackwardEnded, UpdateEnded, ValueRead
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call
from torchsan.core.sites import Site

TESTS = frozenset(
    (
        *("isnan", "isinf", "isposinf", "isneginf", "nan_to_num", "nansum", "nanmedian"),
        *("fmax", "fmin", "_amp_foreach_non_finite_check_and_unscale"),
    )
)
COMPARISONS = frozenset(("eq", "ne"))
"""`x == x` and `x != inf` are tests too, and `isfinite` is made of them."""
CHOICES = frozenset(["argmax", "argmin", "max", "min", "topk", "sort"])
"""Their integer result hides that a NaN decided it."""

MOST_READ = 1024


class Reads:
    def __init__(self, monitor: Monitor, tracker: Tracker, verdicts: Verdicts) -> None:
        self._monitor = monitor
        self._tracker = tracker
        self._verdicts = verdicts
        self.last_noticed: tuple[Damage, int] | None = None
        """The last value that the program read or tested, and how many ops came before."""
        self._in_python: dict[Source, tuple[Damage, bool]] = {}
        """Read since the last test, each with whether it is a loss."""
        self._skipped: Counter[Site] = Counter()
        """How many losses the program has found bad since its last backward pass, by source."""
        self._is_awaited = False
        self._wrappers: ExitStack | None = None
        monitor.session.undo.callback(self._forget)
        monitor.rules.after(["_local_scalar_dense"], self._item)
        monitor.rules.after(TESTS | COMPARISONS, self._test)
        monitor.rules.after(CHOICES, self._choice)
        on = monitor.events.subscribe
        on(ValueRead, self._read)
        on(ScalarIsBad, lambda event: self.expect_python_test())
        on(python_tests.TestedInPython, self._tested_in_python)
        on(BackwardEnded, lambda event: self._skipped.clear())
        on(UpdateEnded, self._after_update)

    def expect_python_test(self, until_tested: bool = False) -> None:
        """In `math.isnan(x.item())` the function is looked up before the read, so this comes first."""
        self._is_awaited |= until_tested
        if self._wrappers is None:
            self._wrappers = ExitStack()
            self._wrappers.enter_context(patches.shared(python_tests.patch))

    def _forget(self) -> None:
        self._tracker.in_python = None
        self._in_python.clear()
        if self._wrappers is not None:
            self._wrappers.close()
            self._wrappers = None

    def _after_update(self, event: UpdateEnded) -> None:
        # A loss that was read and went into no backward pass has had its update skipped.
        for source, (damage, is_loss) in list(self._in_python.items()):
            if is_loss:
                del self._in_python[source]
            if is_loss and damage.use < Use.RESULT and damage in self._verdicts.held(damage.use):
                self._verdicts.dismiss(damage)
                self._verdicts.hold(damage._replace(use=Use.MAY_BE_DROPPED))
        self._tracker.in_python = None
        if not (self._in_python or self._is_awaited):
            self._forget()

    def _item(self, call: Call) -> None:
        monitor, operand = self._monitor, call.args[0]
        if isinstance(call.result, float) and not math.isfinite(call.result):
            with monitor.checking():
                monitor.events.notify(ValueRead(operand, "python"))
        elif monitor.log.waiting and monitor.log.defers(operand):
            with monitor.checking():
                monitor.log.read()

    def _read(self, event: ValueRead) -> None:
        monitor, tensor = self._monitor, event.tensor
        monitor.log.read()  # The program is about to wait for the device in any case.
        if not self._tracker.may_have_traces or monitor.thread.in_optimizer:
            return
        if (trace := self._tracker.of(tensor)) is None:
            return
        damage = Damage(trace, event.words, monitor.sites.here())
        self.last_noticed = damage, monitor.ops_seen
        scaler_sees_to_it = monitor.scaling and trace.source.hop.phase == "backward"
        # Data or a marker that is only looked at has done no damage yet.
        if not (trace.is_unintended and trace.computed) or scaler_sees_to_it:
            return
        if event.to in ("python", "numpy"):
            damage = damage._replace(use=use_in_python(tensor, trace.holds, damage.site))
            trace.source.was_read, self._tracker.in_python = True, trace
            if len(self._in_python) < MOST_READ:
                self._in_python[trace.source] = damage, _is_loss(tensor)
            self.expect_python_test()
        self._verdicts.hold(damage)
        if python_tests.is_under_way():
            self._tested_in_python(event)

    def _tested_in_python(self, event: object) -> None:
        """Which of the values that were read it got is not known, so it counts for all."""
        read, self._in_python, self._is_awaited = self._in_python, {}, False
        for damage, is_loss in read.values():
            self._tested(is_loss, damage.trace, self._monitor.sites.live())

    def _test(self, call: Call) -> None:
        if not (self._tracker.may_have_traces or self._monitor.log.waiting):
            return
        if is_test(call):
            for tensor in filter(self._monitor.log.slots.get, tensors_in(call.args[:2])):
                with self._monitor.checking():
                    self._tracker.if_traced(
                        tensor, functools.partial(self._tested, _is_loss(tensor))
                    )

    def _tested(self, is_loss: bool, trace: Trace, site: Site) -> None:
        source, monitor = trace.source, self._monitor
        if is_loss and source.kind == "produced" and not source.tested and monitor.session.step:
            self._skipped[source.hop.site] += 1
            if self._skipped[source.hop.site] == MOST_SKIPS:
                words = f"the loss, so the program has skipped {MOST_SKIPS} batches in a row"
                self._verdicts.warn(Damage(trace, words, site))
        if not source.tested:
            monitor.events.notify(Tested(trace, site, is_loss))
        source.tested = True
        self.last_noticed = Damage(trace, "a test", site), monitor.ops_seen

    def _choice(self, call: Call) -> None:
        def decides(trace: Trace, site: Site) -> None:
            if trace.holds == NAN and trace.computed:
                self._verdicts.hold(Damage(trace, f"`{name}`, whose choice it decides", site))

        name, may_hold_one = (
            call.info.name,
            self._tracker.may_have_traces or self._monitor.log.waiting,
        )
        if may_hold_one and any(not each.is_floating_point() for each in tensors_in(call.result)):
            with self._monitor.checking():
                self._tracker.if_traced(call.args[0], decides)


def is_test(call: Call) -> bool:
    other = call.args[1] if len(call.args) > 1 else None
    is_inf = isinstance(other, float) and math.isinf(other)
    return call.info.name in TESTS or other is call.args[0] or is_inf


def use_in_python(tensor: Tensor, holds: str, site: Site) -> Use:
    among_good_values = measuring.has_finite(tensor)
    if site.is_in_package or (among_good_values and holds != NAN):
        return Use.MAY_BE_DROPPED
    return Use.UNKNOWN if among_good_values or python_tests.may_be_unseen() else Use.NUMBER


def _is_loss(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.numel() == 1
