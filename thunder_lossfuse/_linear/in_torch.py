"""The work on a chunk of logits in torch's operations, for the CPU. The kernels have the same two functions.

A cross-entropy runs as a readout, whose weighted values add up to each row's loss.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from thunder_lossfuse import _formulas
from thunder_lossfuse._linear.pieces import pieces
from thunder_lossfuse._linear.rows import with_vectors
from thunder_lossfuse._tasks import FIRST_VALUE_COLUMN, ChunkedTask, CrossEntropy, Readout, class_loss_readers

_TEMPORARIES = 4  # of a piece's size, at any time


def of_chunk(task: ChunkedTask, upstream: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss and statistics. Given each row's `upstream`, it overwrites the scores with their gradient."""
    if isinstance(task, CrossEntropy):
        weights = _weights(task)
        stats, _ = of_chunk(_as_readout(task, weights), upstream)
        return (stats[:, FIRST_VALUE_COLUMN:] * weights).sum(1), torch.cat((stats, weights), 1)
    stats = task.scores.new_empty(len(task.scores), FIRST_VALUE_COLUMN + len(task.readers), dtype=task.dtype)
    positions = _positions(task)
    for part, piece in _pieces(task):
        torch.cat(_formulas.statistics(piece, positions), 1, out=stats[part])
    if upstream is not None:
        of_block(task, stats, upstream)
    return stats, stats


def of_block(task: ChunkedTask, stats: Tensor, upstream: Tensor) -> None:
    """Overwrites some classes' scores with their gradient, given the whole rows' statistics."""
    if isinstance(task, CrossEntropy):
        stats, weights = stats.tensor_split([-len(class_loss_readers(task))], 1)
        task = _as_readout(task, weights)
    positions = _positions(task)
    for part, piece in _pieces(task):
        piece.scores.copy_(_formulas.gradient(piece, positions, stats[part].split(1, 1), upstream[part, None]))


def _weights(task: CrossEntropy) -> Tensor:
    """A column for each reader."""
    ones = task.scores.new_ones(len(task.scores), dtype=task.dtype)
    on_label = task.kept * (ones if task.label_weight is None else task.label_weight)
    return -torch.stack((on_label,) if task.share is None else (on_label, task.share * ones), 1)


def _as_readout(task: CrossEntropy, weights: Tensor) -> Readout:
    labels = weights.new_full(weights.shape[:1], -1, dtype=torch.int64) if task.label is None else task.label
    readout = Readout(task.scores, class_loss_readers(task), task.dtype, task.scaling)
    return replace(readout, labels=(labels,), class_weights=task.class_weights, weights=weights.unbind(1))


def _pieces(task: Readout) -> Iterator[tuple[slice, Readout]]:
    rows, classes = task.scores.shape
    for part in pieces(rows, _TEMPORARIES * classes, rows * classes):
        other = None if task.other is None else task.other[part]
        yield part, replace(with_vectors(task, lambda values: values[part]), scores=task.scores[part], other=other)  # noqa: B023


def _positions(task: Readout) -> Tensor:
    return torch.arange(task.scores.shape[1], device=task.scores.device)
