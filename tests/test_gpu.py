"""What only a real GPU can show. The other GPU tests are the `cuda` cases of the other files."""

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.helpers import assert_loss_is_inside_nvfuser, compiled_with_lossfuse, operators
from thunder_lossfuse import explain

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [lambda x, y: (x, y), lambda x, y: (x[:, :-1].contiguous(), y[:, 1:].contiguous())],
    ids=["plain", "shift"],
)
def test_peak_memory_is_the_gradient_and_row_vectors(prepare, with_options):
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
    assert sum(bsym.sym.is_fusion for bsym in backward.bound_symbols) == 1


def test_offsets_past_two_to_the_31():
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
    assert_loss_is_inside_nvfuser(compiled)


@pytest.mark.parametrize("index", [0, 1])
def test_runs_on_the_tensors_device_and_its_current_stream(index):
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


def test_the_plugin_beside_cuda_graphs():
    criterion = torch.nn.CrossEntropyLoss(torch.rand(32000, device="cuda"), label_smoothing=0.1)
    compiled = thunder.compile(criterion, plugins=["lossfuse", "reduce-overhead"])
    for _ in range(3):
        x = torch.randn(16, 32000, device="cuda", requires_grad=True)
        y = torch.randint(32000, (16,), device="cuda")
        results = [(loss := fn(x, y), *torch.autograd.grad(loss, x)) for fn in (compiled, criterion)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
    assert operators(compiled) == ["cross_entropy"]
    assert "CUDAGraph" in str(thunder.last_traces(compiled)[-1]) and "nvFuser" in explain(compiled)


def test_no_host_sync():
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
