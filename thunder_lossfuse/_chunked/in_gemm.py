"""The walks with the softmax inside the logits' GEMM, in which no pass reads or writes the logits."""

from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._chunked import epilogue, plan, products, smoothing
from thunder_lossfuse._chunked.rows import Rows, cut
from thunder_lossfuse._chunked.sweeps import Gradients, adapter_of, empty_sums, rounded_for_adapter
from thunder_lossfuse._core.tasks import ChunkedTask, CrossEntropy, Head, Readout
from thunder_lossfuse._core.tensors import cast
from thunder_lossfuse._kernels import readable
from thunder_lossfuse._kernels.head import BIAS_COLUMNS, STATISTICS, UNIFORM_ROWS, Extras, Smoothing
from thunder_lossfuse._kernels.head.adapter import both_gradients
from thunder_lossfuse._kernels.head.product import Product
from thunder_lossfuse._kernels.head.rows import RowWork, Targets


class SweepsInGemm:
    """Does what `Sweeps` does, for the tasks that `choice` admits.

    `statistics` are those of the rows that take part. `losses` leaves them, and they spare `gradients` a GEMM.
    """

    def __init__(self, task: ChunkedTask, rows: Rows, statistics: Tensor | None = None) -> None:
        self._task, self._rows, self.statistics = task, rows, statistics
        self._head: Head = task.logits
        labels, label_weights = (task.labels[0], None) if isinstance(task, Readout) else (task.label, task.label_weight)
        self._bias = readable(self._head.bias)
        self._labels = self._vector(labels) if rows.labels is None else rows.labels
        self._label_weights = self._vector(label_weights)
        self._valid = self._active = self._vector(task.valid if rows.has_ignored else None)
        # A walk that is given the statistics is for the gradient alone.
        self._asked = epilogue.extras_for(task) if isinstance(task, Readout) and statistics is None else Extras()
        self._extra_count = self._asked.count(True)
        self._extras: list[Extras] = []  # of each part of the rows
        self._smoothing = Smoothing()
        if isinstance(task, CrossEntropy) and task.share is not None:
            self._smoothing = smoothing.of_head(self._head, 1 - task.kept)

    def losses(self) -> Tensor:
        losses, self.statistics = self._new(self._rows.count), self._new(self._rows.count, STATISTICS)
        for part in plan.parts(self._rows.count, plan.rows_without_logits(self._head, self._rows, self._extra_count)):
            statistics = cut(self.statistics, part)
            states, work, sums = self._exponentials(part, statistics, None, adapter_of(self._head, self._rows, part))
            work.settle(statistics, sums, cut(losses, part), None)
            del states, work, sums
        return self._as_asked(losses, self.statistics)

    def gradients(self, given: Tensor | float) -> tuple[Any, Gradients]:
        """Returns no losses if it was given the statistics."""
        head, rows, upstream = self._head, self._rows, self._for_cross_entropy(given)
        chunks, (_, weight_dtype, bias_dtype, *_) = (
            plan.chunks(head, rows, None, True, self._extra_count),
            head.gradient_dtypes,
        )
        wants_blocks = weight_dtype is not None and (self.statistics is not None or chunks.sum_dtype is None)
        blocks = plan.blocks_in_gemm(head, rows) if wants_blocks else None
        losses, for_adapter = None, list[Any]()
        if blocks is None:
            losses, (for_hidden, for_weight, for_bias, *for_adapter) = self._by_rows(chunks, upstream)
        else:
            if self.statistics is None:
                losses = self.losses()
            for_hidden, for_weight, for_bias = self._by_classes(blocks, upstream)
        for_bias = bias_dtype and for_bias.sum(1).to(bias_dtype)
        for_weight = weight_dtype and cast(for_weight, weight_dtype)
        return losses, (for_hidden, for_weight, for_bias, *rounded_for_adapter(head, for_adapter))

    def _by_rows(self, chunks: plan.Chunks, upstream: Tensor | float) -> tuple[Any, Gradients]:
        """Three GEMMs. A chunk holds exponentials, and each row's factor goes into the small operands."""
        head, rows, classes = self._head, self._rows, len(self._head.weight)
        more = UNIFORM_ROWS if self._smoothing.amount is not None and any(head.gradient_dtypes[1:]) else 0
        gradients: Gradients = ()
        losses, statistics = self._new(rows.count), self._new(rows.count, STATISTICS)
        buffer = head.hidden.new_empty(plan.buffer_rows(head, rows, chunks.rows) + more, plan.padded(classes))
        for part in plan.parts(rows.count, chunks.rows):
            own, count = cut(statistics, part), part.stop - part.start
            chunk = plan.part_of(buffer, count, classes)
            adapter = adapter_of(head, rows, part)
            states, work, sums = self._exponentials(part, own, chunk, adapter)
            # Not earlier, as the GPU idles until that first GEMM.
            gradients = gradients or empty_sums(head, rows, chunks.sum_dtype)
            # Each pair of factors, with their gradients. Beside an adapter, the other weight is frozen.
            layers: list[Any] = [(work, head.weight, *gradients[:3])]
            if adapter:
                states, work = adapter[0], self._work(adapter[0], part, adapter[1])
                layers.append((work, adapter[1], *gradients[3:], None))
            for_weight, for_bias = layers[-1][3], gradients[2]
            scaled_states = None if for_weight is None else states.new_empty(count + more, states.shape[1])
            scaled_ones = None if for_bias is None else states.new_empty(count + more, BIAS_COLUMNS)
            for_head = chunk, scaled_states, scaled_ones
            coefficients = work.settle(own, sums, cut(losses, part), cut(upstream, part), *for_head)
            with_more = plan.part_of(buffer, count + more, classes) if more else chunk
            if more:
                smoothing.add_rows(with_more, states, coefficients, scaled_states, scaled_ones)
            if adapter and scaled_states is not None and plan.rank_in_one_read(head):
                total: Tensor | None = both_gradients(chunk, scaled_states, adapter[1], for_weight, adds=part.start > 0)
                work.finish(coefficients, total, layers.pop()[2:], rows.index, part.start)
            elif scaled_states is not None:
                products.weight_gradient(with_more, scaled_states, for_weight, adds=part.start > 0)
            if scaled_ones is not None:
                products.weight_gradient(with_more, scaled_ones, for_bias, adds=part.start > 0)
            del sums, scaled_states, for_head
            for work, weight, *its_gradients in layers:
                total = None if its_gradients[0] is None else self._new(count, weight.shape[1])
                if total is not None:
                    products.states_gradient(chunk, weight, total)
                work.finish(coefficients, total, its_gradients, rows.index, part.start)
            del states, work, total, layers
        return self._as_asked(losses, statistics) if self.statistics is None else None, gradients

    def _by_classes(self, blocks: plan.Blocks, upstream: Tensor | float) -> Gradients:
        """Three GEMMs, given the statistics. A block holds the logits' gradient, for many rows and few classes."""
        head, rows, is_smoothed = self._head, self._rows, self._smoothing.amount is not None
        assert self.statistics is not None
        for_hidden, for_weight, for_bias = empty_sums(head, rows, blocks.sum_dtype)
        buffer = head.hidden.new_empty(plan.buffer_rows(head, rows, blocks.rows), blocks.classes)
        for part in plan.parts(rows.count, blocks.rows):
            states, statistics = self._states(part), cut(self.statistics, part)
            work, total = self._work(states, part), None if for_hidden is None else self._new(*states.shape)
            coefficients = work.settle(statistics, None, None, cut(upstream, part))
            ones = None if for_bias is None else states.new_ones(len(states), BIAS_COLUMNS)
            for classes in plan.parts(head.shape[-1], blocks.classes):
                block = buffer[: len(states), : classes.stop - classes.start]
                self._product(states, None, part, classes).gradient(statistics, coefficients, block, is_smoothed)
                products.weight_gradient(block, states, for_weight[classes], adds=part.start > 0)
                if ones is not None:
                    products.weight_gradient(block, ones, for_bias[classes], adds=part.start > 0)
                if total is not None:
                    products.states_gradient(block, head.weight[classes], total, adds=classes.start > 0)
            if total is not None:
                work.finish(None, total, (for_hidden, None, None), rows.index, part.start)
            del states, work, total
        return for_hidden, for_weight, None if for_bias is None else for_bias[:, :1]

    def _exponentials(
        self, part: slice, statistics: Tensor, out: Tensor | None, adapter: Any
    ) -> tuple[Tensor, RowWork, Tensor]:
        """Runs the first GEMM of some rows. Returns their hidden states, their other kernels, and their sums."""
        hidden, index = self._head.hidden, self._rows.index
        gathers = index is not None and hidden.is_contiguous()
        states = hidden.new_empty(part.stop - part.start, hidden.shape[-1]) if gathers else self._states(part)
        work = self._work(states, part)
        overflowed = work.start(statistics, adapter, *((hidden, index, part.start) if gathers else (states,)))
        sums, extras = self._product(states, adapter, part).exponentials(statistics, overflowed, out, self._asked)
        if any(self._asked):
            self._extras.append(epilogue.of_whole_rows(extras))
        return states, work, sums

    def _for_cross_entropy(self, upstream: Tensor | float) -> Tensor | float:
        """A log-probability is a negative cross-entropy. A row whose weight is 0 has a gradient of exactly 0."""
        task = self._task
        if isinstance(task, CrossEntropy):
            return upstream if isinstance(upstream, float) else readable(upstream)
        (weights,) = (self._rows.of(task.weights[each.weight]) for each in task.statistics if each.weight is not None)
        if self._rows.has_ignored:
            self._active = weights != 0 if self._valid is None else (weights != 0) & self._valid
        return upstream * -weights.float()

    def _as_asked(self, losses: Tensor, statistics: Tensor) -> Tensor:
        if not isinstance(self._task, Readout):
            return losses
        columns = epilogue.columns(self._task, losses, statistics, self._extras)
        return columns if self._valid is None else columns.masked_fill_(~self._valid[:, None], 0)

    def _states(self, part: slice) -> Tensor:
        return self._rows.states(self._head.hidden, part)

    def _vector(self, values: Tensor | None) -> Any:
        return None if values is None else readable(self._rows.of(values))

    def _work(self, states: Tensor, part: slice, weight: Tensor | None = None) -> RowWork:
        others = [cut(each, part) for each in (self._label_weights, self._valid, self._active)]
        targets = Targets(self._labels_from(part), *others)
        weight = self._head.weight if weight is None else weight
        return RowWork(states, weight, self._bias, targets, self._task.scaling, self._smoothing)

    def _product(self, states: Tensor, adapter: Any, part: slice, classes: slice | None = None) -> Product:
        classes = classes or slice(0, self._head.weight.shape[0])
        weight, bias = cut(self._head.weight, classes), cut(self._bias, classes)
        return Product(states, weight, bias, adapter, self._labels_from(part), self._task.scaling, classes.start)

    def _labels_from(self, part: slice) -> Tensor:
        """A kernel needs only their start."""
        return self._labels[part.start :] if part.start else self._labels

    def _new(self, *shape: int) -> Tensor:
        return self._head.hidden.new_empty(shape, dtype=torch.float32)
