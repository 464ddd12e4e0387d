"""`python -m torchsan.repro.builder CASE FOLDER`: writes the shrunk script for a case into FOLDER.

It reads the finding as a JSON report from stdin, and leaves its own answer in `answer.json`.
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchsan.findings import Finding, Report
from torchsan.repro import folder
from torchsan.repro.case import Case
from torchsan.repro.drafts import Draft, drafts
from torchsan.repro.program import Program
from torchsan.repro.shrink import shrink
from torchsan.repro.spool import NoReproducer
from torchsan.repro.trial import Judge, Outcome
from torchsan.settings import Settings

SECONDS_TO_SHRINK = 20


def build(case: Case, finding: Finding) -> tuple[Program, Outcome]:
    judge = Judge(Settings(shadow=case.shadow))
    with judge.installed():
        for draft in drafts(case, finding):
            outcome = judge.outcome(draft[-1])
            if _shows_a_fault(draft[-1], outcome):
                same_fault = functools.partial(judge.agrees, wanted=outcome)
                return _smallest(draft, same_fault), outcome
    raise NoReproducer("no script of a few lines was found that shows this fault safely")


def _smallest(draft: Draft, same_fault: Callable[[Program], bool]) -> Program:
    """Shrink before and after choosing a spelling, as each may tie sizes that the other frees."""
    exact = shrink(draft[-1], same_fault, SECONDS_TO_SHRINK / 2)
    respelled = (
        each.having(**{name: exact.inputs[name] for name in each.inputs.keys() & exact.inputs})
        for each in draft[:-1]
    )
    natural = next(filter(same_fault, respelled), None)
    return shrink(natural, same_fault, SECONDS_TO_SHRINK / 2) if natural else exact


def _shows_a_fault(program: Program, outcome: Outcome) -> bool:
    """An exception counts only if torchsan has a finding for it: a draft may be a wrong call.

    That cannot happen to the fixed lines that a graph library is given.
    """
    if program.check or program.assumption:
        return outcome.exception == "AssertionError"
    return outcome.exception is not None and (outcome.checked.refused or bool(program.imports))


def answer(case: Case, finding: Finding, into: Path) -> dict[str, Any]:
    try:
        program, outcome = build(case, finding)
    except NoReproducer as reason:
        return {"reason": str(reason)}
    (into / folder.SCRIPT).write_text(program.source(), encoding="utf-8")
    if tensors := program.tensors:
        from safetensors.torch import save_file

        save_file(tensors, folder.tensors_of(into / folder.SCRIPT))
    held = {name: each.stored for name, each in program.inputs.items() if each.is_users}
    return {"exception": outcome.exception, "holds": held}


if __name__ == "__main__":
    case_file, into = map(Path, sys.argv[1:])
    said = answer(Case.load(case_file), Report.from_json(sys.stdin.read()).findings[0], into)
    (into / folder.ANSWER).write_text(json.dumps(said), encoding="utf-8")
