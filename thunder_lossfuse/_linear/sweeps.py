"""The walks over the logits: by chunks of rows, and, under a small budget, again by blocks of classes."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._linear import in_torch, plan, products
from thunder_lossfuse._linear.other import OtherScores
from thunder_lossfuse._linear.rows import Rows, with_vectors
from thunder_lossfuse._tasks import FIRST_VALUE_COLUMN, ChunkedTask, CrossEntropy, Projection, Readout, compute_dtype

Gradients = tuple[Any, ...]  # of the hidden states, the weight and the bias; each a tensor or None
_Head = tuple[Tensor, Tensor | None]  # a weight and a bias


class Sweeps:
    """Of the rows that take part in one task. A readout's losses are its statistics.

    `stats` are given where the scores are a shard of the classes, and are those of the whole rows.
    """

    def __init__(self, task: ChunkedTask, rows: Rows, stats: Tensor | None = None) -> None:
        scores: Projection = task.scores
        self._head = scores.weight, scores.bias  # that make a chunk's logits
        if plan.copies_weight(scores, rows):
            self._head = weight, _ = _padded(scores.weight), None if scores.bias is None else _padded(scores.bias)
            budget = scores.budget and scores.budget - weight.nbytes
            scores = replace(scores, weight=weight[: len(scores.weight)], budget=budget)
        self._scores, self._rows, self._stats = scores, rows, stats
        self._bias_apart = plan.adds_bias_apart(self._head[0], scores.budget)
        kind: type = type(task)
        self._steps: ModuleType = _kernels.for_task(kind) if scores.uses_kernels else in_torch
        self._other = task.other if isinstance(task, Readout) else None
        if isinstance(task, CrossEntropy):
            task = replace(task, dims=(1,), dtype=compute_dtype(task.dtype), divisor=None)
        self._task = with_vectors(task if rows.has_ignored else replace(task, live=None), rows.of)

    def losses(self) -> Tensor:
        """Of each row. The chunks are those of `gradients`, so the bits are too."""
        if not self._rows.count:
            columns = (FIRST_VALUE_COLUMN + len(self._task.readers),) if isinstance(self._task, Readout) else ()
            return self._new((0, *columns), self._task.dtype)
        return self._by_rows(plan.chunks(self._scores, self._rows, self._other).rows, None, (None, None, None))[0]

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Gradients]:
        """Each row's loss, and the gradients for an `upstream` value for each row."""
        scores, rows = self._scores, self._rows
        if not rows.count:
            return self.losses(), scores.gradients(lambda operand, dtype: operand.new_zeros(operand.shape, dtype=dtype))
        chunks = plan.chunks(scores, rows, self._other)
        hidden_dtype, weight_dtype, bias_dtype = scores.gradient_dtypes
        for_hidden = for_weight = for_bias = None
        if hidden_dtype:
            for_hidden = self._new(scores.hidden.shape, hidden_dtype)
            if rows.index is not None:
                for_hidden.zero_()
        if chunks.sum_dtype:
            for_weight = self._new(scores.weight.shape, chunks.sum_dtype)
        if bias_dtype:  # as the weight gradient for states of ones: torch's column sum takes memory of its own
            for_bias = self._new((scores.shape[-1], products.ALIGNMENT), compute_dtype(bias_dtype))
        losses, *for_blocks = self._by_rows(chunks.rows, upstream, (for_hidden, for_weight, for_bias))
        if weight_dtype:
            for_weight = self._by_classes(upstream, *for_blocks) if for_weight is None else for_weight.to(weight_dtype)
        return losses, (for_hidden, for_weight, None if for_bias is None else for_bias[:, 0].to(bias_dtype, copy=True))

    def _by_rows(self, size: int, upstream: Tensor | None, gradients: Gradients) -> list[Tensor]:
        """Each row's loss; and, if `_by_classes` must follow, its statistics and the gradient at its label."""
        scores, rows, classes = self._scores, self._rows, self._scores.shape[-1]
        for_hidden, for_weight, for_bias = gradients
        blocks_follow = upstream is not None and scores.gradient_dtypes[1] is not None and for_weight is None
        buffer = self._new((plan.buffer_rows(scores, rows, size), plan.padded(classes)), scores.hidden.dtype)
        step = size if self._other is None else plan.other_rows(scores, size)
        other, found = OtherScores(self._other, rows, (step, buffer.shape[1]), scores.budget), []
        for part in plan.parts(rows.count, size):
            states = rows.states(scores.hidden, part)
            chunk = self._logits(states, self._head, classes, buffer)
            for inner in plan.parts(len(chunk), step):
                among_all = slice(part.start + inner.start, part.start + inner.stop)
                task = _for_rows(self._task, chunk[inner], among_all, other, slice(classes))
                losses, stats = self._visit(task, among_all, upstream)
                found.append((losses, stats, _at_labels(task)) if blocks_follow else (losses,))
                del task
            if for_weight is not None:
                products.weight_gradient(chunk, states, for_weight, adds=part.start > 0)
            del states
            if for_bias is not None:
                ones = chunk.new_ones(len(chunk), products.ALIGNMENT)
                products.weight_gradient(chunk, ones, for_bias, adds=part.start > 0)
            if for_hidden is not None:
                self._write_states_gradient(chunk, part, for_hidden.view(-1, for_hidden.shape[-1]))
        return [each[0] if len(each) == 1 else torch.cat(each) for each in zip(*found, strict=True)]

    def _logits(self, states: Tensor, head: _Head, classes: int, buffer: Tensor) -> Tensor:
        """Of the head's first `classes`. Any others are padding."""
        weight, bias = head
        out = plan.part_of(buffer, len(states), len(weight))
        products.logits(states, weight, bias, self._scores.rounding, out, self._bias_apart)
        return out if classes == len(weight) else out[:, :classes]

    def _visit(self, task: ChunkedTask, part: slice, upstream: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._stats is None or upstream is None:
            return self._steps.of_chunk(task, None if upstream is None else upstream[part])
        self._steps.of_block(task, self._stats[part], upstream[part])
        return self._stats[part], self._stats[part]

    def _write_states_gradient(self, chunk: Tensor, part: slice, gradient: Tensor) -> None:
        weight, index = self._scores.weight, self._rows.index
        if index is None:
            products.states_gradient(chunk, weight, gradient[part])
        else:
            packed = gradient.new_empty(len(chunk), weight.shape[1])
            gradient.index_copy_(0, index[part], products.states_gradient(chunk, weight, packed))

    def _by_classes(self, upstream: Tensor, stats: Tensor, at_labels: Tensor) -> Tensor:
        """The weight gradient, from logits that are computed again, so that only a block's sum need be wide."""
        scores, rows = self._scores, self._rows
        blocks, dtype = plan.blocks(scores, rows, self._other), scores.gradient_dtypes[1]
        assert dtype is not None
        gradient = self._new(scores.weight.shape, dtype)
        buffer = self._new((blocks.rows, blocks.classes), scores.hidden.dtype)
        other = OtherScores(self._other, rows, buffer.shape, scores.budget)
        sums = None if blocks.sum_dtype is dtype else self._new(gradient[: blocks.classes].shape, blocks.sum_dtype)
        # Small blocks wait for the host, so the inner loop does only what depends on both its rows and its classes.
        parts = [(part, stats[part], upstream[part]) for part in plan.parts(rows.count, blocks.rows)]
        labels = list(zip(_labels(self._task, upstream).T[..., None], at_labels.T[..., None], strict=True))
        for classes in plan.parts(len(gradient), blocks.classes):
            width = classes.stop - classes.start
            of_classes, head = _for_classes(self._task, classes), _padded_part(self._head, classes)
            at_columns = [(*_columns(label, classes), value) for label, value in labels]
            total = gradient[classes] if sums is None else sums[:width]
            for part, part_stats, part_upstream in parts:
                states = rows.states(scores.hidden, part)
                block = self._logits(states, head, width, buffer)
                self._steps.of_block(_for_rows(of_classes, block, part, other, classes), part_stats, part_upstream)
                # From the first walk: softmax - 1 cancels, and a GEMM of another shape may round the logit otherwise.
                for column, is_inside, value in at_columns:
                    at = column[part]
                    block.scatter_(1, at, value[part].where(is_inside[part], block.gather(1, at)))
                products.weight_gradient(block, states, total, adds=part.start > 0)
                del states
            if sums is not None:
                gradient[classes] = total
        return gradient

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._scores.hidden.new_empty(shape, dtype=dtype)


def _padded(operand: Tensor) -> Tensor:
    """A contiguous copy, with zeros for more classes."""
    result = operand.new_empty(plan.padded(len(operand)), *operand.shape[1:])
    result[: len(operand)] = operand
    result[len(operand) :].zero_()
    return result


def _padded_part(head: _Head, classes: slice) -> _Head:
    (weight, bias), with_padding = head, slice(classes.start, plan.padded(classes.stop))
    return weight[with_padding], None if bias is None else bias[with_padding]


def _columns(labels: Tensor, classes: slice) -> tuple[Tensor, Tensor]:
    """Each label's nearest column among `classes`, and whether that is its own."""
    offsets = labels - classes.start
    columns = offsets.clamp(0, classes.stop - classes.start - 1)
    return columns, columns == offsets


def _for_rows(task: ChunkedTask, scores: Tensor, part: slice, other: OtherScores, classes: slice) -> ChunkedTask:
    task = replace(with_vectors(task, lambda values: values[part]), scores=scores)
    return replace(task, other=other.of(part, classes)) if isinstance(task, Readout) else task


def _for_classes(task: ChunkedTask, classes: slice) -> ChunkedTask:
    task = task if task.class_weights is None else replace(task, class_weights=task.class_weights[classes])
    if isinstance(task, Readout):
        return replace(task, labels=tuple(labels - classes.start for labels in task.labels))
    return replace(task, label=None, label_weight=None)


def _labels(task: ChunkedTask, like: Tensor) -> Tensor:
    """Any number for each row of `like`."""
    labels: Any = task.labels if isinstance(task, Readout) else (task.label,)
    return torch.stack(labels, 1) if labels else like.new_empty(len(like), 0, dtype=torch.int64)


def _at_labels(task: ChunkedTask) -> Tensor:
    return task.scores.gather(1, _labels(task, task.scores).clamp(0, task.scores.shape[1] - 1))
