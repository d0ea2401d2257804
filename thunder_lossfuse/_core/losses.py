"""From a loss's options to its task: what `ignore_index`, class weights, smoothing and the reduction mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_lossfuse._core.options import ClassOptions, DivergenceOptions, ReadoutOptions
from thunder_lossfuse._core.tasks import CrossEntropy, Divergence, Head, Readout, Tensor, compute_dtype, row_shape
from thunder_lossfuse._core.tensors import broadcast_shape, cast, is_empty, look_up, sum_all, torch_dtype, where

Vectors = tuple[Tensor, ...]


def class_task(logits: Tensor, options: ClassOptions, divisor: Tensor | int | None, **target: Tensor) -> CrossEntropy:
    share = None  # the probability that smoothing moves to each class
    if options.smoothing:
        share = 0.0 if is_empty(logits.shape) else options.smoothing / logits.shape[options.dim]
    return CrossEntropy(
        logits,
        options.dims,
        options.dtype,
        options.reduction != "none",
        divisor,
        options.scaling,
        kept=1.0 - options.smoothing,
        share=share,
        in_memory=options.in_memory,
        **target,
    )


def label_task(logits: Tensor, labels: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    """The labels are int64."""
    dtype, valid = compute_dtype(options.dtype), labels != options.ignore_index
    label_weight = None if weight is None else look_up(weight, labels, dtype)
    divisor = None
    if options.reduction == "mean":
        divisor = sum_all(cast(valid, dtype) if weight is None else where(valid, label_weight, 0.0))
    class_weights = weight if options.smoothing else None
    return class_task(
        logits, options, divisor, label=labels, label_weight=label_weight, valid=valid, class_weights=class_weights
    )


def head_task(head: Head, labels: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    """As `label_task`, for the chunks. Without class weights it launches nothing."""
    if weight is not None:
        return label_task(head, labels, weight, options)
    averages = options.reduction == "mean"
    return class_task(head, options, None, label=labels, ignore_index=options.ignore_index, averages=averages)


def soft_task(logits: Tensor, target: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    count = 0 if is_empty(logits.shape) else math.prod(row_shape(logits.shape, options.dims))
    divisor = count if options.reduction == "mean" else None
    return class_task(logits, options, divisor, soft=target, class_weights=weight)


def from_log_probabilities(task: CrossEntropy, at_label: Tensor, summed: Tensor | None = None) -> Tensor:
    """Computes the loss from each row's log p at the label and, for smoothing, its Σ class_weights·log p."""
    # Each is masked first, so that no NaN of an ignored row reaches a gradient.
    losses = where(task.valid, at_label, 0.0) * -task.kept
    if task.label_weight is not None:
        losses = losses * where(task.valid, task.label_weight, 0.0)
    if summed is not None:
        losses = losses - where(task.valid, summed, 0.0) * task.share
    losses = sum_all(losses) if task.sums else losses
    return cast(losses if task.divisor is None else losses / task.divisor, task.dtype)


def divergence_task(input: Tensor, target: Tensor, options: DivergenceOptions) -> Divergence:
    divisor = None
    if options.reduction == "mean":
        divisor = math.prod(broadcast_shape(input, target))
    elif options.reduction == "batchmean" and input.ndim:
        divisor = input.shape[0]
    scalings = options.input_scaling, options.target_scaling
    sums = options.reduction != "none"
    return Divergence(input, target, options.dims, *scalings, options.log_target, options.dtype, sums, divisor)


def head_of(
    operands: Sequence[Tensor | None],
    dtype: torch.dtype,
    budget: int | None,
    uses_kernels: bool,
    rounding: torch.dtype | None = None,
    widens_logits: bool = False,
) -> Head:
    """Takes the hidden states, the weight, the bias and perhaps an adapter's two, and multiplies them in `dtype`.

    A GEMM gives its factors' dtype or fp32. So an fp32 gradient is never rounded, and any other is cast afterwards.
    """
    operands = operands if operands[-1] is not None else operands[:3]
    hidden, weight, bias, *adapter = (None if each is None else cast(each, dtype) for each in operands)
    bias = operands[2] if widens_logits else bias
    given = [None if each is None else torch_dtype(each) for each in operands]
    gradient_dtypes = tuple(each if each in (None, torch.float32) else dtype for each in given)
    adapter_hidden, adapter_weight = adapter or (None, None)
    settings = gradient_dtypes, rounding, budget, uses_kernels
    return Head(hidden, weight, bias, *settings, adapter_hidden, adapter_weight, widens_logits)


def readout_task(
    logits: Tensor,
    teacher: Tensor | None,
    constants: Vectors,
    labels: Vectors,
    weights: Vectors,
    valid: Tensor | None,
    class_weights: Tensor | None,
    options: ReadoutOptions,
) -> Readout:
    distributions = options.scaling, options.second_scaling, teacher, options.teacher_scaling
    vectors: tuple[Any, ...] = labels, class_weights, valid, bool(weights), weights, constants, options.row_scales
    return Readout(logits, options.statistics, options.dtype, *distributions, *vectors)


def student_and_teacher(
    operands: Sequence[Tensor | None], teacher: Sequence[Tensor | None], options: ReadoutOptions, uses_kernels: bool
) -> tuple[Head, Tensor | None]:
    """`teacher` holds the operands of its head, or its logits, or nothing."""
    dtype, teacher_dtype = options.operand_dtypes
    assert dtype is not None
    head = head_of(operands, dtype, options.memory_budget, uses_kernels, widens_logits=options.widens_logits)
    if teacher_dtype is None:
        return head, next(iter(teacher), None)
    return head, head_of(teacher, teacher_dtype, None, uses_kernels, widens_logits=options.widens_logits).frozen()
