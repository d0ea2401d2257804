"""Which back end gets a task."""

from typing import Any

import torch
from thunder.core.devices import Device, to_torch_device

from thunder_lossfuse import _kernels
from thunder_lossfuse._backends import decomposition, kernels
from thunder_lossfuse._backends.kernel_calls import leading_operand
from thunder_lossfuse._backends.primitives import Backward, are_static, broadcast_shape, is_empty
from thunder_lossfuse._backends.rescue import WIDE_ROW
from thunder_lossfuse._environment import is_gpu, nvfuser_runs_on, requested_backend
from thunder_lossfuse._tasks import Divergence, Task


def why_no_kernels(device: Device) -> str | None:
    if requested_backend() == "nvfuser":
        return 'the executor has backend="nvfuser"'
    return _kernels.why_unavailable(to_torch_device(device))


def _fits_kernels(task: Task) -> bool:
    """They take rows along one dimension."""
    operands = (task.input, task.target) if isinstance(task, Divergence) else (task.scores,)
    has_rows = any(operand.ndim for operand in operands) and not any(is_empty(operand.shape) for operand in operands)
    return has_rows and len(task.dims) <= 1


def _has_few_long_rows(task: Task) -> bool:
    shape = broadcast_shape(task.input, task.target) if isinstance(task, Divergence) else task.scores.shape
    return are_static(*shape) and _kernels.has_few_long_rows(shape, task.dims[0] if task.dims else len(shape) - 1)


def _troubles_nvfuser(task: Task) -> bool:
    """It cannot read wide rows of an odd length in vectors, and may fail on those and on wide rows in fp64."""
    classes = leading_operand(task).shape[task.dims[0]] if task.dims else 0
    return are_static(classes) and classes > WIDE_ROW and (classes % 2 == 1 or task.dtype is torch.float64)


def takes_kernels(task: Task, stands_alone: bool) -> bool:
    device = leading_operand(task).device
    if requested_backend() == "auto" and not is_gpu(device):
        return False
    if why_no_kernels(device) or not _fits_kernels(task):
        return False
    if requested_backend() == "triton":
        return True
    if not nvfuser_runs_on(device):
        # torch too gives a softmax's row to one multiprocessor, but it spreads pointwise work.
        return bool(task.dims) or not _has_few_long_rows(task)
    return _troubles_nvfuser(task) or (stands_alone and not _has_few_long_rows(task))


def chunks_take_kernels(device: Device) -> bool:
    return (is_gpu(device) or requested_backend() == "triton") and not why_no_kernels(device)


def why_no_chunks(device: Device) -> str | None:
    """On a GPU, torch's operations on each chunk would be slower than nvFuser on the whole logits."""
    return why_no_kernels(device) if is_gpu(device) else None


def trace(task: Task, stands_alone: bool) -> tuple[Any, Backward]:
    """The task's result, and a backward that gives the gradients of its N×V operands."""
    return (kernels if takes_kernels(task, stands_alone) else decomposition).trace(task)
