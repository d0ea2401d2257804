"""Copies of a weight, for logits that are computed after the weight may have changed.

Nothing announces every write: one through `.data` moves no version counter, and runs no hook.
"""

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_latest: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def snapshot(weight: Tensor, cast: Tensor | None = None) -> Tensor:
    """Returns the weight's values, or those of its `cast`, in a tensor that nothing will write to.

    Calls share a snapshot while the weight has its bits. Comparing them syncs the host, but only if one is still held.
    """
    is_copy = cast is not None and cast.dtype is not weight.dtype
    values = (weight if cast is None else cast).detach()
    stream = torch.accelerator.current_stream(weight.device) if weight.is_cuda else None
    key = weight.data_ptr(), weight.shape, weight.stride(), values.dtype, stream
    if (earlier := _latest.get(key)) is not None and _have_same_bits(earlier, values):
        return earlier
    # A later call that trains may share it, and could not save a tensor of inference mode.
    with torch.inference_mode(False):
        _latest[key] = values = values if is_copy and not values.is_inference() else values.clone()
    return values


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compares them as integers, among which NaN equals itself."""
    if first.data_ptr() == second.data_ptr():
        return True
    integers = _INTEGERS[first.itemsize]
    return first.view(integers).equal(second.resolve_neg().view(integers))
