"""What a view of the logits does to their rows. Labels go backwards through it, and each row's result forwards.

A row may have several values, in one more dimension.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from thunder_lossfuse._core.tensors import (
    Bounds,
    Dims,
    Shape,
    Tensor,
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
        return values[tuple(index.to(values.device) for index in self.indices)]

    def backwards(self, values: Tensor, filler: int) -> Tensor:
        more = values.shape[1 + len(self.before) - len(self.indices) :]
        return values.new_full((*self.before, *more), filler).index_put_(self.indices, values)


@dataclass(frozen=True, eq=False)
class Filling:
    """The rows that are left out may hold NaN, and so may their grad_outputs. Neither gets through."""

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


class RowSet:
    """Those of a tensor's rows that are left after some maps, in their order there."""

    def __init__(self, shape: Shape, maps: Sequence[RowMap] = ()) -> None:
        self.shape, self.maps, self.total = shape, maps, math.prod(sizes(shape))
        self.are_all = {Slicing, Selecting}.isdisjoint(map(type, maps))

    @cached_property
    def run(self) -> slice | None:
        """The flat rows, if the maps plainly leave consecutive ones. Those need no index."""
        start, count = 0, self.total
        for row_map in self.maps:
            if isinstance(row_map, Slicing):
                first, last, count = 0, 0, 1
                for size, begin, end in zip(*map(sizes, (row_map.before, *row_map.bounds)), strict=True):
                    first, last, count = first * size + begin, last * size + end - 1, count * (end - begin)
                if last - first + 1 != count:
                    return None
                start += first
            elif not isinstance(row_map, (Reshaping, Filling)):
                return None
        return slice(start, start + count)

    def numbers(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Says which of the flat rows each one is. Symbolic sizes have their values in this call."""
        if self.run:
            return torch.arange(self.run.start, self.run.stop, device=device)
        numbers = torch.arange(self.total, device=device).view(sizes(self.shape))
        return forwards(map(_in_this_call, self.maps), numbers).reshape(-1)

    @cached_property
    def _numbers(self) -> np.ndarray | range:
        if self.run:
            return range(self.run.start, self.run.stop)
        numbers = self.numbers().numpy()
        return range(numbers[0], numbers[-1] + 1) if (np.diff(numbers) == 1).all() else numbers

    @cached_property
    def key(self) -> Hashable:
        """Equal for the same rows in the same order. Symbolic starts that are equal now may differ in another call."""
        starts = [start for row_map in self.maps if isinstance(row_map, Slicing) for start in row_map.bounds[0]]
        symbolic = [id(start) for start in starts if type(start) is not int]
        return self.total, self._numbers if isinstance(self._numbers, range) else self._numbers.tobytes(), *symbolic

    @property
    def count(self) -> int:
        return self.total if self.are_all else len(self._numbers)

    @cached_property
    def bits(self) -> int | None:
        """Has a 1 for each of the flat rows. It is None for all of them, and if their number is symbolic."""
        if self.are_all or not are_static(*self.shape):
            return None
        if isinstance(self._numbers, range):
            return (1 << self._numbers.stop) - (1 << self._numbers.start)
        mask = np.bincount(self._numbers) > 0
        return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _in_this_call(row_map: RowMap) -> RowMap:
    if isinstance(row_map, Slicing):
        return Slicing(row_map.before, (sizes(row_map.bounds[0]), sizes(row_map.bounds[1])))
    return Reshaping(row_map.before, sizes(row_map.after)) if isinstance(row_map, Reshaping) else row_map
