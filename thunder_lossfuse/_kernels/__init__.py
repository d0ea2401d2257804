"""The tasks as Triton kernels on real tensors. This file and `calls` import without Triton."""

import importlib
import math
from functools import cache
from types import ModuleType
from typing import Any

import torch

from thunder_lossfuse._core.query import Readout
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Softmax, Task
from thunder_lossfuse._core.tensors import Shape
from thunder_lossfuse._platform.versions import install_triton

# The numbers that a row keeps for the backward pass.
SAVED_STATS = {CrossEntropy: 4, Softmax: 2, Divergence: 4}
_MODULES = {CrossEntropy: "cross_entropy", Softmax: "softmax", Divergence: "divergence", Readout: "readout.passes"}


def has_few_long_rows(shape: Shape, dim: int) -> bool:
    """Whether most of the GPU would idle for long, since a row goes to one multiprocessor."""
    # Along another dimension than the last, a program takes many rows, and so reads each of them slowly.
    rows, classes = (64, 2**16) if dim == len(shape) - 1 else (2048, 512)
    return shape[dim] > classes and math.prod(shape) < rows * shape[dim]


def is_captured(device: int) -> bool:
    """Whether a CUDA graph is being captured on the device with this index; the CPU's is negative."""
    if device < 0 or device == torch.accelerator.current_device_index():
        return device >= 0 and torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: a pending negation, or autograd's zeros, which have no memory."""
    return tensor.is_neg() or not (tensor.data_ptr() or tensor.is_meta)


def readable(values: Any) -> Any:
    """Returns a tensor whose memory holds its values in order, or None for None."""
    if values is None or (values.is_contiguous() and values.data_ptr() and not values.is_neg()):
        return values
    return torch.empty(values.shape, dtype=values.dtype, device=values.device).copy_(values)


def kernels_of(task: Task) -> ModuleType:
    """Returns the module that has this task's `forward` and `backward`."""
    return module(_MODULES[type(task)])


@cache
def module(name: str) -> ModuleType:
    """Imports one of this package's modules, and with it Triton."""
    return importlib.import_module(f"{__name__}.{name}")


@cache
def why_no_triton() -> str | None:
    try:
        module("cross_entropy")
    except Exception as error:  # a broken or older Triton fails in many ways
        return f"Triton is not installed or does not import ({error}). Run: {install_triton()}"
    return None


@cache
def why_unavailable(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if reason := why_no_triton():
        return reason
    import triton

    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the Triton kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0"
    try:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver with a C compiler on first use
        return f"Triton cannot start ({error}). It needs Python's headers, and a C compiler on PATH or in CC"
    return module("launch").why_not_compiled(target)
