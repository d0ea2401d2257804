"""One loop over tiles of a head's logits."""

import math
from typing import Literal, NamedTuple

import torch

from thunder_lossfuse._core.query import NO_GRADS, Head
from thunder_lossfuse._planner.hardware import TILE_CLASSES

# Each chunk rounds a half-precision sum, and so does the grad_output. Four roundings err twice as much as one.
MOST_NARROW_CHUNKS = 3
BackendName = Literal["torch", "cublas", "in_gemm", "fp8"]


class Walk(NamedTuple):
    """One loop over tiles of the logits. A chunk is a tile of whole rows, and a block is one of some classes."""

    backend: BackendName
    rows: int  # of a tile, at most
    classes: int
    buffer_rows: int
    grad_dtypes: Head = NO_GRADS  # in which the GEMMs add up each gradient
    from_row_stats: bool = False  # of an earlier walk, so it computes no values
    # After cuBLAS or torch's GEMM:
    inner_rows: int = 0  # for which a teacher's logits, and wide ones, exist at once
    copies_weight: bool = False  # to a padded, contiguous one
    blocks_follow: bool = False  # for the weight's gradient
    block_sum_dtype: torch.dtype | None = None  # of one block of that gradient, which is rounded after its last rows
    # With the softmax inside the GEMM:
    epilogue: tuple[str, ...] = ()  # the statistics that need more than the sum of exponentials
    fuses_adapter: bool = False  # one kernel gives both its gradients
    kept_rows: int = 0  # the first ones, whose exponentials the forward pass keeps as one chunk for the backward pass
    why_no_fp8: str | None = None  # for a query that permits it


def round_up(count: int, step: int = TILE_CLASSES) -> int:
    return -(-count // step) * step


def block_classes(vocab_size: int, most: int) -> int:
    """Returns the size of equal blocks of whole tiles."""
    tiles = math.ceil(vocab_size / TILE_CLASSES)
    return math.ceil(tiles / math.ceil(tiles / max(1, most // TILE_CLASSES))) * TILE_CLASSES


def evenly(count: int, most: int) -> int:
    """Returns the size of equal parts, in whole tiles of a GEMM where that takes no more parts."""
    even = math.ceil(count / math.ceil(count / max(most, 1)))
    return min(round_up(even), count) if round_up(even) <= most else even
