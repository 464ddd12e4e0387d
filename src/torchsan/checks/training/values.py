"""Looks at the numbers of weights, gradients and batches."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch
from torchsan._compat.tensors import readable_values
from torchsan.core import optimizers


def any_nonzero(tensors: Iterable[Tensor | None]) -> bool:
    stored = (readable_values(each) for each in tensors if each is not None)
    return any(values is not None and bool(values.any()) for values in stored)


def has_gradient(optimizer: Optimizer) -> bool:
    return any_nonzero(parameter.grad for parameter in optimizers.parameters(optimizer))


def checksum(tensor: Tensor) -> tuple[complex, float] | None:
    """Numbers that change when the tensor's values do."""
    if (values := readable_values(tensor)) is None:
        return None
    flat = values.detach().flatten()
    sample = flat[:: max(1, len(flat) >> 16)].cpu()
    sample = sample.to(torch.complex128) if sample.is_complex() else sample.double()
    return dispatch.item(sample.sum()), dispatch.item(sample.cumsum(0).abs().sum())
