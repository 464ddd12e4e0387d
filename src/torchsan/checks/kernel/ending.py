"""A missing kernel that ended the program unseen: all that is left is the exception."""

import ast
import re
from types import FrameType

from torch import Tensor

from torchsan._compat import autograd
from torchsan._compat.tensors import tensors_in
from torchsan.checks.kernel import faults, refusals
from torchsan.checks.kernel.gap import locate
from torchsan.core import frames
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.monitor import Monitor
from torchsan.core.sites import Site
from torchsan.findings import Remark

_FORWARD_UNKNOWN = Remark(
    "note", "the op is part of the backward pass; `--level full` names its forward line"
)
_WRAPPERS = ("torch.functional", "torch.nn.functional")
_OPERATORS: dict[type, str] = {
    ast.Sub: "sub",
    ast.MatMult: "matmul",
    ast.FloorDiv: "floor_divide",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
}


def explain(monitor: Monitor, error: Exception) -> None:
    entries = frames.of_error(error)
    if not entries or any(each.finding.family == "kernel" for each in sanitizer_errors(error)):
        return
    (last, offset), site = entries[-1], Site(reversed(entries))
    refusal = refusals.read(error, last.f_code.co_name)
    if refusal is None or site.is_programs_raise:
        return
    place = site.stack[-1]
    in_backward = any(autograd.is_engine_entry(frame.f_code) for frame, _ in entries)
    expression = (place.source or "")[place.column : place.end_column]
    tensors = [] if in_backward else _tensors_at(last, offset)
    # A call in torch's own code may go on for several lines, and has the name of its function.
    wrapper = place.function if last.f_globals.get("__name__") in _WRAPPERS else None
    gap = locate(refusal, wrapper or _function_of(expression), tensors)
    monitor.reporter.report(
        faults.missing(gap, (), [_FORWARD_UNKNOWN] * in_backward),
        site,
        phase="backward" if in_backward else "forward",
        plain=error,
    )


def _tensors_at(frame: FrameType, offset: int) -> list[Tensor]:
    """The tensors that the failing expression loads; if there are none, all those of the frame."""
    named = [value for _, value in frames.loaded_by(frame, offset)]
    return list(tensors_in(named)) or [
        each for each in frame.f_locals.values() if isinstance(each, Tensor)
    ]


def _function_of(expression: str) -> str | None:
    """The op as the program spells it. Messages name the kernel, which for `a - b` is `add`."""
    try:
        (statement,) = ast.parse(expression).body
    except (SyntaxError, ValueError):
        return None  # The expression goes on in the next line.
    match statement:
        case ast.AugAssign(op=operator) | ast.Expr(ast.BinOp(op=operator)):
            return _OPERATORS.get(type(operator))
        case ast.Expr(ast.Call(ast.Attribute() as function)):
            found = re.fullmatch(
                r"(?:torch(?:\.nn\.functional)?|F|_VF)\.([a-z][\w.]*)", ast.unparse(function)
            )
            return found[1] if found else None
    return None
