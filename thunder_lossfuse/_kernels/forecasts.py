"""Gradients that a forward kernel writes while the row is in the cache, for the upstream value that it expects.

The backward kernel compares, and writes the gradient again if the value differs. So a forecast affects only the time.
"""

import weakref

import torch
import triton
import triton.language as tl

from thunder_lossfuse._kernels import is_captured
from thunder_lossfuse._kernels.layout import Grid

_Key = tuple[int, int, torch.dtype, int]

# On the device: the last upstream value, and the forecast. That is NaN, for none, until the value repeats.
_forecasts: dict[_Key, torch.Tensor] = {}
# The buffers that no backward pass has taken yet. One for each key bounds the memory when losses pile up.
_waiting: dict[_Key, weakref.ref[torch.UntypedStorage]] = {}


def _key(tensor: torch.Tensor, dim: int) -> _Key:
    # With a forecast for each stream, none changes while a kernel reads it.
    device = tensor.get_device()
    stream = 0 if device < 0 else triton.runtime.driver.active.get_current_stream(device)
    return device, stream, tensor.dtype, tensor.shape[dim]


def reserve(scores: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A buffer for the gradient and the forecast to fill it by, or a placeholder of its shape and None."""
    key = _key(scores, dim)
    waiting = _waiting.get(key)
    # A replayed graph would skip the bookkeeping here.
    if (waiting and waiting() is not None) or is_captured(key[0]):
        return scores.new_empty(()).expand(scores.shape), None
    if key not in _forecasts:
        _forecasts[key] = scores.new_ones(2, dtype=torch.float64)
    gradient = torch.empty_like(scores)
    _waiting[key] = weakref.ref(gradient.untyped_storage())
    return gradient, _forecasts[key]


def claim(gradient: torch.Tensor | None, dim: int) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """The buffer and its forecast, if it is reserved and this is the first claim. After that it is the caller's."""
    if gradient is None:
        return None, None
    key = _key(gradient, dim)
    waiting = _waiting.get(key)
    is_reserved = waiting and waiting() is gradient.untyped_storage()
    if is_reserved and _waiting.pop(key, None) is waiting and not is_captured(key[0]):
        # `data` has a version counter of its own, so the caller may change the gradient and still run backward again.
        return gradient.data, _forecasts[key]
    return None, None


@triton.jit
def write_unless_prepared(write: tl.constexpr, grid: Grid, job: tl.tuple, prepared_for: tl.tensor) -> None:
    """A backward kernel: `write(grid, job)` for all rows, unless the upstream value is the one at `prepared_for`."""
    if job.forecast is None:
        write(grid, job)
    else:
        upstream = tl.load(job.upstream).to(grid.dtype)
        if tl.program_id(0) == 0:
            seen, last = upstream.to(tl.float64), tl.load(job.forecast)
            tl.debug_barrier()
            tl.store(job.forecast, seen)
            tl.store(job.forecast + 1, tl.where(seen == last, seen, float("nan")))
        # From the last rows, which the forward kernel has left in the cache.
        program = tl.where(upstream == tl.load(prepared_for), -1, grid.programs - 1 - tl.program_id(0))
        while program >= 0:
            write(Grid(program - tl.program_id(0), *grid[1:]), job)
            tl.debug_barrier()  # warps that drift to different rows waste bandwidth
            program -= tl.num_programs(0)
