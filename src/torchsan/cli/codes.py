"""`torchsan codes`."""

import textwrap

import click

from torchsan.findings import catalogue


@click.command()
@click.argument("code", required=False)
def codes(code: str | None) -> None:
    """List the kinds of finding, or explain CODE with an example."""
    if code is None:
        click.echo(_listing())
        return
    try:
        click.echo(page(catalogue.lookup(code)))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _listing() -> str:
    entries = catalogue.codes().values()
    width = max(len(entry.name) for entry in entries)
    lines = []
    for family in dict.fromkeys(entry.family for entry in entries):
        lines.append(family)
        lines += [f"  {e.name:{width}}  {e.summary}" for e in entries if e.family == family]
    return "\n".join(
        [*lines, "", "`torchsan codes CODE` explains one, with an example and its fix."]
    )


def page(entry: catalogue.Code) -> str:
    """One entry, as text that is also Markdown."""

    def prose(text: str) -> str:
        return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)

    def sentence(text: str) -> str:
        return text.strip()[:1].upper() + text.strip()[1:]

    def program(text: str) -> str:
        return textwrap.indent(text.strip("\n"), "    ")

    command = "torchsan explain" if entry.log else f"torchsan run {entry.options}".strip()
    if entry.ranks > 1:
        command += f" torchrun --nproc-per-node {entry.ranks}"
    comment = f"# torchsan: ignore[{entry.name}]"
    silence = f"To silence it: `--ignore {entry.name}`, or `{comment}` on the line."
    parts = [
        f"## {entry.name}",
        prose(f"Family `{entry.family}`: {entry.summary}."),
        prose(entry.meaning),
        f"`{command}` reports it for:",
        program(entry.faulty),
        prose(f"The fix: {sentence(entry.fix)}"),
        program(entry.fixed),
        prose(f"When it is intended: {sentence(entry.intended)}"),
        "" if entry.log else prose(silence),
    ]
    return "\n\n".join(part for part in parts if part)
