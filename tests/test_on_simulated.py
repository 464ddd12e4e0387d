"""Runs tests on the simulated accelerator, in a process of their own: torch cannot remove a device."""

import pytest
from support import ROOT, python

CAUSES = "checks/nonfinite/test_causes.py"
INTEGERS = "checks/precision/test_integers.py"
QUICK = [
    "core/test_oplog.py",
    "core/test_origins.py",
    f"{CAUSES}::test_a_forward_cause_is_named_at_its_line",
    f"{CAUSES}::test_a_backward_cause_is_blamed_on_its_forward_line_before_the_update",
    f"{INTEGERS}::test_a_lost_integer_that_is_used_is_a_warning",
]
ALL = [
    *("core/test_oplog.py", CAUSES, INTEGERS),
    *(f"checks/nonfinite/test_{name}.py" for name in ("damage", "programs_that_test")),
]
ONLY_ON_THE_CPU = [
    # They use NumPy, or the CPU's autocast.
    *("blamed_where_it_enters", "positions_under_autocast", "all_padding_row"),
    # An accelerator's write is judged after it has happened.
    *("is_undone", "does_not_stay_in_the_weight", "learning_rate_of_nan", "only_partly_written"),
    # A number that is assigned to a device's tensor shows in no op.
    "ids_into_a_buffer",
]


@pytest.mark.parametrize(
    ("tests", "marks"),
    [(QUICK, "not slow and not gpu"), pytest.param(ALL, "not gpu", marks=pytest.mark.slow)],
    ids=["quick", "all"],
)
def test_the_families_work_on_an_accelerator(tests, marks):
    chosen = "-m", marks, "-k", f"not ({' or '.join(ONLY_ON_THE_CPU)})"
    options = "-q", "--simulated", "-p", "no:cacheprovider", *chosen
    done = python(ROOT, "-m", "pytest", *options, *(f"tests/{each}" for each in tests))
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
