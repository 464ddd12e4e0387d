"""Where each value was made. The answer is kept on the tensor's storage, and dies with it."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import covers_storage, tensors_in
from torchsan.core.oplog import OpLog, Slot
from torchsan.core.ranges import INTEGERS
from torchsan.core.sites import Site
from torchsan.core.tags import Tag

MOST_MAKERS = 8
MOST_UNREAD = 8
MOST_MEASURED = 1 << 16
"""The range of a larger piece of floats is not taken; indices are not made from those."""


class Origin(NamedTuple):
    site: Site
    op: str
    low: float | None = None
    """With `high`, the range of the values made there. It is taken when they are mixed with others."""
    high: float | None = None
    is_allocation: bool = False
    """The op only took memory, and wrote nothing to it."""
    unread: tuple[Slot, ...] = ()
    """On an accelerator: more parts of that range, which come with the next read of the log."""

    @property
    def name(self) -> str:
        """`add` for `aten.add_.Tensor`; empty if the op is not known."""
        return self.op and self.op.split(".")[1].removesuffix("_")


Makers = tuple[Origin, ...]
"""The origins of a storage's values, oldest first."""

UNKNOWN: Makers = (Origin(Site(()), ""),)


class Origins:
    def __init__(self, tag: Tag[Makers], log: OpLog) -> None:
        self.tag = tag
        self._log = log

    def makers(self, tensor: Tensor) -> Makers:
        return self.tag.get(tensor) or UNKNOWN

    def of(self, tensor: Tensor, value: float | None = None) -> Origin | None:
        """Where `value` in `tensor` was made, if that is certain."""
        makers = self.makers(tensor)
        if len(makers) == 1 and not makers[0].unread:
            return makers[0] if makers[0].site.has_location else None
        return choose(makers, value)

    def site_of(self, tensor: Tensor, value: float | None = None) -> Site | None:
        origin = self.of(tensor, value)
        return origin and origin.site

    def made(self, values: Tensor, site: Site, info: OpInfo) -> None:
        makers = site.origins.get(info.label)
        if makers is None:
            origin = Origin(site, info.label, None, None, info.is_allocation)
            makers = site.origins[info.label] = (origin,)
        setattr(values.untyped_storage(), self.tag.attribute, makers)

    def moved(self, values: Tensor, source: Tensor) -> None:
        """All of `values` come from `source`. Both are plain tensors."""
        name = self.tag.attribute
        setattr(values.untyped_storage(), name, getattr(source.untyped_storage(), name, UNKNOWN))

    def note(self, values: Tensor, site: Site, info: OpInfo, moved: list[Any] | None) -> None:
        """The op wrote `values`: made them, or took them from the tensors and numbers in `moved`."""
        pieces: list[tuple[Makers, Tensor | None]] = []
        if info.written and not covers_storage(values):
            pieces.append((self.makers(values), None))
        if moved is None:
            pieces.append(((Origin(site, info.label, is_allocation=info.is_allocation),), values))
        for source in moved or ():
            if isinstance(source, int | float):
                pieces.append(((Origin(site, info.label, source, source),), None))
            for tensor in tensors_in(source):
                # What an in-place op has just changed can no longer be measured.
                pieces.append((self.makers(tensor), None if tensor is values else tensor))
        self.tag.set(values, self._mix(pieces))

    def _mix(self, pieces: list[tuple[Makers, Tensor | None]]) -> Makers:
        if all(makers == pieces[0][0] for makers, _ in pieces):
            return pieces[0][0] if pieces else UNKNOWN
        mixed: dict[object, Origin] = {}
        for makers, tensor in pieces:
            if tensor is not None and tensor.numel() == 0:
                continue
            known = [_as_read(maker) for maker in makers if not maker.is_allocation]
            span = self._span(tensor, len(pieces)) if not all(map(_is_measured, known)) else {}
            for maker in known:
                measured = maker if _is_measured(maker) else maker._replace(**span)
                mixed[maker[:2]] = _widened(mixed.pop(maker[:2], None), measured)
        return tuple(mixed.values()) if 0 < len(mixed) <= MOST_MAKERS else UNKNOWN

    def _span(self, tensor: Tensor | None, pieces: int) -> dict[str, Any]:
        """The fields of an `Origin` that hold the tensor's range."""
        if tensor is None or dispatch.stored_values(tensor) is not tensor:
            return {}
        if not self._log.defers(tensor):
            return dict(zip(("low", "high"), self._range(tensor), strict=True))
        # Each range costs a launch, so only integers get one.
        if tensor.dtype not in INTEGERS or pieces > MOST_UNREAD:
            return {}
        slot = Slot()
        self._log.ask(tensor, lambda low, high: vars(slot).update(low=low, high=high))
        return {"unread": (slot,)}

    def _range(self, tensor: Tensor) -> tuple[float | None, float | None]:
        if tensor.is_floating_point() and tensor.numel() > MOST_MEASURED:
            return None, None
        try:
            low, high = map(dispatch.item, tensor.aminmax())
        except RuntimeError:  # Complex and some narrow dtypes have no order.
            return None, None
        return (None, None) if math.isnan(low) else (low, high)


def _is_measured(origin: Origin) -> bool:
    return origin.low is not None or bool(origin.unread)


def _as_read(origin: Origin, final: bool = False) -> Origin:
    """With the parts of its range that have been read since. If `final`, no more will come."""
    if not origin.unread:
        return origin
    if all(slot.low is not None for slot in origin.unread):
        return _spanning(origin._replace(unread=()), [origin, *origin.unread])
    return origin._replace(low=None, high=None, unread=()) if final else origin


def _spanning(origin: Origin, parts: list[Origin | Slot]) -> Origin:
    ends = [end for part in parts for end in (part.low, part.high) if end is not None]
    return origin._replace(low=min(ends, default=None), high=max(ends, default=None))


def _widened(earlier: Origin | None, later: Origin) -> Origin:
    if earlier is None:
        return later
    unread = tuple(dict.fromkeys(earlier.unread + later.unread))
    if not (_is_measured(earlier) and _is_measured(later)) or len(unread) > MOST_UNREAD:
        return later._replace(low=None, high=None, unread=())
    return _spanning(later._replace(unread=unread), [earlier, later])


def choose(makers: Makers, value: float | None) -> Origin | None:
    """The maker of `value`: the latest known to have held it, else the only one that could have."""
    makers = tuple(_as_read(maker, final=True) for maker in makers)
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
