"""Scales and soft caps before a loss, and weighted sums beside it."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import check, compiled_with_lossfuse, distribution, leaf, rewritten_operations
from thunder_lossfuse import explain
from thunder_lossfuse._thunder.traces.registry import is_operator


def reads_its_input(compiled):
    return next(bsym for bsym in rewritten_operations(compiled) if is_operator(bsym.sym)).args[0].name == "x"


SCALINGS = {
    "temperature": lambda x: x.float() / 0.7,
    "negative": lambda x: (-1.5 * x).float() * 2,
    "soft cap": lambda x: (torch.tanh(x / 3) * 3).float(),
    "cap and temperature": lambda x: (5 * (x.float() * 0.3).tanh()) / 2,
}
LOSSES = {
    "cross_entropy": lambda z, y, p: F.cross_entropy(z, y, p[0], label_smoothing=0.1),
    "soft_cross_entropy": lambda z, y, p: F.cross_entropy(z, p),
    "softmax": lambda z, y, p: z.softmax(-1),
    "log_softmax": lambda z, y, p: z.log_softmax(-1),
    "logsumexp": lambda z, y, p: z.logsumexp(-1),
    "kl_div": lambda z, y, p: F.kl_div(z.log_softmax(-1), p, reduction="sum"),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("scaling", "dtype"),
    [("temperature", torch.float32), ("negative", torch.float16), ("soft cap", torch.float32)],
)
def test_scaling_is_absorbed(device, loss, scaling, dtype):
    args = leaf(4, 37, dtype=dtype), torch.tensor([0, -100, 36, 5]), distribution(4, 37)
    compiled = check(lambda x, y, p: LOSSES[loss](SCALINGS[scaling](x), y, p), *args, uses=loss, scale=1)
    assert reads_its_input(compiled) and ("soft cap" if "cap" in scaling else "scale") in explain(compiled)


@pytest.mark.parametrize("reduction", ["none", "batchmean"])
def test_student_and_teacher_scale_apart(device, reduction):
    def fn(x, t):
        log_q, p = SCALINGS["cap and temperature"](x).log_softmax(-1), SCALINGS["temperature"](t).softmax(-1)
        return F.kl_div(log_q, p, reduction=reduction)

    assert reads_its_input(check(fn, leaf(4, 37), leaf(4, 37), uses="kl_div", scale=1))


def test_scaling_under_a_log_softmax_before_nll_loss(device):
    compiled = check(
        lambda x, y: F.nll_loss((x / 3).log_softmax(1), y), leaf(4, 9), torch.randint(9, (4,)), uses="cross_entropy"
    )
    assert reads_its_input(compiled)


def test_huge_scaled_logits(device):
    x = torch.full((1, 3), 1e30, requires_grad=True)
    check(lambda x, y: F.cross_entropy(x / 3, y), x, torch.tensor([0]), uses="cross_entropy")


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("cross_entropy", lambda x, y: F.cross_entropy(2 / x, y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(torch.div(2, x), y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(torch.div(x.detach(), 2, rounding_mode="floor"), y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(x * 0, y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(x * x, y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(x.tanh().tanh(), y)),
        ("cross_entropy", lambda x, y: F.cross_entropy(x / x[:1, :1], y)),
        ("cross_entropy", lambda x, y: (F.cross_entropy(z := x / 2, y), z)),
        ("softmax", lambda x, y: (y * 0.5).softmax(0)),
        ("nll_loss", lambda x, y: F.nll_loss(x * 2, y)),
        ("kl_div", lambda x, y: F.kl_div(x * 2, x.abs() / 3, reduction="sum")),
        ("soft_cross_entropy", lambda x, y: F.cross_entropy(x + 1, x / 3)),
    ],
)
def test_other_arithmetic_stays(name, fn):
    assert not reads_its_input(check(fn, leaf(4, 9), torch.randint(9, (4,)), uses=name, scale=10))


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_a_changed_temperature_is_not_served_from_the_cache(cache):
    def fn(x, y, temperature):
        return F.cross_entropy(x / temperature, y)

    compiled, args = compiled_with_lossfuse(fn, cache=cache), (leaf(4, 9), torch.randint(9, (4,)))
    for temperature in (2.0, 0.5):
        torch.testing.assert_close(compiled(*args, temperature), fn(*args, temperature))
    assert reads_its_input(compiled) == (cache == "constant values")
