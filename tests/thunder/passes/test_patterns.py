"""Chains that fuse, and chains that must not."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core import prims
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import (
    backward_prims,
    check,
    compiled_with_lossfuse,
    distribution,
    extended,
    kernel_calls,
    leaf,
    rewritten_operations,
    saved_for_backward,
)
from thunder_lossfuse import explain
from thunder_lossfuse._thunder.traces.sites import sites_within, walk


def loss_input_shape(compiled):
    return next(b for b in rewritten_operations(compiled) if b.sym.name == "lossfuse_cross_entropy").args[0].shape


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x, y: (x.log_softmax(-1).view(-1, 7), y.view(-1)),
        lambda x, y: (x.flatten(0, 2).log_softmax(1), y.flatten()),
        lambda x, y: (x.log_softmax(3).movedim(3, 1).contiguous(), y),
        lambda x, y: (x.log_softmax(3).permute(2, 3, 0, 1).contiguous(), y.permute(2, 0, 1)),
        lambda x, y: (x.log_softmax(3).permute(1, 2, 0, 3).reshape(-1, 7), y.permute(1, 2, 0).reshape(-1)),
        lambda x, y: (x[:, 1:].log_softmax(3).reshape(-1, 7), y[:, :-1].reshape(-1)),
        lambda x, y: (x.log_softmax(3)[:, :, 1:].movedim(3, 1).contiguous(), y[:, :, 1:]),
        lambda x, y: (x.log_softmax(3).view(6, 4, 7).transpose(1, 2), y.view(6, 4)),
    ],
)
def test_log_softmax_then_nll_loss_is_cross_entropy(device, prepare, reduction):
    def fn(x, y, w):
        return F.nll_loss(*prepare(x, y), w, reduction=reduction)

    compiled = check(fn, leaf(2, 3, 4, 7), torch.randint(7, (2, 3, 4)), torch.rand(7), uses="cross_entropy")
    assert loss_input_shape(compiled) == (2, 3, 4, 7)


def test_the_causal_shift_saves_the_narrow_logits(device, via):
    def fn(x, y):
        return F.cross_entropy(x.float()[:, :-1].contiguous().view(-1, 40), y[:, 1:].contiguous().view(-1))

    compiled = check(fn, leaf(2, 6, 40, dtype=torch.bfloat16), torch.randint(40, (2, 6)), uses="cross_entropy", via=via)
    if via == "jit":
        assert saved_for_backward(compiled, at_least=40) == [torch.bfloat16]


@pytest.mark.parametrize(
    "log_probabilities",
    [
        lambda x: x.log_softmax(0),
        lambda x: x.log_softmax(1).T,
        lambda x: x.view(3, 12).log_softmax(1).view(6, 6),
        lambda x: x.log_softmax(1) * 2,
        lambda x: x.log_softmax(1).neg(),
    ],
)
def test_log_softmax_over_other_classes_is_not_absorbed(log_probabilities):
    def fn(x, y):
        return F.nll_loss(log_probabilities(x), y)

    check(fn, leaf(6, 6), torch.randint(6, (6,)), uses=["log_softmax", "nll_loss"])


def test_a_view_that_mixes_classes_stays():
    compiled = check(
        lambda x, y: F.cross_entropy(x.view(4, 6), y), leaf(6, 4), torch.randint(6, (4,)), uses="cross_entropy"
    )
    assert loss_input_shape(compiled) == (4, 6)


@pytest.mark.parametrize("rows_and_classes", [(slice(None), slice(1, None)), (slice(0, 8, 2),), (slice(6, None),)])
def test_slices_of_classes_and_of_few_rows_stay(device, rows_and_classes):
    x = leaf(8, 6)
    shape = x[rows_and_classes].shape
    compiled = check(
        lambda x, y: F.cross_entropy(x[rows_and_classes], y), x, torch.randint(5, shape[:1]), uses="cross_entropy"
    )
    assert loss_input_shape(compiled) == shape


@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_rows_that_are_cut_off_count_for_nothing(device, ignore_index):
    x = torch.randn(5, 200)
    x[-1] = torch.nan
    y = torch.tensor([2, 156, 0, 1], dtype=torch.uint8)

    def fn(x, y):
        return F.cross_entropy(x[:-1], y, ignore_index=ignore_index)

    assert loss_input_shape(check(fn, x.requires_grad_(), y, uses="cross_entropy")) == (5, 200)


@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_computed_logits_need_no_gather(device, function):
    def fn(x, y, mask):
        return function((30 * torch.tanh(x / 30)).masked_fill(mask, -torch.inf), y)

    mask = torch.arange(9) > 6
    compiled = check(fn, leaf(4, 9), torch.randint(7, (4,)), mask, uses=function.__name__)
    assert "take_along" not in str(thunder.last_traces(compiled)[-1])


UPCASTS = {
    "float": lambda x: x.float(),
    "double": lambda x: x.double(),
    "to": lambda x: x.to(torch.float64),
    "type": lambda x: x.type(torch.float64),
    "type_as": lambda x: x.type_as(torch.zeros(1, dtype=torch.float64)),
}


@pytest.mark.parametrize("upcast", UPCASTS)
@pytest.mark.parametrize("readers", [1, 2])
def test_every_spelling_of_an_upcast_saves_the_narrow_logits(device, separate_readers, upcast, readers):
    def fn(x, y):
        wide = UPCASTS[upcast](x)
        loss = F.cross_entropy(wide, y)
        return loss if readers == 1 else loss + wide.logsumexp(1).mean()

    uses = ["cross_entropy", "logsumexp"][:readers]
    compiled = check(fn, leaf(4, 40, dtype=torch.bfloat16), torch.randint(40, (4,)), uses=uses)
    assert saved_for_backward(compiled, at_least=40) == [torch.bfloat16]


def test_a_downcast_stays():
    def fn(x, y):
        return F.cross_entropy(x.to(torch.bfloat16).float(), y)

    x = torch.tensor([[1000.0, 1001.0]])
    assert check(fn, x, torch.tensor([0]), uses="cross_entropy")(x, torch.tensor([0])).item() == pytest.approx(
        0.6931, abs=1e-4
    )


def test_shared_log_probabilities_stay_separate(device):
    def fn(x, y):
        log_probabilities = x.log_softmax(-1)
        return F.nll_loss(log_probabilities, y), log_probabilities

    compiled = check(fn, leaf(4, 5), torch.randint(5, (4,)), uses=["log_softmax", "nll_loss"])
    assert "also used elsewhere" in explain(compiled)


@pytest.mark.parametrize("returned", [False, True])
def test_a_shared_upcast(device, separate_readers, returned):
    def fn(x, y):
        wide = x.float()
        loss = F.cross_entropy(wide.view(-1, 40), y) + wide.logsumexp(-1).square().mean()
        return (loss, wide) if returned else loss

    args = leaf(2, 4, 40, dtype=torch.bfloat16), torch.randint(40, (8,))
    compiled = check(fn, *args, uses=["cross_entropy", "logsumexp"])
    if not returned:
        assert saved_for_backward(compiled, at_least=40) == [torch.bfloat16]


def _under_no_grad(x):
    with torch.no_grad():
        return x.softmax(-1)


@pytest.mark.parametrize(
    "teacher", [_under_no_grad, lambda x: x.softmax(-1).detach(), lambda x: x.detach().softmax(-1)]
)
def test_no_gradient_reaches_a_frozen_teacher(device, teacher, via):
    def fn(s, t):
        return F.kl_div(s.log_softmax(-1), teacher(t * 2), reduction="sum") + t.sum()

    check(fn, leaf(4, 5), leaf(4, 5), uses="readout", via=via, scale=1)


def test_no_gradient_crosses_a_log_softmax_made_under_no_grad(device):
    def fn(x, y):
        with torch.no_grad():
            log_probabilities = x.log_softmax(-1)
        return F.nll_loss(log_probabilities, y) + x.sum()

    check(fn, leaf(4, 5), torch.randint(5, (4,)), uses="cross_entropy", scale=10)


def test_a_loss_under_no_grad_has_no_gradient(device):
    def fn(x, y):
        with torch.no_grad():
            losses = F.cross_entropy(x.view(-1, 5), y, reduction="none")
        return losses * x.sum(-1).view(-1)

    check(fn, leaf(2, 2, 5), torch.randint(5, (4,)), uses="cross_entropy")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["cross_entropy", "softmax"])
def test_logits_that_are_also_summed(device, name, dtype):
    def fn(x, y):
        return F.cross_entropy(x, y, reduction="none") if name == "cross_entropy" else x.softmax(-1), x.sum(-1)

    check(fn, leaf(4, 5, dtype=dtype), torch.randint(5, (4,)), uses=name)


@pytest.mark.parametrize("shape", [(1, 9), (6, 1)])
def test_logits_expanded_inside_the_program(device, shape):
    def fn(x, y, t):
        x = x.expand(6, 9)
        return F.cross_entropy(x, y, label_smoothing=0.1), F.kl_div(x.log_softmax(1), t.softmax(1), reduction="sum")

    args = leaf(*shape), torch.randint(9, (6,)), torch.randn(9).expand(6, 9)
    check(fn, *args, uses="readout", scale=10)


@pytest.mark.parametrize(("width", "merges"), [(50, False), (50, True), extended(50257, False), extended(50257, True)])
def test_a_training_step_that_reads_the_logits_many_times(device, request, width, merges):
    if not merges:
        request.getfixturevalue("separate_readers")

    def fn(x, y, teacher):
        valid = y != -100
        log_q = x.log_softmax(-1)
        entropy = -(log_q.exp() * log_q).sum(-1).mean()
        per_token = F.kl_div((x / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="none").sum(-1)
        hard = F.cross_entropy(x.view(-1, width), y.view(-1))
        return hard + (per_token * valid).mean() + entropy + x.logsumexp(-1).square().mean() + x.mean()

    args = leaf(2, 4, width), torch.tensor([[1, -100, 7, 3], [0, 2, 49, -100]]), torch.randn(2, 4, width)
    check(fn, *args, uses="readout" if merges else ["log_softmax", "kl_div", "cross_entropy", "logsumexp"])


def test_a_loss_of_detached_logits_alone(via):
    compiled = check(
        lambda x, y: F.cross_entropy(x.detach(), y), leaf(4, 5), torch.randint(5, (4,)), uses="cross_entropy", via=via
    )
    assert not compiled(leaf(4, 5), torch.randint(5, (4,))).requires_grad


def test_a_function_that_ends_with_gradients_off():
    def fn(x, y):
        with torch.enable_grad():
            return F.cross_entropy(x.view(-1, 5), y, reduction="none")

    x, y, compiled = leaf(2, 2, 5), torch.randint(5, (4,)), compiled_with_lossfuse(fn)
    with torch.no_grad():
        losses = [each(x, y) for each in (compiled, fn)]
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in losses))
    assert loss_input_shape(compiled) == (2, 2, 5)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_gradient_is_not_crossed():
    def fn(x, y):
        return F.nll_loss(ReverseGradient.apply(x.log_softmax(-1)), y)

    check(fn, leaf(4, 5), torch.randint(5, (4,)), uses=["log_softmax", "nll_loss"])


SECOND_CONSUMERS = {
    "pointwise before": lambda x, u, loss: (x * u[:, 0]).sum() + loss(x),
    "pointwise after": lambda x, u, loss: loss(x) + (x * u[:, 0]).sum(),
    "matmul before": lambda x, u, loss: (x @ u).sin().sum() + loss(x),
    "matmul after": lambda x, u, loss: loss(x) + (x @ u).sin().sum(),
    "returned": lambda x, u, loss: (loss(x), x),
}


def check_with_second_consumer(consumer, target, uses):
    def fn(hidden, head, u, y):
        return SECOND_CONSUMERS[consumer](hidden @ head, u, lambda x: F.cross_entropy(x.view(-1, 24), y))

    y = torch.randint(24, (6,)) if target == "labels" else distribution(6, 24)
    return check(fn, leaf(2, 3, 4), leaf(4, 24), torch.randn(24, 5) / 9, y, uses=uses, scale=100)


@pytest.mark.parametrize("consumer", SECOND_CONSUMERS)
@pytest.mark.parametrize("target", ["labels", "probabilities"])
def test_gradients_are_summed_in_the_loss_kernel(decomposition_device, consumer, target):
    uses = "cross_entropy" if target == "labels" else "soft_cross_entropy"
    compiled = check_with_second_consumer(consumer, target, uses)

    backward = thunder.last_backward_traces(compiled)[-1].bound_symbols
    ours = [index for index, bsym in enumerate(backward) if sites_within(bsym) and bsym.sym is not prims.python_del]
    sums = [
        index
        for index, bsym in enumerate(backward)
        for inner in walk(bsym)
        if inner.sym is prims.add
        and inner.output.shape == (2, 3, 24)
        and not any(map(sites_within, (inner, *_cpu(bsym))))
    ]
    assert len(sums) == 1
    if decomposition_device == "cuda":
        assert ours == sums
    else:
        assert not any(inner.sym is prims.matmul for bsym in backward[ours[0] : sums[0]] for inner in walk(bsym))


@pytest.mark.parametrize("consumer", SECOND_CONSUMERS)
@pytest.mark.parametrize("target", ["labels", "probabilities"])
def test_gradients_are_summed_in_the_triton_kernel(kernel_device, consumer, target):
    uses = "cross_entropy" if target == "labels" else "soft_cross_entropy"
    compiled = check_with_second_consumer(consumer, target, uses)

    forward, backward = kernel_calls(compiled)
    assert backward.kwargs["addend"] is not None and not forward.kwargs.get("prepare")
    assert not any(bsym.sym is prims.add and bsym.output.numel == 6 * 24 for bsym in backward_prims(compiled))


def _cpu(bsym):
    return () if bsym.sym.is_fusion else (bsym,)


def test_activation_checkpointing(device, via):
    def block(x, y, t):
        smoothed = F.cross_entropy(x.tanh(), y, label_smoothing=0.3)
        return smoothed + F.kl_div(x, t, reduction="sum") + x.softmax(-1).square().sum()

    def fn(x, y, t):
        return checkpoint(block, x * 2, y, t, use_reentrant=False) * 3

    args = leaf(4, 5), torch.tensor([1, -100, 0, 4]), distribution(4, 5)
    compiled = check(fn, *args, uses=["cross_entropy", "kl_div", "softmax"], via=via, scale=10)
    assert explain(compiled).count("test_patterns.py") == 3
