"""Plant in-place writes and cuts at random layers of the tiny architectures, and see what is blamed.

A fault does harm if, without torchsan, PyTorch raises or a gradient goes missing. It is blamed right
if the first alarm is at the planted line, and at `full` in the planted layer. Every run also has a
harmless write and a harmless cut at other layers. The exit status is 1 if fewer than 95% are right, or
if a run without harm gives an alarm.
"""

import copy
import random
import sys

import architectures
import torch
from sweeping import LEVELS, Result, attempt, guarded, parser_for, run, share_of

FAULTS = 200
STEPS = 3
WANTED = 0.95
RIGHT, WRONG, ALARM = (
    "do harm and are blamed right",
    "do harm and are not blamed right",
    "false alarms",
)


def scaled_input(layer, inputs, output):
    inputs[0].mul_(0.5)


def assigned_input(layer, inputs, output):
    inputs[0][..., 0] = 0.5


def added_to_output(layer, inputs, output):
    output += 0.5


def clipped_weight(layer, inputs, output):
    next(layer.parameters(), output).detach().clamp_(-1, 1)


def detached(layer, inputs, output):
    return output.detach()


def by_data(layer, inputs, output):
    return output.data * 1


def through_numpy(layer, inputs, output):
    return torch.from_numpy(output.detach().numpy().copy())


def quantised(layer, inputs, output):
    return (output * 64).long() / 64


WRITES = scaled_input, assigned_input, added_to_output, clipped_weight
CUTS = detached, by_data, through_numpy, quantised


def harmless_write(layer, inputs, output):
    return output.clone().mul_(1)


def harmless_cut(layer, inputs, output):
    output.detach().argmax().float().item()


def train(example, hooks):
    """The names of the weights that have a gradient."""
    model = copy.deepcopy(example.model)
    for path, hook in hooks:
        model.get_submodule(path).register_forward_hook(hook)
    trained, _ = architectures.train(example._replace(model=model), STEPS)
    return {name for name, weight in trained.named_parameters() if weight.grad is not None}


def layers_of(example):
    """Those that take and give one tensor with a graph."""
    model, paths = copy.deepcopy(example.model).train(), {}
    for path, layer in model.named_modules():

        def note(layer, inputs, output, path=path):
            if inputs and all(
                getattr(each, "requires_grad", False) for each in (inputs[0], output)
            ):
                paths[path] = None

        layer.register_forward_hook(note)
    example.loss(model)
    return list(paths)


def harm(example, layers, decoys, healthy, fault, chance):
    """The first of a few layers at which the fault does harm, else the last one tried."""
    for path in chance.sample(layers, min(4, len(layers))):
        hooks = [(path, fault), *decoys]
        plain = attempt(lambda: train(example, hooks))  # noqa: B023
        if plain != healthy:
            break
    return path, hooks, plain != healthy


def sweep(name, numbers, levels):
    example, result = architectures.build(name), Result()
    layers, chance = layers_of(example), random.Random(name)
    decoys = [(chance.choice(layers), hook) for hook in (harmless_write, harmless_cut)]
    healthy = train(example, decoys)
    runs = [(None, None, decoys, False)]
    for number in numbers:
        fault = (WRITES, CUTS)[number % 2][number // 2 % 4]
        runs.append((fault, *harm(example, layers, decoys, healthy, fault, chance)))
    for fault, path, hooks, does_harm in runs:
        for level in levels:
            _, findings, bugs = guarded(lambda: train(example, hooks), level)  # noqa: B023
            alarms = [
                f for f in findings if f.family in ("autograd", "memory") and f.severity != "note"
            ]
            if does_harm:
                first = alarms[0] if alarms and alarms[0].location else None
                is_right = first and first.location.line == fault.__code__.co_firstlineno + 1
                is_right = is_right and (level == "watch" or first.module == path)
                verdict = RIGHT if is_right and not bugs else WRONG
            else:
                verdict = ALARM if alarms or bugs else "healthy runs are silent"
            result.counts.update([verdict, f"{verdict}: {level}"])
            if verdict in (WRONG, ALARM):
                got = [(f.code, f.location and f.location.line, f.module) for f in alarms]
                result.failures.append(
                    f"{level}, {fault and fault.__name__} at {path}: {bugs or got}"
                )
    return result


def main():
    parser = parser_for(__doc__, architectures.NAMES_ARE)
    parser.add_argument("--faults", type=int, default=FAULTS, help="in all the models together")
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)

    def with_options(name, options):
        return sweep(name, architectures.fault_numbers(name, options.faults), options.levels)

    counts = run(parser, architectures.BUILDERS, with_options).counts
    share = share_of(counts, RIGHT, WRONG)
    print(f"{share:.1%} of those that do harm are blamed right")
    return int(share < WANTED or counts[ALARM] > 0)


if __name__ == "__main__":
    sys.exit(main())
