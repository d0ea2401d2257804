"""Gradients that a forward kernel writes while the row is in the cache, for the upstream value that it expects.

The backward kernel compares, and writes the gradient again if the value differs. So a forecast affects only the time.
"""

import weakref

import torch
import triton

from thunder_lossfuse._kernels import is_captured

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


def claim(gradient: torch.Tensor, dim: int) -> torch.Tensor | None:
    """The forecast, if this is a reserved buffer and the first claim of it. After that it is the caller's tensor."""
    key = _key(gradient, dim)
    waiting = _waiting.get(key)
    is_reserved = waiting and waiting() is gradient.untyped_storage()
    if is_reserved and _waiting.pop(key, None) is waiting and not is_captured(key[0]):
        return _forecasts[key]
    return None
