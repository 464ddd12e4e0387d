"""A small data-parallel job. Its last rank may get one bad batch."""

import argparse
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

BATCH = 4
GROUPS = []
"""PyTorch can deadlock if DDP's reducer frees a gloo group whose threads are still tidying up."""


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.gain = nn.Parameter(torch.ones(8))
        self.head = nn.Linear(8, 1)

    def forward(self, ids, price, spread):
        features = self.table(ids)  # index
        features = features * price.log()  # forward
        # Only the gradient of the first gain is touched, and under FSDP rank 0 holds that.
        noise = (self.gain[:1] * spread).sqrt()  # backward
        return self.head(features * self.gain + noise)


def batches(options, rank):
    steps = options.steps + (2 * rank if options.quirk == "join" else 0)
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(10, (steps * BATCH,), generator=generator)
    price, spread = torch.rand(2, steps * BATCH, 1, generator=generator) + 1
    if rank == options.ranks - 1 and options.fault:
        column, value = {"index": (ids, 10), "forward": (price, -1), "backward": (spread, 0)}[
            options.fault
        ]
        column[options.bad_step * BATCH + 1] = value
    return DataLoader(TensorDataset(ids, price, spread), BATCH)


def wrap(model, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.table)
        fully_shard(model)
    if wrapper == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    return model


def digest(parameters):
    shards = [p.to_local() if hasattr(p, "to_local") else p for p in parameters]
    return hashlib.sha256(b"".join(s.detach().numpy().tobytes() for s in shards)).hexdigest()


def log_scores(rank):
    """Values that are non-finite on purpose cross the ranks, and are dealt with on another."""
    scores = torch.tensor([1.0, -torch.inf, torch.nan if rank else 2.0])
    gathered = [torch.empty(3) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, scores)
    best = torch.tensor(torch.inf)
    dist.all_reduce(best, dist.ReduceOp.MIN)
    if rank == 0:
        print((torch.stack(gathered) * 2).exp().nanmean().item(), (best / 2).item())


def count_reductions():
    """Lists the size of each all-reduce that goes past the program's own process group."""
    sizes, reduce = [], dist.ProcessGroupGloo.allreduce

    def counted(group, values, *args):
        sizes.append(values.numel())
        return reduce(group, values, *args)

    dist.ProcessGroupGloo.allreduce = counted
    return sizes


def train(rank, options):
    store = f"file://{Path('store').absolute()}" if "MASTER_PORT" not in os.environ else None
    dist.init_process_group("gloo", store, rank=rank, world_size=options.ranks)
    GROUPS.append(dist.group.WORLD)
    torch.manual_seed(0)
    plain = Model()
    model = wrap(plain, options.wrapper)
    shards = list(model.parameters())
    optimizer = torch.optim.Adam(shards, lr=0.01)
    # It starts so high that the first step overflows.
    scaler = torch.amp.GradScaler("cpu", 2.0**127, 2.0, 2.0**-40, enabled=options.quirk == "scaler")
    if options.quirk == "compressed":
        model.register_comm_hook(None, fp16_compress_hook)
    elif options.quirk == "compiled":
        model = torch.compile(model, backend="aot_eager")
    weights = [digest(shards)]
    state = Path(f"rank{rank}.json")
    state.write_text(json.dumps({"pid": os.getpid()}))
    reductions = count_reductions()
    try:
        with model.join() if options.quirk == "join" else contextlib.nullcontext():
            for batch in batches(options, rank):
                optimizer.zero_grad()
                scaler.scale(model(*batch).square().sum().mul(10)).backward()
                if options.quirk == "huge":
                    shards[0].grad.fill_(3e38)
                if options.wrapper == "manual":
                    for parameter in shards:
                        dist.all_reduce(parameter.grad)
                        parameter.grad /= options.ranks
                if options.quirk == "scores":
                    log_scores(rank)
                if options.quirk != "one-steps" or rank == 0:
                    scaler.step(optimizer)
                    scaler.update()
                weights.append(digest(shards))
    finally:
        weights.append(digest(shards))
        state.write_text(
            json.dumps({"pid": os.getpid(), "weights": weights, "reductions": reductions})
        )
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--wrapper", default="ddp")
    parser.add_argument("--fault")
    parser.add_argument("--quirk")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--bad-step", type=int, default=2)
    parser.add_argument("--start", default="fork")
    options = parser.parse_args()
    if options.quirk == "deferred":  # The path that an accelerator takes.
        from torchsan.core.oplog import OpLog

        OpLog.defer_on_cpu = True
    if options.quirk in ("one-steps", "huge"):  # A rank waits in vain, for as long as it may.
        from torchsan.checks.distributed import job

        job.PATIENCE = timedelta(seconds=3)
    # This fills `torch.empty` with NaN, which it otherwise holds only by chance.
    if options.quirk == "unwritten":
        torch.use_deterministic_algorithms(True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), options)
    elif options.start == "subprocess":  # As Lightning does it.
        for rank in range(1, options.ranks):
            subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": str(rank)})
        train(0, options)
    else:
        ranks = mp.start_processes(train, (options,), options.ranks, False, False, options.start)
        while not ranks.join(grace_period=60):  # So that no rank is stopped from outside.
            pass


if __name__ == "__main__":
    main()
