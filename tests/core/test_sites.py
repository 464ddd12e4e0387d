import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import error_of, mark, trained
from torch import nn

import torchsan


def test_a_generator_is_blamed_with_the_caller_that_resumed_it():
    def logs():
        for value in (1.0, -1.0):
            yield torch.tensor(value).log()

    def program():
        values = logs()
        next(values).item()  # first
        next(values).item()  # second

    assert mark(error_of(program).stack[-2]) == "second"


def test_a_debugger_that_starts_later_sees_the_lines_of_a_running_function():
    lines = []

    def trace(frame, event, argument):
        lines.append(frame.f_lineno)
        return trace

    def program():
        torch.ones(1)
        before, frame = sys.gettrace(), sys._getframe()
        frame.f_trace = trace
        sys.settrace(lambda *event: None)
        torch.ones(1)
        last = frame.f_lineno
        sys.settrace(before)
        return last

    with torchsan.guard():
        assert program() in lines


def last_op(x):
    return x.sqrt()  # culprit


def in_the_middle(x):
    root = (x[None] * 2).t().sqrt()  # culprit
    return root.cos().flatten()


def in_place(x):
    return (x * 2).sqrt_() + 1  # culprit


@pytest.mark.parametrize("forward", [last_op, in_the_middle, in_place])
@pytest.mark.parametrize("in_thread", [True, False])
def test_a_bad_gradient_is_blamed_on_its_line_whichever_thread_ran_it(forward, in_thread):
    weight = nn.Parameter(torch.zeros(2))

    def harmless(x):
        return x.cos().sin().exp().cos().sin()

    def loss():
        own, other = (harmless, forward) if in_thread else (forward, harmless)
        with ThreadPoolExecutor(2) as pool:
            parts = list(pool.map(other, [weight, weight]))
        return (own(weight) + parts[0] + parts[1]).sum()

    finding = error_of(lambda: trained([weight], loss))
    assert (finding.phase, mark(finding.location)) == ("backward", "culprit")


@pytest.mark.parametrize(
    "words",
    [
        "value cannot be converted to type at::Half without overflow",
        "DataLoader worker (pid 12) is killed by signal: Killed.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes.",
        "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
        "\"addmm_impl_cpu_\" not implemented for 'Half'",
        "a leaf Variable that requires grad is being used in an in-place operation.",
    ],
)
def test_an_error_of_the_programs_in_the_words_of_torch_is_no_finding(words):
    with pytest.raises(RuntimeError), torchsan.guard() as run:
        raise RuntimeError(words)
    assert not run.findings
