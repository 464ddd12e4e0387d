"""Jobs that run to their end: replicas that drift, ranks that read alike, and their look-alikes."""

import pytest
from support import mark, sampled

LOOP = """
def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

def average(tensors):
    for each in tensors:
        dist.all_reduce(each)
        each /= dist.get_world_size()

def train(call, parameters, seed=rank, lr=0.1, steps=10, before=None, after=None):
    parameters, draws = list(parameters), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(parameters, lr=lr)
    for step in range(steps):
        optimizer.zero_grad()
        x = torch.randn(8, 3, generator=draws)
        loss = (call(x) - x[:, :1]).square().mean()  # forward
        loss.backward()  # backward
        if before:
            before(step)
        optimizer.step()  # update
        if after:
            after(step)

def averaging(model):
    return lambda step: average([each.grad for each in model.parameters()])

model = DDP(net())
"""

DRIFTS = {
    "other seeds": (
        "torch.manual_seed(rank); own = net(); train(own, own.parameters(), before=averaging(own))",
        ("0.weight", 0, None, "from the start"),
    ),
    "other rates": (
        "train(model, model.parameters(), lr=0.1 + rank / 10)",
        ("0.weight", 1, 0, "the update differs"),
    ),
    "a late write on one rank": (
        "def write(step):\n    model.module[2].bias.data += step == 5 and rank == 0\n"
        "train(model, model.parameters(), after=write)",
        ("2.bias", 6, 5, "writes the weights"),
    ),
    "the module inside": (
        "train(model.module, model.parameters())",
        ("0.weight", 1, 0, "was not called"),
    ),
    "always no_sync": (
        "with model.no_sync():\n    train(model, model.parameters())",
        ("0.weight", 1, 0, "under `no_sync`"),
    ),
    "a head beside the wrapper": (
        "head = nn.Linear(1, 1)\n"
        "train(lambda x: head(model(x)), [*model.parameters(), *head.parameters()])",
        ("weight", 1, 0, "DDP does not"),
    ),
}


@pytest.mark.parametrize(
    ("name", "level"), sampled([(name, level) for name in DRIFTS for level in ("full", "watch")], 2)
)
def test_drift_gives_the_parameter_the_step_and_the_cause(ranks, name, level):
    source, (parameter, step, agreed, cause) = DRIFTS[name]
    outcome = ranks(f"{LOOP}{source}\ndist.barrier()", options=f"--level {level}")
    [finding] = outcome.findings
    assert (outcome.status, finding["code"], finding["severity"]) == (0, "replica-drift", "warning")
    assert (finding["details"]["parameters"], finding["step"]) == ([parameter], step)
    assert (finding["details"]["agreed_step"], mark(finding["location"])) == (agreed, "update")
    assert any(cause in remark["text"] for remark in finding["remarks"])


DUPLICATES = {
    "DDP": ("train(model, model.parameters(), seed=0)", "forward"),
    "by hand": (
        "own = net(); train(own, own.parameters(), seed=0, before=averaging(own))",
        "backward",
    ),
    "FSDP2": (
        "from torch.distributed.fsdp import fully_shard\n"
        "own = fully_shard(net()); train(own, own.parameters(), seed=0)",
        "backward",
    ),
}


@pytest.mark.parametrize("name", sampled(DUPLICATES, 1))
def test_ranks_that_draw_the_same_batches(ranks, name):
    source, line = DUPLICATES[name]
    outcome = ranks(f"{LOOP}{source}\ndist.barrier()", options="--level watch")
    [finding] = outcome.findings
    assert (outcome.status, finding["code"]) == (0, "duplicate-batches")
    assert mark(finding["location"]) == line


LOOK_ALIKES = {
    "local SGD by hand": """
def now_and_then(step):
    if step == 25:
        average([each.data for each in model.parameters()])
with model.no_sync():
    train(model, model.parameters(), steps=40, after=now_and_then)
""",
    "each rank takes its part of one batch": """
train(lambda x: model(x[rank::2]).repeat(2, 1), model.parameters(), seed=0)
""",
    "one graph for all, and other nodes in each loss": """
graph = torch.randn(16, 3)
train(lambda x: model(graph)[rank::2], model.parameters())
""",
    "the same inputs, and other targets": """
train(lambda x: model(x) + rank, model.parameters(), seed=0)
""",
    "shards of a layer": """
from torch.distributed.nn.functional import all_reduce
torch.manual_seed(rank)
own = net()
train(lambda x: all_reduce(own(x)), own.parameters(), seed=0)
""",
    "PyTorch's tensor parallelism": """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
own = parallel.parallelize_module(net(), init_device_mesh("cpu", (2,)), plan)
train(own, own.parameters(), seed=0)
""",
    "a pipeline of two equal stages": """
stage = nn.Linear(3, 3)
optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
for x in torch.randn(10, 8, 3):
    optimizer.zero_grad()
    if rank == 0:
        dist.send((y := stage(x)).detach(), 1)
        dist.recv(x, 1)
        y.backward(x)
    else:
        dist.recv(x := torch.empty(8, 3), 0)
        stage(x.requires_grad_()).square().mean().backward()
        dist.send(x.grad, 0)
    dist.all_reduce(torch.ones(1))
    optimizer.step()
""",
    "a head that each rank shards": """
from torch.distributed.nn.functional import all_gather
head = nn.Linear(1, 1)
call = lambda x: head(torch.cat(all_gather(model(x))))[rank::2]
train(call, [*model.parameters(), *head.parameters()])
""",
    "optimizer state in shards": """
from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
torch.optim.SGD, plain = lambda parameters, lr: Zero(parameters, plain, lr=lr), torch.optim.SGD
train(model, model.parameters())
""",
    "a probe that one rank trains in between": """
def probe(step):
    if rank == 0:
        own = net()
        train(own, own.parameters(), steps=1)
train(model, model.parameters(), after=probe)
""",
    "two models on the same data, which share only a metric": """
own = net()
train(own, own.parameters(), seed=0, after=lambda step: dist.all_reduce(torch.ones(1)))
""",
}


@pytest.mark.parametrize("name", sampled(LOOK_ALIKES, 2))
def test_look_alikes_stay_silent(ranks, name):
    outcome = ranks(f"{LOOP}{LOOK_ALIKES[name]}dist.barrier()", options="--level watch")
    assert (outcome.status, outcome.alarms, outcome.report["unseen"]) == (0, [], []), outcome.stderr


def test_unused_parameters_are_named_with_their_branch(ranks):
    outcome = ranks(
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.frozen = nn.Linear(3, 3).requires_grad_(False)
                self.body = nn.Linear(3, 3)
                self.heads = nn.ModuleList([nn.Linear(3, 3)])

            def forward(self, x, extra):
                if extra:  # branch
                    x = self.heads[0](x)
                return self.body(self.frozen(x))

        model = DDP(Net())
        for step in range(4):
            model(torch.randn(2, 3), step < 2 or rank == 0).sum().backward()  # culprit
        """,
        options="--level watch",
    )
    [finding] = outcome.findings
    assert (outcome.status, finding["code"], finding["rank"]) == (66, "unused-parameters", 1)
    assert finding["details"]["parameters"] == ["heads.0.weight", "heads.0.bias"]
    assert mark(finding["location"]) == "culprit"
    assert mark(finding["remarks"][0]["place"]) == "branch"
