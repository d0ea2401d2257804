"""The tasks on the Triton kernels: for real tensors, and as opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse import _kernels
from thunder_lossfuse._backends import decomposition
from thunder_lossfuse._backends.primitives import Backward, broadcast_shape, torch_dtype
from thunder_lossfuse._registry import opaque
from thunder_lossfuse._tasks import (
    FIRST_VALUE_COLUMN,
    CrossEntropy,
    Divergence,
    Outputs,
    Readout,
    Shape,
    Softmax,
    Task,
    Tensor,
    can_prepare,
    compute_dtype,
    row_shape,
    saves_result,
)

_NAMES = {CrossEntropy: "cross_entropy", Softmax: "softmax", Divergence: "kl_div", Readout: "readout"}


def forward(task: Task, **options: Any) -> Outputs:
    kind: type = type(task)
    return _kernels.for_task(kind).forward(task, **options)


def backward(task: Task, addend: torch.Tensor | None = None, **arguments: Any) -> torch.Tensor:
    """An `addend` may be any reshape of the gradient."""
    if addend is not None:
        addend = addend.reshape(_differentiated(task, **arguments).shape)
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


def _differentiated(task: Task, for_input: bool = True, **_: Any) -> Tensor:
    return task.target if isinstance(task, Divergence) and not for_input else leading_operand(task)


def _register(kind: type[Task]) -> tuple[Symbol, Symbol]:
    """Both operations take the task's fields as keywords, beside their own."""
    names = [field.name for field in fields(kind)]
    defaults = [field.default for field in fields(kind)]

    def with_task(function: Callable[..., Any], /, **named: Any) -> Any:
        return function(kind(*map(named.pop, names, defaults)), **named)

    def forward_meta(task: Task, prepare: bool = False) -> tuple[TensorProxy | None, ...]:
        def empty(shape: Shape, dtype: torch.dtype) -> TensorProxy:
            return TensorProxy(like=leading_operand(task), shape=tuple(shape), dtype=dtypes.to_dtype(dtype))

        return tuple(empty_outputs(task, empty, prepare))

    def backward_meta(task: Task, **arguments: Any) -> TensorProxy:
        return TensorProxy(like=_differentiated(task, **arguments))

    name = f"lossfuse_triton_{_NAMES[kind]}"
    return (
        opaque(name, partial(with_task, forward_meta), partial(with_task, forward)),
        opaque(f"{name}_backward", partial(with_task, backward_meta), partial(with_task, backward)),
    )


_OPERATIONS = {kind: _register(kind) for kind in _NAMES}
FORWARDS = frozenset(pair[0] for pair in _OPERATIONS.values())
BACKWARDS = frozenset(pair[1] for pair in _OPERATIONS.values())


def keywords(task: Task) -> dict[str, Any]:
    """Without the defaults, which would clutter the trace and be built again at each call."""
    given = {field.name: (getattr(task, field.name), field.default) for field in fields(task)}
    return {
        name: value for name, (value, default) in given.items() if type(value) is not type(default) or value != default
    }


def trace(task: Task) -> tuple[Any, Backward]:
    run_forward, run_backward = _OPERATIONS[type(task)]
    # `_patterns.kernel_gradients` withdraws the request where no backward pass takes the gradient.
    request = {"prepare": True} if can_prepare(task) else {}
    result, stats, prepared, products = run_forward(**keywords(task), **request)
    if isinstance(task, Readout):
        return result, lambda weights, factor: (
            run_backward(**keywords(replace(task, weights=weights)), stats=stats, upstream=factor, prepared=prepared),
        )
    saved = replace(task, scores=result) if isinstance(task, Softmax) and stats is None else task

    def differentiate(upstream: TensorProxy, products_upstream: TensorProxy | None = None) -> tuple[TensorProxy, ...]:
        gradient = partial(run_backward, **keywords(saved), stats=stats, upstream=upstream)
        if isinstance(task, Divergence):
            return gradient(for_input=True), gradient(for_input=False)
        if isinstance(task, Softmax):
            return (gradient(),)
        for_scores = gradient(prepared=prepared, products_upstream=products_upstream)
        # Soft targets and their weights seldom need gradients, and Thunder removes these if they do not.
        return for_scores, *(() if task.soft is None else decomposition.trace(task)[1](upstream)[1:])

    return (result if products is None else (result, products)), differentiate
