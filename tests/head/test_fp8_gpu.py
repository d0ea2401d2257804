"""The tail in 8 bits at real sizes, with the planner's own limits."""

import gc
from functools import partial

import pytest
import torch

from tests.support.heads import (
    errors_against_float64,
    head_inputs,
    head_loss,
    in_functional,
    peak_bytes,
    record_walks,
    step,
    synchronisations,
)

pytestmark = pytest.mark.parametrize(
    "kernel_device", [pytest.param(("cuda", "triton"), id="cuda", marks=pytest.mark.gpu)], indirect=True
)
both_walks = pytest.mark.parametrize("reduction", ["mean", "none"])
in_fp8_head = partial(in_functional, grad_precision="fp8")


@pytest.fixture
def walks(kernel_device, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return record_walks(monkeypatch)


@both_walks
@pytest.mark.parametrize(("tokens", "width", "classes"), [(9000, 896, 50257), (4500, 2568, 30522)])
@pytest.mark.parametrize("spread", [0.1, 1.0, 8.0])
def test_accuracy_and_the_same_bits_on_each_run(walks, tokens, width, classes, spread, reduction):
    """At the widest spread most rows overflow, and each guess of a reference is wrong."""
    hidden, *others = head_inputs((tokens,), width, classes, torch.bfloat16, ignored=0.05)
    args, ours = (hidden.detach().mul_(spread).requires_grad_(), *others), partial(in_fp8_head, reduction=reduction)
    args[3][::3] = 7
    first = step(ours, *args)
    for _ in range(3):
        torch.testing.assert_close(step(ours, *args), first, rtol=0, atol=0)
    errors = errors_against_float64(first[1:], partial(head_loss, reduction=reduction), args)
    assert all(whole < 0.006 for whole, _ in errors) and all("fp8" in walk for walk in walks), errors
    assert spread > 1 or all(of_rows < 0.07 for _, of_rows in errors), errors
    with torch.no_grad():
        assert torch.equal(ours(*args), first[0])


@both_walks
@pytest.mark.parametrize(("tokens", "trains_weight"), [(8192, True), (40000, True), (8192, False)])
def test_the_peak_is_near_the_defaults(walks, reduction, tokens, trains_weight):
    hidden, weight, _, labels = head_inputs((tokens,), 896, 50257, torch.bfloat16, ignored=0.1)
    args = hidden, weight.requires_grad_(trains_weight), None, labels
    runs = [partial(step, partial(fn, reduction=reduction), *args) for fn in (in_functional, in_fp8_head)]
    for ours, default in zip(*(run() for run in runs[::-1]), strict=True):
        assert (ours - default).float().norm() <= 0.012 * default.float().norm()
    default, ours = map(peak_bytes, runs)
    assert ours <= 1.3 * default and "fp8" in walks[-1]


@pytest.mark.parametrize(("mebibytes", "expected"), [(160, "classes, fp8"), (500, "rows, fp8")])
def test_the_budget_holds(walks, mebibytes, expected):
    hidden, weight, bias, labels = head_inputs((8192,), 896, 50257, torch.bfloat16, ignored=0.1)
    run = partial(step, partial(in_fp8_head, memory_budget=mebibytes * 2**20), hidden, weight, bias, labels)
    run()
    assert peak_bytes(run) - hidden.nbytes - weight.nbytes < (mebibytes + 4) * 2**20 and walks[-1] == expected


def test_copies_of_the_tail_with_offsets_past_2_to_the_31(walks):
    hidden, weight, _, labels = head_inputs((17000,), 512, 128256, torch.bfloat16, ignored=0.0)
    ours, default = (
        step(partial(fn, memory_budget=2**33), hidden, weight, None, labels) for fn in (in_fp8_head, in_functional)
    )
    for own, right in zip(ours[1:], default[1:], strict=True):
        assert ((own - right)[-300:].float().norm(dim=1) / right[-300:].float().norm(dim=1)).median() < 0.07
    assert walks == ["rows, fp8", "rows"]


@both_walks
def test_one_host_sync(in_fp8, reduction):
    args = head_inputs(classes=300, dtype=torch.bfloat16)
    assert (
        synchronisations(partial(step, partial(in_fp8_head, reduction=reduction), *args)) == 1 and "fp8" in in_fp8[-1]
    )


@both_walks
def test_a_cuda_graph_replays_an_overflow_that_its_capture_did_not_see(in_fp8, reduction):
    args, ours = head_inputs(classes=300, dtype=torch.bfloat16), partial(in_fp8_head, reduction=reduction)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, *args)
    gc.collect()  # freeing an earlier test's graph or module during a capture aborts the process
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ours, *args)
    for offset in (100, 0):
        args[2].detach()[7:9] = offset
        graph.replay()
        errors = errors_against_float64(captured[1:], partial(head_loss, reduction=reduction), args)
        assert all(whole < 0.012 for whole, _ in errors) and "fp8" in in_fp8[-1]
