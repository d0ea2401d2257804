"""Small tensor helpers that emit Thunder prims only.

A `thunder.torch` symbol such as `log_softmax` would be claimed by a default executor ahead of nvFuser.
"""

from collections.abc import Sequence

from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy

Dims = tuple[int, ...]
Shape = Sequence[int]


def compute_dtype(result: dtypes.dtype) -> dtypes.dtype:
    return dtypes.float64 if result.bytes == 8 else dtypes.float32


def cast(tensor: TensorProxy, dtype: dtypes.dtype) -> TensorProxy:
    return clang.maybe_convert_to_dtype(tensor, dtype)


def is_empty(shape: Shape) -> bool:
    # A symbolic size is not guarded, so only a static one may decide.
    return any(type(size) is int and size == 0 for size in shape)


def row_shape(shape: Shape, dims: Dims) -> Shape:
    return tuple(size for dim, size in enumerate(shape) if dim not in dims)


def filled(shape: Shape, value: float, like: TensorProxy, dtype: dtypes.dtype) -> TensorProxy:
    return prims.full(tuple(shape), value, device=like.device, dtype=dtype)


def per_row(values: TensorProxy, shape: Shape, dims: Dims) -> TensorProxy:
    """Repeats one value a row, or a single value, along the class dimensions."""
    kept = row_shape(range(len(shape)), dims) if values.ndim else ()
    return prims.broadcast_in_dim(values, tuple(shape), kept) if dims else values


def per_class(values: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """Repeats one value a class down the rows."""
    return prims.broadcast_in_dim(values, tuple(shape), (dim,))


def sum_over(tensor: TensorProxy, dims: Dims) -> TensorProxy:
    return prims.sum(tensor, dims) if dims else tensor


def sum_all(tensor: TensorProxy) -> TensorProxy:
    return sum_over(tensor, tuple(range(tensor.ndim)))


def sum_to_shape(tensor: TensorProxy, shape: Shape) -> TensorProxy:
    """The gradient of broadcasting from `shape`."""
    leading = tensor.ndim - len(shape)
    stretched = tuple(dim for dim, size in enumerate(shape) if size == 1 and tensor.shape[leading + dim] != 1)
    summed = sum_over(tensor, (*range(leading), *(leading + dim for dim in stretched)))
    return clang.unsqueeze(summed, stretched)


def is_at(indices: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """A mask of `shape` that is true at one index along `dim` in each row."""
    count = shape[dim]
    dtype = dtypes.int32 if type(count) is int and count < 2**31 else dtypes.int64
    positions = prims.iota(count, start=0, step=1, device=indices.device, dtype=dtype)
    return per_class(positions, shape, dim) == per_row(cast(indices, dtype), shape, (dim,))


def can_gather(wanted: bool) -> bool:
    # Thunder's nvFuser checker of take_along_axis raises on symbolic sizes.
    return wanted and not using_symbolic_values()


def pick(values: TensorProxy, indices: TensorProxy, dim: int, dtype: dtypes.dtype, gather: bool = True) -> TensorProxy:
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
    return prims.sum(clang.unsqueeze(values, 0), (0,))
