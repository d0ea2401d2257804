"""Applies the upstream value to a gradient that was computed before it was known."""

import torch
import triton
import triton.language as tl

_BLOCK = 8192
_MOST_PROGRAMS = 4096  # few enough that finding nothing to do takes microseconds


@triton.jit
def rescale_kernel(
    source: tl.tensor, target: tl.tensor, factor: tl.tensor, size: tl.int64, in_place: tl.constexpr, block: tl.constexpr
) -> None:
    value = tl.load(factor)
    start = tl.program_id(0).to(tl.int64) * block
    if in_place:
        start = tl.where(value == 1, size, start)
    while start < size:
        at = tl.multiple_of(start, block) + tl.arange(0, block)
        values = tl.load(source + at, at < size).to(value.dtype)
        tl.store(target + at, tl.where(values == 0, values, values * value), at < size)
        start += tl.num_programs(0) * block


def rescale(source: torch.Tensor, factor: torch.Tensor, target: torch.Tensor) -> None:
    """Both are contiguous, and may be one tensor. Zeros stay zeros, whatever the factor."""
    programs = min(triton.cdiv(source.numel(), _BLOCK), _MOST_PROGRAMS)
    with torch.cuda.device(source.get_device()):
        rescale_kernel[(programs,)](source, target, factor, source.numel(), source is target, _BLOCK, num_warps=8)
