"""Confident tokens and small divergences, where the answer is a small difference of large numbers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.deferred import deferred_layer
from tests.support.heads import BUDGETS, head_inputs, step, tune
from tests.support.helpers import compiled_with_lossfuse, operators
from tests.support.readers import at, entropy
from thunder_lossfuse import functional


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("interpreter", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def after_cublas(request, monkeypatch, as_a_large_head):
    """Runs `functional` and `defer_logits` in torch's operations, and on the pass after cuBLAS."""
    if request.param == "interpreter":
        tune(monkeypatch, has_kernels=True)
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield


def relative_errors(found, exact):
    return [((ours - right).norm() / right.norm()).item() for ours, right in zip(found, exact, strict=True)]


def in_float64(fn, *args):
    return step(fn, *(each.detach().double().requires_grad_(each.requires_grad) for each in args))


def confident_head(dtype, classes=203):
    """Each token's label has a log-probability near -1e-7, and all logits are exact in bf16."""
    labels = torch.arange(8) * 23
    weight = torch.randint(-2, 3, (classes, 8)) / 4
    weight[labels, torch.arange(8)] = 21.5
    return torch.eye(8, dtype=dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def _several(labels):
    return torch.stack([labels, labels + 1], -1)


# Each takes the hidden states, the weight and the labels. The first runs on our head, and the second on logits.
CONFIDENT = {
    "cross-entropy": (functional.linear_cross_entropy, F.cross_entropy),
    "each token": (
        partial(functional.linear_log_probs, temperature=1.0),
        lambda z, y: at(z.log_softmax(-1), y),
    ),
    "with an entropy": (
        lambda *args, **options: sum(functional.linear_statistics(*args, entropy=True, **options)[:2]),
        lambda z, y: at(z.log_softmax(-1), y) + entropy(z),
    ),
    "among several labels": (
        lambda h, w, y, **options: functional.linear_statistics(h, w, _several(y), **options).log_probs[:, 0],
        lambda z, y: at(z.log_softmax(-1), y),
    ),
    "the top class": (
        lambda h, w, y, **options: functional.linear_statistics(h, w, top_k=1, **options).top_log_probs,
        lambda z, y: z.log_softmax(-1).topk(1).values,
    ),
}


@pytest.mark.parametrize(("dtype", "budget"), [(torch.float32, None), (torch.bfloat16, BUDGETS[2])])
@pytest.mark.parametrize("name", CONFIDENT)
@pytest.mark.usefixtures("after_cublas")
def test_a_confident_token_keeps_its_loss_and_its_gradient(name, dtype, budget):
    (*operands, labels), (ours, plain) = confident_head(dtype), CONFIDENT[name]
    exact = in_float64(lambda h, w: plain(F.linear(h, w), labels), *operands)
    assert exact[0].abs().min() > 5e-8 and exact[0].abs().max() < 5e-6
    found = step(lambda h, w: ours(h, w, labels, memory_budget=budget), *operands)
    assert max(relative_errors(found, exact)) < (1e-4 if dtype is torch.float32 else 0.01)


@pytest.mark.usefixtures("after_cublas")
def test_a_confident_token_that_a_later_reader_asks_for():
    def program(head, hidden, weight):
        logits = head(hidden, weight)
        logits.logsumexp(-1)
        return at(logits.log_softmax(-1), labels)

    *operands, labels = confident_head(torch.float32)
    exact = in_float64(partial(program, F.linear), *operands)
    assert max(relative_errors(step(partial(program, deferred_layer()), *operands), exact)) < 1e-4


@pytest.mark.usefixtures("after_cublas")
def test_a_learned_temperature_of_confident_tokens_among_others():
    def ours(hidden, temperature):
        return functional.linear_log_probs(hidden, weight.detach(), labels, temperature=temperature)

    def plain(hidden, temperature):
        return at((F.linear(hidden, weight.detach().double()) / temperature).log_softmax(-1), labels)

    hidden, weight, labels = confident_head(torch.float32)
    operands = hidden.detach() * torch.tensor([1.0, 0.25] * 4), torch.ones(8, 1, requires_grad=True)
    for found, right in zip(step(ours, *operands), in_float64(plain, *operands), strict=True):
        torch.testing.assert_close(found.double(), right, rtol=1e-3, atol=0)


def divergence(beta, hidden, weight, bias, *teacher):
    log_q, log_p = (F.linear(*each).log_softmax(-1) for each in ((hidden, weight, bias), teacher))
    if beta in (0, 1):
        log_q, log_p = (log_q, log_p) if beta == 0 else (log_p, log_q)
        return (log_p.exp() * (log_p - log_q)).sum(-1)
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return (beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)).sum(-1)


def our_divergence(beta, hidden, weight, bias, *teacher, **options):
    biases = {"linear_bias": bias, "teacher_bias": teacher[2]}
    return functional.linear_js_div(hidden, weight, *teacher[:2], beta=beta, **biases, **options)


def student_near_its_teacher(dtype=torch.bfloat16, classes=203):
    """Their KL divergence is below 1e-3, and their logits so large that bf16 would round them by more."""
    hidden, weight, bias, _ = head_inputs((24,), 32, classes, dtype)
    bias.data += 12
    teacher = hidden.detach(), (weight + 0.006 * torch.randn_like(weight)).detach(), bias.detach()
    return hidden, weight, bias, *teacher


@pytest.mark.parametrize(("reduction", "budget"), [("sum", None), ("none", 30_000), ("none", 8_000)])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.usefixtures("after_cublas")
def test_a_small_divergence_in_bf16(beta, reduction, budget):
    args, reduced = student_near_its_teacher(), torch.sum if reduction == "sum" else torch.clone
    exact = in_float64(lambda *each: reduced(divergence(beta, *each)), *args)
    assert 5e-5 < exact[0].sum() / 24 < 1e-3
    found = step(partial(our_divergence, beta, reduction=reduction, memory_budget=budget), *args)
    assert max(relative_errors(found, exact)) < 0.01


def test_a_small_divergence_under_thunder(chunk_device, via):
    def fn(hidden, weight, bias, *teacher):
        return functional.linear_kl_div(hidden, weight, *teacher[:2], linear_bias=bias, teacher_bias=teacher[2])

    args, compiled = student_near_its_teacher(), compiled_with_lossfuse(fn, via)
    exact = in_float64(lambda *each: divergence(0.0, *each).mean(), *args)
    assert max(relative_errors(step(compiled, *args), exact)) < 0.01
    assert operators(compiled) == ["linear_readout"]


def test_a_small_divergence_in_torchs_own_operations(eager_device):
    """As for a second derivative."""
    args = student_near_its_teacher()
    exact = in_float64(lambda *each: divergence(0.0, *each).mean(), *args)
    with torch.autocast(eager_device, torch.bfloat16):
        found = torch.autograd.grad(our_divergence(0.0, *args), args[:3], create_graph=True)
    assert max(relative_errors(found, exact[1:])) < 0.01


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.usefixtures("after_cublas")
def test_the_gradient_of_a_divergence_between_two_confident_models(beta):
    hidden, weight, _ = confident_head(torch.float32)
    bias = torch.zeros(len(weight), requires_grad=True)
    args = (
        hidden,
        weight,
        bias,
        hidden.detach(),
        weight.detach().flip(0).clamp(max=0.5) + weight.detach(),
        bias.detach(),
    )
    exact = in_float64(partial(divergence, beta), *args)
    assert max(relative_errors(step(partial(our_divergence, beta, reduction="none"), *args)[1:], exact[1:])) < 0.01
