"""Train and run tiny Transformers and PyG models plainly and at both levels, and compare.

Each takes two AdamW steps and then predicts, in float32 and under bfloat16 autocast. Losses,
weights, gradients, predictions and the RNG state must be the same bit for bit, with no error or
warning. The exit status is 1 after any failure.
"""

import functools
import sys

import architectures
import torch
from sweeping import LEVELS, Result, attempt, guarded, parser_for, run, same_bits

PRECISIONS = ("float32", "autocast")


def everything(example, precision):
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast")
    model, losses = architectures.train(example._replace(loss=autocast(example.loss)), steps=2)
    with torch.no_grad(), autocast:
        predictions = example.predict(model.eval())
    gradients = [each.grad for each in model.parameters()]
    return losses, predictions, model.state_dict(), gradients, torch.get_rng_state()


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
            problems = [
                f"{each.code}: {each.message}" for each in findings if each.severity != "note"
            ]
            problems += [f"a bug in torchsan{bug}" for bug in bugs]
            if not same_bits(plain, checked):
                problems.append(repr(checked) if isinstance(checked, Exception) else "differs")
            result.failures += [f"in {precision} at {level}, {each}" for each in problems]
            result.counts[f"runs at {level} are silent and the same bit for bit"] += not problems
            result.counts["notes"] += sum(each.severity == "note" for each in findings)
    return result


def main():
    parser = parser_for(__doc__, "model types such as llama, or layers such as GATConv")
    names = {name: name for name in architectures.BUILDERS}
    return int(bool(run(parser, names, lambda name, options: sweep(name)).failures))


if __name__ == "__main__":
    sys.exit(main())
