"""For a report: the loss, gradient norm, rate and size of the updates, over the whole run."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch
from torchsan._compat.tensors import readable_values
from torchsan.checks.training.rates import rate_of
from torchsan.checks.training.run import Run
from torchsan.core import events, optimizers

MOST_ROWS = 128
"""With so many, every second row is dropped, and rows are taken half as often."""
MOST_LAYERS = 48
SAMPLED_WEIGHTS = 1024


class Health:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._gap = 1
        self._before: tuple[dict[str, Tensor], list[Tensor]] | None = None
        """For each layer a view of some of its weights; and their copies."""
        self._numbers: list[int] = []
        """For each row, which update of its optimizer it is."""
        self._optimizers = 0
        run.monitor.events.subscribe(events.UpdateStarts, self._before_update)
        run.monitor.events.subscribe(events.UpdateEnded, self._after_update)

    def _before_update(self, event: events.UpdateStarts) -> None:
        run = self._run
        if run.of(event.optimizer).updates % self._gap or self._before is not None:
            return
        parameters = optimizers.parameters(event.optimizer)
        chosen = run.of(event.optimizer).state(_Layers)
        if run.looks or chosen.count != len(parameters):
            chosen.count, chosen.places = len(parameters), _largest_of_layers(run, parameters)
        views = {
            name: _sample(values)
            for name, place in chosen.places.items()
            if (values := _floats_of(parameters[place])) is not None
        }
        self._before = views, [view.to(torch.float32, copy=True) for view in views.values()]

    def _after_update(self, event: events.UpdateEnded) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        run, session = self._run, self._run.monitor.session
        known = run.of(event.optimizer)
        if _Number not in known.states:
            known.states[_Number], self._optimizers = self._optimizers, self._optimizers + 1
        views, copies = before
        last = session.history[-1] if session.history else {}
        row: dict[str, Any] = {
            "step": session.step - 1,
            "optimizer": known.states[_Number],
            "loss": last.get("loss"),
            "grad_norm": last.get("grad_norm"),
            "lr": rate_of(event.optimizer),
            "update_ratios": {
                name: float(f"{moved / size:.3g}")
                for name, moved, size in zip(views, *_sizes(views.values(), copies), strict=True)
                if size
            },
        }
        series = session.series.setdefault("training", [])
        series.append(row)
        self._numbers.append(known.updates - 1)
        if len(self._numbers) > MOST_ROWS:
            self._gap *= 2
            rows = zip(self._numbers, series, strict=True)
            kept = [(number, row) for number, row in rows if number % self._gap == 0]
            # Optimizers that are made anew all the time have only first updates.
            kept = kept[::2] if len(kept) > MOST_ROWS * 3 // 4 else kept
            self._numbers, series[:] = [n for n, _ in kept], [row for _, row in kept]


class _Number:
    """The key of an optimizer's number, counted in the order of their first updates."""


@dataclass
class _Layers:
    count: int = -1
    """Of the optimizer's parameters."""
    places: dict[str, int] = field(default_factory=dict)


def _largest_of_layers(run: Run, parameters: list[Tensor]) -> dict[str, int]:
    """A layer's largest parameter stands for it. Gives its place among `parameters`."""
    names, layers = run.names(), dict[str, tuple[int, int]]()
    for place, parameter in enumerate(parameters):
        name = names.get(id(parameter), f"parameter {place}")
        layer = name.rpartition(".")[0] or name.removesuffix("bias").removesuffix("weight")
        values = _floats_of(parameter)
        if values is not None and values.numel() > layers.get(layer, (0, 0))[0]:
            layers[layer] = values.numel(), place
    chosen = list(layers.items())[:: math.ceil(len(layers) / MOST_LAYERS) or 1]
    return {name or "model": place for name, (_, place) in chosen}


def _floats_of(parameter: Tensor) -> Tensor | None:
    values = readable_values(parameter)
    return values.detach() if values is not None and values.is_floating_point() else None


def _sample(values: Tensor) -> Tensor:
    """A view of evenly spread weights."""
    count = values.numel()
    if values.is_contiguous() or _is_dense(values):
        gap = (count // SAMPLED_WEIGHTS) | 1
        return values.as_strided((math.ceil(count / gap),), (gap,))
    flat = values[..., :1]
    return flat[:: (len(flat) // SAMPLED_WEIGHTS) | 1] if flat.dim() == 1 else flat


def _is_dense(values: Tensor) -> bool:
    span = sum(
        (size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True)
    )
    return span + 1 == values.numel()


def _sizes(views: Iterable[Tensor], copies: list[Tensor]) -> tuple[list[float], list[float]]:
    """The norms of the changes, and those of the weights before them."""
    if not copies:
        return [], []
    changes = [view.float() - old for view, old in zip(views, copies, strict=True)]
    norms, device = dispatch.norms(changes + copies), copies[0].device
    read = dispatch.tolist(torch.stack([n if n.device == device else n.to(device) for n in norms]))
    return read[: len(copies)], read[len(copies) :]
