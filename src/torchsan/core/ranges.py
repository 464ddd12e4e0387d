"""The minimum and maximum of a tensor: read at once, or left in a buffer on its device."""

from typing import Any

import torch
from torch import Tensor

from torchsan._compat import devices, dispatch

FLOAT8 = frozenset((torch.float8_e4m3fn, torch.float8_e5m2))
FLOATS = FLOAT8 | {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
INTEGERS = frozenset((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
MEASURABLE = FLOATS | INTEGERS | {torch.bool}

_ORDERED = MEASURABLE - FLOAT8 - {torch.complex64, torch.complex128}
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


def first_position(bad: Tensor) -> tuple[int, ...]:
    """Of the first true element, in row-major order. On an accelerator this syncs."""
    flat = int(bad.flatten().to(torch.uint8).argmax())
    position = []
    for size in reversed(bad.shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))


class Buffer:
    """Ranges on one device. Writing one takes one launch and no allocation."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self.stream_number = devices.stream_number(device)
        self._size = size
        self._bytes: Tensor | None = None
        self._pairs: dict[tuple[torch.dtype, int], tuple[Tensor, Tensor]] = {}
        self._dtypes: list[torch.dtype] = []
        self._streams: dict[int, Any] = {}

    def write(self, values: Tensor, stream: int) -> None:
        dtype = values.dtype
        if dtype not in _ORDERED:
            values = comparable(values)
            dtype = values.dtype
        key = dtype, len(self._dtypes)
        pair = self._pairs.get(key) or self._new_pair(*key)
        # `aminmax` would copy a tensor that is not contiguous.
        if values.is_contiguous() or (values := _in_memory_order(values)).is_contiguous():
            torch.aminmax(values, out=pair)
        else:
            torch.amin(values, out=pair[0])
            torch.amax(values, out=pair[1])
        self._dtypes.append(dtype)
        if stream not in self._streams:
            has_streams = self.stream_number is not int
            self._streams[stream] = has_streams and torch.accelerator.current_stream(self.device)

    def _new_pair(self, dtype: torch.dtype, position: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            if self._bytes is None:
                size = self._size * _PAIR_BYTES
                self._bytes = torch.empty(size, dtype=torch.uint8, device=self.device)
            typed, start = self._bytes.view(dtype), position * _PAIR_BYTES // dtype.itemsize
            pair = self._pairs[dtype, position] = typed[start], typed[start + 1]
        return pair

    def take(self) -> list[list[float]]:
        """The ranges in the order of their writing, with one sync. The buffer is then empty."""
        dtypes, self._dtypes = self._dtypes, []
        if not dtypes or self._bytes is None:
            return []
        streams, self._streams = self._streams, {}
        streams.pop(self.stream_number(), None)
        for stream in streams.values():
            torch.accelerator.current_stream(self.device).wait_stream(stream)
        host = self._bytes[: len(dtypes) * _PAIR_BYTES].cpu().view(-1, _PAIR_BYTES)
        read = {dtype: dispatch.tolist(host.view(dtype)[:, :2]) for dtype in set(dtypes)}
        return [read[dtype][position] for position, dtype in enumerate(dtypes)]


def _in_memory_order(values: Tensor) -> Tensor:
    """A view with the largest stride first, and without the repeats that `expand` made."""
    dimensions = sorted(zip(values.stride(), values.shape, strict=True), reverse=True)
    strides = [stride for stride, _ in dimensions if stride]
    return values.as_strided([size for stride, size in dimensions if stride], strides)
