"""Checks the arguments of `functional`, real or traced: which are wrong, and which calls the kernels may take."""

import math
import warnings
from numbers import Integral, Real
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.tensors import FLOATS, Tensor, cast, row_shape, same_sizes, torch_dtype
from thunder_lossfuse._ops.definitions import functions
from thunder_lossfuse._platform import torch_internals

_PLAIN = (bool, int, float, str, type(None))
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
REDUCTIONS = ("none", "sum", "mean")


def constants(*options: object) -> list[Any]:
    """Gives each number as one of Python's own, also if it is NumPy's.

    Under torch.compile any may be symbolic. This gives its value, and another one compiles again.
    """
    return [option if type(option) in _PLAIN else _as_plain(option) for option in options]


def _as_plain(option: object) -> Any:
    if isinstance(option, _SYMBOLIC):
        return guard_scalar(option)
    return int(option) if isinstance(option, Integral) else float(option) if isinstance(option, Real) else option


def check_tensors(name: str, *tensors: object) -> None:
    if not all(isinstance(tensor, functions().tensor_type) for tensor in tensors):
        raise TypeError(f"{name} takes tensors, not {[type(tensor).__name__ for tensor in tensors]}")


def checked_budget(given: object) -> int | None:
    (budget,) = constants(given)
    if budget is not None and (type(budget) is not int or budget <= 0):
        raise ValueError(f"memory_budget must be a positive integer number of bytes, or None, not {budget!r}")
    return budget


def permits_fp8(grad_precision: object) -> bool:
    if grad_precision is not None and (type(grad_precision) is not str or grad_precision != "fp8"):
        raise ValueError(f'grad_precision must be "fp8" or None, not {grad_precision!r}')
    return grad_precision is not None


def check_settings(scale: object, softcap: object, memory_budget: object) -> None:
    checked_budget(memory_budget)
    if isinstance(scale, bool) or not isinstance(scale, (int, float)) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if softcap is not None and (not isinstance(softcap, (int, float)) or not 0 < softcap < math.inf):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}")


def ignored_label(ignore_index: object) -> Any:
    """None is the default of torch's own `linear_cross_entropy`."""
    return -100 if ignore_index is None else constants(ignore_index)[0]


def check_temperature(temperature: object) -> None:
    if isinstance(temperature, bool) or not isinstance(temperature, (int, float)) or not 1e-9 < temperature < 1e9:
        raise ValueError(f"temperature must be a positive number between 1e-9 and 1e9, not {temperature!r}")


def given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def is_tensor(value: object) -> bool:
    return isinstance(value, functions().tensor_type)


def inverse_of(temperature: Any, input: Tensor, dtype: torch.dtype) -> tuple[float, Tensor | None]:
    """Returns the logits' factor: a number and, for a tensor, one for each token of these logits or hidden states."""
    if not is_tensor(temperature):
        check_temperature(*constants(temperature))
        return 1 / constants(temperature)[0], None
    rows, shape = tuple(input.shape[:-1]), tuple(temperature.shape)
    if len(shape) == input.ndim and same_sizes(shape[-1:], [1]):
        temperature, shape = temperature.squeeze(-1), shape[:-1]
    fits = len(shape) == len(rows) and all(own in (1, size) for own, size in zip(shape, rows, strict=True))
    if shape and not fits:
        raise ValueError(f"temperature must be a scalar, or have the tokens' shape {rows} or 1 in it, not {shape}")
    if not torch_dtype(temperature).is_floating_point or (shape and temperature.device != input.device):
        raise ValueError(f"temperature must be a floating-point tensor on {input.device}")
    temperature = temperature if temperature.device == input.device else temperature.to(input.device)
    return 1.0, (1 / cast(temperature, dtype)).expand(rows)


def head_of(hidden: Tensor, weight: Tensor, bias: Tensor | None, adapter: object) -> Head:
    if adapter is None:
        return Head(hidden, weight, bias)
    if not isinstance(adapter, (tuple, list)) or len(adapter) != 2 or not all(map(is_tensor, adapter)):
        raise TypeError("adapter must be two tensors: its low-rank hidden states, and its weight")
    return Head(hidden, weight, bias, *adapter)


def check_adapter(head: Head) -> None:
    if head.adapter_weight is None:
        return
    adapter = head.adapter_hidden, head.adapter_weight
    shapes, rank = [tuple(tensor.shape) for tensor in adapter], tuple(head.adapter_hidden.shape[-1:])
    if shapes != (expected := [(*head.hidden.shape[:-1], *rank), (*head.weight.shape[:1], *rank)]) or not rank:
        raise ValueError(f"the adapter's hidden states and weight have the shapes {shapes}, not {expected}")
    if not all(torch_dtype(tensor).is_floating_point for tensor in adapter):
        raise TypeError("the adapter must be of floating-point dtypes")


def layer_of(head: Head) -> list[Tensor]:
    return [head.hidden, head.weight, *given(head.bias)]


def check_head(name: str, head: Head, student: Head) -> None:
    rows, classes = tuple(student.hidden.shape[:-1]), tuple(student.weight.shape[:1])
    width = tuple(head.hidden.shape[-1:])
    shapes = [tuple(operand.shape) for operand in layer_of(head)]
    expected = [rows + width, classes + width, classes][: len(shapes)]
    if not width or not classes or shapes != expected:
        raise ValueError(f"the {name} hidden states and head have the shapes {shapes}, not {expected}")


def operand_dtype(operands: list[Tensor]) -> torch.dtype:
    """Returns the dtype in which `F.linear` would multiply the operands."""
    given = [*map(torch_dtype, {operand.dtype: operand for operand in operands}.values())]
    autocast = functions().autocast_dtype(operands[0].device.type)
    used = {
        autocast if autocast and tensor.is_floating_point and tensor is not torch.float64 else tensor
        for tensor in given
    }
    if len(used) > 1 or not given[0].is_floating_point:
        raise RuntimeError(f"input, linear_weight and linear_bias must have one floating-point dtype, not {given}")
    return used.pop()


def check_label_dtype(target: Tensor) -> None:
    if torch_dtype(target) is not torch.int64:
        raise TypeError(f"target must hold int64 labels, not {torch_dtype(target)}")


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
    if not suits or (input.is_cuda and not target.ndim):  # there eager's mean of one ignored label is 0
        return None
    return dtype_if_valid(input, target, weight, ignore_index)


def dtype_if_valid(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> torch.dtype | None:
    """As `cross_entropy_dtype`, from the shapes and dtypes alone."""
    dim, dtype = min(1, input.ndim - 1), cast_dtype(input)
    if weight is not None and (
        weight.shape != (input.shape[dim],) or cast_dtype(weight) != dtype or weight.requires_grad
    ):
        return None
    if target.dtype is torch.int64 and target.shape == row_shape(input.shape, (dim,)):
        return dtype
    if target.dtype in FLOATS and target.shape == input.shape and ignore_index < 0 and not target.requires_grad:
        return torch.promote_types(dtype, cast_dtype(target))
    return None


def has_head_backend(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and have_kernels(device))


def runs_in_chunks(hidden: Tensor, *others: Tensor | None) -> bool:
    is_plain = are_plain(hidden, *[tensor for tensor in others if tensor is not None])
    return is_plain and has_head_backend(hidden.device) and not torch_internals.derivatives_are_transformed()
