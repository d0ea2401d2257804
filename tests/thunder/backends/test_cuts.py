"""nvFuser misreads some cuts to one element, transposes and strided tensors, so it is given none of those."""

import math
import random

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core import prims

from tests.support.helpers import (
    assert_matches_eager,
    compiled_with_lossfuse,
    extended,
    final_traces,
    values_and_gradients,
)
from tests.thunder.backends.test_rescue import PointerFuser
from thunder_lossfuse import lossfuse_ex
from thunder_lossfuse._thunder.repairs import regions
from thunder_lossfuse._thunder.traces.sites import walk

on_nvfuser = [pytest.mark.gpu, pytest.mark.nvfuser]
# Each of a tensor of shape (4, 6, 43), with whether nvFuser may do it.
CUTS = {
    "the first column": (lambda x: x[..., :1], False),
    "a later column": (lambda x: x[..., 3:4], False),
    "an index": (lambda x: x[..., 3], False),
    "an index in the middle": (lambda x: x[:, 2], False),
    "unbind": (lambda x: x.unbind(1)[2], False),
    "split": (lambda x: x.split([42, 1], -1)[1], False),
    "a negative pad": (lambda x: F.pad(x, (-3, -39)), False),
    "two columns": (lambda x: x[..., 3:5], True),
    "beside a dimension of one": (lambda x: x.unsqueeze(1)[..., 3:5], True),
    "a pad": (lambda x: F.pad(x, (1, -2)), True),
}


def fused_cuts(compiled):
    regions = [bsym for bsym in final_traces(compiled)[0].bound_symbols if bsym.sym.is_fusion]
    assert regions
    return [each for region in regions for each in walk(region) if each.sym in (prims.slice_prim, prims.pad)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_nvfuser)])
def fuser(request):
    """nvFuser, or on the CPU an executor that also takes whatever is made of its prims."""
    executor = thunder.get_executor("nvfuser")
    if request.param == "cpu":
        executor = PointerFuser(None)
        for key in [key for key in executor.implmap if not isinstance(key, prims.PrimIDs)]:
            del executor.implmap[key]
        regions.keep_from(executor)
    with torch.device(request.param):
        yield executor


@pytest.mark.parametrize("name", CUTS)
def test_torch_makes_a_cut_to_one_element(fuser, name):
    cut, is_fused = CUTS[name]

    def fn(x, mask):
        return (1 / torch.where(mask.reshape(-1, 1), 1.0, cut(x).reshape(-1, 1)).reshape(-1)).reshape(4, -1)

    x = torch.rand(4, 6, 43) + 0.5
    compiled = thunder.jit(fn, executors=[lossfuse_ex, fuser])
    assert_matches_eager(compiled, fn, x, torch.rand(cut(x).shape) < 0.3)
    assert bool(fused_cuts(compiled)) == is_fused


def test_the_order_of_the_executors_does_not_matter_and_other_functions_are_left_alone(fuser):
    for executors, is_fused in (([fuser, lossfuse_ex], False), ([fuser], True)):
        compiled = thunder.jit(lambda x: x[..., :1].exp().sin(), executors=executors)
        compiled(torch.rand(4, 6, 43))
        assert bool(fused_cuts(compiled)) == is_fused


def _random_key(draw, shape):
    """Cuts one or two dimensions, to one element or to more."""
    key = [slice(None)] * len(shape)
    for dim in draw.choices([*range(len(shape)), -1, -1], k=draw.choice([1, 1, 2])):
        start = draw.randrange(shape[dim])
        key[dim] = draw.choice([start, *(slice(start, start + width) for width in (1, 1, 2, 3, 4))])
    return tuple(key)


def _random_shape(draw, count):
    first = draw.choice([each for each in range(1, count + 1) if count % each == 0])
    return draw.choice([(count,), (count, 1), (first, count // first), (first, count // first, 1)])


@pytest.mark.gpu
@pytest.mark.nvfuser
@pytest.mark.filterwarnings("ignore:thunder_lossfuse.*nvFuser fails")
@pytest.mark.parametrize("seed", [seed if seed < 10 else extended(seed) for seed in range(400)])
def test_random_slices_and_reshapes(seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 4, 4, 6, 8]) for _ in range(draw.choice([2, 2, 3]))] + [draw.choice([2, 4, 8, 43])]
    key, is_computed, trains = _random_key(draw, shape), draw.random() < 0.3, draw.random() < 0.3
    count = math.prod(torch.empty(shape)[key].shape)
    first, *later = (_random_shape(draw, count) for _ in range(3))

    def fn(x, mask):
        values = torch.where(mask, 1.0, (x * 2 if is_computed else x)[key].reshape(first))
        return (1 / values.reshape(later[0])).reshape(later[1])

    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.3 else range(len(shape))
    x = torch.empty_permuted(shape, [*order], device="cuda").uniform_(0.5, 1.5).requires_grad_(trains)
    assert_matches_eager(compiled_with_lossfuse(fn), fn, x, torch.rand(first, device="cuda") < 0.3)


def test_torch_makes_each_transpose(fuser):
    def fn(x):
        return (x / x.sum(-1, keepdim=True)).transpose(0, 1).exp()

    compiled = thunder.jit(fn, executors=[lossfuse_ex, fuser])
    assert_matches_eager(compiled, fn, torch.rand(4, 6, 43, requires_grad=True))
    regions = [bsym for trace in final_traces(compiled) for bsym in trace.bound_symbols if bsym.sym.is_fusion]
    fused = {each.sym for region in regions for each in walk(region)}
    assert prims.sum in fused and prims.transpose not in fused


@pytest.mark.gpu
@pytest.mark.nvfuser
@pytest.mark.filterwarnings("error:thunder_lossfuse")
@pytest.mark.parametrize("seed", [seed if seed < 6 else extended(seed) for seed in range(200)])
def test_random_norms_beside_transposes(seed, monkeypatch):
    """nvFuser gets about a third of these wrong if it is given the transposes. The comparison with torch is off."""
    monkeypatch.setattr(regions, "reduces", lambda region: False)
    draw = random.Random(seed)
    rows, tokens, width, heads = map(draw.choice, ([1, 2, 4], [8, 16, 24], [16, 32, 64, 128], [1, 2]))
    is_norm, rotates, trains, turns_angles = (draw.random() < each for each in (0.7, 0.3, 0.25, 0.3))

    def head(x, weight, cos):
        x = x.view(rows, tokens, -1, width)
        x = x * (torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) if is_norm else 1 / x.exp().sum(-1, keepdim=True))
        x = (weight * x).transpose(1, 2)
        return (x + torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1) if rotates else x) * cos.unsqueeze(1)

    def fn(q, k, weight, angles):
        cos = angles.transpose(1, 2).cos() if turns_angles else angles
        return head(q, weight, cos), head(k, weight, cos)

    with torch.device("cuda"):
        q, k = (torch.randn(rows, tokens, count * width, requires_grad=trains) for count in (2 * heads, heads))
        angles = torch.randn(1, width, tokens)
        args = q, k, torch.randn(width), angles if turns_angles else angles.transpose(1, 2)
        upstreams = [torch.randn_like(each) if trains else None for each in fn(*args)]
    found = [values_and_gradients(each, args, upstreams=upstreams) for each in (compiled_with_lossfuse(fn), fn)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


class MisreadingFuser(PointerFuser):
    def run(self, fusion, args):
        assert all(1 in each.stride() for each in args)
        return super().run(fusion, args)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_nvfuser)])
@pytest.mark.parametrize(("start", "end", "widths"), [(1, None, (0, 1)), (1, -1, (0, 2)), (2, None, (1, 1))])
def test_a_pad_of_a_slice_of_a_strided_tensor(device, start, end, widths):
    def fn(x):
        return F.pad(x[..., start:end], widths) * 3

    fuser = MisreadingFuser(None) if device == "cpu" else thunder.get_executor("nvfuser")
    compiled, x = thunder.jit(fn, executors=[lossfuse_ex, fuser]), torch.randn(4, 24, device=device)[:, 1::2]
    torch.testing.assert_close(compiled(x), fn(x))
    assert fused_cuts(compiled)
