"""Cross-entropy in prims. The backward of each is one pointwise kernel."""

import math

from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tasks import CrossEntropy
from thunder_lossfuse._core.tensors import cast, compute_dtype, row_shape, sum_all, sum_over, within
from thunder_lossfuse._thunder.decomposition import rows
from thunder_lossfuse._thunder.decomposition.rewrites import gradient_without_row_sum, logit_at_label, one_hot
from thunder_lossfuse._thunder.decomposition.rows import LogitRows, Reduction
from thunder_lossfuse._thunder.decomposition.smoothing import Smoothing
from thunder_lossfuse._thunder.traces.primitives import Backward, filled, per_class


def _parts(task: CrossEntropy) -> tuple[LogitRows, Reduction]:
    return LogitRows(task.logits, task.dims, compute_dtype(task.dtype), task.scaling), Reduction(task)


def _label_and_target(task: CrossEntropy) -> tuple[TensorProxy, TensorProxy]:
    """Returns each row's label, brought into range so that nothing is read out of bounds, and the target there."""
    index, in_range = within(task.label, task.logits.shape[task.dims[0]])
    weight = task.label_weight
    if weight is None:
        weight = prims.where(in_range, filled(index.shape, 1.0, index, compute_dtype(task.dtype)), math.nan)
    return index, weight if task.kept == 1 else weight * task.kept


def over_log_probabilities(task: CrossEntropy) -> tuple[TensorProxy, Backward]:
    """Traces `nll_loss`, which is a gather forward and a fill backward."""
    log_probabilities, reduction = _parts(task)
    index, on_label = _label_and_target(task)

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy]:
        scale = prims.where(task.valid, -reduction.backward(grad_output) * on_label, 0.0)
        return (one_hot(log_probabilities, index, cast(scale, task.logits.dtype)),)

    losses = -on_label * logit_at_label(log_probabilities, index, task.in_memory)
    return reduction.forward(prims.where(task.valid, losses, 0.0)), backward


def over_labels(task: CrossEntropy) -> tuple[TensorProxy, Backward]:
    logits, reduction = _parts(task)
    weight, share = task.class_weights, task.share
    index, on_label = _label_and_target(task)
    smoothing = None if share is None else Smoothing(logits, weight, task.in_memory)
    stats = smoothing.stats if smoothing else rows.row_stats(logits)

    mass = on_label  # of the row's target
    losses = on_label * (stats.log_sum - logit_at_label(logits, index, task.in_memory, stats))
    if smoothing:
        total_weight = task.logits.shape[task.dims[0]] if weight is None else sum_all(cast(weight, logits.dtype))
        losses = losses + (stats.log_sum * total_weight - smoothing.weighted_sum) * share
        mass = on_label + total_weight * share

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy]:
        scale = reduction.backward(grad_output)
        uniform = None
        if smoothing:
            uniform = logits.spread(-scale * share)
            uniform = uniform if weight is None else uniform * smoothing.class_weights()
        at_labels = index, -scale * on_label
        return (gradient_without_row_sum(logits, stats, scale * mass, at_labels, uniform, task.valid),)

    return reduction.forward(prims.where(task.valid, losses, 0.0)), backward


def over_probabilities(task: CrossEntropy) -> tuple[TensorProxy, Backward]:
    """Its backward gives the gradients of the logits, of the soft target and of any class weights."""
    logits, reduction = _parts(task)
    soft: TensorProxy = task.soft
    weight, shape = task.class_weights, task.logits.shape

    def smoothed() -> TensorProxy:
        wide = cast(soft, logits.dtype)
        return wide if task.share is None else wide * task.kept + task.share

    def weighted(values: TensorProxy) -> TensorProxy:
        return values if weight is None else values * per_class(cast(weight, logits.dtype), shape, *task.dims)

    stats = rows.row_stats(logits)
    coefficients = weighted(smoothed())
    mass = sum_over(coefficients, logits.dims)
    losses = mass * stats.log_sum - rows.weighted_sum(logits, stats, coefficients)

    def backward(grad_output: TensorProxy) -> tuple[TensorProxy, ...]:
        scale = reduction.backward(grad_output)
        negated = logits.spread(-scale)
        grad_logits = gradient_without_row_sum(logits, stats, scale * mass, dense=negated * weighted(smoothed()))
        grad_coefficients = negated * rows.log_probabilities(logits, stats)
        grad_soft = cast(weighted(grad_coefficients) * task.kept, soft.dtype)
        if weight is None:
            return grad_logits, grad_soft
        row_dims = tuple(row_shape(range(len(shape)), logits.dims))
        return grad_logits, grad_soft, cast(sum_over(grad_coefficients * smoothed(), row_dims), weight.dtype)

    return reduction.forward(losses), backward
