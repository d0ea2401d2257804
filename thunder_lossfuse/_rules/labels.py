"""What class labels mean for each row: `ignore_index`, class weights, range checks and the reduction."""

import math
from dataclasses import dataclass
from typing import NoReturn

import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.devices import DeviceType
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import cast, compute_dtype, filled, held, per_class, pick, sum_all
from thunder_lossfuse._registry import registry
from thunder_lossfuse._rules.operators import pass_through
from thunder_lossfuse._rules.options import ClassOptions
from thunder_lossfuse._rules.reduction import Reduction


@dataclass(frozen=True)
class Labels:
    """One value a row, but for `reduction`."""

    index: TensorProxy  # always in range, so that nothing is read out of bounds
    live: TensorProxy  # not ignored
    weight: TensorProxy  # NaN for a label out of range, which poisons the loss without a host sync
    reduction: Reduction

    def reduce(self, losses: TensorProxy) -> TensorProxy:
        return self.reduction.forward(prims.where(self.live, losses, 0.0))


def read_labels(labels: TensorProxy, classes: int, weight: TensorProxy | None, options: ClassOptions) -> Labels:
    dtype = compute_dtype(options.dtype)
    labels = held(cast(labels, dtypes.int64))
    if labels.device.devicetype is DeviceType.CPU:
        labels = _check_labels(labels, classes, options.ignore_index)
    live = labels != options.ignore_index
    in_range = (labels >= 0) & (labels < classes)
    index = prims.where(in_range, labels, 0)
    if weight is None:
        class_weight = filled(labels.shape, 1.0, labels, dtype)
    else:
        class_weight = held(pick(per_class(weight, (*labels.shape, classes), labels.ndim), index, labels.ndim, dtype))
    row_weight = clang.where(in_range, class_weight, math.nan)
    divisor = sum_all(prims.where(live, row_weight, 0.0)) if options.reduction == "mean" else None
    return Labels(index, live, row_weight, Reduction(options.reduction != "none", divisor, options.dtype))


def _raise_if_out_of_range(labels: torch.Tensor, classes: int, ignore_index: int) -> torch.Tensor:
    invalid = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
    if invalid.numel():
        raise IndexError(f"Target {int(invalid[0])} is out of bounds.")
    return labels


_check_labels = pass_through("lossfuse_check_labels", _raise_if_out_of_range)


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
