"""`functional.deferred_linear` is `F.linear`, with the stand-in of `defer_logits` as its result."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import readers
from tests.support.deferred import is_fused
from tests.support.heads import FUSED, flat_loss, head_inputs, peak_bytes, step
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse, operators
from thunder_lossfuse import defer_logits, explain
from thunder_lossfuse._deferred import linear
from thunder_lossfuse.functional import deferred_linear


@pytest.fixture(autouse=True)
def _no_earlier_calls():
    linear.logs.clear()


def cosine(layer, hidden, weight, labels):
    return flat_loss(30 * layer(F.normalize(hidden, dim=-1), F.normalize(weight, dim=-1)), labels)


def tied(layer, hidden, weight, labels):
    return readers.z_loss(layer(hidden + weight[labels.clamp(min=0)], weight), labels)


@pytest.mark.parametrize("program", [cosine, tied])
def test_a_head_that_is_no_module(eager_device, program):
    hidden, weight, _, labels = head_inputs((4, 5))
    for _ in range(2):
        assert_matches_eager(
            partial(program, deferred_linear), partial(program, F.linear), hidden, weight, labels, norm=2, scale=1.0
        )
        assert is_fused(deferred_linear)


def test_a_head_whose_custom_function_is_replaced_by_it():
    class Head(torch.nn.Linear):
        def forward(self, hidden):
            return deferred_linear(hidden, self.weight, self.bias)

    (hidden, *_, labels), head = head_inputs(), Head(16, 43)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loss = flat_loss(defer_logits(head, head=head)(hidden), labels)
    torch.testing.assert_close(loss, flat_loss(F.linear(hidden, head.weight, head.bias), labels))
    assert is_fused(deferred_linear)


def test_the_memory_budget(eager_device):
    hidden, weight, bias, labels = head_inputs((512,), classes=2000)

    def peak(**options):
        return peak_bytes(
            lambda: step(lambda *own: flat_loss(deferred_linear(*own, **options), labels), hidden, weight, bias)
        )

    peak()  # a first GEMM allocates cuBLAS's workspace
    assert peak(memory_budget=200_000) < peak() / 3


def test_under_thunder_it_is_the_linear_layer(default_device, via):
    hidden, weight, _, labels = head_inputs((4, 5))
    compiled = compiled_with_lossfuse(lambda *args: cosine(deferred_linear, *args), via)
    assert_matches_eager(compiled, partial(cosine, F.linear), hidden, weight, labels, norm=2, scale=1.0)
    assert FUSED in str(operators(compiled)) and not linear.logs


def test_under_torch_compile_it_stays_fused_and_an_export_has_the_layer():
    class Model(torch.nn.Module):
        def forward(self, *args):
            return cosine(deferred_linear, *args)

    hidden, weight, _, labels = head_inputs((4, 5))
    expected = step(partial(cosine, F.linear), hidden, weight, labels)
    for strict in (False, True):
        exported = torch.export.export(Model(), (hidden, weight, labels), strict=strict).module()
        torch.testing.assert_close(step(exported, hidden, weight, labels), expected)
    assert not linear.logs
    torch.testing.assert_close(step(torch.compile(Model(), backend="aot_eager"), hidden, weight, labels), expected)
    assert is_fused(deferred_linear)


def test_bad_arguments():
    hidden, weight, *_ = head_inputs()
    with pytest.raises(RuntimeError, match="has not been called"):
        explain(deferred_linear)
    with pytest.raises(ValueError, match="memory_budget must be"):
        deferred_linear(hidden, weight, memory_budget=0)
    with pytest.raises(TypeError, match="takes tensors"):
        deferred_linear(hidden, [1.0])
    with pytest.raises(RuntimeError, match="cannot be multiplied"), pytest.warns(match="unusual shapes"):
        deferred_linear(hidden, weight.T)
