"""The list of families. Each is a package with `install(monitor)`, its codes and its log wordings.

To leave a family out, delete its folder and its line. A family from elsewhere adds a line before
the first session opens.
"""

import importlib.util
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FAMILIES = {
    "torchsan.checks.index": "the index checks",
    "torchsan.checks.nonfinite": "the NaN and Inf checks",
    "torchsan.checks.kernel": "the checks for missing kernels",
    "torchsan.checks.precision": "the precision checks",
    "torchsan.checks.graph": "the graph checks",
    "torchsan.checks.autograd": "the autograd checks",
    "torchsan.checks.memory": "the memory checks",
    "torchsan.checks.shape": "the checks of sizes, dtypes and devices",
    "torchsan.checks.training": "the training checks",
    "torchsan.checks.distributed": "the checks across ranks",
}
"""In the order of their installation, each with the words for it when it has to stay off."""


def names() -> list[str]:
    return [package.rpartition(".")[2] for package in FAMILIES]


def has(name: str) -> bool:
    return f"torchsan.checks.{name}" in FAMILIES


def tables(file: str, packages: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each family's name, with its TOML file of that name. No family is imported: they need torch."""
    for package in packages:
        spec = importlib.util.find_spec(package)
        path = Path(spec.origin).with_name(file) if spec and spec.origin else None
        if path is not None and path.exists():
            yield package.rpartition(".")[2], tomllib.loads(path.read_text(encoding="utf-8"))
