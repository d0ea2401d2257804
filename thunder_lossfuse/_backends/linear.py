"""Cross-entropy of a projection, as two opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.kernels import keywords
from thunder_lossfuse._backends.primitives import Backward, torch_dtype
from thunder_lossfuse._linear import passes
from thunder_lossfuse._registry import opaque
from thunder_lossfuse._tasks import CrossEntropy, Projection, Tensor, compute_dtype

_PROJECTION = [field.name for field in fields(Projection)]
_OWN = ("upstream", "unit", "prepared")


def _with_task(function: Callable[..., Any], /, **named: Any) -> Any:
    """Both operations take the fields of the projection and of the task as keywords."""
    scores = Projection(*map(named.pop, _PROJECTION))
    own = [named.pop(name) for name in _OWN if name in named]
    return function(CrossEntropy(scores, **named), *own)


def _like(operand: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=operand, dtype=dtypes.to_dtype(dtype))


def _forward_meta(task: CrossEntropy) -> tuple[Tensor, ...]:
    like = task.scores.hidden
    result = TensorProxy(like=like, shape=() if task.sums else like.shape[:-1], dtype=dtypes.to_dtype(task.dtype))
    unit = TensorProxy(like=like, shape=(), dtype=dtypes.to_dtype(compute_dtype(task.dtype)))
    return result, unit, *passes.as_prepared(task, torch_dtype(like)).gradients(_like)


def _backward_meta(task: CrossEntropy, *_: Any) -> tuple[TensorProxy | None, ...]:
    return task.scores.gradients(_like)


_NAME = "lossfuse_chunked_cross_entropy"
FORWARD = opaque(_NAME, partial(_with_task, _forward_meta), partial(_with_task, passes.forward))
BACKWARD = opaque(f"{_NAME}_backward", partial(_with_task, _backward_meta), partial(_with_task, passes.backward))


def trace(task: CrossEntropy) -> tuple[TensorProxy, Backward]:
    """Asks for every gradient. `_patterns.chunked_gradients` withdraws those that nothing reads."""
    named = vars(task.scores) | keywords(replace(task, scores=None))
    del named["scores"]
    result, unit, *prepared = FORWARD(**named)
    return result, lambda upstream: BACKWARD(**named, upstream=upstream, unit=unit, prepared=tuple(prepared))
