"""`torchsan explain`."""

import click


@click.command()
def explain() -> None:
    raise click.UsageError("not built yet")
