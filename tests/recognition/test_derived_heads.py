"""Edited, transposed and joined logits, and scoring: eager's values and gradients, with no whole logits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import deferred, edited
from tests.support.edited import PROGRAMS, inputs
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse, operators, rewritten_operations
from thunder_lossfuse import explain


def check_thunder(program, *args, via="jit", budget=None):
    fn = partial(program, F.linear)
    compiled = compiled_with_lossfuse(lambda *given: fn(*given), via, budget)
    assert_matches_eager(compiled, fn, *args, scale=1.0, norm=2)
    products = [bsym for bsym in rewritten_operations(compiled) if bsym.sym.name in ("linear", "matmul")]
    assert not products and all(name.startswith("linear") for name in operators(compiled)), explain(compiled)
    return compiled


@pytest.mark.parametrize("name", PROGRAMS)
def test_under_thunder(default_device, name):
    check_thunder(PROGRAMS[name], *inputs())


@pytest.mark.parametrize("name", PROGRAMS)
def test_deferred(eager_device, name):
    deferred.check(PROGRAMS[name], *inputs(), steps=2)


@pytest.mark.parametrize("name", PROGRAMS)
def test_under_thunderfx(default_device, name):
    check_thunder(PROGRAMS[name], *inputs(), via="thunderfx")


@pytest.mark.parametrize("budget", [None, 3000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_tmp(eager_device, name, dtype, budget):
    deferred.check(PROGRAMS[name], *inputs((8, 12), dtype=dtype), budget=budget)


@pytest.mark.parametrize("name", PROGRAMS)
def test_tmp_thunder(default_device, name):
    check_thunder(PROGRAMS[name], *inputs((8, 12), dtype=torch.bfloat16))


@pytest.mark.parametrize("budget", [None, 6000])
@pytest.mark.parametrize("name", PROGRAMS)
def test_tmp_gemm(in_gemm, name, budget):
    deferred.check(PROGRAMS[name], *inputs((4, 9), classes=300, dtype=torch.bfloat16, width=16), budget=budget)
