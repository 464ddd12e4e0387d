"""How child processes hand in their findings: each keeps a report of its own in one folder."""

import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchsan import files
from torchsan.findings import Report

_OWNER = re.compile(r"torchsan-(\d+)-")


class Rank(NamedTuple):
    """A process of a distributed job."""

    number: int
    world_size: int
    pid: int


class Spool:
    def __init__(self, folder: Path | None = None) -> None:
        # The folder is made by the first child that has something to say.
        name = f"torchsan-{os.getpid()}-{os.urandom(12).hex()}"
        self.folder = folder or Path(tempfile.gettempdir(), name)
        self.has_children = False
        self._name = f"{os.getpid()}.{os.getppid()}.{os.urandom(8).hex()}"

    def hand_in(self, report: Report) -> None:
        files.write_text(self.file(f"{self._name}.json"), report.to_json())

    def sign_off(self) -> None:
        """Say that the report is final: the program can no longer catch its errors."""
        self._mark(f"{self._name}.final")

    def sign_in(self, rank: Rank) -> None:
        self._mark("{}.{}.{}.rank".format(*rank))

    def ranks(self) -> dict[Rank, float]:
        """Those that have signed in, and when."""
        return {
            Rank(*map(int, file.stem.split("."))): file.stat().st_mtime
            for file in self.folder.glob("*.rank")
        }

    def reports(self) -> Iterator[Report]:
        """What has been handed in so far, oldest first."""
        return (report for report, _ in self.news())

    def news(self) -> Iterator[tuple[Report, bool]]:
        """The same, each with whether it is final."""
        final = {file.stem for file in self.folder.glob("*.final")}
        reports = {
            file.stem: Report.from_json(file.read_text(encoding="utf-8"))
            for file in sorted(self.folder.glob("[!.]*.json"), key=os.path.getmtime)
        }
        by_pid = {name.split(".")[0]: report for name, report in reports.items()}
        for name, report in reports.items():
            yield _left_to(by_pid.get(name.split(".")[1]), report), name in final

    def drop_older_than(self, moment: float) -> None:
        for file in [*self.folder.glob("*.json"), *self.folder.glob("*.rank")]:
            if file.stat().st_mtime < moment:
                file.unlink()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def file(self, name: str) -> Path:
        """The path for a file that lasts as long as the run."""
        if owner := _OWNER.match(self.folder.name):
            import psutil

            if not psutil.pid_exists(int(owner[1])):  # Nobody would read or remove the folder.
                raise ProcessLookupError("the process that reports has ended")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.folder / name

    def _mark(self, name: str) -> None:
        with contextlib.suppress(OSError):  # A full disk must not take the program down.
            self.file(name).touch()


def _left_to(parent: Report | None, report: Report) -> Report:
    """A worker only hands an error on. Whether it stands is for its parent to say."""
    judged = {finding.cause for finding in parent.findings} if parent else set()
    kept = [
        each for each in report.findings if each.severity != "error" or each.cause not in judged
    ]
    return dataclasses.replace(report, findings=tuple(kept))
