"""For a report: the loss, gradient norm, rate and size of the updates, over the whole run."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from torchsan._compat.tensors import readable_values
from torchsan.checks.training.progress import rate_of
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
        self._before: list[tuple[str, Tensor, Tensor]] | None = None
        """Each layer's name, a view of some of its weights, and their copy."""
        self._names: dict[int, str] = {}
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
        if run.looks or not self._names:
            self._names = run.names()
        # A layer's largest parameter stands for it.
        layers: dict[str, Tensor] = defaultdict(lambda: torch.empty(0))
        for place, parameter in enumerate(parameters):
            name = self._names.get(id(parameter), f"parameter {place}")
            layer = name.rpartition(".")[0] or name.removesuffix("bias").removesuffix("weight")
            values = readable_values(parameter)
            if values is None or not values.is_floating_point():
                continue
            if values.numel() > layers[layer].numel():
                layers[layer] = values.detach()
        chosen = [each for each in layers.items() if each[1].numel()]
        chosen = chosen[:: math.ceil(len(chosen) / MOST_LAYERS) or 1]
        views = [(name or "model", _sample(values)) for name, values in chosen]
        self._before = [(name, view, view.clone()) for name, view in views]

    def _after_update(self, event: events.UpdateEnded) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        run, session = self._run, self._run.monitor.session
        known = run.of(event.optimizer)
        if _Number not in known.states:
            known.states[_Number], self._optimizers = self._optimizers, self._optimizers + 1
        sizes = [_sizes(view.float(), old.float()) for _, view, old in before]
        pairs = torch.stack([each.to(sizes[0].device) for each in sizes]).tolist() if sizes else []
        last = session.history[-1] if session.history else {}
        row: dict[str, Any] = {
            "step": session.step - 1,
            "optimizer": known.states[_Number],
            "loss": last.get("loss"),
            "grad_norm": last.get("grad_norm"),
            "lr": rate_of(event.optimizer),
            "update_ratios": {
                name: float(f"{moved / size:.3g}")
                for (name, _, _), (moved, size) in zip(before, pairs, strict=True)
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


def _sample(values: Tensor) -> Tensor:
    """A view of evenly spread weights."""
    flat = values.as_strided((values.numel(),), (1,)) if _is_dense(values) else values[..., :1]
    return flat[:: (len(flat) // SAMPLED_WEIGHTS) | 1] if flat.dim() == 1 else flat


def _is_dense(values: Tensor) -> bool:
    span = sum(
        (size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True)
    )
    return span + 1 == values.numel()


def _sizes(new: Tensor, old: Tensor) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(new - old), torch.linalg.vector_norm(old)])
