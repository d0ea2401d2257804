"""Small tensor helpers that emit Thunder prims only.

A `thunder.torch` symbol such as `log_softmax` would be claimed by a default executor ahead of nvFuser.
"""

from collections.abc import Sequence

from thunder import clang
from thunder.core import dtypes, prims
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


def look_up(table: TensorProxy, indices: TensorProxy) -> TensorProxy:
    """`table[indices]`, held in the forward pass.

    Thunder would repeat the look-up inside the backward kernel, which nvFuser then fails to compile. It never
    repeats a reduction, so the result passes through one over a dimension of size 1.
    """
    if is_empty(indices.shape):
        return filled(indices.shape, 0.0, table, table.dtype)
    shape = (*indices.shape, *table.shape)
    last = indices.ndim
    found = prims.take_along_axis(per_class(table, shape, last), clang.unsqueeze(indices, last), last)
    return prims.sum(found, (last,))
