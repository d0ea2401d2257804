"""What only a real GPU can show. The other GPU tests are the `cuda` cases of the other files."""

import gc
import re
from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.support.helpers import assert_loss_is_fused, compiled_with_lossfuse, kernel_calls, operators
from thunder_lossfuse import explain, functional
from thunder_lossfuse._thunder.backends.kernels import BACKWARDS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [lambda x, y: (x, y), lambda x, y: (x[:, :-1].contiguous(), y[:, 1:].contiguous())],
    ids=["plain", "shift"],
)
def test_peak_memory_is_the_gradient_and_row_vectors(gpu, prepare, with_options):
    def fn(x, y, w):
        x, y = prepare(x, y)
        return F.cross_entropy(x.float().view(-1, x.shape[-1]), y.view(-1), w, label_smoothing=0.1 * with_options)

    x = torch.randn(4, 512, 32768, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    args = x, torch.randint(32768, (4, 512), device="cuda"), torch.rand(32768, device="cuda") if with_options else None
    compiled = compiled_with_lossfuse(fn)
    torch.autograd.grad(compiled(*args), x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(compiled(*args), x)
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + 128 * 4 * 512
    assert operators(compiled) == ["cross_entropy"]
    backward = thunder.last_backward_traces(compiled)[-1]
    assert sum(bsym.sym.is_fusion or bsym.sym in BACKWARDS for bsym in backward.bound_symbols) == 1


def test_offsets_past_two_to_the_31(gpu):
    def fn(x, y):
        return F.cross_entropy(x.float(), y, reduction="none")

    x = torch.randn(16800, 128256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y = torch.randint(128256, (16800,), device="cuda")
    assert x[:-16].numel() > 2**31
    compiled = compiled_with_lossfuse(fn)
    losses = compiled(x, y)
    (gradient,) = torch.autograd.grad(losses.sum(), x)
    last = x[-16:].detach().requires_grad_()
    expected = fn(last, y[-16:])
    torch.testing.assert_close(losses[-16:], expected)
    torch.testing.assert_close(gradient[-16:], torch.autograd.grad(expected.sum(), last)[0], rtol=1e-2, atol=0)
    assert operators(compiled) == ["cross_entropy"]
    assert_loss_is_fused(compiled)


@pytest.mark.parametrize("index", [0, 1])
def test_runs_on_the_tensors_device_and_its_current_stream(gpu, index):
    if index >= torch.cuda.device_count():
        pytest.skip("needs a second GPU")
    device = torch.device("cuda", index)
    x, y = torch.randn(64, 1000, device=device), torch.randint(1000, (64,), device=device)
    compiled, expected = compiled_with_lossfuse(F.cross_entropy), F.cross_entropy(x * 2, y)
    compiled(x, y)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would now read x too early
        x.mul_(2)
        with torch.cuda.device(0):
            actual = compiled(x, y)
    torch.cuda.synchronize(device)
    torch.testing.assert_close(actual, expected)
    assert operators(compiled) == ["cross_entropy"]


def test_a_kernel_is_never_given_the_address_of_another_device():
    x, y = torch.randn(4, 9, device="cuda"), torch.randint(9, (4,), device="cuda")
    run, settings = partial(torch.ops.lossfuse.cross_entropy, [False] * 3), (None, -100, "sum", 0.0, x.dtype, 1.0)
    torch.testing.assert_close(run(x, y, *settings)[0], F.cross_entropy(x, y) * 4)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on cuda:0"):
        run(x, y.cpu(), *settings)


@pytest.mark.nvfuser
def test_the_plugin_beside_cuda_graphs():
    criterion = torch.nn.CrossEntropyLoss(torch.rand(32000, device="cuda"), label_smoothing=0.1)
    compiled = thunder.compile(criterion, plugins=["lossfuse", "reduce-overhead"])
    for _ in range(3):
        x = torch.randn(16, 32000, device="cuda", requires_grad=True)
        y = torch.randint(32000, (16,), device="cuda")
        results = [(loss := fn(x, y), *torch.autograd.grad(loss, x)) for fn in (compiled, criterion)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
    assert operators(compiled) == ["cross_entropy"]
    assert "CUDAGraph" in str(thunder.last_traces(compiled)[-1]) and "Triton" in explain(compiled)


def test_no_host_sync(gpu):
    x, y = torch.randn(8, 9, device="cuda", requires_grad=True), torch.randint(9, (8,), device="cuda")
    compiled = compiled_with_lossfuse(F.cross_entropy)
    compiled(x, y).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = compiled(x, y)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(loss, F.cross_entropy(x, y))
    assert operators(compiled) == ["cross_entropy"]


@pytest.mark.parametrize("classes", [128256, 128257])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: functional.softmax(x, -1),
        lambda x, y: functional.log_softmax(x, -1),
        lambda x, y: torch.ops.lossfuse.kl_div([False] * 2, x, x.exp(), "none", False, x.dtype)[0],
        lambda x, y: functional.cross_entropy(x, y),
    ],
)
def test_rows_that_start_past_two_to_the_31(fn, classes):
    storage = torch.empty(2**31 + 2**28, device="cuda", dtype=torch.bfloat16)
    x = storage.as_strided((9, classes), (2**28 + 2**20 + classes, 1)).normal_().requires_grad_()
    y, dense = torch.randint(classes, (9,), device="cuda"), x.detach().contiguous().requires_grad_()
    actual, expected = fn(x, y), fn(dense, y)
    upstream = torch.rand_like(actual)
    assert torch.equal(actual, expected) and re.search("Eager|lossfuse", actual.grad_fn.name())
    assert torch.equal(*(torch.autograd.grad(*pair, upstream)[0] for pair in ((actual, x), (expected, dense))))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_captured_step_replays_with_new_data_and_upstream_gradients(compiles):
    x = torch.randn(16, 30522, device="cuda", requires_grad=True)
    y, upstream = torch.randint(30522, (16,), device="cuda"), torch.ones((), device="cuda")
    fn = thunder.jit(F.cross_entropy, executors=["lossfuse"]) if compiles else functional.cross_entropy

    def step(fn):
        loss = fn(x, y)
        return loss.detach(), *torch.autograd.grad(loss, x, upstream)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(fn)
    gc.collect()  # freeing an earlier test's graph or module during a capture aborts the process
    with torch.cuda.graph(graph, stream=stream):
        captured = step(fn)
    for value in (1.0, 0.25, 0.25, 1.0):
        x.detach().normal_()
        upstream.fill_(value)
        graph.replay()
        torch.testing.assert_close(captured, step(F.cross_entropy), rtol=1e-4, atol=1e-12)
    assert not compiles or len(kernel_calls(fn)) == 2


@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_a_slice_of_few_rows_is_not_copied(gpu, name):
    def fn(x, y):
        return x[:, :200].softmax(-1) if name == "softmax" else F.cross_entropy(x[:, :200].transpose(1, 2), y)

    x, y = torch.randn(4, 512, 30522, dtype=torch.bfloat16), torch.randint(30522, (4, 200))
    compiled = compiled_with_lossfuse(fn)
    torch.testing.assert_close(compiled(x, y), fn(x, y))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = compiled(x, y)
    assert not kernel_calls(compiled) or torch.cuda.max_memory_allocated() - before <= result.nbytes + 2**21
    assert operators(compiled) == [name]
