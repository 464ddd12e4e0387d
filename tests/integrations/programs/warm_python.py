"""Forks a Python that has imported torch for each line of input, which saves seconds each time."""

import json
import os
import runpy
import signal
import sys

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401

MOST_SECONDS = 90

for line in sys.stdin:
    folder, arguments = json.loads(line)
    if pid := os.fork():
        signal.signal(signal.SIGALRM, lambda *_, group=pid: os.killpg(group, signal.SIGKILL))
        signal.alarm(MOST_SECONDS)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        signal.alarm(0)
        continue
    os.setsid()
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = arguments
    status = 0
    try:
        if arguments[0] == "torchsan":
            runpy.run_module("torchsan", run_name="__main__")
        else:
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ending:
        status = int(ending.code or 0)
    sys.stdout.flush()
    os._exit(status)
