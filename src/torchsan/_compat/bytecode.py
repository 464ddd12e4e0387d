"""Instructions in one form for every Python.

From 3.13, two neighbouring loads or stores of locals are one instruction, with the first one's span.
"""

import dis
from types import CodeType

CALLS = ("CALL", "CALL_KW")


def instructions(code: CodeType) -> list[dis.Instruction]:
    """Each use of a local is plain, as `LOAD_FAST`. A pair's halves share an offset and a span."""
    found = []
    for each in dis.get_instructions(code):
        if "_FAST" not in each.opname:
            found.append(each)
            continue
        verbs = [word for word in each.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        variables = each.argval if len(verbs) > 1 else [each.argval]
        for verb, variable in zip(verbs, variables, strict=True):
            name = f"{verb}_FAST"
            found.append(each._replace(opname=name, opcode=dis.opmap[name], argval=variable))
    return found


def within(steps: list[dis.Instruction], span: dis.Positions) -> list[dis.Instruction]:
    """Those of `steps` that belong to the expression at `span`."""
    inside = [number for number, each in enumerate(steps) if _starts_in(each.positions, span)]
    found = [steps[number] for number in inside]
    first = inside[0] if inside else 0
    follows_pair = first > 1 and steps[first - 1].offset == steps[first - 2].offset
    # An expression leaves one value. If these do not, its first load has its neighbour's span.
    if follows_pair and sum(dis.stack_effect(each.opcode, each.arg) for each in found) < 1:
        found.insert(0, steps[first - 1])
    return found


def _starts_in(at: dis.Positions | None, span: dis.Positions) -> bool:
    if at is None or at.col_offset is None:
        return False
    start = at.lineno, at.col_offset
    return (span.lineno, span.col_offset) <= start < (span.end_lineno, span.end_col_offset)
