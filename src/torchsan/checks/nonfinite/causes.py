"""Why an op gave NaN or Inf: the most exact cause that fits."""

from torchsan.checks.nonfinite import derivatives, domains, reductions  # noqa: F401 (they fill the table)
from torchsan.checks.nonfinite.evidence import Evidence
from torchsan.checks.nonfinite.infinities import infinite_arithmetic, overflow
from torchsan.checks.nonfinite.table import CAUSES
from torchsan.core.fault import Fault

NEGATIVE_DETERMINANT = Fault(
    "outside-domain",
    "`logdet` of a matrix with a negative determinant is nan",
    "if you need the log of the absolute determinant, use `torch.linalg.slogdet(m).logabsdet`",
)


def explain(evidence: Evidence) -> Fault:
    specific = CAUSES.get(evidence.op)
    return (
        derivatives.explain(evidence)
        or (specific and specific(evidence))
        or infinite_arithmetic(evidence)
        or overflow(evidence)
        or Fault(
            "nonfinite-result",
            f"`{evidence.op}` gave {evidence.produced} from finite operands",
            f"look at the operands above: `{evidence.op}` is not defined for them, or an "
            f"intermediate result is too large for {evidence.result.dtype}",
        )
    )
