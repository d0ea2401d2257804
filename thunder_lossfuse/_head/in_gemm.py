"""The back end with the softmax inside the logits' GEMM, in which no pass reads or writes the logits.

A chunk holds e = exp(z - shift) for each class but the label, whose own logit is the shift. With a factor for each row,
e is the logits' gradient, so the other two GEMMs read it as it is, and the factor goes into their small operands.
"""

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import STUDENT, Edits, Head, Scaling
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._head import gemms, ranks
from thunder_lossfuse._head.backend import Backend, Kept, RowResults, Tile
from thunder_lossfuse._head.rows import ALL, cut
from thunder_lossfuse._kernels import readable
from thunder_lossfuse._kernels.head import masks, product
from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, finalize_grads, finalize_loss, gather_label_logits
from thunder_lossfuse._kernels.head.shared import COEFFICIENTS, LOGIT, ROW_STATS, SHIFT, SUM_EXP, UNIFORM
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, TILE_CLASSES
from thunder_lossfuse._planner.walk import round_up

_UNIFORM_ROWS = 2  # that smoothing adds to a chunk
_COLUMN_BITS = 16  # the low ones of an argmax's key


class InGemm(Backend):
    """The kernels take their arguments by name, from `_shared` for the walk and from `_named` for the current rows."""

    def __post_init__(self) -> None:
        walk, head, readout, count = self.walk, self.head, self.readout, self.rows.count
        query, grad_output, active = readout.query, self.grad_output, readout.valid
        if grad_output is not None and not query.loss:  # a log-probability is a negative cross-entropy
            weights = readout.weights[query.trained[0].weight or 0]
            grad_output = grad_output * -weights.float()
            if self.rows.has_ignored:
                active = weights != 0 if active is None else (weights != 0) & active
        self._new = partial(head.hidden.new_empty, dtype=torch.float32)
        split = self._split = query.split
        self._vectors: dict[str, Any] = {
            "labels": readable(readout.labels[0] - split.start if split else readout.labels[0]),
            "label_weights": readout.weights[0] if query.loss and readout.weights else None,
            "valid": readout.valid,
            "active": active,
            "grad_output": readable(grad_output) if isinstance(grad_output, Tensor) else None,
            "row_stats": _own_columns(self.row_stats) if walk.from_row_stats else self._new(count, ROW_STATS.value),
            "losses": None if walk.from_row_stats else self._new(count),
        }
        scale, cap = vars(query.scalings[STUDENT]).values()
        self._shared: dict[str, Any] = {
            "weight": head.weight,
            "bias": readable(head.bias),
            "adapter_weight": head.adapter_weight,
            "vocab_size": head.weight.shape[0],
            "shard_start": split.start if split else 0,
            "all_classes": split.classes if split else head.weight.shape[0],
            "hidden_size": head.weight.shape[1],
            "weight_stride": head.weight.stride(0),
            "rank": 0 if head.adapter_weight is None else head.adapter_weight.shape[1],
            "adapter_stride": 0 if head.adapter_weight is None else head.adapter_weight.stride(0),
            # A batch without ignored rows has no index, and must not need another binary.
            "index": self._vectors["labels"] if self.rows.index is None else self.rows.index,
            "has_index": int(self.rows.index is not None),
            "grad_scale": grad_output if isinstance(grad_output, float) else 1.0,
            "grad_output_stride": grad_output.ndim if isinstance(grad_output, Tensor) else 0,
            "scale": None if scale == 1 else float(scale),
            "cap": None if cap is None else float(cap),
        }
        if query.edits:
            self._shared |= _of_edits(query.edits, head, query.scalings[STUDENT])
        self._more_rows, self._epilogues = 0, list[dict[str, Tensor]]()
        if query.loss and query.loss.smoothing:
            # The uniform target is linear in the logits, so its term needs only the mean class.
            ones = head.weight.new_ones(len(head.weight), BIAS_COLUMNS)
            self._shared["mean_weight"] = _weighted_sums(ones, head.weight)[0].div_(len(head.weight))
            self._shared["mean_bias"] = None if head.bias is None else head.bias.mean(dtype=torch.float32)
            self._shared["smoothing"] = query.loss.smoothing
            if walk.kept_rows or (not walk.from_row_stats and (walk.grad_dtypes.weight or walk.grad_dtypes.bias)):
                self._more_rows = _UNIFORM_ROWS

    @cached_property
    def _buffer(self) -> Any:
        """It is not allocated before the rows that were kept have made room."""
        return self._new_buffer(self.walk.buffer_rows, self.walk.classes)

    def _new_buffer(self, rows: int, classes: int) -> Any:
        return self.head.hidden.new_empty(rows + self._more_rows, round_up(classes))

    def tile(self, part: slice, classes: slice) -> Any:
        if not classes.start:
            self._begin_rows(part)
        is_kept = self.walk.kept_rows and not part.start
        if self.walk.from_row_stats:
            return self._gradient_of_chunk(self.kept.take()) if is_kept else self._block(classes)
        if self.grad_output is not None:
            return self._gradient_of_chunk(self._exponentials(self._buffer))
        named = self._named
        own = self._exponentials(self._new_buffer(named["num_rows"], named["vocab_size"]) if is_kept else None)
        finalize_loss(*self._grid, named | own | {"chunk": None})
        if is_kept:
            self.kept = Kept(self.walk, self.rows, own)
        named.clear()
        return None

    def _begin_rows(self, part: slice) -> None:
        head, rows, first_row = self.head, self.rows, part.start or 0
        count = (part.stop or rows.count) - first_row
        # The kernels read only `count` rows of a vector, so the first rows need no views, for which the GPU would wait.
        is_cut = first_row or (self._split and part is not ALL)
        vectors = {name: cut(own, part) for name, own in self._vectors.items()} if is_cut else self._vectors
        self._named: dict[str, Any] = self._shared | vectors | {"num_rows": count, "first_row": first_row}
        named, self._grid = self._named, (-(-count // PROGRAM_ROWS.value), head.hidden.get_device())
        if rows.index is not None and head.hidden.is_contiguous() and not self.walk.from_row_stats:
            # The first kernel fills it.
            named["hidden"], named["all_hidden"] = head.hidden.new_empty(count, head.hidden.shape[-1]), head.hidden
        else:
            named["hidden"] = rows.matrix(part, head.hidden)
        if head.adapter_hidden is not None:
            named["adapter_hidden"] = rows.matrix(part, head.adapter_hidden)
        if head.replaced is not None:
            named["masks"] = masks.of(rows.matrix(part, head.replaced), named["vocab_size"])

    def _exponentials(self, buffer: Any) -> dict[str, Any]:
        """Returns the kernels' arguments for what it has made."""
        named = self._named
        chunk = {} if buffer is None else {"chunk": gemms.as_tile(buffer, named["num_rows"], named["vocab_size"])}
        self._label_logits()
        gemm = product.Exponentials(named, self.walk.epilogue, chunk)
        self._share_sums(gemm)
        return self._of_tiles(gemm) | chunk

    def _label_logits(self, **more: object) -> None:
        named = self._named
        named["overflowed"] = self._new((), dtype=torch.int32)
        own = {} if "all_hidden" in named else {"all_hidden": named["hidden"], "has_index": 0}
        gather_label_logits(*self._grid, named | own | more)
        if self._split:
            ranks.summed(self._split, named["row_stats"])

    def _share_sums(self, gemm: product.Exponentials) -> None:
        """Adds up the ranks' sums of e under the highest shift of each row, which an overflow may have raised."""
        if self._split:
            named, own_shift = self._named, self._named["row_stats"][:, SHIFT.value]
            shifts, sums = ranks.gathered(self._split, torch.stack((own_shift, gemm.tile_sums.sum(0)))).unbind(1)
            shift = shifts.amax(0)
            named["all_ranks_sums"] = sums.where(shifts == shift, sums * (shifts - shift).exp()).sum(0)
            named["overflowed"].copy_((own_shift != shift).any())
            own_shift.copy_(shift)
            gemm.again()

    def _of_tiles(self, gemm: product.Exponentials) -> dict[str, Any]:
        if gemm.kept:
            self._epilogues.append({name: _of_whole_rows(name, own, self._split) for name, own in gemm.kept.items()})
        sums = {"tile_sums": gemm.tile_sums, "all_ranks_sums": self._named.get("all_ranks_sums")}
        return sums | {"num_tiles": len(gemm.tile_sums), "chunk_stride": 0}

    def _gradient_of_chunk(self, own: dict[str, Any]) -> Any:
        named, wanted, more, chunk = self._named, self.walk.grad_dtypes, self._more_rows, own["chunk"]
        count, vocab_size, hidden = named["num_rows"], named["vocab_size"], named["hidden"]
        named["coefficients"], named["has_exponentials"] = self._new(count, COEFFICIENTS.value), True
        own["chunk_stride"] = chunk.stride(0)
        if wanted.adapter_weight:  # beside an adapter, the other weight is frozen
            own |= self._of_adapter()
        scaled = ones = None
        if wanted.weight or wanted.adapter_weight:
            scaled = hidden.new_empty(count + more, named["rank"] if wanted.adapter_weight else hidden.shape[1])
        if wanted.bias:
            ones = hidden.new_empty(count + more, BIAS_COLUMNS)
        finalize_loss(*self._grid, named | own | {"scaled_hidden": scaled, "scaled_ones": ones})
        extended = gemms.as_tile(chunk, count + more, vocab_size) if more else chunk
        if more:
            _add_uniform_rows(extended, hidden, named["coefficients"], scaled, ones)
        return Tile(chunk, extended, scaled, scaled, ones)

    def _block(self, classes: slice) -> Any:
        """A block holds the logits' gradient itself."""
        named, count = self._named, self._named["num_rows"]
        if not classes.start:
            named["coefficients"] = self._new(count, COEFFICIENTS.value)
            finalize_loss(*self._grid, named | {"num_tiles": 0, "chunk_stride": 0})
            if self.walk.grad_dtypes.bias:
                named["ones"] = named["hidden"].new_full((count, BIAS_COLUMNS), 1 / BIAS_COLUMNS)
        own = {"weight": cut(named["weight"], classes), "bias": cut(named["bias"], classes)}
        block = self._buffer[:count, : len(own["weight"])]
        product.gradient(named | own, classes.start or 0, block)
        return Tile(block, block, named["hidden"], None, named.get("ones"))

    def _of_adapter(self) -> dict[str, Any]:
        """The arguments with which a kernel takes the adapter for the layer."""
        names = {"hidden": "adapter_hidden", "weight": "adapter_weight", "hidden_size": "rank"}
        return {name: self._named[own] for name, own in (names | {"weight_stride": "adapter_stride"}).items()}

    def product_buffer(self, part: slice, grad: Tensor) -> Tensor:
        return self._new(self._named["num_rows"], grad.shape[-1])

    def finish_rows(self, part: slice, products: Head, grads: Head) -> None:
        own = {"product": products.hidden, "grad_hidden": grads.hidden}
        if "has_exponentials" in self._named:
            finalize_grads(*self._grid, self._named | own | {"grad_weight": grads.weight, "grad_bias": grads.bias})
        elif products.hidden is not None:  # it is complete
            finalize_grads(*self._grid, self._named | own | {"coefficients": None})
        if grads.adapter_hidden is not None or grads.adapter_weight is not None:
            own = {"product": products.adapter_hidden, "grad_hidden": grads.adapter_hidden}
            finalize_grads(*self._grid, self._named | self._of_adapter() | own | {"grad_weight": grads.adapter_weight})
        self._named.clear()

    def results(self) -> RowResults:
        """The columns before a query's values are for the back ends that read logits, and stay 0."""
        query, losses, row_stats = self.readout.query, self._vectors["losses"], self._vectors["row_stats"]
        if query.loss or self.row_stats is not None:  # with given statistics, only the gradient is wanted
            return RowResults(losses, row_stats, self.kept)
        sums = {name: torch.cat([part[name] for part in self._epilogues]) for name in self.walk.epilogue}
        columns = losses.new_zeros(len(losses), query.columns)
        logit, shift, sum_exp = (row_stats[:, column.value] for column in (LOGIT, SHIFT, SUM_EXP))
        for values, statistic in zip(query.values(columns), query.statistics, strict=True):
            if statistic.name == "logsumexp":
                torch.where(shift == torch.inf, shift, shift + sum_exp.log(), out=values)
            elif statistic.name in ("logit", "argmax"):
                values.copy_(sums.get(statistic.name, logit))
            elif statistic.name == "log_prob":
                values.sub_(losses)
            elif statistic.name == "log_prob_sum":
                torch.sub(sums["log_prob_sum"], shift + sum_exp.log(), alpha=self.readout.classes, out=values)
            else:
                moment = sums["cross_entropy"] + (logit - shift) * (logit - shift).exp()
                torch.sub(sum_exp.log(), moment / sum_exp, out=values)
        valid = self.readout.valid
        return RowResults(columns if valid is None else columns.masked_fill_(~valid[:, None], 0), row_stats, self.kept)


def _of_edits(edits: Edits, head: Head, scaling: Scaling) -> dict[str, Any]:
    """The kernels edit the logits after their scaling. The edits' own tanh becomes the cap."""
    named: dict[str, Any] = {}
    if edits.tanh_scale:
        named = {"scale": edits.tanh_scale, "cap": scaling.scale, "offset": (head.offset * scaling.scale).contiguous()}
    if edits.filler is not None:
        filler = edits.filler * scaling.scale
        filler = filler if scaling.cap is None else scaling.cap * math.tanh(filler)
        # An e of 0 needs no further work to stop its gradient, which spares the epilogue a fifth of its instructions.
        named["filler"] = None if filler < torch.finfo(torch.float32).min else filler
    return named


def _own_columns(row_stats: Tensor) -> Tensor:
    """Those of a tail in 8 bits may follow."""
    return row_stats if row_stats.shape[1] == ROW_STATS.value else row_stats[:, : ROW_STATS.value].contiguous()


def _of_whole_rows(name: str, tiles: Tensor, split: Split | None) -> Tensor:
    """Merges what the epilogue has kept of each tile. For an argmax, that gives the first likeliest class."""
    if name != "argmax":
        return ranks.gathered(split, tiles.sum(0)).sum(0) if split else tiles.sum(0)
    from_last = tiles.to(torch.uint8)
    tile = tiles.bitwise_right_shift_(_COLUMN_BITS).argmax(0, keepdim=True)
    best = tile * TILE_CLASSES + (TILE_CLASSES - 1) - from_last.gather(0, tile)
    if split:
        keys, classes = ranks.gathered(split, torch.cat((tiles.gather(0, tile), best + split.start))).unbind(1)
        best = classes.gather(0, keys.argmax(0, keepdim=True))
    return best[0]


def _add_uniform_rows(
    chunk: Tensor, hidden: Tensor, coefficients: Tensor, scaled: Tensor | None, ones: Tensor | None
) -> None:
    """Fills the last rows of the factors of the weight's and the bias's gradients with the uniform target's term.

    It cancels much of the softmax's, so it must meet that inside the GEMM, before anything is rounded.
    """
    chunk[-_UNIFORM_ROWS:] = 1
    if scaled is not None:
        _split(uniform_grad(coefficients, hidden), scaled[-_UNIFORM_ROWS:])
    if ones is not None:
        _split(coefficients[:, UNIFORM.value].sum(), ones[-_UNIFORM_ROWS:].zero_()[:, 0])


def uniform_grad(coefficients: Tensor, hidden: Tensor) -> Tensor:
    """Returns what the uniform target adds to each class's row of the weight's gradient."""
    parts = hidden.new_zeros(len(hidden), BIAS_COLUMNS)
    _split(coefficients[:, UNIFORM.value], parts.T[:_UNIFORM_ROWS])
    return _weighted_sums(parts, hidden).sum(0)


def _weighted_sums(weights: Tensor, matrix: Tensor) -> Tensor:
    """Of the matrix's rows, for each column of `weights`."""
    sums = matrix.new_empty(BIAS_COLUMNS, matrix.shape[1], dtype=torch.float32)
    return gemms.grad_weight(weights, matrix, sums, accumulate=False)


def _split(values: Tensor, out: Tensor) -> None:
    """Into two parts, which together have 16 bits."""
    high, low = out.unbind()
    torch.sub(values, high.copy_(values), out=low)
