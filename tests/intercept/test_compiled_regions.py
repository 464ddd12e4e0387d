"""A fault inside torch.compile gets the finding that it gets outside, and nothing else changes."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import error_of, mark
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import torchsan
from torchsan.core.oplog import OpLog

LEVELS = ("watch", "full")
BACKENDS = ("aot_eager", pytest.param("inductor", marks=pytest.mark.slow))
INDUCTORS_OWN = "index out of bounds: 0 <="


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4), nn.Sequential(nn.Linear(4, 3))

    def forward(self, ids, labels, weight):
        x = self.words(ids)  # lookup
        x = x * weight.log()[:, None]  # log
        return F.cross_entropy(self.head(x), labels)  # loss


def step(model, ids=(1, 2), labels=(0, -100), weight=None):
    weight = torch.tensor(weight or [2.0] * len(ids))
    ids = torch.tensor(ids)  # ids
    loss = model(ids, torch.tensor(labels), weight)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.item()


def facts(finding):
    return finding.code, finding.details.get("value"), mark(finding.location)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("backend", BACKENDS)
def test_faults_get_their_lines_from_one_graph_which_outlives_the_guard(backend):
    model = torch.compile(Tagger(), backend=backend, fullgraph=True)
    for level in LEVELS:
        with torchsan.guard(level) as guard:
            step(model)
        assert not guard.findings
        finding = error_of(lambda: step(model, ids=(1, 12)), level=level)
        assert facts(finding) == ("index-out-of-range", 12, "lookup")
        assert (finding.module, finding.details["position"]) == ("words", [1])
        assert level == "watch" or mark(finding.origin) == "ids"
        finding = error_of(lambda: step(model, labels=(-1, 0)), level=level)
        assert facts(finding) == ("label-out-of-range", -1, "loss")
    step(model)
    with pytest.raises((IndexError, RuntimeError), match="index out of"):
        step(model, ids=(1, 12))
    with pytest.raises((IndexError, RuntimeError)) as caught, torchsan.guard(ignore=["index"]):
        step(model, ids=(1, 12))
    assert not isinstance(caught.value, torchsan.SanitizerError)
    with pytest.raises(torchsan.SanitizerError) as caught, torchsan.guard():
        step(model, ids=(1, 12))
    assert INDUCTORS_OWN not in str(caught.value)
    finding = error_of(lambda: step(model, weight=(-2.0, 1.0)))
    assert (finding.code, mark(finding.location)) == ("outside-domain", "log")
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_from_the_compiled_backward_pass_gets_its_forward_line(backend):
    point = nn.Parameter(torch.zeros(3))

    def distance(x):
        squared = (x * x).sum()
        return squared.sqrt() + 1  # root

    def train():
        torch.compile(distance, backend=backend)(point).backward()
        torch.optim.SGD([point], lr=0.1).step()

    finding = error_of(train)
    assert (finding.phase, mark(finding.location)) == ("backward", "root")


def test_each_module_that_shares_a_graph_is_named():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 1)

        def forward(self, ids):
            return ids + checkpoint(self.look_up, ids, use_reentrant=False).long()

        def look_up(self, ids):
            return self.table(ids)[:, 0] * 0 + 3  # table

    model = nn.Sequential(Block(), Block())
    for block in model:
        block.compile(backend="aot_eager")
    finding = error_of(lambda: model(torch.tensor([1, 2])))
    assert (finding.module, mark(finding.location)) == ("1.table", "table")


def test_a_mask_in_the_result_leaves_buffers_and_random_numbers_alone():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            return F.dropout(self.norm(x)).masked_fill(x > 0, -torch.inf)

    def run(guard):
        torch.manual_seed(0)
        model = torch.compile(Masked(), backend="aot_eager")
        with guard:
            results = [model(torch.randn(4, 3)).exp().sum().item() for _ in range(2)]
        return results, model.norm.running_mean.tolist(), torch.rand(()).item()

    guard = torchsan.guard()
    assert run(guard) == run(contextlib.nullcontext())
    assert not guard.findings


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_the_accelerators_path_raises_at_the_update(level, monkeypatch):
    monkeypatch.setattr(OpLog, "defer_on_cpu", True)
    model = torch.compile(Tagger(), fullgraph=True)
    before = copy.deepcopy(model.state_dict())
    finding = error_of(lambda: step(model, ids=(1, 10**9)), level=level)
    assert facts(finding) == ("index-out-of-range", 10**9, "lookup")
    finding = error_of(lambda: step(model, labels=(10**9, 0)), level=level)
    assert facts(finding) == ("label-out-of-range", 10**9, "loss")
    assert mark(error_of(lambda: step(model, weight=(-2.0, 1.0)), level=level).location) == "log"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def many(x, i):
    return (
        x[i[0]],  # 0
        x[i[1], i[1]],  # 1
        x.gather(0, i[2][:, None].expand(2, 6)),  # 2
        x.index_select(1, i[3]),  # 3
        x.index_add(0, i[4], x[:2]),  # 4
        x.scatter(1, i[5][None], 1.0),  # 5
        x.scatter_reduce(0, i[6][None], x[:1, :2], "sum"),  # 6
        x.index_put((i[7],), x[0], accumulate=True),  # 7
        F.embedding_bag(i[8][None], x),  # 8
        x.take(i[9] * 9),  # 9
        x.roll(1, 0)[-i[0] - 1],
    )


@pytest.mark.slow
def test_each_kind_of_indexing_with_dynamic_sizes():
    def run(function, rows, bad=None):
        x = torch.arange(rows * 6.0).view(rows, 6).requires_grad_()
        i = torch.tensor([[0, 1]] * 10)
        if bad is not None:
            i[bad, 1] = 8
        torch._dynamo.mark_dynamic(x, 0)
        results = function(x, i)
        return results, torch.autograd.grad(sum(each.sum() for each in results), x)

    compiled = torch.compile(many, fullgraph=True)
    for rows in (4, 7):
        with torchsan.guard():
            torch.testing.assert_close(run(compiled, rows), run(many, rows))
        for bad in range(10):
            expected = error_of(lambda: run(many, rows, bad))  # noqa: B023
            with pytest.raises(torchsan.SanitizerError) as caught, torchsan.guard("watch"):
                run(compiled, rows, bad)
            finding = caught.value.finding
            assert (finding.message, mark(finding.location)) == (expected.message, str(bad))
            assert str(caught.value) == "index out of bounds"
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_cached_graphs_are_kept_apart_and_the_users_pass_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torchinductor_test"))
    calls = []

    class Counting(CustomGraphPass):
        def __call__(self, graph):
            calls.append(graph)

        def uuid(self):
            return "counting"

    def look_up(table, ids):
        return table[ids] * 2  # cached

    def run(ids):
        torch.compiler.reset()
        compiled = torch.compile(look_up, options={"post_grad_custom_pre_pass": Counting()})
        return compiled(torch.ones(3), torch.tensor(ids))

    for _ in range(2):
        assert facts(error_of(lambda: run([1, 3]))) == ("index-out-of-range", 3, "cached")
        with pytest.raises(RuntimeError, match=INDUCTORS_OWN):
            run([1, 3])
        assert len(calls) == 2
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


def test_an_index_that_the_graph_itself_moves_on_keeps_its_value():
    cache, position = torch.zeros(3), torch.zeros(1, dtype=torch.long)

    @torch.compile(fullgraph=True)
    def decode(x):
        cache[position] = x  # write
        position.add_(1)

    finding = error_of(lambda: [decode(torch.ones(1)) for _ in range(4)])
    assert facts(finding) == ("index-out-of-range", 3, "write")


@pytest.mark.slow
def test_a_sequence_longer_than_its_position_table():
    positions = nn.Embedding(4, 2)

    @torch.compile
    def add_positions(x):
        print(end="")
        return x + positions(torch.arange(len(x)))  # positions

    finding = error_of(lambda: [add_positions(torch.ones(length, 2)) for length in (3, 4, 5)])
    assert facts(finding) == ("index-out-of-range", 4, "positions")
    assert finding.location.function == "add_positions"


@pytest.mark.pristine
def test_compiling_again_after_a_guard_gives_the_same_gradient():
    def gradient():
        torch.compiler.reset()
        scores = torch.ones(2, 3, requires_grad=True)
        loss = torch.compile(
            lambda x: F.cross_entropy(x, torch.tensor([0, 2])), backend="aot_eager"
        )
        return torch.autograd.grad(loss(scores), scores)[0]

    torch.ops.aten.cross_entropy_loss.default._dispatch_cache.clear()
    with torchsan.guard():
        inside = gradient()
    assert torch.equal(gradient(), inside)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_training_with_a_compiled_optimizer_is_the_same(level):
    def train(guard):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = torch.compile(Tagger(), mode="reduce-overhead")
        optimizer = torch.optim.Adam(model.parameters())
        update = torch.compile(optimizer.step)
        with guard:
            for ids in torch.randint(10, (3, 20)):
                optimizer.zero_grad()
                model(ids, ids % 3, torch.rand(20) + 1).backward()
                update()
        weights = [each.tolist() for each in model.parameters()]
        return weights, counters["stats"]["unique_graphs"], len(counters["graph_break"])

    guard = torchsan.guard(level)
    assert train(guard) == train(contextlib.nullcontext())
    assert not guard.findings


@pytest.mark.slow
def test_a_graph_that_ddp_splits(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = Tagger()
        model.head = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 3))
        model = torch.compile(nn.parallel.DistributedDataParallel(model))
        with torchsan.guard():
            step(model)
        assert counters["aot_autograd"]["total"] > 1
        with pytest.raises(torchsan.SanitizerError, match=r"^index out of bounds\n") as caught:  # noqa: SIM117
            with torchsan.guard():
                step(model, ids=(1, 12))
        assert facts(caught.value.finding) == ("index-out-of-range", 12, "lookup")
    finally:
        torch.distributed.destroy_process_group()
