"""The gradients that the executor adds to Thunder's."""

from math import inf, nan

import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.support.heads import step
from tests.support.helpers import compiled_with_lossfuse
from thunder_lossfuse._thunder.repairs import arithmetic

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])


def test_logsigmoid(default_device, dtype, monkeypatch):
    monkeypatch.setattr(arithmetic, "is_gpu", lambda device: True)
    x = torch.tensor([-inf, -200, -20, -1, 0, 1e-3, 2, 20, 200, inf], dtype=dtype, requires_grad=True)
    compiled = compiled_with_lossfuse(lambda x: F.logsigmoid(x))
    actual, expected = (step(fn, x, upstream=torch.full_like(x, 3)) for fn in (compiled, F.logsigmoid))
    torch.testing.assert_close(actual, expected, atol=1e-30, rtol=max(torch.finfo(dtype).eps, 1e-5))
    assert "log_sigmoid_backward" not in str(thunder.last_backward_traces(compiled)[-1])
    torch.testing.assert_close(compiled(x.detach()), expected[0])


def test_minimum_with_ties_and_broadcasting(default_device, dtype):
    a = torch.tensor([-inf, -1, 0, 2, nan], dtype=dtype, requires_grad=True)
    b = torch.tensor([[2], [-1], [inf]], dtype=dtype, requires_grad=True)
    compiled, upstream = (
        compiled_with_lossfuse(lambda a, b: torch.minimum(a, b)),
        torch.arange(15, dtype=dtype).view(3, 5),
    )
    actual, expected = (step(fn, a, b, upstream=upstream) for fn in (compiled, torch.minimum))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(compiled(a.detach(), b.detach()), expected[0], equal_nan=True)
