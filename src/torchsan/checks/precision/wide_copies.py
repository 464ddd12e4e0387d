"""The true values of elements that a dtype has lost. They live and die with the storage."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat.tensors import covers_storage

MOST_ELEMENTS = 1 << 27
"""A larger storage gets no twin."""


@dataclass(eq=False)
class Twin:
    values: Tensor
    """One for each element of the storage: NaN where the storage itself is right."""
    dtype: torch.dtype
    cause: Any
    """What lost them. Its class tells which observer follows this twin."""

    def part(self, tensor: Tensor) -> Tensor:
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Carried(NamedTuple):
    values: Tensor
    """In the tensor's shape, with NaN where the tensor is right."""
    cause: Any


class Twins:
    def __init__(self, mark: str) -> None:
        self._mark = mark
        self.alive: set[weakref.ref[Twin]] = set()

    def on(self, tensor: Tensor) -> Twin | None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        storage = tensor.untyped_storage()
        twin: Twin | None = getattr(storage, self._mark, None)
        if twin is None or twin.dtype is not tensor.dtype:
            return None
        return twin if len(twin.values) == storage.nbytes() // tensor.element_size() else None

    def carried_by(self, tensor: Tensor) -> Carried | None:
        twin = self.on(tensor)
        if twin is None or (part := twin.part(tensor)).isnan().all():
            return None
        return Carried(part.clone(), twin.cause)

    def attach(self, tensor: Tensor, true: Tensor, lost: Tensor, cause: object) -> Twin | None:
        """Keep the elements of `true` that `lost` marks."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        if size > MOST_ELEMENTS or not lost.any():
            return None
        twin = self.on(tensor)
        if twin is None or type(twin.cause) is not type(cause):
            # A twin from inside `inference_mode` may be written to outside it.
            with torch.inference_mode(False):
                values = torch.full((size,), math.nan, dtype=true.dtype, device=true.device)
            twin = Twin(values, tensor.dtype, cause)
            setattr(storage, self._mark, twin)
            self.alive.add(weakref.ref(twin, self.alive.discard))
        twin.cause = cause
        twin.part(tensor).copy_(true.where(lost, math.nan))
        return twin

    def overwritten(self, tensor: Tensor) -> None:
        if (twin := self.on(tensor)) is None:
            return
        if covers_storage(tensor):
            delattr(tensor.untyped_storage(), self._mark)
        else:
            twin.part(tensor).fill_(math.nan)

    def close(self) -> None:
        """Free the values: a storage may outlive the session."""
        for ref in list(self.alive):
            if (twin := ref()) is not None:
                twin.values, twin.cause = torch.empty(0), None
