"""A readout of a chunk of logits in torch's operations, for the CPU. The kernels have the same two functions."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from thunder_lossfuse import _formulas
from thunder_lossfuse._linear.in_torch import pieces
from thunder_lossfuse._linear.rows import with_vectors
from thunder_lossfuse._tasks import FIRST_VALUE_COLUMN, Readout

_TEMPORARIES = 4  # for each of a cross-entropy's


def _pieces(task: Readout) -> Iterator[tuple[slice, Readout]]:
    rows, classes = task.scores.shape
    for part in pieces(rows, _TEMPORARIES * classes, rows * classes):
        other = None if task.other is None else task.other[part]
        yield part, replace(with_vectors(task, lambda values: values[part]), scores=task.scores[part], other=other)  # noqa: B023


def _positions(task: Readout) -> Tensor:
    return torch.arange(task.scores.shape[1], device=task.scores.device)


def of_chunk(task: Readout, upstream: Tensor | None) -> tuple[Tensor, Tensor]:
    stats = task.scores.new_empty(len(task.scores), FIRST_VALUE_COLUMN + len(task.readers), dtype=task.dtype)
    positions = _positions(task)
    for part, piece in _pieces(task):
        torch.cat(_formulas.statistics(piece, positions), 1, out=stats[part])
    if upstream is not None:
        of_block(task, stats, upstream)
    return stats, stats


def of_block(task: Readout, stats: Tensor, upstream: Tensor) -> None:
    positions = _positions(task)
    for part, piece in _pieces(task):
        piece.scores.copy_(_formulas.gradient(piece, positions, stats[part].split(1, 1), upstream[part, None]))
