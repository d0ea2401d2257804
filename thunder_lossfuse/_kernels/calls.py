"""The Triton kernels for any task: on real tensors, and the shapes of their results for a tracer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import Readout
from thunder_lossfuse._core.tasks import Divergence, Softmax, Task
from thunder_lossfuse._core.tensors import Shape, Tensor, broadcast_shape, compute_dtype, row_shape, torch_dtype


class Outputs(NamedTuple):
    """What a forward kernel returns."""

    result: Tensor  # of a readout, a tuple
    stats: Tensor  # a few numbers a row for the backward kernel, or None if it needs none
    prepared: Tensor | None = None  # the gradient for the expected grad_output


def forward(task: Task, prepare: bool = False) -> Outputs:
    module = _kernels.kernels_of(task)
    return module.forward(task, prepare=True) if prepare else module.forward(task)


def backward(task: Task, addend: Tensor | None = None, **arguments: Any) -> Tensor:
    """An `addend` may be any reshape of the gradient."""
    if addend is not None:
        addend = addend.reshape(differentiated(task, **arguments).shape)
    return _kernels.kernels_of(task).backward(task, addend=addend, **arguments)


def empty_outputs(task: Task, empty: Callable[[Shape, torch.dtype], Tensor], prepare: bool = False) -> Outputs:
    """Returns what `forward` would, with each tensor made by `empty`."""
    shape = broadcast_shape(task.input, task.target) if isinstance(task, Divergence) else task.logits.shape
    rows, prepared = row_shape(shape, task.dims), empty(shape, torch_dtype(differentiated(task))) if prepare else None
    if isinstance(task, Readout):
        results = tuple(empty(rows, task.query.result_dtype(statistic)) for statistic in task.query.statistics)
        return Outputs(results, empty((*rows, task.query.columns), task.query.dtype), prepared)
    if isinstance(task, Softmax):
        result, has_stats = rows if task.form == "logsumexp" else shape, not task.saves_result()
    else:
        result = () if task.sums else shape if isinstance(task, Divergence) else rows
        has_stats = bool(task.dims)
    stats = empty((*rows, _kernels.SAVED_STATS[type(task)]), compute_dtype(task.dtype)) if has_stats else None
    return Outputs(empty(result, task.dtype), stats, prepared)


def differentiated(task: Task, wrt_input: bool = True, **_: object) -> Tensor:
    return (task.input if wrt_input else task.target) if isinstance(task, Divergence) else task.logits
