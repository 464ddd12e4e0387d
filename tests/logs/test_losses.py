"""The first NaN of a training log, and the healthy logs that look like one."""

import pytest

LINES = [
    "step {step} loss {loss}",
    "{{'loss': {loss}, 'epoch': 0.5}}",
    '{{"step": {step}, "train/loss": {loss}}}',
    "Epoch 3: 40%|████ | {step}/500 [00:10<00:15, 9.1it/s, v_num=0, train_loss_step={loss}]",
    "Train Epoch: 1 [{step}/60000 (3%)]\tLoss: {loss}",
    "Epoch: [0][{step}/5005]\tTime 0.3 (0.4)\tLoss {loss} ({loss})",
    "iteration {step}/900 | lm loss: {loss} | loss scale: 1.0 | number of nan iterations: 0",
    "loss: tensor({loss}, device='cuda:0', grad_fn=<NllLossBackward0>)",
    "Loss at step {step}: {loss}",
    "epoch {step}, the loss is {loss}.",
    "{step}/500 [=====>....] - 3s - loss: {loss} - acc: 0.1",
    "loss_cls: {loss}  lr: 0.02",
    "Validation loss {step}:  {loss}",
    "step {step} | loss -> {loss}",
]


def log_of(line, losses):
    return "\n".join(line.format(step=10 * i, loss=loss) for i, loss in enumerate(losses))


@pytest.mark.parametrize("bad", ["nan", "NaN", "inf", "-inf"])
@pytest.mark.parametrize("line", LINES)
def test_the_first_bad_loss_is_found(explain, line, bad):
    report = explain(log_of(line, ["2.5", "2.1e+00", bad, "nan"]))
    (finding,) = report.findings
    assert (finding.code, finding.severity, finding.details["log_line"]) == ("nan-loss", "error", 3)
    assert [str(row["loss"]) for row in report.history] == ["2.5", "2.1", bad.lower()]
    assert not explain(log_of(line, ["2.5", "2.1e+00", "1.7"])).findings


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("step,loss,lr", "{step},{loss},0.1"),
        ("Step\tTraining Loss", "{step}\t{loss}"),
        ("| epoch | train_loss |", "| {step} | {loss} |"),
        ("   Epoch    GPU_mem   box_loss   cls_loss", "   {step}/99     2.1G     {loss}     0.4"),
    ],
)
def test_a_loss_column(explain, header, row):
    (finding,) = explain(f"{header}\n" + log_of(row, [1.5, 1.2, "nan"])).findings
    assert finding.details["log_line"] == 4


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ([2, 3, 80, "inf"], "training diverged"),
        ([2, 1, 0.5, "nan"], "`loss` turned nan"),
        (["nan", "nan"], "from its first reading"),
    ],
)
def test_the_readings_before_it_choose_the_cause(explain, losses, words):
    assert words in explain(log_of(LINES[0], losses)).findings[0].message


@pytest.mark.parametrize(
    ("log", "severities"),
    [
        ("loss 2\nloss nan\nloss 1.8", ["warning"]),
        ("loss 2\nloss nan, skipping this batch\nloss 1.8", ["note"]),
        ("loss 2 grad_norm 1\n" + "loss 0.0 grad_norm nan\n" * 3, ["error"]),
        ("loss 2 grad_norm 1\nloss 0.0 grad_norm nan", ["error"]),
        ("Skipping step, loss scaler 0 reducing loss scale to 1.4e-30", ["error"]),
    ],
)
def test_what_follows_decides_how_bad_it_is(explain, log, severities):
    assert [finding.severity for finding in explain(log).findings] == severities


@pytest.mark.parametrize(
    "log",
    [
        "0%| | 0/90 [loss=nan]\r1%| | 1/90 [loss=2.3]",
        "Epoch 0:   0%|    | 0/90 [00:00<?, ?it/s, loss=nan]\nKeyboardInterrupt",
        "best_loss=inf\nloss 2.0",
        "Best validation loss: inf",
        "min val loss inf",
        "val_loss improved from inf to 0.31",
        "Validation loss decreased (inf --> 0.52).",
        "max_grad_norm: inf\n" * 4,
        "loss_scale: inf, loss_weight=nan, stop_on_nan_loss=False",
        "loss info: nanoseconds per loss inference",
        "loss 2 grad_norm inf\nloss 2 grad_norm nan\nloss 2 grad_norm nan\nloss 1 grad_norm 3",
        "loss 2 grad_norm 3\nloss 2 grad_norm inf",
        "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 32768.0",
        "the run stops early if the loss is nan",
        "Note: if you see 'device-side assert triggered', ask for help",
        "no NaN loss detected",
        "train_loss 0.9 val_loss nan\ntrain_loss 0.8 val_loss 0.9\n" * 3,
        "epoch,val_loss,train_loss\n0,nan,1.2\n0,1.1,nan\n1,nan,0.9\n1,0.8,nan\n",
        '  12     raise ValueError("loss is nan")\nKeyError: 3',
    ],
)
def test_a_lookalike_raises_no_alarm(explain, log):
    assert [finding for finding in explain(log).findings if finding.severity != "note"] == []
