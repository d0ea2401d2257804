"""The losses of given logits, on the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.query import Scaling
from thunder_lossfuse._core.tasks import (
    ClassOptions,
    Divergence,
    DivergenceOptions,
    Softmax,
    Task,
    can_prepare,
    divergence_task,
    label_task,
    soft_task,
)
from thunder_lossfuse._core.tensors import cast, compute_dtype
from thunder_lossfuse._kernels import calls
from thunder_lossfuse._kernels.calls import Outputs
from thunder_lossfuse._ops.definitions import functions, like_logits
from thunder_lossfuse._ops.factory import Arguments, Loss, Tensors


class _OnKernels(Loss):
    def __init__(self, name: str, parameters: str, task: Callable[..., Task], in_torch: Callable[..., Tensor]) -> None:
        super().__init__(name, parameters)
        self._task, self._in_torch = task, in_torch

    def task(self, args: Arguments, wanted: Sequence[bool]) -> Task:
        return self._task(*args)

    def in_torch(self, args: Arguments) -> Tensor:
        return self._in_torch(*args)

    def forward(self, task: Task, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        return _as_tensors(calls.forward(task, prepare=wanted[0] and can_prepare(task) and not in_operator))

    def backward(self, task: Task, wanted: Sequence[bool], grad_output: Tensor, *from_forward: Any) -> Tensors:
        _, stats, *prepared = from_forward
        given = {"stats": stats if stats.numel() else None, "grad_output": grad_output}
        if isinstance(task, Divergence):
            return [calls.backward(task, wrt_input=not at, **given) if wanted[at] else None for at in range(2)]
        return [calls.backward(task, **given, **({"prepared": prepared[0]} if prepared else {}))]

    def empty_outputs(self, task: Task, wanted: Sequence[bool]) -> Tensors:
        like = calls.differentiated(task)
        return _as_tensors(calls.empty_outputs(task, lambda shape, dtype: like.new_empty(shape, dtype=dtype)))

    def empty_grads(self, task: Task, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        return [torch.empty_like(calls.differentiated(task, not at)) for at in range(len(wanted)) if wanted[at]]


def _as_tensors(outputs: Outputs) -> Tensors:
    result, stats, prepared = outputs
    return result, result.new_empty(0) if stats is None else stats, *(() if prepared is None else (prepared,))


class _SoftmaxLoss(_OnKernels):
    """As in eager, the backward pass reads the result, unless the input is narrower or it is a log-softmax."""

    def to_save(self, args: Arguments, result: Tensor) -> tuple[Arguments, None]:
        return (result, *args[1:]) if _softmax_task(*args).saves_result() else args, None

    def grads_in_torch(self, args: Arguments, wanted: Sequence[bool], grad_output: Tensor) -> Tensors:
        if not (task := _softmax_task(*args)).saves_result():
            return super().grads_in_torch(args, wanted, grad_output)
        probabilities, wide = (tensor.to(compute_dtype(task.dtype)) for tensor in (task.logits, grad_output))
        return [(probabilities * (wide - (wide * probabilities).sum(task.dims, keepdim=True))).to(task.dtype)]


def _softmax_task(input: Tensor, dim: int, log: bool, dtype: torch.dtype) -> Softmax:
    return Softmax(input, (dim,), dtype, "log_softmax" if log else "softmax")


softmax = _SoftmaxLoss(
    "softmax",
    "Tensor input, int dim, bool log, ScalarType dtype",
    _softmax_task,
    lambda input, dim, log, dtype: (torch.log_softmax if log else torch.softmax)(input, dim, dtype),
)


def _cross_entropy_task(input: Tensor, target: Tensor, weight: Tensor | None, *settings: Any) -> Task:
    ignore_index, reduction, smoothing, dtype, scale = settings
    options = ClassOptions(min(1, input.ndim - 1), dtype, reduction, ignore_index, smoothing, Scaling(scale))
    return (soft_task if target.is_floating_point() else label_task)(input, target, weight, options)


def cross_entropy_in_torch(input: Tensor, target: Tensor, weight: Tensor | None, *settings: object) -> Tensor:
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
