"""The Triton kernels for any task: on real tensors, and the shapes of their results for a tracer."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tensors import broadcast_shape, torch_dtype
from thunder_lossfuse._tasks import (
    FIRST_VALUE_COLUMN,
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


def forward(task: Task, **options: Any) -> Outputs:
    kind: type = type(task)
    return _kernels.for_task(kind).forward(task, **options)


def backward(task: Task, addend: torch.Tensor | None = None, **arguments: Any) -> torch.Tensor:
    """An `addend` may be any reshape of the gradient."""
    if addend is not None:
        addend = addend.reshape(differentiated(task, **arguments).shape)
    kind: type = type(task)
    return _kernels.for_task(kind).backward(task, addend=addend, **arguments)


def empty_outputs(task: Task, empty: Callable[[Shape, torch.dtype], Tensor], prepare: bool = False) -> Outputs:
    """What `forward` returns, with each tensor made by `empty`."""
    if isinstance(task, Readout):
        rows = task.scores.shape[:-1]
        stats = empty((*rows, FIRST_VALUE_COLUMN + len(task.readers)), task.dtype)
        prepared = empty(task.scores.shape, torch_dtype(task.scores)) if prepare else None
        return Outputs(tuple(empty(rows, dtype) for dtype in task.result_dtypes), stats, prepared)
    dtype, kept = compute_dtype(task.dtype), _kernels.STATISTICS[type(task)]
    if isinstance(task, Divergence):
        shape = broadcast_shape(task.input, task.target)
        stats = empty((*row_shape(shape, task.dims), kept), dtype) if task.dims else None
        return Outputs(empty(() if task.sums else shape, task.dtype), stats)
    shape, scores_dtype = task.scores.shape, torch_dtype(task.scores)
    rows = row_shape(shape, task.dims)
    if isinstance(task, Softmax):
        stats = None if saves_result(task, scores_dtype) else empty((*rows, kept), dtype)
        return Outputs(empty(rows if task.form == "logsumexp" else shape, task.dtype), stats)
    return Outputs(
        empty(() if task.sums else rows, task.dtype),
        empty((*rows, kept), dtype),
        empty(shape, scores_dtype) if prepare else None,
        None if task.partner is None else empty(rows, dtype),
    )


def leading_operand(task: Task) -> Tensor:
    return task.input if isinstance(task, Divergence) else task.scores


def differentiated(task: Task, for_input: bool = True, **_: Any) -> Tensor:
    return task.target if isinstance(task, Divergence) and not for_input else leading_operand(task)
