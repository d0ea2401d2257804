"""Cross-entropy over class labels and over probabilities, and `nll_loss`."""

import math
from dataclasses import replace

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice, kernels
from thunder_lossfuse._backends.decomposition.cross_entropy import over_log_probabilities
from thunder_lossfuse._backends.primitives import Backward, cast, is_empty, per_row, sum_all, sum_to_shape, where
from thunder_lossfuse._environment import nvfuser_runs_on
from thunder_lossfuse._rules.labels import read_labels, weight_gradient
from thunder_lossfuse._rules.operators import operator
from thunder_lossfuse._rules.options import ClassOptions
from thunder_lossfuse._tasks import CrossEntropy, Tensor, row_shape


def _task(scores: Tensor, options: ClassOptions, divisor: Tensor | int | None, **target: Tensor) -> CrossEntropy:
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


def takes_kernels(scores: TensorProxy, options: ClassOptions) -> bool:
    return choice.takes_kernels(_task(scores, options, None), options.stands_alone)


def label_task(
    scores: Tensor, target: Tensor, weight: Tensor | None, options: ClassOptions, for_kernels: bool = False
) -> CrossEntropy:
    # Where nvFuser has other work on the labels, that region does the rest too.
    unfused = for_kernels and weight is None and (options.labels_stand_alone or not nvfuser_runs_on(scores.device))
    labels = read_labels(target, scores.shape[options.dim], weight, options, unfused)
    return _task(scores, options, class_weights=weight if options.smoothing else None, **labels)


def soft_task(scores: Tensor, target: Tensor, weight: Tensor | None, options: ClassOptions) -> CrossEntropy:
    count = 0 if is_empty(scores.shape) else math.prod(row_shape(scores.shape, (options.dim,)))
    divisor = count if options.reduction == "mean" else None
    return _task(scores, options, divisor, soft=target, class_weights=weight)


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


@operator
def cross_entropy(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    task = label_task(scores, target, weight, options, takes_kernels(scores, options))
    result, backward = choice.trace(task, options.stands_alone)
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))


@operator
def cross_entropy_and_products(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, partner: TensorProxy, options: ClassOptions
) -> tuple[tuple[TensorProxy, TensorProxy], Backward]:
    """The loss, and each row's Σ scores·partner from the same read. Only the kernels have it."""
    task = label_task(scores, target, weight, options, for_kernels=True)
    results, for_scores = kernels.trace(replace(task, partner=partner))

    def backward(upstream: TensorProxy, products_upstream: TensorProxy) -> tuple[TensorProxy | None, ...]:
        spread = per_row(products_upstream, scores.shape, (options.dim,))
        for_partner = cast(sum_to_shape(cast(scores, spread.dtype) * spread, partner.shape), partner.dtype)
        return *for_scores(upstream, products_upstream), None, weight_gradient(weight, upstream), for_partner

    return results, backward


@operator
def soft_cross_entropy(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    return choice.trace(soft_task(scores, target, weight, options), options.stands_alone)


@operator
def nll_loss(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    result, backward = over_log_probabilities(label_task(scores, target, weight, options))
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))
