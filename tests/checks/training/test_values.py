"""The input of a loss, masks, and markers that are used as indices."""

import torch
import torch.nn.functional as F
from checks.training.tables import Programs, batch, fit, mlp
from support import both_levels, findings_of, mark
from torch import nn

programs = Programs()
faulty, healthy = programs.faulty, programs.healthy


def with_loss(loss, model=None):
    fit(model or mlp(), 2, loss=lambda model: loss(model((data := batch())[0]), data[1]))


@faulty("wrong-loss-input", "already the result of `softmax`")
def a_softmax_layer_before_cross_entropy():
    with_loss(lambda out, y: F.cross_entropy(out, y), mlp().append(nn.Softmax(1)))  # culprit


@faulty("wrong-loss-input", "`sigmoid`")
def sigmoid_before_the_loss_with_logits():
    def loss(out, y):
        chance = out.sigmoid()[:, 0]  # culprit
        return nn.BCEWithLogitsLoss()(chance, (y > 0).float())

    with_loss(loss)


@faulty("wrong-loss-input", "raw output")
def logits_for_nll_loss():
    with_loss(lambda out, y: F.nll_loss(out, y))  # culprit


@faulty("wrong-loss-input", "`kl_div`")
def probabilities_for_kl_div():
    with_loss(lambda out, y: F.kl_div(out.softmax(1), torch.eye(3)[y], reduction="sum"))  # culprit


@faulty("wrong-loss-input", "`logsumexp`")
def probabilities_as_the_logits_of_a_policy():
    policy = torch.distributions.Categorical
    with_loss(lambda out, y: -policy(logits=out.softmax(1)).log_prob(y).mean())  # culprit


class Softmax(torch.autograd.Function):
    """Only its name is that of an op."""

    forward = backward = staticmethod(lambda context, values: values * 2)


@healthy
def a_custom_function_with_the_name_of_an_activation():
    with_loss(lambda out, y: F.cross_entropy(Softmax.apply(out), y))


@healthy
def log_softmax_twice():
    with_loss(lambda out, y: F.cross_entropy(out.log_softmax(1), y))


@healthy
def the_logarithm_of_probabilities():
    with_loss(lambda out, y: F.nll_loss(out.softmax(1).log(), y))


@healthy
def a_focal_loss_picks_with_nll_loss():
    with_loss(lambda out, y: (1 + F.nll_loss(out.softmax(1), y, reduction="none")).square().mean())


@healthy
def bounded_logits_and_soft_targets():
    with_loss(lambda out, y: F.cross_entropy(20 * out.sigmoid(), out.softmax(1)))


@healthy
def distillation():
    with_loss(lambda out, y: F.kl_div(out.log_softmax(1), torch.eye(3)[y], reduction="sum"))


def pooled(weigh, score=None, items=5):
    x = torch.randn(2, items, 4)
    fit(score or nn.Linear(4, 1), 2, loss=lambda score: weigh(score, x).square().sum())


@faulty("softmax-of-one-value", "`dim=1`")
def attention_pooling_over_the_last_dimension():
    pooled(lambda score, x: score(x).tanh().softmax(-1) * x)  # culprit


@faulty("softmax-of-one-value", "`sigmoid`")
def cross_entropy_of_one_class():
    with_loss(lambda out, y: F.cross_entropy(out, 0 * y), nn.Linear(4, 1))  # culprit


@faulty("softmax-of-one-value")
def softmax_over_one_channel():
    pooled(lambda score, x: score(x.mT).softmax(1), nn.Conv1d(4, 1, 1))  # culprit


@healthy
def attention_pooling():
    pooled(lambda score, x: score(x).softmax(1) * x)


@healthy
def a_bag_of_one_item():
    pooled(lambda score, x: score(x).softmax(1) * x, items=1)


@healthy
def attention_to_one_key():
    pooled(lambda project, x: (project(x) @ x[:, :1].mT).softmax(-1), nn.Linear(4, 4))


@healthy
def squeezed_scores_of_one_item():
    pooled(lambda score, x: score(x).squeeze(-1).softmax(-1), items=1)


@healthy
def one_gate_among_the_logits():
    with_loss(lambda out, y: F.cross_entropy(torch.cat([out[:, :1].sigmoid(), out], 1), y))


@healthy
def a_margin_on_the_other_classes():
    with_loss(lambda out, y: (out + (1 - F.one_hot(y, 3))).softmax(1)[range(8), y].mean())


KEEP = torch.tensor([[1.0, 1, 1, 0, 0], [1, 1, 1, 1, 0]])


def attending(attend):
    def loss(project):
        x = project(torch.randn(2, 5, 4))
        return attend(x, x @ x.mT, KEEP[:, None]).square().sum()

    fit(nn.Linear(4, 4), 2, loss=loss)


@faulty("ineffective-mask", "only 0 and 1")
def a_float_mask_for_fused_attention():
    fused = F.scaled_dot_product_attention
    attending(lambda x, _, keep: fused(*[x[:, None]] * 3, attn_mask=keep[:, None]))  # culprit


@faulty("ineffective-mask", "only 0 and 1", levels=["full"])
def a_float_padding_mask_for_a_layer():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    attending(lambda x, *_: layer(x, x, x, key_padding_mask=1 - KEEP)[0])  # culprit


@faulty("ineffective-mask", "only 0 and 1")
def a_mask_is_added_by_hand():
    attending(lambda x, scores, keep: ((scores + keep) / 2).softmax(-1) @ x)  # culprit


@faulty("ineffective-mask", "multiplied by a mask")
def scores_are_multiplied_by_the_mask():
    attending(lambda x, scores, keep: (scores * keep).softmax(-1) @ x)  # culprit


@faulty("ineffective-mask", "set to 1e-09")
def the_sign_of_the_exponent_is_wrong():
    attending(lambda x, scores, keep: scores.masked_fill(keep == 0, 1e-9).softmax(-1))  # culprit


@faulty("ineffective-mask", "`masked_fill_`")
def the_masked_scores_are_dropped():
    def attend(x, scores, keep):
        scores.masked_fill(keep == 0, -torch.inf)  # culprit
        return scores.softmax(-1) @ x

    attending(attend)


@healthy
def an_additive_mask():
    attending(lambda x, scores, keep: (scores * keep + (1 - keep) * -1e9).softmax(-1) @ x)


@healthy
def the_weights_are_masked_again():
    attending(lambda x, scores, keep: F.normalize((scores * keep).softmax(-1) * keep, 1, -1) @ x)


@healthy
def a_learned_bias_of_zeros_and_ones():
    fused = F.scaled_dot_product_attention
    attending(lambda x, _, keep: fused(x, x, x, attn_mask=keep.clone().requires_grad_()))


@healthy
def whole_rows_are_cleared():
    attending(lambda x, scores, keep: scores.masked_fill(keep.mT == 0, 0).softmax(-1) @ x)


@healthy
def masked_in_place_after_a_product():
    attending(lambda x, scores, keep: (scores * keep).masked_fill_(keep == 0, -1e9).softmax(-1))


@healthy
def a_large_number_is_subtracted_in_place():
    attending(lambda x, scores, keep: (scores * keep).sub_(1e9 * (1 - keep)).softmax(-1))


@healthy
def cleared_scores_are_assigned_to():
    def attend(x, scores, keep):
        scores = scores * keep
        scores[scores == 0] = -1e9
        return scores.softmax(-1)

    attending(attend)


@healthy
def the_weights_are_masked_again_by_where():
    attending(lambda x, scores, keep: torch.where(keep > 0, (scores * keep).softmax(-1), 0))


@healthy
def positions_are_cleared_and_softmax_runs_over_channels():
    attending(lambda x, scores, keep: (x.mT * keep).softmax(1))


@healthy
def masked_scores_are_only_read():
    attending(
        lambda x, scores, keep: scores.masked_fill(keep == 0, -9).tolist() and scores.softmax(1)
    )


@healthy
def a_masked_input_and_a_masked_gradient():
    model = nn.Linear(5, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(2, 5).masked_fill(KEEP == 0, 0)).sum().backward()
        model.weight.grad = model.weight.grad.masked_fill(KEEP == 0, 0)
        optimizer.step()
        optimizer.zero_grad()


LABELS = torch.tensor([[7, -100, 2], [-100, 0, 119]])


def picking(loss):
    fit(nn.Linear(4, 120), 2, loss=lambda model: loss(model(torch.randn(2, 3, 4)).log_softmax(-1)))


@faulty("sentinel-as-index", "index -100 wraps around to 20")
def a_hand_written_loss():
    picking(lambda logs: -logs.view(6, -1)[range(6), LABELS.flatten()].mean())  # culprit


@faulty("sentinel-as-index", "2 of 6 indices")
def three_index_tensors():
    picking(lambda logs: -logs[torch.arange(2)[:, None], torch.arange(3), LABELS].sum())  # culprit


@faulty("sentinel-as-index", "index -999")
def a_table_of_prototypes():
    ids = torch.tensor([3, -999, 5])
    fit(nn.Embedding(1000, 2), 2, loss=lambda table: table.weight[ids].square().sum())  # culprit


@healthy
def the_wrapped_entries_are_masked():
    picking(
        lambda logs: (logs.view(6, -1)[range(6), LABELS.flatten()] * (LABELS >= 0).flatten()).sum()
    )


@healthy
def signed_offsets():
    picking(lambda logs: logs[..., torch.arange(-110, 5)].mean())


@healthy
def the_last_entry():
    picking(lambda logs: logs[..., LABELS.clamp(min=-1)].mean())


def test_a_lookup_without_a_gradient_is_a_note():
    (finding,) = findings_of(lambda: torch.ones(120)[LABELS])
    assert (finding.code, finding.severity) == ("sentinel-as-index", "note")
    assert (finding.details["value"], finding.details["bound"]) == (-100, 120)


class Chances(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(1)  # culprit


@both_levels
def test_both_lines_are_named_inside_a_model(level):
    def program():
        with_loss(lambda out, y: F.cross_entropy(out, y), Chances(4, 3))  # origin

    (finding,) = findings_of(program, level=level)
    assert (mark(finding.location), mark(finding.origin)) == ("culprit", "origin")


def test_a_comment_on_the_other_line_silences_it():
    def program():
        with_loss(lambda out, y: F.cross_entropy(out, y), Chances(4, 3))  # torchsan: ignore

    assert findings_of(program) == []


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
