"""What a failing call was given: from the op itself, or from the frames of its exception.

Many checks run before any op does, in Python or in an op that is made of others.
"""

from __future__ import annotations

import dis
import inspect
import re
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchsan._compat import autograd
from torchsan._compat.modules import parameters_of
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.shape.history import History, Step
from torchsan.checks.shape.tracing import call_of, place_of
from torchsan.core import frames, places
from torchsan.core.rules import Call
from torchsan.core.sites import Site

MOST_OPERANDS = 1024
LONGEST_TEXT = 400
_STATE = re.compile(r"size mismatch for ([\w.]+): copying")


@dataclass
class Failure:
    text: str
    site: Site
    operands: list[tuple[str, Step]]
    """Each with the name that torch or a library has for it, if that is known."""
    op: str = ""
    """As in `OpInfo.name`. Empty if no op got to run."""
    label: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """Those that are numbers, or lists of numbers."""
    function: str = ""
    """The function of torch's that the program called, if it is written in Python."""
    owner: tuple[str, Module] | None = None
    """The layer whose weights the call is about, where that is not the running one."""
    may_be_foreign: bool = False
    """With no op and no frame of a library, the error may be NumPy's or Python's own."""
    call: tuple[OpInfo | str, dict[str, Any]] | None = None
    """For a reproducer: the op or a callable's source, and its arguments with steps for tensors."""
    variables: dict[Step, str] = field(default_factory=dict)
    """The names in the failing expression. They are for the message, and decide nothing."""

    @property
    def steps(self) -> list[Step]:
        return [step for _, step in self.operands]

    @property
    def layer(self) -> Module | None:
        """The running module, if it is one of torch's and made the call itself."""
        return self.owner[1] if self.owner else layer_at(self.site)

    @property
    def subject(self) -> str:
        """What failed, as the program spells it."""
        if self.owner:
            return f"`{self.owner[0]}`"
        if self.layer is not None and self.site.module:
            return layer_name(*self.site.module)
        name = self.function or re.sub(r"^_|native_|_forward|_with_indices", "", self.op)
        return f"`{name}`" if name else "this call"


def text_of(error: Exception) -> str:
    """Of an error from a worker or from the compiler, the error that it quotes."""
    text = re.split(r"\n\w+Error: |got \w+Error\(.", str(error))[-1].split("\n\n")[0]
    return " ".join(text.split())[:LONGEST_TEXT]


def layer_at(site: Site) -> Module | None:
    module = next(iter(site.modules), None)
    forward = type(module).forward if module is not None else Module.forward
    is_torchs = forward is not Module.forward and forward.__module__.startswith("torch.nn.")
    in_torch = bool(site.stack) and places.is_in("torch", site.stack[-1].file)
    place = place_of(site)
    after = site.stack[site.stack.index(place) + 1 :] if place else site.stack
    called = any(each.function == autograd.module_call_code().co_name for each in after)
    return module if is_torchs and in_torch and called else None


def layer_name(path: str, kind: str) -> str:
    return f"`{path}`" if path == kind else f"`{path}` ({kind})"


def of_op(history: History, call: Call, error: Exception, site: Site) -> Failure:
    info, bound = call.info, call.bound
    tensors = [(name, t) for name, value in bound.items() for t in tensors_in(value)]
    operands = [(name, history.of(t)) for name, t in tensors[:MOST_OPERANDS] if not t.is_nested]
    numbers = {name: value for name, value in bound.items() if _is_numbers(value)}
    failure = Failure(text_of(error), site, operands, info.name, info.label, numbers)
    failure.function, failure.call = _function(site), (info, _with_steps(history, bound))
    return failure


def _with_steps(history: History, value: Any) -> Any:
    if isinstance(value, Tensor):
        return None if value.is_nested else history.of(value)
    if isinstance(value, list | tuple):
        return [_with_steps(history, item) for item in value[:MOST_OPERANDS]]
    if isinstance(value, dict):
        return {name: _with_steps(history, item) for name, item in value.items()}
    return value if isinstance(value, int | float | str | torch.dtype) else None


def _python_call(
    failure: Failure, entries: list[frames.Entry]
) -> tuple[str, dict[str, Any]] | None:
    """The call of a layer or a function of `torch.nn`, from its frame."""
    layer = failure.layer if failure.owner is None else None
    function = (
        type(layer).forward if layer else getattr(torch.nn.functional, failure.function, None)
    )
    code = getattr(function, "__code__", None)
    frame = next((each for each, _ in reversed(entries) if each.f_code is code), None)
    if frame is None or function is None:
        return None
    parameters = inspect.signature(function).parameters
    given = {n: frame.f_locals.get(n) for n in parameters if n != "self"}
    given = {n: value for n, value in given.items() if value is not parameters[n].default}
    if layer is None:
        return f"F.{failure.function}", given
    dtype = next((each.dtype for each in parameters_of(layer)), torch.float32)
    state = f".to({dtype})" * (dtype != torch.float32) + ".eval()" * (not layer.training)
    return f"torch.nn.{type(layer).__name__}({layer.extra_repr()}){state}", given


def _is_numbers(value: object) -> bool:
    return all(isinstance(each, int) for each in (value if isinstance(value, list) else [value]))


def _function(site: Site) -> str:
    place = place_of(site)
    inside = site.stack[site.stack.index(place) + 1 :] if place else ()
    is_function = inside and places.is_functional(inside[0].file)
    return (inside[0].function or "") if is_function else ""


def of_traceback(history: History, error: Exception) -> Failure | None:
    """None for an error that the program's own code raised."""
    entries, site = frames.of_error(error), Site.of_traceback(error.__traceback__)
    if not entries or not site.stack or site.is_programs_raise:
        return None
    failure = Failure(text_of(error), site, [], function=_function(site))
    if "values to unpack" in failure.text:
        if not _unpacks_shape(*entries[-1]):
            return None
    else:
        failure.may_be_foreign = not site.stack[-1].library and type(error) is not RuntimeError
    if type(error).__module__.startswith("torch._"):
        return failure  # The compiler's frames hold none of the program's tensors.
    named: dict[int, tuple[str, Tensor]] = {}
    given = _state(failure, entries[-1][0]) or _given(entries, failure.layer)
    for name, value in frames.loaded_by(*entries[-1]) if given is None else given:
        for tensor in tensors_in(value):
            named.setdefault(id(tensor), (name, tensor))
    tensors = list(named.values())[:MOST_OPERANDS]
    failure.operands = [(name, history.of(t)) for name, t in tensors if not t.is_nested]
    if given is None:
        failure.variables = {step: name for name, step in reversed(failure.operands)}
        failure.operands = [("", step) for step in failure.steps]
    if call := _python_call(failure, entries):
        failure.call = call[0], _with_steps(history, call[1])
    if not places.is_in("torch", site.stack[-1].file):
        failure.operands[:0] = [("", step) for step in _unnamed(history, site, *entries[-1])]
    return failure


def _unnamed(history: History, site: Site, frame: FrameType, offset: int) -> list[Step]:
    """The results of the calls inside the failing expression, as in `f(x.flatten())`."""
    span = frames.instructions(frame, offset)[-1].positions
    lines = range(span.lineno or 0, (span.end_lineno or 0) + 1) if span else range(0)
    found: list[Step] = []
    for step in reversed(list(history.recent)):
        if step.site is None or call_of(step.site) == call_of(site):
            continue
        file = frame.f_code.co_filename
        if not any(place.file == file and place.line in lines for place in step.site.stack):
            break
        found.insert(0, step)
    inner = {operand for step in found for operand in step.operands}
    return [step for step in dict.fromkeys(found) if step not in inner]


def _state(failure: Failure, frame: FrameType) -> list[tuple[str, Any]]:
    """For `load_state_dict`: the first saved tensor that does not fit, and the model's own."""
    found, names = _STATE.search(failure.text), frame.f_locals
    if found is None or not isinstance(model := names.get("self"), Module):
        return []
    path, _, name = found[1].rpartition(".")
    try:
        layer = model.get_submodule(path)
    except AttributeError:
        return []
    failure.owner = path or type(model).__name__, layer
    saved = names.get("state_dict", {}).get(found[1])
    return [(name, getattr(layer, name, None)), ("state_dict", saved)]


def _given(entries: list[frames.Entry], layer: Module | None) -> list[tuple[str, Any]] | None:
    """The variables of torch's frames, or of a library's `raise`. None if there is neither."""
    inner = []
    for frame, _ in reversed(entries):
        is_call = frame.f_code is autograd.module_call_code()
        if is_call or not places.is_in("torch", frame.f_code.co_filename):
            break
        inner.append(frame)
    frame, offset = entries[-1]
    if not inner and frame.f_code.co_code[offset] != dis.opmap["RAISE_VARARGS"]:
        return None
    variables = (pair for each in inner or [frame] for pair in each.f_locals.items())
    weights = layer.named_parameters() if layer is not None else ()
    return [*(pair for pair in variables if pair[0] not in ("args", "kwargs")), *weights]


def _unpacks_shape(frame: FrameType, offset: int) -> bool:
    """Whether a shape was being unpacked, as in `batch, length = x.shape`."""
    before = frames.instructions(frame, offset)
    names = [each.argval for each in before[-4:] if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    return before[-1].opname == "UNPACK_SEQUENCE" and names[-1:] in (["shape"], ["size"])
