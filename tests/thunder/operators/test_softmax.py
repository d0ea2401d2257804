import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import DTYPES, check, leaf, saved_for_backward

NAMES = ["softmax", "log_softmax", "logsumexp"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_dim(device, name, dim):
    check(lambda x: getattr(torch, name)(x, dim), leaf(3, 4, 5), uses=name, scale=1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, name, dtype):
    check(lambda x: getattr(x, name)(-1), leaf(8, 300, dtype=dtype), uses=name)


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("given", [torch.bfloat16, torch.float64, torch.int64])
def test_dtype_argument(device, name, given):
    x = (3 * torch.randn(8, 30)).to(given).requires_grad_(given.is_floating_point)
    compiled = check(lambda x: getattr(F, name)(x, -1, dtype=torch.float32), x, uses=name, scale=1)
    if given is torch.bfloat16:
        assert saved_for_backward(compiled, at_least=240) == [torch.bfloat16]


def test_a_narrower_dtype_rounds_the_input_first():
    x = torch.tensor([1000.0, 1001.0])
    compiled = check(lambda x: x.softmax(0, dtype=torch.bfloat16), x, uses="softmax")
    assert compiled(x).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dims", [(0, 2), [-1, 0, 1], (1,)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_logsumexp_over_several_dims(device, dims, keepdim):
    check(lambda x: torch.logsumexp(x, dims, keepdim), leaf(3, 4, 5), uses="logsumexp")


@pytest.mark.parametrize("name", NAMES)
def test_a_scalar(device, name):
    check(lambda x: getattr(torch, name)(x, 0), leaf(), uses=name)


@pytest.mark.parametrize("name", NAMES)
def test_infinities_and_nan(device, name):
    inf = math.inf
    x = torch.tensor([[-inf, 1, -inf], [-inf, -inf, -inf], [inf, 1, 2], [math.nan, 1, 2], [0, 1, 2]])
    check(lambda x: getattr(torch, name)(x, 1), x.requires_grad_(), uses=name)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("softmax", lambda x: nn.functional.softmax(x)),
        ("softmax", lambda x: F.softmax(x[0])),
        ("softmax", lambda x: torch.special.softmax(x, 1)),
        ("softmax", lambda x: torch.Tensor.softmax(x, dim=1)),
        ("softmax", lambda x: x.softmax(axis=1)),
        ("log_softmax", lambda x: torch.special.log_softmax(x, 1)),
        ("log_softmax", lambda x: F.log_softmax(x, 1, 3, x.dtype)),
        ("logsumexp", lambda x: torch.special.logsumexp(x, 1)),
        ("logsumexp", lambda x: torch.logsumexp(x, axis=1, keepdims=True)),
        ("logsumexp", lambda x: torch.logsumexp(x, (), True)),
    ],
)
def test_spellings(name, fn, via):
    check(fn, leaf(2, 3, 4), uses=name, via=via, scale=1)


@pytest.mark.parametrize("name", NAMES)
def test_the_result_of_a_transposed_input_can_be_viewed(device, name):
    check(lambda x: getattr(torch, name)(x, 1).view(-1), leaf(3, 4, 5).permute(2, 1, 0), uses=name, scale=1)


@pytest.mark.parametrize("upcast", [False, True])
def test_attention(device, upcast):
    def attention(q, k, v, mask):
        logits = (q @ k.transpose(-1, -2) / 4).masked_fill(mask, -math.inf)
        wide = torch.float32 if upcast and logits.dtype == torch.bfloat16 else None
        return F.softmax(logits, -1, dtype=wide).to(v.dtype) @ v

    q, k, v = (torch.randn(2, 2, 24, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    check(attention, q, k, v, torch.ones(24, 24, dtype=torch.bool).triu(1), uses="softmax")
