"""Where a NaN or Inf does harm: a loss, a gradient, a weight, a result. Only there is it reported."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan._compat import dispatch, ops
from torchsan._compat.ops import OpInfo
from torchsan._compat.tensors import tensors_in
from torchsan.checks.nonfinite import message
from torchsan.checks.nonfinite.evidence import NAN, NEG_INF
from torchsan.checks.nonfinite.held import Harm, Suspects
from torchsan.checks.nonfinite.source import Cell, Trail, foremost
from torchsan.core import measuring
from torchsan.core.monitor import Monitor
from torchsan.core.rules import Call, Kernel
from torchsan.core.sites import Site
from torchsan.engine import intent
from torchsan.engine.output import Output
from torchsan.findings import Place, SanitizerError, Severity
from torchsan.intercept.host_transfers import READ, TO_NUMPY, lists_good_values

WATCHED_OPS = ops.NAN_TESTS | ops.COMPARISONS | ops.CHOICES | {"_local_scalar_dense"}
RECENT_OPS = 200
MOST_SKIPS = 8
"""A run will not recover once it has skipped so many steps in a row for one cause."""

_NAMES_IT = re.compile(r"(?i)\b(nan|inf|finite)")


def is_weight(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def install(monitor: Monitor) -> None:
    monitor.sinks = sinks = Sinks(monitor)
    on = monitor.hooks
    on.after_update.append(lambda optimizer: sinks.report_suspects())
    on.value_leaves.append(sinks.value_leaves)
    on.around_op.append(sinks.around_op)
    on.op_failed.append(sinks.op_failed)
    on.program_failed.append(sinks.program_failed)
    on.after_backward.append(sinks.skipped.clear)
    on.finish.append(sinks.finish)


class Sinks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.output = Output(monitor)
        self.suspects = Suspects(self.output)
        self.skipped: Counter[Site] = Counter()
        """How many losses the program has found bad since its last backward pass, by birth."""
        self.reported = 0
        """Of harm that was certain, and may account for a bad update."""
        self._factored: Cell | None = None
        self._blamed_forward: set[Place | None] = set()
        self._last_noticed: tuple[Harm, int] | None = None

    def with_trail(self, tensor: Tensor, then: Callable[[Trail, Site], None]) -> None:
        """Call `then` if `tensor` holds a NaN or Inf now: at once, or when the flags are read."""
        monitor = self._monitor
        cell, values = monitor.trails.cell(tensor), dispatch.stored_values(tensor)
        if cell is None or values is None:
            return
        site = monitor.sites.here()

        def judge(ends: list[float]) -> None:
            if cell.trail and not all(map(math.isfinite, ends)):
                then(cell.trail, site)

        monitor.flags.soon(measuring.ends(values), judge)

    def value_leaves(self, tensor: Tensor, words: str) -> None:
        monitor = self._monitor
        monitor.flags.read()  # The program is about to wait for the device in any case.
        if not monitor.trails.any_born or monitor.thread.in_optimizer:
            return
        if trail := monitor.trails.of(tensor):
            harm = Harm(trail, words, monitor.sites.here())
            self._last_noticed = harm, monitor.ops_seen
            scaler_sees_to_it = monitor.scaling and trail.birth.hop.phase == "backward"
            # Data or a marker that is only looked at has done no harm yet.
            if trail.is_accident and trail.computed and not scaler_sees_to_it:
                self.suspects.add(
                    self._only_read(harm, tensor) if words in (READ, TO_NUMPY) else harm
                )

    def _only_read(self, harm: Harm, tensor: Tensor) -> Harm:
        self._monitor.trails.in_python = harm.trail
        return harm._replace(
            reading=self.output.reading(harm.trail.holds),
            may_be_dropped=lists_good_values(tensor, harm.words) or harm.site.is_in_package,
        )

    def notice_op(self, info: OpInfo, bound: dict[str, Any], result: Any) -> None:
        """An op that reads, tests or chooses by its operand."""
        operand, other = bound["self"], bound.get("other")
        is_inf = isinstance(other, float) and math.isinf(other)
        if info.name == "_local_scalar_dense":
            if isinstance(result, float) and not math.isfinite(result):
                self.value_leaves(operand, READ)
            elif self._monitor.flags.defers(operand):
                self._monitor.flags.read()
        elif info.name in ops.CHOICES:
            if any(not each.is_floating_point() for each in tensors_in(result)):
                self.with_trail(operand, functools.partial(self._decides, info.name))
        elif info.name in ops.NAN_TESTS or other is operand or is_inf:
            for tensor in tensors_in([operand, other]):
                is_loss = tensor.requires_grad and tensor.numel() == 1
                self.with_trail(tensor, functools.partial(self._tested, is_loss))

    def _decides(self, op: str, trail: Trail, site: Site) -> None:
        if trail.holds == NAN and trail.computed:
            self.suspects.add(Harm(trail, f"`{op}`, whose choice it decides", site))

    def _tested(self, is_loss: bool, trail: Trail, site: Site) -> None:
        birth = trail.birth
        if is_loss and birth.kind == "accident" and not birth.tested and self._monitor.session.step:
            self.skipped[birth.hop.site] += 1
            if self.skipped[birth.hop.site] == MOST_SKIPS:
                words = f"the loss, so the program has skipped {MOST_SKIPS} batches in a row"
                self._tell(Harm(trail, words, site), "warning")
        birth.tested = True
        self._last_noticed = Harm(trail, "a test", site), self._monitor.ops_seen

    def notice_write(self, tensor: Tensor, before: Tensor | None) -> None:
        """An op has written in place, and the values may be non-finite."""
        weight = is_weight(tensor)
        modules = self._monitor.sites.live().modules
        is_buffer = any(tensor is each for m in modules[:1] for each in m.buffers(recurse=False))

        def judge(trail: Trail, site: Site) -> None:
            if not (trail.is_accident and (trail.computed or trail.birth.hop.phase == "optimizer")):
                return
            # A parameter may be set to the log of a probability of 0.
            if weight and (trail.birth.hop[2:] != ("forward", NEG_INF) or trail.holds != NEG_INF):
                try:
                    self.report(Harm(trail, "a parameter", site))
                except SanitizerError:
                    if before is not None:
                        tensor.copy_(before)
                    raise
            elif is_buffer and trail.holds == NAN:
                self.suspects.add(Harm(trail, "a buffer of the model", site))
                # It outlives this batch, so a program that skips the batch has not handled it.
                if cell := self._monitor.trails.cell(tensor):
                    cell.trail = trail._replace(
                        birth=dataclasses.replace(trail.birth, tested=False)
                    )

        if weight or is_buffer:
            self.with_trail(tensor, judge)

    def around_op(self, op: Any, kernel: Kernel) -> Kernel:
        """`cholesky` and the like raise in a second op, which gets only their error code."""
        if not ops.op_info(op).name.endswith("_ex"):
            return kernel

        def noting(*args: Any, **kwargs: Any) -> Any:
            self._factored = self._monitor.trails.cell(args[0])
            return kernel(*args, **kwargs)

        return noting

    def op_failed(self, call: Call, error: Exception) -> Any:
        """Matrix decompositions and the like refuse a NaN."""
        if isinstance(error, torch.linalg.LinAlgError) or _NAMES_IT.search(str(error)):
            trail = foremost(map(self._monitor.trails.of, tensors_in(call.args)))
            if ops.op_info(call.op).name == "_linalg_check_errors" and self._factored:
                trail = self._factored.trail
            if trail and trail.is_accident:
                self.report(refused(trail, call.op, self._monitor.sites.here()), plain=error)
        return NotImplemented

    def program_failed(self, ending: BaseException) -> None:
        """The program, or `torch.distributions`, noticed a NaN and gave up: say where it is from."""
        if self._last_noticed is None:
            return
        harm, ops = self._last_noticed
        is_recent = self._monitor.ops_seen - ops < RECENT_OPS and self._monitor.sees_ops
        if is_recent and harm.trail.is_accident and intent.gave_up_after(harm.site, ending):
            self.report(harm._replace(words=f"code that then raises {type(ending).__name__}"))

    def finish(self, ending: BaseException | None) -> None:
        if isinstance(ending, SystemExit) and ending.code:
            self.program_failed(ending)
        self.report_suspects()

    def report_suspects(self) -> None:
        self._monitor.trails.in_python = None
        for harm, severity in self.suspects.due(at_end=self._monitor.is_finishing):
            self._tell(harm, severity, raises=False)

    def report(self, harm: Harm, **how: Any) -> None:
        self.suspects.drop(harm.trail)
        self.reported += not self._waits_for_replay(harm)
        self._tell(harm, "error", **how)

    def _waits_for_replay(self, harm: Harm) -> bool:
        return harm.trail.birth.kind == "unseen" and self._monitor.settings.level == "watch"

    def _tell(self, harm: Harm, severity: Severity, **how: Any) -> None:
        monitor, birth = self._monitor, harm.trail.birth
        if self._waits_for_replay(harm):
            return
        # Under `--keep-going`, the gradient of a line that was blamed is no second cause.
        line = birth.hop.site.location
        if birth.hop.phase == "backward" and line in self._blamed_forward:
            return
        if birth.hop.phase == "forward" and severity == "error" and monitor.settings.keep_going:
            self._blamed_forward.add(line)
        fault, culprit, origin = message.tell(harm, monitor)
        if not harm.site.silences(fault.code):
            monitor.report(
                dataclasses.replace(fault, severity=severity),
                culprit.site,
                op=culprit.op,
                phase=culprit.phase,
                step=monitor.session.step if birth.kind == "input" else birth.step,
                origin=origin,
                rows=harm.trail.rows,
                evidence=birth,
                **how,
            )


def refused(trail: Trail, op: Any, site: Site) -> Harm:
    name = ops.op_info(op).name
    words = "a matrix decomposition" if name.startswith("_linalg") else f"`{name}`"
    return Harm(trail, f"{words}, which cannot take it", site)
