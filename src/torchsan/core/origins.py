"""Where each value was made. The answer is kept on the tensor's storage, and dies with it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import covers_storage, tensors_in
from torchsan.core.sites import Site

if TYPE_CHECKING:
    from torchsan.core.oplog import OpLog

MOST_MAKERS = 8
MOST_MEASURED = 1 << 16
"""The range of a larger piece of floats is not taken; indices are not made from those."""


class Origin(NamedTuple):
    site: Site
    op: str
    low: float | None = None
    """With `high`, the range of the values made there. It is taken when they are mixed with others."""
    high: float | None = None

    @property
    def is_allocation(self) -> bool:
        return "empty" in self.op


Makers = tuple[Origin, ...]
"""The origins of a storage's values, oldest first."""

UNKNOWN: Makers = (Origin(Site(()), ""),)


class Origins:
    def __init__(self, mark: str, flags: OpLog) -> None:
        self.mark = mark
        self._flags = flags

    def makers(self, tensor: Tensor) -> Makers:
        values = dispatch.stored_values(tensor)
        return UNKNOWN if values is None else getattr(values.untyped_storage(), self.mark, UNKNOWN)

    def of(self, tensor: Tensor, value: float | None = None) -> Origin | None:
        """Where `value` in `tensor` was made, if that is certain."""
        return choose(self.makers(tensor), value)

    def made(self, values: Tensor, site: Site, info: OpInfo) -> None:
        setattr(values.untyped_storage(), self.mark, (Origin(site, info.label),))

    def note(self, values: Tensor, site: Site, info: OpInfo, moved: list[Any] | None) -> None:
        """The op wrote `values`: made them, or took them from the tensors and numbers in `moved`."""
        storage = values.untyped_storage()
        pieces: list[tuple[Makers, Tensor | None]] = []
        if info.written and not covers_storage(values):
            pieces.append((getattr(storage, self.mark, UNKNOWN), None))
        if moved is None:
            pieces.append(((Origin(site, info.label),), values))
        for source in moved or ():
            if isinstance(source, int | float):
                pieces.append(((Origin(site, info.label, source, source),), None))
            for tensor in tensors_in(source):
                # What an in-place op has just changed can no longer be measured.
                pieces.append((self.makers(tensor), None if tensor is values else tensor))
        setattr(storage, self.mark, self._mix(pieces))

    def _mix(self, pieces: list[tuple[Makers, Tensor | None]]) -> Makers:
        if all(makers == pieces[0][0] for makers, _ in pieces):
            return pieces[0][0] if pieces else UNKNOWN
        mixed: dict[object, Origin] = {}
        for makers, tensor in pieces:
            if tensor is not None and tensor.numel() == 0:
                continue
            low, high = self._range(tensor)
            for maker in makers:
                if not maker.is_allocation:
                    measured = maker._replace(low=low, high=high) if maker.low is None else maker
                    mixed[maker[:2]] = _widened(mixed.pop(maker[:2], None), measured)
        return tuple(mixed.values()) if 0 < len(mixed) <= MOST_MAKERS else UNKNOWN

    def _range(self, tensor: Tensor | None) -> tuple[float | None, float | None]:
        if (
            tensor is None
            or self._flags.defers(tensor)
            or dispatch.stored_values(tensor) is not tensor
        ):
            return None, None
        if tensor.is_floating_point() and tensor.numel() > MOST_MEASURED:
            return None, None
        try:
            low, high = (end.item() for end in tensor.aminmax())
        except RuntimeError:  # Complex and some narrow dtypes have no order.
            return None, None
        return (None, None) if math.isnan(low) else (low, high)


def _widened(earlier: Origin | None, later: Origin) -> Origin:
    if earlier is None:
        return later
    if earlier.low is None or earlier.high is None or later.low is None or later.high is None:
        return later._replace(low=None, high=None)
    return later._replace(low=min(earlier.low, later.low), high=max(earlier.high, later.high))


def choose(makers: Makers, value: float | None) -> Origin | None:
    """The maker of `value`: the latest known to have held it, else the only one that could have."""
    possible = list(makers)
    if value is not None and len(makers) > 1:
        measured = [m for m in makers if m.low is not None and m.high is not None]
        exact = [m for m in measured if value in (m.low, m.high)]
        # A cast to an integer type moves a value by less than 1.
        within = [m for m in measured if m.low - 1 < value < m.high + 1]  # type: ignore[operator]
        unmeasured = [m for m in makers if m.low is None]
        possible = [*exact[-1:]] or [*within[-1:]] or unmeasured
    places = {maker.site.location for maker in possible}
    return possible[-1] if len(places) == 1 and None not in places else None
