"""What the head's kernels have in common."""

import math

import triton
import triton.language as tl

from thunder_lossfuse._planner.hardware import HEAD_ROW_STATS

# The columns of a row's statistics: the logit at the label, the shift before and after an overflow has raised it,
# the sum of e without the label and with it, and under smoothing the mean logit.
LOGIT, FIRST_SHIFT, SHIFT, SUM_OTHERS, SUM_EXP, MEAN, ROW_STATS = map(tl.constexpr, range(HEAD_ROW_STATS + 1))
# The columns of a row's coefficients. Its gradient is FACTOR·e + REMAINDER·onehot + UNIFORM. The weight's and the
# bias's GEMMs leave out UNIQUE_LABEL_GRAD·onehot.
FACTOR, REMAINDER, UNIQUE_LABEL_GRAD, UNIFORM, COEFFICIENTS = map(tl.constexpr, range(5))
_TWICE_LOG2_E = tl.constexpr(2 / math.log(2))


@triton.jit
def scaled(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    if cap is not None:
        # On Triton 3.6, libdevice's tanh branches for each logit. A division takes thrice the instructions of the root.
        divisor = tl.exp2(logits * (_TWICE_LOG2_E if scale is None else scale * _TWICE_LOG2_E)) + 1
        logits = tl.fma(tl.rsqrt(divisor * divisor), -2 * cap, cap)
    elif scale is not None:
        logits *= scale
    return logits


@triton.jit
def slope(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Of the tanh under capped logits. The scale and the cap go into each row's factor instead."""
    return (cap - logits) * (cap + logits) * (1 / (cap * cap))
