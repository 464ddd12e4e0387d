"""`torchsan explain`."""

import sys
from pathlib import Path
from typing import BinaryIO

import click


class Refusal(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "--report",
    "reports",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Also write the answer as .json, .md, .html or .sarif. May be repeated.",
)
def explain(file: BinaryIO, reports: tuple[Path, ...]) -> None:
    """Explain a crash log, or show a saved JSON report.

    FILE may be - for standard input. This command does not need PyTorch.
    """
    from torchsan import logs
    from torchsan.render import formats, terminal
    from torchsan.render.verdict import verdict

    name = getattr(file, "name", "<stdin>")
    for path in reports:
        try:
            formats.check_writable(path)
        except ValueError as error:
            raise Refusal(str(error)) from None
        if path.exists() and Path(name).exists() and path.samefile(name):
            raise Refusal(f"the report {path} would overwrite the file that it explains")
    try:
        report = logs.read(file)
    except (logs.UnreadableError, OSError) as error:
        raise Refusal(f"cannot explain {terminal.printable(name)}: {error}") from None

    # A terminal that lacks a character of the log must not lose the whole answer.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for finding in report.findings:
        terminal.show(terminal.finding_text(finding) + "\n", sys.stdout)
    if report.level is not None:
        terminal.show(terminal.closing_line(report), sys.stdout)
    elif report.unseen or not report.findings:
        terminal.show(verdict(report), sys.stdout)
    for path in reports:
        try:
            formats.write_report(report, path)
        except OSError as error:
            raise Refusal(f"cannot write the report {path}: {error.strerror}") from None
