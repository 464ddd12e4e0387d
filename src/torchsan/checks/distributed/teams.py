"""Which ranks step an optimizer together."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchsan._compat import dispatch, distributed
from torchsan.checks.distributed.job import Team
from torchsan.core import optimizers
from torchsan.core.patches import patched

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_teams: weakref.WeakKeyDictionary[Optimizer, Team] = weakref.WeakKeyDictionary()


def follow_wrappers(undo: ExitStack) -> None:
    undo.enter_context(patched(*distributed.ddp_call(), _noting_wrapper))


def _noting_wrapper(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def noticed(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _wrappers.add(wrapper)
        return prepare(wrapper, *args, **kwargs)

    return dispatch.uncompiled(noticed, callees=False)


def team_of(optimizer: Optimizer) -> Team | None:
    """The ranks that hold copies or shards of its parameters. None if they need not all step."""
    if any(map(distributed.allows_uneven_inputs, _wrappers)):
        return None
    if optimizer not in _teams:
        _teams[optimizer] = _holders(optimizer)
    team = _teams[optimizer]
    return team if len(team) > 1 and dist.get_rank() in team else None


def _holders(optimizer: Optimizer) -> Team:
    parameters = set(optimizers.parameters(optimizer))
    ranks: set[int] = set()
    for mesh in {getattr(parameter, "device_mesh", None) for parameter in parameters} - {None}:
        ranks.update(mesh.mesh.flatten().tolist())  # type: ignore[union-attr]
    for wrapper in _wrappers:
        if not parameters.isdisjoint(wrapper.parameters()):
            ranks.update(dist.get_process_group_ranks(wrapper.process_group))
    return tuple(sorted(ranks))
