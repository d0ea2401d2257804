"""What a view of the logits does to their rows. Labels go backwards through it, and each row's result forwards.

A row may have several values, in one more dimension.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import torch

from thunder_lossfuse._core.tasks import Bounds, Dims, Shape, Tensor
from thunder_lossfuse._core.tensors import (
    are_static,
    inverse,
    padded,
    permute,
    reshape,
    sizes,
    sliced,
    torch_dtype,
    where,
)

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Reshaping:
    before: Shape
    after: Shape

    def forwards(self, values: Tensor) -> Tensor:
        return reshape(values, (*self.after, *values.shape[len(self.before) :]))

    def backwards(self, values: Tensor, filler: int = 0) -> Tensor:
        return reshape(values, (*self.before, *values.shape[len(self.after) :]))


@dataclass(frozen=True)
class Permuting:
    order: Dims

    def forwards(self, values: Tensor) -> Tensor:
        return permute(values, (*self.order, *range(len(self.order), values.ndim)))

    def backwards(self, values: Tensor, filler: int = 0) -> Tensor:
        return permute(values, (*inverse(self.order), *range(len(self.order), values.ndim)))


@dataclass(frozen=True)
class Slicing:
    before: Shape
    bounds: Bounds

    def forwards(self, values: Tensor) -> Tensor:
        return sliced(values, self._bounds_for(values))

    def backwards(self, values: Tensor, filler: int) -> Tensor:
        return padded(values, (*self.before, *values.shape[len(self.before) :]), self._bounds_for(values), filler)

    def _bounds_for(self, values: Tensor) -> Bounds:
        (starts, ends), more = self.bounds, values.shape[len(self.before) :]
        return (*starts, *[0] * len(more)), (*ends, *more)


@dataclass(frozen=True, eq=False)
class Selecting:
    before: Shape
    indices: tuple[Tensor, ...]

    def forwards(self, values: Tensor) -> Tensor:
        return values[tuple(each.to(values.device) for each in self.indices)]

    def backwards(self, values: Tensor, filler: int) -> Tensor:
        more = values.shape[1 + len(self.before) - len(self.indices) :]
        return values.new_full((*self.before, *more), filler).index_put_(self.indices, values)


@dataclass(frozen=True, eq=False)
class Filling:
    """The rows that are left out may hold NaN, and so may their upstream gradients. Neither gets through."""

    is_left_out: Tensor  # along the first dimension

    def forwards(self, values: Tensor) -> Tensor:
        if not torch_dtype(values).is_floating_point:
            return values
        return where(reshape(self.is_left_out, (values.shape[0], *[1] * (values.ndim - 1))), 1.0, values)

    def backwards(self, values: Tensor, filler: int = 0) -> Tensor:
        return values


RowMap = Reshaping | Permuting | Slicing | Selecting | Filling


def forwards(row_maps: Iterable[RowMap], values: Tensor) -> Tensor:
    for row_map in row_maps:
        values = row_map.forwards(values)
    return values


def backwards(row_maps: Sequence[RowMap], values: Tensor, filler: int = 0) -> Tensor:
    """The rows that are cut off get the filler."""
    for row_map in reversed(row_maps):
        values = row_map.backwards(values, filler)
    return values


def row_numbers(rows: tuple[int, ...], row_maps: Sequence[RowMap], device: Any = "cpu") -> torch.Tensor:
    """Says which of the `rows` each row after the maps is, in a flat tensor."""
    numbered = _numbered(rows) if device == "cpu" else torch.arange(math.prod(rows), device=device).view(rows)
    return forwards(map(_in_this_call, row_maps), numbered).reshape(-1)


def _in_this_call(row_map: RowMap) -> RowMap:
    if isinstance(row_map, Slicing):
        return Slicing(row_map.before, (sizes(row_map.bounds[0]), sizes(row_map.bounds[1])))
    return Reshaping(row_map.before, sizes(row_map.after)) if isinstance(row_map, Reshaping) else row_map


def symbolic_starts(row_maps: Sequence[RowMap]) -> list[int]:
    """Returns their identities."""
    starts = (start for each in row_maps if isinstance(each, Slicing) for start in each.bounds[0])
    return [id(each) for each in starts if not are_static(each)]


@lru_cache(8)
def _numbered(rows: tuple[int, ...]) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.arange(math.prod(rows), device="cpu").view(rows)


def in_lanes(items: Iterable[_Item], count: int, numbers: Callable[[_Item], torch.Tensor | None]) -> list[list[_Item]]:
    """Puts each item with the first others that have none of its rows, so that they can share a vector.

    There are `count` rows. An item whose rows have no `numbers` stays alone.
    """
    lanes: list[tuple[list[_Item], torch.Tensor | None]] = []
    for item in items:
        own = numbers(item)
        if own is None or len(own) == count:
            lanes.append(([item], None))
            continue
        lane = next((each for each in lanes if each[1] is not None and not each[1][own].any()), None)
        if lane is None:
            lanes.append(lane := ([], torch.zeros(count, dtype=torch.bool, device="cpu")))
        lane[0].append(item)
        lane[1][own] = True  # type: ignore[index]
    return [lane for lane, _ in lanes]
