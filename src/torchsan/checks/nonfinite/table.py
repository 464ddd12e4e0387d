"""The table from an op to the function that knows why it gives NaN or Inf."""

from collections.abc import Callable

from torchsan.checks.nonfinite.evidence import Evidence
from torchsan.core.fault import Fault

Cause = Callable[[Evidence], Fault | None]

CAUSES: dict[str, Cause] = {}


def cause(ops: str) -> Callable[[Cause], Cause]:
    def file(explain: Cause) -> Cause:
        for op in ops.split():
            if CAUSES.setdefault(op, explain) is not explain:
                raise ValueError(f"{op} already has a cause")
        return explain

    return file
