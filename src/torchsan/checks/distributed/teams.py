"""The wrappers that keep a model's copies in step, and which ranks step an optimizer together."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchsan._compat import dispatch, distributed
from torchsan.checks.distributed.job import Team
from torchsan.core import optimizers
from torchsan.core.monitor import active
from torchsan.core.notices import Wrap
from torchsan.core.patches import patched, when_imported

wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_sharded: weakref.WeakSet[Module] = weakref.WeakSet()
"""FSDP1's wrappers. The parameters of FSDP2 know their ranks themselves."""
_teams: weakref.WeakKeyDictionary[Optimizer, Team] = weakref.WeakKeyDictionary()


class WrapperCalled(NamedTuple):
    """DDP's forward pass is about to begin."""

    wrapper: DistributedDataParallel
    inputs: Any


class WrapperFailed(NamedTuple):
    """DDP refuses to begin a forward pass."""

    wrapper: DistributedDataParallel
    error: RuntimeError


def follow_wrappers(undo: ExitStack) -> None:
    def follow_fsdp() -> None:
        undo_fsdp.enter_context(patched(distributed.fsdp1(), "__init__", _adding_to(_sharded)))

    undo_fsdp = undo.enter_context(ExitStack())
    undo_fsdp.enter_context(when_imported("torch.distributed.fsdp", follow_fsdp))
    undo.enter_context(patched(DistributedDataParallel, "__init__", _adding_to(wrappers)))
    undo.enter_context(patched(*distributed.ddp_call(), _noting_call))


def _adding_to(made: weakref.WeakSet[Any]) -> Wrap:
    """For `__init__`: a program may never call the wrapper."""

    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        def noticed(wrapper: Module, /, *args: Any, **kwargs: Any) -> None:
            initialise(wrapper, *args, **kwargs)
            made.add(wrapper)

        return noticed

    return wrap


def _noting_call(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def noticed(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return prepare(wrapper, *args, **kwargs)
        wrappers.add(wrapper)
        if monitor := active():
            monitor.events.notify(WrapperCalled(wrapper, (args, kwargs)))
        try:
            return prepare(wrapper, *args, **kwargs)
        except RuntimeError as error:
            if monitor:
                monitor.events.publish(WrapperFailed(wrapper, error))
            raise

    return dispatch.uncompiled(noticed, callees=False)


def team_of(optimizer: Optimizer) -> Team | None:
    """The ranks that hold copies or shards of its parameters. None if they need not all step."""
    if any(map(distributed.allows_uneven_inputs, wrappers)):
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
    for wrapper in (*wrappers, *_sharded):
        if not parameters.isdisjoint(wrapper.parameters()):
            ranks.update(distributed.ranks_of(wrapper))
    return tuple(sorted(ranks))
