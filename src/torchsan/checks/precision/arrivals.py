"""Ids and times that a float rounded before any op ran, as in `torch.Tensor(ids)`.

Their true values were never seen, so only what the program does with them gives them away.
"""

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import CASTS
from torchsan.checks.precision import dtypes, integer_faults
from torchsan.checks.precision.held import HeldLosses
from torchsan.checks.precision.lost import LostValue
from torchsan.checks.precision.rounded import FEWEST_ROUNDED, NARROW, NOT_IDS
from torchsan.checks.precision.runs import Run, cast_dtypes, ends, first, made_by
from torchsan.core.events import ValueRead
from torchsan.core.monitor import Monitor
from torchsan.core.origins import Origin
from torchsan.core.reporter import is_distributed

BUFFERS = ("zeros", "empty")
ROUND_BITS = 6
"""A 16-bit value with no more significant bits than this, such as 448 or 640, is exact."""
FEWEST_SPACINGS = 4
"""A difference of no more steps of the dtype than this is largely rounding."""


class RoundedArrivals:
    def __init__(self, monitor: Monitor, held: HeldLosses) -> None:
        self._monitor = monitor
        self._origins = monitor.origins
        self._held = held
        monitor.events.subscribe(ValueRead, self._value_read)

    def has_arrived(self, tensor: Tensor) -> bool:
        return made_by(self._origins, tensor, "lift_fresh")

    def _arrival(self, tensor: Tensor) -> Origin | None:
        """Where its numbers came in, if all did: at once, or one by one into a buffer."""
        makers = [m for m in self._origins.makers(tensor) if not any(op in m.op for op in BUFFERS)]
        return makers[-1] if makers and all("lift_fresh" in m.op for m in makers) else None

    def wants(self, run: Run) -> bool:
        if run.carried or run.info.is_foreach:
            return False
        if run.name in CASTS:
            source, target = cast_dtypes(run)
            casts_back = source in NARROW and target in (torch.int32, torch.int64)
            return casts_back and self._arrival(run.operands[-1]) is not None
        return (
            run.name == "sub"
            and run.dtypes == {torch.float32}
            and self.has_arrived(run.operands[0])
            and all(each.numel() == 1 or self.has_arrived(each) for each in run.operands[1:])
        )

    def look(self, run: Run) -> None:
        operand = run.operands[-1 if run.name in CASTS else 0]
        values, maker = run.before(operand), self._arrival(operand)
        if maker is None or (rounded := _rounded(values)) is None:
            return
        if damage := _damage(run, values, rounded):
            self._hold(maker, values, rounded, damage)

    def _value_read(self, event: ValueRead) -> None:
        """Numbers that go back to Python as they came were labels to the program, not quantities."""
        tensor = event.tensor
        if event.to != "python" or tensor.dtype is not torch.float32 or not self._is_plain(tensor):
            return
        maker = self._arrival(tensor)
        if maker is None or is_distributed():  # A collective may have summed them.
            return
        if (rounded := _rounded(tensor)) is not None:
            self._hold(maker, tensor, rounded, f"the rounded values reach {event.words}", NOT_IDS)

    def _is_plain(self, tensor: Tensor) -> bool:
        return dispatch.stored_values(tensor) is tensor

    def _hold(
        self, maker: Origin, values: Tensor, rounded: Tensor, damage: str, unless: str | None = None
    ) -> None:
        fault = integer_faults.rounded(None, first(rounded, values)[0], values.dtype)
        self._held.hold(LostValue(fault, maker.site, maker.op, "input"), damage, unless)


def _rounded(values: Tensor) -> Tensor | None:
    """The elements that have very likely lost digits, if there are enough to go by."""
    end, is_narrow = dtypes.whole_numbers_end(values.dtype), values.dtype in dtypes.SIXTEEN_BIT
    if max(map(abs, ends(values))) <= end:
        return None
    values = values.float()
    # Numbers that were typed in are round, in one base or the other.
    decimal, binary = (100, 2**ROUND_BITS) if is_narrow else (1000, 2)
    rounded = (values.abs() > end) & values.isfinite()
    rounded &= (values % decimal != 0) & (values.frexp().mantissa * binary % 1 != 0)
    count = len(values[rounded].unique()) if is_narrow else rounded.sum()
    return rounded if count >= FEWEST_ROUNDED else None


def _damage(run: Run, values: Tensor, rounded: Tensor) -> str | None:
    if run.name in CASTS:
        return "the rounded value is cast to an integer"
    gaps = run.outputs[0].abs()
    gaps = gaps[rounded & (gaps > 0)]
    spacing = dtypes.spacing(first(rounded, values)[0], torch.float32)
    if len(gaps) and gaps.median() <= FEWEST_SPACINGS * spacing:
        return f"`sub` can give only multiples of {spacing:g}, and most gaps are about that small"
    return None
