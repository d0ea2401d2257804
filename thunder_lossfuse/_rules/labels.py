"""Class labels in a trace: their range check on the CPU, who masks and counts them, and their weights' gradient."""

from typing import NoReturn

import torch
from thunder.core import dtypes
from thunder.core.devices import DeviceType
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import held
from thunder_lossfuse._core.class_losses import class_task, label_task, raise_if_out_of_range
from thunder_lossfuse._core.options import ClassOptions
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._environment import nvfuser_runs_on
from thunder_lossfuse._registry import opaque, registry
from thunder_lossfuse._rules.operators import pass_through
from thunder_lossfuse._tasks import CrossEntropy, Tensor, compute_dtype


def traced_label_task(
    scores: Tensor, target: TensorProxy, weight: TensorProxy | None, options: ClassOptions, for_kernels: bool = False
) -> CrossEntropy:
    labels = checked_on_cpu(cast(target, torch.int64), scores.shape[options.dim], options.ignore_index)
    # Where nvFuser has other work on the labels, that region does the rest too.
    if not for_kernels or weight is not None or (nvfuser_runs_on(scores.device) and not options.labels_stand_alone):
        return label_task(scores, held(labels), weight, options)
    live = _is_live(labels, options.ignore_index, compute_dtype(options.dtype))
    return class_task(scores, options, _total(live) if options.reduction == "mean" else None, label=labels, live=live)


def checked_on_cpu(labels: TensorProxy, classes: int, ignore_index: int | None) -> TensorProxy:
    """Without an `ignore_index` they are the indices of a `gather`. On a GPU the check would take a host sync."""
    return _check_labels(labels, classes, ignore_index) if labels.device.devicetype is DeviceType.CPU else labels


# Opaque, because the host runs these two faster than an nvFuser region of their own. Ones and zeros spare a cast.
_is_live = opaque(
    "lossfuse_is_live",
    lambda labels, ignore_index, dtype: TensorProxy(like=labels, dtype=dtypes.to_dtype(dtype)),
    lambda labels, ignore_index, dtype: torch.ne(labels, ignore_index, out=torch.empty_like(labels, dtype=dtype)),
)
_total = opaque("lossfuse_total", lambda values: TensorProxy(like=values, shape=()), torch.sum)


_check_labels = pass_through("lossfuse_check_labels", raise_if_out_of_range)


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
