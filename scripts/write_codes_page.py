"""Write docs/codes.md from the catalogue: `make docs`."""

from __future__ import annotations

from pathlib import Path

from torchsan.cli.codes import page
from torchsan.findings import catalogue

PAGE = Path(__file__).parents[1] / "docs" / "codes.md"
HEAD = """\
# Finding codes

`torchsan codes CODE` prints the same entries. [Reading a finding](findings.md) explains the terms.
A NaN or Inf "does damage" when it
[reaches the loss, a weight or a result](nonfinite.md#what-is-damage).

The tests run every example. `make docs` writes this page from each family's `codes.toml`.

| code | family | meaning |
|---|---|---|
"""


def text() -> str:
    entries = catalogue.codes().values()
    rows = "".join(f"| [`{e.name}`](#{e.name}) | {e.family} | {e.summary} |\n" for e in entries)
    return HEAD + rows + "".join(f"\n{page(entry)}\n" for entry in entries)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
