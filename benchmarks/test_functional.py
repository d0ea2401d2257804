"""kl-small through `thunder_lossfuse.functional` in eager, up to each derivative."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import measure
from thunder_lossfuse import functional

MODULES = {"eager": F, "functional": functional}
DERIVATIVES = {"forward": 0, "backward": 1, "double backward": 2}


def _derivatives(module, order, log_q, p):
    """Of both operands. The second ones are those of a gradient penalty."""
    results = (module.kl_div(log_q, p, reduction="batchmean"),)
    if order > 0:
        results = torch.autograd.grad(results, (log_q, p), create_graph=order > 1)
    if order > 1:
        results = torch.autograd.grad(results[0].square().sum() + results[1].square().sum(), (log_q, p))
    if log_q.is_cuda:
        torch.cuda.synchronize()
    return [each.detach() for each in results]


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("passes", DERIVATIVES)
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def test_kl_small(benchmark, device, passes, module):
    torch.manual_seed(0)
    operands = [torch.randn(1000, 100, device=device), torch.randn(1000, 100, device=device).softmax(-1)]
    args = DERIVATIVES[passes], *(each.requires_grad_() for each in operands)
    assert measure.agrees(_derivatives(MODULES[module], *args), _derivatives(F, *args))

    benchmark.group = f"{passes} on {device}"
    benchmark.pedantic(_derivatives, (MODULES[module], *args), rounds=200, warmup_rounds=20)
    benchmark.extra_info.update(contender=module, correct=True)
    if device == "cuda":
        benchmark.extra_info["gpu_ms"] = measure.gpu_milliseconds(lambda: _derivatives(MODULES[module], *args))
