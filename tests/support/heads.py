"""Inputs for a linear layer and its loss, and meters for the work and the memory that a step takes."""

import math
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.helpers import copy_of
from thunder_lossfuse import functional
from thunder_lossfuse._head.in_gemm import InGemm
from thunder_lossfuse._planner.hardware import HARDWARE

ANY_SIZE_IN_FP8 = {"fewest_in_fp8": 1, "least_fp8_work": 0, "narrowest_fp8": 0, "largest_fp8_peak": 1e4}
FUSED = "linear_cross_entropy"
# For 43 or 203 classes: one chunk; several, with a wide sum; several, and the weight gradient by blocks of classes.
BUDGETS = [None, 30_000, 4_000]
_GEMMS = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}  # with the place of the first factor


def head_inputs(rows=(24,), width=16, classes=43, dtype=torch.float32, ignored=0.3):
    """Hidden states, weight, bias and labels. The logits are spread widely enough to be far from uniform."""
    hidden, weight, bias = torch.randn(*rows, width), 2 * torch.randn(classes, width) / width**0.5, torch.randn(classes)
    labels = torch.randint(classes, rows).masked_fill(torch.rand(rows) < ignored, -100)
    return *(each.to(dtype).requires_grad_() for each in (hidden, weight, bias)), labels


def flat_loss(logits, labels, *weight, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), *weight, **options)


def head_loss(hidden, weight, bias, labels, class_weights=None, **options):
    logits = F.linear(hidden, weight, bias)
    return flat_loss(logits if logits.dtype is torch.float64 else logits.float(), labels, class_weights, **options)


def in_functional(hidden, weight, bias, labels, class_weights=None, **options):
    return functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, weight=class_weights, **options)


def step(fn, *args, upstream=None):
    """The loss, and the gradients of the arguments that need one."""
    loss = fn(*args)
    trained = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
    if not loss.requires_grad:
        return (loss,)
    return loss.detach(), *torch.autograd.grad(loss, trained, torch.ones_like(loss) if upstream is None else upstream)


class Gemms(TorchDispatchMode):
    """Records the factors of each matrix product."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (name := func.overloadpacket.__name__) in ("mm", "addmm", "addmm_"):
            first, second = args[:2] if name == "mm" else args[1:3]
            self.factors.append([(tuple(each.shape), each.stride()) for each in (first, second)])
        return func(*args, **(kwargs or {}))


def gemm_count(run, rows, weight):
    """In units of one product of `rows` hidden states and the weight. Dynamo would decline to run under `Gemms`."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        run()
    multiplications, end = 0, 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() in _GEMMS and event.start_ns() >= end:  # not inside another
            (first, second), end = event.shapes()[_GEMMS[event.name()] :][:2], event.end_ns()
            multiplications += math.prod(first) * second[1]
    return multiplications / (int(rows) * weight.numel())


def synchronisations(run):
    """Counts how often the host waits for the GPU, after a first run."""
    run()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with torch.autograd.set_multithreading_enabled(False), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)


def tune(monkeypatch, **limits):
    """Changes the planner's limits for the CPU and the GPU."""
    for device in ("cpu", "cuda:0")[: 1 + torch.cuda.is_available()]:
        monkeypatch.setitem(HARDWARE, torch.device(device), HARDWARE[torch.device(device)]._replace(**limits))


def record_walks(monkeypatch):
    """Returns a list that gets the name of each walk with the softmax inside the GEMM."""
    walks, begin = [], InGemm.__post_init__

    def recorded(self):
        name = "classes" if self.walk.from_row_stats else "sums" if self.grad_output is None else "rows"
        walks.append(name + ", kept" * (self.walk.kept_rows > 0) + ", fp8" * (self.walk.backend == "fp8"))
        begin(self)

    monkeypatch.setattr(InGemm, "__post_init__", recorded)
    return walks


def wait_for_autograd(device=None):
    """A GPU's autograd thread may still hold gradients that it has returned. It lets go before the next pass."""
    with torch.inference_mode(False), torch.enable_grad():
        empty = torch.empty(0, device=device, requires_grad=True)
        empty.clone().backward(empty.detach())


def peak_bytes(run, device=None):
    """Of the tensors that `run` allocates, its results among them."""
    if (device or torch.get_default_device().type) == "cuda":
        wait_for_autograd("cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        profiler.toggle_collection_dynamic(False, [ProfilerActivity.CPU])  # of the operations, which would take long
        run()
    changes = Counter()
    for event in profiler.profiler.kineto_results.events():
        if event.name() == "[memory]":
            changes[event.start_ns()] += event.nbytes()
    return int(torch.tensor([changes[time] for time in sorted(changes)]).cumsum(0).max())


def errors_against_float64(grads, fn, args, upstream=None):
    """For each gradient of `fn`: its relative error in the Euclidean norm, and the median of its rows' errors."""
    wide = [copy_of(arg, torch.float64) for arg in args]
    errors = []
    for grad, exact in zip(
        grads, step(fn, *wide, upstream=upstream if upstream is None else upstream.double())[1:], strict=True
    ):
        error, exact = (each.reshape(-1, exact.shape[-1] if exact.ndim > 1 else 1) for each in (grad - exact, exact))
        of_rows = (error.norm(dim=1) / exact.norm(dim=1)).nan_to_num(0.0, math.inf)
        errors.append(
            (
                (error.norm() / exact.norm()).nan_to_num(0.0, math.inf).item() if error.isfinite().all() else math.inf,
                of_rows.median().item(),
            )
        )
    return errors
