"""Cross-entropy over class labels and over probabilities, and `nll_loss`."""

import math

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import decomposition as backend
from thunder_lossfuse._backends.decomposition import Logits
from thunder_lossfuse._backends.primitives import cast, compute_dtype, is_empty, per_class, row_shape, sum_all, sum_over
from thunder_lossfuse._backends.smoothing import Smoothing
from thunder_lossfuse._rules.labels import read_labels, weight_gradient
from thunder_lossfuse._rules.operators import Backward, operator
from thunder_lossfuse._rules.options import ClassOptions
from thunder_lossfuse._rules.reduction import Reduction


def _as_logits(scores: TensorProxy, options: ClassOptions) -> Logits:
    return Logits(scores, (options.dim,), compute_dtype(options.dtype))


def _uniform_share(logits: Logits, smoothing: float) -> float:
    """The probability that smoothing moves to each class."""
    shape = logits.tensor.shape
    return 0.0 if is_empty(shape) else smoothing / shape[logits.dims[0]]


@operator
def cross_entropy(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    logits = _as_logits(scores, options)
    classes = scores.shape[options.dim]
    smoothing = Smoothing(logits, weight, options.gathers) if options.smoothing else None
    stats = smoothing.stats if smoothing else backend.statistics(logits)
    labels = read_labels(target, classes, weight, options)

    # A row's target distribution has `on_label` at its label, and `mass` in all.
    mass = on_label = labels.weight * (1 - options.smoothing) if smoothing else labels.weight
    losses = on_label * (stats.log_sum - backend.at_label(logits, labels.index, options.gathers, stats))
    if smoothing:
        share = _uniform_share(logits, options.smoothing)
        total_weight = classes if weight is None else sum_all(cast(weight, logits.dtype))
        losses = losses + (stats.log_sum * total_weight - smoothing.weighted_sum) * share
        mass = on_label + total_weight * share

    def backward(upstream: TensorProxy) -> tuple[TensorProxy | None, ...]:
        scale = labels.reduction.backward(upstream)
        uniform = None
        if smoothing:
            uniform = logits.spread(-scale * share)
            uniform = uniform if weight is None else uniform * smoothing.class_weights()
        at_labels = labels.index, -scale * on_label
        gradient = backend.gradient(logits, stats, scale * mass, at_labels=at_labels, dense=uniform, live=labels.live)
        return gradient, None, weight_gradient(weight, upstream)

    return labels.reduce(losses), backward


@operator
def nll_loss(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    log_probabilities = _as_logits(scores, options)
    labels = read_labels(target, scores.shape[options.dim], weight, options)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy | None, ...]:
        scale = prims.where(labels.live, -labels.reduction.backward(upstream) * labels.weight, 0.0)
        gradient = backend.one_hot(log_probabilities, labels.index, scale)
        return cast(gradient, scores.dtype), None, weight_gradient(weight, upstream)

    return labels.reduce(-labels.weight * backend.at_label(log_probabilities, labels.index, options.gathers)), backward


@operator
def soft_cross_entropy(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    logits = _as_logits(scores, options)
    rows = 0 if is_empty(scores.shape) else math.prod(row_shape(scores.shape, logits.dims))
    reduction = Reduction(options.reduction != "none", rows if options.reduction == "mean" else None, options.dtype)

    def smoothed() -> TensorProxy:
        wide = cast(target, logits.dtype)
        return wide * (1 - options.smoothing) + _uniform_share(logits, options.smoothing) if options.smoothing else wide

    def weighted(values: TensorProxy) -> TensorProxy:
        return values if weight is None else values * per_class(cast(weight, logits.dtype), scores.shape, options.dim)

    stats = backend.statistics(logits)
    coefficients = weighted(smoothed())
    mass = sum_over(coefficients, logits.dims)
    losses = mass * stats.log_sum - backend.weighted_sum(logits, stats, coefficients)

    def backward(upstream: TensorProxy) -> tuple[TensorProxy | None, ...]:
        scale = reduction.backward(upstream)
        negated = logits.spread(-scale)
        for_scores = backend.gradient(logits, stats, scale * mass, dense=negated * weighted(smoothed()))
        for_coefficients = negated * backend.log_probabilities(logits, stats)
        for_target = cast(weighted(for_coefficients) * (1 - options.smoothing), target.dtype)
        if weight is None:
            return for_scores, for_target
        row_dims = tuple(row_shape(range(scores.ndim), logits.dims))
        return for_scores, for_target, cast(sum_over(for_coefficients * smoothed(), row_dims), weight.dtype)

    return reduction.forward(losses), backward
