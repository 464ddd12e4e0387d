"""`preflight` finds every bad batch and row, raises no false alarm, and leaves no trace."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import mark
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import torchsan

VOCABULARY, POSITIONS = 20, 8


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 8)
        self.table = nn.Embedding(POSITIONS, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, ids, labels=None):
        x = self.words(ids)  # words
        x = x + self.table(torch.arange(ids.size(1)))  # positions
        logits = self.head(self.layer(x))
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())  # loss


def corpus(count=24, length=6):
    ids = torch.randint(1, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(0))
    return ids, ids.clone()


def loader_of(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=4, **options)


def places(finding):
    return [(each["batch"], each["rows"]) for each in finding.details["batches"]]


def samples(finding):
    return sorted(n for each in finding.details["batches"] for n in each["samples"])


def test_every_bad_batch_and_row_is_listed_under_its_cause(capfd):
    ids, labels = corpus()
    ids[5, 2], ids[7, 0], ids[22, 5] = 20, 31, 20
    labels[6, 1], labels[12] = 25, -1
    words, loss = torchsan.preflight(Tagger(), loader_of(ids, labels))
    assert (words.code, words.module, mark(words.location)) == (
        "index-out-of-range",
        "words",
        "words",
    )
    assert (words.details["value"], words.details["bound"]) == (20, 20)
    assert places(words) == [(1, [1, 3]), (5, [2])]
    assert (loss.code, mark(loss.location)) == ("label-out-of-range", "loss")
    assert places(loss) == [(1, [2]), (3, [0])]
    shown = capfd.readouterr()
    assert shown.out == ""
    assert shown.err.count("error[") == 2
    assert "batch 1, rows 1, 3 (samples 5, 7 of the data set)" in shown.err
    assert shown.err.endswith("torchsan: 2 errors; preflight checked 6 batches\n")


def test_a_token_that_is_also_a_label_is_one_cause():
    ids, _ = corpus()
    ids[9, 3] = 20
    (finding,) = torchsan.preflight(Tagger(), loader_of(ids, ids))
    assert places(finding) == [(2, [1])]


def test_more_rows_than_a_finding_of_a_run_lists():
    ids, labels = corpus(50)
    labels[::2] = 99
    (finding,) = torchsan.preflight(Tagger(), [(ids, labels)])
    assert finding.details["rows"] == list(range(0, 50, 2))


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_long_row_of_a_padded_batch_is_named(side):
    texts = [torch.arange(1, 1 + length) for length in (3, 5, 4, 8, 2, 8, 11, 9)]
    loader = DataLoader(
        texts, 4, collate_fn=lambda rows: pad_sequence(rows, batch_first=True, padding_side=side)
    )
    (finding,) = torchsan.preflight(Tagger(), loader)
    assert (mark(finding.location), places(finding)) == ("positions", [(1, [2, 3])])
    assert "position table" in finding.hint


def test_a_sequence_longer_than_a_sliced_table_is_a_finding_too():
    texts = [torch.arange(1.0, 1 + length) for length in (3, 9, 4, 8, 2, 11)]
    loader = DataLoader(texts, 2, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    encoding = torch.ones(POSITIONS)
    (finding,) = torchsan.preflight(lambda x: x + encoding[: x.size(1)], loader)  # sum
    assert (finding.code, mark(finding.location)) == ("size-mismatch", "sum")
    assert (finding.details["value"], finding.details["bound"], samples(finding)) == (9, 8, [1, 5])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_checked():
    model = torch.jit.script(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2)))
    (finding,) = torchsan.preflight(model, torch.tensor([[0, 1], [2, 3], [4, 0]]))
    assert places(finding) == [(1, [1]), (2, [0])]


def test_rows_of_a_graph_batch_are_its_graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    bond = torch.tensor([[0], [1]])
    graphs = [Data(x=torch.tensor([0, 1, atom]), edge_index=bond) for atom in (2, 0, 1, 9)]
    atoms = nn.Embedding(3, 2)
    (finding,) = torchsan.preflight(lambda batch: atoms(batch.x), GraphLoader(graphs, 2))
    assert (places(finding), samples(finding)) == ([(1, [1])], [3])


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_are_named_by_their_index_in_a_shuffled_data_set(workers):
    ids, labels = corpus()
    labels[[3, 17], 0] = 20
    loader = loader_of(ids, labels, shuffle=True, num_workers=workers)
    (finding,) = torchsan.preflight(Tagger(), loader)
    assert samples(finding) == [3, 17]


def popping(model):
    def run(batch):
        labels = batch.pop("labels").sub_(1).add_(1)
        F.cross_entropy(model(**batch).transpose(1, 2), labels).backward()

    return run


@pytest.mark.parametrize("wrap", [lambda model: model, popping, torch.compile])
def test_dicts_go_in_by_name_or_to_a_function(wrap):
    ids, labels = corpus(4)
    labels[2, 4] = 20
    batches = [{"ids": ids, "labels": ids}, {"ids": ids, "labels": labels}]
    (finding,) = torchsan.preflight(wrap(Tagger()), batches)
    assert places(finding) == [(1, [2])]
    assert "labels" in batches[1]


def test_labels_that_the_model_never_gets_are_said_to_be_unchecked(capfd):
    assert torchsan.preflight(nn.Linear(3, 2), loader_of(torch.ones(4, 3), torch.arange(4))) == []
    assert "not checked: `batch[1]`, which `forward` does not take" in capfd.readouterr().err


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_no_matrix_product_runs(grad_mode):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
    )
    tagger, images = Tagger(), torch.ones(4, 1, 6, 6)

    def run(batch):
        with grad_mode():
            return tagger(*batch) + F.cross_entropy(model(images), batch[1][:, 0] % 8)

    with FlopCounterMode(display=False) as counter:
        assert torchsan.preflight(run, loader_of(*corpus())) == []
    assert counter.get_total_flops() == 0


def scores(x):
    """5 wherever it is computed; a placeholder holds something else."""
    return x @ torch.ones(5, 3)


def written(x):
    slots = torch.zeros(2, 3)
    slots[:, 1:] = scores(x)[:, 1:]
    return slots[:, 1].long()


FROM_FLOATS = {
    "cast": lambda x: scores(x).long(),
    "item": lambda x: torch.tensor([int(scores(x).max())]),
    "tolist": lambda x: torch.tensor(scores(x).tolist()).long(),
    "numpy": lambda x: torch.from_numpy(np.asarray(scores(x))).long(),
    "list of tensors": lambda x: torch.tensor([scores(x)[0, 0]]).long(),
    "nonzero": lambda x: (scores(x) == 5).flatten().nonzero()[-1],
    "written in place": written,
    "dlpack": lambda x: torch.from_dlpack(scores(x)).long(),
}


@pytest.mark.parametrize("name", FROM_FLOATS)
def test_an_index_made_from_floats_is_computed_for_real(name, capfd):
    def run(shift):
        return lambda x: torch.zeros(1).index_select(0, FROM_FLOATS[name](x).flatten() - shift)

    batches = [torch.ones(2, 5)] * 3
    assert torchsan.preflight(run(5), batches) == []
    assert "3 with the float math that " in capfd.readouterr().err
    (finding,) = torchsan.preflight(run(4), batches)
    assert (finding.details["value"], finding.count) == (1, 3)


def test_a_foreign_kernel_that_reads_a_placeholder_raises_no_alarm():
    def run(x):
        foreign = torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(scores(x).long()))
        return torch.zeros(1).index_select(0, foreign.flatten() - 5)

    assert torchsan.preflight(run, [torch.ones(2, 5)] * 2) == []


def test_a_placeholder_kept_from_an_earlier_batch_is_not_believed(capfd):
    kept = []

    def run(x):
        if kept:
            torch.zeros(1)[kept[0].long() - 5]
        kept.append(scores(x))

    assert torchsan.preflight(run, [torch.ones(2, 5)] * 2) == []
    assert "not checked: what follows " in capfd.readouterr().err


def test_probabilities_are_computed_for_real():
    layer, batches = nn.Linear(3, 1), [torch.linspace(-9, 9, 12).view(4, 3)]
    target = torch.ones(4, 1)
    assert torchsan.preflight(lambda x: nn.BCELoss()(layer(x).sigmoid(), target), batches) == []
    (finding,) = torchsan.preflight(lambda x: nn.BCELoss()(layer(x).abs() + 2, target), batches)
    assert finding.code == "probability-out-of-range"


def test_an_error_that_the_model_catches_is_no_finding():
    table = nn.Embedding(3, 2)

    def run(ids):
        try:
            return table(ids)
        except IndexError:
            return table(ids % 3)

    assert torchsan.preflight(run, [torch.tensor([7])] * 2) == []


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 4, max_norm=0.1)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.LazyLinear(2)
        self.register_buffer("mean", torch.zeros(()))
        self.calls, self.history = 0, []

    def forward(self, ids):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        out = self.head(F.dropout(self.norm(self.words(ids).mean(1))))
        self.mean = self.mean + out.mean()
        return out


@pytest.mark.parametrize("ending", ["skipped", "real", "crash"])
def test_training_after_preflight_is_bit_for_bit_as_without(ending):
    def train(checked):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = Restless()
        model.words.weight.grad = torch.ones(VOCABULARY, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loader = loader_of(corpus()[0], shuffle=True, generator=torch.Generator().manual_seed(1))

        def step(batch):
            loss = model(*batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        if checked and ending == "crash":
            with pytest.raises(ZeroDivisionError) as caught:
                torchsan.preflight(lambda batch: step(batch).item() / 0, loader)
            assert caught.value.__notes__ == ["torchsan.preflight stopped at batch 0"]
        elif checked:
            run = step if ending == "skipped" else lambda batch: step(batch).item()
            assert torchsan.preflight(run, loader) == []
        assert (model.calls, type(model.head)) == (0, nn.LazyLinear)
        return [step(batch).item() for batch in loader], model.history, model.state_dict()

    *plain, plain_state = train(checked=False)
    *checked, checked_state = train(checked=True)
    assert plain == checked
    torch.testing.assert_close(plain_state, checked_state, rtol=0, atol=0)


def one_hot_collate(labels):
    return F.one_hot(torch.tensor(labels), 3).float()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_in_the_loader_costs_only_its_own_batch(workers):
    loader = DataLoader(
        [0, 1, 3, 2, 1, 1, 0, 4], 2, collate_fn=one_hot_collate, num_workers=workers
    )
    (finding,) = torchsan.preflight(nn.Linear(3, 1), loader)
    assert (places(finding), samples(finding)) == ([(1, []), (3, [])], [2, 3, 6, 7])


def test_a_generator_that_fails_is_said_to_have_stopped(capfd):
    batches = (one_hot_collate([label]) for label in (0, 3, 1))
    assert len(torchsan.preflight(nn.Linear(3, 1), batches)) == 1
    assert "not checked: the batches after 1" in capfd.readouterr().err


def test_under_a_guard_the_findings_are_returned_and_the_guard_goes_on():
    ids, labels = corpus()
    labels[0, 0] = 20
    model = Tagger()
    with torchsan.guard() as run:
        assert len(torchsan.preflight(model, loader_of(ids, labels))) == 1
        assert run.findings == []
        with pytest.raises(torchsan.SanitizerError):
            model(ids, labels)


def test_a_transformers_model_has_one_finding_for_each_table():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    ids, labels = corpus(4, 12)
    mask = (torch.arange(12) >= torch.tensor([[6], [0], [4], [9]])).long()
    bad_ids, bad_labels = ids[:, :6].clone(), labels[:, :6].clone()
    bad_ids[3, 1] = bad_labels[2, 2] = 20
    batches = [
        {"input_ids": ids, "attention_mask": mask},
        {"input_ids": bad_ids, "labels": bad_ids},
        {"input_ids": ids[:, :6], "labels": bad_labels},
    ]
    findings = torchsan.preflight(GPT2LMHeadModel(config), batches)
    assert [(finding.module, places(finding)) for finding in findings] == [
        ("transformer.wpe", [(0, [1])]),
        ("transformer.wte", [(1, [3])]),
        ("GPT2LMHeadModel", [(2, [2])]),
    ]


@pytest.mark.parametrize(
    ("model", "loader", "words"), [("model.pt", [], "`model` is a str"), (Tagger, 3, "`loader` is")]
)
def test_wrong_arguments_are_named(model, loader, words):
    with pytest.raises(TypeError, match=words):
        torchsan.preflight(model, loader)
