"""`launch.py FILE RANKS [FIRST COUNT]` runs FILE as ranks of a job, like torchrun but by forking."""

import os
import runpy
import socket
import sys
from pathlib import Path

import torch.multiprocessing as mp


def rank(number, file, first):
    os.environ["RANK"] = str(first + number)
    Path(f"rank{first + number}.json").write_text(f'{{"pid": {os.getpid()}}}')
    # The globals are kept, as `mp.spawn`'s are: freeing DDP beside gloo's threads can deadlock.
    rank.kept = runpy.run_path(file, run_name="__main__")


if __name__ == "__main__":
    file, size, *node = sys.argv[1:]
    first, count = map(int, node or (0, size))
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.setdefault("MASTER_PORT", str(free.getsockname()[1]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE=size, GLOO_SOCKET_IFNAME=loopback)
    mp.start_processes(rank, (file, first), count, start_method="fork")
