"""What class labels mean for each row: `ignore_index`, class weights, a mean's divisor, and the CPU's range check."""

from dataclasses import dataclass
from typing import NoReturn

import torch
from thunder.core.devices import DeviceType
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import cast, held, look_up, sum_all, where
from thunder_lossfuse._registry import registry
from thunder_lossfuse._rules.operators import pass_through
from thunder_lossfuse._rules.options import ClassOptions
from thunder_lossfuse._tasks import Tensor, compute_dtype


@dataclass(frozen=True)
class Labels:
    """One value a row, but for `divisor`."""

    label: Tensor
    live: Tensor  # not ignored
    weight: Tensor | None
    divisor: Tensor | None  # of a mean


def read_labels(labels: Tensor, classes: int, weight: Tensor | None, options: ClassOptions) -> Labels:
    dtype = compute_dtype(options.dtype)
    labels = held(cast(labels, torch.int64))
    if isinstance(labels, TensorProxy) and labels.device.devicetype is DeviceType.CPU:
        labels = _check_labels(labels, classes, options.ignore_index)
    live = labels != options.ignore_index
    row_weight = None if weight is None else look_up(weight, labels, dtype)
    if options.reduction != "mean":
        return Labels(labels, live, row_weight, None)
    return Labels(
        labels, live, row_weight, sum_all(cast(live, dtype) if weight is None else where(live, row_weight, 0.0))
    )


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
