"""Whether the softmax runs inside the logits' GEMM, or in a pass after cuBLAS."""

import importlib
import math
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from thunder_lossfuse._chunked import plan
from thunder_lossfuse._chunked.rows import Rows, is_small
from thunder_lossfuse._chunked.sweeps import Sweeps
from thunder_lossfuse._core.tasks import STUDENT, ChunkedTask, CrossEntropy, Head
from thunder_lossfuse._kernels import is_lazy
from thunder_lossfuse._kernels.head import LARGEST_CAP, MOST_SMOOTHING

if TYPE_CHECKING:
    from thunder_lossfuse._chunked.in_gemm import SweepsInGemm

# By compute capability: the widest hidden states at which the softmax inside the GEMM is the quicker. A GPU is listed
# only once the tests and the soak have passed on it, and the `paths` benchmark has found that width.
WIDEST_IN_GEMM: dict[tuple[int, int] | None, int] = {(9, 0): 2048}
FEWEST_SMOOTHED_LOGITS = 2**27  # with fewer, smoothing's further launches take longer than the pass that is spared
_DESCRIPTOR_BYTES = 16  # a tensor descriptor's address and row stride are multiples of this


def sweeps_for(task: ChunkedTask, rows: Rows, statistics: Tensor | None = None) -> "Sweeps | SweepsInGemm":
    """`statistics` are any that an earlier walk has left, for all rows."""
    if not (_is_quicker(task) and _has_epilogue(task) and _fits(task.logits, rows)):
        return Sweeps(task, rows)
    own = None if statistics is None else rows.among(statistics.reshape(-1, statistics.shape[-1]))
    return _in_gemm()(task, rows, own)


@cache
def _in_gemm() -> type["SweepsInGemm"]:
    """It needs Triton."""
    return importlib.import_module("thunder_lossfuse._chunked.in_gemm").SweepsInGemm


@cache
def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _is_quicker(task: ChunkedTask) -> bool:
    """Neither the rows that count nor the gradients decide, so a reference model gets its policy's bits."""
    head: Head = task.logits
    if isinstance(task, CrossEntropy) and task.share is not None and math.prod(head.shape) < FEWEST_SMOOTHED_LOGITS:
        return False
    is_narrow = head.uses_kernels and head.weight.shape[1] <= WIDEST_IN_GEMM.get(capability(head.device), -1)
    return is_narrow and not is_small(head)


def _has_epilogue(task: ChunkedTask) -> bool:
    """fp16 lacks the range for the exponentials, and under a cap a smoothed target is not linear in the operands."""
    if task.logits.hidden.dtype is not torch.bfloat16 or task.logits.rounding or task.dtype is torch.float64:
        return False
    if abs(task.scaling.cap or 0) > LARGEST_CAP:
        return False
    if isinstance(task, CrossEntropy):
        is_uniform = task.class_weights is None and task.scaling.cap is None and task.kept >= 1 - MOST_SMOOTHING
        return task.share is None or is_uniform
    are_known = all(each.name in ("log_prob", "logit", "logsumexp") and each.p == STUDENT for each in task.statistics)
    trained = [(each.name, each.slope) for each in task.statistics if each.has_gradient]
    return are_known and len(task.labels) == 1 and trained in ([], [("log_prob", None)])


def _fits(head: Head, rows: Rows) -> bool:
    hidden, weight = head.hidden, head.weight
    if not rows.count or not weight.numel() or is_lazy(hidden) or is_lazy(weight):
        return False
    width, (row_stride, column_stride) = weight.shape[1], weight.stride()
    starts = weight.data_ptr() | (0 if rows.are_copied(hidden) else hidden.data_ptr())
    is_aligned = (starts | (width | row_stride) * weight.itemsize) % _DESCRIPTOR_BYTES == 0
    if not is_aligned or column_stride != 1 or row_stride < width:
        return False
    if head.gradient_dtypes[1] is None or head.budget is None:
        return True
    return bool(plan.chunks(head, rows, None, in_gemm=True).sum_dtype or plan.blocks_in_gemm(head, rows))
