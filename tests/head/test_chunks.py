"""The fused linear layer's numbers."""

from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.heads import (
    BUDGETS,
    FUSED,
    flat_loss,
    gemm_count,
    head_inputs,
    head_loss,
    in_functional,
    peak_bytes,
    step,
    tune,
)
from tests.support.helpers import (
    DTYPES,
    assert_as_accurate,
    assert_matches_eager,
    check,
    chunked_calls,
    compiled_with_lossfuse,
    extended,
    operators,
)
from thunder_lossfuse import LossFuseExecutor, functional

pytestmark = pytest.mark.usefixtures("as_a_large_head")

REDUCTIONS = ["mean", "sum", "none"]


@pytest.mark.parametrize(
    ("dtype", "reduction", "budget"),
    [
        (extended if (row + column) % 2 else pytest.param)(dtype, REDUCTIONS[(row + column) % 3], budget)
        for row, dtype in enumerate(DTYPES)
        for column, budget in enumerate(BUDGETS)
    ],
)
def test_every_option_together(chunk_device, dtype, reduction, budget):
    def fn(hidden, weight, bias, labels, class_weights):
        logits = F.linear(hidden, weight, bias)
        logits = 4 * torch.tanh((logits if dtype is torch.float64 else logits.float()) * 0.2)
        return flat_loss(logits, labels, class_weights, reduction=reduction, label_smoothing=0.1)

    class_weights = (torch.rand(203) + 0.5).to(torch.promote_types(dtype, torch.float32))
    check(fn, *head_inputs((2, 32), classes=203, dtype=dtype), class_weights, uses=FUSED, budget=budget, norm=2)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignored", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_none_some_or_all_rows_ignored(default_device, dtype, ignored, reduction):
    args = head_inputs(ignored=ignored, dtype=dtype)
    for budget in BUDGETS:
        ours = partial(in_functional, reduction=reduction, memory_budget=budget)
        assert_matches_eager(ours, partial(head_loss, reduction=reduction), *args, norm=2)


def test_with_every_label_ignored_the_gradients_are_zero_whatever_the_upstream_value(chunk_device):
    args = head_inputs(ignored=1.0)
    for fn in (head_loss, lambda *args: head_loss(*args, reduction="sum") / (args[-1] >= 0).sum()):
        compiled = compiled_with_lossfuse(fn)
        loss, *gradients = step(compiled, *args)
        assert loss.isnan() and not any(each.any() for each in gradients) and operators(compiled) == [FUSED]


@pytest.mark.parametrize(("reduction", "budget"), [("mean", None), ("none", 4_000)])
def test_a_small_layer_masks_its_ignored_rows_without_a_sync(kernel_device, monkeypatch, reduction, budget):
    tune(monkeypatch, least_work_for_sync=2**30)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    *operands, labels = head_inputs(classes=203, dtype=torch.float16)
    fn = partial(head_loss, reduction=reduction, label_smoothing=0.1)
    compiled = check(fn, *operands, labels, class_weights := torch.rand(203), uses=FUSED, budget=budget, norm=2)
    if kernel_device == "cuda":
        labels[5] = 203
        assert all(each.isnan().any() for each in step(compiled, *operands, labels, class_weights))


def test_an_ignored_row_may_hold_nan(default_device):
    hidden, weight, bias, labels = head_inputs()
    labels[3] = -100
    expected = step(head_loss, hidden, weight, bias, labels)
    hidden.detach()[3] = torch.nan
    torch.testing.assert_close(step(in_functional, hidden, weight, bias, labels), expected)


@pytest.mark.parametrize("budget", BUDGETS)
def test_classes_that_a_bias_rules_out(chunk_device, budget):
    hidden, weight, bias, labels = head_inputs(classes=203)
    bias.detach()[:140] = -torch.inf
    check(head_loss, hidden, weight, bias, labels.where(labels < 0, 140 + labels % 63), uses=FUSED, budget=budget)


@pytest.mark.parametrize("label", [43, -1, 2**40])
def test_a_label_out_of_range_is_an_error(default_device, label):
    *operands, labels = head_inputs()
    labels[5] = label
    for fn in (compiled_with_lossfuse(head_loss), in_functional):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            fn(*operands, labels)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (2, 0)])
def test_one_row_or_none(default_device, rows):
    def fn(hidden, weight, bias, labels):
        logits = F.linear(hidden, weight, bias)
        return F.cross_entropy(logits.movedim(-1, 1) if len(rows) > 1 else logits, labels, reduction="sum")

    args = head_inputs(rows, ignored=0.0)
    assert_matches_eager(partial(in_functional, reduction="sum"), fn, *args)
    if len(rows) < 2:
        check(fn, *args, uses=FUSED)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_strided_operands(default_device, ignored, budget):
    hidden, weight, bias, labels = (each.detach() for each in head_inputs((3, 9), classes=203, ignored=ignored))
    for strided_weight in (weight.T.contiguous().T, weight.repeat(1, 2)[:, ::2]):
        operands = hidden.transpose(0, 1)[1:], strided_weight, bias.repeat(2)[::2]
        args = *(each.requires_grad_() for each in operands), labels.T[1:]
        assert_matches_eager(partial(in_functional, memory_budget=budget), head_loss, *args)


@pytest.mark.parametrize("chunks", [1, 2, 3, 4, 8, 64, 512])
@pytest.mark.parametrize("classes", [40, 1003])
def test_the_bf16_error_at_any_chunk_count(default_device, monkeypatch, classes, chunks):
    tune(monkeypatch, chunk_rows=-(-1024 // chunks), chunk_stretch=1.01)
    hidden, weight, bias, labels = head_inputs((1024,), classes=classes, dtype=torch.bfloat16, ignored=0.0)
    weight.detach().mul_(0.05)  # as at the start of training, where eager's own error is least
    args, wide = (
        (hidden, weight, bias, labels),
        [each.detach().double().requires_grad_() for each in (hidden, weight, bias)],
    )
    for value in (1.0, 3.0):
        runs = (in_functional, args), (head_loss, args), (head_loss, (*wide, labels))
        results = [step(lambda *args, fn=fn, value=value: value * fn(*args), *each) for fn, each in runs]
        assert results[0][0].item() == pytest.approx(results[2][0].item(), rel=2e-4)
        for result in list(zip(*results, strict=True))[1:]:
            assert_as_accurate(*result, torch.finfo(torch.float32).eps, norm=2)


@pytest.mark.parametrize("budget", [None, 100_000, 4_000])
@pytest.mark.parametrize("autocasts", [False, True])
def test_fp16_loss_scaling(chunk_device, autocasts, budget):
    """Without the scale, these gradients are below fp16's range."""

    def fn(hidden, weight, labels):
        with torch.autocast(chunk_device, torch.float16, enabled=autocasts):
            return 2.0**22 * flat_loss(F.linear(hidden, weight).float() * 2.0**-20, labels)

    hidden, weight, _, labels = head_inputs((48,), classes=203, dtype=torch.float32 if autocasts else torch.float16)
    check(fn, hidden, weight, labels, uses=FUSED, budget=budget, norm=2)
    assert step(fn, hidden, weight, labels)[2].abs().median() > 0


def test_a_loss_scale_that_is_too_large_shows_as_infinity(chunk_device):
    compiled = compiled_with_lossfuse(head_loss)
    gradients = step(compiled, *head_inputs(dtype=torch.float16), upstream=torch.tensor(2.0**24))[1:]
    assert all(each.isinf().any() for each in gradients) and operators(compiled) == [FUSED]


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16])
def test_autocast(default_device, via, hidden_dtype, budget):
    def under_autocast(fn):
        return torch.autocast(default_device, torch.bfloat16)(fn)

    hidden, *others = head_inputs((64,), classes=203)
    args = hidden.detach().to(hidden_dtype).requires_grad_(), *others
    compiled = compiled_with_lossfuse(head_loss, via, budget)
    for ours in (compiled, partial(in_functional, memory_budget=budget)):
        assert_matches_eager(under_autocast(ours), under_autocast(head_loss), *args, norm=2)
    assert operators(compiled) == [FUSED]


def test_tied_weights(chunk_device, via):
    def fn(weight, tokens):
        return flat_loss(F.linear(F.embedding(tokens, weight).tanh(), weight)[:, :-1], tokens[:, 1:])

    check(fn, head_inputs()[1], torch.randint(43, (2, 9)), uses=FUSED, via=via)


def test_one_tensor_as_the_hidden_states_and_the_weight(default_device):
    check(lambda x, y: F.cross_entropy(x @ x.T / 4, y), head_inputs()[0], torch.randint(24, (24,)), uses=FUSED)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_pass_gives_the_same_bits_and_nothing_is_overwritten(default_device, dtype, reduction):
    *operands, labels = head_inputs(dtype=dtype)
    before = [each.detach().clone() for each in (*operands, labels)]
    for fn in (
        compiled_with_lossfuse(partial(head_loss, reduction=reduction)),
        partial(in_functional, reduction=reduction),
    ):
        loss = fn(*operands, labels)
        backward = partial(torch.autograd.grad, loss, operands, torch.full_like(loss, 0.3), retain_graph=True)
        first = backward()
        kept = [each.clone() for each in first]
        second = backward()
        torch.testing.assert_close([first, second], [kept, kept], rtol=0, atol=0)
        for each in (*first, *second):
            each.zero_()
        torch.testing.assert_close(backward(), kept, rtol=0, atol=0)
    torch.testing.assert_close([*operands, labels], before, rtol=0, atol=0)


def test_losses_that_share_a_head_hold_one_prepared_gradient_and_get_the_same_bits(default_device):
    hidden, weight, _, labels = head_inputs((4,), 64, 4096, torch.bfloat16, ignored=0.0)
    compiled = compiled_with_lossfuse(head_loss)
    expected, losses = step(compiled, hidden, weight, None, labels, upstream=torch.tensor(0.3)), []
    assert (
        peak_bytes(lambda: losses.extend(compiled(hidden, weight, None, labels) for _ in range(10))) < 2 * weight.nbytes
    )
    for loss in losses:
        actual = loss, *torch.autograd.grad(loss, (hidden, weight), torch.tensor(0.3))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert gemm_count(partial(step, compiled, hidden, weight, None, labels), 4, weight) == 3


@pytest.mark.parametrize("wrap", ["offload", "checkpoint"])
def test_hooks_on_the_saved_tensors(default_device, wrap):
    def twice(fn, *args):
        if wrap == "checkpoint":
            return sum(checkpoint(fn, args[0] * scale, *args[1:], use_reentrant=False) for scale in (1, 2))
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return sum(fn(args[0] * scale, *args[1:]) for scale in (1, 2))

    for ours in (in_functional, compiled_with_lossfuse(head_loss)):
        assert_matches_eager(partial(twice, ours), partial(twice, head_loss), *head_inputs())


@pytest.mark.parametrize("inside", ["the layer before", "the head", "the loss", "more than the loss"])
def test_activation_checkpointing(default_device, via, inside):
    def layer(hidden):
        return hidden.sin().cos()

    def fn(hidden, weight, bias, labels):
        run = partial(checkpoint, use_reentrant=False)
        if inside == "the layer before":
            return head_loss(run(layer, hidden), weight, bias, labels)
        if inside == "the head":
            return flat_loss(run(lambda *operands: F.linear(*operands), hidden, weight, bias), labels)
        power = 1 if inside == "the loss" else 2
        return run(lambda hidden, *others: head_loss(layer(hidden), *others) ** power, hidden, weight, bias, labels)

    compiled = check(fn, *head_inputs(), uses=FUSED, via=via)
    assert sum(any(each.kwargs["query"].query.grad_dtypes) for each in chunked_calls(compiled)) == 2  # prepared once


def test_a_checkpoint_with_several_results(via):
    def block(hidden, weight, bias, labels):
        states = hidden.sin()
        with torch.no_grad():
            logged = head_loss(hidden, weight, bias, labels)
        return head_loss(states, weight, bias, labels), states, hidden, logged

    def fn(*args):
        loss, states, hidden, logged = checkpoint(block, *args, use_reentrant=False)
        return loss * logged, states * hidden

    check(fn, *head_inputs(), uses=[FUSED, FUSED], via=via)


def test_inference_mode():
    args = head_inputs()
    with torch.inference_mode():
        for fn in (in_functional, compiled_with_lossfuse(head_loss)):
            torch.testing.assert_close(fn(*args), head_loss(*args))


def test_symbolic_sizes_compile_once(default_device):
    compiled = compiled_with_lossfuse(head_loss, cache="symbolic values")
    for length in (5, 9, 300):
        assert_matches_eager(compiled, head_loss, *head_inputs((2, length)))
    assert thunder.cache_misses(compiled) == 1 and operators(compiled) == [FUSED]


@pytest.mark.parametrize("budget", [0, -1, 1.5, "1 GiB", True])
def test_an_invalid_budget(budget):
    for call in (LossFuseExecutor, partial(in_functional, *head_inputs())):
        with pytest.raises(ValueError, match="memory_budget must be a positive integer"):
            call(memory_budget=budget)


def test_a_budget_below_one_row(default_device):
    assert LossFuseExecutor(memory_budget=1).memory_budget == 1
    check(head_loss, *head_inputs((5,), classes=203, dtype=torch.bfloat16), uses=FUSED, budget=1, norm=2)


def test_a_readouts_backward_pass_names_the_budget_once(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError("no memory")

    hidden, weight, *_ = head_inputs()
    losses = functional.linear_kl_div(hidden, weight, hidden, -weight, reduction="none")
    monkeypatch.setattr("thunder_lossfuse._head.driver._walk", exhausted)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        losses.sum().backward()
    assert str(raised.value).count("A smaller memory_budget") == 1
