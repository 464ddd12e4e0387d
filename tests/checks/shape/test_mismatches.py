"""Each program has one mismatch. `# origin: OLD -> NEW` marks its origin, and the hint's edit."""

import re

import pytest
import torch
from support import both_levels, mark, sampled

import torchsan

SIZES = {
    "flatten": (
        """
        conv = nn.Conv2d(3, 4, 3)
        head = nn.Linear(in_features=256, out_features=2)  # origin: =256 -> =144
        head(conv(rand(5, 3, 8, 8)).relu().flatten(1))  # culprit
        """,
        "takes 256 features, and gets 144 = 4 x 6 x 6 .*`in_features=144`",
    ),
    "the odd layer comes first": (
        """
        first = nn.Linear(8, 8)
        second = nn.Linear(8, out_features=9)  # origin: =9 -> =8
        model = nn.Sequential(first, second, nn.LayerNorm(8), nn.Linear(8, 2)).double()
        model(rand(2, 5, 8).double())  # culprit
        """,
        r"build `1` \(Linear\) with `out_features=8`",
    ),
    "a model that has worked": (
        """
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2))
        model(rand(5, 3, 8, 8))
        larger = F.interpolate(rand(5, 3, 8, 8), size=10)  # origin: =10 -> =8
        model(larger)  # culprit
        """,
        "input that leads to 144",
    ),
    "features that were joined": (
        """
        head = nn.Linear(6, 1)  # origin: 6 -> 8
        both = torch.cat([rand(4, 6), rand(4, 2)], 1)
        head(both)  # culprit
        """,
        r"gets 8 = 6 \+ 2",
    ),
    "a copied norm after the odd layer": (
        """
        import copy
        model = copy.deepcopy(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)))
        model[1] = nn.Linear(8, 9)  # origin: 9 -> 8
        model(rand(4, 8))  # culprit
        """,
        "`out_features=8`",
    ),
    "both directions of an LSTM": (
        """
        rnn = nn.LSTM(3, 6, bidirectional=True)
        head = nn.Linear(6, 2)  # origin: 6 -> 12
        head(rnn(rand(5, 4, 3))[0])  # culprit
        """,
        "`in_features=12`",
    ),
    "a batch that comes first": (
        """
        rnn = nn.GRU(3, 6)  # origin: 6) -> 6, batch_first=True)
        _, state = rnn(rand(4, 9, 3))
        F.cross_entropy(state[-1], randint(6, (4,)))  # culprit
        """,
        "`batch_first=True`",
    ),
    "a decoder that is one short": (
        """
        down, up = nn.Conv2d(1, 2, 3, 2, 1), nn.ConvTranspose2d(2, 1, 3, 2, 1)
        image = rand(2, 1, 8, 8)
        code = down(image)
        out = up(code)  # origin
        F.mse_loss(out, image)  # culprit
        """,
        "`output_padding=1`",
    ),
    "weights for too few classes": (
        """
        head = nn.Linear(4, 5)
        weights = torch.tensor([1.0, 2.0, 3.0])  # origin: 3.0 -> 3.0, 1.0, 1.0
        nn.CrossEntropyLoss(weights)(head(rand(6, 4)), randint(5, (6,)))  # culprit
        """,
        "5 in place of 3",
    ),
    "under inference_mode": (
        """
        head = nn.Linear(4, 5)  # origin: 4 -> 3
        with torch.inference_mode():
            head(rand(2, 6, 3))  # culprit
        """,
        "`in_features=3`",
    ),
    "a view that changes the batch": (
        """
        flat = rand(4, 2, 6, 6).view(-1, 24)  # origin: view(-1, 24) -> flatten(1)
        F.cross_entropy(flat * 2, randint(3, (4,)))  # culprit
        """,
        r"gets 12 .* against 4 .*flatten\(1\)",
    ),
    "a missing flatten": (
        """
        model = nn.Linear(36, 2)
        images = rand(4, 1, 6, 6)  # origin: 6, 6) -> 6, 6).flatten(1)
        model(images)  # culprit
        """,
        r"x.flatten\(1\)",
    ),
    "channels last": (
        """
        photos = torch.from_numpy(np.ones((2, 8, 8, 3), "f"))  # origin: "f")) -> "f")).movedim(3, 1)
        nn.Conv2d(3, 4, 3)(photos / 255)  # culprit
        """,
        r"movedim\(3, 1\)",
    ),
    "no padding on one branch": (
        """
        x, conv = rand(2, 4, 8, 8), nn.Conv2d(4, 4, 3)
        y = conv(x)  # origin
        x + y.relu()  # culprit
        """,
        "padding='same'",
    ),
    "an odd size and a stride": (
        """
        skip = rand(1, 2, 9, 8)
        down = F.max_pool2d(skip, 2)  # origin
        up = F.interpolate(down, scale_factor=2)
        torch.cat([skip, up], 1)  # culprit
        """,
        "rounds the odd size 9 down to 4",
    ),
    "a table of positions that is too short": (
        """
        tokens = nn.Embedding(9, 4)(randint(9, (2, 12)))
        table = torch.zeros(10, 4)  # origin: 10 -> 12
        tokens + table[: tokens.size(1)]  # culprit
        """,
        "12 in place of 10",
    ),
    "a shift of one side": (
        """
        ids = randint(9, (2, 12))
        inputs = ids[:, :-1]
        logits = nn.Embedding(9, 9)(ids)
        labels = ids[:, 1:]  # origin
        F.cross_entropy(logits.reshape(-1, 9), labels.reshape(-1))  # culprit
        """,
        "22",
    ),
    "the state of a full batch": (
        """
        gru = nn.GRU(3, 5, batch_first=True)
        for (x,) in DataLoader(TensorDataset(rand(10, 7, 3)), batch_size=4):
            state = torch.zeros(1, 4, 5)  # origin: 4, -> len(x),
            gru(x, state)  # culprit
        """,
        "2 in place of 4",
    ),
    "samples of different lengths": (
        """
        class Texts:
            def __len__(self):
                return 4
            def __getitem__(self, number):
                return torch.tensor([1] * (3 + number // 3))  # origin
        list(DataLoader(Texts(), batch_size=4))  # culprit
        """,
        r"a batch cannot be made of \(3,\) and \(4,\).*pad_sequence",
    ),
    "squeeze of a batch of one": (
        """
        with torch.no_grad():
            scores = nn.Linear(3, 1)(rand(1, 3))
            flat = scores.squeeze()  # origin: squeeze() -> squeeze(-1)
            F.binary_cross_entropy(flat.sigmoid(), rand(1))  # culprit
        """,
        r"squeeze\(-1\)",
    ),
    "a column of labels": (
        """
        labels = randint(3, (4,))
        labels = labels.unsqueeze(1)  # origin: unsqueeze(1) -> unsqueeze(1).squeeze(1)
        nn.CrossEntropyLoss()(rand(4, 3), labels)  # culprit
        """,
        r"`target` \(4, 1\).*squeeze\(1\)",
    ),
    "heads that do not divide the width": (
        """
        norm, project = nn.LayerNorm(8), nn.Linear(8, 8)
        query = nn.Linear(8, 10)  # origin: 10 -> 8
        query(rand(2, 5, 8)).reshape(2, 5, 2, 4)  # culprit
        """,
        r"\(2, 5, 10\) has 100 elements.*`out_features=8`",
    ),
    "batch dimensions of a product": (
        """
        keys = torch.zeros(3, 5, 4)  # origin: 3, -> 2,
        queries = rand(2, 5, 4)
        (queries * 2) @ keys.transpose(1, 2)  # culprit
        """,
        "2 in place of 3",
    ),
    "a checkpoint of another head": (
        """
        saved = nn.Sequential(nn.Linear(4, 10)).state_dict()
        model = nn.Sequential(nn.Linear(4, 3))  # origin: 3)) -> 10))
        model.load_state_dict(saved)  # culprit
        """,
        "`out_features=10`",
    ),
    "a shape that is unpacked": (
        """
        x = rand(2, 5, 4)
        pooled = x.mean(1)  # origin: mean(1) -> mean(1, keepdim=True)
        batch, length, width = pooled.shape  # culprit
        """,
        r"`pooled` \(2, 4\)",
    ),
    "a view after a transpose": (
        """
        heads = rand(2, 3, 5, 4)
        joined = heads.transpose(1, 2)  # origin: (1, 2) -> (1, 2).contiguous()
        joined.view(2, 5, 12)  # culprit
        """,
        "reshape",
    ),
}
DTYPES = {
    "numpy": (
        """
        scale = torch.from_numpy(np.ones(3))  # origin: (3)) -> (3)).float()
        rows = rand(4, 3) * scale
        nn.Linear(3, 1)(rows[:2])  # culprit
        """,
        r"weights in float32.* in float64 NumPy.*\.float\(\)",
    ),
    "a cast before a norm that casts back": (
        """
        def norm(x):
            return (x.float() / x.float().norm()).to(x.dtype)
        hidden = rand(4, 3).half()  # origin: .half() -> .float()
        nn.Linear(3, 1)(norm(hidden))  # culprit
        """,
        "leave that cast out",
    ),
    "a state that a half model makes": (
        """
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).bfloat16()
        hidden = model[0](rand(4, 3).bfloat16())
        state = torch.zeros(4, 3)  # origin: 4, 3 -> 4, 3, dtype=torch.bfloat16
        model(hidden + state)  # culprit
        """,
        "dtype=torch.bfloat16",
    ),
    "a result of autocast": (
        """
        body, head = nn.Linear(3, 3), nn.Linear(3, 1)
        with torch.autocast("cpu"):
            hidden = body(rand(4, 3))  # origin: 3)) -> 3)).float()
        head(hidden)  # culprit
        """,
        "outside autocast",
    ),
    "integer targets": (
        """
        clicks = randint(2, (4,))  # origin: (4,)) -> (4,), dtype=torch.float32)
        F.binary_cross_entropy_with_logits(rand(4), clicks[:4])  # culprit
        """,
        "a target .* in int64",
    ),
    "attention": (
        """
        query = rand(1, 2, 3, 4)
        cache = torch.zeros(1, 2, 3, 4, dtype=torch.float16)  # origin: float16 -> float32
        F.scaled_dot_product_attention(query * 2, cache + 1, query)  # culprit
        """,
        "float16",
    ),
    "a mask of floats": (
        """
        mask = torch.ones(3, 3)  # origin: 3, 3) -> 3, 3).bool()
        rand(3, 3).masked_fill(mask.triu(1), 0)  # culprit
        """,
        r"needs bool.*\.bool\(\)",
    ),
}
DEVICES = {
    "a plain attribute": (
        """
        class Shift(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.ones(8, 3)  # origin
            def forward(self, x):
                return x + self.table[: len(x)]  # culprit
        Shift().to("meta")(rand(4, 3).to("meta"))
        """,
        'register_buffer\\("table"',
    ),
    "layers in a list": (
        """
        class Stack(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(3, 3)]  # origin
            def forward(self, x):
                return self.layers[0](x)  # culprit
        Stack().to("meta")(rand(4, 3).to("meta"))
        """,
        "nn.ModuleList",
    ),
    "a move that was not kept": (
        """
        model = nn.Linear(3, 1).to("meta")
        rows = rand(4, 3)  # origin: 4, 3 -> 4, 3, device="meta"
        rows.to("meta")
        model(rows)  # culprit
        """,
        "returns a copy",
    ),
}
PROGRAMS = [
    (f"{kind}-mismatch", name)
    for kind, table in {"shape": SIZES, "dtype": DTYPES, "device": DEVICES}.items()
    for name in table
]


@pytest.mark.parametrize(("code", "name"), PROGRAMS)
def test_both_lines_are_named_and_the_hint_works(findings, code, name):
    source, words = (SIZES | DTYPES | DEVICES)[name]
    (finding,) = findings(source)
    assert (finding.code, finding.severity, mark(finding.location)) == (code, "error", "culprit")
    assert mark(finding.origin).startswith("origin")
    assert re.search(words, f"{finding.message} {finding.hint}")
    if edit := re.search(r"(.*)  # origin: (.*) -> (.*)", source):
        assert findings(source.replace(edit[0], edit[1].replace(edit[2], edit[3], 1))) == []


@pytest.mark.parametrize(("code", "name"), sampled(PROGRAMS, 5))
def test_watch_names_the_same_lines_or_no_origin(findings, code, name):
    (finding,) = findings((SIZES | DTYPES | DEVICES)[name][0], level="watch")
    assert (finding.code, mark(finding.location)) == (code, "culprit")
    assert finding.origin is None or mark(finding.origin).startswith("origin")


@pytest.mark.parametrize(
    "line", ["F.cross_entropy(out, labels)", "torch.cat([out.detach(), rand(4, 3)], 1)"]
)
def test_watch_runs_the_model_again_for_a_size_that_it_decided(findings, line):
    source = f"""
        class Net(nn.Module):
            def forward(self, x):
                return x.view(-1, 3) * 2  # origin
        out, labels = Net()(rand(4, 6)), randint(3, (4,))
        {line}  # culprit
    """
    (finding,) = findings(source, level="watch")
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")


@pytest.mark.parametrize(
    ("made", "call", "hint"),
    [
        ("randint(2, (3, 3))", "F.scaled_dot_product_attention(q, q, q, {})", "`.bool()`"),
        ("rand(1, 3, 4).double()", "F.scaled_dot_product_attention(q, {}, q)", "`.float()`"),
        ("rand(1, 4)", "torch.outer(vector, {})", "`.squeeze(0)`"),
    ],
)
@pytest.mark.parametrize("name", ["a", "mask", "indices", "weight"])
def test_the_name_of_a_variable_decides_nothing(findings, name, made, call, hint):
    source = f"q, vector = rand(1, 3, 4), rand(3)\n{name} = {made}  # origin\n{call.format(name)}"
    (finding,) = findings(source)
    assert mark(finding.origin) == "origin"
    assert finding.hint.endswith(hint) and "weight" not in finding.hint


@pytest.mark.parametrize(
    "line",
    [
        "max(other, rows.flatten(3))",
        "max(other, rows[0, 0, 0])",
        "max(other, other, rows.flatten(3))",
        "[rows.flatten(3) for _ in [other]]",
    ],
)
def test_an_operand_is_told_from_the_variables_beside_it(findings, line):
    # No op runs, so the operand comes from the bytecode, where Python 3.13 joins two loads.
    source = f"""
        def compute(other, rows):
            return {line}
        other = rand(9)
        compute(other, rand(2, 3))  # origin
    """
    (finding,) = findings(source)
    assert (finding.details["shape"], mark(finding.origin)) == ([2, 3], "origin")


def test_the_last_shapes_are_shown_in_order(findings):
    (finding,) = findings(SIZES["flatten"][0])
    (shapes,) = (each.text for each in finding.remarks if each.title == "shapes")
    assert re.findall(r"^\(.*?\)", shapes, re.M) == ["(5, 3, 8, 8)", "(5, 4, 6, 6)", "(5, 144)"]
    assert finding.details.items() >= {"value": 144, "bound": 256, "shape": [5, 144]}.items()


def test_an_error_keeps_its_class_and_text_and_a_caught_one_is_a_note(run):
    outcome = run("""
        import torch
        try:
            torch.ones(2, 3).sum(2)
        except IndexError as error:
            print(error)
    """)
    assert outcome.stdout.startswith("Dimension out of range")
    assert (outcome.status, [each["severity"] for each in outcome.findings]) == (0, ["note"])


@pytest.mark.parametrize(
    "source",
    [
        "x = rand(3, 4); x.numpy() + np.ones(5)",
        "x = rand(3, 4); x.numpy().reshape(5)",
        "x = rand(3, 4); raise RuntimeError('The size of tensor a (3) must match 4')",
        "x = rand(3, 4); first, second = x, x, x",
        "x = rand(3, 4); x[7]",
        "x = rand(3, 4); x.topk(9)",
    ],
)
def test_other_errors_are_left_alone(findings, source):
    with pytest.raises((ValueError, RuntimeError, IndexError)):
        findings(source)


def test_a_label_of_the_wrong_dtype_gets_its_origin(findings):
    (finding,) = findings("""
        table = torch.tensor([[0.5, 1], [0.2, 0]])  # origin
        F.cross_entropy(rand(2, 3), table[:, 1].clone())
    """)
    assert (finding.code, mark(finding.origin)) == ("missing-kernel", "origin")


@pytest.mark.parametrize(
    ("level", "lengths"),
    sampled([(level, lengths) for level in ("full", "watch") for lengths in ([5, 5], [4, 5])], 1),
)
def test_a_history_comes_back_from_a_worker(run, level, lengths):
    source = f"""
        import torch
        class Rows:
            def __len__(self):
                return 2
            def __getitem__(self, number):
                return torch.zeros({lengths}[number], dtype=torch.float64)  # origin
        for rows in torch.utils.data.DataLoader(Rows(), batch_size=2, num_workers=1):
            rows @ torch.ones(5)
    """
    (finding,) = run(source, "--level", level).findings
    assert (finding["family"], mark(finding["origin"])) == ("shape", "origin")


@pytest.mark.slow
@both_levels
def test_in_lightning(findings, level):
    source = """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(5, 1)  # origin
            def training_step(self, batch, number):
                return self.head(batch[0]).mean()  # culprit
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        trainer = lightning.Trainer(barebones=True, max_epochs=1)
        trainer.fit(Model(), DataLoader(TensorDataset(rand(8, 4)), batch_size=4))
    """
    (finding,) = findings(source, level=level)
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")


@pytest.mark.slow
@both_levels
def test_in_the_trainer(findings, level, tmp_path):
    source = f"""
        import transformers as hf
        sizes = dict(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8)
        model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=9, **sizes))
        model.classifier = nn.Linear(768, 2)  # origin
        rows = [dict(input_ids=randint(9, (5,)), labels=0) for _ in range(4)]
        arguments = hf.TrainingArguments({str(tmp_path)!r}, report_to=[], disable_tqdm=True)
        hf.Trainer(model, arguments, train_dataset=rows).train()  # culprit
    """
    (finding,) = findings(source, level=level)
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")
    assert (finding.module, finding.details["batch"]) == ("classifier", 0)


def test_a_loop_whose_shapes_keep_changing_keeps_a_bounded_history():
    from torchsan.checks.shape import history

    with torchsan.guard():
        cache = torch.zeros(1)
        for _ in range(100):
            cache = torch.cat([cache, cache[-1:] + 1])
    steps = [each for each in vars(cache.untyped_storage()).values() if type(each) is history.Step]
    for step in steps:
        steps += (each for each in step.operands if each not in steps)
    assert history.MOST_SHAPES_OF_A_LINE <= len(steps) <= 4 * history.MOST_SHAPES_OF_A_LINE
