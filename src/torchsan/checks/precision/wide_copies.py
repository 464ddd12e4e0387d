"""The true values of elements that a dtype has lost. They live and die with the storage."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan._compat.tensors import covers_storage
from torchsan.core.tags import Tag

MOST_ELEMENTS = 1 << 27
"""A larger storage gets no copy."""


@dataclass(eq=False)
class WideCopy:
    values: Tensor
    """One for each element of the storage: NaN where the storage itself is right."""
    dtype: torch.dtype
    cause: Any
    """What lost them. Its class tells which observer follows this copy."""

    def part(self, tensor: Tensor) -> Tensor:
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Carried(NamedTuple):
    values: Tensor
    """In the tensor's shape, with NaN where the tensor is right."""
    cause: Any


class WideCopies:
    def __init__(self, tag: Tag[WideCopy]) -> None:
        self._tag = tag
        self.alive: set[weakref.ref[WideCopy]] = set()

    def on(self, tensor: Tensor) -> WideCopy | None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        storage = tensor.untyped_storage()
        copy = self._tag.get(tensor)
        if copy is None or copy.dtype is not tensor.dtype:
            return None
        return copy if len(copy.values) == storage.nbytes() // tensor.element_size() else None

    def carried_by(self, tensor: Tensor) -> Carried | None:
        copy = self.on(tensor)
        if copy is None or (part := copy.part(tensor)).isnan().all():
            return None
        return Carried(part.clone(), copy.cause)

    def attach(self, tensor: Tensor, true: Tensor, lost: Tensor, cause: object) -> WideCopy | None:
        """Keep the elements of `true` that `lost` marks."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        if size > MOST_ELEMENTS or not lost.any():
            return None
        copy = self.on(tensor)
        if copy is None or type(copy.cause) is not type(cause):
            # A copy from inside `inference_mode` may be written to outside it.
            with torch.inference_mode(False):
                values = torch.full((size,), math.nan, dtype=true.dtype, device=true.device)
            copy = WideCopy(values, tensor.dtype, cause)
            self._tag.set(tensor, copy)
            self.alive.add(weakref.ref(copy, self.alive.discard))
        copy.cause = cause
        copy.part(tensor).copy_(true.where(lost, math.nan))
        return copy

    def overwritten(self, tensor: Tensor) -> None:
        if (copy := self.on(tensor)) is None:
            return
        if covers_storage(tensor):
            self._tag.drop(tensor)
        else:
            copy.part(tensor).fill_(math.nan)

    def close(self) -> None:
        """Free the values: a storage may outlive the session."""
        for ref in list(self.alive):
            if (copy := ref()) is not None:
                copy.values, copy.cause = torch.empty(0), None
