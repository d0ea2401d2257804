"""`torch.nn.functional`'s losses on the Triton kernels, for eager code, `torch.compile` and Thunder.

The kernels take a call only if it is plainly valid. Any other call goes to torch's own function, which computes it or
raises. So does any on the CPU, but for `linear_cross_entropy`.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse import _internals, _kernels
from thunder_lossfuse._capture import projected
from thunder_lossfuse._capture.dispatch import always_capture
from thunder_lossfuse._library import from_hidden, from_logits
from thunder_lossfuse._patterns.steps import is_moderate
from thunder_lossfuse._tasks import row_shape

__all__ = ["cross_entropy", "kl_div", "linear_cross_entropy", "log_softmax", "softmax"]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_REDUCTIONS = ("none", "sum", "mean")
_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _twin_of(
    twin: Callable[..., Tensor], translate: Callable[..., dict[str, Any]] | None = None
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        always_capture(function, twin, translate)
        return torch.compiler.allow_in_graph(function)  # one node, which thunderfx can hand to Thunder

    return register


def _are_plain(input: Any, *others: Any) -> bool:
    if not all(map(_internals.is_plain_or_traced, (input, *others))) or _internals.derivatives_are_transformed():
        return False
    alike = all(other.device == input.device and other.numel() > 0 for other in (input, *others))
    return alike and input.ndim > 0 and input.dtype in _FLOATS


def _suit_kernels(input: Any, *others: Any) -> bool:
    return _are_plain(input, *others) and not _kernels.why_unavailable(input.device)


def _are_ordinary(ignore_index: Any, reduction: Any, label_smoothing: Any) -> bool:
    is_share = type(label_smoothing) in (int, float) and 0 <= label_smoothing <= 1
    return is_share and reduction in _REDUCTIONS and type(ignore_index) is int


def _cast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a loss sees the tensor. The kernels widen it as they read."""
    is_half = tensor.dtype in _FLOATS[:2]
    return torch.float32 if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor.dtype


@_twin_of(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. On a GPU, a label out of range gives a NaN loss."""
    ordinary = size_average is None and reduce is None and _are_ordinary(ignore_index, reduction, label_smoothing)
    if ordinary and (dtype := _cross_entropy_dtype(input, target, weight, ignore_index)):
        return from_logits.cross_entropy(input, target, weight, ignore_index, reduction, float(label_smoothing), dtype)
    return F.cross_entropy(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)


def _cross_entropy_dtype(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> torch.dtype | None:
    """The result's dtype, or None if the call is left to torch."""
    if not _suit_kernels(input, target, *(() if weight is None else (weight,))):
        return None
    dim, dtype = min(1, input.ndim - 1), _cast_dtype(input)
    if weight is not None and (
        weight.shape != (input.shape[dim],) or _cast_dtype(weight) != dtype or weight.requires_grad
    ):
        return None
    if target.dtype is torch.int64 and target.shape == row_shape(input.shape, (dim,)):
        return dtype
    if target.dtype in _FLOATS and target.shape == input.shape and ignore_index < 0 and not target.requires_grad:
        return torch.promote_types(dtype, _cast_dtype(target))
    return None


@_twin_of(F.cross_entropy, projected.as_cross_entropy)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(input, linear_weight, linear_bias)`, in chunks. The result is at least fp32.

    Args:
        input: hidden states of shape (..., H).
        linear_weight: of shape (V, H).
        target: int64 labels of shape (...).
        weight: class weights, of shape (V,).
        scale: multiplies the logits.
        softcap: then makes them `softcap * tanh(logits / softcap)`.
        memory_budget: bytes of scratch memory. Less is slower; None takes what full speed needs.
    """
    projected.check_settings(scale, softcap, memory_budget)
    operands = [each for each in (input, linear_weight, linear_bias) if each is not None]
    tensors = [*operands, target, *(() if weight is None else (weight,))]
    if not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"linear_cross_entropy takes tensors, not {[type(each).__name__ for each in tensors]}")
    device = input.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = projected.operand_dtype(operands, torch.get_autocast_dtype(device) if autocasts else None)
    uses_kernels = device == "cuda" and not _kernels.why_unavailable(input.device)
    settings = ignore_index, reduction, label_smoothing, scale, softcap, dtype, memory_budget, uses_kernels
    args = from_hidden.Arguments(input, linear_weight, linear_bias, target, weight, *settings)
    if (uses_kernels or device == "cpu") and _are_plain(*tensors) and _suit_chunks(args):
        return from_hidden.in_chunks(args)
    return from_hidden.with_whole_logits(*args)


def _suit_chunks(args: from_hidden.Arguments) -> bool:
    classes = args.linear_weight.shape[:1]
    if args.linear_weight.shape != (*classes, args.hidden.shape[-1]) or args.target.shape != args.hidden.shape[:-1]:
        return False
    if any(each is not None and each.shape != classes for each in (args.bias, args.weight)):
        return False
    if args.weight is not None and (args.weight.requires_grad or args.weight.dtype not in _FLOATS):
        return False
    ordinary = _are_ordinary(args.ignore_index, args.reduction, args.smoothing) and args.target.dtype is torch.int64
    return ordinary and is_moderate(args.scale) and is_moderate(args.softcap or 1)


@_twin_of(F.softmax)
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    result = _normalized(input, dim, dtype, log=False)
    return F.softmax(input, dim, _stacklevel + 1, dtype) if result is None else result


@_twin_of(F.log_softmax)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`."""
    result = _normalized(input, dim, dtype, log=True)
    return F.log_softmax(input, dim, _stacklevel + 1, dtype) if result is None else result


def _normalized(input: Tensor, dim: int | None, dtype: torch.dtype | None, log: bool) -> Tensor | None:
    if not _suit_kernels(input) or type(dim) is not int or not -input.ndim <= dim < input.ndim:
        return None
    dtype = (_cast_dtype(input) if input.is_cuda else input.dtype) if dtype is None else dtype
    if dtype not in _FLOATS:
        return None
    scores = input if input.dtype.itemsize < dtype.itemsize else input.to(dtype)
    return from_logits.softmax(scores, dim % input.ndim, log, dtype)


@_twin_of(F.kl_div)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`torch.nn.functional.kl_div`."""
    ordinary = size_average is None and reduce is None and reduction in (*_REDUCTIONS, "batchmean")
    ordinary = ordinary and type(log_target) is bool and _suit_kernels(input, target)
    ordinary = ordinary and target.dtype in _FLOATS and target.shape == input.shape
    if not ordinary or _kernels.has_few_long_rows(input.shape, input.ndim - 1):
        return F.kl_div(input, target, size_average, reduce, reduction, log_target)
    if reduction == "mean":
        warnings.warn("reduction: 'mean' divides by the classes too. The KL divergence is 'batchmean'.", stacklevel=2)
    dtype = torch.promote_types(_cast_dtype(input), _cast_dtype(target))
    return from_logits.kl_div(input, target, reduction, log_target, dtype)
