"""Missing kernels: reports them, repairs them under `--fix`, and foresees them for `--target`."""

from __future__ import annotations

import functools

from torchsan.checks.kernel import composites, ending, failures, target_rule
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    settings = monitor.settings
    monitor.hooks.op_failed.append(functools.partial(failures.op_failed, monitor))
    monitor.hooks.program_failed.append(functools.partial(ending.explain, monitor))
    if settings.level == "full" or settings.fix:
        monitor.share(composites.override_to_report)
    if settings.fix:
        monitor.share(composites.override_to_repair)
    if settings.target:
        monitor.hooks.around_op.append(functools.partial(target_rule.watching, monitor))
