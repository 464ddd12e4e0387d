"""What torchsan reports: the finding, its codes and its stored form. Nothing here needs torch."""

from torchsan.findings.error import SanitizerError
from torchsan.findings.finding import Finding, Phase, Place, Remark, Severity
from torchsan.findings.report import Report

__all__ = ["Finding", "Phase", "Place", "Remark", "Report", "SanitizerError", "Severity"]
