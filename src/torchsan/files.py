"""Writing a file so that no reader ever sees half of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. If the write fails, what was at `path` stays."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
