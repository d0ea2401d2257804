"""The losses of given logits, on the kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.losses import divergence_task, label_task, soft_task
from thunder_lossfuse._core.options import ClassOptions, DivergenceOptions
from thunder_lossfuse._core.tasks import (
    Divergence,
    Outputs,
    Scaling,
    Softmax,
    Task,
    can_prepare,
    compute_dtype,
    saves_result,
)
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._kernels import calls
from thunder_lossfuse._ops.definitions import functions, like_logits
from thunder_lossfuse._ops.factory import Loss, Tensors


class _OnKernels(Loss):
    def forward(self, task: Task, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        return _as_tensors(calls.forward(task, prepare=wanted[0] and can_prepare(task) and not in_operator))

    def backward(self, task: Any, wanted: Sequence[bool], upstream: Tensor, stats: Tensor, *prepared: Any) -> Tensors:
        given = {"stats": stats if stats.numel() else None, "upstream": upstream}
        if isinstance(task, Divergence):
            return [calls.backward(task, for_input=not at, **given) if wanted[at] else None for at in range(2)]
        return [calls.backward(task, **given, **({"prepared": prepared[0]} if prepared else {}))]

    def empty_outputs(self, task: Task, wanted: Sequence[bool]) -> Tensors:
        like = calls.leading_operand(task)
        return _as_tensors(calls.empty_outputs(task, lambda shape, dtype: like.new_empty(shape, dtype=dtype)))

    def empty_gradients(self, task: Task, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        return [
            torch.empty_like(calls.differentiated(task, not at)) for at, is_wanted in enumerate(wanted) if is_wanted
        ]


def _as_tensors(outputs: Outputs) -> Tensors:
    result, stats, prepared, _ = outputs
    return result, result.new_empty(0) if stats is None else stats, *(() if prepared is None else (prepared,))


class _Softmax(_OnKernels):
    """As in eager, the backward pass reads the result, unless the input is narrower or it is a log-softmax."""

    def saved_args(self, args: Sequence[Any], result: Tensor) -> Sequence[Any]:
        return (result, *args[1:]) if saves_result(self._task(*args), args[0].dtype) else args

    def gradients_in_torch(self, args: Sequence[Any], wanted: Sequence[bool], upstream: Tensor) -> Tensors:
        if not saves_result(self._task(*args), args[0].dtype):
            return super().gradients_in_torch(args, wanted, upstream)
        probabilities, wide = (each.to(compute_dtype(upstream.dtype)) for each in (args[0], upstream))
        return [(probabilities * (wide - (wide * probabilities).sum(args[1], keepdim=True))).to(upstream.dtype)]


softmax = _Softmax(
    "softmax",
    "Tensor input, int dim, bool log, ScalarType dtype",
    lambda input, dim, log, dtype: Softmax(input, (dim,), dtype, "log_softmax" if log else "softmax"),
    lambda input, dim, log, dtype: (torch.log_softmax if log else torch.softmax)(input, dim, dtype),
)


def _cross_entropy_task(input: Tensor, target: Tensor, weight: Tensor | None, *settings: Any) -> Task:
    ignore_index, reduction, smoothing, dtype, scale = settings
    options = ClassOptions(min(1, input.ndim - 1), dtype, reduction, ignore_index, smoothing, Scaling(scale))
    return (soft_task if target.is_floating_point() else label_task)(input, target, weight, options)


def cross_entropy_in_torch(input: Tensor, target: Tensor, weight: Tensor | None, *settings: Any) -> Tensor:
    ignore_index, reduction, smoothing, dtype, scale = settings
    logits = cast(input, dtype) if scale == 1 else cast(input, dtype) * scale
    target, weight = like_logits(target, logits), like_logits(weight, logits)
    return functions().cross_entropy(logits, target, weight, None, ignore_index, None, reduction, smoothing)


cross_entropy = _OnKernels(
    "cross_entropy",
    "Tensor input, Tensor target, Tensor? weight, int ignore_index, str reduction, float smoothing, "
    "ScalarType dtype, float scale",
    _cross_entropy_task,
    cross_entropy_in_torch,
)


def _kl_div_task(input: Tensor, target: Tensor, reduction: str, log_target: bool, dtype: torch.dtype) -> Task:
    return divergence_task(input, target, DivergenceOptions(dtype, reduction, log_target))


def _kl_div_in_torch(input: Tensor, target: Tensor, reduction: str, log_target: bool, dtype: torch.dtype) -> Tensor:
    return F.kl_div(input.to(dtype), target.to(dtype), reduction=reduction, log_target=log_target)


kl_div = _OnKernels(
    "kl_div",
    "Tensor input, Tensor target, str reduction, bool log_target, ScalarType dtype",
    _kl_div_task,
    _kl_div_in_torch,
)
