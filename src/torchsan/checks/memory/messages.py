"""The words for a holder that grows."""

from torchsan.checks.memory.census import Holder
from torchsan.checks.memory.growth import Growth
from torchsan.checks.memory.usage import Block, Usage
from torchsan.core.fault import Fault
from torchsan.core.sites import Site
from torchsan.findings import Remark
from torchsan.findings.words import counted, size


def leak(
    growth: Growth, holder: Holder, blocks: list[Block], usage: Usage, maker: Site | None
) -> Fault:
    """`maker` made the tensor that is kept."""
    count, remarks = len(holder.tensors), []
    if growth.kind == "graph":
        code, (what, hint) = "graph-kept", _for_graph(growth, holder)
    elif growth.kind == "view":
        code = "view-pins-storage"
        shown = size(usage.shown(blocks))
        what = f"{counted(len(blocks), 'view')} of {shown} in all, and each holds its whole tensor"
        hint = "keep a copy of the part, as in `x[:, 0].clone()`: a slice shares the memory"
    else:
        code, what = "out-of-memory", counted(count, "tensor")
        hint = "keep fewer of them, reduce them as they come, or move them to the CPU or to a file"
    if maker is None:
        remarks.append(Remark("note", "the line that makes them was not seen; this is the loop"))
    return Fault(
        code,
        f"memory grows by {growth.rate}: {holder.words} keeps {what}",
        hint,
        label=f"the kept tensors are made here; {size(growth.size)} so far" if maker else "",
        details={"holder": holder.name, "bytes": growth.size, "bytes_per_step": growth.per_step},
        severity="warning",
        remarks=tuple(remarks),
    )


def _for_graph(growth: Growth, holder: Holder) -> tuple[str, str]:
    is_chain = "[...]" not in holder.name or len(holder.tensors) <= 2
    what = f"{counted(len(holder.tensors), 'tensor')} with their autograd graphs"
    hint = "keep `x.detach()` in place of the tensor, or `x.item()` for one number"
    if is_chain:
        what = "a tensor whose autograd graph reaches back through all earlier ones"
        hint = "cut the graph where the value is carried on: `x = x.detach()`, or `.item()` for a total"
    if growth.last.passes == growth.first.passes:
        hint = f"no backward pass uses these graphs, so run the loop under `torch.no_grad()`; or {hint}"
    elif is_chain:
        hint += "; `retain_graph=True` is then not needed"
    return what, hint
