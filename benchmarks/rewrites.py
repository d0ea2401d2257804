"""Each of the three rewrites by itself: one pass of a cross-entropy before and after it, fused by nvFuser alone."""

import thunder
import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.measure import Tensors
from benchmarks.processes import Job

ROWS, CLASSES = 8192, 128256


def statistics(z: Tensor) -> Tensors:
    largest = z.float().amax(1, keepdim=True)
    return largest, (z.float() - largest).exp().sum(1, keepdim=True).log()


def gather_after_log_softmax(z: Tensor, y: Tensor, *_: Tensor) -> Tensors:
    largest, log_sum = statistics(z)
    log_p = z.float() - largest - log_sum
    return -torch.take_along_dim(log_p, y, 1), log_p  # the backward pass needs it


def gather_before_log_softmax(z: Tensor, y: Tensor, *_: Tensor) -> Tensors:
    largest, log_sum = statistics(z)
    return log_sum - (torch.take_along_dim(z, y, 1).float() - largest), largest, log_sum


def one_hot(z: Tensor, y: Tensor, upstream: Tensor) -> Tensor:
    return torch.where(torch.arange(z.shape[1], device=z.device) == y, -upstream, 0.0)


def through_log_softmax(z: Tensor, largest: Tensor, log_sum: Tensor, g: Tensor, row_sum: Tensor) -> Tensors:
    return ((g - (z.float() - largest - log_sum).exp() * row_sum).to(z.dtype),)


def scatter_and_sum(z: Tensor, y: Tensor, upstream: Tensor, *saved: Tensor) -> Tensors:
    g = torch.zeros_like(z, dtype=torch.float32).scatter_add(1, y, -upstream)
    return through_log_softmax(z, *saved, g, g.sum(1, keepdim=True))


def compare_and_sum(z: Tensor, y: Tensor, upstream: Tensor, *saved: Tensor) -> Tensors:
    g = one_hot(z, y, upstream)
    return through_log_softmax(z, *saved, g, g.sum(1, keepdim=True))


def compare_without_sum(z: Tensor, y: Tensor, upstream: Tensor, *saved: Tensor) -> Tensors:
    return through_log_softmax(z, *saved, one_hot(z, y, upstream), -upstream)


PASSES = {
    "forward": {"as written": gather_after_log_softmax, "1. take_along_axis first": gather_before_log_softmax},
    "backward": {
        "as written": scatter_and_sum,
        "2. iota and where": compare_and_sum,
        "3. and no row sum": compare_without_sum,
    },
}


def _arguments() -> Tensors:
    z = torch.randn(ROWS, CLASSES, device="cuda", dtype=torch.bfloat16)
    return z, torch.randint(CLASSES, (ROWS, 1), device="cuda"), torch.rand(ROWS, 1, device="cuda"), *statistics(z)


def job(name: str) -> Job:
    forms = {form: thunder.jit(function, executors=["nvfuser"]) for form, function in PASSES[name].items()}
    forms = measure.compiled(forms, lambda function: measure.Step(function, _arguments(), [None], copies=False))
    yield
    arguments = _arguments()
    expected = PASSES[name]["as written"](*arguments)[:1]
    steps = {form: measure.Step(forms[form], arguments, [None]) for form in PASSES[name]}
    assert all(measure.agrees(step()[:1], expected) for step in steps.values())
    peaks = {form: {"peak_mib": measure.peak_mebibytes(step)} for form, step in steps.items()}
    return {form: times | peaks[form] for form, times in measure.times_in_turns(steps).items()}
