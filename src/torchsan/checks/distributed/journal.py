"""A rank's last collectives in a file, written before each call.

gloo aborts the process if sizes differ, and the store may go with it. The file is still there for
the launcher and for the other ranks on this machine.
"""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import psutil

from torchsan.checks.distributed.records import Collective, State

KEPT = 128
SLOT = 2048
"""Bytes for one collective. The rank's last state follows the slots."""


class Entry(NamedTuple):
    """A journal's file name."""

    job: str
    rank: int
    pid: int
    parent: int

    @property
    def name(self) -> str:
        return ".".join(map(str, (*self, "journal")))


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("wb", buffering=0)
        self._written = 0

    def add(self, collective: Collective) -> None:
        self._written += 1
        line = json.dumps([self._written, collective])
        if len(line) >= SLOT:
            line = json.dumps([self._written, collective._replace(frames=collective.frames[:1])])
        self._write(self._written % KEPT, line if len(line) < SLOT else "")

    def take_back(self) -> None:
        self._write(self._written % KEPT, "")

    def end(self, state: State) -> None:
        self._write(KEPT, json.dumps(state.to_data()))

    def close(self) -> None:
        self._file.close()

    def _write(self, slot: int, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The disk is full, or the file is closed.
            self._file.seek(slot * SLOT)
            self._file.write(line.encode() + b"\n")


def entries(folder: Path) -> list[Entry]:
    """Oldest first."""
    names = (file.stem.split(".") for file in sorted(folder.glob("*.journal"), key=_changed))
    return [Entry(job, *map(int, numbers)) for job, *numbers in names]


def states(folder: Path, job: str, since: float = 0) -> dict[int, State]:
    """Those of the job's ranks on this machine."""
    chosen = (e for e in entries(folder) if e.job == job and _changed(folder / e.name) >= since)
    return {entry.rank: _read(folder / entry.name, entry) for entry in chosen}


def _changed(file: Path) -> float:
    return file.stat().st_mtime


def _read(file: Path, entry: Entry) -> State:
    is_alive = _is_alive(entry.pid)  # First, as a rank writes its last state and then ends.
    content = file.read_bytes()
    lines = [content[start:].partition(b"\n")[0] for start in range(0, (KEPT + 1) * SLOT, SLOT)]
    numbered = {}
    for line in lines[:KEPT]:
        with contextlib.suppress(ValueError):  # The slot is empty, or is being written.
            order, fields = json.loads(line)
            numbered[order] = Collective(*fields)
    recent = [numbered[order] for order in sorted(numbered)]
    with contextlib.suppress(ValueError):
        return dataclasses.replace(State.from_data(json.loads(lines[KEPT])), recent=recent)
    return State(
        entry.rank,
        counts={each.group: each.number for each in recent},
        recent=recent,
        counts_pairs=False,
        counts_all=len(recent) == max(numbered, default=0),
        step=recent[-1].step if recent else 0,
        batches=recent[-1].batches if recent else 0,
        ending=None if is_alive else "killed",
    )


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
