"""Private places around optimizers, schedulers, clipping, loaders and saved tensors."""

import importlib
from typing import Any

import torch
from torch import Tensor


def optimizer_made() -> tuple[Any, str]:
    """Called at the end of `__init__`. A patch on that itself would move the line of its warnings."""
    return torch.optim.Optimizer, "_patch_step_function"


def scheduler_steps() -> tuple[Any, str]:
    """Called inside a scheduler's `step`, after its warnings."""
    return torch.optim.lr_scheduler._enable_get_lr_call, "__enter__"


def norm_clipping() -> tuple[Any, str]:
    """What `clip_grad_norm_` calls, under whatever name it was imported."""
    return torch.nn.utils.clip_grad, "_clip_grads_with_norm_"


def is_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def map_fetcher() -> Any:
    """The class whose `fetch` reads one batch of a dataset that has indices."""
    return importlib.import_module("torch.utils.data._utils.fetch")._MapDatasetFetcher


def batch_norm_class() -> type[torch.nn.Module]:
    return torch.nn.modules.batchnorm._BatchNorm


def dropout_class() -> type[torch.nn.Module]:
    return torch.nn.modules.dropout._DropoutNd


def is_from_file(parameter: Tensor) -> bool:
    """Whether `torch.load`, safetensors or Transformers' `from_pretrained` gave it its values."""
    if getattr(parameter, "_is_hf_initialized", False):
        return True
    return type(parameter) is torch.nn.Parameter and not parameter.untyped_storage().resizable()


def result_shape(node: Any) -> tuple[int, ...]:
    metadata = node._input_metadata[0]
    return () if metadata.is_nested_tensor else tuple(metadata.shape)


def softmax_dim(node: Any) -> int:
    """A negative one is saved as an unsigned number."""
    dim = node._saved_dim
    return (dim - (1 << 64) if dim >> 63 == 1 else dim) % max(1, len(result_shape(node)))


def is_reduced(loss_node: Any) -> bool:
    return loss_node._saved_reduction != 0


def forward_hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [getattr(module, name) for name in names]


def with_torch_function() -> Any:
    return torch._C._EnableTorchFunction()
