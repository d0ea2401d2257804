"""The work on a chunk of logits in torch's operations, for the CPU. The kernels have the same two functions.

A cross-entropy runs as a readout, whose weighted values add up to each row's loss.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from thunder_lossfuse._chunked.products import pieces
from thunder_lossfuse._chunked.rows import with_vectors
from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.tasks import FIRST_VALUE_COLUMN, ChunkedTask, CrossEntropy, Readout, class_loss_statistics

_TEMPORARIES = 4  # of a piece's size, at any time


def of_chunk(task: ChunkedTask, upstream: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and statistics. Given `upstream`, it writes the gradient to `out`, perhaps in place."""
    if isinstance(task, CrossEntropy):
        weights = _weights(task)
        stats, _ = of_chunk(_as_readout(task, weights), upstream, out)
        return (stats[:, FIRST_VALUE_COLUMN:] * weights).sum(1), torch.cat((stats, weights), 1)
    stats = task.logits.new_empty(len(task.logits), task.columns, dtype=task.dtype)
    for part, piece in _pieces(task):
        torch.cat(formulas.row_stats(piece, _positions(piece)), 1, out=stats[part])
    if upstream is not None:
        of_block(task, stats, upstream, out)
    return stats, stats


def of_block(task: ChunkedTask, stats: Tensor, upstream: Tensor, out: Tensor) -> None:
    """Writes the gradient of some classes' logits to `out`, which may be those, given the whole rows' statistics."""
    if isinstance(task, CrossEntropy):
        stats, weights = stats.tensor_split([-len(class_loss_statistics(task))], 1)
        task = _as_readout(task, weights)
    for part, piece in _pieces(task):
        out[part].copy_(formulas.gradient(piece, _positions(piece), stats[part].split(1, 1), upstream[part, None]))


def _weights(task: CrossEntropy) -> Tensor:
    """Returns the weight of each statistic in each row's loss."""
    ones = task.logits.new_ones(len(task.logits), dtype=task.dtype)
    on_label = task.kept * (ones if task.label_weight is None else task.label_weight)
    return -torch.stack((on_label,) if task.share is None else (on_label, task.share * ones), 1)


def _as_readout(task: CrossEntropy, weights: Tensor) -> Readout:
    labels = weights.new_full(weights.shape[:1], -1, dtype=torch.int64) if task.label is None else task.label
    readout = Readout(task.logits, class_loss_statistics(task), task.dtype, task.scaling)
    return replace(readout, labels=(labels,), class_weights=task.class_weights, weights=weights.unbind(1))


def _pieces(task: Readout) -> Iterator[tuple[slice, Readout]]:
    rows, classes = task.logits.shape
    for part in pieces(rows, _TEMPORARIES * classes, rows * classes):
        teacher = None if task.teacher is None else task.teacher[part]
        yield part, replace(with_vectors(task, lambda values: values[part]), logits=task.logits[part], teacher=teacher)  # noqa: B023


def _positions(task: Readout) -> Tensor:
    return torch.arange(task.logits.shape[1], device=task.logits.device)
