"""The tasks on a head's logits, each as two opaque operations in a trace."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._chunked import passes, saved_operands
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Head, Readout, Tensor, compute_dtype
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._thunder.backends.kernels import keywords, register
from thunder_lossfuse._thunder.traces.primitives import Backward, proxy_like

_HEAD = [field.name for field in fields(Head)]
_OWN = ("upstream", "link", "prepared")


def _with_task(kind: type, function: Callable[..., Any], /, **named: Any) -> Any:
    """Both operations take the fields of the head and of the task as keywords."""
    logits = Head(*[named.pop(name, None) for name in _HEAD])
    if isinstance(named.get("teacher"), tuple):
        named["teacher"] = Head(*named["teacher"])
    own = [named.pop(name) for name in _OWN if name in named]
    task = kind(logits, **named)
    return function(_with_label_counts(task) if kind is Readout else task, *own)


def _with_label_counts(task: Readout) -> Readout:
    """With symbolic sizes, a token may have more or fewer labels than in the call that was traced."""
    if not any(each.width for each in task.statistics):
        return task
    widths = [
        task.labels[each.label].shape[-1] if each.width and each.label is not None else each.width
        for each in task.statistics
    ]
    return replace(
        task, statistics=tuple(replace(each, width=own) for each, own in zip(task.statistics, widths, strict=True))
    )


def _keywords(task: ChunkedTask) -> dict[str, Any]:
    named = keywords(task)
    if isinstance(named.get("teacher"), Head):  # Thunder does not look for tensors inside it
        named["teacher"] = tuple(vars(named["teacher"]).values())
    return keywords(named.pop("logits")) | named


def _like(operand: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=operand, dtype=dtypes.to_dtype(dtype))


def _forward_meta(task: ChunkedTask) -> tuple[Tensor, ...]:
    empty, rows = partial(proxy_like, task.logits.hidden), task.logits.shape[:-1]
    if isinstance(task, Readout):
        result: Any = tuple(map(empty, task.result_shapes, task.result_dtypes))
    else:
        result = empty(() if task.sums else rows, task.dtype)
    prepared = passes.as_prepared(task, torch_dtype(task.logits.hidden)).gradients(_like)
    saved = tuple(tuple(None if each is None else TensorProxy(like=each) for each in own) for own in _operands(task))
    return result, empty(passes.link_shape(task), compute_dtype(task.dtype)), saved, *prepared


def _forward(task: ChunkedTask) -> tuple[Any, ...]:
    """Also returns the operands that the backward pass must take."""
    result, link, *prepared = passes.forward(task)
    return result, link, _operands(saved_operands.for_backward(task, link)), *prepared


def _heads(task: ChunkedTask) -> dict[str, Head]:
    return {name: head for name in ("logits", "teacher") if isinstance(head := getattr(task, name, None), Head)}


def _operands(task: ChunkedTask) -> tuple[tuple[Tensor | None, ...], ...]:
    return tuple([head.operands for head in _heads(task).values()])


def _backward_meta(task: ChunkedTask, *_: Any) -> tuple[TensorProxy | None, ...]:
    return task.logits.gradients(_like)


_FUNCTIONS = _forward_meta, _forward, _backward_meta, passes.backward
_OPERATIONS = {
    kind: register(f"chunked_{name}", partial(_with_task, kind), *_FUNCTIONS)
    for kind, name in ((CrossEntropy, "cross_entropy"), (Readout, "readout"))
}
FORWARDS, BACKWARDS = map(frozenset, zip(*_OPERATIONS.values(), strict=True))


def trace(task: ChunkedTask) -> tuple[Any, Backward]:
    """Asks for every gradient. `passes.wanted_gradients` withdraws those that nothing reads."""
    run_forward, run_backward = _OPERATIONS[type(task)]
    result, link, saved, *prepared = run_forward(**_keywords(task))
    heads = zip(_heads(task).items(), saved, strict=True)
    with_saved: dict[str, Any] = {name: head.with_operands(operands) for (name, head), operands in heads}
    task = replace(task, **with_saved)
    backward = partial(run_backward, link=link, prepared=tuple(prepared))
    if isinstance(task, Readout):
        return result, lambda weights, factor: backward(
            **_keywords(task.with_upstreams(weights, result)), upstream=factor
        )
    return result, lambda upstream: backward(**_keywords(task), upstream=upstream)
