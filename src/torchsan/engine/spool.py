"""How child processes hand in their findings: each keeps a report of its own in one folder."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchsan import files
from torchsan.findings import Report


class Spool:
    def __init__(self, folder: Path | None = None) -> None:
        # The folder is made by the first child that has something to say.
        self.folder = folder or Path(tempfile.gettempdir(), f"torchsan-{os.urandom(12).hex()}")
        self._name = f"{os.urandom(8).hex()}.json"

    def hand_in(self, report: Report) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        files.write_text(self.folder / self._name, report.to_json())

    def reports(self) -> Iterator[Report]:
        """What has been handed in so far, oldest first."""
        for file in sorted(self.folder.glob("[!.]*.json"), key=os.path.getmtime):
            yield Report.from_json(file.read_text(encoding="utf-8"))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
