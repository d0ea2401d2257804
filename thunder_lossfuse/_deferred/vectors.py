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
from thunder_lossfuse._recognition.rows import Permuting, Reshaping, RowMap, in_lanes

numbers = itertools.count(1)  # name teachers and vectors in keys, which must not keep them alive


class Rows:
    """Those of a head that are left after some row maps, in their order there."""

    def __init__(self, shape: Shape, row_maps: Sequence[RowMap], device: torch.device) -> None:
        self._shape, self._maps, self._device = tuple(shape), row_maps, device
        self.total = math.prod(shape)
        self.are_all = all(isinstance(each, (Reshaping, Permuting)) for each in row_maps)
        self.are_in_order = all(isinstance(each, Reshaping) for each in row_maps)

    @cached_property
    def index(self) -> Tensor:
        return rows.row_numbers(self._shape, self._maps, self._device)

    def numbers(self) -> Tensor | None:
        return None if self.are_all else rows.row_numbers(self._shape, self._maps)

    def of(self, values: Tensor, copies: bool = False) -> Tensor:
        """Takes and returns flat rows."""
        if self.are_in_order:
            return values.clone() if copies else values
        return values.index_select(0, self.index)


@dataclass(eq=False)
class Vector:
    parts: list[tuple[Rows, Tensor]]  # that have no row in common; their rows are flat
    number: int = field(default_factory=numbers.__next__)

    def in_all_rows(self, filler: int = 0) -> Tensor:
        (first, values), *others = self.parts
        if first.are_in_order:
            return values
        index = torch.cat([each.index for each, _ in self.parts]) if others else first.index
        values = torch.cat([each for _, each in self.parts]) if others else values
        return values.new_full((first.total, *values.shape[1:]), filler).index_copy_(0, index, values)


def joined(vectors: Sequence[Vector]) -> dict[Vector, Vector]:
    """Maps each vector of one part to a vector that it shares with those of other rows."""
    if len(vectors) < 2:
        return {each: each for each in vectors}
    lanes = in_lanes(vectors, vectors[0].parts[0][0].total, lambda each: each.parts[0][0].numbers())
    shared = [lane[0] if len(lane) == 1 else Vector([each.parts[0] for each in lane]) for lane in lanes]
    return {each: whole for lane, whole in zip(lanes, shared, strict=True) for each in lane}


def summed(vectors: Sequence[Vector]) -> Tensor:
    first, *others = (each.in_all_rows() for each in dict.fromkeys(joined(vectors).values()))
    return sum(others, first)
