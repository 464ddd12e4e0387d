"""One report from several processes that know nothing of each other, such as a job's nodes."""

import dataclasses
import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from torchsan.core.ledger import Ledger
from torchsan.core.spool import Rank, Spool
from torchsan.findings import Report
from torchsan.render import formats

RANK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
]


def rank_by_scheduler() -> list[Rank]:
    """This process, if it is a rank that ends before it has joined the others."""
    for names in RANK_VARIABLES:
        number, world_size = (os.environ.get(name, "") for name in names)
        if number.isdecimal() and world_size.isdecimal() and int(world_size) > 1:
            return [Rank(int(number), int(world_size), os.getpid())]
    return []


def write_share(report: Report, path: Path, ranks: Collection[Rank], started: float) -> None:
    """Write the report of `ranks`, joined with those that the job's other ranks have written.

    The shares wait in a hidden folder beside `path`, until the last one is in.
    """
    if _are_all(ranks):
        formats.write_report(with_ranks(report, ranks), path)
        return
    from filelock import FileLock

    shares = Spool(path.with_name(f".{path.name}.shares"))
    shares.folder.mkdir(mode=0o700, exist_ok=True)  # Older versions of filelock do not make it.
    with FileLock(shares.folder / "lock"):
        shares.drop_older_than(started)
        shares.hand_in(report)
        for rank in ranks:
            shares.sign_in(rank)
        ranks = shares.ranks()
        formats.write_report(with_ranks(joined(list(shares.reports())), ranks), path)
    if _are_all(ranks):
        shares.remove()


def with_ranks(report: Report, ranks: Collection[Rank]) -> Report:
    count = {"rank": len({rank.number for rank in ranks})} if ranks else {}
    return dataclasses.replace(report, checked={**count, **report.checked})


def _are_all(ranks: Collection[Rank]) -> bool:
    present = len({rank.number for rank in ranks})
    return all(rank.world_size <= present for rank in ranks)


def joined(reports: Sequence[Report]) -> Report:
    ledger = Ledger(lambda: None)
    for report in reports:
        for finding in report.findings:
            ledger.record(finding, finding.count)
    return dataclasses.replace(
        reports[0],
        findings=tuple(ledger.findings),
        checked=sum((Counter(report.checked) for report in reports), Counter()),
        ending=next((report.ending for report in reports if report.ending), None),
        unseen=tuple(dict.fromkeys(what for report in reports for what in report.unseen)),
    )
