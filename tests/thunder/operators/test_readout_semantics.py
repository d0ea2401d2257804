"""The readers' values and gradients where the logits, the labels or the upstream gradients are unusual."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import readers
from tests.support.heads import flat_loss, step
from tests.support.helpers import assert_matches_eager, check, compiled_with_lossfuse, leaf, operators
from tests.support.readers import at, entropy, from_hidden, inputs, logit_inputs, token_kl


def _extreme_rows(classes):
    z = torch.randn(9, classes)
    z[0, 2:] = z[1] = z[2, 1] = -math.inf
    z[3, -1], z[4, -2], z[5] = math.inf, math.nan, 1e8
    z[6] *= 1e4
    z[7, : classes // 2] -= 300
    return z.requires_grad_()


EXTREME = {
    "log-probability": lambda z, y, t: at(z.log_softmax(-1), y),
    "entropy": lambda z, y, t: entropy(z),
    "the student's": lambda z, y, t: (F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="none")).sum(-1),
    "reverse KL": lambda z, y, t: token_kl(t, z),
}


@pytest.mark.parametrize("name", EXTREME)
def test_infinite_and_huge_logits(device, name):
    z = _extreme_rows(5000)
    check(EXTREME[name], z, torch.ones(9, dtype=torch.int64), torch.randn_like(z), uses="readout", scale=1.0)


def test_a_teacher_that_rules_classes_out(device):
    z, y, t = logit_inputs()
    check(EXTREME["the student's"], z, y, t.masked_fill(t < 0, -math.inf), uses="readout", scale=1.0)


@pytest.mark.parametrize("classes", [7, 9001])
def test_argmax_takes_the_first_of_equals_and_nan_before_all(device, classes):
    z = torch.cat([_extreme_rows(classes).detach(), torch.randint(3, (6, classes)).float()])
    z[-1, [3, -1]] = math.nan
    compiled = compiled_with_lossfuse(lambda z: (z.logsumexp(-1), z.argmax(-1)))
    total, predictions = compiled(z)
    assert predictions.equal(z.argmax(-1)) and operators(compiled) == ["readout"]
    torch.testing.assert_close(total, z.logsumexp(-1), equal_nan=True)


@pytest.mark.parametrize("label", [-100, 43])
def test_a_gather_out_of_range(device, label):
    compiled = compiled_with_lossfuse(lambda z, y: z.log_softmax(-1).gather(-1, y[:, None]))
    z, y = leaf(3, 43), torch.tensor([0, label, 42])
    if device == "cpu":
        with pytest.raises(RuntimeError, match="out of bounds"):
            compiled(z, y)
    else:
        values, gradient = step(compiled, z, y)
        assert values.isnan().view(-1).tolist() == gradient.isnan().all(1).tolist() == [False, True, False]


def test_a_row_without_an_upstream_gradient_gets_exactly_none(device):
    z, y = leaf(3, 43), torch.arange(3)
    z.detach()[1] = math.nan
    compiled = compiled_with_lossfuse(readers.log_probs)
    _, gradient = step(compiled, z, y, upstream=torch.tensor([1.0, 0.0, 2.0]))
    assert not gradient[1].any() and gradient[[0, 2]].all() and operators(compiled) == ["readout"]


@pytest.mark.parametrize("starts", ["logits", "hidden"])
def test_changing_upstream_gradients_and_a_second_backward_pass(chunk_device, starts):
    program = partial(readers.mixup, label_smoothing=0.1)
    fn, args = (program, logit_inputs()[:2]) if starts == "logits" else (from_hidden(program), inputs()[:4])
    compiled, trained = compiled_with_lossfuse(fn), [each for each in args if each.requires_grad]
    for upstream in (1.0, 1.0, 0.25):
        losses = compiled(*args), fn(*args)
        for factor in (upstream, 3.0):
            torch.testing.assert_close(
                *(torch.autograd.grad(factor * each, trained, retain_graph=True) for each in losses)
            )
    assert operators(compiled) == ["readout" if starts == "logits" else "linear_readout"]


def _changes_its_labels(z, y):
    labels = y.clamp(min=0)
    values = z.log_softmax(-1).gather(-1, labels[..., None])
    labels.zero_()
    return values.sum() + z.logsumexp(-1).sum() + labels.sum()


def _changes_a_value(z, y):
    total = z.logsumexp(-1)
    loss = flat_loss(z, y)
    return loss + (total * 1).mul_(3.0).square().mean()


def _changes_its_mask(z, y):
    mask = (y >= 0).float()
    values = at(z.log_softmax(-1), y)
    mask.mul_(2.0)
    return (values * mask).sum()


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


# In each, the gradient is not that of one weighted sum of the readers' values.
TAILS = {
    "a value changed in place": _changes_a_value,
    "a mask changed in place": _changes_its_mask,
    "a part that is returned too": lambda z, y: ((loss := flat_loss(z, y)) + z.logsumexp(-1).mean(), loss),
    "weights from the values": lambda z, y: ((p := at(z.log_softmax(-1), y)) * p.exp().detach()).mean(),
    "a product of two readers": lambda z, y: (at(z, y) * z.logsumexp(-1)).mean(),
    "the square of a sum": lambda z, y: (at(z, y) - z.logsumexp(-1)).square().mean(),
    "a custom gradient": lambda z, y: flat_loss(z, y) + _Reversed.apply(z.logsumexp(-1)).mean(),
    "a detached normaliser": lambda z, y: (at(z, y) - z.detach().logsumexp(-1)).mean(),
    "detached probabilities": lambda z, y: (z.softmax(-1).detach() * (z / 2).log_softmax(-1)).sum(),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails_that_could_mislead(default_device, name):
    check(from_hidden(TAILS[name]), *inputs()[:4], uses="linear_readout", scale=1.0)


def test_labels_that_change_after_they_are_read(default_device):
    z, y, _ = logit_inputs()
    compiled = compiled_with_lossfuse(_changes_its_labels)
    torch.testing.assert_close(compiled(z, y), _changes_its_labels(z, y))
    assert operators(compiled) == ["readout"]


def test_token_weights_that_need_a_gradient(default_device):
    def fn(y, h, w, b, weights):
        return (readers.log_probs(F.linear(h, w, b), y) * weights).sum()

    check(fn, *inputs()[:4], leaf(4, 5), uses="linear_readout", scale=30.0)


VALUES = {
    "log_prob": lambda z, y, t: at(z.log_softmax(-1), y),
    "cooled log_prob": lambda z, y, t: at(F.log_softmax(z / 2, -1), y),
    "logsumexp": lambda z, y, t: z.logsumexp(-1),
    "logit": lambda z, y, t: at(z, y),
    "loss": lambda z, y, t: flat_loss(z, y, reduction="none", label_smoothing=0.2).view(y.shape),
    "entropy": lambda z, y, t: entropy(z),
    "kl": lambda z, y, t: token_kl(z, t),
    "reverse": lambda z, y, t: token_kl(t, z),
}
ARITHMETIC = {
    "mean": lambda values, y: values.mean(),
    "masked": readers.masked_mean,
    "square": lambda values, y: 0.1 * values.square().sum(0).mean(),
    "tanh": lambda values, y: values.tanh().sum(),
    "sliced": lambda values, y: -values[1:, :-1].T.sum() / 3,
    "detached": lambda values, y: values.detach().mean(),
}
VIEWS = {"all": lambda x: x, "shifted": lambda x: x[:, 1:], "transposed": lambda x: x.transpose(0, 1)}
_TERM = st.tuples(*(st.sampled_from(list(each)) for each in (VALUES, ARITHMETIC, VIEWS)))


@settings(max_examples=6)
@given(terms=st.lists(_TERM, min_size=1, max_size=3), budget=st.sampled_from([None, 4000]))
def test_random_programs(default_device, terms, budget):
    def program(*tensors):
        total = at(tensors[0].log_softmax(-1), tensors[1]).mean()
        for value, arithmetic, view in terms:
            z, y, t = map(VIEWS[view], tensors)
            total = total + ARITHMETIC[arithmetic](VALUES[value](z, y, t), y)
        return total

    torch.manual_seed(0)
    compiled = compiled_with_lossfuse(fn := from_hidden(program), budget=budget)
    assert_matches_eager(compiled, fn, *inputs(), scale=10.0)
    assert operators(compiled) == ["linear_readout"]
