"""Tensor helpers that emit Thunder prims only, and the traced form of those in `_core.tensors`.

A `thunder.torch` symbol such as `log_softmax` would be claimed by a default executor ahead of nvFuser.
"""

import math
from collections.abc import Callable
from functools import cache

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.proxies import NumberProxy, ProxyTag, TensorProxy, pyval
from thunder.core.symbol import Symbol

from thunder_lossfuse._core import tensors
from thunder_lossfuse._core.tensors import Bounds, Dims, Shape, row_shape, sum_over
from thunder_lossfuse._thunder.traces.registry import is_gpu, nvfuser_runs_on, opaque, pass_through

# From the gradient of each result to one gradient, or None, for each leading operand.
Backward = Callable[..., tuple[TensorProxy | None, ...]]


def filled(shape: Shape, value: float, like: TensorProxy, dtype: torch.dtype | dtypes.dtype) -> TensorProxy:
    return prims.full(tuple(shape), value, device=like.device, dtype=dtypes.to_dtype(dtype))


def proxy_like(like: TensorProxy, shape: Shape, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=like, shape=tuple(shape), dtype=dtypes.to_dtype(dtype))


def per_row(values: TensorProxy, shape: Shape, dims: Dims) -> TensorProxy:
    """Repeats one value a row, or a single value, along the class dimensions."""
    kept = row_shape(range(len(shape)), dims) if values.ndim else ()
    return prims.broadcast_in_dim(values, tuple(shape), kept) if dims else values


def per_class(values: TensorProxy, shape: Shape, dim: int) -> TensorProxy:
    """Repeats one value a class down the rows."""
    return prims.broadcast_in_dim(values, tuple(shape), (dim,))


def sum_to_shape(tensor: TensorProxy, shape: Shape) -> TensorProxy:
    """Takes a gradient back through a broadcast from `shape`."""
    leading = tensor.ndim - len(shape)
    stretched = tuple(dim for dim, size in enumerate(shape) if size == 1 and tensor.shape[leading + dim] != 1)
    summed = sum_over(tensor, (*range(leading), *(leading + dim for dim in stretched)))
    return clang.unsqueeze(summed, stretched)


@tensors.detached.register(TensorProxy)
def detached(tensor: TensorProxy) -> TensorProxy:
    copy = prims.shallow_copy(tensor)
    copy.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return copy


@tensors.in_each_row.register(TensorProxy)
def _in_each_row(like: TensorProxy, values: TensorProxy | float, rows: Shape, dtype: torch.dtype) -> TensorProxy:
    if not isinstance(values, TensorProxy):
        return filled(rows, values, like, dtype)
    values = tensors.cast(values if values.device == like.device else prims.device_put(values, like.device), dtype)
    values = clang.reshape(values, values.shape[:-1])
    return prims.broadcast_in_dim(values, tuple(rows), tuple(range(len(rows) - values.ndim, len(rows))))


@tensors.not_recomputed.register(TensorProxy)
def _not_recomputed(values: TensorProxy) -> TensorProxy:
    """Thunder repeats cheap operations in the backward kernel, where every thread pays for them.

    A gather or a pad there slows nvFuser down or breaks it. Thunder never repeats a reduction, and nvFuser drops one
    of size 1.
    """
    return prims.sum(clang.unsqueeze(values, 0), (0,)) if nvfuser_runs_on(values.device) else values


@tensors.sliced.register(TensorProxy)
def _sliced(tensor: TensorProxy, bounds: Bounds) -> TensorProxy:
    """The bounds must be tuples, because nvFuser's translator joins them with the strides."""
    return prims.slice_prim(tensor, *map(tuple, bounds), (1,) * tensor.ndim)


# Opaque, because nvFuser reads the wrong elements when it pads a slice of a strided tensor, and fails on an expanded
# one. The host also runs it faster than a region.
PAD: Symbol = opaque(
    "lossfuse_pad",
    lambda values, shape, *_: TensorProxy(like=values, shape=tuple(shape)),
    tensors.padded,
    lambda *args: PAD(*args),
)


class Places:
    """Row numbers. It is no dataclass, because Thunder would write the fields of one into the trace's source."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self.on = cache(numbers.to)


def _assembled(places: Places, rows: Shape, more: Shape, filler: int, *parts: torch.Tensor) -> torch.Tensor:
    values = torch.cat([part.reshape(-1, *more) for part in parts])
    result = values.new_full((math.prod(rows), *more), filler)
    return result.index_copy_(0, places.on(values.device), values).view(*rows, *more)


# Puts the parts' values into the rows that `places` has for them, and gives them no gradient.
ASSEMBLE: Symbol = opaque(
    "lossfuse_assemble",
    lambda places, rows, more, filler, first, *_: TensorProxy(like=first, shape=(*rows, *more)),
    _assembled,
    lambda *args: ASSEMBLE(*args),
)
_MARKED: Symbol = opaque(
    "lossfuse_marked",
    lambda like, count, key: TensorProxy(like=like, shape=(count,), dtype=dtypes.bool8),
    tensors.marked,
    lambda *args: _MARKED(*args),
)
_check_labels = pass_through("lossfuse_check_labels", tensors.check_labels)

tensors.marked.register(TensorProxy, _MARKED)
tensors.numbered.register(TensorProxy, lambda like, count: ltorch.arange(count, device=like.device))
tensors.asserted.register(TensorProxy, pass_through("lossfuse_asserted", tensors.asserted))
tensors.padded.register(TensorProxy, PAD)
tensors.checked.register(
    TensorProxy, lambda labels, *by: labels if is_gpu(labels.device) else _check_labels(labels, *by)
)
tensors.torch_dtype.register(TensorProxy, lambda tensor: dtypes.to_torch_dtype(tensor.dtype))
tensors.is_detached.register(TensorProxy, lambda tensor: ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags)
tensors.cast.register(TensorProxy, lambda tensor, dtype: clang.maybe_convert_to_dtype(tensor, dtypes.to_dtype(dtype)))
tensors.broadcast_shape.register(TensorProxy, lambda one, other: clang.compute_broadcast_shape(one.shape, other.shape))
tensors.sum_over.register(TensorProxy, lambda tensor, dims: prims.sum(tensor, dims) if dims else tensor)
tensors.sum_all.register(TensorProxy, lambda tensor: sum_over(tensor, tuple(range(tensor.ndim))))
tensors.where.register(TensorProxy, clang.where)
tensors.reshape.register(TensorProxy, clang.reshape)
tensors.permute.register(TensorProxy, prims.transpose)
tensors.exp.register(TensorProxy, prims.exp)
tensors.log.register(TensorProxy, prims.log)
tensors.side_by_side.register(
    TensorProxy, lambda *parts: prims.cat(list(parts), parts[0].ndim - 1) if parts[1:] else parts[0]
)
tensors.current_value.register(NumberProxy, pyval)
