"""The few operations that the core needs, on real tensors. A front end registers them for its traced ones."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import torch

from thunder_lossfuse._platform import torch_internals

Tensor = Any  # a Thunder proxy or a torch tensor
Dims = tuple[int, ...]  # never negative
Shape = Sequence[int]
Bounds = tuple[Shape, Shape]  # of a slice: the starts and the ends

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN: list[Any] = [torch.where, torch.reshape, torch.permute, torch.exp, torch.log, torch.sum, torch.detach]
where, reshape, permute, exp, log, sum_all, detached = (singledispatch(function) for function in _PLAIN)
current_value = singledispatch(lambda size: size)  # of a size that may be symbolic


def compute_dtype(result: torch.dtype) -> torch.dtype:
    return torch.float64 if result is torch.float64 else torch.float32


def row_shape(shape: Shape, dims: Dims) -> Shape:
    return tuple([size for dim, size in enumerate(shape) if dim not in dims])


def are_static(*sizes: object) -> bool:
    """A symbolic size is not guarded, so only a static one may decide anything."""
    return {int}.issuperset(map(type, sizes))


def are_dense(strides: Shape | None) -> bool:
    """Whether a slice with these strides skips nothing, in any call."""
    return all(are_static(stride) and stride == 1 for stride in strides or ())


def sizes(shape: Shape) -> tuple[int, ...]:
    """Gives a symbolic size's value in the call that is traced. See `same_sizes`."""
    return tuple(shape if {int}.issuperset(map(type, shape)) else map(current_value, shape))


def same_sizes(first: Shape, second: Shape) -> bool:
    """Compares symbolic sizes too, so use it only where a mismatch in a later call would raise by itself."""
    return sizes(first) == sizes(second)


def is_empty(shape: Shape) -> bool:
    return 0 in [size for size in shape if type(size) is int]


def inverse(permutation: Sequence[int]) -> Dims:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


@singledispatch
def torch_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype


@singledispatch
def is_detached(tensor: Tensor) -> bool:
    return not tensor.requires_grad


@singledispatch
def cast(tensor: Tensor, dtype: object) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


@singledispatch
def broadcast_shape(first: Tensor, second: Tensor) -> Shape:
    return torch.broadcast_tensors(first, second)[0].shape


@singledispatch
def sum_over(tensor: Tensor, dims: Dims) -> Tensor:
    return tensor.sum(dims) if dims else tensor


@singledispatch
def side_by_side(first: Tensor, *others: Tensor) -> Tensor:
    """Joins them along the last dimension."""
    return torch.cat((first, *others), -1) if others else first


@singledispatch
def in_each_row(like: Tensor, values: Any, rows: Shape, dtype: torch.dtype) -> Tensor:
    """Repeats a number, or a tensor that broadcasts to (*rows, 1), on the device of `like`."""
    if not isinstance(values, torch.Tensor):
        return torch.full(rows, values, dtype=dtype, device=like.device)
    return values.to(like.device, dtype).expand(*rows, 1).squeeze(-1)


@singledispatch
def numbered(like: Tensor, count: int) -> Tensor:
    """Returns 0, 1, 2 and so on, on the device of `like`."""
    return torch.arange(count, device=like.device)


@singledispatch
def marked(like: Tensor, count: int, key: Any) -> Tensor:
    """Returns a mask of `count` elements, which is true at those that the index `key` picks."""
    mask = like.new_zeros(count, dtype=torch.bool)
    mask[key] = True
    return mask


@singledispatch
def sliced(tensor: Tensor, bounds: Bounds) -> Tensor:
    return tensor[tuple(map(slice, *bounds))]


@singledispatch
def padded(values: Tensor, shape: Shape, at: Bounds, filler: int = 0, taken: Bounds | None = None) -> Tensor:
    """Returns a tensor of `shape` that holds the values, or the `taken` slice of them. They get no gradient."""
    result = values.new_full(shape, filler)
    result[tuple(map(slice, *at))] = values if taken is None else sliced(values, taken)
    return result


@singledispatch
def take(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return table.take(indices).to(dtype)


@singledispatch
def not_recomputed(values: Tensor) -> Tensor:
    """Tells a compiler to save the values for the backward pass."""
    return values


@singledispatch
def checked(labels: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """On a GPU the check would take a host sync, so there a label out of range gives NaN."""
    return labels if labels.is_cuda else check_labels(labels, classes, ignore_index)


@singledispatch
def asserted(indices: Tensor, classes: int) -> Tensor:
    """For indices whose value cannot become NaN. On a GPU, one out of range is a device assert, as in eager."""
    if not indices.is_cuda:
        return check_labels(indices, classes, None)
    torch_internals.assert_on_device(((indices >= 0) & (indices < classes)).all(), "an index is out of bounds")
    return indices


def check_labels(labels: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Raises eager's error for a label out of range, or for an index of a `gather` if there is no `ignore_index`."""
    invalid = labels[(labels < 0) | (labels >= classes)]
    if ignore_index is None and invalid.numel():
        raise RuntimeError(f"index {int(invalid[0])} is out of bounds for the class dimension with size {classes}")
    if ignore_index is not None and (invalid := invalid[invalid != ignore_index]).numel():
        raise IndexError(f"Target {int(invalid[0])} is out of bounds.")
    return labels


def within(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the indices with 0 for those out of range, and which are in range."""
    in_range = (indices >= 0) & (indices < count)
    return where(in_range, indices, 0), in_range


def look_up(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `table[indices]`, with NaN out of range. nvFuser fails if the gathered values have two consumers."""
    indices, in_range = within(indices, table.shape[0])
    return where(in_range, take(table, indices, dtype), math.nan)
