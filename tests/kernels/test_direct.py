"""The launcher that skips Triton's bookkeeping, and so must choose each binary itself."""

import gc

import pytest
import torch

from thunder_lossfuse._kernels import direct, preparation

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("is_public", [False, True])
def test_each_launch_gets_a_binary_that_suits_its_arguments(monkeypatch, is_public):
    if is_public:
        monkeypatch.setattr(direct, "DIRECT_LAUNCHES", {})
    launch, factor = direct.launcher(preparation.rescale_kernel), torch.tensor(2.0, device="cuda")
    cases = [(torch.bfloat16, 0, 64), (torch.bfloat16, 1, 64), (torch.bfloat16, 0, 1), (torch.bfloat16, 0, 61)]
    for dtype, start, size in [*cases, (torch.float32, 0, 64), *cases]:
        for block in (32, 64):
            source = torch.randn(80, dtype=dtype, device="cuda")
            target, part = source.clone(), slice(start, start + size)
            launch(2, source.get_device(), source[part], target[part], factor, size, False, block)
            source[part] *= 2
            assert torch.equal(target, source)


def test_a_launch_outlives_tritons_cache():
    launch, factor = direct.launcher(preparation.rescale_kernel), torch.tensor(2.0, device="cuda")
    values = torch.ones(64, device="cuda")
    for _ in range(2):
        launch(1, values.get_device(), values, values, factor, 64, True, 16)
        preparation.rescale_kernel.device_caches.clear()
        gc.collect()
    assert values.tolist() == [4] * 64
