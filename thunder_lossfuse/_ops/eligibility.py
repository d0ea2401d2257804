"""Whether a call of `functional` is plainly valid, so that the kernels or the chunks may take it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tensors import FLOATS, row_shape
from thunder_lossfuse._platform import torch_internals

REDUCTIONS = ("none", "sum", "mean")


def are_plain(input: Any, *others: Any) -> bool:
    for tensor in (input, *others):
        if not torch_internals.is_plain_or_traced(tensor) or tensor.device != input.device or not tensor.numel() > 0:
            return False
    return input.ndim > 0 and input.dtype in FLOATS


def have_kernels(device: torch.device) -> bool:
    reason = _kernels.why_unavailable(device)
    if reason and device.type == "cuda":
        warnings.warn(f"thunder_lossfuse: functional runs torch's own operations: {reason}", stacklevel=1)
    return not reason


def suit_kernels(input: Any, *others: Any) -> bool:
    return (
        are_plain(input, *others) and not torch_internals.derivatives_are_transformed() and have_kernels(input.device)
    )


def are_ordinary(ignore_index: Any, reduction: Any, label_smoothing: Any) -> bool:
    is_share = type(label_smoothing) in (int, float) and 0 <= label_smoothing <= 1
    return is_share and reduction in REDUCTIONS and type(ignore_index) is int


def cast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a loss sees the tensor. The kernels widen it as they read."""
    is_half = tensor.dtype in FLOATS[:2]
    return torch.float32 if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor.dtype


def cross_entropy_dtype(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> torch.dtype | None:
    """Returns the result's dtype, or None if the call is left to torch."""
    suits = suit_kernels(input, target, *(() if weight is None else (weight,)))
    return dtype_if_valid(input, target, weight, ignore_index) if suits else None


def dtype_if_valid(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> torch.dtype | None:
    """As `cross_entropy_dtype`, from the shapes and dtypes alone."""
    dim, dtype = min(1, input.ndim - 1), cast_dtype(input)
    if weight is not None and (
        weight.shape != (input.shape[dim],) or cast_dtype(weight) != dtype or weight.requires_grad
    ):
        return None
    if target.dtype is torch.int64 and target.shape == row_shape(input.shape, (dim,)):
        return None if input.ndim == 1 and input.is_cuda else dtype  # there eager's mean of an ignored label is 0
    if target.dtype in FLOATS and target.shape == input.shape and ignore_index < 0 and not target.requires_grad:
        return torch.promote_types(dtype, cast_dtype(target))
    return None


def has_head_backend(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and have_kernels(device))


def runs_in_chunks(hidden: Tensor, *others: Tensor | None) -> bool:
    is_plain = are_plain(hidden, *[tensor for tensor in others if tensor is not None])
    return is_plain and has_head_backend(hidden.device) and not torch_internals.derivatives_are_transformed()
