"""The minimum and maximum of a tensor: read at once, or left in a buffer on its device."""

from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch

FLOAT8 = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))
FLOATS = FLOAT8 | {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
MEASURABLE = FLOATS | INTEGERS | {torch.bool}

_PAIR_BYTES = 16


def comparable(values: Tensor) -> Tensor:
    """Real numbers that are finite exactly where `values` are."""
    if values.is_complex():
        return values.real / 2 + values.imag / 2
    return values.float() if values.dtype in FLOAT8 else values


def is_measurable(values: Tensor) -> bool:
    return values.dtype in MEASURABLE and values.numel() > 0


def range_of(values: Tensor) -> tuple[float, float]:
    """Of a measurable tensor. Both are NaN if any value is. On an accelerator this syncs."""
    low, high = comparable(values).aminmax()
    return dispatch.item(low), dispatch.item(high)


class Buffer:
    """Ranges on one device. Writing one takes one launch and no allocation."""

    def __init__(self, device: torch.device, size: int) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.zeros(size * _PAIR_BYTES, dtype=torch.uint8, device=device)
        self._pairs: dict[tuple[torch.dtype, int], tuple[Tensor, Tensor]] = {}
        self._dtypes: list[torch.dtype] = []
        self._streams: set[Any] = set()

    def write(self, values: Tensor) -> None:
        values = comparable(values)
        key = values.dtype, len(self._dtypes)
        torch.aminmax(values, out=self._pairs.get(key) or self._new_pair(*key))
        self._dtypes.append(values.dtype)
        if not values.is_cpu:
            self._streams.add(torch.accelerator.current_stream(values.device))

    def _new_pair(self, dtype: torch.dtype, position: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            typed, start = self._bytes.view(dtype), position * _PAIR_BYTES // dtype.itemsize
            pair = self._pairs[dtype, position] = typed[start], typed[start + 1]
        return pair

    def take(self) -> list[list[float]]:
        """The ranges in the order of their writing, with one sync. The buffer is then empty."""
        dtypes, self._dtypes = self._dtypes, []
        if not dtypes:
            return []
        while self._streams:
            stream = self._streams.pop()
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        host = self._bytes[: len(dtypes) * _PAIR_BYTES].cpu().view(-1, _PAIR_BYTES)
        read = {dtype: dispatch.tolist(host.view(dtype)[:, :2]) for dtype in set(dtypes)}
        return [read[dtype][position] for position, dtype in enumerate(dtypes)]
