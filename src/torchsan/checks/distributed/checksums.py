"""A few numbers that stand for many tensors, and reach the host without a device sync."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.tensors import readable_values, tensors_in

MOST_TENSORS = 8
MOST_VALUES = 4096
_WIDE = (torch.float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)


class Checksums:
    """Scalars on their way from their devices."""

    def __init__(self, scalars: Sequence[Tensor | None]) -> None:
        self._count = len(scalars)
        self._parts: list[tuple[list[int], Tensor, torch.Event | None]] = []
        by_kind: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for place, scalar in enumerate(scalars):
            if scalar is not None:
                by_kind.setdefault((scalar.device, scalar.dtype), {})[place] = scalar
        for (device, _), chosen in by_kind.items():
            copy, event = torch.stack(list(chosen.values())).to("cpu", non_blocking=True), None
            if device.type != "cpu":
                event = torch.accelerator.current_stream(device).record_event()
            self._parts.append((list(chosen), copy, event))

    def values(self) -> list[float] | None:
        """None until they have arrived. A scalar that was None gives 0."""
        if not all(event is None or event.query() for _, _, event in self._parts):
            return None
        values = [0.0] * self._count
        for places, copy, _ in self._parts:
            for place, value in zip(places, dispatch.tolist(copy), strict=True):
                values[place] = value
        return values


def _readable(tensor: Tensor | None) -> Tensor | None:
    values = None if tensor is None or tensor.is_sparse else readable_values(tensor)
    if values is None or not values.numel():
        return None
    return values.detach()


def norms(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """In float32 at least, as the norm of a half-precision tensor would round a change away."""
    values = list(map(_readable, tensors))
    found: list[Tensor | None] = [None] * len(values)
    for dtypes, dtype in ((_WIDE, None), (_HALF, torch.float32)):
        chosen = {i: v for i, v in enumerate(values) if v is not None and v.dtype in dtypes}
        if chosen:
            for place, norm in zip(chosen, dispatch.norms([*chosen.values()], dtype), strict=True):
                found[place] = norm
    return found


def of_data(data: Any) -> list[Tensor]:
    """For each of the first tensors, a sum in which the place of a value counts too."""
    sums = []
    for values in map(_readable, itertools.islice(tensors_in(data), MOST_TENSORS)):
        if values is not None and not values.is_complex():
            flat = values.reshape(-1)
            flat = flat[:: (len(flat) // MOST_VALUES) | 1].float().nan_to_num(0, 0, 0)
            sums.append(flat @ torch.arange(len(flat), dtype=flat.dtype, device=flat.device).cos())
    return sums


def is_plain(data: Any) -> bool:
    """Whether `of_data` sees all that may differ in it."""

    def holds_only_tensors(value: Any) -> bool:
        if isinstance(value, list | tuple | Mapping):
            items = value.values() if isinstance(value, Mapping) else value
            return all(map(holds_only_tensors, items))
        if isinstance(value, Tensor):
            return dispatch.stored_values(value) is value
        return value is None or isinstance(value, bool)

    return holds_only_tensors(data) and len(list(tensors_in(data))) <= MOST_TENSORS
