"""Whether the softmax runs inside the logits' GEMM, or in a pass after cuBLAS."""

import importlib
import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from thunder_lossfuse._chunked import epilogue, plan
from thunder_lossfuse._chunked.rows import Rows, is_small
from thunder_lossfuse._chunked.sweeps import Sweeps
from thunder_lossfuse._core.tasks import STUDENT, ChunkedTask, CrossEntropy, Head, Readout, Statistic
from thunder_lossfuse._kernels import is_captured, is_lazy
from thunder_lossfuse._kernels.head import LARGEST_CAP, MOST_SMOOTHING

if TYPE_CHECKING:
    from thunder_lossfuse._chunked.in_gemm import SweepsInGemm

# By compute capability: the widest hidden states at which the softmax inside the GEMM is the quicker. A GPU is listed
# only once the tests and the soak have passed on it, and the `paths` benchmark has found that width.
WIDEST_IN_GEMM: dict[tuple[int, int] | None, int] = {(9, 0): 2048}
FEWEST_SMOOTHED_LOGITS = 2**27  # with fewer, smoothing's further launches take longer than the pass that is spared
_DESCRIPTOR_BYTES = 16  # a tensor descriptor's address and row stride are multiples of this


def sweeps_for(
    task: ChunkedTask, rows: Rows, statistics: Tensor | None = None, waits: bool = False
) -> "Sweeps | SweepsInGemm":
    """`statistics` are any that an earlier walk has left, for all rows. If it `waits`, another walk differentiates."""
    if not (_is_quicker(task) and _has_epilogue(task) and (waits or _has_gradient(task)) and _fits(task, rows)):
        return Sweeps(task, rows)
    own = None if statistics is None else rows.among(statistics.reshape(-1, statistics.shape[-1]))
    return _in_gemm()(task, rows, own)


def without_idle_statistics(task: ChunkedTask) -> ChunkedTask:
    """A statistic that is only logged may get zeros as its upstream gradient. Finding that out takes a host sync."""
    if isinstance(task, CrossEntropy) or task.sums or _has_gradient(task):
        return task
    if not (_is_quicker(task) and _has_epilogue(task)) or is_captured(task.logits.hidden.get_device()):
        return task
    kept = next((each for each in task.statistics if each.name == "log_prob" and each.weight is not None), None)
    others = [each for place, each in enumerate(task.weights) if kept and place != kept.weight]
    if kept is None or kept.weight is None or torch.stack(others).any():
        return task
    return replace(task, statistics=(replace(kept, weight=0),), weights=(task.weights[kept.weight],))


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
    if task.logits.logits_dtype is not torch.bfloat16 or task.logits.rounding or task.dtype is torch.float64:
        return False
    if abs(task.scaling.cap or 0) > LARGEST_CAP:
        return False
    if isinstance(task, CrossEntropy):
        is_uniform = task.class_weights is None and task.scaling.cap is None and task.kept >= 1 - MOST_SMOOTHING
        return task.share is None or (is_uniform and task.logits.adapter_weight is None)
    is_plain = len(task.labels) == 1 and not task.constants and task.class_weights is None
    return is_plain and all(_is_known(each, task) for each in task.statistics)


def _is_known(statistic: Statistic, task: Readout) -> bool:
    """Of the statistics that compare two softmaxes, the epilogue has only the entropy."""
    if statistic.p != STUDENT or statistic.width or statistic.q not in (None, STUDENT):
        return False
    if statistic.name == "argmax":  # of the logits before their scaling
        return min(task.scaling.scale, task.scaling.cap or 1) > 0
    return statistic.q is None or statistic.name == "cross_entropy"


def _has_gradient(task: ChunkedTask) -> bool:
    if isinstance(task, CrossEntropy):
        return True
    return [(each.name, each.slope) for each in task.statistics if each.has_gradient] in ([], [("log_prob", None)])


def _fits(task: ChunkedTask, rows: Rows) -> bool:
    head: Head = task.logits
    if not rows.count or not _suit_descriptors(head.hidden, head.weight, rows):
        return False
    if head.adapter_weight is not None:  # the walk by classes has none
        return head.gradient_dtypes[1] is None and _suit_descriptors(head.adapter_hidden, head.adapter_weight, rows)
    if head.gradient_dtypes[1] is None or head.budget is None:
        return True
    extras = epilogue.extras_for(task).count(True) if isinstance(task, Readout) else 0
    return bool(plan.chunks(head, rows, None, True, extras).sum_dtype or plan.blocks_in_gemm(head, rows))


def _suit_descriptors(hidden: Any, weight: Tensor, rows: Rows) -> bool:
    if not weight.numel() or is_lazy(hidden) or is_lazy(weight):
        return False
    width, (row_stride, column_stride) = weight.shape[1], weight.stride()
    starts = weight.data_ptr() | (0 if rows.are_copied(hidden) else hidden.data_ptr())
    is_aligned = (starts | (width | row_stride) * weight.itemsize) % _DESCRIPTOR_BYTES == 0
    return is_aligned and column_stride == 1 and row_stride >= width
