"""Asks eager PyTorch whether a call is valid and what dtype it returns, so that its rules are not written twice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy, pyval


def result_dtype(function: Callable[..., torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype:
    """Calls `function` on small stand-ins for the traced tensors, raising and warning as it does."""
    sizes = {pyval(size) for value in (*args, *kwargs.values()) for size in _shape(value)}
    # Validity depends only on which sizes are 0, 1 or equal to each other.
    small = {0: 0, 1: 1} | {size: 2 + rank for rank, size in enumerate(sorted(sizes - {0, 1}))}
    try:
        return _call(function, args, kwargs, small)
    except Exception:  # whatever eager raises, it raises again below, with the real sizes in the message
        pass
    return _call(function, args, kwargs, {size: size for size in sizes})


def _shape(value: Any) -> Sequence[int]:
    return value.shape if isinstance(value, TensorProxy) else ()


def _call(
    function: Callable[..., torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any], sizes: dict[int, int]
) -> torch.dtype:
    def stand_in(value: Any) -> Any:
        if isinstance(value, dtypes.dtype):
            return dtypes.to_torch_dtype(value)
        if not isinstance(value, TensorProxy):
            return value
        zero = torch.zeros((), dtype=dtypes.to_torch_dtype(value.dtype), device="cpu")
        return zero.expand([sizes[pyval(size)] for size in value.shape])

    with torch.autocast("cpu", enabled=False):
        result = function(*map(stand_in, args), **{name: stand_in(value) for name, value in kwargs.items()})
    return result.dtype
