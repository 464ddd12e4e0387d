"""`torchsan run`."""

import functools
from pathlib import Path
from typing import Any

import click

from torchsan import settings as settings_module
from torchsan.settings import LEVELS, TARGETS, Settings

flag: dict[str, Any] = {"is_flag": True, "default": None}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--level",
    type=click.Choice(LEVELS),
    help="`full` (default) checks every op. `watch` is cheaper, for long runs: it reruns a step "
    "that goes bad.",
)
@click.option(
    "--report",
    multiple=True,
    metavar="FILE",
    help="Write a .json, .html, .md or .sarif report. May be repeated.",
)
@click.option(
    "--fix",
    **flag,
    help="Work around missing kernels and 16-bit rounding faults as the program runs, and list "
    "each repair. Your files are not changed.",
)
@click.option("--repro", metavar="DIR", help="Write a small script that shows the first error.")
@click.option(
    "--target",
    type=click.Choice(TARGETS),
    help="Also warn of ops that would fail on that device. Needs no GPU.",
)
@click.option(
    "--shadow",
    **flag,
    help="Run each op again in a wider dtype, and report the first whose result is far off.",
)
@click.option(
    "--keep-going", **flag, help="Report each error and let the program go on, wherever it can."
)
@click.option(
    "--full-from",
    type=int,
    metavar="STEP",
    help="With `watch`: check every op from that optimizer step on.",
)
@click.option(
    "--rescue",
    metavar="DIR",
    help="With `watch`: at an error, save the batch and the last good model and optimizer.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="CODE|FAMILY",
    help="Do not report this code or family (see `torchsan codes`). May be repeated.",
)
@click.option("--strict", **flag, help="Exit with status 66 after a warning too.")
@click.option(
    "--probe",
    **flag,
    help="Also test whether the model mixes the samples of a batch, or sees future tokens.",
)
@click.option(
    "--pdb", **flag, help="Open the debugger at the error, or where its NaN was produced."
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(program: str, args: tuple[str, ...], is_module: bool, **flags: Any) -> None:
    """Run PROGRAM with its ARGS, and check it.

    PROGRAM is a Python script, or a command such as torchrun. Options go before it. The exit status
    is 66 if an error was found, 2 for wrong usage, and otherwise the program's own.
    """
    from torchsan.cli import program as programs

    try:
        settings = _settings(flags)
        start = programs.prepare(program, args, is_module=is_module)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.get_current_context().obj.append(functools.partial(start, settings))


def _settings(flags: dict[str, Any]) -> Settings:
    from torchsan.process.whole_program import with_checked_paths

    stored = settings_module.load(Path.cwd())
    flags["ignore"] = (*stored.ignore, *flags["ignore"])
    settings = stored.updated({name: value for name, value in flags.items() if value != ()})
    if flags["full_from"] is not None and settings.level != "watch":
        raise ValueError("--full-from needs --level watch: level full sees every op from the start")
    if flags["rescue"] is not None and settings.level != "watch":
        click.echo("torchsan: --rescue saves nothing without --level watch", err=True)
    return with_checked_paths(settings)
