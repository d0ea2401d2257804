"""Logits stay deferred while engines move them, join them, or offload what autograd saves."""

import weakref
from functools import partial

import pytest
import torch

from tests.support import readers
from tests.support.deferred import Layer, check, deferred_layer, is_fused, on_head
from tests.support.heads import flat_loss, gemm_count, head_inputs, head_loss, in_functional, peak_bytes, step
from thunder_lossfuse import explain, functional

pytestmark = pytest.mark.filterwarnings("ignore:thunder_lossfuse")

WAYS = {
    "cat": lambda parts: torch.cat(parts),
    "stack, and casts": lambda parts: torch.stack([each.detach() for each in parts], dim=1).double().contiguous(),
    "a move": lambda parts: parts[0].to("cpu" if parts[0].is_cuda else "meta", non_blocking=True).float(),
}


@pytest.mark.parametrize("way", WAYS)
def test_unread_they_cost_nothing_and_read_they_are_eagers(eager_device, way):
    def passed(head):
        parts = [head(each, weight) for each in hidden.chunk(2)]
        sum(map(flat_loss, parts, labels.chunk(2))).backward()
        return WAYS[way](parts)

    (hidden, weight, _, labels), head = head_inputs((4, 64), classes=2000), deferred_layer(memory_budget=200_000)
    eager = passed(Layer())
    passed(head)  # cuBLAS takes its workspace
    assert peak_bytes(partial(passed, head)) < hidden.shape[:2].numel() * 2000 * 4 / 2
    ours = passed(head)
    assert is_fused(head) and (ours.device, ours.shape, ours.dtype) == (eager.device, eager.shape, eager.dtype)
    weight.data.zero_()
    torch.testing.assert_close(ours, eager)


def test_a_gradient_passes_through_joined_logits(eager_device):
    def program(z, y):
        return flat_loss(z, y) + torch.cat([z, z * 2], 1).sin().sum()

    check(on_head(program), *head_inputs((4, 5)), whole="sin reads them")


@pytest.mark.gpu
def test_a_loss_on_another_device_gives_the_reason():
    with torch.device("cuda"):
        program = on_head(lambda z, y: flat_loss(z.cpu(), y.cpu()).cuda())
        check(program, *head_inputs((4, 5)), whole="a move to another device stands between")


def test_logits_that_a_loop_moves_away_do_not_pile_up_on_the_device(eager_device):
    (hidden, weight, *_), head, kept, copies = head_inputs((64,), classes=500), deferred_layer(), [], []
    for _ in range(6):
        with torch.no_grad():
            logits = head(hidden, weight)
        copies.append(weakref.ref(logits.calls[0]().operands.hidden))
        kept.append(WAYS["a move"]([logits]))
    assert [each() is None for each in copies] == [True] * 4 + [False] * 2


def _offloading(seen):
    def pack(tensor):
        seen.append(tensor.numel())
        return tensor.device, tensor.to("cpu", copy=True)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0]))


@pytest.mark.parametrize("around_the_head", ["none", "the same", "others"])
@pytest.mark.parametrize("name", ["a soft cap", "z-loss and accuracy", "PPO with an entropy bonus"])
def test_under_hooks_that_offload(eager_device, name, around_the_head):
    def program(head, hidden, weight, bias, labels):
        hooks = _offloading([] if head is not deferred else seen)
        with {"none": torch.enable_grad(), "the same": hooks, "others": torch.autograd.graph.save_on_cpu()}[
            around_the_head
        ]:
            logits = head(hidden, weight, bias)
        with hooks:
            return readers.WITH_LABELS[name](logits, labels)

    seen, deferred, args = [], deferred_layer(), head_inputs((4, 5))
    check(program, *args)
    program(deferred, *args)
    assert is_fused(deferred) and max(seen, default=0) <= 4 * 5


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_functional_gives_such_hooks_nothing_and_survives_a_write(eager_device, as_a_large_head, reduction):
    def loss(fn, hidden, weight, labels):
        own = hidden * 1, weight * 1
        with _offloading(seen):
            result = fn(*own, None, labels, reduction=reduction)
        for each in own:
            each.data.zero_()
        return result

    (hidden, weight, _, labels), seen = head_inputs(ignored=0), []
    run = partial(step, partial(loss, in_functional), hidden, weight, labels)
    assert gemm_count(run, 24, weight) == (3 if reduction == "mean" else 4) and not seen
    torch.testing.assert_close(run(), step(partial(loss, head_loss), hidden, weight, labels))
    assert weight.numel() in seen


def test_a_second_backward_pass_under_such_hooks_needs_its_graph():
    hidden, weight, _, labels = head_inputs()
    with _offloading([]):
        loss = functional.linear_cross_entropy(hidden, weight, labels)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight, retain_graph=each) for each in (True, False)))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_explain_names_the_line_that_reads_what_was_joined():
    (hidden, weight, *_), head = head_inputs(), deferred_layer()
    torch.cat([head(hidden, weight)] * 2).std()
    assert "test_passed_along.py" in explain(head) and "std reads them" in explain(head)
