"""Jobs of real processes over gloo, which hang, abort or only wait."""

import json
import os
import socket
import subprocess
import sys

import pytest
from jobs import PRELUDE
from support import mark, sampled

LEVELS = ("full", "watch")
slow = pytest.mark.slow

TRAINING = """
def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(torch.randn(4 * batches, 3) + rank, 4):
        loss = model(batch).square().mean()  # forward
        loss.backward()  # backward
        optimizer.step()
"""

HANGS = {
    "a collective under a condition": (
        """
dist.barrier()  # agreed
if rank == 2:
    dist.all_reduce(torch.ones(2))  # culprit
dist.barrier()  # origin
""",
        4,
        "collective-mismatch",
        "rank 2 waits in `all_reduce` while ranks 0, 1, 3 wait in `barrier`",
    ),
    "uneven batch counts": (
        TRAINING.replace("# backward", "# origin")
        + "train(DDP(nn.Linear(3, 1)), 3 + rank)\ndist.broadcast(torch.ones(1), 0)  # culprit",
        2,
        "collective-mismatch",
        "rank 0 waits in `broadcast` while rank 1 waits in DDP's `all_reduce` of the gradients",
    ),
    "sizes that abort gloo": (
        "dist.all_gather([torch.ones(3 + rank)] * 2, torch.ones(3 + rank))  # culprit",
        2,
        "collective-mismatch",
        "rank 0 calls `all_gather` with float32 (3,), and rank 1 with float32 (4,)",
    ),
    "dtypes": (
        "dist.all_reduce(torch.ones(8, dtype=torch.float64 if rank else torch.float32))  # culprit",
        2,
        "collective-mismatch",
        "rank 0 calls `all_reduce` with float32 (8,), and rank 1 with float64 (8,)",
    ),
    "roots": (
        "dist.broadcast(torch.ones(2), rank)  # culprit",
        2,
        "collective-mismatch",
        "rank 0 calls `broadcast` with rank 0 as its root, and rank 1 with rank 1",
    ),
    "a subgroup, and a call that waits later": (
        """
odd = dist.new_group([1, 3])
if rank == 1:
    work = dist.all_reduce(torch.ones(2), group=odd, async_op=True)  # culprit
    work.wait()
elif rank == 3:
    dist.barrier(odd)  # origin
dist.barrier()
""",
        4,
        "collective-mismatch",
        "rank 1 waits in `all_reduce` while rank 3 waits in `barrier`",
    ),
    "FSDP2": (
        "from torch.distributed.fsdp import fully_shard\n"
        + TRAINING.replace("# forward", "# origin")
        + "train(fully_shard(nn.Linear(3, 2)), 2 + rank)\ndist.all_reduce(torch.ones(1))  # culprit",
        2,
        "collective-mismatch",
        "rank 0 waits in `all_reduce` while rank 1 waits in FSDP's `all_gather`",
    ),
    "FSDP1": (
        "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
        + TRAINING.replace("# forward", "# origin")
        + "train(FSDP(nn.Linear(3, 2), device_id=torch.device('cpu')), 2 + rank)\n"
        + "dist.all_reduce(torch.ones(1))  # culprit",
        2,
        "collective-mismatch",
        "rank 0 waits in `all_reduce` while rank 1 waits in FSDP's `all_gather`",
    ),
    "a rank that has returned": (
        TRAINING.replace("# backward", "# culprit") + "train(DDP(nn.Linear(3, 1)), 3 + rank)",
        2,
        "rank-ended",
        "rank 1 waits in DDP's `all_reduce` of the gradients for rank 0, which has ended",
    ),
    "a rank that has left the group and lives on": (
        """
kept = dist.group.WORLD
if rank == 1:
    dist.destroy_process_group()  # origin
    time.sleep(200)
dist.barrier()  # culprit
""",
        2,
        "rank-ended",
        "rank 0 waits in `barrier` for rank 1, which has ended",
    ),
    "a group that one rank makes": (
        "if rank == 0:\n    dist.new_group([0, 1])  # culprit\ndist.barrier()  # origin",
        2,
        "deadlock",
        "ranks 0, 1 wait for each other",
    ),
    "a group that one rank leaves out": (
        "if rank == 0:\n    dist.new_group([1])  # culprit\ndist.new_group([0, 1])  # origin",
        2,
        "collective-mismatch",
        "rank 0 calls `new_group` of rank 1, and rank 1 `new_group` of ranks 0, 1",
    ),
    "receives in a ring": (
        "dist.recv(torch.ones(1), (rank + 1) % 3)  # culprit",
        3,
        "deadlock",
        "ranks 0-2 wait for each other",
    ),
    "DDP's backward pass against another group": (
        TRAINING.replace("# backward", "# origin")
        + "second = dist.new_group()\ntrain(DDP(nn.Linear(3, 1)), 3 + rank)\n"
        + "dist.all_reduce(torch.ones(1), group=second)  # culprit",
        2,
        "deadlock",
        "ranks 0, 1 wait for each other",
    ),
    "groups in different orders": (
        """
second = dist.new_group()
if rank == 0:
    dist.all_reduce(torch.ones(1))  # culprit
dist.barrier(second)  # origin
""",
        2,
        "deadlock",
        "ranks 0, 1 wait for each other",
    ),
}


@pytest.mark.parametrize(
    ("name", "level"), sampled([(name, level) for name in HANGS for level in LEVELS], 4)
)
def test_a_hang_gives_one_finding_and_ends_the_job(ranks, name, level):
    source, count, code, message = HANGS[name]
    outcome = ranks(source, count, f"--level {level}")
    assert outcome.status == 66, outcome.stderr
    [finding] = outcome.findings
    assert (finding["code"], finding["count"]) == (code, 1)
    assert finding["message"].startswith(message)
    assert mark(finding["location"]) == "culprit"
    if "# origin" in source:
        assert mark(finding["origin"]) == "origin"
    if "# agreed" in source:
        assert mark(finding["details"]["agreed"][-1]) == "agreed"
    assert outcome.stderr.count("error[") == 1


def test_a_killed_rank_is_named(ranks):
    outcome = ranks(
        """
        dist.barrier()  # origin
        if rank == 2:
            while not all(os.path.exists(f"sent{each}") for each in (0, 1, 3)):
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        work = dist.all_reduce(torch.ones(1), async_op=True)  # culprit
        open(f"sent{rank}", "w").close()
        work.wait()
        """,
        4,
    )
    [finding] = outcome.findings
    assert (outcome.status, finding["code"]) == (66, "rank-ended")
    assert "for rank 2, which has died" in finding["message"]
    assert (mark(finding["location"]), mark(finding["origin"])) == ("culprit", "origin")
    assert "SIGKILL" in finding["details"]["ranks"][1]["doing"]


UNTIL_NOTED = """
import glob, json
def until_noted():
    reports = json.loads(os.environ["_TORCHSAN_PARENT"])["spool"] + "/*.json"
    while not any("long-wait" in open(file).read() for file in glob.glob(reports)):
        time.sleep(0.2)  # slow
"""


@pytest.mark.slow
def test_a_stopped_rank_that_resumes(ranks):
    source = """
pids = [None] * 3
dist.all_gather_object(pids, os.getpid())
if rank == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
elif rank == 2:
    until_noted()
    os.kill(pids[1], signal.SIGCONT)
total = torch.ones(1)
dist.all_reduce(total)  # waits
assert total == 3
"""
    outcome = ranks(UNTIL_NOTED + source, 3, hang_timeout=1)
    [note] = outcome.findings
    assert (outcome.status, note["severity"], mark(note["location"])) == (0, "note", "waits")
    parties = {party["name"]: party for party in note["details"]["ranks"]}
    assert parties["rank 1"]["doing"].startswith("no answer")
    assert parties["rank 2"]["doing"] == "not there yet"
    assert outcome.report["unseen"] == []


@slow
def test_a_rank_that_raises_is_left_to_its_traceback(ranks):
    outcome = ranks("assert rank == 0, 'no data'\ndist.barrier()")
    assert (outcome.status, outcome.findings) == (1, [])


@slow
def test_an_ignored_hang_runs_into_the_programs_own_timeout(ranks):
    source = """
        from datetime import timedelta
        short = dist.new_group(timeout=timedelta(seconds=20))
        try:
            dist.broadcast(torch.ones(1), rank, short)  # torchsan: ignore[collective-mismatch]
        except RuntimeError:
            pass
        """
    outcome = ranks(source)
    assert (outcome.status, outcome.findings) == (0, [])


@slow
def test_waits_that_look_like_hangs(ranks):
    outcome = ranks(
        """
        import threading
        second, one = dist.new_group(), torch.ones(1)
        # Two groups in different orders, with a pause while the first call is open.
        first, then = (None, second) if rank else (second, None)
        works = [dist.all_reduce(torch.ones(2), group=first, async_op=True)]
        time.sleep(6)
        works.append(dist.all_reduce(torch.ones(2), group=then, async_op=True))
        [work.wait() for work in works]
        # A pipeline whose first stage is slow, with shapes that differ in form alone.
        if rank == 0:
            time.sleep(6)
        else:
            dist.recv(torch.ones(6), rank - 1)
        if rank < 2:
            dist.send(torch.ones(2, 3), rank + 1)
        # Receives that are open while each rank is slow inside torch, all under one line.
        from functools import partial
        slow = iter(DataLoader([6], None, collate_fn=time.sleep))
        receive = partial(dist.irecv, torch.ones(1), (rank - 1) % 3)
        works = [step() for step in (receive, partial(next, slow))]
        dist.send(one, (rank + 1) % 3)
        works[0].wait()
        # A call that one rank's backend refuses.
        if rank == 0:
            try:
                dist.all_gather([torch.ones(2)], one)
            except (RuntimeError, ValueError):
                pass
        # A thread of each rank is late for the group that the others wait in.
        def late(group, seconds):
            time.sleep(seconds)
            dist.barrier(group)
        thread = threading.Thread(target=late, args=(then, 6))
        thread.start()
        late(first, 0)
        thread.join()
        dist.all_reduce(one)
        if rank:
            time.sleep(6)  # Rank 0 has ended, and the store with it.
        """,
        3,
        ignore=["shape"],
    )
    assert (outcome.status, outcome.findings, outcome.report["unseen"]) == (0, [], []), (
        outcome.stderr
    )
    assert outcome.stderr.count("\n") == 1


@slow
def test_the_job_goes_on_without_its_store(ranks):
    outcome = ranks(
        """
        rest = dist.new_group([1, 2])
        dist.barrier()
        if rank:
            time.sleep(15 * (rank - 1))
            dist.barrier(rest)
        """,
        3,
    )
    assert (outcome.status, outcome.findings) == (0, [])
    assert "lost its connection to the job's store" in outcome.stderr


def two_nodes(job, source, ranks_each):
    """Each is a torchrun under a torchsan of its own. Gives their statuses and findings."""
    job.write(PRELUDE + source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node {ranks_each} --master-port {port} "
        "--master-addr 127.0.0.1 --local-addr 127.0.0.1"
    )
    nodes = [
        subprocess.Popen(
            f"{sys.executable} -m torchsan run --report node{node}.json "
            f"{sys.executable} {torchrun} --node-rank {node} program.py".split(),
            cwd=job.folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )
        for node in (0, 1)
    ]
    statuses = [node.wait(600) for node in nodes]
    reports = [json.loads((job.folder / f"node{node}.json").read_text()) for node in (0, 1)]
    return statuses, [report["findings"] for report in reports]


@slow
def test_two_nodes_end_with_the_same_finding(job):
    source, _, code, message = HANGS["a collective under a condition"]
    statuses, findings = two_nodes(job, source, 2)
    assert statuses == [66, 66]
    assert [(each["code"], each["message"]) for [each] in findings] == [(code, message)] * 2


@slow
def test_a_rank_that_gloo_aborts_on_another_node(job):
    statuses, findings = two_nodes(
        job, "dist.broadcast(torch.ones(4 - rank), 0)\ndist.barrier()", 1
    )
    [finding] = findings[0]
    assert (statuses[0], finding["code"]) == (66, "collective-mismatch")
    assert "float32 (4,), and rank 1 with float32 (3,)" in finding["message"]
