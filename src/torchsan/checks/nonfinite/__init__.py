"""Family `nonfinite`: follows each NaN and Inf from its source, and reports it where it does damage."""

from torchsan.checks.nonfinite import launches
from torchsan.checks.nonfinite.compiled import Compiled
from torchsan.checks.nonfinite.damage import Verdicts
from torchsan.checks.nonfinite.reads import Reads
from torchsan.checks.nonfinite.refusals import Refusals
from torchsan.checks.nonfinite.scanning import Scanner
from torchsan.checks.nonfinite.scenes import Scenes
from torchsan.checks.nonfinite.skips import Skips
from torchsan.checks.nonfinite.tracker import Tracker
from torchsan.checks.nonfinite.unwritten import Unwritten
from torchsan.checks.nonfinite.updates import Updates
from torchsan.checks.nonfinite.writes import Writes
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    tracker = monitor.provide(Tracker(monitor))
    verdicts = monitor.provide(Verdicts(monitor, tracker))
    reads = monitor.provide(Reads(monitor, tracker, verdicts))
    Scanner(monitor, tracker, Writes(monitor, tracker, verdicts))
    monitor.provide(Updates(monitor, tracker, verdicts))
    Compiled(monitor, tracker)
    launches.install(monitor, tracker)
    Refusals(monitor, tracker, verdicts, reads)
    monitor.provide(Skips(monitor, verdicts))
    Unwritten(monitor)
    if monitor.settings.pdb:
        Scenes(monitor)
