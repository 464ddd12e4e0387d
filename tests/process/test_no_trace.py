"""A healthy program gives the same with and without torchsan, however closely it looks."""

import inspect
import pickle
import sys
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import findings_of, python
from torch import nn
from torch.utils.data import DataLoader

import torchsan
from torchsan.core import patches

LEVELS = ("full", "watch")


def network():
    return nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 3))


def train(model, steps=3):
    optimizer = torch.optim.Adam(model.parameters())
    for ids in DataLoader(torch.randint(9, (4 * steps, 2)), batch_size=4):
        loss = F.cross_entropy(model(ids), ids[:, 0] % 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def traced():
    model = network().requires_grad_(False)
    with warnings.catch_warnings(record=True, action="always") as met:
        function = torch.jit.trace(lambda ids: model(ids)[ids[0] % 2], torch.randint(9, (4, 2)))
        module = torch.jit.trace(network().eval(), torch.randint(9, (4, 2)))
    graphs = function.graph, module.inlined_graph
    kinds = [[node.kind() for node in each.nodes()] for each in graphs]
    return kinds, function.code, torch.add(1, 2).item(), [str(each) for each in met]


def scripted():
    model = torch.jit.script(network())
    return train(model), train(torch.jit.trace(network(), torch.randint(9, (4, 2)))), model.code


def profiled():
    model = network()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        train(model)
        torch.ones(3)[torch.tensor([1])].tolist()
    return Counter(event.name for event in profiler.events())


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x.var(0, keepdim=True).nan_to_num())


def warned():
    weight = torch.ones(1, requires_grad=True)
    with warnings.catch_warnings(record=True, action="default") as met:
        torch.set_warn_always(True)
        for _ in range(2):
            float(weight)
            float(weight * 2)
            torch.frombuffer(b"1234", dtype=torch.uint8)
            torch.add(weight.detach(), 1, out=torch.zeros(3))
            Noisy(2, 2)(torch.ones(1, 2))
            torch.ones(2)[torch.tensor([0, 1], dtype=torch.uint8)]
            (weight * weight).sum().backward(create_graph=True)
        torch.set_warn_always(False)
    assert len(met) >= 6
    return [(each.filename, each.lineno, str(each.message)) for each in met]


def pickled():
    steps = [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.item, torch.Tensor.__float__]
    stored = pickle.dumps([*steps, torch.save, torch.frombuffer, torch.ones(1).tolist])
    assert b"torchsan" not in stored
    return [float(torch.tensor(step(torch.ones(())))) for step in pickle.loads(stored)[:4]]


def averaged():
    online, target = nn.Linear(2, 1), nn.Linear(2, 1)
    for _ in range(40):
        for new, old in zip(online.parameters(), target.parameters(), strict=True):
            old.data.mul_(0.995)
            torch.add(old.data, new.data, alpha=0.005, out=old.data)
    return target.bias.item()


def scaled_in_shards():
    import torch.distributed as dist
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = ShardedGradScaler(device="cpu", init_scale=2.0**20)
    try:
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    finally:
        dist.destroy_process_group()
    assert scaler.get_scale() < 2.0**20
    return loss.item(), scaler.get_scale()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "program", [traced, scripted, profiled, warned, pickled, averaged, scaled_in_shards]
)
def test_a_guard_changes_nothing(program, level, capsys):
    torch.manual_seed(0)
    plain = program()
    torch.manual_seed(0)
    with torchsan.guard(level) as run:
        checked = program()
    assert (checked, run.findings) == (plain, [])
    assert "bug in torchsan" not in capsys.readouterr().err


def test_a_bad_index_is_found_under_the_profiler_and_ops_are_seen_after_it():
    def program():
        with torch.profiler.profile(), pytest.raises(torchsan.SanitizerError):
            torch.ones(2)[torch.tensor([2])]
        print(torch.ones(1).neg().sqrt())

    findings = findings_of(program, keep_going=True)
    assert [each.code for each in findings] == ["index-out-of-range", "outside-domain"]


@pytest.mark.pristine
@pytest.mark.parametrize("level", LEVELS)
def test_every_patch_pickles_keeps_its_signature_and_is_undone(level, monkeypatch):
    made, patched = [], patches.patched

    def noted(owner, name, wrap):
        made.append((owner, name, inspect.getattr_static(owner, name), getattr(owner, name)))
        return patched(owner, name, wrap)

    with torchsan.guard(level):
        pass
    for module in list(sys.modules.values()):
        if module.__name__.startswith("torchsan.") and vars(module).get("patched") is patched:
            monkeypatch.setattr(module, "patched", noted)
    with torchsan.guard(level):
        for owner, name, _, original in made:
            patch = getattr(owner, name)
            assert pickle.loads(pickle.dumps(patch)) is patch
            assert patch.__doc__ == original.__doc__
            assert not inspect.isfunction(original) or (
                inspect.signature(patch) == inspect.signature(original)
            )
    first = {(owner, name): original for owner, name, original, _ in reversed(made)}
    assert len(first) > 10
    assert all(inspect.getattr_static(*place) is original for place, original in first.items())


PROCESS = """
import os, signal, time

print(signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1), os.listdir("/proc/self/fd"))
print(signal.signal(signal.SIGTERM, lambda *_: print("handled")))
signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
print(signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(signal.SIG_BLOCK, []))

os.register_at_fork(after_in_parent=lambda: print(len(os.listdir("/proc/self/task")), "thread"))
if os.fork() == 0:
    os._exit(0)
os.wait()

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGTERM)
os.kill(os.getpid(), signal.SIGUSR1)
time.sleep(1.2)
print(signal.sigwait([signal.SIGTERM]), signal.sigwait([signal.SIGUSR1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_signals_descriptors_and_forks_are_the_programs_own(run, tmp_path):
    outcome = run(PROCESS)
    assert (outcome.status, outcome.stdout) == (0, python(tmp_path, "program.py").stdout)


@pytest.mark.slow
def test_a_library_that_sets_the_default_action_is_not_taken_for_a_signal(run):
    outcome = run("import ctypes, time\nctypes.CDLL(None).signal(15, None)\ntime.sleep(1.2)")
    assert outcome.status == 0
