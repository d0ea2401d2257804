"""Which back end gets a task."""

from typing import Any

from thunder.core.devices import Device, to_torch_device

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tasks import Divergence, Task
from thunder_lossfuse._core.tensors import are_static, broadcast_shape, is_empty
from thunder_lossfuse._kernels.calls import differentiated
from thunder_lossfuse._thunder import decomposition
from thunder_lossfuse._thunder.backends import kernels
from thunder_lossfuse._thunder.nvfuser import LONGEST_ROW_BYTES
from thunder_lossfuse._thunder.traces.primitives import Backward
from thunder_lossfuse._thunder.traces.registry import is_gpu, nvfuser_runs_on, requested_backend

_WIDE_ROW = 16384  # classes


def why_no_kernels(device: Device) -> str | None:
    if requested_backend() == "nvfuser":
        return 'the executor has backend="nvfuser"'
    return _kernels.why_unavailable(to_torch_device(device))


def _fits_kernels(task: Task) -> bool:
    """The kernels take rows along one dimension."""
    operands = (task.input, task.target) if isinstance(task, Divergence) else (task.logits,)
    has_rows = any(operand.ndim for operand in operands) and not any(is_empty(operand.shape) for operand in operands)
    return has_rows and len(task.dims) <= 1


def _has_few_long_rows(task: Task) -> bool:
    shape = broadcast_shape(task.input, task.target) if isinstance(task, Divergence) else task.logits.shape
    return are_static(*shape) and _kernels.has_few_long_rows(shape, task.dims[0] if task.dims else len(shape) - 1)


def _troubles_nvfuser(task: Task) -> bool:
    """nvFuser may fail on wide rows of an odd length, which it cannot read in vectors, and on very long ones."""
    classes = differentiated(task).shape[task.dims[0]] if task.dims else 0
    if not are_static(classes):
        return False
    operands = [getattr(task, name, None) for name in ("logits", "soft", "teacher", "input", "target")]
    row_bytes = classes * sum(operand.dtype.bytes for operand in operands if operand is not None)
    return row_bytes > LONGEST_ROW_BYTES or (classes > _WIDE_ROW and classes % 2 == 1)


def takes_kernels(task: Task, stands_alone: bool) -> bool:
    device = differentiated(task).device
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


def why_no_chunks(device: Device) -> str | None:
    """On a GPU, torch's operations on each chunk would be slower than nvFuser on the whole logits."""
    return why_no_kernels(device) if is_gpu(device) else None


def trace(task: Task, stands_alone: bool) -> tuple[Any, Backward]:
    """Returns the task's result, and a backward that gives the gradients of its N×V operands."""
    return (kernels if takes_kernels(task, stands_alone) else decomposition).trace(task)
