"""The means. Kernels divide each row's loss and gradient, and torch adds the rows up, in a fixed order."""

import torch
import triton
import triton.language as tl

from thunder_lossfuse._kernels.logits import number
from thunder_lossfuse._tasks import CrossEntropy, Divergence


def divisors(task: CrossEntropy | Divergence) -> tuple[torch.Tensor | None, float | None]:
    """A job's `divisor` and `host_divisor`."""
    if isinstance(task.divisor, torch.Tensor) or task.divisor is None:
        return task.divisor, None
    return None, float(task.divisor)


@triton.jit
def divided(job: tl.tuple, values: tl.tensor) -> tl.tensor:
    if job.divisor is not None:
        values /= tl.load(job.divisor)
    if job.host_divisor is not None:
        values /= number(job.host_divisor, values)
    return values


def reduced(task: CrossEntropy | Divergence, losses: torch.Tensor) -> torch.Tensor:
    if not task.sums:
        return losses
    total = losses.sum()
    if task.divisor is not None and not losses.numel():
        total = total / task.divisor
    return total if total.dtype is task.dtype else total.to(task.dtype)
