"""The rows that take part: those whose label is not ignored."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thunder_lossfuse._kernels import is_captured
from thunder_lossfuse._tasks import CrossEntropy, Shape

_LEAST_WORK_FOR_A_SYNC = 2**32  # N·V·H; three such GEMMs take an H100 about 40 µs


@dataclass(frozen=True)
class Rows:
    count: int
    index: Tensor | None  # among all rows; None if all take part
    has_ignored: bool = False  # so that the kernels must mask them

    def of(self, values: Tensor) -> Tensor:
        """From a value for each row, in the labels' shape, to one for each row that takes part."""
        flat = values.reshape(-1)
        return flat.contiguous() if self.index is None else flat.index_select(0, self.index)

    def spread(self, values: Tensor, shape: Shape) -> Tensor:
        """The reverse, with zeros for the other rows."""
        if self.index is not None:
            values = values.new_zeros(math.prod(shape)).index_copy_(0, self.index, values)
        return values.view(shape)

    def are_copied(self, hidden: Tensor) -> bool:
        return self.index is not None or not hidden.is_contiguous()

    def states(self, hidden: Tensor, part: slice) -> Tensor:
        """A part of the hidden states, as a contiguous matrix. No other row is copied."""
        if hidden.is_contiguous():
            matrix = hidden.view(-1, hidden.shape[-1])
            return matrix[part] if self.index is None else matrix.index_select(0, self.index[part])
        flat = torch.arange(part.start, part.stop, device=hidden.device) if self.index is None else self.index[part]
        hidden, indices = torch.atleast_2d(hidden), []
        for size in reversed(hidden.shape[:-1]):
            indices.append(flat % size)
            flat = flat // size
        return hidden[tuple(reversed(indices))].contiguous()


def live_rows(task: CrossEntropy, count: int | None = None) -> Rows:
    """Unless their `count` is known, this takes the one host sync, which also checks the labels.

    A CUDA graph allows no sync, and a small GEMM is not worth one, so there all rows take part.
    """
    assert task.label is not None and task.live is not None
    total = task.label.numel()
    is_small = task.scores.uses_kernels and total * task.scores.weight.numel() < _LEAST_WORK_FOR_A_SYNC
    if is_small or is_captured(task.label.get_device()):
        return Rows(total, None, has_ignored=True)
    if total in (0, count):
        return Rows(total, None)
    live = task.live.reshape(-1).bool()
    # All is enqueued before the sync, after which the GPU waits for the host.
    index = torch.nonzero_static(live, size=total).view(-1)
    if count is None:
        count, *extremes = torch.stack((live.sum(), *(task.label.reshape(-1) * live).aminmax())).tolist()
        for label in extremes:
            if not 0 <= label < task.scores.shape[-1]:
                raise IndexError(f"Target {label} is out of bounds.")
    return Rows(count, None if count == total else index[:count])
