"""Cross-entropy: what `ignore_index`, class weights, smoothing and the reduction mean for each row."""

import math

import torch

from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tensors import cast, is_empty, look_up, sum_all, where
from thunder_lossfuse._tasks import CrossEntropy, Tensor, compute_dtype, row_shape


def class_task(scores: Tensor, options: ClassOptions, divisor: Tensor | int | None, **target: Tensor) -> CrossEntropy:
    share = None  # the probability that smoothing moves to each class
    if options.smoothing:
        share = 0.0 if is_empty(scores.shape) else options.smoothing / scores.shape[options.dim]
    return CrossEntropy(
        scores,
        (options.dim,),
        options.dtype,
        options.reduction != "none",
        divisor,
        options.scaling,
        kept=1.0 - options.smoothing,
        share=share,
        in_memory=options.in_memory,
        **target,
    )


def label_task(scores: Tensor, labels: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    """The labels are int64."""
    dtype, live = compute_dtype(options.dtype), labels != options.ignore_index
    label_weight = None if weight is None else look_up(weight, labels, dtype)
    divisor = None
    if options.reduction == "mean":
        divisor = sum_all(cast(live, dtype) if weight is None else where(live, label_weight, 0.0))
    class_weights = weight if options.smoothing else None
    return class_task(
        scores, options, divisor, label=labels, label_weight=label_weight, live=live, class_weights=class_weights
    )


def soft_task(scores: Tensor, target: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    count = 0 if is_empty(scores.shape) else math.prod(row_shape(scores.shape, (options.dim,)))
    divisor = count if options.reduction == "mean" else None
    return class_task(scores, options, divisor, soft=target, class_weights=weight)


def from_log_probabilities(task: CrossEntropy, at_label: Tensor, summed: Tensor | None) -> Tensor:
    """The loss over labels, from each row's log p at the label and, for smoothing, its Σ class_weights·log p."""
    # Each is masked first, so that no NaN of an ignored row reaches a gradient.
    losses = where(task.live, at_label, 0.0) * -task.kept
    if task.label_weight is not None:
        losses = losses * where(task.live, task.label_weight, 0.0)
    if summed is not None:
        losses = losses - where(task.live, summed, 0.0) * task.share
    losses = sum_all(losses) if task.sums else losses
    return cast(losses if task.divisor is None else losses / task.divisor, task.dtype)


def raise_if_out_of_range(labels: torch.Tensor, classes: int, ignore_index: int | None) -> torch.Tensor:
    invalid = labels[(labels < 0) | (labels >= classes)]
    if ignore_index is None and invalid.numel():
        raise RuntimeError(f"index {int(invalid[0])} is out of bounds for the class dimension with size {classes}")
    if ignore_index is not None and (invalid := invalid[invalid != ignore_index]).numel():
        raise IndexError(f"Target {int(invalid[0])} is out of bounds.")
    return labels
