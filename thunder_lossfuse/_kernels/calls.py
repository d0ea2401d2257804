"""The Triton kernels for any task: on real tensors, and the shapes of their results for a tracer."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tasks import (
    Divergence,
    Outputs,
    Readout,
    Shape,
    Softmax,
    Task,
    Tensor,
    compute_dtype,
    row_shape,
    saves_result,
)
from thunder_lossfuse._core.tensors import broadcast_shape, torch_dtype


def forward(task: Task, prepare: bool = False) -> Outputs:
    module = _kernels.for_task(task)
    return module.forward(task, prepare=True) if prepare else module.forward(task)


def backward(task: Task, addend: torch.Tensor | None = None, **arguments: Any) -> torch.Tensor:
    """An `addend` may be any reshape of the gradient."""
    if addend is not None:
        addend = addend.reshape(differentiated(task, **arguments).shape)
    return _kernels.for_task(task).backward(task, addend=addend, **arguments)


def empty_outputs(task: Task, empty: Callable[[Shape, torch.dtype], Tensor], prepare: bool = False) -> Outputs:
    """Returns what `forward` would, with each tensor made by `empty`."""
    if isinstance(task, Readout):
        rows = task.logits.shape[:-1]
        stats = empty((*rows, task.columns), task.dtype)
        prepared = empty(task.logits.shape, torch_dtype(task.logits)) if prepare else None
        return Outputs(tuple(empty(rows, dtype) for dtype in task.result_dtypes), stats, prepared)
    dtype, kept = compute_dtype(task.dtype), _kernels.SAVED_STATS[type(task)]
    if isinstance(task, Divergence):
        shape = broadcast_shape(task.input, task.target)
        stats = empty((*row_shape(shape, task.dims), kept), dtype) if task.dims else None
        return Outputs(empty(() if task.sums else shape, task.dtype), stats)
    shape, logits_dtype = task.logits.shape, torch_dtype(task.logits)
    rows = row_shape(shape, task.dims)
    if isinstance(task, Softmax):
        stats = None if saves_result(task, logits_dtype) else empty((*rows, kept), dtype)
        return Outputs(empty(rows if task.form == "logsumexp" else shape, task.dtype), stats)
    return Outputs(
        empty(() if task.sums else rows, task.dtype),
        empty((*rows, kept), dtype),
        empty(shape, logits_dtype) if prepare else None,
        None if task.multiplier is None else empty(rows, dtype),
    )


def leading_operand(task: Task) -> Tensor:
    return task.input if isinstance(task, Divergence) else task.logits


def differentiated(task: Task, for_input: bool = True, **_: Any) -> Tensor:
    return task.target if isinstance(task, Divergence) and not for_input else leading_operand(task)
