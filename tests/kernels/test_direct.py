"""The launcher that skips Triton's bookkeeping, and so must choose each binary itself."""

import gc

import pytest
import torch

from thunder_lossfuse._kernels import launch, preparation

pytestmark = pytest.mark.gpu


def fresh_kernel():
    return launch.Kernel(preparation.rescale_kernel.function, aligned=("source", "target", "size"))


@pytest.mark.parametrize("is_public", [False, True])
def test_each_launch_gets_a_binary_that_suits_its_arguments(monkeypatch, is_public):
    if is_public:
        monkeypatch.setattr(launch, "DIRECT_LAUNCHES", {})
    kernel, factor = fresh_kernel(), torch.tensor(2.0, device="cuda")
    cases = [(torch.bfloat16, 0, 64), (torch.bfloat16, 1, 64), (torch.bfloat16, 0, 1), (torch.bfloat16, 0, 61)]
    for dtype, start, size in [*cases, (torch.float32, 0, 64), *cases]:
        for is_in_place in (False, True):
            source, part = torch.randn(80, dtype=dtype, device="cuda"), slice(start, start + size)
            target, expected = source.clone(), source.clone()
            operands = {"source": target[part]} if is_in_place else {"source": source[part], "target": target[part]}
            kernel(2, 0, operands | {"factor": factor, "size": size})
            expected[part] *= 2
            assert torch.equal(target, expected)


def test_a_launch_outlives_tritons_cache():
    kernel, factor = fresh_kernel(), torch.tensor(2.0, device="cuda")
    values = torch.ones(64, device="cuda")
    for _ in range(2):
        kernel(1, 0, {"source": values, "factor": factor, "size": 64})
        kernel.function.device_caches.clear()
        gc.collect()
    assert values.tolist() == [4] * 64
