"""Each of the three rewrites by itself: one pass of a cross-entropy before and after it, fused by nvFuser alone."""

import pytest
import thunder
import torch

from benchmarks import measure

pytestmark = pytest.mark.gpu

ROWS, CLASSES = 8192, 128256


def statistics(z):
    largest = z.float().amax(1, keepdim=True)
    return largest, (z.float() - largest).exp().sum(1, keepdim=True).log()


def gather_after_log_softmax(z, y, *_):
    largest, log_sum = statistics(z)
    log_p = z.float() - largest - log_sum
    return -torch.take_along_dim(log_p, y, 1), log_p  # the backward pass needs it


def gather_before_log_softmax(z, y, *_):
    largest, log_sum = statistics(z)
    return log_sum - (torch.take_along_dim(z, y, 1).float() - largest), largest, log_sum


def one_hot(z, y, upstream):
    return torch.where(torch.arange(z.shape[1], device=z.device) == y, -upstream, 0.0)


def through_log_softmax(z, largest, log_sum, g, row_sum):
    return ((g - (z.float() - largest - log_sum).exp() * row_sum).to(z.dtype),)


def scatter_and_sum(z, y, upstream, *saved):
    g = torch.zeros_like(z, dtype=torch.float32).scatter_add(1, y, -upstream)
    return through_log_softmax(z, *saved, g, g.sum(1, keepdim=True))


def compare_and_sum(z, y, upstream, *saved):
    g = one_hot(z, y, upstream)
    return through_log_softmax(z, *saved, g, g.sum(1, keepdim=True))


def compare_without_sum(z, y, upstream, *saved):
    return through_log_softmax(z, *saved, one_hot(z, y, upstream), -upstream)


PASSES = {
    "forward": {"as written": gather_after_log_softmax, "1. take_along_axis first": gather_before_log_softmax},
    "backward": {
        "as written": scatter_and_sum,
        "2. iota and where": compare_and_sum,
        "3. and no row sum": compare_without_sum,
    },
}


@pytest.mark.parametrize("name", PASSES)
def test_a_pass(benchmark, name):
    z = torch.randn(ROWS, CLASSES, device="cuda", dtype=torch.bfloat16)
    args = z, torch.randint(CLASSES, (ROWS, 1), device="cuda"), torch.rand(ROWS, 1, device="cuda"), *statistics(z)
    expected = PASSES[name]["as written"](*args)[:1]
    steps, peaks = {}, {}
    for form, function in PASSES[name].items():
        steps[form] = step = measure.Step(thunder.jit(function, executors=["nvfuser"]), args, [None])
        assert measure.agrees(step()[:1], expected)
        peaks[form] = {"peak_mib": measure.peak_mebibytes(step)}
    benchmark.group = name
    times = benchmark.pedantic(measure.times_in_turns, (steps,))
    benchmark.extra_info["contenders"] = {form: times[form] | peaks[form] for form in steps}
