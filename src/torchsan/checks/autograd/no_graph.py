"""The cut behind "does not require grad and does not have a grad_fn"."""

from torch import Tensor

from torchsan.checks.autograd.cuts import Cuts
from torchsan.checks.autograd.kinds import KINDS
from torchsan.checks.autograd.passes import Passes
from torchsan.checks.autograd.verdict import Verdict, failed_at
from torchsan.core.fault import Fault
from torchsan.core.reporter import Draft
from torchsan.findings import Remark

CODE = "loss-without-graph"
_REPLACED = (
    "if this block updates a weight, do that in place, as in `w -= lr * w.grad`, and then set "
    "`w.grad = None`: `w = w - ...` makes a tensor that does not require grad; otherwise "
)


def explain(cuts: Cuts, roots: list[Tensor], passes: Passes) -> Verdict | None:
    *earlier, this = passes.latest
    here = this.site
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
    # This line's pass has worked before, and no optimizer has stepped.
    is_by_hand = not this.step and any(each.site is here for each in earlier)
    is_replaced = is_by_hand and cut.kind == "no_grad"
    fault = Fault(
        CODE,
        f"{cut.words} cuts the loss from the autograd graph, so `backward` has nothing to go through",
        _REPLACED * is_replaced + cut.hint,
        remarks=tuple(remarks),
    )
    return Verdict(cut.blamed_for(fault), cut.kind != "call")
