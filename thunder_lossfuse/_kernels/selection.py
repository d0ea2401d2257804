"""Lists and counts the rows that take part, and finds the range of their labels, in one launch."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels import direct

_BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["ignore_index", "rows"], do_not_specialize_on_alignment=["mask", "labels"])
def select_rows(
    mask: tl.tensor,
    labels: tl.tensor,
    ignore_index: tl.int64,
    index: tl.tensor,
    own_labels: tl.tensor,
    summary: tl.tensor,
    rows: tl.int64,
) -> None:
    """One program takes all rows, since a row's place depends on those before it."""
    count = tl.zeros((), tl.int64)
    lowest, highest = count, count
    for start in range(0, rows, _BLOCK):
        row = start + tl.arange(0, _BLOCK).to(tl.int64)
        exists = row < rows
        if labels is not None:
            label = tl.load(labels + row, exists, 0)
        is_kept = exists & (label != ignore_index if mask is None else tl.load(mask + row, exists, 0) != 0)
        ones = is_kept.to(tl.int32)
        kept_so_far = count + tl.cumsum(ones, 0)
        place = tl.where(is_kept, kept_so_far - 1, rows - 1 - (row - kept_so_far))
        tl.store(index + place, row, exists)
        count += tl.sum(ones, 0)
        if labels is not None:
            tl.store(own_labels + place, label, exists)
            label = tl.where(is_kept, label, 0)
            lowest, highest = tl.minimum(lowest, tl.min(label, 0)), tl.maximum(highest, tl.max(label, 0))
    tl.store(summary, count)
    tl.store(summary + 1, lowest)
    tl.store(summary + 2, highest)


_launch = direct.launcher(select_rows, num_warps=16)


def select(mask: Any, labels: Any, ignore_index: int | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """Takes a contiguous mask, labels or both. Without a mask, it keeps the rows whose label is not `ignore_index`.

    Returns all rows with the kept ones first, their labels, and a summary: the count of the kept rows, and the lowest
    and the highest of their labels and 0. So even a stale count names only rows that exist.
    """
    like = labels if mask is None else mask
    rows, new = like.numel(), partial(like.new_empty, dtype=torch.int64)
    found = new(rows), None if labels is None else new(rows), new(3)
    _launch(1, like.get_device(), mask, labels, ignore_index or 0, *found, rows)
    return found
