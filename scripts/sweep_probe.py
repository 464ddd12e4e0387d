"""Take a step with each tiny Transformers and PyG model under `--probe`, with and without its mask.

Each must be silent, and give the same weights, gradients and RNG state as a plain step. A causal
language model with attention must be reported as `future-leak` once its causal mask is taken away.
The exit status is 1 after any failure.
"""

import functools
import sys

import architectures
import torch
from sweeping import Result, disturbances, guarded, parser_for, run

CAUSAL = next(
    names for (task, _), names in architectures.TASKS.items() if task == "CausalLM"
).split()
WITHOUT_ATTENTION = ("mamba", "mamba2", "rwkv")


def step(example):
    return architectures.left_behind(*architectures.train(example))


def take_mask_away(model):
    model.config.is_causal = False
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.is_causal = False
        for mask in module.buffers(recurse=False):
            if mask.dtype is torch.bool:
                mask.fill_(True)


def sweep(name, level="full"):
    example, result = architectures.build(name), Result()
    program = functools.partial(step, example)
    checked, findings, bugs = guarded(program, level, probe=True)
    result.failures += disturbances(program(), checked, findings, bugs)
    kind = "causal language models" if name in CAUSAL else "other models"
    result.counts[f"{kind} are silent and the same bit for bit"] += not result.failures
    result.counts["notes"] += sum(each.severity == "note" for each in findings)
    if name in CAUSAL and name not in WITHOUT_ATTENTION:
        take_mask_away(example.model)
        codes = [
            each.code for each in guarded(program, level, probe=True)[1] if each.severity != "note"
        ]
        result.counts["are caught without their mask"] += codes == ["future-leak"]
        if codes != ["future-leak"]:
            result.failures.append(f"without its mask, the findings are {codes}")
    return result


def main():
    parser = parser_for(__doc__, architectures.NAMES_ARE)
    total = run(parser, architectures.BUILDERS, lambda name, options: sweep(name))
    return int(bool(total.failures))


if __name__ == "__main__":
    sys.exit(main())
