"""Values for some of a head's rows. A reader of few rows, as in a loop over the batch, pays for those alone."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from thunder_lossfuse._core.tasks import Shape
from thunder_lossfuse._recognition import rows
from thunder_lossfuse._recognition.rows import Permuting, Reshaping, RowMap, Slicing, in_lanes

numbers = itertools.count(1)  # name teachers and vectors in keys, which must not keep them alive


class Rows:
    """Those of a head that are left after some row maps, in their order there."""

    def __init__(self, shape: Shape, row_maps: Sequence[RowMap], device: torch.device) -> None:
        self._shape, self._maps, self._device = tuple(shape), row_maps, device
        self.total = math.prod(shape)
        self.are_all = all(isinstance(each, (Reshaping, Permuting)) for each in row_maps)
        self.run = _run_of(self.total, row_maps)

    @cached_property
    def index(self) -> Tensor:
        return rows.row_numbers(self._shape, self._maps, self._device)

    def numbers(self) -> Tensor | None:
        return None if self.are_all else rows.row_numbers(self._shape, self._maps)

    def of(self, values: Tensor, copies: bool = False) -> Tensor:
        """Takes and returns flat rows."""
        if self.run is None:
            return values.index_select(0, self.index)
        own = values if self.are_all else values[self.run]
        return own.clone() if copies else own


def _run_of(total: int, row_maps: Sequence[RowMap]) -> slice | None:
    """Returns the flat rows that the maps leave, if those follow each other. They then need no index."""
    start, count = 0, total
    for each in row_maps:
        if isinstance(each, Slicing):
            first, last, count = 0, 0, 1
            for size, begin, end in zip(each.before, *each.bounds, strict=True):
                first, last, count = first * size + begin, last * size + end - 1, count * (end - begin)
            if last - first + 1 != count:
                return None
            start += first
        elif not isinstance(each, Reshaping):
            return None
    return slice(start, start + count)


Part = tuple[Rows, Tensor]


def _end_to_end(parts: Sequence[Part]) -> list[Tensor] | None:
    """Returns the values in the rows' order if their runs hold each row once, as the turns of most loops do."""
    by_start = {own.run.start: (own.run.stop, values) for own, values in parts if own.run}
    end, ordered = 0, []
    while end in by_start:
        end, values = by_start.pop(end)
        ordered.append(values)
    return ordered if len(ordered) == len(parts) and end == parts[0][0].total else None


@dataclass(eq=False)
class Vector:
    parts: list[Part]  # that have no row in common; their rows are flat
    number: int = field(default_factory=numbers.__next__)

    def in_all_rows(self, filler: int = 0) -> Tensor:
        (first, values), *others = self.parts
        if ordered := _end_to_end(self.parts):
            return torch.cat(ordered) if others else values
        index = torch.cat([each.index for each, _ in self.parts]) if others else first.index
        values = torch.cat([each for _, each in self.parts]) if others else values
        return values.new_full((first.total, *values.shape[1:]), filler).index_copy_(0, index, values)


def joined(vectors: Sequence[Vector]) -> dict[Vector, Vector]:
    """Maps each vector of one part to a vector that it shares with those of other rows."""
    if len(vectors) < 2:
        return {each: each for each in vectors}
    if _end_to_end(parts := [each.parts[0] for each in vectors]):
        return dict.fromkeys(vectors, Vector(parts))
    lanes = in_lanes(vectors, parts[0][0].total, lambda each: each.parts[0][0].numbers())
    shared = [lane[0] if len(lane) == 1 else Vector([each.parts[0] for each in lane]) for lane in lanes]
    return {each: whole for lane, whole in zip(lanes, shared, strict=True) for each in lane}


def summed(vectors: Sequence[Vector]) -> Tensor:
    first, *others = (each.in_all_rows() for each in dict.fromkeys(joined(vectors).values()))
    return sum(others, first)
