"""The command line. Only `run` ever leads to an import of torch."""

from collections.abc import Callable

import click

from torchsan.cli.codes import codes
from torchsan.cli.explain import explain
from torchsan.cli.run import run


@click.group(
    commands=[run, explain, codes], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="torchsan")
def torchsan() -> None:
    """Find faults in PyTorch programs: the line, the value, the cause and the fix.

    Start with: torchsan run train.py
    """


def main() -> None:
    # A program runs after click has returned, so that click catches none of its exceptions.
    to_run: list[Callable[[], None]] = []
    try:
        torchsan(prog_name="torchsan", obj=to_run)
    except SystemExit:
        if not to_run:
            raise
    to_run[0]()
