"""Moves values between sets of a head's rows. A reader of few rows, as in a loop, pays for those alone.

All rows are flat here.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from thunder_lossfuse._planner.packing import Column, lanes
from thunder_lossfuse._recognition.rows import RowSet


def take(rows: RowSet, values: Tensor) -> Tensor:
    """Picks these rows from values for all rows."""
    if rows.run is None:
        return values.index_select(0, rows.numbers(values.device))
    return values if rows.are_all else values[rows.run]


def in_all_rows(lane: Sequence[Column], filler: int = 0) -> Tensor:
    first, by_start = lane[0], {column.rows.run.start: column for column in lane if column.rows.run}
    end, ordered = 0, []
    while end in by_start:  # the rows of most loops follow each other, and need no index
        ordered.append(column := by_start.pop(end))
        end = column.rows.run.stop
    is_whole = len(ordered) == len(lane) and end == first.rows.total
    values = torch.cat([column.values for column in (ordered if is_whole else lane)]) if lane[1:] else first.values
    if is_whole:
        return values
    index = torch.cat([column.rows.numbers(values.device) for column in lane])
    return values.new_full((first.rows.total, *values.shape[1:]), filler).index_copy_(0, index, values)


def in_rows(rows: RowSet, lane: Sequence[Column], filler: int = 0) -> Tensor:
    own = next((column for column in lane if column.rows is rows or column.rows.key == rows.key), None)
    return own.values if own else take(rows, in_all_rows(lane, filler))


def summed(rows: RowSet, columns: Sequence[Column]) -> Tensor:
    return reduce(torch.add, (in_rows(rows, lane) for lane in lanes(columns)))
