"""A cross-entropy of logits in memory, of which each rank holds some classes. Only the forward pass exchanges data."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from thunder_lossfuse._core.query import UNSCALED, LabelLoss, Readout, label_loss_query
from thunder_lossfuse._core.tasks import ClassOptions, from_log_probabilities, label_task
from thunder_lossfuse._core.tensors import checked
from thunder_lossfuse._head import ranks, shards
from thunder_lossfuse._head.after_gemm import grad_in_torch, row_stats_in_torch
from thunder_lossfuse._kernels import calls
from thunder_lossfuse._ops import checks, sharded
from thunder_lossfuse._ops.factory import restore, save
from thunder_lossfuse._platform import torch_internals


def splits_classes(logits: Any, target: Any, weight: Any) -> bool:
    is_split = sharded.has_dtensor([logits]) and sharded.split_of(logits, min(1, logits.ndim - 1)) is not None
    return is_split and target.dtype is torch.int64 and not (weight is not None and weight.requires_grad)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    group: object,
) -> Tensor:
    if input.dtype not in checks.FLOATS or not input.ndim:
        raise TypeError(f"input must be floating-point logits, not {input.dtype} of shape {tuple(input.shape)}")
    logits, split = sharded.local(input, dim := min(1, input.ndim - 1), group)
    assert split
    logits, target, weight = logits.movedim(dim, -1), sharded.whole(target), sharded.whole(weight)
    loss, rows = LabelLoss(checks.cast_dtype(logits), reduction, ignore_index, smoothing), logits.shape[:-1]
    sharded.check_labels_of(rows, target)
    sharded.check_class_weights(weight, split)
    if torch_internals.is_traced(logits):  # Thunder wants the shape, and makes the real call later
        return sharded.like(input, logits.new_empty(rows if reduction == "none" else (), dtype=loss.dtype))
    query = replace(label_loss_query(loss, UNSCALED), loss=None, is_summed=False, split=split)
    ranks.compare(split, Readout(query, logits, labels=(target,)), None)
    checked(target, split.classes, ignore_index)
    options = ClassOptions(len(rows), **vars(loss))
    task = label_task(logits.new_empty(()).expand(*rows, split.classes), target, weight, options)
    class_weights = None if task.class_weights is None else task.class_weights[split.own]
    readout = Readout(query, logits, labels=(target,), valid=task.valid, class_weights=class_weights)
    return sharded.like(input, from_log_probabilities(task, *_AcrossShards.apply(readout, logits)))


def _flat(readout: Readout) -> Readout:
    *rows, classes = readout.logits.shape
    return readout.map_vectors(Tensor.flatten, logits=readout.logits.reshape(math.prod(rows), classes))


def _row_stats(readout: Readout) -> Tensor:
    *rows, classes = readout.logits.shape
    if not math.prod(rows) * classes:
        return readout.valid.new_zeros((math.prod(rows), readout.query.columns), dtype=readout.query.dtype)
    if checks.have_kernels(readout.logits.device):
        return calls.forward(readout).stats.view(-1, readout.query.columns)
    return row_stats_in_torch(_flat(readout))


class _AcrossShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, readout: Readout, logits: Tensor) -> tuple[Tensor, ...]:
        split = readout.query.split
        assert split
        local = shards.with_labels_from(split.start, readout)
        # The kernels read the logits where they lie, so only the vectors are flat.
        row_stats = shards.whole_row_stats(split, readout.map_vectors(Tensor.flatten), lambda _: _row_stats(local))
        save(ctx, local, row_stats := row_stats.view(*logits.shape[:-1], readout.query.columns))
        return readout.query.results(row_stats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        readout, row_stats = restore(ctx)
        readout = readout._replace(weights=grad_outputs)
        if readout.logits.numel() and checks.have_kernels(readout.logits.device):
            return None, calls.backward(readout, stats=row_stats, grad_output=None)
        grad = readout.logits.new_zeros(readout.logits.shape)
        if grad.numel():
            flat = _flat(readout)
            grad_in_torch(flat, row_stats.view(len(flat.logits), -1), row_stats.new_ones(()), grad.view_as(flat.logits))
        return None, grad
