"""The tasks whose scores are a projection, each as two opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol

from thunder_lossfuse._backends.kernels import keywords
from thunder_lossfuse._backends.primitives import Backward
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._linear import passes
from thunder_lossfuse._registry import opaque
from thunder_lossfuse._tasks import ChunkedTask, CrossEntropy, Projection, Readout, Shape, Tensor, compute_dtype

_PROJECTION = [field.name for field in fields(Projection)]
_OWN = ("upstream", "unit", "prepared")


def _with_task(kind: type, function: Callable[..., Any], /, **named: Any) -> Any:
    """Both operations take the fields of the projection and of the task as keywords."""
    scores = Projection(*map(named.pop, _PROJECTION))
    if isinstance(named.get("other"), tuple):
        named["other"] = Projection(*named["other"])
    own = [named.pop(name) for name in _OWN if name in named]
    return function(kind(scores, **named), *own)


def _keywords(task: ChunkedTask) -> dict[str, Any]:
    named = keywords(task)
    if isinstance(named.get("other"), Projection):  # Thunder does not look for tensors inside it
        named["other"] = tuple(vars(named["other"]).values())
    return vars(named.pop("scores")) | named


def _like(operand: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=operand, dtype=dtypes.to_dtype(dtype))


def _forward_meta(task: ChunkedTask) -> tuple[Tensor, ...]:
    like = task.scores.hidden

    def empty(shape: Shape, dtype: torch.dtype) -> TensorProxy:
        return TensorProxy(like=like, shape=tuple(shape), dtype=dtypes.to_dtype(dtype))

    prepared = passes.as_prepared(task, torch_dtype(like)).gradients(_like)
    return passes.empty_result(task, empty), empty((), compute_dtype(task.dtype)), *prepared


def _backward_meta(task: ChunkedTask, *_: Any) -> tuple[TensorProxy | None, ...]:
    return task.scores.gradients(_like)


def _register(kind: type, name: str) -> tuple[Symbol, Symbol]:
    with_task, name = partial(partial, _with_task, kind), f"lossfuse_chunked_{name}"
    return (
        opaque(name, with_task(_forward_meta), with_task(passes.forward)),
        opaque(f"{name}_backward", with_task(_backward_meta), with_task(passes.backward)),
    )


_OPERATIONS = {CrossEntropy: _register(CrossEntropy, "cross_entropy"), Readout: _register(Readout, "readout")}
FORWARDS = frozenset(pair[0] for pair in _OPERATIONS.values())
BACKWARDS = frozenset(pair[1] for pair in _OPERATIONS.values())


def trace(task: ChunkedTask) -> tuple[Any, Backward]:
    """Asks for every gradient. `_patterns.wanted_gradients` withdraws those that nothing reads."""
    run_forward, run_backward = _OPERATIONS[type(task)]
    result, unit, *prepared = run_forward(**_keywords(task))
    backward = partial(run_backward, unit=unit, prepared=tuple(prepared))
    if isinstance(task, Readout):
        return result, lambda weights, factor: backward(**_keywords(replace(task, weights=weights)), upstream=factor)
    return result, lambda upstream: backward(**_keywords(task), upstream=upstream)
