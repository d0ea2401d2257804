"""The fused linear layer's host sync, CUDA graphs and real sizes."""

import gc
from functools import partial

import pytest
import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform

from tests.support.heads import BUDGETS, FUSED, head_inputs, head_loss, in_functional, step, synchronisations
from tests.support.helpers import assert_matches_eager, compiled_with_lossfuse, executors, operators
from thunder_lossfuse import explain

pytestmark = pytest.mark.usefixtures("as_a_large_head")


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_host_sync(reduction):
    with torch.device("cuda"):
        args = *head_inputs(classes=203, dtype=torch.bfloat16), torch.rand(203)
    for budget in BUDGETS:
        compiled = compiled_with_lossfuse(partial(head_loss, reduction=reduction), budget=budget)
        for fn in (compiled, partial(in_functional, reduction=reduction, memory_budget=budget)):
            assert synchronisations(partial(step, fn, *args)) == 1
        assert "linear," in explain(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize(("reduction", "budget"), [("mean", None), ("none", None), ("mean", 4_000)])
@pytest.mark.parametrize("compiles", [False, True])
def test_inside_a_cuda_graph(compiles, reduction, budget):
    with torch.device("cuda"):
        args, upstream = head_inputs(classes=203), torch.ones(() if reduction == "mean" else 24)
    eager = partial(head_loss, reduction=reduction)
    fn = compiled_with_lossfuse(eager, budget=budget)
    fn = fn if compiles else partial(in_functional, reduction=reduction, memory_budget=budget)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(fn, *args, upstream=upstream)
        # Only a capture moves Thunder's backward pass to autograd's thread, which must have a cuBLAS handle by then.
        step(eager, *args, upstream=upstream)
    gc.collect()  # freeing an earlier test's graph or module during a capture aborts the process
    with torch.cuda.graph(graph, stream=stream):
        captured = step(fn, *args, upstream=upstream)
    for value, ignored in ((1.0, 0.0), (0.3, 0.8), (0.3, 1.0)):
        with torch.device("cuda"):
            for static, new in zip(args, head_inputs(classes=203, ignored=ignored), strict=True):
                static.detach().copy_(new.detach())
        upstream.fill_(value)
        graph.replay()
        torch.testing.assert_close(captured, step(eager, *args, upstream=upstream), equal_nan=True)
    assert not compiles or operators(fn) == [FUSED]


@pytest.mark.gpu
@pytest.mark.nvfuser
def test_beside_thunders_cuda_graphs():
    compiled = thunder.jit(head_loss, executors=executors(), transforms=[CUDAGraphTransform()])
    for ignored in (0.0, 0.5, 0.9):
        with torch.device("cuda"):
            assert_matches_eager(compiled, head_loss, *head_inputs(ignored=ignored))
    assert operators(compiled) == [FUSED] and "CUDAGraph" in str(thunder.last_traces(compiled)[-1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "classes", "budget"), [(300, 50257, None), (300, 151936, 2**22), (17000, 128256, 2**33)]
)
def test_real_vocabularies(rows, classes, budget):
    """The last has a chunk of more than 2^31 logits, so only its end is compared."""
    with torch.device("cuda"):
        hidden, weight, bias, labels = head_inputs((rows,), 64, classes, torch.bfloat16, ignored=0.0)
    ours = partial(in_functional, reduction="sum", memory_budget=budget)
    if rows == 300:
        assert_matches_eager(ours, partial(head_loss, reduction="sum"), hidden, weight, bias, labels, norm=2)
    actual = step(ours, hidden, weight, None, labels)[1][-100:]
    expected = step(partial(head_loss, reduction="sum"), hidden[-100:], weight, None, labels[-100:])[1]
    assert (actual - expected).float().norm() < 0.01 * expected.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [203, 384])
def test_chunks_and_blocks_round_a_bias_alike(classes):
    """Otherwise the blocks' probabilities do not belong to the chunks' sums, which shows at few confident tokens."""
    with torch.device("cuda"):
        for _ in range(10):
            args = head_inputs((28,), classes=classes, dtype=torch.bfloat16)
            whole, in_blocks = (step(partial(in_functional, memory_budget=each), *args)[2] for each in (20_000, 4000))
            assert (in_blocks - whole).double().norm() < 6e-3 * whole.double().norm()
