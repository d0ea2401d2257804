"""The rows that take part: those whose label is not ignored, or that have a gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import Readout
from thunder_lossfuse._core.tensors import Shape
from thunder_lossfuse._head import gemms, ranks
from thunder_lossfuse._kernels import is_captured, readable
from thunder_lossfuse._planner.plan import Plan

ALL = slice(None)
_TEMPORARIES = 4  # of a piece's size, that torch's operations hold at any time


def cut(values: Any, part: slice) -> Any:
    """Slices the rows of a tensor that has any. A view takes the host almost as long as a launch."""
    return values if part is ALL or not getattr(values, "ndim", 0) else values[part]


def pieces_of(readout: Readout) -> Iterator[tuple[slice, Readout, Tensor]]:
    """Cuts flat rows of logits for torch's operations. Each piece comes with the numbers of the classes."""
    (rows, classes), logits = readout.logits.shape, readout.logits
    positions = torch.arange(classes, device=logits.device)
    for part in gemms.pieces(rows, _TEMPORARIES * classes, rows * classes):
        piece = readout.map_vectors(itemgetter(part), logits=logits[part], teacher=cut(readout.teacher, part))
        yield part, piece, positions


@dataclass(frozen=True)
class ActiveRows:
    count: int
    index: Tensor | None = None  # among all rows, unless all take part; it may go on past the count
    labels: Tensor | None = None  # of a cross-entropy, if the selection has gathered them
    has_ignored: bool = False  # they were not counted, so the kernels must mask them

    def gather(self, row_dims: int, values: Tensor) -> Tensor:
        """Returns the values of the rows that take part, which have one dimension in place of `row_dims`."""
        flat = values if row_dims == 1 else values.reshape(-1, *values.shape[row_dims:])
        return flat.contiguous() if self.index is None else flat.index_select(0, self.index[: self.count])

    def scatter(self, values: Tensor, shape: Shape) -> Tensor:
        """Undoes `gather`, with zeros for the other rows."""
        if self.index is not None:
            zeros = values.new_zeros(math.prod(shape), *values.shape[1:])
            values = zeros.index_copy_(0, self.index[: self.count], values)
        return values.view((*shape, *values.shape[1:]))

    def compact(self, readout: Readout) -> Readout:
        """Gathers the readout's vectors. Its heads stay as they are."""
        row_dims = readout.logits.hidden.ndim - 1
        if self.labels is not None and not readout.weights:
            return readout._replace(labels=(self.labels[: self.count],))
        if self.index is None and row_dims == 1 and readout.query.loss:
            return readout
        readout = readout if self.has_ignored else readout._replace(valid=None)
        return readout.map_vectors(partial(self.gather, row_dims))

    def matrix(self, part: slice, states: Tensor) -> Tensor:
        """Returns some rows of the hidden states or of given logits, contiguous. No other row is copied."""
        if self.index is None and states.is_contiguous():
            matrix = states if states.ndim == 2 else states.view(-1, states.shape[-1])
            return matrix if part is ALL else matrix[part]
        index = torch.arange(self.count, device=states.device) if self.index is None else self.index[: self.count]
        if states.is_contiguous():
            return states.view(-1, states.shape[-1]).index_select(0, index[part])
        states, flat, indices = torch.atleast_2d(states), index[part], []
        for size in reversed(states.shape[:-1]):
            indices.append(flat % size)
            flat = flat // size
        return states[tuple(reversed(indices))].contiguous()


def is_weighted(readout: Readout) -> Tensor:
    row_dims = readout.logits.hidden.ndim - 1
    masks = ((weights != 0).any(-1) if weights.ndim > row_dims else weights != 0 for weights in readout.weights)
    mask = reduce(torch.logical_or, masks)
    return mask if readout.valid is None else mask & readout.valid


def select(readout: Readout, plan: Plan, mask: Tensor | None, count: int | None = None) -> ActiveRows:
    """Finds the rows of the mask, or else those that a loss does not ignore.

    Without a `count` this syncs the host, and checks a loss's labels. A CUDA graph allows no sync, and a small head is
    not worth one, so there all rows take part.
    """
    loss, total, split = readout.query.loss, plan.shape.rows, readout.query.split
    if split and count is None and not ranks.compares_on_device(split, readout.logits.hidden.device):
        ranks.compare(split, readout, mask)
    if mask is None and loss is None:
        return ActiveRows(total)
    if plan.is_small or is_captured(readout.logits.hidden.get_device()):
        return ActiveRows(total, has_ignored=True)
    if total in (0, count):
        return ActiveRows(total)
    # All is enqueued before the sync, after which the GPU waits for the host.
    find = _kernels.module("selection").select if plan.has_kernels else _select_in_torch
    index, labels, summary = find(readable(readout.labels[0] if loss else mask), loss.ignore_index if loss else None)
    if count is None:
        count, *extremes = summary.tolist()
        for label in extremes:
            if not 0 <= label < (split.classes if split else plan.shape.vocab_size):
                raise IndexError(f"Target {label} is out of bounds.")
    return ActiveRows(count) if count == total else ActiveRows(count, index, labels)


def _select_in_torch(values: Tensor, ignore_index: int | None) -> tuple[Tensor, None, Tensor]:
    mask = (values if ignore_index is None else values != ignore_index).reshape(-1)
    extremes = () if ignore_index is None else (values.reshape(-1) * mask).aminmax()
    return torch.nonzero_static(mask, size=len(mask)).view(-1), None, torch.stack((mask.sum(), *extremes))
