"""Masks that do not mask: 0 and 1 added to attention scores, and a `masked_fill` that is dropped."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan._compat import autograd, dispatch
from torchsan._compat.tensors import unexpanded
from torchsan.checks.training.run import Run
from torchsan.core import events
from torchsan.core.reporter import Draft
from torchsan.core.rules import Call
from torchsan.core.sites import Site
from torchsan.findings.words import number

CODE = "ineffective-mask"
LOOKS = 3
"""Each line is looked at so many times."""

FUSED = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
_ADDED = (
    "an attention mask of only 0 and 1 is added to the scores, so it hides nothing: a position "
    "marked 0 still gets about a third of the weight of one marked 1"
)
_USE_BOOL = (
    "pass a bool mask (True means attend in `scaled_dot_product_attention`, and hide in "
    "`nn.MultiheadAttention`), or add 0 where a position counts and `-inf` where it does not"
)
_FILL = "fill those scores with `-inf`: `scores.masked_fill(hidden, float('-inf'))`"


class _Weak(NamedTuple):
    """Scores in which the masked positions still count."""

    message: str
    hint: str
    site: Site
    mask_site: Site | None = None
    shape: tuple[int, ...] = ()
    """Of a mask that clears scores. Along a dimension of size 1, it clears them all alike."""

    def clears_whole_rows(self, dim: int) -> bool:
        """`dim` is negative."""
        return bool(self.shape) and (-dim > len(self.shape) or self.shape[dim] == 1)


def _is_zeros_and_ones(mask: object) -> bool:
    """Both must occur. `-inf` may too, from a causal mask that has been merged with it."""
    if type(mask) is not Tensor or mask.requires_grad or mask.numel() < 2 or mask.is_complex():
        return False
    if dispatch.stored_values(mask) is not mask:
        return False
    mask = unexpanded(mask)
    for part in (mask[(0,) * (mask.dim() - 1)], mask):  # Most tensors fail in their first row.
        zeros, ones = part == 0, part == 1
        hidden = part.isneginf() if part.is_floating_point() else zeros
        if not (zeros | ones | hidden).all():
            return False
    return bool(zeros.any() & ones.any())


class Masks:
    def __init__(self, run: Run) -> None:
        self._run = run
        monitor = run.monitor
        self._looks: Counter[Site] = Counter()
        self._weak = monitor.tags.declare("weak mask")
        self._weights = monitor.tags.declare("weights of a weak mask")
        self._has_tags = False
        self._dropped: Draft | None = None
        self._results: dict[Site, weakref.ref[torch.UntypedStorage]] = {}
        self._reads = 0
        self._made_at = monitor.origins.site_of
        monitor.rules.after(FUSED, self._fused)
        monitor.rules.after(("add", "baddbmm", "mul"), self._arithmetic)
        monitor.rules.after(("masked_fill",), self._masked_fill)
        monitor.rules.after(("div", "_to_copy"), self._scaled)
        monitor.rules.after(("sub", "index_put", "index_fill", "where"), self._masked_otherwise)
        monitor.rules.after(("_softmax", "_safe_softmax"), self._softmax)
        for unseen_use in (events.ValueRead, events.CallStarts, events.UpdateStarts):
            monitor.events.subscribe(unseen_use, self._value_read)
        monitor.events.subscribe(events.BackwardStarts, lambda event: self._report_dropped())

    def _is_due(self, site: Site | None) -> bool:
        """After the first steps, only in those that get a close look."""
        if site is None or not self._run.looks or self._looks[site] >= LOOKS:
            return False
        self._looks[site] += 1
        return not autograd.in_backward()

    def _draft(self, weak: _Weak) -> Draft:
        origin = "the mask was made at", weak.mask_site
        return self._run.draft(CODE, weak.message, weak.hint, weak.site, origin)

    def _fused(self, call: Call) -> None:
        if call.site is not None and self._is_due(call.site):
            mask = call.bound.get("attn_mask", call.bound.get("attn_bias"))
            if mask is not None and _is_zeros_and_ones(mask):
                self._run.send(
                    self._draft(_Weak(_ADDED, _USE_BOOL, call.site, self._made_at(mask)))
                )

    def _arithmetic(self, call: Call) -> None:
        if not (self._run.looks or self._has_tags) or type(call.result) is not Tensor:
            return
        name, result, operands = call.info.name, call.result, call.args[:2]
        if self._has_tags:
            self._masked_again(call, operands if name == "mul" else ())
            if name == "mul" and not isinstance(operands[1], Tensor):
                self._scaled(call)
            elif call.info.written:
                self._weak.drop(result)
        if result.dim() < 2 or call.site is None or not isinstance(operands[1], Tensor):
            return
        if (call.kwargs.get("alpha", 1) != 1 and name == "add") or not self._is_due(call.site):
            return
        for mask in operands[:1] if name == "baddbmm" else operands:
            if mask is result or not result.is_floating_point() or not _is_zeros_and_ones(mask):
                continue
            if name != "mul" and _marks_one_class(mask):
                continue
            if name != "mul":
                weak = _Weak(_ADDED, _USE_BOOL, call.site, self._made_at(mask))
            elif _varies_along_rows(mask):
                message = (
                    "scores are multiplied by a mask before softmax, but a score of 0 still counts"
                )
                weak = _Weak(message, _FILL, call.site, self._made_at(mask), mask.shape)
            else:
                continue
            self._has_tags = True
            self._weak.set(result, weak)

    def _scaled(self, call: Call) -> None:
        if self._has_tags and type(call.result) is Tensor and isinstance(call.args[0], Tensor):
            if weak := self._weak.get(call.args[0]):
                self._weak.set(call.result, weak)
            if key := self._weights.get(call.args[0]):
                self._weights.set(call.result, key)

    def _masked_again(self, call: Call, operands: Sequence[object]) -> None:
        """The weights are masked after the softmax too, which does hide the positions."""
        for weights, other in zip(operands, reversed(operands), strict=True):
            key = self._weights.get(weights) if isinstance(weights, Tensor) else None
            if key and (call.info.name != "mul" or _is_zeros_and_ones(other)):
                self._run.monitor.reporter.dismiss(key, for_good=True)

    def _masked_otherwise(self, call: Call) -> None:
        if self._has_tags and type(call.result) is Tensor:
            if call.info.name != "sub":
                self._masked_again(call, call.args)
            self._weak.drop(call.result)

    def _softmax(self, call: Call) -> None:
        self._report_dropped()
        weak = self._weak.get(call.args[0]) if self._has_tags else None
        if weak is None or type(call.result) is not Tensor:
            return
        if not weak.clears_whole_rows(call.args[1] - call.result.dim() * (call.args[1] >= 0)):
            self._weights.set(call.result, key := (self, weak.site.line))
            self._run.hold(key, self._draft(weak), "update")

    def _masked_fill(self, call: Call) -> None:
        site, result = call.site, call.result
        if type(result) is not Tensor or dispatch.stored_values(result) is not result:
            return
        if self._has_tags:
            self._masked_again(call, call.args[:1])
            self._weak.drop(result)
        if site is None or not self._is_due(site) or site.is_in_package:
            return
        _, mask, value = call.args
        is_small = isinstance(value, int | float) and abs(value) <= 1
        if is_small and result.is_floating_point() and _varies_along_rows(mask):
            message = (
                f"masked scores are set to {number(value)} before softmax, so they still count"
            )
            self._has_tags = True
            self._weak.set(result, _Weak(message, _FILL, site, shape=mask.shape))
        if not call.info.written:
            self._watch_result(result, site)

    def _watch_result(self, result: Tensor, site: Site) -> None:
        """A result that dies on its own line, before any op or read, has been dropped."""
        monitor = self._run.monitor
        moment = monitor.ops_seen, self._reads

        def died(_: object) -> None:
            is_unused = moment == (monitor.ops_seen, self._reads) and monitor.thread.looking
            if is_unused and monitor.sites.live().line == site.line:
                self._dropped = self._run.draft(
                    CODE,
                    "the result of `masked_fill` is dropped, and the tensor itself stays unmasked",
                    "assign the result, or call `masked_fill_`, which works in place",
                    site,
                )

        self._results[site] = weakref.ref(result.untyped_storage(), died)

    def _value_read(self, event: object) -> None:
        self._reads += 1

    def _report_dropped(self) -> None:
        """Only in a model or in training: a benchmark or a test may well drop a result."""
        if self._dropped is not None:
            draft, self._dropped = self._dropped, None
            self._run.send(draft)


def _marks_one_class(mask: Tensor) -> bool:
    """One-hot labels or their complement, which are added as a margin or get noise."""
    width, ones = mask.shape[-1], mask.sum(-1).unique().tolist()
    return mask.numel() > width > 2 and ones in ([1], [width - 1]) and mask.dim() == 2


def _varies_along_rows(mask: Tensor) -> bool:
    """False for a mask of whole rows, as for those with nothing to attend to."""
    return mask.dim() > 0 and bool((mask != mask[..., :1]).any())
