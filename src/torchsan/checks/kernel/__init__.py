"""Missing kernels: reports them, repairs them under `--fix`, and foresees them for `--target`."""

import functools

from torchsan.checks.kernel import composites, ending, failures, target_rule
from torchsan.core.events import OperandsRefused, ProgramFailed
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    settings = monitor.settings
    monitor.rules.on_failure.append(functools.partial(failures.op_failed, monitor))
    monitor.events.subscribe(ProgramFailed, lambda event: ending.explain(monitor, event.error))
    monitor.events.subscribe(OperandsRefused, lambda event: failures.is_for_composite(event.error))
    monitor.share(composites.override_to_report)
    if settings.fix:
        monitor.share(composites.override_to_repair)
    if settings.target:
        target_rule.install(monitor)
