"""The walks over the logits: by chunks of rows, and, under a small budget, again by blocks of classes."""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._linear import in_torch, plan, products
from thunder_lossfuse._linear.rows import Rows
from thunder_lossfuse._tasks import CrossEntropy, Projection, compute_dtype

Gradients = tuple[Any, ...]  # of the hidden states, the weight and the bias; each a tensor or None


class Sweeps:
    """Of the rows that take part in one task."""

    def __init__(self, task: CrossEntropy, rows: Rows) -> None:
        scores: Projection = task.scores
        self._head = scores.weight, scores.bias  # that make a chunk's logits
        if plan.copies_weight(scores, rows):
            self._head = weight, _ = _padded(scores.weight), None if scores.bias is None else _padded(scores.bias)
            budget = scores.budget and scores.budget - weight.nbytes
            scores = replace(scores, weight=weight[: len(scores.weight)], budget=budget)
        self._scores, self._rows = scores, rows
        self._steps: ModuleType = _kernels.for_task(CrossEntropy) if scores.uses_kernels else in_torch
        self._task = replace(task, dims=(1,), dtype=compute_dtype(task.dtype), divisor=None, live=None)
        names = ("label", "label_weight", "live") if rows.has_ignored else ("label", "label_weight")
        self._vectors = {name: rows.of(values) for name in names if (values := getattr(task, name)) is not None}

    def losses(self) -> Tensor:
        """Of each row. The chunks are those of `gradients`, so the bits are too."""
        if not self._rows.count:
            return self._new((0,), self._task.dtype)
        return self._by_rows(plan.chunks(self._scores, self._rows).rows, None, (None, None, None))[0]

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Gradients]:
        """Each row's loss, and the gradients for an `upstream` value for each row."""
        scores, rows = self._scores, self._rows
        if not rows.count:
            return self.losses(), scores.gradients(lambda operand, dtype: operand.new_zeros(operand.shape, dtype=dtype))
        chunks = plan.chunks(scores, rows)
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
        buffer = self._new((size, plan.padded(classes)), scores.hidden.dtype)
        found = []
        for part in plan.parts(rows.count, size):
            states = rows.states(scores.hidden, part)
            out = buffer[: len(states), : len(self._head[0])]
            chunk = products.logits(states, *self._head, scores.rounding, out)[:, :classes]
            task = self._task_for(chunk, part)
            losses, stats = self._steps.of_chunk(task, None if upstream is None else upstream[part])
            found.append((losses, stats, _at_labels(task)) if blocks_follow else (losses,))
            if for_weight is not None:
                products.weight_gradient(chunk, states, for_weight, adds=part.start > 0)
            del states
            if for_bias is not None:
                ones = chunk.new_ones(len(chunk), products.ALIGNMENT)
                products.weight_gradient(chunk, ones, for_bias, adds=part.start > 0)
            if for_hidden is not None:
                self._write_states_gradient(chunk, part, for_hidden.view(-1, for_hidden.shape[-1]))
        return [each[0] if len(each) == 1 else torch.cat(each) for each in zip(*found, strict=True)]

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
        blocks, dtype = plan.blocks(scores, rows), scores.gradient_dtypes[1]
        assert dtype is not None
        gradient = self._new(scores.weight.shape, dtype)
        buffer = self._new((blocks.rows, blocks.classes), scores.hidden.dtype)
        sums = None if blocks.sum_dtype is dtype else self._new(gradient[: blocks.classes].shape, blocks.sum_dtype)
        for classes in plan.parts(len(gradient), blocks.classes):
            weight, bias = scores.weight[classes], None if scores.bias is None else scores.bias[classes]
            class_weights = None if self._task.class_weights is None else self._task.class_weights[classes]
            offsets = self._vectors["label"][:, None] - classes.start
            columns = offsets.clamp(0, len(weight) - 1)
            is_inside = columns == offsets
            total = gradient[classes] if sums is None else sums[: len(weight)]
            for part in plan.parts(rows.count, blocks.rows):
                states = rows.states(scores.hidden, part)
                block = products.logits(states, weight, bias, scores.rounding, buffer[: len(states), : len(weight)])
                task = replace(self._task_for(block, part), label=None, label_weight=None, class_weights=class_weights)
                self._steps.of_block(task, stats[part], upstream[part])
                # From the first walk: softmax - 1 cancels, and a GEMM of another shape may round the logit otherwise.
                block.scatter_(1, columns[part], at_labels[part].where(is_inside[part], block.gather(1, columns[part])))
                products.weight_gradient(block, states, total, adds=part.start > 0)
                del states
            if sums is not None:
                gradient[classes] = total
        return gradient

    def _task_for(self, scores: Tensor, part: slice) -> CrossEntropy:
        vectors: dict[str, Any] = {name: values[part] for name, values in self._vectors.items()}
        return replace(self._task, scores=scores, **vectors)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._scores.hidden.new_empty(shape, dtype=dtype)


def _padded(operand: Tensor) -> Tensor:
    """A contiguous copy, with zeros for more classes."""
    result = operand.new_empty(plan.padded(len(operand)), *operand.shape[1:])
    result[: len(operand)] = operand
    result[len(operand) :].zero_()
    return result


def _at_labels(task: CrossEntropy) -> Tensor:
    assert task.label is not None
    return task.scores.gather(1, task.label.clamp(0, task.scores.shape[1] - 1)[:, None])
