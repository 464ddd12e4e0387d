"""The cut behind "does not require grad and does not have a grad_fn"."""

from torch import Tensor

from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.kinds import KINDS
from torchsan.checks.autograd.verdict import Verdict, failed_at
from torchsan.core.fault import Fault
from torchsan.core.reporter import Draft
from torchsan.core.sites import Site
from torchsan.findings import Remark

CODE = "loss-without-graph"


def explain(cuts: Cuts, roots: list[Tensor], here: Site) -> Verdict | None:
    root = next((root for root in roots if not root.requires_grad), None)
    if root is None:
        return None
    found = sorted(cuts.behind(root), key=lambda cut: KINDS[cut.kind].rank)
    if not found:
        fault = Fault(
            CODE,
            "the loss has no autograd graph, and no op that cut it was seen",
            "if the loss is computed from no weight that requires grad, give it the model's output; if "
            "the gradient is for an input, call `requires_grad_()` on it before the forward pass",
        )
        return Verdict(Draft(fault, here, phase="backward"), False)
    cut, *others = found
    remarks = [failed_at(here)]
    lines = {other.site.line: other for other in others if other.site.line != cut.site.line}
    remarks += [
        Remark("also cut", f"by {each.words} at", each.site.location) for each in lines.values()
    ]
    fault = Fault(
        CODE,
        f"{cut.words} cuts the loss from the autograd graph, so `backward` has nothing to go through",
        cut.hint,
        remarks=tuple(remarks),
    )
    return Verdict(cut.blamed_for(fault), cut.kind != "call")
