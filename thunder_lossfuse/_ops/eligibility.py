"""Whether a call of `functional` is plainly valid, so that the kernels or the chunks may take it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tensors import row_shape
from thunder_lossfuse._platform import torch_internals

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
REDUCTIONS = ("none", "sum", "mean")


def are_plain(input: Any, *others: Any) -> bool:
    tensors = input, *others
    if not all(map(torch_internals.is_plain_or_traced, tensors)):
        return False
    alike = all(each.device == input.device and each.numel() > 0 for each in tensors)
    return alike and input.ndim > 0 and input.dtype in FLOATS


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


def is_one_row_on_a_gpu(input: Tensor) -> bool:
    """There eager's mean of an ignored label is 0, not NaN, and the kernels have nothing to gain."""
    return input.ndim == 1 and input.is_cuda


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
        return None if is_one_row_on_a_gpu(input) else dtype
    if target.dtype in FLOATS and target.shape == input.shape and ignore_index < 0 and not target.requires_grad:
        return torch.promote_types(dtype, cast_dtype(target))
    return None


def has_head_backend(device: torch.device) -> bool:
    return (
        device.type == "cpu" or (device.type == "cuda" and have_kernels(device))
    ) and not torch_internals.derivatives_are_transformed()


def runs_in_chunks(*tensors: Tensor | None) -> bool:
    return are_plain(*[tensor for tensor in tensors if tensor is not None]) and has_head_backend(tensors[0].device)  # type: ignore[union-attr]
