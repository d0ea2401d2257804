"""Small tensor helpers that emit Thunder prims only, and the traced form of those in `_core.tensors`.

A `thunder.torch` symbol such as `log_softmax` would be claimed by a default executor ahead of nvFuser.
"""

from collections.abc import Callable

import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tensors import (
    are_static,
    broadcast_shape,
    cast,
    is_empty,
    sum_all,
    take,
    torch_dtype,
    where,
)
from thunder_lossfuse._environment import nvfuser_runs_on
from thunder_lossfuse._tasks import Dims, Shape, row_shape

# From the gradient of each result to one gradient, or None, for each leading operand.
Backward = Callable[..., tuple[TensorProxy | None, ...]]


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


def held(values: TensorProxy) -> TensorProxy:
    """The same values, which the backward pass will load instead of computing them again.

    Thunder repeats cheap operations in the backward kernel, where every thread pays for them, and where a gather or
    a pad slows nvFuser down or breaks it. It never repeats a reduction, and nvFuser drops one of size 1.
    """
    if not nvfuser_runs_on(values.device):
        return values
    return prims.sum(clang.unsqueeze(values, 0), (0,))


def _take(table: TensorProxy, indices: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    rows = per_class(table, (*indices.shape, table.shape[0]), indices.ndim)
    return held(pick(rows, indices, indices.ndim, dtype))


torch_dtype.register(TensorProxy, lambda tensor: dtypes.to_torch_dtype(tensor.dtype))
cast.register(TensorProxy, lambda tensor, dtype: clang.maybe_convert_to_dtype(tensor, dtypes.to_dtype(dtype)))
where.register(TensorProxy, clang.where)
broadcast_shape.register(TensorProxy, lambda first, second: clang.compute_broadcast_shape(first.shape, second.shape))
sum_all.register(TensorProxy, lambda tensor: sum_over(tensor, tuple(range(tensor.ndim))))
take.register(TensorProxy, _take)
