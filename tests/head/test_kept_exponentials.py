"""A loss for each token that trains the head keeps as many rows of exponentials as its memory budget holds."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import deferred
from tests.support.heads import errors_against_float64, head_inputs, head_loss, in_functional, peak_bytes, step
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse, extended
from thunder_lossfuse._head.in_gemm import InGemm
from thunder_lossfuse._kernels.head import product
from thunder_lossfuse._trl.heads import Heads

ROOMY = 2**30
KEPT = ["sums, kept", "classes, kept"]
ours, eager = partial(in_functional, reduction="none", memory_budget=ROOMY), partial(head_loss, reduction="none")


def inputs(rows=24, width=16, classes=200, ignored=0.0):
    return head_inputs((rows,), width, classes, torch.bfloat16, ignored)


def log_probs(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


@pytest.fixture
def made_again(monkeypatch):
    """Returns a set that gets the count of the rows for which a backward pass makes logits."""
    counts = set()
    for name in ("gradient", "tail"):
        stock = getattr(product, name)
        monkeypatch.setattr(
            product, name, lambda named, *more, stock=stock: counts.add(named["num_rows"]) or stock(named, *more)
        )
    return counts


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=["plain", "smoothed"])
def test_all_rows(in_gemm, made_again, options):
    assert_matches_eager(partial(ours, **options), partial(eager, **options), *inputs(ignored=0.3), norm=2)
    assert in_gemm == KEPT and not made_again


@pytest.mark.parametrize(("precision", "budget", "kept"), [(None, 120_000, 128), ("fp8", 160_000, 256)])
def test_as_many_rows_as_fit(in_fp8, made_again, precision, budget, kept):
    args, upstream = inputs(260, classes=256, ignored=0.0), torch.randn(260)
    found = step(partial(ours, memory_budget=budget, grad_precision=precision), *args, upstream=upstream)
    for whole, of_rows in errors_against_float64(found[1:], eager, args, upstream):
        assert whole < 0.012 and of_rows < 0.03
    assert [walk.removesuffix(", fp8") for walk in in_fp8] == KEPT and ("fp8" in in_fp8[1]) == bool(precision)
    assert sum(made_again) == 260 - kept


def test_the_values_have_the_bits_of_a_reference_model(in_gemm):
    args = inputs()
    with torch.no_grad():
        reference = ours(*args)
    assert torch.equal(ours(*args), reference) and in_gemm == ["sums", "sums, kept"]


@pytest.mark.parametrize(("masked", "expected"), [(4, KEPT), (12, ["sums, kept", "classes"])])
def test_rows_without_a_gradient_take_part_only_while_that_is_quicker(in_gemm, masked, expected):
    def fn(hidden, weight, bias, labels):
        return log_probs(F.linear(hidden, weight, bias), labels) * (torch.arange(24) >= masked)

    assert_matches_eager(compiled_with_lossfuse(fn, budget=ROOMY), fn, *inputs(), norm=2)
    assert in_gemm == expected


def test_under_defer_logits(in_gemm):
    deferred.check(deferred.on_head(lambda logits, y: log_probs(logits, y).cos()), *inputs(), budget=ROOMY)
    assert in_gemm == KEPT


def test_under_patch_trl(in_gemm):
    def fn(hidden, weight, bias, labels):
        return -Heads(ROOMY).log_probs(hidden, weight, bias, labels, 1.0, 0, None, 1.0, ("entropy",))[0]

    assert_matches_eager(fn, eager, *inputs(), norm=2)
    assert in_gemm == KEPT


def test_only_one_loss_of_a_weight_keeps_them_at_a_time(in_gemm):
    def twice(loss, *args):
        return loss(*args) + loss(*args).square()

    assert_matches_eager(partial(twice, ours), partial(twice, eager), *inputs(), norm=2)
    assert in_gemm == ["sums, kept", "sums", "classes", "classes, kept"]


def test_a_second_backward_pass_makes_them_again(in_gemm):
    hidden, weight, _, labels = inputs()
    loss = ours(hidden, weight, None, labels).sum()
    first, second = (torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(2))
    assert all((one - other).norm() < 0.01 * one.norm() for one, other in zip(first, second, strict=True))
    assert in_gemm == [*KEPT, "classes"]


@pytest.mark.parametrize("has_backward", [False, True])
def test_they_are_freed(in_gemm, kernel_device, monkeypatch, has_backward):
    buffers, new_buffer = [], InGemm._new_buffer

    def recorded(*args):
        buffers.append(weakref.ref((made := new_buffer(*args)).untyped_storage()))
        return made

    monkeypatch.setattr(InGemm, "_new_buffer", recorded)
    loss = ours(*inputs()).sum()
    assert buffers[0]() is not None
    if has_backward:
        loss.backward(retain_graph=True)
    else:
        del loss
    if kernel_device == "cpu":  # the interpreter leaves its arguments in cycles
        gc.collect()
    assert [buffer() for buffer in buffers] == [None]


@pytest.mark.parametrize("how", ["no budget", "a checkpoint", extended("torch.compile")])
def test_where_nothing_is_kept(in_gemm, how):
    fn = {
        "no budget": partial(ours, memory_budget=None),
        "a checkpoint": partial(checkpoint, ours, use_reentrant=False),
        "torch.compile": torch.compile(ours, backend="aot_eager"),
    }[how]
    assert_matches_eager(fn, eager, *inputs(), norm=2)
    assert in_gemm[-1] == "classes" and not any("kept" in walk for walk in in_gemm)


@pytest.mark.parametrize("kernel_device", [pytest.param(("cuda", "triton"), marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("mebibytes", [150, 300, 600])
def test_the_budget_holds(in_fp8, precision, mebibytes):
    hidden, weight, _, labels = inputs(5000, 896, 50257)
    fn = partial(ours, memory_budget=mebibytes * 2**20, grad_precision=precision)
    run, upstream = partial(step, fn, hidden, weight, None, labels), torch.randn(5000)
    for whole, of_rows in errors_against_float64(
        run(upstream=upstream)[1:], eager, (hidden, weight, None, labels), upstream
    ):
        assert whole < 0.006 and of_rows < (0.08 if precision else 0.006)
    assert peak_bytes(run) - hidden.nbytes - weight.nbytes < (mebibytes + 2) * 2**20
    assert "kept" in in_fp8[1] and ("fp8" in in_fp8[1]) == bool(precision)
