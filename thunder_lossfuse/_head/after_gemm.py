"""The back ends that make a tile's logits in memory, and then pass over them: in torch's operations, or in Triton."""

from abc import abstractmethod
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core import formulas
from thunder_lossfuse._core.query import FIRST_VALUE_COLUMN, STUDENT, Head, Readout, are_linear
from thunder_lossfuse._core.tasks import CrossEntropy
from thunder_lossfuse._head import gemms, picks, shards
from thunder_lossfuse._head.backend import Backend, RowResults, Tile
from thunder_lossfuse._head.edits import TileEditor
from thunder_lossfuse._head.rows import ALL, cut, pieces_of
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, TILE_CLASSES
from thunder_lossfuse._planner.walk import round_up


class ForBlocks(NamedTuple):
    """What a walk over chunks leaves for the walk over blocks."""

    row_stats: Tensor
    # Each row's labels, and their gradient. There softmax - 1 cancels, and another GEMM may round the logit otherwise.
    labels: Tensor | None = None
    grad_at_labels: Any = None


class AfterGemm(Backend):
    has_loss_kernel: bool  # without one, a cross-entropy is a weighted sum of its query's statistics

    @abstractmethod
    def forward_tile(self, tile: Readout, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values and the row statistics. Given `grad_output`, it writes the gradient, perhaps in place."""

    @abstractmethod
    def backward_tile(self, tile: Readout, row_stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
        """Writes the gradient of some classes' logits, perhaps in place, given the whole rows' statistics."""

    def __post_init__(self) -> None:
        walk, head, query = self.walk, self.head, self.readout.query
        self._vocab_size, self._padded, self._found = head.weight.shape[0], head, list[tuple[Tensor, ...]]()
        self._first_class, self._loss_weights = query.split.start if query.split else 0, None
        if query.loss and (query.split or not self.has_loss_kernel):
            self.readout = _as_statistics(self.readout)
            self._loss_weights = torch.stack(self.readout.weights, 1)
        if walk.copies_weight:
            self._padded = head._replace(weight=_padded(head.weight), bias=_padded(head.bias))
            self.head = head._replace(weight=self._padded.weight[: self._vocab_size])
        columns = walk.classes + -walk.classes % TILE_CLASSES
        # A buffer's last element takes the labels and the replaced entries that are outside a tile.
        self._buffer = head.hidden.new_empty(walk.buffer_rows * columns + 1)
        self._inner_buffers = {}  # for the teacher's logits, and the student's if they are wider than their gradient
        for name, source in (("logits", head), ("teacher", self.readout.teacher)):
            is_wide = type(source) is Head and query.widens_logits and source.hidden.itemsize < 4
            if is_wide or (type(source) is Head and name == "teacher"):
                dtype = torch.float32 if is_wide else source.hidden.dtype
                self._inner_buffers[name] = head.hidden.new_empty(walk.inner_rows * columns + 1, dtype=dtype)
        self._editor = None
        if query.edits and not are_linear(query.edits):
            self._editor = TileEditor(query.edits, head, self.rows, walk.grad_dtypes)
        if isinstance(self.grad_output, float):
            self.grad_output = head.hidden.new_full((), self.grad_output, dtype=query.dtype)
        if self.grad_output is not None and not query.is_summed:
            self.grad_output = self.grad_output.expand(self.rows.count).contiguous()
        if walk.from_row_stats and any(statistic.width for statistic in query.statistics):
            self.readout = picks.narrowed(self.readout)
            self.row_stats = self.row_stats._replace(row_stats=self.row_stats.row_stats[:, : query.narrow_columns])

    def tile(self, part: slice, classes: slice) -> Tile | None:
        walk, operands = self.walk, self._operands(self._padded, part, classes)
        count, width = operands.hidden.shape[0], (classes.stop or self._vocab_size) - (classes.start or 0)
        tile = gemms.as_tile(self._buffer, count, operands.weight.shape[0])
        if "logits" not in self._inner_buffers:
            gemms.logits(operands, tile, self.readout.query, len(self._padded.weight))
        tile = tile if tile.shape[1] == width else tile[:, :width]
        if walk.inner_rows >= count:
            self._pass(tile, part, classes)
        else:
            for inner in gemms.slices(count, walk.inner_rows):
                self._pass(tile[inner], slice((part.start or 0) + inner.start, (part.start or 0) + inner.stop), classes)
        if self.grad_output is None:
            return None
        if walk.from_row_stats and self.row_stats.labels is not None:
            labels = self.row_stats.labels[part] - (self._first_class + (classes.start or 0))
            gemms.put(tile, labels, self.row_stats.grad_at_labels[part])
        ones = tile.new_full((count, BIAS_COLUMNS), 1 / BIAS_COLUMNS) if walk.grad_dtypes.bias else None
        return Tile(tile, tile, operands.hidden, operands.adapter_hidden, ones)

    def _operands(self, head: Head, part: slice, classes: slice) -> Head:
        """Of one tile. A weight keeps any padding after its last class."""
        hidden, adapter_hidden = self.rows.matrix(part, head.hidden), head.adapter_hidden
        adapter_hidden = None if adapter_hidden is None else self.rows.matrix(part, adapter_hidden)
        head = Head(hidden, head.weight, head.bias, adapter_hidden, head.adapter_weight)
        return head if classes is ALL else head.map_classes(lambda rows: rows[classes.start : round_up(classes.stop)])

    def _pass(self, out: Tensor, part: slice, classes: slice) -> None:
        readout, given = self.readout, dict[str, Any](logits=out)
        for name, buffer in self._inner_buffers.items():
            head = self.head if name == "logits" else readout.teacher
            operands, inner = self._operands(head, part, classes), gemms.as_tile(buffer, *out.shape)
            given[name] = gemms.logits(operands, inner, readout.query, len(head.weight))
        grad = given["logits"] if self._editor else out  # it is rounded only once it is back through the edits
        if self._editor:
            self._editor.edit(grad, part, classes)
        if isinstance(readout.teacher, Tensor):
            given["teacher"] = self.rows.matrix(part, readout.teacher[..., classes])
        tile = readout._replace(**given) if part is ALL else readout.map_vectors(itemgetter(part), **given)
        forward_tile = self._across_ranks if readout.query.split else self.forward_tile
        grad_output = self.grad_output if part is ALL else cut(self.grad_output, part)
        if self.walk.from_row_stats:
            tile = shards.with_labels_from(self._first_class + (classes.start or 0), tile)
            tile = tile._replace(class_weights=cut(tile.class_weights, classes))
            self.backward_tile(tile, row_stats := self.row_stats.row_stats[part], grad_output, grad)
            found = row_stats, row_stats
        elif tile.query.columns > tile.query.narrow_columns:
            found = picks.forward(forward_tile, tile, grad_output, grad)
        else:
            found = forward_tile(tile, grad_output, grad)
        if self._editor and grad_output is not None:
            self._editor.pass_back(grad, out)
        if self.walk.blocks_follow:
            labels = tile.labels if tile.query.loss else tile.with_top_labels(tile.query.results(found[0])).labels
            columns = torch.column_stack(labels) if labels else out.new_empty(len(out), 0, dtype=torch.int64)
            inside = (columns - self._first_class).clamp_(0, out.shape[1] - 1)
            self._found.append((*found, columns, out.gather(1, inside)))
        elif not self.walk.block_sum_dtype:
            self._found.append(found[:1])

    def _across_ranks(self, tile: Readout, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
        """Does what `forward_tile` does. The logits wait in the tile while the ranks merge their statistics."""
        assert tile.query.split
        row_stats = shards.whole_row_stats(tile.query.split, tile, lambda own: self.forward_tile(own, None, out)[1])
        if grad_output is not None:
            self.backward_tile(shards.with_labels_from(self._first_class, tile), row_stats, grad_output, out)
        return row_stats, row_stats

    def finish(self, grads: Head) -> None:
        if self._editor:
            self._editor.write_grads(grads)

    def product_buffer(self, part: slice, grad: Tensor) -> Tensor:
        matrix = grad if grad.ndim == 2 else grad.view(-1, grad.shape[-1])
        if self.rows.index is None:
            return matrix if part is ALL else matrix[part]
        return grad.new_empty((part.stop or self.rows.count) - (part.start or 0), grad.shape[-1])

    def finish_rows(self, part: slice, products: Head, grads: Head) -> None:
        for product, grad in zip(products, grads, strict=True):
            if product is not None and self.rows.index is not None:
                grad.view(-1, grad.shape[-1]).index_copy_(0, self.rows.index[: self.rows.count][part], product)

    def results(self) -> RowResults:
        values, *others = self._found[0] if len(self._found) == 1 else map(torch.cat, zip(*self._found, strict=True))
        if self._loss_weights is not None:
            values = (values[:, FIRST_VALUE_COLUMN:] * self._loss_weights).sum(1)
        return RowResults(values, ForBlocks(*others) if others else None)


def _as_statistics(readout: Readout) -> Readout:
    """Takes a cross-entropy in flat rows."""
    query, loss = readout.query, readout.query.loss
    assert loss
    ones = torch.ones_like(readout.labels[0], dtype=query.dtype)
    weights = (loss.smoothing - 1) * (*readout.weights, ones)[0], -loss.smoothing / readout.classes * ones
    return readout._replace(
        query=replace(query, loss=None),
        weights=weights[: len(query.statistics)],
        valid=None if readout.valid is None else readout.valid != 0,
        class_weights=readout.class_weights if loss.smoothing else None,
    )


def _padded(operand: Tensor | None) -> Any:
    """Makes a contiguous copy, with zeros for more classes."""
    if operand is None:
        return None
    result = operand.new_empty(round_up(len(operand)), *operand.shape[1:])
    result[: len(operand)] = operand
    result[len(operand) :].zero_()
    return result


class CublasBackend(AfterGemm):
    """A cross-entropy has a kernel of its own, and any other query the readout's."""

    has_loss_kernel = True

    def forward_tile(self, tile: Readout, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
        kernels = _kernels.module("cross_entropy" if tile.query.loss else "readout.passes")
        return kernels.forward_tile(self._as_loss(tile) if tile.query.loss else tile, grad_output, out)

    def backward_tile(self, tile: Readout, row_stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
        # The gradient at a loss's labels comes from the first walk.
        task = self._as_loss(tile)._replace(label=None, label_weight=None) if tile.query.loss else tile
        _kernels.kernels_of(task).backward_tile(task, row_stats, grad_output, out)

    def _as_loss(self, tile: Readout) -> CrossEntropy:
        query, label_weight = tile.query, tile.weights[0] if tile.weights else None
        smoothing = query.loss.smoothing if query.loss else 0.0
        return CrossEntropy(
            tile.logits,
            dims=(1,),
            dtype=query.dtype,
            sums=query.is_summed,
            divisor=None,
            scaling=query.scalings[STUDENT],
            label=tile.labels[0],
            label_weight=label_weight,
            valid=tile.valid,
            kept=1.0 - smoothing,
            share=smoothing / self._vocab_size or None,
            class_weights=tile.class_weights if smoothing else None,
        )


class TorchBackend(AfterGemm):
    """For the CPU."""

    has_loss_kernel = False

    def forward_tile(self, tile: Readout, grad_output: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor]:
        row_stats = row_stats_in_torch(tile)
        if grad_output is not None:
            grad_in_torch(tile, row_stats, grad_output, out)
        return row_stats, row_stats

    def backward_tile(self, tile: Readout, row_stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
        grad_in_torch(tile, row_stats, grad_output, out)


def row_stats_in_torch(readout: Readout) -> Tensor:
    """Takes flat rows, as does `grad_in_torch`."""
    row_stats = readout.logits.new_empty(len(readout.logits), readout.query.columns, dtype=readout.query.dtype)
    for part, piece, positions in pieces_of(readout):
        torch.cat(formulas.row_stats(piece, positions), 1, out=row_stats[part])
    return row_stats


def grad_in_torch(readout: Readout, row_stats: Tensor, grad_output: Tensor, out: Tensor) -> None:
    for part, piece, positions in pieces_of(readout):
        factor = cut(grad_output, part).reshape(-1, 1)
        out[part].copy_(formulas.grad_logits(piece, positions, row_stats[part].split(1, 1), factor))
