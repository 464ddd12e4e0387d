"""A family from outside the package: it warns of a `sort` whose result no op takes."""

from torchsan.core.fault import Fault
from torchsan.core.reporter import Draft

UNUSED = Fault("unused-sort", "the sorted values are never used", "assign them", severity="warning")


def install(monitor):
    sorted_at = monitor.tags.declare("sorted_at")

    def after_sort(call):
        sorted_at.set(call.result[0], call.site)
        monitor.reporter.hold(call.site, Draft(UNUSED, call.site, call.op), until="end")
        monitor.reporter.refine(call.site, details={"count": call.args[0].numel()})

    def before_use(call):
        if site := sorted_at.get(call.args[0]):
            monitor.reporter.dismiss(site)

    monitor.rules.after(["sort"], after_sort)
    monitor.rules.before(lambda info: info.is_pointwise, before_use)
