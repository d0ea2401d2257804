"""Edited, transposed and joined logits, and scoring: eager's values and gradients, with no whole logits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import deferred, edited
from tests.support.edited import PROGRAMS, inputs
from tests.support.heads import flat_loss, tune
from tests.support.helpers import (
    FloatMeansDouble,
    assert_matches_eager,
    compiled_with_lossfuse,
    copy_of,
    extended,
    operators,
    rewritten_operations,
    values_and_gradients,
)
from thunder_lossfuse import explain


def check_thunder(program, *args, via="jit", budget=None):
    fn = partial(program, F.linear)
    compiled = compiled_with_lossfuse(lambda *given: fn(*given), via, budget)
    assert_matches_eager(compiled, fn, *args, scale=1.0, norm=2)
    assert_no_product_is_left(compiled)
    return compiled


def assert_no_product_is_left(compiled):
    products = [bsym for bsym in rewritten_operations(compiled) if bsym.sym.name in ("linear", "matmul")]
    assert not products and all(name.startswith("linear") for name in operators(compiled)), explain(compiled)


def some(chosen, names=PROGRAMS):
    """The others are extended."""
    return [name if name in chosen else extended(name) for name in names]


def assert_as_accurate_in_half(ours, fn, args):
    """A scalar's errors may cancel in eager, and the vector's gradient is a sum of rounded terms, unlike eager's."""
    upstreams = []
    eager = values_and_gradients(fn, [copy_of(arg) for arg in args], upstreams)
    with FloatMeansDouble():
        exact = values_and_gradients(fn, [copy_of(arg, torch.float64) for arg in args], upstreams)
    for actual, theirs, right in zip(values_and_gradients(ours, args, upstreams), eager, exact, strict=True):
        assert (actual.dtype, actual.shape) == (theirs.dtype, theirs.shape)
        error, eager_error = ((own.double() - right).norm() for own in (actual, theirs))
        rounding = 2**-8 if right.count_nonzero() <= 1 else 2**-10 if right.shape == args[-1].shape else 1e-6
        assert error <= 2 * eager_error + rounding * right.double().norm()


def check_deferred_in_half(name, budget=None, **sizes):
    head, program = deferred.deferred_layer(memory_budget=budget), PROGRAMS[name]
    args = inputs(dtype=torch.bfloat16, **sizes)
    assert_as_accurate_in_half(partial(program, head), partial(program, F.linear), args)
    assert deferred.is_fused(head), explain(head)


@pytest.mark.parametrize("name", PROGRAMS)
def test_under_thunder(default_device, name):
    check_thunder(PROGRAMS[name], *inputs())


@pytest.mark.parametrize("name", some(["seen items", "a diagonal by a mask", "a diagonal filled", "Medusa"]))
def test_under_thunderfx(default_device, name):
    check_thunder(PROGRAMS[name], *inputs(), via="thunderfx")


@pytest.mark.parametrize("name", PROGRAMS)
def test_deferred(eager_device, name):
    deferred.check(PROGRAMS[name], *inputs(), steps=2)


@pytest.mark.parametrize("budget", [3000, extended(None)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_in_bf16(eager_device, name, budget):
    check_deferred_in_half(name, budget, rows=(8, 12))


IN_GEMM = {
    "log-Q": ["rows"],
    "a masked label": ["rows"],
    "a sigmoid cap": ["rows"],
    "seen items": ["rows"],
    "a seen label": ["rows"],
    "a mask after a cap": ["rows"],
    "seen items after a cap": ["rows"],
    "a fixed vector after a cap": ["sums", "classes"],
    "a seen label for each token": ["sums", "classes"],
    "CLIP with scaled logits": ["rows", "rows"],
    "a diagonal filled": ["rows"],
    "CLIP with scaled features": ["rows", "rows"],
    "MusicGen": ["rows"] * 3,
}


@pytest.mark.parametrize("name", IN_GEMM)
def test_with_the_softmax_inside_the_gemm(in_gemm, name):
    check_deferred_in_half(name, rows=(4, 9), classes=300, width=16)
    assert in_gemm == IN_GEMM[name]


def test_replaced_entries_in_blocks_of_classes(in_gemm):
    check_deferred_in_half("a seen label for each token", budget=25_000, rows=(4, 24), classes=600, width=32)
    assert in_gemm == ["sums", "classes"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_in_several_chunks_of_many_tiles(name, monkeypatch):
    tune(monkeypatch, least_work_for_sync=0, chunk_rows=1024)
    with torch.device("cuda"):
        sizes = {"rows": (4, 640), "classes": 12294, "width": 128}
        check_deferred_in_half(name, **sizes)
        fn = partial(PROGRAMS[name], F.linear)
        compiled = compiled_with_lossfuse(lambda *given: fn(*given))
        assert_as_accurate_in_half(compiled, fn, inputs(dtype=torch.bfloat16, **sizes))
        assert_no_product_is_left(compiled)


def test_a_steep_cap_before_a_vector_does_not_overflow_fp16(eager_device):
    program = edited.of_logits(lambda z, y, v: flat_loss((64 * z).tanh() - v.detach(), y))
    hidden, weight, bias, *others = inputs(dtype=torch.float16)
    args = *((own.detach() / 16).requires_grad_() for own in (hidden, weight, bias / 16)), *others
    assert_as_accurate_in_half(partial(program, deferred.deferred_layer()), partial(program, F.linear), args)


def test_a_single_row_whose_label_is_ignored(eager_device):
    """Eager's mean is NaN on the CPU, and 0 on a GPU."""
    deferred.check(edited.of_logits(lambda z, y, v: F.cross_entropy(z[0, 1], y[0, 1] * 0 - 100)), *inputs())
