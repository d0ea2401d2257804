"""The losses of logits that are in memory: each operator's options, and the task that a back end gets from them.

A task is the N×V work of a loss, with every option already turned into coefficients. Its tensors are traced or real.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from thunder_lossfuse._core.query import UNSCALED, LabelLoss, Readout, Scaling
from thunder_lossfuse._core.tensors import (
    Dims,
    Tensor,
    broadcast_shape,
    cast,
    compute_dtype,
    is_empty,
    look_up,
    row_shape,
    sum_all,
    torch_dtype,
    where,
)

Form = Literal["softmax", "log_softmax", "logsumexp"]


@dataclass(frozen=True)
class SoftmaxOptions:
    dims: Dims
    dtype: torch.dtype  # of the result
    scaling: Scaling = UNSCALED
    stands_alone: bool = False  # the passes have found no neighbouring work that nvFuser would fuse with it


@dataclass(frozen=True)
class ClassOptions:
    dim: int
    dtype: torch.dtype
    reduction: str
    ignore_index: int
    smoothing: float
    scaling: Scaling = UNSCALED
    in_memory: bool = True  # false if nvFuser computes the logits as it goes, so that it cannot gather from them
    stands_alone: bool = False
    labels_stand_alone: bool = False

    @property
    def dims(self) -> Dims:
        return (self.dim,)

    def as_loss(self) -> LabelLoss:
        return LabelLoss(self.dtype, self.reduction, self.ignore_index, self.smoothing)


@dataclass(frozen=True)
class DivergenceOptions:
    dtype: torch.dtype
    reduction: str
    log_target: bool
    # Set when an operand holds logits, whose softmax along `dims` the operator takes itself.
    input_scaling: Scaling | None = None
    target_scaling: Scaling | None = None
    dims: Dims = ()
    stands_alone: bool = False


class CrossEntropy(NamedTuple):
    """Each row's -Σ t·log softmax, for the target t = kept·label_weight·onehot + (kept·soft + share)·class_weights."""

    logits: Tensor
    dims: Dims
    dtype: torch.dtype  # of the result
    sums: bool  # whether the result is the rows' sum
    divisor: Tensor | int | None  # of the result
    scaling: Scaling = UNSCALED
    label: Tensor = None  # one out of range makes its row NaN, which needs no host sync
    label_weight: Tensor = None
    valid: Tensor = None  # the rows that are not ignored, as bools or as ones and zeros
    soft: Tensor = None
    kept: float = 1.0
    share: float | None = None
    class_weights: Tensor = None
    in_memory: bool = True


class Softmax(NamedTuple):
    logits: Tensor
    dims: Dims
    dtype: torch.dtype  # of the result
    form: Form
    scaling: Scaling = UNSCALED

    def saves_result(self) -> bool:
        """Whether the backward pass reads the result. It reads the logits if they are narrower, or under a cap."""
        return self.form == "softmax" and torch_dtype(self.logits) == self.dtype and self.scaling.cap is None


class Divergence(NamedTuple):
    """The terms p·(log p - log q). An operand with a scaling holds logits, whose softmax along `dims` is p or q."""

    input: Tensor  # or else log q
    target: Tensor  # or else p, or log p
    dims: Dims
    input_scaling: Scaling | None
    target_scaling: Scaling | None
    log_target: bool
    dtype: torch.dtype  # of the result
    sums: bool
    divisor: int | None


Task = CrossEntropy | Softmax | Divergence | Readout


def can_prepare(task: Task) -> bool:
    """Whether a forward kernel can write the gradient too."""
    return task.query.is_summed if isinstance(task, Readout) else isinstance(task, CrossEntropy) and task.sums


def class_task(logits: Tensor, options: ClassOptions, divisor: Tensor | int | None, **target: Tensor) -> CrossEntropy:
    share = None  # the probability that smoothing moves to each class
    if options.smoothing:
        share = 0.0 if is_empty(logits.shape) else options.smoothing / logits.shape[options.dim]
    task = CrossEntropy(logits, options.dims, options.dtype, options.reduction != "none", divisor, options.scaling)
    return task._replace(kept=1.0 - options.smoothing, share=share, in_memory=options.in_memory, **target)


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
