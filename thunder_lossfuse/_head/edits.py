"""Applies a head's edits to a tile of logits in memory, and takes the tile's gradient back through them."""

from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import Edits, Head
from thunder_lossfuse._core.tensors import within
from thunder_lossfuse._head import gemms
from thunder_lossfuse._head.rows import ActiveRows


class TileEditor:
    """Serves one walk. The gradients of the offset and the replacements need tiles of whole rows, in their order."""

    def __init__(self, edits: Edits, head: Head, rows: ActiveRows, wanted: Head) -> None:
        self._edits, self._head, self._rows, self._wanted = edits, head, rows, wanted
        self._grad_offset: Any = 0
        self._grad_replacements = list[Tensor]()
        self._slopes: Tensor | None = None  # these two are the current tile's
        self._columns: Tensor | None = None

    def edit(self, logits: Tensor, part: slice, classes: slice) -> None:
        head, scale = self._head, self._edits.tanh_scale
        if scale:
            logits.mul_(scale).tanh_()
            if any(self._wanted):
                self._slopes = torch.addcmul(logits.new_full((), scale), logits, logits, value=-scale)
            logits += head.offset[classes]
        if head.replaced is not None:
            self._columns = self._rows.matrix(part, head.replaced) - (classes.start or 0)
            if head.replacements is None:
                gemms.put(logits, self._columns, logits.new_full((), self._edits.filler or 0.0))
            else:
                gemms.put(logits, self._columns, self._rows.matrix(part, head.replacements))

    def pass_back(self, grad: Tensor, out: Tensor) -> None:
        """`out` may be narrower, or the same."""
        if self._columns is not None:
            if self._wanted.replacements:
                inside, in_range = within(self._columns, grad.shape[1])
                self._grad_replacements.append(grad.gather(1, inside).where(in_range, 0.0))
            gemms.put(grad, self._columns, grad.new_zeros(()))
        if self._wanted.offset:
            self._grad_offset = grad.sum(0) + self._grad_offset
        if self._slopes is not None:
            torch.mul(grad, self._slopes, out=out)
            self._slopes = None
        elif out is not grad:
            out.copy_(grad)

    def write_grads(self, grads: Head) -> None:
        if grads.offset is not None:
            grads.offset.copy_(self._grad_offset)
        if grads.replacements is not None:
            grads.replacements.copy_(self._rows.scatter(torch.cat(self._grad_replacements), self._head.shape[:-1]))
