"""Run `--fix` on every (op, dtype) of PyTorch's `op_db` that fails on the CPU for a missing kernel.

Each repaired result is compared with the same call in float64, or with NumPy where float64 has no
such op. Integer results must be equal, after wrapping in Python's integers.

PyTorch words two things alike. A kernel is *missing* where the function has one for another dtype
of the same kind (integer, float or complex). Otherwise the function is *undefined* for that kind:
`max` of complex numbers, `&` of floats, `randn` of integers. Both are counted. The exit status is
1 if any result is wrong, or if fewer than 90% of the missing kernels are repaired.
"""

import argparse
import contextlib
import itertools
import sys
import warnings
from collections import Counter, defaultdict

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torchsan
from torchsan.checks.kernel import refusals
from torchsan.findings import catalogue
from torchsan.findings.words import dtype_name

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128),
]
NUMPY = {
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "gcd": np.gcd,
    "lcm": np.lcm,
    "tril_indices": lambda rows, columns, offset=0, **_: np.stack(
        np.tril_indices(rows, offset, columns)
    ),
    "triu_indices": lambda rows, columns, offset=0, **_: np.stack(
        np.triu_indices(rows, offset, columns)
    ),
}
"""Where `op_db` has no reference, or none for bool."""
ROUNDINGS = 4
"""A function of several ops rounds after each, as it would if every kernel existed."""
WANTED = 0.9
VERDICTS = ("wrong", "stands", "unchecked", "repaired")
OTHER_CODES = [name for name, code in catalogue.codes().items() if code.family != "kernel"]
"""The samples overflow and divide by zero on purpose."""


def called(info, sample, change=lambda leaf: leaf):
    """Each call gets the same random numbers, and copies that it may write to."""

    def prepared(leaf):
        return change(leaf).clone() if isinstance(leaf, torch.Tensor) else change(leaf)

    first, args, kwargs = tree_map(prepared, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    return info(first, *args, **kwargs)


def failing_samples(info, dtype, most):
    found = []
    with contextlib.suppress(Exception):  # Making a sample may need a missing kernel too.
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), most):
            try:
                called(info, sample)
            except Exception as error:
                found += [sample] if refusals.read(error) else []
    return found


class Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **(kwargs or {}))


def reference(info, sample, dtype):
    if info.name in NUMPY:
        return with_numpy(NUMPY[info.name], sample)
    if info.name == "nn.functional.softmin" and not dtype.is_signed:
        # It starts with `-x`, which wraps around in every unsigned dtype, uint8 included.
        negated = torch.from_numpy(-sample.input.numpy().copy().reshape(-1)).view(
            sample.input.shape
        )
        return torch.softmax(negated.double(), *sample.args)
    # Indices and masks may have the dtype under test, and must keep it.
    for kept in ((), sample.args, (sample.args, sample.kwargs), sample.input):
        with contextlib.suppress(Exception):
            with Draws() as draws:
                result = called(info, sample, widening(dtype, torch.float64, kept))
            # In float64 the same seed gives other numbers.
            return (
                called(info, sample, widening(dtype, torch.float32, kept)) if draws.seen else result
            )
    with contextlib.suppress(Exception):
        return with_numpy(info.ref, sample)
    return None


def with_numpy(function, sample):
    def as_array(leaf):
        return leaf.long().numpy() if isinstance(leaf, torch.Tensor) else leaf

    args, kwargs = tree_map(as_array, ((sample.input, *sample.args), sample.kwargs))
    return tree_map(lambda each: torch.from_numpy(np.array(each)), function(*args, **kwargs))


def widening(dtype, real, kept):
    kept = set(map(id, tree_leaves(kept)))

    def widened(leaf):
        old = leaf.dtype if isinstance(leaf, torch.Tensor) else leaf
        if not isinstance(old, torch.dtype):
            return leaf
        is_value = any(kind(old)) or (old == dtype and id(leaf) not in kept)
        new = real.to_complex() if old.is_complex else real if is_value else old
        return new if leaf is old else leaf.to(new)

    return widened


def kind(dtype):
    return dtype.is_floating_point, dtype.is_complex


def tensors(result):
    found = [torch.as_tensor(each) for each in tree_leaves(result) if each is not None]
    return [each.detach().to_dense() for each in found]


def agrees(info, got, wanted, dtype):
    if got.shape != wanted.shape:
        return False
    if info.name == "masked.logaddexp" and not any(kind(got.dtype)):
        # The function itself casts the kernel's result to its input's dtype.
        got, wanted = got[wanted.isfinite()], wanted[wanted.isfinite()].float().trunc()
    if info.name.startswith("masked.") and got.is_floating_point():
        # What a masked op leaves in the places that are masked out is not defined.
        got, wanted = got.double()[wanted.isfinite()], wanted[wanted.isfinite()]
        dtype = dtype if dtype.is_floating_point else torch.float32
    if info.name.endswith("_lowrank"):
        got, wanted = got.abs(), wanted.abs()  # A singular vector may have any phase.
    if info.variant_test_name == "mean" and not any(kind(got.dtype)):
        wanted = wanted.floor()  # As documented for `scatter_reduce` and `index_reduce`.
    if got.dtype == torch.bool:
        return torch.equal(got, wanted != 0)
    if not (got.is_floating_point() or got.is_complex()):
        span = 2 ** torch.iinfo(got.dtype).bits
        pairs = zip(got.flatten().tolist(), wanted.flatten().tolist(), strict=True)
        return all(b == int(b) and (a - int(b)) % span == 0 for a, b in pairs)
    coarsest = dtype if dtype.is_floating_point or dtype.is_complex else got.dtype
    limits = torch.finfo(coarsest)
    got, wanted = (
        torch.view_as_real(each.to(torch.complex128).resolve_conj()) for each in (got, wanted)
    )
    scale = wanted.nan_to_num(0, 0, 0).abs().max() if wanted.numel() else 0
    slack = ROUNDINGS * limits.eps * (scale + limits.tiny)
    overflows = (wanted.abs() > limits.max) & (got == wanted.sign() * torch.inf)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return bool((same | overflows | ((got - wanted).abs() <= slack)).all())


def outcome(info, sample, dtype):
    """One of `VERDICTS`, and for an error that stands, the reason."""
    try:
        got = called(info, sample)
    except Exception as error:
        remarks = error.finding.remarks if isinstance(error, torchsan.SanitizerError) else ()
        reasons = [each.text for each in remarks if each.title == "not repaired"]
        return "stands", (reasons or [str(error)])[0][:120]
    return None, tensors(got)


def judged(info, dtype, samples, outcomes):
    """The worst verdict among a pair's samples."""
    found = {}
    for sample, (verdict, got) in zip(samples, outcomes, strict=True):
        if verdict:
            found[verdict] = got
        elif (wanted := reference(info, sample, dtype)) is None:
            found["unchecked"] = ""
        else:
            pairs = zip(got, tensors(wanted), strict=True)
            found["repaired" if all(agrees(info, a, b, dtype) for a, b in pairs) else "wrong"] = ""
    worst = min(found, key=VERDICTS.index)
    return worst, found[worst]


def sweep(info, most):
    """The verdict on each dtype of one function for which a kernel is missing."""
    torch.manual_seed(0)
    lacking = [each for each in DTYPES if each not in info.supported_dtypes("cpu")]
    failing = {dtype: found for dtype in lacking if (found := failing_samples(info, dtype, most))}
    with torchsan.guard(fix=True, ignore=OTHER_CODES):
        outcomes = {d: [outcome(info, each, d) for each in failing[d]] for d in failing}
    return {dtype: judged(info, dtype, failing[dtype], outcomes[dtype]) for dtype in failing}


def summary(title, counts):
    rest = ", ".join(f"{counts[each]} {each}" for each in VERDICTS[:-1])
    share = counts["repaired"] / max(counts.total(), 1)
    print(f"{title}: {counts['repaired']} of {counts.total()} repaired ({share:.1%}), {rest}")
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="functions of op_db; all if none is given")
    parser.add_argument("--samples", type=int, default=3, help="for each pair")
    parser.add_argument("--verbose", action="store_true", help="list the errors that stand")
    options = parser.parse_args()
    if unknown := set(options.names) - {info.name for info in op_db}:
        parser.error(f"op_db has no function {min(unknown)!r}")
    warnings.simplefilter("ignore")
    tally = defaultdict(Counter)
    for info in op_db:
        if options.names and info.name not in options.names:
            continue
        for dtype, (verdict, reason) in sweep(info, options.samples).items():
            is_defined = kind(dtype) in map(kind, info.supported_dtypes("cpu"))
            tally[is_defined][verdict] += 1
            if verdict in ("wrong", "unchecked") or (verdict == "stands" and options.verbose):
                print(verdict, info.full_name, dtype_name(dtype), reason, flush=True)
    share = summary("missing kernels", tally[True])
    summary("undefined for the kind", tally[False])
    everything = tally[True] + tally[False]
    summary("together", everything)
    return int(share < WANTED or everything["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
