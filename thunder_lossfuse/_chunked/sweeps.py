"""The walks over the logits: by chunks of rows, and, under a small budget, again by blocks of classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._chunked import in_torch, picks, plan, products
from thunder_lossfuse._chunked.rows import Rows, with_vectors
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Head, Readout, Shape, compute_dtype
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._kernels.head import BIAS_COLUMNS

Gradients = tuple[Any, ...]  # of a head's operands; each a tensor or None
_Parameters = tuple[Tensor, Tensor | None]  # a weight and a bias


class LogitsInParts:
    """Gives a teacher's logits, or wide ones, a part at a time. If a head makes them, each part overwrites the last."""

    def __init__(self, source: Head | Tensor | None, rows: Rows, shape: Shape, budget: int | None) -> None:
        self._source, self._rows = source, rows
        if isinstance(source, Head):
            self._buffer = source.hidden.new_empty(shape, dtype=source.logits_dtype)
            self._bias_apart = plan.adds_bias_apart(source.weight, budget)

    def of(self, part: slice, classes: slice) -> Tensor | None:
        source = self._source
        if not isinstance(source, Head):
            return None if source is None else self._rows.states(source, part, classes)
        states, weight = self._rows.states(source.hidden, part), source.weight[classes]
        bias = None if source.bias is None else source.bias[classes]
        out = plan.part_of(self._buffer, len(states), len(weight))
        adapter = adapter_of(source, self._rows, part, classes)
        return products.logits(states, weight, bias, source.rounding, out, self._bias_apart, adapter)


def adapter_of(head: Head, rows: Rows, part: slice, classes: slice = slice(None)) -> tuple[Tensor, Tensor] | None:
    if head.adapter_hidden is None or head.adapter_weight is None:
        return None
    return rows.states(head.adapter_hidden, part), head.adapter_weight[classes]


class Sweeps:
    """Walks the rows that take part in one task. For a readout, a row's "loss" is all its statistics.

    If the head is a shard of the classes, `stats` are the statistics of the whole rows.
    """

    statistics = None  # it leaves none for a later walk

    def __init__(self, task: ChunkedTask, rows: Rows, stats: Tensor | None = None) -> None:
        head: Head = task.logits
        self._parameters = head.weight, head.bias  # that make a chunk's logits
        if plan.copies_weight(head, rows):
            self._parameters = weight, _ = _padded(head.weight), None if head.bias is None else _padded(head.bias)
            budget = head.budget and head.budget - weight.nbytes
            head = replace(head, weight=weight[: len(head.weight)], budget=budget)
        self._head, self._rows, self._stats = head, rows, stats
        self._bias_apart = plan.adds_bias_apart(self._parameters[0], head.budget)
        self._steps: ModuleType = _kernels.for_task(task) if head.uses_kernels else in_torch
        self._teacher = task.teacher if isinstance(task, Readout) else None
        self._given = task

    @cached_property
    def _task(self) -> ChunkedTask:
        """For the rows that take part. It is first needed after a GEMM, until which the GPU idles."""
        task, valid = self._given, self._given.valid if self._rows.has_ignored else None
        if isinstance(task, CrossEntropy):
            task = replace(task, dims=(1,), dtype=compute_dtype(task.dtype), divisor=None)
        return with_vectors(replace(task, valid=valid), partial(self._rows.of, row_dims=self._head.hidden.ndim - 1))

    def losses(self) -> Tensor:
        """Returns each row's loss. The chunks are those of `gradients`, so the bits are too."""
        if not self._rows.count:
            columns = (self._task.columns,) if isinstance(self._task, Readout) else ()
            return self._new((0, *columns), self._task.dtype)
        return self._by_rows(plan.chunks(self._head, self._rows, self._teacher).rows, None, (None, None, None))[0]

    def gradients(self, upstream: Tensor | float) -> tuple[Tensor, Gradients]:
        """Returns each row's loss and the head's gradients, given each row's upstream gradient or one for all."""
        head, rows = self._head, self._rows
        if isinstance(upstream, Tensor):
            upstream = upstream.expand(rows.count).contiguous()
        else:
            upstream = head.hidden.new_full((rows.count,), upstream, dtype=compute_dtype(self._given.dtype))
        if not rows.count:
            return self.losses(), head.gradients(lambda operand, dtype: operand.new_zeros(operand.shape, dtype=dtype))
        chunks = plan.chunks(head, rows, self._teacher)
        _, weight_dtype, bias_dtype, *_ = head.gradient_dtypes
        for_hidden, for_weight, for_bias, *for_adapter = empty_sums(head, rows, chunks.sum_dtype)
        losses, *for_blocks = self._by_rows(chunks.rows, upstream, (for_hidden, for_weight, for_bias, *for_adapter))
        if weight_dtype:
            for_weight = self._by_classes(upstream, *for_blocks) if for_weight is None else for_weight.to(weight_dtype)
        for_bias = None if for_bias is None else for_bias[:, 0].to(bias_dtype, copy=True)
        return losses, (for_hidden, for_weight, for_bias, *rounded_for_adapter(head, for_adapter))

    def _by_rows(self, size: int, upstream: Tensor | None, gradients: Gradients) -> list[Tensor]:
        """Returns each row's loss and, if `_by_classes` must follow, its statistics, labels and gradient at those."""
        head, rows, classes = self._head, self._rows, self._head.shape[-1]
        for_hidden, for_weight, for_bias, for_adapter_hidden, for_adapter_weight = (*gradients, None, None)[:5]
        blocks_follow = upstream is not None and head.gradient_dtypes[1] is not None and for_weight is None
        step, found = plan.inner_rows(head, size, self._teacher is not None), []
        teacher, wide = self._beside((step, plan.padded(classes)))
        buffer = self._new((plan.buffer_rows(head, rows, size), plan.padded(classes)), head.hidden.dtype)
        for part in plan.parts(rows.count, size):
            states, adapter = rows.states(head.hidden, part), adapter_of(head, rows, part)
            chunk = self._logits(states, self._parameters, adapter, classes, buffer)
            for inner in plan.parts(len(chunk), step):
                among_all = slice(part.start + inner.start, part.start + inner.stop)
                own = chunk[inner]
                task = _for_rows(self._task, own, among_all, teacher, wide, slice(classes))
                losses, stats = self._visit(task, among_all, upstream, own)
                found.append((losses, stats, *_at_labels(task, stats, own)) if blocks_follow else (losses,))
                del task
            if for_weight is not None:
                products.weight_gradient(chunk, states, for_weight, adds=part.start > 0)
            del states
            if for_bias is not None:
                ones = chunk.new_ones(len(chunk), BIAS_COLUMNS)
                products.weight_gradient(chunk, ones, for_bias, adds=part.start > 0)
            if for_hidden is not None:
                self._write_states_gradient(chunk, head.weight, part, for_hidden)
            if adapter and for_adapter_hidden is not None:
                self._write_states_gradient(chunk, adapter[1], part, for_adapter_hidden)
            if adapter and for_adapter_weight is not None:
                products.weight_gradient(chunk, adapter[0], for_adapter_weight, adds=part.start > 0)
        return [each[0] if len(each) == 1 else torch.cat(each) for each in zip(*found, strict=True)]

    def _beside(self, shape: Shape) -> tuple[LogitsInParts, LogitsInParts]:
        """Returns the teacher's logits, and the student's if they are too wide for the buffer of their gradient."""
        in_parts = partial(LogitsInParts, rows=self._rows, shape=shape, budget=self._head.budget)
        return in_parts(self._teacher), in_parts(self._head if self._head.has_wide_logits else None)

    def _logits(self, states: Tensor, parameters: _Parameters, adapter: Any, classes: int, buffer: Tensor) -> Tensor:
        """Computes the logits of the first `classes`. Any other rows of the weight are padding.

        Wide logits are made elsewhere, so for those it returns only the room for their gradient.
        """
        weight, bias = parameters
        out = plan.part_of(buffer, len(states), len(weight))
        if not self._head.has_wide_logits:
            products.logits(states, weight, bias, self._head.rounding, out, self._bias_apart, adapter)
        return out if classes == len(weight) else out[:, :classes]

    def _visit(self, task: ChunkedTask, part: slice, upstream: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
        if self._stats is None or upstream is None:
            of_chunk = partial(picks.of_chunk, self._steps) if picks.are_in(task) else self._steps.of_chunk
            return of_chunk(task, None if upstream is None else upstream[part], out)
        self._steps.of_block(task, self._stats[part], upstream[part], out)
        return self._stats[part], self._stats[part]

    def _write_states_gradient(self, chunk: Tensor, weight: Tensor, part: slice, gradient: Tensor) -> None:
        index, gradient = self._rows.index, gradient.view(-1, gradient.shape[-1])
        if index is None:
            products.states_gradient(chunk, weight, gradient[part])
        else:
            packed = gradient.new_empty(len(chunk), weight.shape[1])
            gradient.index_copy_(0, index[part], products.states_gradient(chunk, weight, packed))

    def _by_classes(self, upstream: Tensor, stats: Tensor, labels: Tensor, at_labels: Tensor) -> Tensor:
        """Computes the weight gradient from logits that are made again, so that only a block's sum need be in fp32."""
        head, rows = self._head, self._rows
        blocks, dtype = plan.blocks(head, rows, self._teacher), head.gradient_dtypes[1]
        assert dtype is not None
        gradient = self._new(head.weight.shape, dtype)
        spare = blocks.rows * blocks.classes  # the element that takes the labels outside a block
        buffer = self._new((spare + 1,), head.hidden.dtype)
        teacher, wide = self._beside((blocks.rows, blocks.classes))
        task = picks.narrowed(self._task, head.shape[-1]) if picks.are_in(self._task) else self._task
        sums = None if blocks.sum_dtype is dtype else self._new(gradient[: blocks.classes].shape, blocks.sum_dtype)
        narrow = stats[:, : task.columns].contiguous() if isinstance(task, Readout) else stats
        # Small blocks wait for the host, so the inner loop does only what depends on both its rows and its classes.
        parts = [(part, narrow[part], upstream[part]) for part in plan.parts(rows.count, blocks.rows)]
        in_block = torch.arange(rows.count, device=labels.device).unsqueeze(1) % blocks.rows
        for classes in plan.parts(len(gradient), blocks.classes):
            width = classes.stop - classes.start
            of_classes, parameters = _for_classes(task, classes), _padded_part(self._parameters, classes)
            is_inside = (labels >= classes.start) & (labels < classes.stop)
            places = (in_block * plan.padded(width) + (labels - classes.start)).where(is_inside, spare)
            total = gradient[classes] if sums is None else sums[:width]
            for part, part_stats, part_upstream in parts:
                states = rows.states(head.hidden, part)
                block = self._logits(states, parameters, adapter_of(head, rows, part, classes), width, buffer)
                of_block = _for_rows(of_classes, block, part, teacher, wide, classes)
                self._steps.of_block(of_block, part_stats, part_upstream, block)
                # From the first walk: softmax - 1 cancels, and a GEMM of another shape may round the logit otherwise.
                buffer.index_put_((places[part],), at_labels[part])
                products.weight_gradient(block, states, total, adds=part.start > 0)
                del states
            if sums is not None:
                gradient[classes] = total
        return gradient

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._head.hidden.new_empty(shape, dtype=dtype)


def empty_sums(head: Head, rows: Rows, sum_dtype: torch.dtype | None) -> Gradients:
    """Allocates what the GEMMs write for each gradient."""
    new, (hidden_dtype, _, bias_dtype, *adapter_dtypes) = head.hidden.new_empty, head.gradient_dtypes
    for_hidden = for_weight = for_bias = None
    if hidden_dtype:
        for_hidden = (new if rows.index is None else head.hidden.new_zeros)(head.hidden.shape, dtype=hidden_dtype)
    if sum_dtype:
        for_weight = new(head.weight.shape, dtype=sum_dtype)
    if bias_dtype:  # as the weight gradient for states of ones: torch's column sum takes memory of its own
        for_bias = new((head.shape[-1], BIAS_COLUMNS), dtype=compute_dtype(bias_dtype))
    if head.adapter_hidden is None or head.adapter_weight is None:
        return for_hidden, for_weight, for_bias
    for_states = adapter_dtypes[0] and head.hidden.new_zeros(head.adapter_hidden.shape, dtype=adapter_dtypes[0])
    for_adapter = adapter_dtypes[1] and new(head.adapter_weight.shape, dtype=compute_dtype(adapter_dtypes[1]))
    return for_hidden, for_weight, for_bias, for_states, for_adapter


def rounded_for_adapter(head: Head, sums: Sequence[Tensor | None]) -> Gradients:
    return tuple([dtype and cast(each, dtype) for each, dtype in zip(sums, head.gradient_dtypes[3:], strict=True)])


def _padded(operand: Tensor) -> Tensor:
    """Makes a contiguous copy, with zeros for more classes."""
    result = operand.new_empty(plan.padded(len(operand)), *operand.shape[1:])
    result[: len(operand)] = operand
    result[len(operand) :].zero_()
    return result


def _padded_part(parameters: _Parameters, classes: slice) -> _Parameters:
    (weight, bias), with_padding = parameters, slice(classes.start, plan.padded(classes.stop))
    return weight[with_padding], None if bias is None else bias[with_padding]


def _for_rows(
    task: ChunkedTask, logits: Tensor, part: slice, teacher: LogitsInParts, wide: LogitsInParts, classes: slice
) -> ChunkedTask:
    widened = wide.of(part, classes)
    task = replace(with_vectors(task, lambda values: values[part]), logits=logits if widened is None else widened)
    return replace(task, teacher=teacher.of(part, classes)) if isinstance(task, Readout) else task


def _for_classes(task: ChunkedTask, classes: slice) -> ChunkedTask:
    task = task if task.class_weights is None else replace(task, class_weights=task.class_weights[classes])
    if isinstance(task, Readout):
        return replace(task, labels=tuple(labels - classes.start for labels in task.labels))
    return replace(task, label=None, label_weight=None)


def _at_labels(task: ChunkedTask, stats: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
    """Returns all the labels of each row, and what the chunk holds there."""
    given: Any = task.with_upstreams((), task.results(stats)).labels if isinstance(task, Readout) else (task.label,)
    labels = torch.column_stack(given) if given else chunk.new_empty(len(chunk), 0, dtype=torch.int64)
    return labels, chunk.gather(1, labels.clamp(0, chunk.shape[1] - 1))
