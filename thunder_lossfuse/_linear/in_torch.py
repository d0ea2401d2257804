"""The work on a chunk of logits in torch's operations, for the CPU. The kernels have the same three functions."""

import torch
from torch import Tensor

from thunder_lossfuse._tasks import CrossEntropy

_PIECES = 16  # so that the wide temporaries are small beside the chunk
_SMALLEST_PIECE = 2**14


def pieces(rows: int, columns: int, whole: int | None = None) -> list[slice]:
    """Of a matrix's rows, each with a small share of its elements, or of `whole`."""
    size = max(1, max((whole or rows * columns) // _PIECES, _SMALLEST_PIECE) // columns)
    return [slice(start, start + size) for start in range(0, rows, size)]


def of_chunk(task: CrossEntropy, upstream: Tensor | None) -> tuple[Tensor, Tensor]:
    assert task.label is not None
    rows, classes = task.scores.shape
    losses, stats = (task.scores.new_empty(shape, dtype=task.dtype) for shape in (rows, (rows, 3)))
    weights = None if task.class_weights is None else task.class_weights.to(task.dtype)
    total_weight = classes if weights is None else weights.sum()
    for part in pieces(rows, classes):
        logits = _logits(task, part)
        largest = logits.amax(1)
        shifted = logits.sub_(largest[:, None])
        total = shifted.exp().sum(1)
        mass = _on_label(task, part)
        losses[part] = mass * (total.log() - shifted.gather(1, task.label[part, None])[:, 0])
        if task.share is not None:
            weighted = (shifted if weights is None else shifted.mul_(weights)).sum(1)
            losses[part] += task.share * (total_weight * total.log() - weighted)
            mass = mass + task.share * total_weight
        torch.stack((largest, total, mass), 1, out=stats[part])
    if upstream is not None:
        of_block(task, stats, upstream)
    return losses, stats


def of_block(task: CrossEntropy, stats: Tensor, upstream: Tensor) -> None:
    for part in pieces(*task.scores.shape):
        largest, total, mass = stats[part].split(1, dim=1)
        logits, scale = _logits(task, part), upstream[part, None]
        gradient = (logits - largest).exp_().mul_(scale * mass / total)
        if task.label is not None:
            gradient.scatter_add_(1, task.label[part, None], -scale * _on_label(task, part)[:, None])
        if task.share is not None and task.class_weights is not None:
            gradient.addcmul_(scale, task.class_weights.to(task.dtype), value=-task.share)
        elif task.share is not None:
            gradient.sub_(scale, alpha=task.share)
        if (cap := task.scaling.cap) is not None:
            gradient *= cap - logits
            gradient *= logits.div_(cap).add_(1)
        task.scores[part] = gradient.mul_(task.scaling.scale)


def rescale(source: Tensor, factor: Tensor, target: Tensor) -> None:
    if source is not target or factor != 1:
        for part in pieces(source.numel(), 1):
            target.view(-1)[part] = rescaled(source.view(-1)[part], factor)


def rescaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """Zeros stay zeros: a sum of no rows that is divided by their count has an infinite upstream gradient."""
    return gradient.to(factor.dtype, copy=True).mul_(factor).masked_fill_(gradient == 0, 0)


def _logits(task: CrossEntropy, part: slice) -> Tensor:
    logits = task.scores[part].to(task.dtype, copy=True)
    if task.scaling.scale != 1:
        logits *= task.scaling.scale
    return logits if task.scaling.cap is None else logits.tanh_().mul_(task.scaling.cap)


def _on_label(task: CrossEntropy, part: slice) -> Tensor:
    if task.label_weight is None:
        return task.scores.new_full(task.scores[part].shape[:1], task.kept, dtype=task.dtype)
    return task.label_weight[part] * task.kept
