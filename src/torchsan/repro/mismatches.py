"""The call behind a mismatch of sizes, dtypes or devices. Values play no part, so all are zeros."""

import torch

from torchsan.checks.shape.failure import Failure
from torchsan.checks.shape.history import Step
from torchsan.repro import case
from torchsan.repro.case import KeptCall, Operand, mapped
from torchsan.repro.spool import NoReproducer


def kept_call(failure: Failure) -> KeptCall:
    if failure.call is None:
        raise NoReproducer("PyTorch refused the call before any op ran, and its arguments are gone")
    function, arguments = failure.call
    operands = mapped(arguments, Step, _zeros)
    if isinstance(function, str):
        return KeptCall(function, {}, operands)
    if function.op.namespace != "aten" or function.is_foreach:
        raise NoReproducer(f"`{function.label}` is not one of PyTorch's own single ops")
    return case.keep(function, operands)


def _zeros(step: Step) -> Operand:
    zero = torch.zeros((), dtype=step.dtype, device="cpu")
    return Operand(zero.expand(step.shape), str(step.device))
