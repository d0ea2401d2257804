"""Cross-entropy over class labels and over probabilities, and `nll_loss`."""

from dataclasses import replace

from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends import choice, kernels
from thunder_lossfuse._backends.decomposition.cross_entropy import over_log_probabilities
from thunder_lossfuse._backends.primitives import Backward, per_row, sum_to_shape
from thunder_lossfuse._core.class_losses import class_task, soft_task
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._rules.labels import traced_label_task, weight_gradient
from thunder_lossfuse._rules.operators import operator


def takes_kernels(scores: TensorProxy, options: ClassOptions) -> bool:
    return choice.takes_kernels(class_task(scores, options, None), options.stands_alone)


@operator
def cross_entropy(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    task = traced_label_task(scores, target, weight, options, takes_kernels(scores, options))
    result, backward = choice.trace(task, options.stands_alone)
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))


@operator
def cross_entropy_and_products(
    scores: TensorProxy, target: TensorProxy, weight: TensorProxy | None, partner: TensorProxy, options: ClassOptions
) -> tuple[tuple[TensorProxy, TensorProxy], Backward]:
    """The loss, and each row's Σ scores·partner from the same read. Only the kernels have it."""
    task = traced_label_task(scores, target, weight, options, for_kernels=True)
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
    result, backward = over_log_probabilities(traced_label_task(scores, target, weight, options))
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))
