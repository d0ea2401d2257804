"""A program may change whatever eager's backward pass would not read, though ours makes the logits again from it."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.deferred import deferred_layer, is_fused
from tests.support.heads import peak_bytes
from tests.support.helpers import compiled_with_lossfuse, operators
from thunder_lossfuse import functional

NAMES = ("labels", "hidden", "weight", "bias", "teacher's hidden", "teacher's weight", "teacher's bias")
# What trains, and what changes before the backward pass.
CHANGES = {
    "the teacher and the bias": (("hidden", "weight", "bias"), NAMES[3:]),
    "the hidden states of a frozen head": (("hidden",), ("hidden",)),
    "the weight, beside frozen hidden states": (("weight",), ("weight",)),
}


def _in_torch(linear, reduction, labels, *heads):
    losses = readers.token_kl(linear(*heads[:3]), linear(*heads[3:]), 1.0)
    return losses.sum() if reduction == "sum" else losses.square()


def _in_functional(reduction, labels, hidden, weight, bias, *teacher):
    options = {"linear_bias": bias, "teacher_bias": teacher[2], "reduction": reduction}
    losses = functional.linear_kl_div(hidden, weight, *teacher[:2], **options)
    return losses if reduction == "sum" else losses.square()


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("front_end", ["functional", "defer_logits", "jit"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_the_backward_pass(default_device, name, front_end, reduction):
    def gradients(fn, is_visible):
        leaves = {key: each.detach().clone().requires_grad_(key in trained) for key, each in given.items()}
        args = leaves | {"hidden": leaves["hidden"] * 1}
        loss = fn(*args.values()).sum()
        with torch.no_grad():
            for key in changed:
                (args[key] if is_visible else args[key].data).mul_(-0.5)
        inputs = [leaves[key] for key in trained]
        # The second pass may not fall back on the changed operands.
        return [torch.autograd.grad(loss, inputs, retain_graph=keeps) for keeps in (True, False)]

    def plain(*args):
        return _in_torch(F.linear, reduction, *args)

    (trained, changed), given, layer = CHANGES[name], dict(zip(NAMES, readers.inputs(), strict=True)), deferred_layer()
    ours = {
        "functional": lambda *args: _in_functional(reduction, *args),
        "defer_logits": lambda *args: _in_torch(layer, reduction, *args),
        "jit": compiled_with_lossfuse(plain),
    }[front_end]
    for is_visible in (False, True):
        torch.testing.assert_close(gradients(ours, is_visible), gradients(plain, is_visible), rtol=1e-4, atol=1e-4)
    assert front_end != "jit" or operators(ours) == ["linear_readout"]
    assert front_end != "defer_logits" or is_fused(layer)


def test_what_eager_saves_may_not_change(eager_device):
    labels, hidden, weight, *_ = readers.inputs()
    loss = functional.linear_log_probs(hidden, weight, labels)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.sum().backward()


def test_a_second_derivative_after_a_change_is_an_error(eager_device):
    labels, hidden, weight, bias, *_ = readers.inputs()
    loss = functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias)
    bias.detach().mul_(2)
    with pytest.raises(RuntimeError, match="a second derivative needs it"):
        torch.autograd.grad(loss, hidden, create_graph=True)


@pytest.mark.parametrize(("reduction", "copies"), [("sum", 0), ("none", 1)])
def test_the_teacher_is_copied_once_and_only_if_the_backward_pass_reads_it(eager_device, reduction, copies):
    hidden, weight = torch.randn(2, 4, requires_grad=True), torch.randn(256, 4, requires_grad=True)
    teacher, losses = (torch.randn(2, 512), torch.randn(256, 512)), []

    def calls():
        losses.extend(
            functional.linear_kl_div(hidden, weight, *teacher, reduction=reduction) for _ in range(1 + 7 * copies)
        )

    assert peak_bytes(calls) // teacher[1].nbytes == copies
