"""From the evidence of a log to findings."""

import dataclasses
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from torchsan.findings import Finding, Remark, Report, Severity
from torchsan.findings.words import counted, number
from torchsan.logs.evidence import Crash, Evidence, Sighting
from torchsan.logs.losses import Series, Turn
from torchsan.logs.ranks import Answer
from torchsan.logs.tracebacks import Traceback
from torchsan.logs.wordings import Known, known

GROWTH = 10
"""A loss that grew this many times over in its last readings was diverging."""

_STORED = ("value", "bound", "dtype", "backend")
"""The fields of a message that go into a finding's details."""
_UNTRUSTED = (
    "do not trust it{at}: a GPU kernel runs after the line that launched it has returned, so the "
    "error surfaces at some later line"
)
_FROM_GPU = re.compile(r"(?:CUDA|HIP|cuDNN) error")
_BLOCKING = "it can be trusted, since the log shows that kernel launches were blocking"
_NOTICED = "it shows where the value was noticed; it was made earlier"


def diagnose(evidence: Evidence) -> Report:
    crash = min(evidence.crashes, key=_worth, default=None)
    found: list[Finding] = []
    history: tuple[Mapping[str, Any], ...] = ()
    if worst := evidence.losses.worst():
        series, turn = worst
        history = turn.history
        found.append(_from_series(series, turn, evidence))
    for seen in sorted(_sightings(evidence, crash), key=lambda each: each.known.last_resort):
        if not (seen.known.last_resort and _covers(found, seen.known)):
            found.append(_from_sighting(seen, crash, evidence))
    if (answer := evidence.ranks.answer()) and answer.entry in known():
        found = _with_first_failure(found, answer, evidence)
    findings = sorted(_merged(found), key=lambda finding: finding.details["log_line"])
    only_notes = all(finding.severity == "note" for finding in findings)
    unexplained = not findings or (only_notes and evidence.last_error)
    unseen = tuple(_unrecognised(evidence, crash)) if unexplained else ()
    return Report(tuple(findings), unseen=unseen, history=history)


def _with_first_failure(found: list[Finding], answer: Answer, evidence: Evidence) -> list[Finding]:
    """A known error says more than that its rank failed. A wait for that rank only follows."""
    entry = known()[answer.entry]
    waits = known()["watchdog"].code
    is_cause = answer.traceback.frames or "how" in answer.values
    found = [each for each in found if not (is_cause and each.code == waits)]
    # A logged loss does not explain how the job ended.
    errors = (each for each in found if "logged_step" not in each.details)
    if any(each.severity == "error" for each in errors):
        return found
    traceback, remarks, reliable = answer.traceback, answer.remarks, None
    if _FROM_GPU.search(answer.values.get("error", "")):
        if answer.rank is None:
            return found
        traceback, reliable = Traceback(), False
        remarks = [*remarks, Remark("traceback", _UNTRUSTED.format(at=""))]
    hint = _next_step(entry, Traceback(rank=0), evidence)
    finding = dataclasses.replace(
        _finding(entry, answer.values, remarks, hint),
        location=traceback.own_frame,
        stack=traceback.frames,
        rank=answer.rank,
        details={
            "traceback_reliable": True if traceback.frames else reliable,
            "log_line": answer.line,
            "log_lines": 1,
        },
    )
    return [*found, finding]


def _worth(crash: Crash) -> tuple[bool, bool, int]:
    """A traceback from blocking launches says most, then the first traceback."""
    return not crash.blocking, not crash.traceback.frames, crash.line


def _covers(findings: list[Finding], entry: Known) -> bool:
    # A NaN that the program got over does not explain an error.
    severities = ("error",) if entry.severity == "error" else ("error", "warning", "note")
    return any(each.family == entry.family and each.severity in severities for each in findings)


def _unrecognised(evidence: Evidence, crash: Crash | None) -> Iterator[str]:
    if evidence.empty:
        yield "the log is empty"
    elif error := evidence.last_error or (crash and crash.quote) or evidence.ending:
        yield f"the last error is not one that torchsan knows: {error}"
    else:
        yield "the log holds no error, and no loss that ends NaN or Inf"
        if evidence.first_nan:
            line, text = evidence.first_nan
            yield f"line {line} holds a NaN, which may be harmless: {text}"
            yield "if it is not, `torchsan run YOUR_SCRIPT.py` finds where it is produced"
    if crash:
        yield (
            "an error like this can follow a failed device-side assert, but the log shows none; "
            "if stderr was left out, explain the whole log"
        )


def _sightings(evidence: Evidence, crash: Crash | None) -> list[Sighting]:
    """An assert of unknown meaning, or of unknown text, counts only if no better one is there."""
    sightings = list(evidence.sightings.values())
    asserts = [each for each in sightings if each.on_device]
    if any(each.known.name != "unknown-assert" for each in asserts):
        return [each for each in sightings if each.known.name != "unknown-assert"]
    proof = next((each for each in evidence.crashes if each.proves_assert), None)
    if proof and crash and not asserts:
        entry = known()["missing-assert"]
        sightings.append(Sighting(entry, {}, proof.quote, proof.line, crash.traceback, True))
    return sightings


def _narrowed(entry: Known, quote: str, traceback: Traceback) -> Known:
    context = "\n".join([quote, *(f"{f.file} {f.function} {f.source}" for f in traceback.frames)])
    for name, sign in entry.narrower.items():
        if re.search(sign, context):
            return known()[name]
    return entry


def _from_sighting(seen: Sighting, crash: Crash | None, evidence: Evidence) -> Finding:
    traceback, reliable, trust = seen.traceback, None, None
    if seen.on_device:
        traceback = crash.traceback if crash else traceback
        reliable = bool(crash and crash.blocking)
        frame = traceback.own_frame
        at = f" (it ends at {frame.file}:{frame.line})" if frame else ""
        trust = _BLOCKING if reliable else _UNTRUSTED.format(at=at)
    elif traceback.raised or traceback.frames:
        reliable = True
        late = seen.known.family == "nonfinite" and not seen.forward
        trust = _NOTICED if late and traceback.frames else None
    trusted = traceback if reliable else Traceback()
    if seen.forward:
        trusted = Traceback(seen.forward)
    entry = _narrowed(seen.known, seen.quote, traceback if seen.known.surfaces_nearby else trusted)

    repeats = f" ({counted(seen.count, 'line')} like it)" if seen.count > 1 else ""
    remarks = [Remark(f"log line {seen.line}", seen.quote + repeats)]
    if trust and (traceback.frames or crash):
        remarks.append(Remark("traceback", trust))
    if seen.on_device and crash and not crash.proves_assert:
        remarks.append(Remark("aftermath", f"this only follows from the assert: {crash.quote}"))
    severity = entry.severity
    if entry.passing and reliable is None and evidence.losses.last_finite_line > seen.last_line:
        severity = "note"
        remarks.append(Remark("after it", "the run went on, with a finite loss"))
    details = {name: value for name, value in seen.values.items() if name in _STORED}
    finding = _finding(entry, seen.values, remarks, _next_step(entry, traceback, evidence))
    return dataclasses.replace(
        finding,
        severity=severity,
        op=str(seen.values["op"]).replace("::", ".") if "op" in seen.values else None,
        location=trusted.own_frame,
        stack=trusted.frames,
        rank=traceback.rank if seen.traceback.rank is None else seen.traceback.rank,
        details={
            **details,
            "traceback_reliable": reliable,
            "log_line": seen.line,
            "log_lines": seen.count,
        },
    )


def _from_series(series: Series, turn: Turn, evidence: Evidence) -> Finding:
    name = "nan-loss" if series.is_loss else "nan-gradient"
    sizes = [abs(value) for value in turn.before]
    if series.is_loss and not sizes:
        name = "nan-loss-at-once"
    elif series.is_loss and turn.before[-1] > GROWTH * max(min(sizes), 0.1):
        name = "diverging-loss"
    entry = known()[name]
    remarks = [Remark(f"log line {turn.line}", turn.quote)]
    if turn.before:
        remarks.append(Remark("before it", ", ".join(map(number, turn.before))))
    severity: Severity = "error"
    if not series.streak:
        severity = "note" if turn.skipped else "warning"
        remarks.append(
            Remark("after it", f"finite again, after {counted(series.bad, 'such value')}")
        )
    # A later crash of the same run tells the script's name.
    crashes: list[Sighting | Crash] = [*evidence.sightings.values(), *evidence.crashes]
    traceback = next((each.traceback for each in crashes if each.traceback.frames), Traceback())
    values = {"name": turn.name, "value": number(turn.value)}
    return dataclasses.replace(
        _finding(entry, values, remarks, _next_step(entry, traceback, evidence)),
        severity=severity,
        rank=turn.rank,
        details={
            "value": turn.value,
            "logged_step": turn.step,
            "traceback_reliable": None,
            "log_line": turn.line,
            "log_lines": series.bad,
        },
    )


def _finding(entry: Known, values: Mapping[str, Any], remarks: list[Remark], hint: str) -> Finding:
    clue = entry.clues.get(_clue(values.get("value"), values.get("bound")))
    causes = [clue, *entry.causes] if clue else entry.causes
    listed = [Remark("or" if place else "likely cause", text) for place, text in enumerate(causes)]
    return Finding(
        entry.code,
        entry.family,
        entry.severity,
        entry.message(values),
        hint,
        entry.phase,
        remarks=(*remarks, *listed),
    )


def _clue(value: object, bound: object) -> str:
    if not isinstance(value, int):
        return ""
    if value < 0:
        return "ignore_index" if value == -100 else "negative"
    return "at_bound" if value == bound else ""


def _next_step(entry: Known, traceback: Traceback, evidence: Evidence) -> str:
    if entry.advice:
        return entry.advice
    promise = entry.purpose
    own = [frame for frame in traceback.frames if not frame.library]
    if any(re.match(r"Cell In|Input In|<ipython|.*ipykernel_", frame.file) for frame in own):
        guard = "torchsan.guard(fix=True)" if "--fix" in entry.options else "torchsan.guard()"
        return f"{promise}, restart the kernel and run the cell under `with {guard}:`"
    scripts = [f.file for f in own if f.function == "<module>" and f.file.endswith(".py")]
    program = _quoted(scripts[0]) if scripts else "YOUR_SCRIPT.py"
    name = PureWindowsPath(scripts[0]).name if scripts else ".py"
    if commands := [command for command in evidence.commands if name in command]:
        program = re.sub(r"^python[\d.]* (?:-u )?(?=-m |[^-])", "", commands[-1])
    elif traceback.rank is not None:
        program = f"torchrun --nproc-per-node gpu {program}"
    return f"{promise}, run:\n`{' '.join(filter(None, ['torchsan run', entry.options, program]))}`"


def _quoted(path: str) -> str:
    return f'"{path}"' if re.fullmatch(r"[A-Za-z]:\\[\w .\\-]+", path) else shlex.quote(path)


def _merged(findings: list[Finding]) -> list[Finding]:
    """A message without a line, as in a title or a chained exception, repeats one that has more."""

    def richness(finding: Finding) -> tuple[bool, ...]:
        return (
            finding.severity == "error",
            finding.location is not None,
            finding.details["traceback_reliable"] is False,
            "value" in finding.details,
        )

    kept: list[Finding] = []
    for finding in sorted(findings, key=richness, reverse=True):
        if not any(_repeats(finding, other) for other in kept):
            kept.append(finding)
    return kept


def _repeats(finding: Finding, other: Finding) -> bool:
    if (finding.code, other.code) == ("nan-loss", "divergence"):  # The program's own alarm.
        return True
    if finding.code != other.code or finding.op not in (None, other.op):
        return False
    if finding.location:
        return finding.cause == other.cause
    is_assert = finding.details["traceback_reliable"] is False
    return not is_assert or (finding.message, None) == (other.message, other.location)
