"""Lists and counts the rows that take part, and finds the range of their labels, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels import direct

_BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["mask", "labels"])
def select_rows(mask: tl.tensor, labels: tl.tensor, index: tl.tensor, summary: tl.tensor, rows: tl.int64) -> None:
    """One program takes all rows, since a row's place depends on those before it."""
    count = tl.zeros((), tl.int64)
    lowest, highest = count, count
    for start in range(0, rows, _BLOCK):
        row = start + tl.arange(0, _BLOCK).to(tl.int64)
        is_kept = tl.load(mask + row, row < rows, 0) != 0
        ones = is_kept.to(tl.int32)
        tl.store(index + count + (tl.cumsum(ones, 0) - 1), row, is_kept)
        count += tl.sum(ones, 0)
        if labels is not None:
            label = tl.where(is_kept, tl.load(labels + row, row < rows, 0), 0)
            lowest, highest = tl.minimum(lowest, tl.min(label, 0)), tl.maximum(highest, tl.max(label, 0))
    tl.store(summary, count)
    tl.store(summary + 1, lowest)
    tl.store(summary + 2, highest)


_launch = direct.launcher(select_rows, num_warps=16)


def select(mask: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    """Takes contiguous tensors. Returns room for all rows with those of the mask first, and a summary.

    That is their count, and the lowest and the highest of their labels and 0.
    """
    rows = mask.numel()
    index, summary = mask.new_empty(rows, dtype=torch.int64), mask.new_empty(3, dtype=torch.int64)
    _launch(1, mask.get_device(), mask, labels, index, summary, rows)
    return index, summary
