"""Write docs/codes.md from the catalogue: `make docs`."""

from __future__ import annotations

from pathlib import Path
from typing import get_args

from torchsan.cli.codes import page
from torchsan.findings import Family, catalogue

PAGE = Path(__file__).parents[1] / "docs" / "codes.md"
HEAD = """\
# Finding codes

`torchsan codes CODE` prints the same entries. The tests run every example. This page is generated
from `src/torchsan/findings/codes/` by `make docs`.

| code | family | meaning |
|---|---|---|
"""


def text() -> str:
    entries = sorted(catalogue.codes().values(), key=lambda e: get_args(Family).index(e.family))
    rows = "".join(f"| [`{e.name}`](#{e.name}) | {e.family} | {e.summary} |\n" for e in entries)
    return HEAD + rows + "".join(f"\n{page(entry)}\n" for entry in entries)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
