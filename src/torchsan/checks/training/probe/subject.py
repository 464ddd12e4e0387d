"""A module call that can be run again on a copy of the model, with other inputs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch, training
from torchsan._compat.modules import modules_of, uncompiled
from torchsan._compat.tensors import tensors_in
from torchsan.core.monitor import Monitor
from torchsan.core.random_state import without_side_effects
from torchsan.core.sites import Site

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class NotPlain(Exception):
    """An argument is an object that a second run might change, such as a cache or a graph."""


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    if isinstance(value, Mapping):
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, _PLAIN):
        return value
    raise NotPlain


class Subject:
    def __init__(
        self, monitor: Monitor, model: nn.Module, args: Any, kwargs: Any, site: Site
    ) -> None:
        self._monitor = monitor
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.model = uncompiled(model)
        self.site = site
        self._arguments = mapped((args, kwargs), lambda tensor: tensor.detach().clone())
        self.inputs = list(tensors_in(self._arguments))
        epoch = monitor.batches.epoch
        self.batch_size = epoch.loader.batch_size if epoch else None
        self.draws = False
        """Whether a run has drawn random numbers."""

    def run(self, replaced: dict[int, Tensor], mode: Any) -> Any:
        """Call a fresh copy under `mode`, with other tensors at those places of `inputs`."""
        inputs = (replaced.get(place, each).clone() for place, each in enumerate(self.inputs))
        with without_side_effects(), torch.enable_grad():
            model, state = _copy(self.model), torch.get_rng_state()
            args, kwargs = mapped(self._arguments, lambda _: next(inputs))
            with training.with_torch_function(), mode:
                result = self._monitor.sites.from_site(self.site, model, args, kwargs)
            self.draws |= not torch.equal(state, torch.get_rng_state())
        return result


def _copy(model: nn.Module) -> nn.Module:
    """A copy in `eval` mode with none of the program's hooks, and weights of its own to write to."""
    memo: dict[int, Any] = {}
    for module in modules_of(model):
        for table in training.forward_hook_tables(module):
            # Those of torch compute weights, as for pruning.
            own = [(key, hook) for key, hook in table.items() if _is_torchs(hook)]
            memo[id(table)] = type(table)(own)
        for tensor in tensors_in(list(vars(module).values())):
            if isinstance(tensor, nn.Parameter):
                if dispatch.stored_values(tensor) is not tensor:
                    raise NotPlain
                memo[id(tensor)] = nn.Parameter(tensor.detach().clone(), tensor.is_floating_point())
            elif not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    twin = copy.deepcopy(model, memo)
    for module in modules_of(twin):
        # cuDNN's recurrent layers have no backward pass in `eval` mode.
        module.training = isinstance(module, nn.RNNBase)
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    return twin


def _is_torchs(hook: object) -> bool:
    return type(hook).__module__.startswith("torch.nn.utils")
