"""The few operations that options need, on real tensors. `_backends.primitives` registers them for traced ones."""

import math
from functools import singledispatch
from typing import Any

import torch

from thunder_lossfuse._tasks import Shape, Tensor


def are_static(*sizes: Any) -> bool:
    """A symbolic size is not guarded, so only a static one may decide anything."""
    return all(type(size) is int for size in sizes)


def is_empty(shape: Shape) -> bool:
    return any(are_static(size) and size == 0 for size in shape)


@singledispatch
def torch_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype


@singledispatch
def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


@singledispatch
def where(condition: Tensor, chosen: Tensor, otherwise: float) -> Tensor:
    return torch.where(condition, chosen, otherwise)


@singledispatch
def broadcast_shape(first: Tensor, second: Tensor) -> Shape:
    return torch.broadcast_tensors(first, second)[0].shape


@singledispatch
def sum_all(tensor: Tensor) -> Tensor:
    return tensor.sum()


@singledispatch
def take(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return table.take(indices).to(dtype)


def within(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices with 0 for those out of range, and which are in range."""
    in_range = (indices >= 0) & (indices < count)
    return where(in_range, indices, 0), in_range


def look_up(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """`table[indices]`, with NaN for an index out of range."""
    indices, in_range = within(indices, table.shape[0])
    return where(in_range, take(table, indices, dtype), math.nan)
