"""Level `watch`: sees the glue and each update, and runs a step that goes bad again at `full`."""

from torchsan import families
from torchsan._compat import needs
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    if monitor.settings.level == "watch" and families.has("nonfinite"):
        needs.require(needs.WATCH)
        from torchsan.watch.watcher import Watcher

        Watcher(monitor).install()
