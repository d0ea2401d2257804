"""The cases that stock Thunder gets wrong or refuses, and the edges that loss kernels tend to miss."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import check, compiled_with_lossfuse, distribution, leaf, operators
from thunder_lossfuse import functional


def logits():
    return torch.tensor([[1.0, 2, 0], [0, -1, 3]], requires_grad=True)


def run(fn, x, *args, uses="cross_entropy"):
    compiled = compiled_with_lossfuse(fn)
    loss = compiled(x, *args)
    assert operators(compiled) == [uses]
    return loss, torch.autograd.grad(loss, x, torch.ones_like(loss))[0]


@pytest.mark.parametrize(("weight", "expected"), [(None, 0.7076), ([1.0, 2, 4], 0.878)])
def test_smoothing_with_an_ignored_row(device, weight, expected):
    def fn(x, y, w):
        return F.cross_entropy(x, y, w, label_smoothing=0.3)

    loss, gradient = run(fn, logits(), torch.tensor([1, -100]), weight and torch.tensor(weight))
    assert loss.item() == pytest.approx(expected, abs=5e-4)
    assert gradient[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("cross_entropy", lambda z, y, p: F.cross_entropy(z, y)),
        ("cross_entropy", lambda z, y, p: F.cross_entropy(z, y, p[0].float())),
        ("soft_cross_entropy", lambda z, y, p: F.cross_entropy(z, p)),
        ("nll_loss", lambda z, y, p: F.nll_loss(z, y)),
        ("kl_div", lambda z, y, p: F.kl_div(z, p, reduction="sum")),
        ("softmax", lambda z, y, p: z.softmax(-1)),
        ("log_softmax", lambda z, y, p: F.log_softmax(z, -1)),
        ("logsumexp", lambda z, y, p: z.logsumexp(-1)),
    ],
)
def test_autocast_gives_eagers_dtype(device, name, loss, inside):
    def with_autocast(fn):
        def wrapped(*args):
            with torch.autocast(device, torch.bfloat16):
                return fn(*args)

        return wrapped

    args = leaf(4, 9, dtype=torch.bfloat16), torch.randint(9, (4,)), distribution(4, 9, dtype=torch.bfloat16)
    compiled = compiled_with_lossfuse(with_autocast(loss) if inside else loss)
    actual, expected = (compiled if inside else with_autocast(compiled))(*args), with_autocast(loss)(*args)
    # On a GPU eager rounds the log-probabilities to bf16 before the fp32 loss.
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-2)
    assert operators(compiled) == [name]


def test_autocast_ends_with_its_context(device):
    def fn(x, y):
        with torch.autocast(device, enabled=False):
            disabled = F.cross_entropy(x, y)
        return F.cross_entropy(x, y), disabled

    compiled, args = compiled_with_lossfuse(fn), (leaf(4, 9, dtype=torch.bfloat16), torch.randint(9, (4,)))
    with torch.autocast(device, torch.bfloat16):
        assert [loss.dtype for loss in compiled(*args)] == [torch.float32, torch.bfloat16]
    assert [loss.dtype for loss in compiled(*args)] == [torch.bfloat16, torch.bfloat16]


def test_huge_logits(device):
    loss, gradient = run(F.cross_entropy, torch.full((1, 3), 1e8, requires_grad=True), torch.tensor([0]))
    assert loss.item() == pytest.approx(math.log(3))
    assert gradient[0].tolist() == pytest.approx([-2 / 3, 1 / 3, 1 / 3])


@pytest.mark.parametrize("label", [3, -1, 2**32])
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_label_out_of_range_is_never_a_plausible_loss(device, function, label, weighted):
    args = logits(), torch.tensor([1, label]), torch.ones(3) if weighted else None
    if device == "cpu":
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            compiled_with_lossfuse(function)(*args)
    else:
        loss, gradient = run(function, *args, uses=function.__name__)
        assert loss.isnan() and gradient[1].isnan().any()


def test_sum(device):
    def fn(x, y):
        return F.cross_entropy(x, y, reduction="sum")

    compiled = check(fn, logits(), torch.tensor([1, 0]), uses="cross_entropy")
    assert compiled(logits(), torch.tensor([1, 0])).item() == pytest.approx(3.473, abs=1e-3)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 5, 3, 2, 2)])
def test_classes_in_dimension_one(device, shape, via):
    labels = torch.randint(5, (2, *shape[2:]))
    check(lambda x, y: F.cross_entropy(x, y), leaf(*shape), labels, uses="cross_entropy", via=via)


def test_nll_loss_ignores_minus_100_by_default(device, via):
    compiled = check(lambda x, y: F.nll_loss(x, y), logits(), torch.tensor([1, -100]), uses="nll_loss", via=via)
    assert compiled(logits(), torch.tensor([1, -100])).item() == -2


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("log_softmax", nn.LogSoftmax(1)),
        ("log_softmax", lambda x: F.log_softmax(x)),
        ("softmax", nn.Softmax()),
        ("softmax", lambda x: torch.softmax(x, 1, x.dtype)),
        ("log_softmax", lambda x: x.log_softmax(1, x.dtype)),
        ("softmax", lambda x: F.softmax(input=x, dim=1)),
        ("logsumexp", lambda x: torch.logsumexp(input=x, dim=1)),
    ],
)
def test_signatures_that_thunder_refuses(name, fn, via):
    check(fn, logits(), uses=name, via=via, scale=1)


@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_uint8_labels_by_keyword(device, ignore_index):
    def fn(x, y):
        return F.cross_entropy(input=x, target=y, ignore_index=ignore_index)

    # 156 is what -100 wraps around to.
    check(fn, leaf(3, 200), torch.tensor([156, 2, 0], dtype=torch.uint8), uses="cross_entropy")


@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 0)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_rows(device, shape, reduction):
    def fn(x, y, w):
        return F.cross_entropy(x, y, w, reduction=reduction), F.nll_loss(x, y, reduction=reduction)

    labels = torch.zeros((shape[0], *shape[2:]), dtype=torch.int64)
    check(fn, leaf(*shape), labels, torch.ones(shape[1]), uses=["cross_entropy", "nll_loss"])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("softmax", lambda x, p: x.softmax(1)),
        ("log_softmax", lambda x, p: x.log_softmax(1)),
        ("logsumexp", lambda x, p: x.logsumexp(1)),
        ("soft_cross_entropy", lambda x, p: F.cross_entropy(x, p)),
        ("soft_cross_entropy", lambda x, p: F.cross_entropy(x, p, reduction="none")),
        ("kl_div", lambda x, p: F.kl_div(x, p, reduction="batchmean")),
        ("kl_div", lambda x, p: F.kl_div(x.log_softmax(1), p.softmax(1), reduction="sum")),
    ],
)
def test_empty_tensors(device, shape, name, fn):
    check(fn, leaf(*shape), torch.ones(shape), uses=name)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_label_ignored(device, smoothing):
    def fn(hidden, weight, y):
        return F.cross_entropy(F.linear(hidden, weight).sin(), y, label_smoothing=smoothing)

    hidden, weight, compiled = leaf(4, 8), leaf(5, 8), compiled_with_lossfuse(fn)
    loss = compiled(hidden, weight, torch.full((4,), -100))
    loss.backward()
    assert loss.isnan() and not hidden.grad.any() and not weight.grad.any()
    assert operators(compiled) == ["cross_entropy"]


def test_zero_total_weight(device):
    args = logits(), torch.tensor([1, -100]), torch.tensor([1.0, 0, 1])
    check(lambda x, y, w: F.cross_entropy(x, y, w), *args, uses="cross_entropy")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_minus_infinity_anywhere(device, smoothing):
    x = torch.randn(6, 3000)
    x[0, 0] = x[1, :2900] = x[2, 1:] = x[3] = x[4, 7] = -math.inf

    def fn(x, y):
        return F.cross_entropy(x, y, reduction="none", label_smoothing=smoothing)

    check(fn, x.requires_grad_(), torch.tensor([5, 2950, 0, 1, 7, 0]), uses="cross_entropy")


def test_an_ignored_row_of_nan_has_zero_gradient(device):
    x = torch.tensor([[1.0, 2, 0], [math.nan, math.inf, 0]], requires_grad=True)
    loss, gradient = run(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.3), x, torch.tensor([1, -100]))
    assert loss.item() == pytest.approx(0.7076, abs=1e-4)
    assert gradient[1].tolist() == [0, 0, 0]


def test_expanded_upstream_gradient(device):
    def fn(x, y):
        return F.cross_entropy(x, y, reduction="none")

    x, y, compiled = leaf(6, 9), torch.randint(9, (6,)), compiled_with_lossfuse(fn)
    for upstream in (torch.tensor(0.7).expand(6), torch.randn(12)[::2]):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, y), x, upstream) for f in (compiled, fn)))
    assert operators(compiled) == ["cross_entropy"]


@pytest.mark.parametrize(
    "view", [lambda x: x[::2, 1:10], lambda x: x[:9, :6].T, lambda x: x[0, :9].expand(6, 9), lambda x: x[3:9, ::2]]
)
def test_strided_logits_and_labels(device, view):
    x = view(torch.randn(12, 18)).requires_grad_()
    check(lambda x, y: F.cross_entropy(x, y), x, torch.randint(9, (18,))[1::3], uses="cross_entropy")


@pytest.mark.parametrize("width", [1, 2, 1023, 50257, 262147])
def test_rows_of_any_width(device, width):
    x = leaf(3, width, dtype=torch.bfloat16)
    check(lambda x, y: F.cross_entropy(x, y), x, torch.tensor([0, width - 1, width // 2]), uses="cross_entropy")


def test_loss_scaling_comes_before_rounding(device):
    x, y = torch.randn(64, 30000, dtype=torch.float16, requires_grad=True), torch.randint(30000, (64,))
    compiled = compiled_with_lossfuse(lambda x, y: F.cross_entropy(x.float(), y))
    (gradient,) = torch.autograd.grad(compiled(x, y) * 2**16, x)
    exact = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(F.cross_entropy(exact, y) * 2**16, exact)
    # Unscaled, most of these gradients are subnormal in fp16, with errors far above one rounding.
    torch.testing.assert_close(gradient.double(), expected, rtol=1e-3, atol=1e-7)
    assert operators(compiled) == ["cross_entropy"]


def test_a_half_precision_mean_stays_finite(device):
    x = torch.tensor([[0.0, 20.0]], dtype=torch.float16).repeat(8192, 1).requires_grad_()
    loss, _ = run(F.cross_entropy, x, torch.zeros(8192, dtype=torch.int64))
    assert loss.dtype == torch.float16 and loss.item() == 20


def test_backward_twice_and_the_same_bits_twice(device, separate_readers):
    def fn(x, y, t):
        return F.cross_entropy(x, y) + F.kl_div(x.log_softmax(-1), t.softmax(-1), reduction="batchmean")

    x, y, t = leaf(12, 5000), torch.randint(5000, (12,)), torch.randn(12, 5000)
    before, compiled = x.detach().clone(), compiled_with_lossfuse(fn)
    loss, again = compiled(x, y, t), compiled(x, y, t)
    first, second, third = (torch.autograd.grad(each, x, retain_graph=True)[0] for each in (loss, loss, again))
    assert torch.equal(loss, again) and torch.equal(first, second) and torch.equal(first, third)
    assert torch.equal(x, before)
    assert operators(compiled) == ["cross_entropy", "kl_div"]


@pytest.mark.parametrize("from_logits", [False, True])
def test_kl_target_of_zero_contributes_zero(device, from_logits):
    def fn(x, p):
        return F.kl_div(x.log_softmax(-1) if from_logits else x, p, reduction="sum")

    target = torch.tensor([[0.0, 1, 0], [0, 0, 0]], requires_grad=True)
    compiled = check(fn, logits(), target, uses="kl_div")
    assert compiled(logits(), target).item() == pytest.approx(0.4076 if from_logits else -2, abs=1e-4)


def test_kl_target_that_does_not_sum_to_one(device):
    x, p = logits(), torch.tensor([[0.5, 2, 0], [0.1, 0.1, 0.1]])
    _, gradient = run(lambda x, p: F.kl_div(x.log_softmax(-1), p, reduction="sum"), x, p, uses="kl_div")
    torch.testing.assert_close(gradient, x.softmax(-1) * p.sum(-1, keepdim=True) - p)


def test_kl_batchmean_divides_by_dimension_zero(device):
    x, p = leaf(2, 5, 3), distribution(2, 5, 3)
    loss, _ = run(lambda x, p: F.kl_div(x, p, reduction="batchmean"), x, p, uses="kl_div")
    torch.testing.assert_close(loss, (p * (p.log() - x)).sum() / 2)


def test_second_derivatives_raise():
    x, compiled = logits(), compiled_with_lossfuse(F.cross_entropy)
    (gradient,) = torch.autograd.grad(compiled(x, torch.tensor([1, 0])), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"differentiate twice|does not require grad"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_mean_of_one_ignored_label_without_a_batch(device, smoothing):
    """Eager's is NaN, but 0 on a GPU without smoothing."""
    x, y = torch.randn(5, requires_grad=True), torch.tensor(-100)
    expected = torch.tensor(0.0 if device == "cuda" and not smoothing else torch.nan)
    for fn in (compiled_with_lossfuse(F.cross_entropy), functional.cross_entropy, F.cross_entropy):
        loss = fn(x, y, label_smoothing=smoothing)
        torch.testing.assert_close(loss, expected, equal_nan=True)
        assert not torch.autograd.grad(loss, x)[0].any()
