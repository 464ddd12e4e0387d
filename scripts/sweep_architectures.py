"""Train and run tiny Transformers and PyG models plainly and at both levels, and compare.

Each takes two AdamW steps and then predicts, in float32 and under bfloat16 autocast. Losses,
weights, gradients, predictions and the RNG state must be the same bit for bit, with no error or
warning. The exit status is 1 after any failure.
"""

import functools
import sys

import architectures
import torch
from sweeping import LEVELS, Result, attempt, disturbances, guarded, parser_for, run

PRECISIONS = ("float32", "autocast")


def everything(example, precision):
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast")
    model, losses = architectures.train(example._replace(loss=autocast(example.loss)), steps=2)
    with torch.no_grad(), autocast:
        predictions = example.predict(model.eval())
    return predictions, architectures.left_behind(model, losses)


def sweep(name):
    example, result = architectures.build(name), Result()
    result.counts["PyG layers" if name in architectures.LAYERS else "Transformers models"] += 1
    result.counts["models that generate"] += getattr(example.model, "can_generate", bool)()
    for precision in PRECISIONS:
        program = functools.partial(everything, example, precision)
        if isinstance(plain := attempt(program), Exception):
            result.failures.append(f"in {precision}, it fails without torchsan: {plain!r}")
            continue
        for level in LEVELS:
            checked, findings, bugs = guarded(program, level)
            problems = disturbances(plain, checked, findings, bugs)
            result.failures += [f"in {precision} at {level}, {each}" for each in problems]
            result.counts[f"runs at {level} are silent and the same bit for bit"] += not problems
            result.counts["notes"] += sum(each.severity == "note" for each in findings)
    return result


def main():
    parser = parser_for(__doc__, architectures.NAMES_ARE)
    total = run(parser, architectures.BUILDERS, lambda name, options: sweep(name))
    return int(bool(total.failures))


if __name__ == "__main__":
    sys.exit(main())
