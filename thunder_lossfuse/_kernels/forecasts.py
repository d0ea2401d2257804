"""Gradients that a forward kernel writes while the row is in the cache, for the upstream value that it expects.

The backward kernel compares, and writes the gradient again if the value differs. So a forecast affects only the time.
"""

from weakref import WeakValueDictionary

import torch
import triton

_Key = tuple[torch.device, int, torch.dtype, int]

# On the device: the last upstream value, and the forecast. That is NaN, for none, until the value repeats.
_forecasts: dict[_Key, torch.Tensor] = {}
# The buffers that no backward pass has taken yet. One for each key bounds the memory when losses pile up.
_waiting: WeakValueDictionary[_Key, torch.UntypedStorage] = WeakValueDictionary()


def _key(tensor: torch.Tensor, dim: int) -> _Key:
    # With a forecast for each stream, none changes while a kernel reads it.
    device = tensor.device
    stream = 0 if device.index is None else triton.runtime.driver.active.get_current_stream(device.index)
    return device, stream, tensor.dtype, tensor.shape[dim]


def _is_captured(device: torch.device) -> bool:
    """A replayed graph would skip the bookkeeping here."""
    if device.index is None or device.index == torch.cuda.current_device():
        return device.index is not None and torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def reserve(scores: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A buffer for the gradient and the forecast to fill it by, or a placeholder of its shape and None."""
    key = _key(scores, dim)
    if key in _waiting or _is_captured(scores.device):
        return scores.new_empty(()).expand(scores.shape), None
    if key not in _forecasts:
        _forecasts[key] = scores.new_ones(2, dtype=torch.float64)
    gradient = torch.empty_like(scores)
    _waiting[key] = gradient.untyped_storage()
    return gradient, _forecasts[key]


def claim(gradient: torch.Tensor, dim: int) -> torch.Tensor | None:
    """The forecast, if this is a reserved buffer and the first claim of it. After that it is the caller's tensor."""
    key, storage = _key(gradient, dim), gradient.untyped_storage()
    if _waiting.get(key) is storage and _waiting.pop(key, None) is storage and not _is_captured(gradient.device):
        return _forecasts[key]
    return None
