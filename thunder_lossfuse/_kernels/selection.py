"""Lists and counts the rows that take part, and finds the range of their labels, in one launch."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels.launch import kernel

_BLOCK = tl.constexpr(4096)


@kernel(num_warps=16)
def select_rows(
    values: tl.tensor, ignore_index: tl.int64, index: tl.tensor, labels: tl.tensor, summary: tl.tensor, rows: tl.int64
) -> None:
    """One program takes all rows, since a row's place depends on those before it."""
    count = tl.zeros((), tl.int64)
    lowest, highest = count, count
    for start in range(0, rows, _BLOCK):
        row = start + tl.arange(0, _BLOCK).to(tl.int64)
        exists = row < rows
        label = tl.load(values + row, exists, 0)
        is_kept = exists & (label != ignore_index)
        ones = is_kept.to(tl.int32)
        kept_so_far = count + tl.cumsum(ones, 0)
        place = tl.where(is_kept, kept_so_far - 1, rows - 1 - (row - kept_so_far))
        tl.store(index + place, row, exists)
        count += tl.sum(ones, 0)
        if labels is not None:
            tl.store(labels + place, label, exists)
            label = tl.where(is_kept, label, 0)
            lowest, highest = tl.minimum(lowest, tl.min(label, 0)), tl.maximum(highest, tl.max(label, 0))
    tl.store(summary, count)
    tl.store(summary + 1, lowest)
    tl.store(summary + 2, highest)


def select(values: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """Takes contiguous labels, or a mask and no `ignore_index`.

    Returns all rows with the kept ones first, their labels, and a summary: the count of the kept rows, and the lowest
    and the highest of their labels and 0. So even a stale count names only rows that exist.
    """
    rows, new = values.numel(), partial(values.new_empty, dtype=torch.int64)
    found = {"index": new(rows), "labels": None if ignore_index is None else new(rows), "summary": new(3)}
    select_rows(1, values.get_device(), found | {"values": values, "ignore_index": ignore_index or 0, "rows": rows})
    return found["index"], found["labels"], found["summary"]  # type: ignore[return-value]
