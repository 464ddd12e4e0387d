"""The tensors that an optimizer works on."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan._compat import dispatch


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradient_values(optimizer: Optimizer) -> list[Tensor]:
    """The strided tensors that hold its gradients."""
    found = []
    for parameter in parameters(optimizer):
        gradient = parameter.grad
        if gradient is not None and (
            type(gradient) is not Tensor or gradient.layout is not torch.strided or gradient.is_meta
        ):
            gradient = dispatch.stored_values(gradient)
        if gradient is not None:
            found.append(gradient)
    return found
