"""Small tensor helpers that emit Thunder prims only. Those that take a `Tensor` work on real tensors too.

A `thunder.torch` symbol such as `log_softmax` would be claimed by a default executor ahead of nvFuser.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._environment import nvfuser_runs_on
from thunder_lossfuse._tasks import Dims, Shape, Tensor, row_shape

# From the gradient of each result to one gradient, or None, for each leading operand.
Backward = Callable[..., tuple[TensorProxy | None, ...]]


def torch_dtype(tensor: Tensor) -> torch.dtype:
    return dtypes.to_torch_dtype(tensor.dtype)


def cast(tensor: Tensor, dtype: torch.dtype | dtypes.dtype) -> Tensor:
    if isinstance(tensor, TensorProxy):
        return clang.maybe_convert_to_dtype(tensor, dtypes.to_dtype(dtype))
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def where(condition: Tensor, chosen: Tensor, otherwise: float) -> Tensor:
    return (clang.where if isinstance(condition, TensorProxy) else torch.where)(condition, chosen, otherwise)


def broadcast_shape(first: Tensor, second: Tensor) -> Shape:
    if isinstance(first, TensorProxy):
        return clang.compute_broadcast_shape(first.shape, second.shape)
    return torch.broadcast_tensors(first, second)[0].shape


def are_static(*sizes: Any) -> bool:
    """A symbolic size is not guarded, so only a static one may decide anything."""
    return all(type(size) is int for size in sizes)


def is_empty(shape: Shape) -> bool:
    return any(are_static(size) and size == 0 for size in shape)


def filled(shape: Shape, value: float, like: TensorProxy, dtype: torch.dtype | dtypes.dtype) -> TensorProxy:
    return prims.full(tuple(shape), value, device=like.device, dtype=dtypes.to_dtype(dtype))


def per_row(values: TensorProxy, shape: Shape, dims: Dims) -> TensorProxy:
    """Repeats one value a row, or a single value, along the class dimensions."""
    kept = row_shape(range(len(shape)), dims) if values.ndim else ()
    return prims.broadcast_in_dim(values, tuple(shape), kept) if dims else values


def per_class(values: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """Repeats one value a class down the rows."""
    return prims.broadcast_in_dim(values, tuple(shape), (dim,))


def sum_over(tensor: TensorProxy, dims: Dims) -> TensorProxy:
    return prims.sum(tensor, dims) if dims else tensor


def sum_all(tensor: Tensor) -> Tensor:
    return sum_over(tensor, tuple(range(tensor.ndim))) if isinstance(tensor, TensorProxy) else tensor.sum()


def sum_to_shape(tensor: TensorProxy, shape: Shape) -> TensorProxy:
    """The gradient of broadcasting from `shape`."""
    leading = tensor.ndim - len(shape)
    stretched = tuple(dim for dim, size in enumerate(shape) if size == 1 and tensor.shape[leading + dim] != 1)
    summed = sum_over(tensor, (*range(leading), *(leading + dim for dim in stretched)))
    return clang.unsqueeze(summed, stretched)


def untransposed(values: TensorProxy, permutation: Shape) -> TensorProxy:
    return prims.transpose(values, tuple(map([dim % values.ndim for dim in permutation].index, range(values.ndim))))


def is_at(indices: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """A mask of `shape` that is true at one index along `dim` in each row."""
    count = shape[dim]
    dtype = dtypes.int32 if are_static(count) and count < 2**31 else dtypes.int64
    positions = prims.iota(count, start=0, step=1, device=indices.device, dtype=dtype)
    return per_class(positions, shape, dim) == per_row(cast(indices, dtype), shape, (dim,))


def can_gather(wanted: bool) -> bool:
    # Thunder's nvFuser checker of take_along_axis raises on symbolic sizes.
    return wanted and not using_symbolic_values()


def pick(values: TensorProxy, indices: TensorProxy, dim: int, dtype: torch.dtype, gather: bool = True) -> TensorProxy:
    """The value at one index along `dim` in each row. The indices must be in range."""
    if is_empty(values.shape):
        return filled(indices.shape, 0.0, values, dtype)
    if not can_gather(gather):
        return prims.sum(prims.where(is_at(indices, values.shape, dim), cast(values, dtype), 0.0), (dim,))
    return cast(prims.squeeze(prims.take_along_axis(values, clang.unsqueeze(indices, dim), dim), (dim,)), dtype)


def within(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices with 0 for those out of range, and which are in range."""
    in_range = (indices >= 0) & (indices < count)
    return where(in_range, indices, 0), in_range


def look_up(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """`table[indices]`, with NaN for an index out of range."""
    indices, in_range = within(indices, table.shape[0])
    if isinstance(table, TensorProxy):
        rows = per_class(table, (*indices.shape, table.shape[0]), indices.ndim)
        return where(in_range, held(pick(rows, indices, indices.ndim, dtype)), math.nan)
    return where(in_range, table.take(indices).to(dtype), math.nan)


def held(values: Tensor) -> Tensor:
    """The same values, which the backward pass will load instead of computing them again.

    Thunder repeats cheap operations in the backward kernel, where every thread pays for them, and where a gather or
    a pad slows nvFuser down or breaks it. It never repeats a reduction, and nvFuser drops one of size 1.
    """
    if not isinstance(values, TensorProxy) or not nvfuser_runs_on(values.device):
        return values
    return prims.sum(clang.unsqueeze(values, 0), (0,))
