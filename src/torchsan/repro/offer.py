"""In the root process: has the script built, runs it once, and adds it to the finding. No torch."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path

from torchsan.findings import Finding, Remark, Report
from torchsan.findings.words import counted
from torchsan.process import new_processes
from torchsan.render.terminal import printable
from torchsan.repro import folder, spool
from torchsan.repro.spool import NoReproducer

SECONDS_FOR_A_PROCESS = 120
TITLE = "repro"


def offer(waiting: Path, destination: Path, finding: Finding) -> Finding:
    """The finding with its reproducer, or with the reason why it has none."""
    details = finding.details
    try:
        source, tensors, held = _verified(_case_file(waiting, finding), finding)
        script, text = folder.deliver(destination, as_comment(finding) + source, tensors)
    except (NoReproducer, OSError) as reason:
        said = f"none was written, because {_in_words(reason, destination)}"
    else:
        names = [folder.tensors_of(script).name] if tensors else []
        details = {**details, "repro": {"path": str(script), "source": text, "files": names}}
        said = f"{_near(script)} shows this without torchsan\n{_holdings(held, names)}"
    remarks = (*finding.remarks, Remark(TITLE, said))
    return dataclasses.replace(finding, details=details, remarks=remarks)


def _in_words(reason: Exception, destination: Path) -> str:
    if isinstance(reason, OSError):
        return f"{reason.filename or destination} cannot be written: {reason.strerror}"
    return str(reason)


def _case_file(waiting: Path, finding: Finding) -> Path:
    if finding.family not in spool.FAMILIES:
        raise NoReproducer(f"`--repro` does not cover the family `{finding.family}`")
    produced = spool.for_source(waiting, finding.op, finding.location)
    for path in (spool.for_finding(waiting, finding), produced):
        if path.exists():
            return path
    if (reason := spool.for_reason(waiting, finding)).exists():
        raise NoReproducer(reason.read_text(encoding="utf-8"))
    raise NoReproducer("the operands of the op were not seen")


def _verified(case_file: Path, finding: Finding) -> tuple[str, bytes, dict[str, int]]:
    """The script, its tensor file, and how many of the user's values each input holds."""
    with tempfile.TemporaryDirectory(prefix="torchsan-") as name:
        scratch = Path(name)
        report = Report(findings=(finding,)).to_json()
        built = _python(scratch, "-m", "torchsan.repro.builder", case_file, scratch, stdin=report)
        if built.returncode:
            raise NoReproducer(f"the process that shrinks it failed: {_last_words(built)}")
        answer = json.loads((scratch / folder.ANSWER).read_text(encoding="utf-8"))
        if "reason" in answer:
            raise NoReproducer(answer["reason"])
        script = scratch / folder.SCRIPT
        ran = _python(scratch, script)
        if not re.search(rf"^[\w.]*\b{answer['exception']}\b", ran.stderr, re.MULTILINE):
            raise NoReproducer(f"a fresh process did not show the fault: {_last_words(ran)}")
        tensors = folder.tensors_of(script)
        stored = tensors.read_bytes() if tensors.exists() else b""
        return script.read_text(encoding="utf-8"), stored, answer["holds"]


def _python(cwd: Path, *arguments: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    # Unchecked itself, with its assertions on, and with the packages that this process found.
    dropped = ("TORCHSAN", new_processes.PARENT, "PYTHONOPTIMIZE")
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=cwd,
            env=env,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=SECONDS_FOR_A_PROCESS,
        )
    except subprocess.TimeoutExpired:
        raise NoReproducer(f"it took more than {SECONDS_FOR_A_PROCESS} seconds to run") from None


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines()
    return lines[-1] if lines and done.returncode > 0 else f"exit status {done.returncode}"


def as_comment(finding: Finding) -> str:
    """Line 2 is fixed text, as Python would take a `coding:` in it for the file's encoding."""
    lines = textwrap.wrap(printable(f"{finding.code}: {finding.message}"), 98)
    return "".join(f"# {line}\n" for line in ["The original error:", *lines])


def _near(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _holdings(held: Mapping[str, int], names: list[str]) -> str:
    parts = [f"{counted(count, 'value')} of `{name}`" for name, count in held.items() if count]
    where = f" (some in {names[0]})" if names else ""
    values = ", ".join(parts) or "no values"
    return f"it contains sizes, constants, this message, and {values} from your data{where}"
