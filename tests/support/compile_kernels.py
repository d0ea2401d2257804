"""Compiles the kernels for a GPU that need not be there, and prints what their PTX shows.

It is a script because a process either interprets Triton or compiles it.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from thunder_lossfuse import _kernels, functional
from thunder_lossfuse._core.query import TEACHER, UNSCALED, Query, Readout, Scaling, Statistic
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Softmax
from thunder_lossfuse._kernels import cross_entropy, divergence, launch, softmax
from thunder_lossfuse._kernels.readout import passes as readout
from thunder_lossfuse._ops.from_hidden import divergences_for, tangents

CAPPED = Scaling(0.1, 30.0)
LOG_PROB = Statistic("log_prob", label=0, weight=0)


def run_cross_entropy(x, scaling=UNSCALED, **fields):
    rows, dtype = x.shape[:-1], torch.promote_types(x.dtype, torch.float32)
    labels = torch.zeros(rows, dtype=torch.int64), torch.ones(rows, dtype=dtype), torch.ones(rows, dtype=torch.bool)
    task = CrossEntropy(x, (x.ndim - 1,), dtype, True, torch.ones((), dtype=dtype), scaling, *labels, **fields)
    _, stats, prepared = cross_entropy.forward(task, prepare="soft" not in fields)
    cross_entropy.backward(task, stats, torch.ones(()), x if prepared is None else None, prepared)


def run_chunk(classes):
    x, grad_output = half(4, -(-classes // 128) * 128)[:, :classes], torch.ones(4)
    task = CrossEntropy(x, (1,), torch.float32, True, None, label=torch.zeros(4, dtype=torch.int64))
    _, stats = cross_entropy.forward_tile(task, grad_output, task.logits)
    cross_entropy.backward_tile(task._replace(label=None), stats, grad_output, task.logits)


def run_wide_chunk(classes):
    """The logits are fp32, and their gradient bf16."""
    x, (statistics, *_), ones = half(4, classes).float(), divergences_for(0.5), (torch.ones(4),) * 2
    task = Readout(Query(statistics, torch.float32), x, teacher=x, weights=ones, constants=ones)
    readout.forward_tile(task, ones[0], half(4, classes))


def run_softmax(x, form, dim=1):
    task = Softmax(x, (dim,), x.dtype, form)
    result, stats, *_ = softmax.forward(task)
    softmax.backward(task, stats, result)


def run_divergence(x, scaling, sums):
    task = Divergence(x, x, (1,) if scaling else (), scaling, scaling, False, torch.float32, sums, None)
    result, stats, *_ = divergence.forward(task)
    for wrt_input in (True, False):
        divergence.backward(task, stats, torch.ones(()) if sums else result, wrt_input=wrt_input)


def run_readout(x, *statistics, teacher=None, constants=(), scalings=(UNSCALED,) * 3, **settings):
    labels, weights = (torch.zeros(len(x), dtype=torch.int64),), (torch.ones(len(x)),) * 2
    task = Readout(
        Query(statistics, torch.float32, scalings, is_summed=True, **settings), x, teacher, labels, weights, constants
    )
    _, stats, prepared = readout.forward(task, prepare=True)
    readout.backward(task, stats, torch.ones(()), prepared=prepared)


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def with_new_row_counts():
    for rows in (4, 1, 16, 33):
        x = half(rows, 30522).requires_grad_()
        functional.cross_entropy(x, torch.zeros(rows, dtype=torch.int64)).backward()
        functional.softmax(x, -1)
        functional.kl_div(x, x, reduction="batchmean")


MIXTURE = divergences_for(0.5).statistics
ROW_SCALES = {"constants": (torch.ones(4),) * 3, "row_scales": (2, None, 2)}
CASES = {
    "llama3": lambda: run_cross_entropy(half(4, 128256)),
    "gpt2": lambda: run_cross_entropy(half(4, 50257)),
    "bert, shifted": lambda: run_cross_entropy(half(2, 4, 30522)[:, :-1]),
    "options": lambda: run_cross_entropy(half(4, 32000), CAPPED, share=0.1, class_weights=torch.ones(32000)),
    "fp64, dense": lambda: run_cross_entropy(x := half(4, 1000).double(), soft=x),
    "a chunk of gpt2": lambda: run_chunk(50257),
    "a wide chunk": lambda: run_wide_chunk(151936),
    "softmax": lambda: run_softmax(half(4, 262147), "softmax"),
    "log_softmax": lambda: run_softmax(half(400, 16).half(), "log_softmax"),
    "logsumexp": lambda: run_softmax(half(4, 4096).float(), "logsumexp"),
    "across rows": lambda: run_softmax(half(2, 100, 50), "softmax"),
    "across long rows": lambda: run_cross_entropy(x := half(20000, 4).T, soft=x, share=0.1),
    "distillation": lambda: run_divergence(half(4, 50257), Scaling(0.5), sums=True),
    "per-token distillation": lambda: run_divergence(half(4, 32000), CAPPED, sums=False),
    "log-probabilities": lambda: run_divergence(half(4, 100).float(), None, sums=True),
    "z-loss": lambda: run_readout(half(4, 50257), LOG_PROB, Statistic("logsumexp", slope=1), Statistic("argmax")),
    "a teacher": lambda: run_readout(
        x := half(4, 32000),
        LOG_PROB,
        Statistic("kl_div", TEACHER, 1, weight=1),
        scalings=(UNSCALED, CAPPED, UNSCALED),
        teacher=x,
    ),
    "a mixture, with tangents": lambda: run_readout(
        x := half(4, 32000), *MIXTURE, *(tangent for _, tangent in tangents(MIXTURE)), teacher=x, **ROW_SCALES
    ),
    "new row counts": with_new_row_counts,
}


def main(capability):
    target, built = GPUTarget("cuda", capability, 32), {}

    def compile_only(binary, device):
        built[binary.hash] = binary
        return lambda programs, arguments: None

    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    launch.starter, _kernels.why_unavailable = compile_only, lambda device: None
    report = {}
    for name, case in CASES.items():
        built.clear()
        case()
        report[name] = [{"ptx": each.asm["ptx"], "shared": each.metadata.shared} for each in built.values()]
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
