"""What the sweeps share: a guarded run, a comparison of bits, and the command line."""

import argparse
import contextlib
import gc
import io
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

import torchsan

LEVELS = ("full", "watch")


@dataclass
class Result:
    counts: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


def seed(number=0):
    """`torch.manual_seed` takes longer than most samples do."""
    torch.default_generator.manual_seed(number)


def attempt(program):
    """What `program()` gives or raises."""
    try:
        return program()
    except Exception as error:
        return error


def guarded(program, level, **settings):
    """What `program()` gives or raises under a guard, the findings, and torchsan's own bugs."""

    def in_guard():
        with run:
            given.append(program())

    run, given = torchsan.guard(level, **settings), []
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        error = attempt(in_guard)
    words = " ".join(shown.getvalue().split())
    bugs = [words.partition("bug in torchsan")[2][:300]] if "bug in torchsan" in words else []
    return given[0] if given else error, run.findings, bugs


def pairs(plain, checked):
    """The leaves of two results side by side, with tensors in one layout."""
    return zip(*(map(_dense, tree_leaves(each)) for each in (plain, checked)), strict=True)


@torch.inference_mode()
def _dense(leaf):
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.to_padded_tensor(0) if leaf.is_nested else leaf.detach().to_dense()


def same_bits(plain, checked):
    """Unlike `==`, this tells -0.0 from 0.0, and finds a NaN equal to itself."""
    if len(tree_leaves(plain)) != len(tree_leaves(checked)):
        return False
    return all(_bits(one) == _bits(other) for one, other in pairs(plain, checked))


def _bits(leaf):
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    flat = torch.empty(leaf.shape, dtype=leaf.dtype).copy_(leaf).flatten()
    return leaf.dtype, leaf.shape, flat.view(torch.uint8).numpy().tobytes()


def disturbances(plain, checked, findings, bugs):
    """How a guarded run of a healthy program differs from the plain one, in words."""
    found = [f"{each.code}: {each.message}" for each in findings if each.severity != "note"]
    found += [f"a bug in torchsan{bug}" for bug in bugs]
    if not same_bits(plain, checked):
        found.append(repr(checked) if isinstance(checked, Exception) else "differs")
    return found


def share_of(counts, right, wrong):
    return counts[right] / max(counts[right] + counts[wrong], 1)


def parser_for(description, names_are):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"{names_are}; all if none is given")
    return parser


def run(parser, names, sweep):
    """Call `sweep(name, options)` for each of the names that is asked for, and print the totals."""
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no {min(unknown)!r} in this sweep")
    warnings.simplefilter("ignore")
    gc.freeze()  # The libraries hold millions of objects, and each collection would visit them.
    total = Result()
    for name in options.names or names:
        result = sweep(name, options)
        total.counts += result.counts
        total.failures += result.failures
        for failure in result.failures:
            print(f"{name}: {failure}", flush=True)
    for what, count in sorted(total.counts.items()):
        print(f"{count:>8,}  {what}")
    print(f"{len(total.failures):>8,}  failures")
    return total
