"""Reads the gauges every few turns of the program's loop, and starts a census when they have risen."""

import sys

from torchsan._compat.ops import LAYERS
from torchsan.checks.memory import gauges
from torchsan.checks.memory.growth import Moment
from torchsan.checks.memory.leaks import Leaks
from torchsan.core import events
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call

STRIDE = 8
CLOSE_TURNS, LATE_STRIDE = 128, 64
"""A leak of large tensors shows in the first turns of a loop. After those a reading is rarer."""
FIRST_RISE = 2 << 20
GROWTH = 1.5
"""Each census waits for a rise that is so much larger, so a run has few of them."""
MOST_ROWS = 256


class Sampling:
    """A turn ends with a backward pass or, in a loop without one, when a layer runs again."""

    def __init__(self, monitor: Monitor, leaks: Leaks) -> None:
        self._monitor = monitor
        self._leaks = leaks
        self._turns = self._backward_passes = self._samples = 0
        self._idle_turns = 0
        """Since the last backward pass."""
        self._layers: set[int] = set()
        """Those that have run in this turn."""
        self._lowest: dict[str, int] = {}
        self._rise = float(FIRST_RISE)
        self._samples_for_a_row = 1
        monitor.events.subscribe(events.BackwardEnded, self._backward_ended)
        monitor.rules.after(LAYERS | {"bmm"}, self._layer_ran, backward=False)
        if monitor.settings.level == "watch":
            monitor.events.subscribe(events.CallStarts, self._call_starts)

    @property
    def now(self) -> Moment:
        return Moment(self._turns, self._backward_passes, self._monitor.session.step)

    def _backward_ended(self, event: events.BackwardEnded) -> None:
        self._backward_passes, self._idle_turns = self._backward_passes + 1, 0
        self._turn(STRIDE if self._backward_passes < 128 else 2 * STRIDE)

    def _layer_ran(self, call: Call) -> None:
        if call.site is not None and not self._monitor.thread.inside:
            self._ran(id(call.site))

    def _call_starts(self, event: events.CallStarts) -> None:
        if not event.is_backward:
            self._ran(id(event.function))

    def _ran(self, layer: int) -> None:
        if layer in self._layers:
            self._idle_turns += 1
            self._turn(STRIDE if self._idle_turns < CLOSE_TURNS else LATE_STRIDE)
        self._layers.add(layer)

    def _turn(self, stride: int) -> None:
        self._layers.clear()
        self._turns += 1
        turns, is_awaited = self._turns, self._leaks.awaits_census(self._turns)
        if turns % stride == 0 or turns & (turns - 1) == 0 or is_awaited:
            with self._monitor.checking():
                if self._has_risen() or is_awaited:
                    self._leaks.take_census(sys._getframe(), self.now)

    def _has_risen(self) -> bool:
        levels = {"host": gauges.on_host()}
        if (device := gauges.on_device()) is not None:
            levels["device"] = device
        self._record(levels)
        if any(
            level - self._lowest.get(name, level) >= self._rise for name, level in levels.items()
        ):
            self._lowest, self._rise = levels, self._rise * GROWTH
            return True
        self._lowest = {
            name: min(level, self._lowest.get(name, level)) for name, level in levels.items()
        }
        return False

    def _record(self, levels: dict[str, int]) -> None:
        """The rows span the whole run: when there are too many, every second one goes."""
        session = self._monitor.session
        self._samples += 1
        if self._samples % self._samples_for_a_row == 0:
            rows = session.series.setdefault("memory", [])
            rows.append({"turn": self._turns, "step": session.step, **levels})
            if len(rows) >= MOST_ROWS:
                del rows[1::2]
                self._samples_for_a_row *= 2
