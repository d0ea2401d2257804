"""What the head's kernels have in common."""

import math

import triton
import triton.language as tl

from thunder_lossfuse._planner.hardware import FP8_ROW_STATS, HEAD_ROW_STATS, PICK_SLOTS

# The columns of a row's statistics: the logit at the label, the shift before and after an overflow has raised it,
# the sum of e without the label and with it, and under smoothing the mean logit.
LOGIT, FIRST_SHIFT, SHIFT, SUM_OTHERS, SUM_EXP, MEAN, ROW_STATS = map(tl.constexpr, range(HEAD_ROW_STATS + 1))
CAPPED = MEAN  # under a cap, which rules smoothing out: the label's logit before its offset
# The columns of a row's coefficients. Its gradient is FACTOR·e + REMAINDER·onehot + UNIFORM. The weight's and the
# bias's GEMMs leave out UNIQUE_LABEL_GRAD·onehot.
FACTOR, REMAINDER, UNIQUE_LABEL_GRAD, UNIFORM, COEFFICIENTS = map(tl.constexpr, range(5))
# The columns of a row's picks, for a tail in 8 bits: the logit that its scale refers to, and for each slot a class, its
# value before the row's factor, and its gradient. The forward pass leaves those before the gradients for the backward.
SLOTS = tl.constexpr(PICK_SLOTS)
REFERENCE, CLASSES, VALUES = map(tl.constexpr, (0, 1, 1 + PICK_SLOTS))
GRADS, PICKS = (tl.constexpr(FP8_ROW_STATS - HEAD_ROW_STATS + more) for more in (0, PICK_SLOTS))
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
