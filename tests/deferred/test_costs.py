"""A loop over rows costs what its rows cost, and a head that is too small to gain runs in eager."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import python_calls
from tests.support.deferred import Layer, check, deferred_layer, is_fused
from tests.support.heads import flat_loss, gemm_count, head_inputs, peak_bytes, step, tune
from tests.support.helpers import assert_matches_eager
from tests.support.readers import at
from thunder_lossfuse import explain

SEQUENCES, LENGTH, CLASSES = 20, 8, 512
LOOPS = {
    "an ordinary teacher": lambda z, y, t, row: F.kl_div(z.log_softmax(-1), t, reduction="sum"),
    "K labels": lambda z, y, t, row: z.log_softmax(-1).gather(-1, torch.stack([y, y // 2, y // 3], -1)).sum(),
    "smoothed class weights": lambda z, y, t, row: F.cross_entropy(z, y, t[0] * CLASSES, label_smoothing=0.1),
    "a temperature each": lambda z, y, t, row: F.cross_entropy(z / (1 + row / 10), y),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.usefixtures("as_a_large_head")
def test_a_loop_costs_what_its_rows_cost(eager_device, name):
    def program(head, hidden, weight, labels, teacher):
        logits = head(hidden, weight)
        return sum(LOOPS[name](logits[row], labels[row], teacher[row], row) for row in range(SEQUENCES))

    hidden, weight, _, labels = head_inputs((SEQUENCES, LENGTH), classes=CLASSES, ignored=0)
    args = hidden, weight, labels, torch.randn(SEQUENCES, LENGTH, CLASSES).softmax(-1)
    run = partial(step, partial(program, check(program, *args)), *args)
    most_gemms = 7 if "weights" in name else 5  # a sweep over all rows in each iteration would take 80
    assert gemm_count(run, SEQUENCES * LENGTH, weight) <= most_gemms
    assert peak_bytes(run) < peak_bytes(partial(step, partial(program, Layer()), *args))


@pytest.mark.parametrize("reader", [lambda z, y: at(z.log_softmax(-1), y), lambda z, y: at(z, y) - z.logsumexp(-1)])
def test_an_iteration_takes_the_host_no_longer_in_a_long_loop(reader):
    def program(head, hidden, weight, bias, labels):
        return sum(map(reader, head(hidden, weight, bias), labels)).sum()

    def calls_per_row(rows):
        args = head_inputs((rows, 2), ignored=0)
        return python_calls(partial(step, partial(program, check(program, *args, steps=2)), *args)) / rows

    assert calls_per_row(80) < 1.02 * calls_per_row(16)


@pytest.mark.filterwarnings("error:thunder_lossfuse")
def test_eager_runs_a_small_head_and_explain_says_so(eager_device, monkeypatch):
    tune(monkeypatch, fewest_deferred_logits=24 * 43)
    for rows, budget, fuses in ((23, None, False), (24, None, True), (23, 4000, True), (23, 2**20, False)):
        (*operands, labels), head = head_inputs((rows,)), deferred_layer(memory_budget=budget)
        logits = head(*operands)
        torch.testing.assert_close(flat_loss(logits, labels), flat_loss(F.linear(*operands), labels))
        assert is_fused(head) if fuses else type(logits) is torch.Tensor and "eager is quicker" in explain(head)


# Each with its rows, and whether its later steps are fused too.
IN_HALF_PRECISION = {
    "alone": (lambda head, y: flat_loss(head(), y), 95, False),
    "of a larger head": (lambda head, y: flat_loss(head(), y), 96, True),
    "after an upcast": (lambda head, y: flat_loss(head().float(), y), 95, True),
    "for each token": (lambda head, y: flat_loss(head(), y, reduction="none").sum(), 95, True),
    "beside another reader": (lambda head, y: flat_loss(z := head(), y) + z.logsumexp(-1).mean(), 95, True),
    "before another call's reader": (lambda head, y: flat_loss(head(), y) + head().logsumexp(-1).mean(), 95, True),
    "in a checkpoint": (lambda head, y: checkpoint(lambda: flat_loss(head(), y), use_reentrant=False), 95, True),
}


@pytest.mark.filterwarnings("error:thunder_lossfuse")
@pytest.mark.parametrize("name", IN_HALF_PRECISION)
def test_eager_takes_over_a_larger_head_whose_loss_is_in_half_precision(eager_device, monkeypatch, name):
    tune(monkeypatch, fewest_deferred_logits=24 * 43)
    loss, rows, stays_fused = IN_HALF_PRECISION[name]

    def program(head, hidden, weight, bias, labels):
        return loss(partial(head, hidden, weight, bias), labels)

    head = check(program, *(args := head_inputs((rows,), dtype=torch.bfloat16)))
    for _ in range(2):
        assert_matches_eager(partial(program, head), partial(program, Layer()), *args, scale=1.0, norm=2)
        assert is_fused(head) if stays_fused else "eager is quicker" in explain(head)
