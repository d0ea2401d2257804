"""What the head's kernels have in common. An argument that is None is compiled out."""

import math

import triton
import triton.language as tl

from thunder_lossfuse._core.tasks import Scaling
from thunder_lossfuse._kernels import head

LOGIT, FIRST_SHIFT, SHIFT, REST, TOTAL, MEAN, STATISTICS = map(
    tl.constexpr, (head.LOGIT, head.FIRST_SHIFT, head.SHIFT, head.REST, head.TOTAL, head.MEAN, head.STATISTICS)
)
FACTOR, REMAINDER, LONE, UNIFORM, COEFFICIENTS = map(
    tl.constexpr, (head.FACTOR, head.REMAINDER, head.LONE, head.UNIFORM, head.COEFFICIENTS)
)
_TWICE_LOG2_E = tl.constexpr(2 / math.log(2))


def scaling_of(scaling: Scaling) -> tuple[float | None, float | None]:
    """Returns a kernel's `scale` and `cap`."""
    return None if scaling.scale == 1 else float(scaling.scale), None if scaling.cap is None else float(scaling.cap)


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
