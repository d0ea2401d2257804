"""The losses of a linear layer's logits, in chunks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._chunked import passes
from thunder_lossfuse._core import tasks
from thunder_lossfuse._core.losses import head_of, head_task, readout_task, student_and_teacher
from thunder_lossfuse._core.options import ClassOptions, ReadoutOptions
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Readout, Scaling, Statistic, compute_dtype
from thunder_lossfuse._ops.definitions import classes_second, functions, head_logits, like_logits
from thunder_lossfuse._ops.factory import Loss, Tensors


class _InChunks(Loss):
    """The first three arguments are the layer's. A readout has one statistic, which its weights, if any, sum up."""

    def task_for(self, wanted: Sequence[bool], args: Sequence[Any]) -> ChunkedTask:
        task = super().task_for(wanted, args)
        return tasks.with_head(task, task.logits.with_gradients(wanted[:3]))

    def forward(self, task: ChunkedTask, wanted: Sequence[bool], in_operator: bool = True) -> Tensors:
        found, link, *prepared = passes.forward(task, keeps_gradients=not in_operator)
        prepared = prepared if not in_operator or passes.for_preparing(task) else []
        if isinstance(task, CrossEntropy):
            return found.detach(), link, *prepared  # autograd would forbid writes to a view
        return (found[0] * task.weights[0]).sum() if task.sums else found[0], link, *prepared

    def backward(self, task: Any, wanted: Sequence[bool], upstream: Tensor, stats: Tensor, *prepared: Any) -> Tensors:
        if isinstance(task, Readout) and not task.sums:
            return passes.backward(replace(task, weights=(upstream,)), None, stats, prepared)
        return passes.backward(task, upstream, stats, prepared)

    def from_prepared(self, args: Sequence[Any], upstream: Tensor, stats: Tensor, prepared: Tensor) -> Tensor:
        if not stats.ndim:  # a sum's scale
            return super().from_prepared(args, upstream, stats, prepared)
        gradient = passes.multiplied(prepared, factor := upstream.unsqueeze(-1))
        return gradient.masked_fill_(factor == 0, 0) if isinstance(self._task(*args), Readout) else gradient

    def empty_outputs(self, task: ChunkedTask, wanted: Sequence[bool]) -> Tensors:
        preparing, hidden = passes.for_preparing(task), task.logits.hidden
        shapes = () if task.sums else hidden.shape[:-1], passes.link_shape(task)
        results = [hidden.new_empty(shape, dtype=task.dtype) for shape in shapes]
        return *results, *(self.empty_gradients(preparing, wanted) if preparing else ())

    def empty_gradients(self, task: ChunkedTask, wanted: Sequence[bool], *_: Tensor) -> Tensors:
        return task.logits.gradients(lambda operand, dtype: operand.new_empty(operand.shape, dtype=dtype))


class Arguments(NamedTuple):
    hidden: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    scale: float
    softcap: float | None
    operand_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def options(self) -> ClassOptions:
        scaling = Scaling(self.scale / (self.softcap or 1), self.softcap)
        settings = self.reduction, self.ignore_index, self.smoothing, scaling
        return ClassOptions(self.hidden.ndim - 1, compute_dtype(self.operand_dtype), *settings)


_PARAMETERS = (
    "Tensor hidden, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, int ignore_index, "
    "str reduction, float smoothing, float scale, float? softcap, ScalarType operand_dtype, int? budget, "
    "bool uses_kernels"
)


def cross_entropy_in_torch(*arguments: Any) -> Tensor:
    args = Arguments(*arguments)
    wide = compute_dtype(args.operand_dtype)
    logits = classes_second(head_logits(args[:3], args.operand_dtype, wide, args.scale, args.softcap))
    settings = None, args.ignore_index, None, args.reduction, args.smoothing
    return functions().cross_entropy(logits, args.target, like_logits(args.weight, logits), *settings)


def _cross_entropy_task(*arguments: Any) -> CrossEntropy:
    args = Arguments(*arguments)
    logits = head_of(args[:3], args.operand_dtype, args.budget, args.uses_kernels)
    return head_task(logits, args.target, args.weight, args.options())


cross_entropy = _InChunks("linear_cross_entropy", _PARAMETERS, _cross_entropy_task, cross_entropy_in_torch)


class Distillation(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None
    temperature: float
    reverse: bool
    reduction: str
    operand_dtype: torch.dtype
    teacher_dtype: torch.dtype
    budget: int | None
    uses_kernels: bool

    def dtype(self) -> torch.dtype:
        return compute_dtype(torch.promote_types(self.operand_dtype, self.teacher_dtype))


_DISTILLATION_PARAMETERS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, "
    "Tensor? mask, float temperature, bool reverse, str reduction, ScalarType operand_dtype, ScalarType teacher_dtype, "
    "int? budget, bool uses_kernels"
)


def kl_div_in_torch(*arguments: Any) -> Tensor:
    args = Distillation(*arguments)
    heads = (args[:3], args.operand_dtype), (args[3:6], args.teacher_dtype)
    logits = [head_logits(*head, args.dtype(), 1 / args.temperature) for head in heads]
    log_q, log_p = (functions().log_softmax(each, -1) for each in (logits[::-1] if args.reverse else logits))
    losses, mask = functions().kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1), args.mask
    losses = losses if mask is None else losses.masked_fill(mask == 0, 0.0)
    if args.reduction == "mean":
        return losses.mean() if mask is None else losses.sum() / (mask != 0).sum()
    return losses.sum() if args.reduction == "sum" else losses


def _kl_div_task(*arguments: Any) -> Readout:
    args = Distillation(*arguments)
    compared = (tasks.STUDENT, tasks.TEACHER) if args.reverse else (tasks.TEACHER, tasks.STUDENT)
    statistic = Statistic("divergence", *compared, weight=0, trains_p=args.reverse, trains_q=not args.reverse)
    scaling, dtypes = Scaling(1 / args.temperature), (args.operand_dtype, args.teacher_dtype)
    options = ReadoutOptions((statistic,), args.dtype(), scaling, None, scaling, dtypes, args.budget)
    rows, valid = args.hidden.shape[:-1], None if args.mask is None else args.mask != 0
    weights: tuple[Tensor, ...] = ()
    if args.reduction != "none":
        ones = args.hidden.new_ones(rows, dtype=options.dtype)
        weights = (ones if args.reduction == "sum" else ones / (math.prod(rows) if valid is None else valid.sum()),)
    return readout_task(
        *student_and_teacher(args[:3], args[3:6], options, args.uses_kernels), (), weights, valid, None, options
    )


kl_div = _InChunks("linear_kl_div", _DISTILLATION_PARAMETERS, _kl_div_task, kl_div_in_torch)
