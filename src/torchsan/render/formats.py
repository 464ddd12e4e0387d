"""A report as a file, in the format that its suffix names."""

import os
from collections.abc import Callable
from pathlib import Path

from torchsan import files
from torchsan.findings import Report
from torchsan.render.markdown import to_markdown
from torchsan.render.sarif import to_sarif


def _to_html(report: Report) -> str:
    from torchsan.render.html import to_html  # jinja2 takes longer to import than a log to read.

    return to_html(report)


FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": Report.to_json,
    ".md": to_markdown,
    ".html": _to_html,
    ".sarif": to_sarif,
}


def check_writable(path: Path) -> None:
    """Raise ValueError, with the cause, if a report could not be written to `path`."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"the report {path} must end in {', '.join(FORMATS)}")
    folder = path.resolve().parent
    if path.exists() and not path.is_file():  # The rename would replace a pipe or a device.
        kind = "a folder" if path.is_dir() else "not an ordinary file"
        raise ValueError(f"cannot write the report {path}: it is {kind}")
    if not folder.is_dir():
        raise ValueError(f"cannot write the report {path}: the folder {folder} does not exist")
    probe = folder / f".{path.name}.{os.getpid()}.tmp"
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ValueError(f"cannot write the report {path}: {error.strerror}") from None


def write_report(report: Report, path: Path) -> None:
    files.write_text(path, FORMATS[path.suffix.lower()](report))
