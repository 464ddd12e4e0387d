"""DDP and FSDP2 over gloo. The ranks are forked from a Python that has torch loaded."""

from itertools import product

import pytest
from support import mark, sampled

LEVELS, WRAPPERS, SIZES = ("full", "watch"), ("ddp", "fsdp"), (2, 4)
levels = pytest.mark.parametrize("level", LEVELS)
wrappers = pytest.mark.parametrize("wrapper", WRAPPERS)
STEPS = 6
BAD_STEP = 2


def assert_stopped_at(fault, outcome, job, ranks):
    assert outcome.status == 66, outcome.stderr
    [finding] = outcome.findings
    assert (mark(finding["location"]), finding["rank"]) == (fault, ranks - 1)
    assert (finding["step"], finding["count"]) == (BAD_STEP, 1)
    assert outcome.stderr.count("error[") == 1
    assert "Traceback" not in outcome.stderr
    assert job.left_running() == []
    assert [rank["weights"][-1] == rank["weights"][BAD_STEP] for rank in job.ranks()] == [
        True
    ] * ranks


@pytest.mark.parametrize(
    ("fault", "ranks", "wrapper", "level"),
    sampled(product(["forward", "backward", "index"], SIZES, WRAPPERS, LEVELS), 3),
)
def test_a_fault_on_one_rank_gives_one_finding(launch, job, level, wrapper, ranks, fault):
    outcome = launch(
        f"torchsan run --level {level} train.py --wrapper {wrapper} --ranks {ranks} --fault {fault}"
    )
    assert_stopped_at(fault, outcome, job, ranks)


@pytest.mark.parametrize(
    ("fault", "level"), sampled(product(["forward", "backward"], ["watch", "full"]), 1)
)
def test_the_ranks_of_fsdp1_share_their_verdict(launch, job, fault, level):
    outcome = launch(f"torchsan run --level {level} train.py --wrapper fsdp1 --fault {fault}")
    assert_stopped_at(fault, outcome, job, 2)
    assert [rank["reductions"][:BAD_STEP] for rank in job.ranks()] == [[5] * BAD_STEP] * 2


@wrappers
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_healthy_job_ends_with_the_same_weights(launch, job, wrapper, ranks):
    program = f"train.py --wrapper {wrapper} --ranks {ranks} --quirk scores"
    plain = launch(program)
    weights = [rank["weights"] for rank in job.ranks()]
    assert len(set(weights[0])) > 2
    for level in ("full", "watch"):
        checked = launch(f"torchsan run --level {level} {program}")
        assert (checked.status, checked.stdout, checked.findings) == (0, plain.stdout, [])
        assert checked.report["checked"]["rank"] == ranks
        assert checked.report["unseen"] == []
        assert [rank["reductions"] for rank in job.ranks()] == [[5] * STEPS] * ranks
        assert [rank["weights"] for rank in job.ranks()] == weights


@wrappers
@pytest.mark.slow
def test_buffers_that_a_collective_has_yet_to_fill_are_no_fault(launch, job, wrapper):
    program = f"torchsan run train.py --wrapper {wrapper} --quirk unwritten"
    assert launch(program).findings == []
    assert_stopped_at("backward", launch(f"{program} --fault backward"), job, 2)


@levels
@pytest.mark.slow
def test_gradients_that_the_program_reduces_itself(launch, job, level):
    outcome = launch(f"torchsan run --level {level} train.py --wrapper manual --fault backward")
    assert_stopped_at("backward", outcome, job, 2)


@levels
def test_a_fault_under_join(launch, job, level):
    outcome = launch(f"torchsan run --level {level} train.py --quirk join --fault backward")
    assert_stopped_at("backward", outcome, job, 2)


@pytest.mark.parametrize("quirk", ["join", "one-steps"])
@pytest.mark.slow
def test_ranks_that_step_unevenly_run_to_their_end(launch, job, quirk):
    launch(f"train.py --quirk {quirk}")
    weights = [rank["weights"] for rank in job.ranks()]
    outcome = launch(f"torchsan run --level watch train.py --quirk {quirk}")
    assert (outcome.status, outcome.findings) == (0, [])
    assert [rank["weights"] for rank in job.ranks()] == weights
    assert ("did not step with the others" in outcome.stderr) == (quirk == "one-steps")


def test_a_fault_on_the_last_step_names_its_rank(launch):
    outcome = launch("torchsan run --level watch train.py --fault forward --steps 3")
    [finding] = outcome.findings
    assert (outcome.status, finding["rank"], finding["step"]) == (66, 1, BAD_STEP)


@wrappers
def test_keep_going_gives_no_finding_on_the_ranks_that_a_nan_spread_to(launch, wrapper):
    outcome = launch(f"torchsan run --keep-going train.py --wrapper {wrapper} --fault backward")
    assert outcome.status == 66
    assert [(mark(f["location"]), f["rank"]) for f in outcome.alarms] == [("backward", 1)]


def test_a_code_that_is_ignored_stops_no_rank(launch):
    outcome = launch("torchsan run --ignore infinite-gradient train.py --fault backward")
    assert (outcome.status, outcome.alarms) == (0, [])


@levels
@pytest.mark.parametrize(
    ("quirk", "fault"),
    [("compressed", "backward"), ("deferred", "backward"), ("deferred", "index")],
)
@pytest.mark.slow
def test_a_fault_on_a_less_usual_path(launch, job, level, quirk, fault):
    outcome = launch(f"torchsan run --level {level} train.py --quirk {quirk} --fault {fault}")
    assert_stopped_at(fault, outcome, job, 2)


def test_a_compiled_model_is_replayed_on_every_rank(launch, job):
    outcome = launch("torchsan run --level watch train.py --quirk compiled --fault backward")
    assert_stopped_at("backward", outcome, job, 2)


@levels
@wrappers
@pytest.mark.slow
def test_a_step_that_the_scaler_skips_is_no_fault(launch, job, level, wrapper):
    outcome = launch(f"torchsan run --level {level} train.py --wrapper {wrapper} --quirk scaler")
    assert (outcome.status, outcome.findings, outcome.report["unseen"]) == (0, [], [])
    weights = job.ranks()[0]["weights"]
    assert weights[0] == weights[1] != weights[-1]


def test_a_sum_that_overflows_in_the_collective_is_one_finding(launch, job):
    outcome = launch("torchsan run train.py --wrapper manual --quirk huge")
    [finding] = outcome.findings
    assert (outcome.status, "came out of a collective" in finding["message"]) == (66, True)
    assert [len(set(rank["weights"])) for rank in job.ranks()] == [1, 1]
