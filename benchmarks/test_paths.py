"""The softmax inside the GEMM against a pass after cuBLAS, over N, H and V. It finds the limits in `hardware`."""

import itertools
from functools import partial
from unittest.mock import patch

import pytest
import torch

from benchmarks import measure
from benchmarks.heads import Head
from thunder_lossfuse import functional
from thunder_lossfuse._head.after_gemm import AfterGemm
from thunder_lossfuse._planner.hardware import HARDWARE

pytestmark = pytest.mark.gpu

SIZES = list(itertools.product((512, 2048, 16384), (640, 1024, 2048, 4096), (30522, 151936)))
# The options, and whether the hidden states and the weight train.
KINDS = {
    "mean": ({}, (True, True)),
    "a bias": ({}, (True, True)),
    "capped": ({"softcap": 30.0}, (True, True)),
    "smoothed": ({"label_smoothing": 0.1}, (True, True)),
    "each token": ({"reduction": "none"}, (True, True)),
    "frozen": ({"reduction": "none"}, (True, False)),
    "no gradient": ({"reduction": "none"}, (False, False)),
}
PATHS = {"cuBLAS": 0, "in the GEMM": 2**20}  # each with the widest head that forces it


def _loss(hidden, weight, labels, bias=None, **options):
    return functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)


def _on_path(step, widest):
    device = torch.device("cuda", 0)
    hardware = HARDWARE[device]._replace(widest_in_gemm=widest, fewest_smoothed_in_gemm=0)

    def forced():
        with patch.dict(HARDWARE, {device: hardware}):
            return step()

    return forced


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: "x".join(map(str, sizes)))
def test_both_paths(benchmark, sizes, kind):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    options, trains = KINDS[kind]
    function, inputs = partial(_loss, **options), Head(kind, *sizes, trains=trains).inputs()
    if kind == "a bias":
        inputs += (inputs[1].detach()[:, 0].clone().requires_grad_(),)
    upstream = torch.randn(sizes[0], device="cuda") if "reduction" in options else None
    step = measure.Step(function, inputs, [upstream])
    steps = {path: _on_path(step, widest) for path, widest in PATHS.items()}
    expected = [each.float() for each in steps["cuBLAS"]()]
    with patch.object(AfterGemm, "__post_init__", side_effect=AssertionError("it ran on cuBLAS")):
        assert max(measure.relative_errors(steps["in the GEMM"](), expected)) < 0.02

    benchmark.group = f"{kind}, {' × '.join(map(str, sizes))}"
    times = benchmark.pedantic(measure.wall_in_turns, (steps,), {"turn_seconds": 0.008})
    with patch.object(AfterGemm, "__post_init__", autospec=True, side_effect=AfterGemm.__post_init__) as on_cublas:
        step()
    chosen = "cuBLAS" if on_cublas.called else "in the GEMM"
    benchmark.extra_info["contenders"] = {
        path: {"wall_ms": ms, "is_chosen": path == chosen} for path, ms in times.items()
    }
    print(f"{benchmark.group}: {times['in the GEMM'] / times['cuBLAS']:.2f}× cuBLAS's time; the plan takes {chosen}")
