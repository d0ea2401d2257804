"""A head's softmax inside its GEMM. This file imports without Triton.

The GEMM keeps e = exp(z - shift) of each class but the label, whose own logit is the shift. With a factor for each row,
e is the logits' gradient, so the other two GEMMs can read it as it is.
"""

from typing import Any, NamedTuple

from torch import Tensor

TILE_ROWS, TILE_CLASSES = 128, 128
BIAS_COLUMNS = 8  # of the matrix of ones whose GEMM sums the bias's gradient: the fewest with which cuBLAS is quick
LARGEST_CAP = 128.0  # the kernels' tanh errs by about 2^-23 of the cap, however small the logit
MOST_SMOOTHING = 0.2  # beyond it, the target cancels so much of a flat softmax that the rounding of e shows
UNIFORM_ROWS = 2  # that smoothing adds to a chunk
# One kernel gives both gradients of an adapter. Each program takes this many classes, and leaves a part of a sum. Above
# this rank, writing and reading the parts takes longer than a second read of the chunk.
ADAPTER_CLASSES, HIGHEST_RANK_IN_ONE_READ = 256, 32

# The columns of a row's statistics: the logit at the label, the shift before and after an overflow has raised it,
# the sum of e without the label and with it, and under smoothing the mean logit.
LOGIT, FIRST_SHIFT, SHIFT, REST, TOTAL, MEAN, STATISTICS = range(7)
# The columns of a row's coefficients. Its gradient is FACTOR·e + REMAINDER·onehot + UNIFORM. The weight's and the
# bias's GEMMs leave out LONE·onehot.
FACTOR, REMAINDER, LONE, UNIFORM, COEFFICIENTS = range(5)


class Extras(NamedTuple):
    """What the GEMM can keep for each tile and row beside the sum of e: flags that ask for them, or the tensors."""

    moments: Any = None  # Σ e·(z - shift)
    logit_sums: Any = None
    best: Any = None  # the largest logit in bf16, as an ordered integer; its low bits count its column from the last


class Smoothing(NamedTuple):
    """All None for a loss without it."""

    amount: float | None = None
    mean_weight: Tensor | None = None  # over the classes, in fp32
    mean_bias: Tensor | None = None
