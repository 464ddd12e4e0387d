"""Logs of distributed jobs. NCCL's lines are tested as text only."""

import pytest

LAUNCHER = """\
Traceback (most recent call last):
  File "/env/lib/python3.11/site-packages/torch/distributed/run.py", line 9, in run
    elastic_launch(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
Root Cause (first observed failure):
[0]:
  host      : a
  rank      : {rank} (local_rank: 0)
  exitcode  : {status} (pid: 7)
"""
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:5"


def timeout(rank, size=64, number=12, op="ALLREDUCE", group=0):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank % 4}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, NumelIn={size}, NumelOut={size}, "
        "Timeout(ms)=600000) ran for 600001 milliseconds before timing out.\n"
    ) + progress(rank, number, group)


def progress(rank, number, group=0):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID {group} PG GUID {group} Rank 0] Last "
        f"enqueued NCCL work: {number}, last completed NCCL work: 11.\n"
    )


def raised(rank, error, line=30):
    lines = ["Traceback (most recent call last):", f'  File "fit.py", line {line}, in <module>']
    return "".join(f"[rank{rank}]: {each}\n" for each in [*lines, "    main()", error])


def interleaved(*logs):
    return "".join(map("".join, zip(*(log.splitlines(True) for log in logs), strict=True)))


def test_the_odd_rank_among_a_thousand(explain):
    log = "".join(timeout(rank, 1 if rank == 517 else 64) for rank in range(1024))
    [finding] = explain(log + LAUNCHER.format(rank=3, status=-6)).findings
    assert (finding.code, finding.rank) == ("collective-mismatch", 517)
    assert "ranks 0-516, 518-1023 made `all_reduce` of 64 elements" in finding.message


@pytest.mark.parametrize(
    ("log", "rank", "words"),
    [
        (timeout(0) + progress(1, 11) + timeout(2), 1, "for rank 1"),
        (timeout(0) + timeout(1, 1, number=13), None, "until the timeout"),
        (timeout(0) + timeout(1, 1, group=2), None, "until the timeout"),
        (timeout(0, op="SEND") + timeout(1, op="RECV"), None, "until the timeout"),
        (raised(0, "OSError: retrying") + timeout(0) + timeout(1), None, "ranks 0, 1 waited"),
        (
            "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST, "
            "Timeout(ms)=1800000) ran for 1800400 milliseconds before timing out.",
            None,
            "rank 3 waited in `broadcast`",
        ),
    ],
    ids=["behind", "other numbers", "other groups", "a pair", "a caught error", "old"],
)
def test_a_timeout_that_proves_no_mismatch(explain, log, rank, words):
    [finding] = explain(log).findings
    assert (finding.code, finding.rank) == ("collective-timeout", rank)
    assert words in finding.message


@pytest.mark.parametrize(
    "log",
    [
        interleaved(raised(0, CLOSED, 41), raised(2, "KeyError: 'label'"))
        + LAUNCHER.format(rank=0, status=1),
        raised(2, "KeyError: 'label'") + timeout(0) + timeout(1),
        raised(2, "KeyError: 'label'") + timeout(0) + LAUNCHER.format(rank=0, status=-6),
    ],
    ids=["interleaved", "before timeouts", "the launcher blames another"],
)
def test_the_first_real_failure(explain, log):
    [finding] = explain(log).findings
    assert (finding.code, finding.rank, finding.location.line) == ("rank-failed", 2, 30)
    assert finding.message == "rank 2 failed first, with KeyError: 'label'"


@pytest.mark.parametrize(
    ("status", "words"), [(-9, "by SIGKILL"), (-11, "with SIGSEGV"), (1, "lacks its traceback")]
)
def test_a_rank_that_left_no_traceback(explain, status, words):
    [finding] = explain(raised(0, CLOSED) + LAUNCHER.format(rank=5, status=status)).findings
    assert (finding.code, finding.rank, finding.location) == ("rank-failed", 5, None)
    assert words in finding.message


def test_the_cause_is_on_another_node(explain):
    [finding] = explain(raised(0, CLOSED) + LAUNCHER.format(rank=0, status=1)).findings
    assert (finding.rank, "not here" in finding.message) == (None, True)


def test_a_fault_that_another_family_knows_stands_alone(explain):
    log = raised(1, "IndexError: Target 9 is out of bounds.") + timeout(0)
    [finding] = explain(log + LAUNCHER.format(rank=1, status=1)).findings
    assert finding.code == "label-out-of-range"


def test_the_traceback_of_a_gpu_error_is_not_trusted(explain):
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    [finding] = explain(raised(1, error) + LAUNCHER.format(rank=1, status=1)).findings
    assert (finding.rank, finding.location) == (1, None)
    assert finding.details["traceback_reliable"] is False


def test_one_process_that_raises_is_no_job(explain):
    assert explain(raised(0, "KeyError: 'label'")).findings == ()
