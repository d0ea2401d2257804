"""The rows that take part: those whose label is not ignored, or that have a gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Head, Readout, Shape, compute_dtype
from thunder_lossfuse._kernels import is_captured, readable

_LEAST_WORK_FOR_A_SYNC = 2**32  # N·V·H; three such GEMMs take an H100 about 40 µs
_VECTORS = {CrossEntropy: ("label", "label_weight", "valid"), Readout: ("labels", "weights", "constants", "valid")}
_Task = TypeVar("_Task", bound=ChunkedTask)
_ALL = slice(None)


def cut(values: Any, part: slice) -> Any:
    """Slices the rows, unless it has none or the part is all. A view takes the host almost as long as a launch."""
    is_all = not getattr(values, "ndim", 0) or (not part.start and part.stop >= values.shape[0])
    return values if is_all else values[part]


def with_vectors(task: _Task, change: Callable[[Tensor], Tensor]) -> _Task:
    """Changes each tensor that has a value for each row."""
    given = {name: values for name in _VECTORS[type(task)] if (values := getattr(task, name)) is not None}
    changed = {name: tuple(map(change, each)) if type(each) is tuple else change(each) for name, each in given.items()}
    return replace(task, **changed)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Rows:
    count: int
    # None if all take part. Both tensors may go on past the count.
    index: Tensor | None  # among all rows
    labels: Tensor | None = None  # of a cross-entropy, if the selection has gathered them
    has_ignored: bool = False  # so that the kernels must mask them

    def of(self, values: Tensor, row_dims: int | None = None) -> Tensor:
        """Picks the values of the rows that take part. With more than `row_dims` dimensions, a row has several."""
        if row_dims is not None and values.ndim > row_dims:
            return self.among(values.reshape(-1, values.shape[-1]))
        return self.among(values if values.ndim == 1 else values.reshape(-1))

    def among(self, values: Tensor) -> Tensor:
        """As `of`, from a tensor whose first dimension has all rows."""
        return values.contiguous() if self.index is None else values.index_select(0, self.index[: self.count])

    def spread(self, values: Tensor, shape: Shape) -> Tensor:
        """Undoes `of`, with zeros for the other rows. A row may have several values."""
        if self.index is not None:
            zeros = values.new_zeros(math.prod(shape), *values.shape[1:])
            values = zeros.index_copy_(0, self.index[: self.count], values)
        return values.view((*shape, *values.shape[1:]))

    def are_copied(self, hidden: Tensor) -> bool:
        return self.index is not None or not hidden.is_contiguous()

    def states(self, hidden: Tensor, part: slice, columns: slice = _ALL) -> Tensor:
        """Returns a part of the hidden states as a matrix with contiguous rows. No other row is copied."""
        if hidden.is_contiguous():
            matrix = hidden if hidden.ndim == 2 else hidden.view(-1, hidden.shape[-1])
            matrix = matrix if columns is _ALL else matrix[:, columns]
            return cut(matrix, part) if self.index is None else matrix.index_select(0, cut(self.index, part))
        flat = torch.arange(part.start, part.stop, device=hidden.device) if self.index is None else self.index[part]
        hidden, indices = torch.atleast_2d(hidden)[..., columns], []
        for size in reversed(hidden.shape[:-1]):
            indices.append(flat % size)
            flat = flat // size
        return hidden[tuple(reversed(indices))].contiguous()


def valid_rows(task: ChunkedTask, count: int | None = None) -> Rows:
    """Finds the rows that are not ignored. Without a `count` this syncs the host, and checks the labels."""
    if isinstance(task, Readout):
        return _chosen(task.logits, task.valid, count)
    return _chosen(task.logits, task.valid, count, task.label, task.ignore_index)


def gradient_rows(task: ChunkedTask, count: int | None = None) -> Rows:
    return _chosen(task.logits, _is_weighted(task), count) if isinstance(task, Readout) else valid_rows(task, count)


def valid_mask(task: ChunkedTask) -> Any:
    return task.valid if isinstance(task, Readout) or task.ignore_index is None else task.label != task.ignore_index


def counted(task: _Task, rows: Rows) -> _Task:
    """Gives a cross-entropy the divisor and the mask that these valid rows need."""
    if isinstance(task, Readout) or task.ignore_index is None:
        return task
    if not rows.has_ignored:
        return replace(task, divisor=rows.count) if task.averages else task
    valid = valid_mask(task)
    return replace(task, valid=valid, divisor=valid.sum(dtype=compute_dtype(task.dtype)) if task.averages else None)


def unweighted_rows(task: Readout, weighted: Rows) -> Rows | None:
    """Finds the rows that are not ignored but have no gradient, if there are any."""
    if weighted.index is None:
        return None
    is_idle = ~_is_weighted(task)
    rows = _chosen(task.logits, is_idle if task.valid is None else is_idle & task.valid)
    return rows if rows.count else None


def _is_weighted(task: Readout) -> Tensor:
    masks = ((each != 0).any(-1) if each.ndim == task.logits.hidden.ndim else each != 0 for each in task.weights)
    is_weighted = reduce(torch.logical_or, masks)
    return is_weighted if task.valid is None else is_weighted & task.valid


def is_small(head: Head) -> bool:
    """Whether its GEMMs take less time than the host needs to launch them."""
    return head.hidden.numel() * head.weight.shape[0] < _LEAST_WORK_FOR_A_SYNC


def _chosen(
    head: Head, mask: Tensor | None, count: int | None = None, labels: Any = None, ignore_index: int | None = None
) -> Rows:
    """A CUDA graph allows no sync, and a small GEMM is not worth one, so there all rows take part."""
    total = math.prod(head.hidden.shape[:-1])
    if mask is None and ignore_index is None:
        return Rows(total, None)
    if (head.uses_kernels and is_small(head)) or is_captured(head.hidden.get_device()):
        return Rows(total, None, has_ignored=True)
    if total in (0, count):
        return Rows(total, None)
    # All is enqueued before the sync, after which the GPU waits for the host.
    select = _kernels.module("selection").select if head.uses_kernels else _selected_in_torch
    index, own_labels, summary = select(readable(mask), readable(labels), ignore_index)
    if count is None:
        count, *extremes = summary.tolist()
        for label in extremes:
            if not 0 <= label < head.weight.shape[0]:
                raise IndexError(f"Target {label} is out of bounds.")
    return Rows(count, None) if count == total else Rows(count, index, own_labels)


def _selected_in_torch(mask: Any, labels: Any, ignore_index: int | None) -> tuple[Tensor, None, Tensor]:
    mask = (labels != ignore_index if mask is None else mask).reshape(-1).bool()
    extremes = () if labels is None else (labels.reshape(-1) * mask).aminmax()
    return torch.nonzero_static(mask, size=len(mask)).view(-1), None, torch.stack((mask.sum(), *extremes))
