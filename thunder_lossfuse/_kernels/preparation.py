"""Gradients that a forward kernel writes while the row is in the cache, for an expected grad_output.

The backward kernel compares, and writes the gradient again if the real one differs. So only the time is at stake.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
import triton
import triton.language as tl

from thunder_lossfuse._core import ownership
from thunder_lossfuse._kernels import is_captured
from thunder_lossfuse._kernels.launch import kernel
from thunder_lossfuse._kernels.layout import Grid
from thunder_lossfuse._planner.predictor import Predictor

_BLOCK = tl.constexpr(8192)
_MOST_PROGRAMS = 4096  # few enough that finding nothing to do takes microseconds
_PAIRS = "source", "target", "size", "source2", "target2", "size2"
_Key = tuple[int, int, torch.dtype, int]

_predictors: dict[_Key, Predictor] = defaultdict(Predictor)


def _key(tensor: torch.Tensor, dim: int) -> _Key:
    # Each stream has its own expected value, so none changes while a kernel reads it.
    device = tensor.get_device()
    stream = 0 if device < 0 else triton.runtime.driver.active.get_current_stream(device)
    return device, stream, tensor.dtype, tensor.shape[dim]


def reserve(logits: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns a buffer for the gradient and the grad_output to expect, or else a placeholder and None."""
    key = _key(logits, dim)
    if not ownership.is_free(key) or is_captured(key[0]):  # a replayed graph would skip the bookkeeping here
        return logits.new_empty(()).expand(logits.shape), None
    gradient = torch.empty_like(logits)
    ownership.attach(ownership.Receipt(is_prepared=True, grad_buffer_key=key), gradient)
    return gradient, _predictors[key].expected_on_device(logits)


def claim(gradient: torch.Tensor | None, dim: int) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """Returns what `reserve` did, if this is the first claim of its buffer. After that the buffer is the caller's."""
    if gradient is None:
        return None, None
    key, receipt = _key(gradient, dim), ownership.receipt_of(gradient)
    if receipt.grad_buffer_key == key and receipt.take() and not is_captured(key[0]):
        # `data` has a version counter of its own, so the caller may change the gradient and still run backward again.
        return gradient.data, _predictors[key].expected_on_device(gradient)
    return None, None


@triton.jit
def write_unless_prepared(write: tl.constexpr, grid: Grid, job: tl.tuple, prepared_for: tl.tensor) -> None:
    """Calls `write(grid, job)` for all rows, unless the grad_output is the one at `prepared_for`."""
    if job.expected_grad is None:
        write(grid, job)
    else:
        grad_output = tl.load(job.grad_output).to(grid.dtype)
        if tl.program_id(0) == 0:
            seen, last = grad_output.to(tl.float64), tl.load(job.expected_grad)
            tl.debug_barrier()
            tl.store(job.expected_grad, seen)
            tl.store(job.expected_grad + 1, tl.where(seen == last, seen, float("nan")))
        # From the last rows, which the forward kernel has left in the cache.
        program = tl.where(grad_output == tl.load(prepared_for), -1, grid.programs - 1 - tl.program_id(0))
        while program >= 0:
            write(Grid(program - tl.program_id(0), *grid[1:]), job)
            tl.debug_barrier()  # warps that drift to different rows waste bandwidth
            program -= tl.num_programs(0)


@triton.jit
def _rescale(source: tl.tensor, target: tl.tensor, size: tl.int64, factor: tl.tensor) -> None:
    """Without a `target` it works in place, and so has nothing to do for a factor of 1."""
    start = tl.program_id(0).to(tl.int64) * _BLOCK
    if target is None:
        start = tl.where(factor == 1, size, start)
    while start < size:
        at = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
        values = tl.load(source + at, at < size).to(factor.dtype)
        tl.store((source if target is None else target) + at, tl.where(values == 0, values, values * factor), at < size)
        start += tl.num_programs(0) * _BLOCK


@kernel(aligned=_PAIRS, num_warps=8)
def rescale_kernel(
    factor: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    size: tl.int64,
    source2: tl.tensor,
    target2: tl.tensor,
    size2: tl.int64,
) -> None:
    _rescale(source, target, size, tl.load(factor))
    if source2 is not None:
        _rescale(source2, target2, size2, tl.load(factor))


def rescale(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], factor: torch.Tensor) -> None:
    """Multiplies prepared gradients into their targets, two in a launch. It keeps their zeros. All are contiguous."""
    for first in range(0, len(pairs), 2):
        given = [
            (source, None if target is source else target, source.numel())
            for source, target in pairs[first : first + 2]
        ]
        programs = min(-(-max(given[0][2], given[-1][2]) // _BLOCK.value), _MOST_PROGRAMS)
        rescale_kernel(programs, factor.get_device(), dict(zip(_PAIRS, chain(*given), strict=False), factor=factor))
