"""Plant seeded faults at random ops of the tiny architectures, and see which op and line is blamed.

A fault reaches a sink if, without torchsan, PyTorch raises or the loss or a gradient is not finite.
Its blame is right if the first error names the op, the phase, the user's line and every library
line on the way to the op. The exit status is 1 if fewer than 98% are right.
"""

import functools
import random
import sys

import architectures
import planting
import torch
from sweeping import Result, attempt, guarded, parser_for, run, share_of

FAULTS = 500
WANTED = 0.98
KINDS = (
    (planting.bad_id, "forward"),
    (planting.bad_operands, "forward"),
    (planting.bad_operands, "backward"),
    (planting.bad_kernel, "forward"),
    (planting.bad_kernel, "backward"),
)
RIGHT, WRONG = "reach a sink and are blamed right", "reach a sink and are not blamed right"


def survey(example):
    with torch.autograd.detect_anomaly(check_nan=False):
        mode = planting.Survey()
        architectures.train(example, around=lambda: mode)
    return [spot for spot in mode.spots if spot.lines]


def plant(example, spots, number, fault, phase):
    """The spot of fault `number`, a program with that fault, and what it gives without torchsan."""
    chance = random.Random(number)
    suits = (s for s in spots if (s.takes_ids if fault is planting.bad_id else s.computes))
    for spot in sorted((s for s in suits if phase == s.phase), key=lambda _: chance.random()):
        planter = functools.partial(planting.Planter, spot, fault, number)
        program = functools.partial(architectures.train, example, around=planter)
        if not isinstance(plain := attempt(program), planting.NotPlanted):
            return spot, program, plain
    raise planting.NotPlanted(f"{fault.__name__} fits no op")


def blame(finding):
    lines = planting.way_to_op((place.file, place.line) for place in reversed(finding.stack))
    return finding.op, finding.phase, (finding.location.file, finding.location.line), lines


def sweep(name, numbers):
    example, result = architectures.build(name), Result()
    spots = survey(example)
    # A speech model takes no ids.
    kinds = KINDS if any(spot.takes_ids for spot in spots) else KINDS[1:]
    for number in numbers:
        fault, phase = kinds[number % len(kinds)]
        spot, program, plain = plant(example, spots, number, fault, phase)
        _, findings, bugs = guarded(program, "full")
        error = next((each for each in findings if each.severity == "error"), None)
        if planting.reaches_sink(plain):
            wanted = spot.op, spot.phase, spot.lines[-1], spot.lines
            verdict = RIGHT if error and not bugs and blame(error) == wanted else WRONG
        else:
            verdict = "reach no sink" + ", yet give an error" * bool(error)
        kind = f"{fault.__name__}, {phase}"
        result.counts.update([verdict, f"{verdict}: {kind}"])
        if verdict == WRONG:
            got = error and (error.code, error.op, error.phase, blame(error)[3][:1])
            result.failures.append(
                f"{number} ({kind}), {spot.op} at {spot.lines[0]}: {bugs or got}"
            )
    return result


def main():
    parser = parser_for(__doc__, architectures.NAMES_ARE)
    parser.add_argument("--faults", type=int, default=FAULTS, help="in all the models together")

    def with_options(name, options):
        return sweep(name, architectures.fault_numbers(name, options.faults))

    counts = run(parser, architectures.BUILDERS, with_options).counts
    share = share_of(counts, RIGHT, WRONG)
    print(f"{share:.1%} of those that reach a sink are blamed right")
    return int(share < WANTED)


if __name__ == "__main__":
    sys.exit(main())
