"""What has gone into the model since the last good update: the batches and the outermost calls."""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan._compat import dispatch
from torchsan._compat.tensors import tensors_in
from torchsan.core.batches import Batch
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.watch.states import Buffers, RandomState, buffer_slots

MOST_KEPT = 256
"""The longest accumulation window that can be replayed whole."""
CALLS_FOR_ONE_LOSS = 16
KEPT_WITHOUT_TRAINING = 2


class KeptBatch(NamedTuple):
    dataset: int
    content: Any
    batch: Batch | None
    random: RandomState


class KeptCall(NamedTuple):
    module: weakref.ref[nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    batch: Batch | None
    random: RandomState
    autocast: list[tuple[str, torch.dtype]]
    training: bool
    with_grad: bool


class Window:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.batches: deque[KeptBatch] = deque(maxlen=MOST_KEPT)
        self.calls: deque[KeptCall] = deque(maxlen=MOST_KEPT)
        self.models: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each outermost module, with the slots of its buffers."""
        self._previous: KeptBatch | None = None
        self._buffers: dict[int, Buffers] = {}
        self._fresh_batches = self._fresh_calls = 0
        """How many came since the last backward pass."""
        accelerator = torch.accelerator.current_accelerator()
        self._devices = ["cpu"] + ([accelerator.type] if accelerator else [])

    def keep_batch(self, dataset: object, content: Any) -> None:
        batches = self._monitor.batches
        # Trainer fetches a whole accumulation window before it uses any of it.
        fetches_window = not self._fresh_calls and batches.epoch and batches.epoch.reads_ahead
        if self._fresh_batches >= KEPT_WITHOUT_TRAINING and not fetches_window:
            _drop_oldest(self.batches, self._fresh_batches)
        else:
            self._fresh_batches += 1
        self.batches.append(
            KeptBatch(id(dataset), content, batches.now(), RandomState.of_everything())
        )

    def keep_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        monitor = self._monitor
        inputs = [each for each in args if type(each) is Tensor]
        if kwargs or len(inputs) < len(args):
            inputs = list(tensors_in([args, kwargs]))
        if inputs and not self._can_keep(inputs[0]):
            return
        self._keep_buffers(module)
        for tensor in inputs:
            # An input with a history is an activation, which must not be kept alive.
            if tensor.grad_fn is not None:
                return
        with_grad = torch.is_grad_enabled()
        if self._fresh_calls >= (CALLS_FOR_ONE_LOSS if with_grad else KEPT_WITHOUT_TRAINING):
            _drop_oldest(self.calls, self._fresh_calls)
        else:
            self._fresh_calls += 1
        autocast = [
            (device, torch.get_autocast_dtype(device))
            for device in (self._devices if dispatch.any_autocast() else ())
            if torch.is_autocast_enabled(device)
        ]
        self.calls.append(
            KeptCall(
                weakref.ref(module),
                args,
                kwargs,
                monitor.sites.live(),
                monitor.batches.now(),
                RandomState.of_torch(),
                autocast,
                module.training,
                with_grad,
            )
        )

    def _can_keep(self, tensor: Tensor) -> bool:
        if type(tensor) is Tensor and tensor.is_cpu:
            return not dispatch.in_func_transform()
        return not (dispatch.stored_values(tensor) is None or self._monitor.log.capturing(tensor))

    def _keep_buffers(self, module: nn.Module) -> None:
        if type(module).__hash__ is None:
            return
        slots = self.models.get(module)
        if slots is None:
            slots = self.models[module] = buffer_slots(module)
        if slots and module.training and id(module) not in self._buffers:
            with self._monitor.checking():
                self._buffers[id(module)] = Buffers(slots)

    def trained_on(self) -> None:
        """A backward pass has used what came so far, so it belongs to the next update."""
        self._fresh_batches = self._fresh_calls = 0

    def to_replay(self) -> list[KeptBatch]:
        """A loader that reads ahead had handed out this update's batch before the last update."""
        return [*self.batches, *filter(None, [self._previous])]

    def restore_buffers(self) -> None:
        for buffers in reversed(self._buffers.values()):
            buffers.restore()

    def clear(self) -> None:
        if self.batches:
            self._previous = self.batches[-1]
        self.batches.clear()
        self.calls.clear()
        self._buffers.clear()
        self.trained_on()


def _drop_oldest(kept: deque[Any], fresh: int) -> None:
    if kept:
        del kept[-min(fresh, len(kept))]
