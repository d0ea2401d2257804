"""What only the Triton back end can get wrong: alignment, tiles, running sums and prepared gradients."""

import math
import weakref
from collections import defaultdict
from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import (
    assert_matches_eager,
    check,
    compiled_with_lossfuse,
    extended,
    jitted_parts,
    kernel_calls,
    leaf,
)
from thunder_lossfuse import functional
from thunder_lossfuse._core import ownership
from thunder_lossfuse._kernels import preparation
from thunder_lossfuse._planner.predictor import Predictor

WIDE = 70001  # several tiles in every kernel

PROGRAMS = {
    "cross_entropy": lambda x, t, y: F.cross_entropy(x, y, t[0, 0].abs(), label_smoothing=0.2) * 3,
    "soft_cross_entropy": lambda x, t, y: F.cross_entropy(x, t, reduction="none"),
    "softmax": lambda x, t, y: x.softmax(1),
    "log_softmax": lambda x, t, y: x.log_softmax(1),
    "logsumexp": lambda x, t, y: x.logsumexp(1),
    "kl_div": lambda x, t, y: F.kl_div(x.log_softmax(1), t.softmax(1), reduction="batchmean"),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("classes", "dtype"), [(131, torch.bfloat16), (33, torch.float32), (4099, torch.float16)])
def test_rows_at_every_alignment(kernel_device, name, classes, dtype):
    """The operands are shifted views with NaN all around, and out of phase with each other and with the results."""

    def among_nan(offset, values):
        padded = torch.full((2, 6, classes + 2), math.nan, dtype=dtype)
        return padded[:, :-1, offset : offset + classes].copy_(values).transpose(1, 2)

    def fn(x, t, y):
        return PROGRAMS[name](x, t.transpose(1, 2) if name == "cross_entropy" else t, y)

    x, t = among_nan(1, 3 * torch.randn(2, 5, classes)), among_nan(2, torch.rand(2, 5, classes))
    # The first and the last classes lie outside the vectors.
    y = torch.tensor([[0, 1, classes - 1, classes - 2, 70 % classes], [-100, 0, classes - 1, 6, 7]])
    check(fn, x.requires_grad_(), t.requires_grad_(name == "kl_div"), y, uses=name, scale=1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("shape", [(700, 1), (300, 3), (70, 8), (37, 50), (2, 262147), (2, 9, 70), (2, 130, 33)])
def test_many_short_rows_and_few_long_ones(kernel_device, name, shape):
    check(lambda x: getattr(x, name)(1), leaf(*shape), uses=name, scale=1)


def test_rows_that_need_more_than_two_indices(kernel_device):
    x = torch.randn(3, 4, 5, 4, 9)[:, 1:, 1:, 1:].permute(2, 4, 0, 3, 1)
    check(lambda x, y: F.cross_entropy(x, y), x.requires_grad_(), torch.randint(9, (4, 3, 3, 3)), uses="cross_entropy")


# -1e4 is an ordinary number to the kernels, and the other two are the hard ones.
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min, extended(-1e4)])
def test_whole_tiles_that_are_masked(kernel_device, name, mask):
    x, t = torch.randn(2, 3, WIDE)
    if name != "kl_div" or mask > -math.inf:  # there eager's 0·inf is NaN
        x[0, :40000:2] = x[1, 30000:] = mask
    t[0, :40000] = t[1, 30000:] = t[2, :40000] = mask
    t = t.softmax(1) if name == "soft_cross_entropy" else t
    x[2] += torch.linspace(-50, 50, WIDE)  # a max that keeps rising

    def fn(x, t, y):
        return F.cross_entropy(x, y) if name == "cross_entropy" else PROGRAMS[name](x, t, y)

    check(fn, x.requires_grad_(), t, torch.tensor([WIDE - 1, 3, 5]), uses=name, scale=1)


def test_ignored_rows_are_never_read(kernel_device):
    if kernel_device == "cuda":
        pytest.skip("only the interpreter shows its loads")
    from triton.runtime.interpreter import InterpreterBuilder

    x, y, touched = leaf(6, 301), torch.tensor([-100, 3, -100, -100, 300, -100]), set()
    stock_load = InterpreterBuilder.create_masked_load

    def load(builder, pointers, mask, *args):
        touched.update(((pointers.data[mask.data].astype("int64") - x.data_ptr()) // x[0].nbytes).tolist())
        return stock_load(builder, pointers, mask, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "create_masked_load", load)
        for upstream in (1.0, 2.0):
            functional.cross_entropy(x, y, label_smoothing=0.1).backward(torch.tensor(upstream))
    assert touched & set(range(6)) == {1, 4}


def smoothed(x, y):
    return F.cross_entropy(x.float(), y, label_smoothing=0.1)


def smoothed_functional(x, y):
    with torch.autocast(x.device.type):
        return functional.cross_entropy(x, y, label_smoothing=0.1)


@pytest.fixture(params=["jit", "functional"])
def preparing(request, kernel_device, monkeypatch):
    """A loss that has seen no upstream gradient yet, and its arguments."""
    monkeypatch.setattr(preparation, "_predictors", defaultdict(Predictor))
    monkeypatch.setattr(ownership, "_holders", weakref.WeakValueDictionary())
    loss = compiled_with_lossfuse(smoothed) if request.param == "jit" else smoothed_functional
    return loss, leaf(5, 5001, dtype=torch.float16), torch.tensor([0, -100, 5000, 7, 9])


def fresh_gradient(x, y, upstream):
    """The backward kernel's own, since a second backward pass finds no prepared gradient."""
    loss = smoothed_functional(x, y)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "claim", lambda *args: (None, None))
        return torch.autograd.grad(loss, x, torch.tensor(upstream))[0]


def test_any_sequence_of_upstream_gradients_gives_the_same_bits(preparing):
    loss, x, y = preparing
    for upstream in (1.0, 0.3, 0.3, 0.3, 2.0**15, 0.0, 0.0, 0.0, math.nan, math.inf, 1.0):
        (actual,) = torch.autograd.grad(loss(x, y), x, torch.tensor(upstream))
        torch.testing.assert_close(actual, fresh_gradient(x, y, upstream), rtol=0, atol=0, equal_nan=True)
        assert not actual[1].any()
    torch.testing.assert_close(actual, torch.autograd.grad(smoothed(x, y), x)[0])


def test_the_forward_kernel_writes_the_gradient_once_the_upstream_value_repeats(preparing):
    loss, x, y = preparing
    was_prepared = []
    for upstream in (1.0, 0.5, 0.5, 0.5, 3.0, 4.0, 4.0, 4.0):
        logits = x.detach().clone().requires_grad_()
        result = loss(logits, y)
        logits.data.fill_(math.nan)  # unseen by autograd; a backward kernel that reads it gives NaN
        was_prepared.append(not torch.autograd.grad(result, logits, torch.tensor(upstream))[0].isnan().any())
    assert was_prepared == [True, False, False, True, False, False, False, True]


@pytest.mark.parametrize("classes", [16384, 50257, 128256])
def test_the_same_bits_whether_a_call_prepares_or_not(preparing, classes):
    loss, x, y = preparing[0], leaf(3, classes, dtype=torch.bfloat16), torch.tensor([0, 7, classes - 1])
    results = [loss(x, y) for _ in range(2)]  # the first holds the one prepared gradient
    with torch.no_grad():
        assert results[0] == results[1] == loss(x, y)
    assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in results))


@pytest.mark.parametrize(
    "block",
    [
        lambda z, y: F.cross_entropy(z, y),
        lambda z, y: (F.cross_entropy(z, y) ** 2, (z * z).sum()),
        lambda z, y: (F.cross_entropy(z, y), (z * z).sum() ** 2),
    ],
)
def test_checkpoints_in_the_trace_save_no_gradient(kernel_device, block, via):
    def fn(x, w, y):
        return checkpoint(lambda x, w, y: block((x @ w).sin(), y), x, w, y, use_reentrant=False)

    compiled = compiled_with_lossfuse(fn, via)
    assert_matches_eager(compiled, fn, leaf(6, 2), leaf(2, 50), torch.randint(50, (6,)), scale=100)
    assert kernel_calls(compiled)
    for part in jitted_parts(compiled):
        assert all(tensor.numel < 6 * 50 for tensor in thunder.last_traces(part)[-1].output[1][0])


def test_a_gradient_that_was_handed_out_is_the_callers(preparing):
    loss, x, y = preparing
    result = loss(x, y)
    (first,) = torch.autograd.grad(result, x, retain_graph=True)
    expected = first.clone()
    first.fill_(7)
    (second,) = torch.autograd.grad(result, x, torch.tensor(2.0), retain_graph=True)
    (third,) = torch.autograd.grad(result, x)
    assert (first == 7).all() and torch.equal(third, expected) and torch.equal(second, fresh_gradient(x, y, 2.0))


def test_losses_that_pile_up_hold_one_prepared_gradient(preparing):
    loss, x, y = preparing
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
        total = loss(x, y) + 2 * loss(x, y) + 4 * loss(x, y)
    storages = {each.untyped_storage() for each in saved if each.untyped_storage().nbytes() >= x.nbytes}
    assert len(storages) == 2  # the logits, and it
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], fresh_gradient(x, y, 7.0), rtol=2e-3, atol=2e-7)


@pytest.mark.parametrize("how", ["checkpoint", "copies"])
def test_saved_tensor_hooks(preparing, how):
    loss, x, y = preparing
    waiting = loss(x, y) if how == "checkpoint" else None  # so only the recomputation prepares
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        result = checkpoint(loss, x, y, use_reentrant=False) if how == "checkpoint" else loss(x, y)
    del waiting
    assert torch.equal(torch.autograd.grad(result, x)[0], fresh_gradient(x, y, 1.0))


@pytest.mark.parametrize(
    ("fn", "prepares"),
    [
        (lambda x, z, y: F.cross_entropy(x, y), True),
        (lambda x, z, y: F.cross_entropy(x, y, reduction="none"), False),
        (lambda x, z, y: F.cross_entropy(z, y) * x.sum(), False),
        (lambda x, z, y: F.cross_entropy(x.detach(), y), False),
    ],
)
def test_only_a_gradient_that_will_be_used_is_prepared(kernel_device, fn, prepares):
    compiled = check(fn, leaf(4, 9), torch.randn(4, 9), torch.randint(9, (4,)), uses="cross_entropy")
    assert kernel_calls(compiled)[0].kwargs.get("prepare", False) == prepares


@pytest.mark.parametrize("after", [torch.sgn, lambda result: torch.complex(result, result).conj().imag])
@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_tensors_whose_memory_does_not_hold_their_values(kernel_device, name, after):
    def fn(module, x):
        negated = torch.complex(x, x).conj().imag
        result = (
            module.softmax(negated, 1) if name == "softmax" else module.cross_entropy(negated, torch.tensor([0, 2]))
        )
        return after(result)

    assert_matches_eager(partial(fn, functional), partial(fn, F), leaf(2, 3), scale=1)


def test_evaluation_prepares_nothing(kernel_device):
    compiled, args = compiled_with_lossfuse(smoothed), (leaf(4, 9), torch.randint(9, (4,)))
    compiled(*args).backward()
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), smoothed(*args))
    assert [bsym.kwargs["prepare"] for bsym in kernel_calls(compiled)] == [False]


def test_no_rows_in_a_trace_for_any_size(kernel_device):
    compiled = compiled_with_lossfuse(lambda x, y: F.cross_entropy(x, y), cache="symbolic values")
    for rows in (4, 0):
        args = leaf(rows, 9), torch.randint(9, (rows,))
        results = [(loss := fn(*args), *torch.autograd.grad(loss, args[0])) for fn in (compiled, F.cross_entropy)]
        torch.testing.assert_close(*results, equal_nan=True)
    assert len(kernel_calls(compiled)) == 2


def test_each_kernel_adds_a_second_gradient(kernel_device):
    def fn(x, t, y):
        soft = F.kl_div((x / 2).log_softmax(-1), t.softmax(-1), reduction="sum") + F.kl_div(x, t[0], reduction="sum")
        return F.cross_entropy(x, y) + soft + x.logsumexp(-1).square().mean(), x.softmax(-1), x.log_softmax(-1), t

    uses = ["kl_div", "kl_div", "cross_entropy", "logsumexp", "softmax", "log_softmax"]
    compiled = check(
        fn, leaf(4, 37), torch.rand(4, 37, requires_grad=True), torch.randint(37, (4,)), uses=uses, scale=1
    )
    # x has six gradients. Of t's three, one comes through an index, and is added to the returned t's by torch.
    assert sum("addend" in bsym.kwargs for bsym in kernel_calls(compiled)) == 5 + 1


@pytest.mark.parametrize("other", [lambda x, w: x.sum(0) * w[:, 0], lambda x, w: x @ w])
def test_a_broadcast_operand_with_a_second_gradient(kernel_device, other):
    def fn(x, t, w):
        return F.kl_div(x, t, reduction="sum"), other(x, w)

    compiled = check(fn, leaf(1, 7), torch.rand(4, 7), torch.randn(7, 2), uses="kl_div", scale=1)
    assert "addend" in kernel_calls(compiled)[-1].kwargs


def test_long_rows_that_are_stored_by_columns_keep_their_digits(kernel_device):
    """Full smoothing adds the same term for each class, so the roundings do not cancel."""
    x, y = torch.randn(128256, 2).T, torch.zeros(2, dtype=torch.int64)
    loss = functional.cross_entropy(x, y, label_smoothing=1.0)
    assert loss.item() == pytest.approx(F.cross_entropy(x.double(), y, label_smoothing=1.0).item(), rel=3e-6)
