"""Programs that might show a case's fault, the most telling and most natural first."""

from __future__ import annotations

import dataclasses
import functools
import keyword
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from torchsan.findings import Finding
from torchsan.repro import graphs
from torchsan.repro.case import Case, KeptCall, Operand, mapped
from torchsan.repro.program import Input, Program, literal
from torchsan.repro.spelling import spellings

MOST_RESULTS = 3
_NAMES = {"self": "x", "input": "x", "A": "matrix", "tensors": "x", "other": "y", "mat2": "y"}
_OUT_OF_RANGE = ("index-out-of-range", "label-out-of-range", "negative-count")
_HOLDS = {"nan": "isnan", "inf": "isinf"}

Draft = list[Program]
"""One program in several spellings. The last is the call exactly as it was."""


class _Arguments:
    """A call's arguments as source text, and the inputs that the text names."""

    def __init__(self, call: KeptCall, *, on_cpu: bool) -> None:
        self.call, self._on_cpu = call, on_cpu
        self.inputs: dict[str, Input] = {}
        self._steps: list[str] = []
        self._named = self._name(call)

    def _name(self, call: KeptCall) -> dict[str, Any]:
        """Inputs for the call's tensors, and a line for each earlier call."""
        named = _by_rows(call)
        if call.earlier is not None:
            argument, earlier = call.earlier
            text = next(spellings(earlier, _texts(self._name(earlier))))
            named[argument] = _Variable(f"step{len(self._steps) + 1}")
            self._steps.append(f"{named[argument]} = {text}")
        return {
            name: mapped(value, Operand, functools.partial(self.add, name))
            for name, value in named.items()
        }

    def add(self, argument: str, operand: Operand) -> _Variable:
        stem = _NAMES.get(argument, argument + "_" * keyword.iskeyword(argument))
        name = next(
            name
            for number in range(1, len(self.inputs) + 2)
            if (name := f"{stem}{number if number > 1 else ''}") not in self.inputs
        )
        values = operand.values
        self.inputs[name] = Input(
            values if values.layout == torch.strided else values.to_dense(),
            "cpu" if self._on_cpu else operand.device,
            operand.requires_grad and self.call.gradients is not None,
            values.layout,
        )
        return _Variable(name)

    def spelled(self, change: Callable[[Any], Any] = lambda value: value) -> list[str]:
        changed = mapped(self._named, object, change)
        return list(spellings(self.call, _texts(changed)))

    def program(self, body: list[str], check: list[str]) -> Program:
        return Program(self.inputs, (*self._steps, *body), tuple(check)).without_unused_inputs()


class _Variable(str):
    def __repr__(self) -> str:
        return str(self)


def _texts(arguments: dict[str, Any]) -> dict[str, str]:
    return {name: literal(value) for name, value in arguments.items()}


def _by_rows(call: KeptCall) -> dict[str, Any]:
    """The arguments, with those of a CTC loss as tensors that can shrink with the batch."""
    named = {**call.defaults, **call.positional, **call.keywords}
    if "target_lengths" not in named:
        return named
    for name in ("input_lengths", "target_lengths"):
        if isinstance(named[name], list):
            named[name] = Operand(torch.tensor(named[name]))
    targets, lengths = named["targets"], named["target_lengths"].values.flatten().tolist()
    if targets.values.shape == (sum(lengths),) and min(lengths, default=-1) >= 0:
        padded = pad_sequence(list(targets.values.split(lengths)), batch_first=True)
        named["targets"] = dataclasses.replace(targets, values=padded)
    return named


def drafts(case: Case, finding: Finding) -> Iterator[Draft]:
    """On the CPU first: anyone can run that, and a bad index gets a clear error there."""
    if case.graph is not None:
        yield from ([program] for program in graphs.programs(case.graph, finding))
    for call in case.calls:
        devices = {operand.device for operand in call.operands}
        for on_cpu in (True, False) if devices - {"cpu"} else (True,):
            arguments = _Arguments(call, on_cpu=on_cpu)
            if call.gradients is not None:
                yield from _backward(arguments, finding)
                continue
            for kind in _BY_FAMILY[finding.family]:
                yield from kind(arguments, finding)


def _raises(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    yield [arguments.program([call], []) for call in arguments.spelled()]


def _refuses_shapes(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    for draft in _raises(arguments, finding):
        yield [dataclasses.replace(program, keeps_sizes=True) for program in draft]


def _goes_unchecked(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    """The CPU kernel would go out of bounds without a word, so the script stops in front of it."""
    if finding.code not in _OUT_OF_RANGE:
        return
    value, bound = finding.details["value"], finding.details.get("bound")
    for name, each in arguments.inputs.items():
        if not each.values.is_floating_point() and value in each.values:
            valid = f"{name} >= 0" if value < 0 else f"{name} < {bound}"
            assumption = (
                "# PyTorch does not check this on the CPU, and goes on with the wrong memory.",
                f'assert ({valid}).all(), f"out of range: {{{name}}}"',
            )
            yield [
                dataclasses.replace(arguments.program([call], []), assumption=assumption)
                for call in arguments.spelled()
            ]


def _breaks_invariants(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    """A sparse constructor, which checks its indices only if it is asked to."""
    for call in arguments.spelled()[:-1]:
        yield [arguments.program([call[:-1] + ", check_invariants=True)"], [])]


def _results(call: str, number: int | None) -> list[str]:
    """A natural spelling often gives only the one result that matters."""
    return [call] if number is None else [call, f"{call}[{number}]"]


def _gives_nonfinite(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    if arguments.call.name == "_linalg_slogdet":
        check = ['assert not result.isnan().any(), f"the result holds nan: {result}"']
        yield [arguments.program(["result = torch.logdet(matrix)"], check)]
    for number in (None, *range(MOST_RESULTS)):
        for held, test in _HOLDS.items():
            check = [f'assert not result.{test}().any(), f"the result holds {held}: {{result}}"']
            yield [
                arguments.program([f"result = {result}"], check)
                for call in arguments.spelled()
                for result in _results(call, number)
            ]


def _strays(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    """The result differs from that of the same call in 64 bits, by more than rounding."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64
        dtype = arguments.inputs[value].values.dtype if isinstance(value, _Variable) else torch.bool
        if dtype in (torch.bool, torch.int64, torch.float64):
            return value
        return _Variable(f"{value}.{'double' if dtype.is_floating_point else 'long'}()")

    if arguments.call.earlier is not None:
        return
    pairs = list(zip(arguments.spelled(), arguments.spelled(widened), strict=True))
    check = [
        "assert torch.allclose(result.double(), exact.double(), rtol=0.05, atol=0), (",
        '    f"the result is {result.tolist()}, and in 64 bits {exact.tolist()}"',
        ")",
    ]
    yield [
        arguments.program([f"exact = {wide}", f"result = {call}"], check) for call, wide in pairs
    ]


def _backward(arguments: _Arguments, finding: Finding) -> Iterator[Draft]:
    call = arguments.call
    leaves = [name for name, each in arguments.inputs.items() if each.requires_grad]
    given = {n: arguments.add("gradient", g) for n, g in enumerate(call.gradients or ()) if g}
    for name in given.values():
        arguments.inputs[name] = dataclasses.replace(arguments.inputs[name], requires_grad=False)

    def unless_in_place(value: Any) -> Any:
        is_target = call.name.endswith("_") and value == next(iter(arguments.inputs))
        return _Variable(f"{value}.clone()") if is_target else value

    results = ", ".join(f"result[{number}]" for number in given or [0])
    backwards = (
        [
            *[f"result.backward({name})" for name in given.values() if len(given) == 1],
            f"torch.autograd.backward([{results}], [{', '.join(given.values())}])",
        ]
        if given
        else ["result.sum().backward()", "result[0].sum().backward()"]
    )
    checks = [
        [f'assert not {x}.grad.{test}().any(), f"the gradient holds {held}: {{{x}.grad.tolist()}}"']
        for held, test in _HOLDS.items()
        for x in leaves
    ]
    for check in ([], *checks):
        for last in range(len(backwards)):
            yield [
                arguments.program([f"result = {forward}", backward], check)
                for forward in arguments.spelled(unless_in_place)
                for backward in backwards[: last + 1]
            ]


_BY_FAMILY = {
    "index": (_raises, _goes_unchecked),
    "graph": (_breaks_invariants,),
    "kernel": (_raises,),
    "shape": (_refuses_shapes,),
    "nonfinite": (_gives_nonfinite,),
    "precision": (_raises, _gives_nonfinite, _strays),
}
