"""Whether a part of a model's output depends on a part of an input, and through which call."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from torchsan._compat.tensors import tensors_in
from torchsan.checks.training.probe.subject import Subject
from torchsan.core.sites import Site, Sites

Pick = Callable[[Tensor], Tensor]
"""Takes a part of the output."""


class Step(NamedTuple):
    """One differentiable result of a call of a torch function."""

    name: str
    values: Tensor
    edge: GradientEdge
    input_shapes: tuple[torch.Size, ...]
    site: Site | None


class _Found(Exception):
    pass


class _Trace(TorchFunctionMode):
    """Keeps every step, or only those at which integers turn into activations."""

    def __init__(
        self, sites: Sites | None = None, until: Callable[[list[Step]], bool] | None = None
    ):
        super().__init__()
        self._sites = sites
        self._until = until
        self.steps: list[Step] = []
        self.logits: Tensor | None = None
        """For a model that returns nothing but its loss."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.batch_norm:
            return args[0].clone()  # Its samples depend on each other by design.
        if function in (F.cross_entropy, F.nll_loss) and args:
            self.logits = args[0]
        given = list(tensors_in((args, kwargs)))
        is_entry = function is F.embedding or all(each.grad_fn is None for each in given)
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        for tensor in tensors_in(args[0] if name == "__setitem__" else result):
            if tensor.grad_fn is not None and (is_entry or self._sites) and not tensor.is_sparse:
                site = self._sites.live() if self._sites else None
                if site is not None:
                    site.pin_module()
                shapes = tuple(each.shape for each in given)
                edge = get_gradient_edge(tensor)
                self.steps.append(
                    Step(name.strip("_"), tensor.detach().clone(), edge, shapes, site)
                )
                if self._until is not None and self._until(self.steps):
                    raise _Found
        return result


def _output(result: Any, trace: _Trace) -> Tensor | None:
    found = (each for each in tensors_in(result) if each.requires_grad and each.dim())
    return next((each for each in found if each.is_floating_point()), trace.logits)


def _differences(old: Step, new: Step) -> Tensor:
    if old.name != new.name or old.values.shape != new.values.shape:
        return torch.zeros_like(old.values, dtype=torch.bool)
    return ~torch.isclose(old.values, new.values, rtol=1e-5, atol=1e-9, equal_nan=True)


def other_values(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Ids come from the neighbours along `axes`, so that they are valid where they land."""
    if x.is_floating_point():
        return x + (x.std() + 1e-3) * _noise(x)
    other = x
    for axis in axes:
        for shift in (1, 2, 3):
            other = torch.where(other == x, x.roll(shift, axis), other)
    return other


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


class Dependence:
    """One run of the subject, with the graph from one of its inputs to its output."""

    def __init__(self, subject: Subject, place: int, sites: Sites | None = None) -> None:
        self.subject, self.place = subject, place
        self.x = (
            subject.inputs[place].detach().requires_grad_(subject.inputs[place].is_floating_point())
        )
        trace = _Trace(sites)
        self.output = _output(subject.run({place: self.x}, trace), trace)
        self.steps = trace.steps
        self._sites = sites

    def _gradients(self, pick: Pick, sources: list[Any]) -> tuple[Tensor | None, ...]:
        assert self.output is not None
        with torch.enable_grad():
            part = pick(self.output)
            # Random weights, as the plain sum of a softmax or a layer norm is a constant.
            return torch.autograd.grad(
                part, sources, _noise(part), retain_graph=True, allow_unused=True
            )

    def _changed(self, region: Tensor, other: Tensor) -> Tensor:
        return torch.where(region, other, self.x).detach().requires_grad_(self.x.requires_grad)

    def holds(self, pick: Pick, region: Tensor, other: Tensor) -> bool:
        """Whether the picked output has a gradient in `region` of the input.

        Integers have none, so it is taken where `other` values there first change an activation.
        """
        source: Any = self.x
        if not self.x.requires_grad:
            old = self.steps

            def differs(new: list[Step]) -> bool:
                return len(new) > len(old) or bool(_differences(old[len(new) - 1], new[-1]).any())

            trace = _Trace(until=differs)
            with contextlib.suppress(_Found):
                self.subject.run({self.place: self._changed(region, other)}, trace)
            if not 0 < len(trace.steps) <= len(old):
                return False
            entry = old[len(trace.steps) - 1]
            source, region = entry.edge, _differences(entry, trace.steps[-1])
        (gradient,) = self._gradients(pick, [source])
        return gradient is not None and bool((_is_felt(gradient) & region).any())

    def is_used(self) -> bool:
        """False for an input such as the labels, which only the loss reads."""
        if self.output is None or self.x.requires_grad:
            return self.output is not None
        everywhere = torch.ones_like(self.x, dtype=torch.bool)
        axes = (0,) if len(self.x) > 1 else (1,)
        return self.holds(lambda output: output, everywhere, other_values(self.x, axes))

    def crossing(self, pick: Pick, region: Tensor, other: Tensor) -> tuple[Step | None, list[Step]]:
        """The first step that mixes `region` with the rest, on the way to the picked output.

        It comes with the steps before it that `region` has changed.
        """
        inside, outside = (
            self._steps_with(self._changed(each, other)) for each in (region, ~region)
        )
        gradients = self._gradients(pick, [step.edge for step in self.steps])
        earlier: list[Step] = []
        for step, one, two, gradient in zip(self.steps, inside, outside, gradients, strict=False):
            changed = _differences(step, one)
            if gradient is None or not changed.any():
                continue
            if (changed & _differences(step, two) & _is_felt(gradient)).any():
                return step, earlier
            earlier.append(step)
        return None, earlier

    def _steps_with(self, x: Tensor) -> list[Step]:
        trace = _Trace(self._sites)
        self.subject.run({self.place: x}, trace)
        return trace.steps

    def output_for(self, replaced: dict[int, Tensor]) -> Tensor | None:
        trace = _Trace()
        return _output(self.subject.run(replaced, trace), trace)


def _is_felt(gradient: Tensor) -> Tensor:
    """An FFT, or the subtraction of a maximum, leaves rounding errors everywhere."""
    size = gradient.abs().nan_to_num(0, 0, 0)
    return size > size.max() * (1e-5 if gradient.element_size() >= 4 else 2e-2)


def region_of(x: Tensor, axis: int, start: int, stop: int | None = None) -> Tensor:
    region = torch.zeros_like(x, dtype=torch.bool)
    region.movedim(axis, 0)[start:stop] = True
    return region
