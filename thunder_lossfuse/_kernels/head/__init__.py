"""A head's softmax inside its GEMM. This file imports without Triton.

The GEMM keeps e = exp(z - shift) of each class but the label, whose own logit is the shift. With a factor for each row,
e is the logits' gradient, so the other two GEMMs can read it as it is.
"""

TILE_ROWS, TILE_CLASSES = 128, 256
BIAS_COLUMNS = 8  # of the matrix of ones whose GEMM sums the bias's gradient: the fewest with which cuBLAS is quick
LARGEST_CAP = 128.0  # the kernels' tanh errs by about 2^-23 of the cap, however small the logit

# The columns of a row's statistics: the logit at the label, the shift before and after an overflow has raised it,
# and the sum of e without the label and with it.
LOGIT, FIRST_SHIFT, SHIFT, REST, TOTAL, STATISTICS = range(6)
# The columns of a row's coefficients. Its gradient is FACTOR·e + REMAINDER·onehot. The weight's and the bias's GEMMs
# leave out LONE·onehot.
FACTOR, REMAINDER, LONE, COEFFICIENTS = range(4)
