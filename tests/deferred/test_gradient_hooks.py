"""A hook on the logits' gradient runs as in eager. It leaves the head fused unless it reads that gradient."""

import gc
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import readers
from tests.support.deferred import Layer, check, deferred_layer, is_fused, on_head
from tests.support.heads import flat_loss, gemm_count, head_inputs, step
from tests.support.helpers import as_list, leaf
from thunder_lossfuse import explain

pytestmark = [pytest.mark.filterwarnings("ignore:thunder_lossfuse")]

FUSED = {
    "ignores it": lambda grad: None,
    "returns it": lambda grad: grad,
    "looks at its shape": lambda grad: grad / grad.shape[0] if grad.is_floating_point() else None,
    "divides it": lambda grad: grad / 4,
    "multiplies it twice": lambda grad: -0.5 * torch.mul(grad, 3),
}
READING = {
    "logs its norm": lambda grad: grad.norm().item() and None,
    "clips it": lambda grad: grad.clamp(-0.01, 0.01),
    "zeroes it": torch.zeros_like,
    "scales it in place": lambda grad: grad.mul_(3),
    "flips it": lambda grad: grad.flip(0),
}
PROGRAMS = [flat_loss, readers.z_loss, readers.clipped_policy, readers.loop_over_rows, readers.stored_top_k]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("name", FUSED | READING)
def test_a_hook(eager_device, name, is_late):
    def hook(grad):
        calls.append(grad.shape)
        return (FUSED | READING)[name](grad)

    def hooked(program, z, y):
        result = program(z, y) if is_late else None
        z.register_hook(hook)
        return result if is_late else program(z, y)

    for program in PROGRAMS:
        calls, args = [], head_inputs((4, 5))
        check(on_head(partial(hooked, program)), *args, whole="a hook" if name in READING else None, steps=2)
        assert calls == [(4, 5, 43)] * 6  # in each step, once here and twice in eager


def test_a_hook_that_scales_takes_no_further_gemm(eager_device, as_a_large_head):
    def program(head, hidden, weight, labels):
        (logits := head(hidden, weight)).register_hook(lambda grad: grad / 2)
        return flat_loss(logits, labels)

    hidden, weight, _, labels = head_inputs(ignored=0)
    head = check(program, hidden, weight, labels)
    assert gemm_count(partial(step, partial(program, head), hidden, weight, labels), 24, weight) == 3


def _tensors(head, hidden, weight, bias, low, up, tau, labels):
    """Each tensor between the layers and the losses, and those losses."""
    base, adapter = head(hidden, weight), head(low, up)
    biased = head(hidden.flip(0), weight) + bias
    scaled = biased.double() / tau
    log_p = scaled[:, 1:].log_softmax(-1)
    p = scaled.softmax(-1)
    normalized = biased - biased.logsumexp(-1, keepdim=True)
    adapted = base + adapter * 0.5
    losses = readers.at(log_p, labels[:, 1:]).mean(), (p * scaled.log_softmax(-1)).sum(-1).mean()
    losses += readers.at(normalized, labels).mean(), flat_loss(adapted, labels), flat_loss(biased, labels)
    return [base, adapter, biased, scaled, log_p, p, normalized, adapted], losses


@settings(max_examples=80)
@given(
    st.lists(
        st.tuples(st.integers(0, 7), st.sampled_from([*FUSED, "clips it", "zeroes it", "logs its norm"])), max_size=3
    )
)
def test_hooks_anywhere_give_eagers_gradients(hooks):
    def gradients(head):
        tensors, losses = _tensors(head, *args)
        for place, name in hooks:
            tensors[place].register_hook((FUSED | READING)[name])
        return torch.autograd.grad(sum(losses), args[:-1])

    torch.manual_seed(0)
    hidden, weight, bias, labels = head_inputs((4, 5))
    args, head = (hidden, weight, bias, leaf(4, 5, 2), leaf(43, 2), leaf(4, 1, 1).exp(), labels), deferred_layer()
    torch.testing.assert_close(gradients(head), gradients(Layer()), rtol=1e-4, atol=1e-5)
    assert is_fused(head) or not {name for _, name in hooks} <= {"ignores it", "returns it"}, explain(head)


def test_a_removed_hook_and_a_second_backward_pass(eager_device):
    def gradients(head):
        loss = flat_loss(logits := head(*operands), labels)
        with logits.register_hook(lambda grad: grad * 2):
            first = torch.autograd.grad(loss, operands, retain_graph=True)
        return first, torch.autograd.grad(loss, operands)

    (*operands, labels), head = head_inputs(), deferred_layer()
    torch.testing.assert_close(gradients(head), gradients(Layer()))
    assert is_fused(head)


def test_a_hook_that_changes_the_shape_raises():
    *operands, labels = head_inputs()
    (logits := deferred_layer()(*operands)).register_hook(lambda grad: grad[:1])
    with pytest.raises(RuntimeError, match="changed the size"):
        flat_loss(logits, labels).backward()


def test_a_loss_that_is_kept_holds_no_operands_through_a_hook():
    (hidden, weight, bias, labels), head = head_inputs((4, 5)), deferred_layer()
    gc.disable()
    try:
        (logits := head(hidden, weight, bias)).register_hook(lambda grad: grad / 2)
        (call,) = logits.calls
        copy = weakref.ref(call().operands.weight.untyped_storage())
        (loss := as_list(readers.z_loss(logits, labels))[0]).backward()
        del logits
        assert loss.grad_fn and copy() is None
    finally:
        gc.enable()


def test_under_compiled_autograd():
    def gradients(head):
        operands = [each.detach().requires_grad_() for each in args]
        (logits := head(*operands)).register_hook(lambda grad: grad / 2)
        loss = readers.z_loss(logits, labels)[0]
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return [each.grad for each in operands]

    *args, labels = head_inputs((4, 5))
    torch.testing.assert_close(gradients(deferred_layer()), gradients(Layer()))
