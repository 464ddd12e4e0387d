"""Private places that the engine patches: each is an owner and an attribute name."""

from __future__ import annotations

import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

DYNAMO = "torch._dynamo.eval_frame"


def compiled_call() -> tuple[Any, str]:
    """Called with dynamo's callback at each entry to a compiled region; with None at a disabled one."""
    return sys.modules[DYNAMO], "_callback_from_stance"


def scripted_calls() -> list[tuple[Any, str]]:
    return [(torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")]


def exception_wrapper() -> Any:
    """The class in which a DataLoader worker or DataParallel thread hands an error on."""
    return torch._utils.ExceptionWrapper


def process_reducers() -> dict[type, Any]:
    """How each class is pickled on its way to another process."""
    return ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def loader_iterator() -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def scaler_found_inf(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    """After `scaler.step`: for each device, whether the step was skipped."""
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return list(state.get("found_inf_per_device", {}).values())


def scaler_scale(scaler: Any) -> torch.Tensor:
    return scaler._scale
