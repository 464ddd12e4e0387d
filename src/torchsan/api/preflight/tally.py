"""Groups the faults of all batches by cause."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torchsan.api.preflight.batches import Batch
from torchsan.findings import Finding, Remark
from torchsan.findings.words import counted

MOST_LINES = 5
MOST_NUMBERS = 8


def cause_of(finding: Finding) -> object:
    """In a library's model all faults have one line of the user's, so the module counts too."""
    return finding.cause, finding.module, finding.op


def _follows_from(later: Finding, earlier: Finding) -> bool:
    """A bad token id fails in the embedding and as a label, and a bad edge in every layer."""
    same = all(later.details.get(key) == earlier.details.get(key) for key in ("value", "bound"))
    return same and set(_rows(later)) <= set(_rows(earlier))


def _rows(finding: Finding) -> list[int]:
    return finding.details.get("rows", [])


class Tally:
    def __init__(self) -> None:
        self.batches = 0
        self._causes: dict[object, tuple[Finding, list[dict[str, Any]]]] = {}

    def add(self, batch: Batch, findings: Sequence[Finding]) -> None:
        self.batches += 1
        for position, finding in enumerate(findings):
            if any(_follows_from(finding, earlier) for earlier in findings[:position]):
                continue
            first, places = self._causes.setdefault(cause_of(finding), (finding, []))
            if (first.severity, finding.severity) == ("warning", "error"):
                self._causes[cause_of(finding)] = finding, places
            again = places and places[-1]["batch"] == batch.number
            rows = sorted({*_rows(finding), *(places.pop()["rows"] if again else ())})
            places.append({"batch": batch.number, "rows": rows})
            if batch.samples is not None:
                # If there is no telling which rows are bad, any of them may be.
                samples = [each for row, each in enumerate(batch.samples) if row in rows]
                places[-1]["samples"] = list(map(_plain, samples or batch.samples))

    def findings(self, recorded: Iterable[Finding]) -> list[Finding]:
        """Those of the batches, then the `recorded` warnings that only a worker saw."""
        placed = [self._placed(*each) for each in self._causes.values()]
        warnings = (each for each in recorded if each.severity == "warning")
        return placed + [each for each in warnings if cause_of(each) not in self._causes]

    def _placed(self, finding: Finding, places: list[dict[str, Any]]) -> Finding:
        lines = [f"{len(places):,} of {counted(self.batches, 'batch', 'batches')}, counted from 0"]
        lines += map(_line, places[:MOST_LINES])
        if len(places) > MOST_LINES:
            lines.append(f'and {len(places) - MOST_LINES:,} more, in `details["batches"]`')
        return dataclasses.replace(
            finding,
            details={**finding.details, **places[0], "batches": places},
            remarks=(*finding.remarks, Remark("data", "\n".join(lines))),
            count=len(places),
        )


def _plain(sample: Any) -> Any:
    """A sampler may give NumPy's or torch's integers."""
    return sample.tolist() if hasattr(sample, "tolist") else sample


def _line(place: dict[str, Any]) -> str:
    line = f"batch {place['batch']}"
    if place["rows"]:
        line += f", {_listed('row', place['rows'])}"
    if "samples" in place:
        among = "" if place["rows"] else "among "
        line += f" ({among}{_listed('sample', place['samples'])} of the data set)"
    return line


def _listed(noun: str, numbers: Sequence[object]) -> str:
    shown = [*map(str, numbers[:MOST_NUMBERS]), *["..."] * (len(numbers) > MOST_NUMBERS)]
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(shown)}"
