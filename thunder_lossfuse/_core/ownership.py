"""Who holds the gradients that a forward pass has prepared. It decides time and memory, and at most a rounding.

This is global for two reasons. A trace, a checkpoint and a saved-tensor hook carry nothing but tensors from a forward
pass to its backward pass, so a receipt is found by the storage of one of them. And of the losses that share a weight,
only one at a time may prepare or keep its exponentials, or a loop of them would hold as much for each.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

from thunder_lossfuse._core.split import Split


@dataclass
class Receipt:
    """Under torch.compile it holds no tensor, which its CUDA graphs would take for a leak."""

    is_prepared: bool = False  # and not handed to the caller yet
    grad_buffer_key: Hashable = None  # the same for the losses that must not prepare at once
    is_read_only: bool = False  # a CUDA graph writes the gradients again at each replay
    is_irreplaceable: bool = False  # the operands may change, so a second backward pass could not make them again
    valid_count: int | None = None  # of the rows, which spares the backward pass a host sync
    row_stats: int = 0  # so many of the saved tensor's columns hold them, which spares the backward pass a GEMM
    kept: Any = None  # exponentials, which spare it another

    @property
    def is_holder(self) -> bool:
        return self.is_prepared or self.kept is not None

    def take(self) -> bool:
        """Whether the caller may overwrite the gradients and hand them out. It is true at most once."""
        was_prepared, self.is_prepared = self.is_prepared, False
        return was_prepared


_receipts: weakref.WeakKeyDictionary[UntypedStorage, Receipt] = weakref.WeakKeyDictionary()
_holders: weakref.WeakValueDictionary[Hashable, Receipt] = weakref.WeakValueDictionary()
# The ranks of a split head must all prepare or all wait, whichever of them still holds an earlier loss.
_until_backward: dict[Split, Receipt] = {}


def is_free(grad_buffer_key: Hashable) -> bool:
    holder = _holders.get(grad_buffer_key)
    return holder is None or not holder.is_holder


def attach(receipt: Receipt, saved: Tensor) -> None:
    _receipts[saved.untyped_storage()] = receipt
    if receipt.is_holder and receipt.grad_buffer_key is not None:
        _holders[receipt.grad_buffer_key] = receipt
        if type(receipt.grad_buffer_key) is Split:
            _until_backward[receipt.grad_buffer_key] = receipt


def release(split: Split) -> None:
    """Any backward pass of a split head lets its next loss prepare."""
    _holders.pop(split, None)
    _until_backward.pop(split, None)


def receipt_of(saved: Tensor) -> Receipt:
    """An empty one if a hook has copied the tensor. The backward pass then computes everything again."""
    return _receipts.get(saved.untyped_storage()) or Receipt()
