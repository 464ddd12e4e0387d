"""A report's outcome in words, whether a run made it or `torchsan explain`."""

from torchsan.findings import Report
from torchsan.findings.words import counted
from torchsan.render.terminal import closing_line


def verdict(report: Report) -> str:
    if report.level is not None:
        return closing_line(report).plain.removeprefix("torchsan: ")
    if report.unseen:
        return "not recognised: " + "\n".join(report.unseen)
    return counted(len(report.findings), "finding")
