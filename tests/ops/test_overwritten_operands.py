"""Writes to the operands of a loss, before or after it reads them."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import check, compiled_with_lossfuse, leaf


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("through_view", [False, True])
def test_logits_overwritten_before_the_loss(device, through_view, training):
    def fn(x, y):
        logits = x + 1
        log_probabilities = logits.log_softmax(-1)
        (logits.view(-1) if through_view else logits).mul_(3)
        return F.nll_loss(log_probabilities, y)

    check(fn, leaf(4, 5).requires_grad_(training), torch.randint(5, (4,)), uses="cross_entropy")


def test_log_probabilities_overwritten_before_the_loss(device):
    def fn(x, y):
        log_probabilities = x.log_softmax(-1)
        log_probabilities.mul_(3)
        return F.nll_loss(log_probabilities, y)

    check(fn, torch.randn(4, 5), torch.randint(5, (4,)), uses=["log_softmax", "nll_loss"])


def test_logits_overwritten_after_the_loss(device, via):
    def fn(x, y):
        logits = x + 1
        loss = F.cross_entropy(logits, y)
        logits.mul_(3)
        return loss + logits.sum()

    check(fn, leaf(4, 5), torch.randint(5, (4,)), uses="cross_entropy", via=via, scale=100)


# Thunder does not know that these return their operand's memory.
HIDDEN_ALIASES = {
    "cast to the same dtype": lambda logits: logits.double(),
    "view": lambda logits: logits.ravel(),
    "view of a view": lambda logits: logits.t().moveaxis(0, 1)[1:],
    "idle dropout": lambda logits: F.alpha_dropout(logits, training=False),
    "second operand": lambda logits: torch.broadcast_tensors(torch.ones_like(logits), logits)[1],
}


@pytest.mark.parametrize("alias", HIDDEN_ALIASES)
@pytest.mark.parametrize("made", ["before", "after"])
def test_logits_overwritten_through_a_hidden_alias(device, alias, made):
    def fn(hidden, head, y):
        logits = hidden @ head
        early = HIDDEN_ALIASES[alias](logits)
        loss = F.cross_entropy(logits, y)
        overwritten = early if made == "before" else HIDDEN_ALIASES[alias](logits)
        return loss, overwritten.mul_(-2).detach()

    hidden, head = leaf(4, 3, dtype=torch.float64), torch.randn(3, 5, dtype=torch.float64)
    check(fn, hidden, head, torch.randint(5, (4,)), uses="cross_entropy", scale=100)


def test_an_overwrite_outside_the_trace_raises(device):
    def fn(x, w, y):
        logits = x @ w
        loss = F.cross_entropy(logits, y)
        torch._dynamo.graph_break()
        return loss, logits.mul_(3)

    loss, _ = compiled_with_lossfuse(fn, "thunderfx")(leaf(4, 3), torch.randn(3, 5), torch.randint(5, (4,)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "overwrite",
    [lambda t: t.mul_(3), lambda t: t[1:].add_(t[:1].exp()), lambda t: t.t().zero_(), lambda t: t.copy_(t.exp() + 1)],
    ids=["whole", "slice", "transpose", "copy"],
)
def test_a_teacher_that_another_function_overwrites_raises(device, overwrite):
    def fn(x, t):
        return F.kl_div(x.log_softmax(-1), t.softmax(-1), reduction="sum")

    teacher = torch.randn(4, 5)
    loss = compiled_with_lossfuse(fn)(leaf(4, 5), teacher)
    compiled_with_lossfuse(overwrite)(teacher)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
