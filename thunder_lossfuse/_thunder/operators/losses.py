"""The losses as operators. Each turns its options into a task, and hands that to a back end."""

from typing import NoReturn

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._core.query import Query
from thunder_lossfuse._core.tasks import (
    ClassOptions,
    CrossEntropy,
    DivergenceOptions,
    Form,
    Softmax,
    SoftmaxOptions,
    class_task,
    divergence_task,
    label_task,
    soft_task,
)
from thunder_lossfuse._core.tensors import Tensor, cast, checked, compute_dtype, not_recomputed
from thunder_lossfuse._thunder.backends import choice, chunks, kernels
from thunder_lossfuse._thunder.decomposition.cross_entropy import over_log_probabilities
from thunder_lossfuse._thunder.operators.factory import operator
from thunder_lossfuse._thunder.traces.environment import nvfuser_runs_on
from thunder_lossfuse._thunder.traces.primitives import Backward
from thunder_lossfuse._thunder.traces.registry import opaque, registry


def traced_label_task(
    logits: Tensor, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions, for_kernels: bool = False
) -> CrossEntropy:
    labels = checked(cast(target, torch.int64), logits.shape[options.dim], options.ignore_index)
    # Where nvFuser has other work on the labels, that region does the rest too.
    if not for_kernels or weight is not None or (nvfuser_runs_on(logits.device) and not options.labels_stand_alone):
        return label_task(logits, not_recomputed(labels), weight, options)
    valid = _is_valid(labels, options.ignore_index, compute_dtype(options.dtype))
    count = _total(valid) if options.reduction == "mean" else None
    return class_task(logits, options, count, label=labels, valid=valid)


# Opaque, because the host runs these two faster than an nvFuser region of their own. Ones and zeros spare a cast.
_is_valid = opaque(
    "lossfuse_is_valid",
    lambda labels, ignore_index, dtype: TensorProxy(like=labels, dtype=dtypes.to_dtype(dtype)),
    lambda labels, ignore_index, dtype: torch.ne(labels, ignore_index, out=torch.empty_like(labels, dtype=dtype)),
)
_total = opaque("lossfuse_total", lambda values: TensorProxy(like=values, shape=()), torch.sum)


def _refuse_weight_gradient(weight: TensorProxy, upstream: TensorProxy) -> NoReturn:
    raise RuntimeError(
        "A loss over class labels is not differentiable with respect to argument 'weight'. "
        "This input cannot have requires_grad True."
    )


# Thunder does not know whether an intermediate needs a gradient until it has removed the unused ones. This
# placeholder is removed with them, and raises eager's error if it is left.
_weight_gradient = registry.register_operator(
    "lossfuse_weight_gradient", meta=lambda weight, upstream: TensorProxy(like=weight)
)
registry.register_implementation(_weight_gradient, execution_transform=_refuse_weight_gradient)


def weight_gradient(weight: TensorProxy | None, upstream: TensorProxy) -> TensorProxy | None:
    return None if weight is None else _weight_gradient(weight, upstream)


@operator
def cross_entropy(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    task = traced_label_task(
        logits, target, weight, options, choice.takes_kernels(class_task(logits, options, None), options.stands_alone)
    )
    result, backward = choice.trace(task, options.stands_alone)
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))


@operator
def soft_cross_entropy(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    return choice.trace(soft_task(logits, target, weight, options), options.stands_alone)


@operator
def nll_loss(
    logits: TensorProxy, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions
) -> tuple[TensorProxy, Backward]:
    result, backward = over_log_probabilities(traced_label_task(logits, target, weight, options))
    return result, lambda upstream: (*backward(upstream), None, weight_gradient(weight, upstream))


@operator
def linear_cross_entropy(
    head: tuple[TensorProxy | None, ...], target: TensorProxy, weight: TensorProxy | None, query: Query
) -> tuple[TensorProxy, Backward]:
    readout = kernels.readout_of(query, head, class_weights=weight)
    assert query.loss
    labels = checked(cast(target, torch.int64), readout.logits.shape[-1], query.loss.ignore_index)
    result, backward = chunks.trace(readout._replace(labels=(not_recomputed(labels),)))
    return result, lambda upstream: (*backward((), upstream), None, weight_gradient(weight, upstream))


@operator
def kl_div(input: TensorProxy, target: TensorProxy, options: DivergenceOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(divergence_task(input, target, options), options.stands_alone)


def _of_form(form: Form, logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return choice.trace(Softmax(logits, options.dims, options.dtype, form, options.scaling), options.stands_alone)


@operator
def softmax(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("softmax", logits, options)


@operator
def log_softmax(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("log_softmax", logits, options)


@operator
def logsumexp(logits: TensorProxy, options: SoftmaxOptions) -> tuple[TensorProxy, Backward]:
    return _of_form("logsumexp", logits, options)


LABEL_LOSSES = (cross_entropy, nll_loss)


def has_a_result_for_each_class(loss: BoundSymbol) -> bool:
    return loss.sym in (softmax, log_softmax) or (loss.sym is kl_div and loss.args[-1].reduction == "none")
