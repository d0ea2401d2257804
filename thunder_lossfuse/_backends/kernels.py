"""The Triton kernels as opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse._backends import decomposition
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._kernel_calls import backward, differentiated, empty_outputs, forward, leading_operand
from thunder_lossfuse._registry import opaque
from thunder_lossfuse._tasks import (
    CrossEntropy,
    Divergence,
    Readout,
    Shape,
    Softmax,
    Task,
    can_prepare,
)

_NAMES = {CrossEntropy: "cross_entropy", Softmax: "softmax", Divergence: "kl_div", Readout: "readout"}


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
        return TensorProxy(like=differentiated(task, **arguments))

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
