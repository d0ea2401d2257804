"""What class labels mean for each row: `ignore_index`, class weights, a mean's divisor, and the CPU's range check."""

from typing import NoReturn

import torch
from thunder.core import dtypes
from thunder.core.devices import DeviceType
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.primitives import cast, held, look_up, sum_all, where
from thunder_lossfuse._registry import opaque, registry
from thunder_lossfuse._rules.operators import pass_through
from thunder_lossfuse._rules.options import ClassOptions
from thunder_lossfuse._tasks import Tensor, compute_dtype


def read_labels(
    labels: Tensor, classes: int, weight: Tensor | None, options: ClassOptions, unfused: bool
) -> dict[str, Tensor | None]:
    """The fields of a `CrossEntropy` that labels decide. `unfused` needs the kernels, and no weight."""
    dtype = compute_dtype(options.dtype)
    labels = cast(labels, torch.int64) if unfused else held(cast(labels, torch.int64))
    labels = checked_on_cpu(labels, classes, options.ignore_index)
    live = _is_live(labels, options.ignore_index, dtype) if unfused else labels != options.ignore_index
    label_weight = None if weight is None else look_up(weight, labels, dtype)
    divisor = None
    if options.reduction == "mean":
        counted = cast(live, dtype) if weight is None else where(live, label_weight, 0.0)
        divisor = _total(counted) if unfused else sum_all(counted)
    return {"label": labels, "label_weight": label_weight, "live": live, "divisor": divisor}


def checked_on_cpu(labels: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Without an `ignore_index` they are the indices of a `gather`. On a GPU the check would take a host sync."""
    is_checked = isinstance(labels, TensorProxy) and labels.device.devicetype is DeviceType.CPU
    return _check_labels(labels, classes, ignore_index) if is_checked else labels


# Opaque, because the host runs these two faster than an nvFuser region of their own. Ones and zeros spare a cast.
_is_live = opaque(
    "lossfuse_is_live",
    lambda labels, ignore_index, dtype: TensorProxy(like=labels, dtype=dtypes.to_dtype(dtype)),
    lambda labels, ignore_index, dtype: torch.ne(labels, ignore_index, out=torch.empty_like(labels, dtype=dtype)),
)
_total = opaque("lossfuse_total", lambda values: TensorProxy(like=values, shape=()), torch.sum)


def raise_if_out_of_range(labels: torch.Tensor, classes: int, ignore_index: int | None) -> torch.Tensor:
    invalid = labels[(labels < 0) | (labels >= classes)]
    if ignore_index is None and invalid.numel():
        raise RuntimeError(f"index {int(invalid[0])} is out of bounds for the class dimension with size {classes}")
    if ignore_index is not None and (invalid := invalid[invalid != ignore_index]).numel():
        raise IndexError(f"Target {int(invalid[0])} is out of bounds.")
    return labels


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
