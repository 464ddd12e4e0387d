"""Run PyTorch's own samples, `op_db` and `module_db`, plainly and at both levels, and compare.

Results, gradients, written arguments and the RNG state must be the same bit for bit, a sample that
PyTorch takes must raise no `index`, `graph` or `kernel` alarm, and one that it refuses must raise
the same class. The samples overflow and divide by zero on purpose, so `nonfinite` and `precision`
findings are only counted. The exit status is 1 after any failure.
"""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from sweeping import LEVELS, Result, attempt, guarded, pairs, parser_for, run, same_bits, seed
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import ModuleInfo, module_db
from torch.utils._pytree import tree_leaves, tree_map

from torchsan.findings.words import dtype_name

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.complex64)
SILENT_FAMILIES = ("index", "graph", "kernel")
AUTOCAST = functools.partial(torch.autocast, "cpu")
CONTEXTS = {
    "no_grad": [torch.no_grad],
    "inference_mode": [torch.inference_mode],
    "autocast": [AUTOCAST],
    "autocast in inference_mode": [torch.inference_mode, AUTOCAST],
}
"""Ops reach a dispatch mode in other ways there, so float32 samples run in each of these too."""
CONTEXT_SAMPLES = 5
UNSUPPORTED_SAMPLES = 2
"""For a dtype that an op does not list."""
UNWRITTEN = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
UNWRITTEN |= {"new_empty_strided"}
"""Their values are whatever was in memory."""
OTHER_ROUTE = {"prod", "masked.prod", "masked_fill"}
"""Under any dispatch mode PyTorch computes their gradients in another way, within rounding."""
ROUNDINGS = 16
NOT_CAST = {"linalg.pinv"}
"""Under CPU autocast and any dispatch mode, its last product stays in float32."""
UNSTEADY = {"linalg.lstsq"}
"""Two plain runs differ in their last bits."""

SUBJECTS = {info.full_name: info for info in op_db} | {info.name: info for info in module_db}


class Case(NamedTuple):
    label: str
    program: Callable


def own_copy(leaf):
    """With the same strides, which `clone` does not always keep."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    values = copy.deepcopy(leaf.detach()) if leaf.layout is torch.strided else leaf.detach().clone()
    return values.requires_grad_(leaf.requires_grad and torch.is_grad_enabled())


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def call(function, args, kwargs, contexts=()):
    """All that a call leaves behind, with a backward pass if its result has one."""
    seed()
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        function = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
        args, kwargs = tree_map(own_copy, (args, kwargs))
        result = function(*args, **kwargs)
    state = function.state_dict(keep_vars=True) if isinstance(function, torch.nn.Module) else {}
    inputs = tensors((args, kwargs, state))
    if roots := [each.to_dense() for each in tensors(result) if each.requires_grad]:
        # An eigenvector has any phase, so a loss may not depend on it.
        roots = [each.abs() if each.is_complex() else each for each in roots]
        torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])
    gradients = [each.grad for each in inputs if each.is_leaf]
    return result, inputs, gradients, torch.get_rng_state()


def available(make, most):
    """Making a sample may itself need a kernel that this dtype lacks."""
    made = []
    seed()
    with contextlib.suppress(Exception):
        made.extend(itertools.islice(make(), most))
    return made


def cases_of(dtype, number, function, args, kwargs, suffix=""):
    label = f"{dtype_name(dtype)} sample {number}{suffix}"
    yield Case(label, functools.partial(call, function, args, kwargs))
    if dtype is not torch.float32 or number >= CONTEXT_SAMPLES:
        return
    for name, contexts in CONTEXTS.items():
        yield Case(f"{label}, {name}", functools.partial(call, function, args, kwargs, contexts))
    if in_place := getattr(function, "inplace_variant", None):
        program = functools.partial(call, in_place, args, kwargs, [torch.no_grad])
        yield Case(f"{label}, in place", program)


def op_cases(info, most):
    for dtype in DTYPES:
        with_grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        make = functools.partial(info.sample_inputs, "cpu", dtype, requires_grad=with_grad)
        limit = most if info.supports_dtype(dtype, "cpu") else UNSUPPORTED_SAMPLES
        for number, sample in enumerate(available(make, limit)):
            yield from cases_of(dtype, number, info, (sample.input, *sample.args), sample.kwargs)
    for number, error in enumerate(info.error_inputs("cpu") if info.error_inputs_func else ()):
        sample = error.sample_input
        # No copy: some of these are wrong only in the memory that their arguments share.
        program = functools.partial(info, sample.input, *sample.args, **sample.kwargs)
        yield Case(f"error input {number}", program)


def constructed(info, sample):
    return info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def call_anew(info, sample):
    module, forward = constructed(info, sample), sample.forward_input
    return forward and call(module, forward.args, forward.kwargs)


def module_cases(info, most):
    modes = (True, False) if info.train_and_eval_differ else (True,)
    for dtype, training in itertools.product(DTYPES, modes):
        how = {"device": "cpu", "dtype": dtype, "requires_grad": dtype is not torch.int64}
        make = functools.partial(info.module_inputs_func, info, **how, training=training)
        for number, sample in enumerate(available(make, most)):
            module, forward = constructed(info, sample).train(training), sample.forward_input
            module = module if dtype is torch.int64 else module.to(dtype)
            suffix = "" if training else ", eval"
            yield from cases_of(dtype, number, module, forward.args, forward.kwargs, suffix)
    if info.module_error_inputs_func:
        how = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
        for number, error in enumerate(info.module_error_inputs_func(info, **how)):
            program = functools.partial(call_anew, info, error.module_error_input)
            yield Case(f"error input {number}", program)


def within_rounding(plain, checked):
    def close(one, other):
        if one is None or not (one.is_floating_point() or one.is_complex()) or not one.numel():
            return same_bits(one, other)
        slack = ROUNDINGS * torch.finfo(one.dtype).eps * one.abs().nan_to_num(0, 0).max()
        return torch.allclose(other, one, rtol=0, atol=slack.item(), equal_nan=True)

    return all(itertools.starmap(close, pairs(plain, checked)))


def comparison(info, level, case, plain, checked):
    """The words under which a case is counted, or None if it has failed."""
    is_not_cast = info.name in NOT_CAST and "autocast" in case.label
    if is_not_cast and not isinstance(checked, Exception):
        return f"differ under autocast: {info.name}"
    if isinstance(plain, Exception):
        return "raise the same class" if isinstance(checked, type(plain)) else None
    if isinstance(checked, Exception):
        return None
    if info.name in UNWRITTEN:
        (one, *rest), (other, *other_rest) = plain, checked
        is_same = (one.shape, one.dtype) == (other.shape, other.dtype)
        return "give unwritten memory" if is_same and same_bits(rest, other_rest) else None
    if same_bits(plain, checked):
        return "are the same bit for bit"
    may_differ = info.name in UNSTEADY or (info.name in OTHER_ROUTE and level == "full")
    if may_differ and within_rounding(plain, checked):
        return f"are within rounding: {info.name}"
    return None


def check(info, level, runs, result, *, are_valid):
    """One guard for all the `runs`, as entering it takes longer than a sample."""
    outcomes, findings, bugs = guarded(
        lambda: [attempt(case.program) for case, _ in runs], level, keep_going=True
    )
    failures = {f"a bug in torchsan{bug}": None for bug in bugs}
    for (case, plain), checked in zip(runs, outcomes, strict=True):
        if words := comparison(info, level, case, plain, checked):
            result.counts[f"runs at {level} {words}"] += 1
        else:
            failures[case.label] = (
                repr(checked)[:200] if isinstance(checked, Exception) else "differs"
            )
    for finding in findings if are_valid else ():
        if finding.family in SILENT_FAMILIES:
            failures[f"false alarm {finding.code}"] = finding.message
        elif finding.severity != "note":
            result.counts[f"findings at {level}: {finding.code}"] += 1
    result.failures += [f"at {level}, {what}: {how}" for what, how in failures.items()]


def sweep(info, most=None):
    is_module = isinstance(info, ModuleInfo)
    cases = list(module_cases(info, most) if is_module else op_cases(info, most))
    runs = {True: [], False: []}
    for case in cases:
        plain = attempt(case.program)
        runs[not isinstance(plain, Exception)].append((case, plain))
    result = Result()
    kind = "modules" if is_module else "ops"
    result.counts[kind if runs[True] else f"{kind} with no valid sample in these dtypes"] += 1
    result.counts["error inputs"] += sum(case.label.startswith("error") for case in cases)
    for level, are_valid in itertools.product(LEVELS, runs):
        if runs[are_valid]:
            check(info, level, runs[are_valid], result, are_valid=are_valid)
    return result


def main():
    parser = parser_for(__doc__, "ops such as linalg.svd, or modules such as nn.Linear")
    parser.add_argument("--samples", type=int, help="at most so many for each op and dtype")
    total = run(parser, SUBJECTS, lambda name, options: sweep(SUBJECTS[name], options.samples))
    return int(bool(total.failures))


if __name__ == "__main__":
    sys.exit(main())
