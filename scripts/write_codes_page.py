"""Write docs/codes.md from the catalogue: `make docs`."""

from __future__ import annotations

from pathlib import Path

from torchsan.cli.codes import page
from torchsan.findings import catalogue

PAGE = Path(__file__).parents[1] / "docs" / "codes.md"
HEAD = """\
# Finding codes

`torchsan codes CODE` prints the same entries. The tests run every example. This page is generated
from each family's `codes.toml` by `make docs`.

| code | family | meaning |
|---|---|---|
"""


def text() -> str:
    entries = catalogue.codes().values()
    rows = "".join(f"| [`{e.name}`](#{e.name}) | {e.family} | {e.summary} |\n" for e in entries)
    return HEAD + rows + "".join(f"\n{page(entry)}\n" for entry in entries)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
