"""Plant a layer of the wrong size, or a stray cast, in real models, and see which line is blamed.

A fault counts if PyTorch raises for it without torchsan. It is traced if the first error is of the
family `shape`, and its origin is the line below that planted it. The exit status is 1 if fewer than
95% are, or if a model with no fault gives a finding of that family.
"""

import copy
import functools
import importlib.util
import inspect
import random
import sys

import architectures
import numpy as np
import torch
from sweeping import Result, attempt, guarded, parser_for, run, share_of
from torch import nn
from torch.nn import functional as F

WANTED = 0.95
TRACED, MISSED = "are traced to the planted line", "are not traced to it"
VISION = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 mnasnet0_5 mobilenet_v3_small "
    "regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1"
)
SIZES = {
    nn.Linear: ("in_features", "out_features"),
    nn.Conv1d: ("in_channels", "out_channels"),
    nn.Conv2d: ("in_channels", "out_channels"),
    nn.LayerNorm: ("normalized_shape",),
    nn.BatchNorm2d: ("num_features",),
    nn.Embedding: ("embedding_dim",),
}
SLIPS = (lambda n: n + 1, lambda n: n + 8, lambda n: 2 * n, lambda n: max(n // 2, 2))
DTYPES = (torch.float64, torch.float16, torch.bfloat16)


def wrong_size(model, path, chance):
    layer = model.get_submodule(path)
    names = inspect.signature(type(layer)).parameters
    arguments = {name: value for name, value in vars(layer).items() if name in names}
    name = chance.choice(SIZES[type(layer)])
    size = arguments[name][-1] if name == "normalized_shape" else arguments[name]
    arguments[name] = chance.choice(SLIPS)(size)
    model.set_submodule(path, type(layer)(**arguments))  # planted


def cast_result(model, path, chance):
    dtype = chance.choice(DTYPES)
    model.get_submodule(path).register_forward_hook(lambda *call: call[2].to(dtype))  # planted


def cast_layer(model, path, chance):
    model.get_submodule(path).to(chance.choice(DTYPES))  # planted


KINDS = (wrong_size, cast_result, wrong_size, cast_layer)


def planted_line(kind):
    lines, first = inspect.getsourcelines(kind)
    return __file__, first + next(n for n, line in enumerate(lines) if line.endswith("# planted\n"))


def vision(name):
    import torchvision

    images, labels = torch.randn(2, 3, 64, 64), torch.tensor([0, 1])
    model = torchvision.models.get_model(name, num_classes=architectures.CLASSES)
    return architectures.Example(model, lambda model: F.cross_entropy(model(images), labels), None)


def program(example, kind=None, seed=None):
    """The model is copied here, so that torchsan sees each weight being made."""
    model, chance = copy.deepcopy(example.model), random.Random(seed)
    torch.manual_seed(0)  # Speech models drop layers at random.
    np.random.seed(0)
    paths = [path for path, layer in model.named_modules() if type(layer) in SIZES]
    if kind is not None:
        kind(model, path := chance.choice(paths), chance)
    try:
        return example.loss(model)
    except Exception as error:
        error.add_note(f"planted in {path}" if kind else "")
        raise


def sweep(name, faults, seed=0, level="full"):
    example = architectures.build(name) if name in architectures.BUILDERS else vision(name)
    result = Result()
    _, findings, bugs = guarded(functools.partial(program, example), level)
    if bugs or any(finding.family == "shape" for finding in findings):
        result.failures.append(f"with no fault: {bugs or findings[0].message}")
    result.counts["healthy models"] += 1
    for number in range(faults):
        kind = KINDS[number % len(KINDS)]
        faulty = functools.partial(program, example, kind, f"{name} {number} {seed}")
        plain = attempt(faulty)
        if not (isinstance(plain, Exception) and hasattr(plain, "__notes__")):
            result.counts["raise nothing, or cannot be planted"] += 1
            continue
        _, findings, bugs = guarded(faulty, level)
        error = next((each for each in findings if each.severity == "error"), None)
        origin = error and error.origin and (error.origin.file, error.origin.line)
        verdict = TRACED if origin == planted_line(kind) and error.family == "shape" else MISSED
        result.counts.update([verdict, f"{verdict}: {kind.__name__}"])
        if verdict == MISSED or bugs:
            got = bugs or (error and (error.code, error.message, origin and origin[1])) or plain
            result.failures.append(f"{number} ({kind.__name__}), {plain.__notes__[-1]}: {got}")
    return result


def main():
    parser = parser_for(__doc__, "model types such as llama, or torchvision's such as resnet18")
    parser.add_argument("--faults", type=int, default=4, help="in each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--level", default="full")
    names = [name for name in architectures.BUILDERS if name not in architectures.LAYERS]
    if importlib.util.find_spec("torchvision"):
        names += VISION.split()

    def with_options(name, options):
        return sweep(name, options.faults, options.seed, options.level)

    total = run(parser, names, with_options)
    share = share_of(total.counts, TRACED, MISSED)
    print(f"{share:.1%} of those that raise {TRACED}")
    return int(share < WANTED or any("no fault" in each for each in total.failures))


if __name__ == "__main__":
    sys.exit(main())
