"""The back end whose two gradient GEMMs run in 8 bits.

The logits' GEMM and the loss are those of `in_gemm`. But e is stored as e5m2, and so only as the *tail*: the label and
each row's likeliest classes, the *picks*, are taken out of it and added exactly after the GEMMs. The weight and the
hidden states are e4m3, with a scale for each feature.

e5m2 spans 31 binades, so each row is stored relative to a *reference* near its largest logit. A block knows that from
the forward pass. A chunk guesses it from the logits of its own labels, and makes a tile of rows again if it was wrong.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.query import NO_GRADS, Head
from thunder_lossfuse._head import gemms
from thunder_lossfuse._head.backend import RowResults
from thunder_lossfuse._head.in_gemm import InGemm, uniform_grad
from thunder_lossfuse._head.rows import ALL, cut
from thunder_lossfuse._kernels.head import fp8, picks, product
from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, finalize_loss
from thunder_lossfuse._kernels.head.shared import CLASSES, COEFFICIENTS, GRADS, PICKS, VALUES
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, HEAD_ROW_STATS, PICK_SLOTS, SAMPLED_CLASSES, TILE_CLASSES
from thunder_lossfuse._planner.walk import round_up
from thunder_lossfuse._platform import torch_internals

_ALIGNMENT = 16  # of each size of an 8-bit GEMM
_SORT_BYTES = 40 * PICK_SLOTS  # that a row's picks take while they are sorted
_Tail = dict[str, Tensor]  # flat buffers of words, for its copies "by_rows" and "by_classes"


class _Factor(NamedTuple):
    """The small factor of an 8-bit GEMM."""

    matrix: Tensor  # (features, terms), in e4m3
    peaks: Tensor  # of each feature, which is stored as the largest e4m3
    operands: dict[str, dict[str, Any]]  # the kernels' arguments, by the gradient that each operand gives


class Fp8Tail(InGemm):
    def __post_init__(self) -> None:
        wanted = self.readout.query.grad_dtypes or NO_GRADS
        self._trains_rows = bool(wanted.hidden or wanted.adapter_hidden)
        self._trains_classes = bool(wanted.weight or wanted.bias or wanted.adapter_weight)
        has_chunks = self.grad_output is not None and (self.walk.kept_rows or not self.walk.from_row_stats)
        self._weights = self._quantized_weights(ALL) if has_chunks else None  # first, to keep the GPU busy meanwhile
        super().__post_init__()
        self._vectors["picks"] = self._picks = self._new(self.rows.count, PICKS.value)
        if self.walk.from_row_stats:
            self._picks[:, : GRADS.value] = self.row_stats[:, HEAD_ROW_STATS:]
        self._earlier_peaks: Tensor | None = None  # while the weight's gradient holds a product that is not yet scaled

    def _new_buffer(self, rows: int, classes: int) -> _Tail:
        """The copy by rows later takes the product of the other, so it exists even if no gradient reads it."""
        features = self._shared["hidden_size"] + self._shared["rank"] + 3 * _ALIGNMENT
        words = max(round_up(classes) * round_up(rows), 2 * features * TILE_CLASSES) // 4
        names = ("by_rows", "by_classes")[: 1 + self._trains_classes]
        return {name: self._new(words, dtype=torch.int32) for name in names}

    def _copies(self, tail: _Tail) -> _Tail:
        return tail if self._trains_rows else {"by_classes": tail["by_classes"]}

    def _exponentials(self, buffer: _Tail | None) -> dict[str, Any]:
        named, device = self._named, self._grid[1]
        count, copies = named["num_rows"], self._copies(buffer) if buffer else {}
        if buffer:
            self._guess_references()
        else:
            self._label_logits()
        gemm = product.Exponentials(named, self.walk.epilogue, copies, has_offers=True)
        self._share_sums(gemm)
        picks.pick_classes(-(-count // picks.PICKING_ROWS.value), device, named | gemm.outputs)
        tiles = -(-count // TILE_CLASSES)
        is_redone = self._new(tiles, dtype=torch.int32) if buffer else None
        picks.review_references(tiles, device, named | copies | {"is_redone": is_redone})
        if is_redone is not None:
            gemm.again_in_tiles(is_redone)
        return self._of_tiles(gemm) | {"tail": buffer}

    def _guess_references(self) -> None:
        """The classes that are labels somewhere nearby nearly always include one of a row's likeliest."""
        named, step = self._named, -(-self._named["num_rows"] // SAMPLED_CLASSES)
        sample = self._new(-(-named["num_rows"] // step), dtype=torch.int64)
        self._label_logits(sample=sample, sample_step=step)
        operands = {name: named[name] for name in ("weight", "bias", "adapter_weight") if named[name] is not None}
        product.raise_references(named | {name: own.index_select(0, sample) for name, own in operands.items()})

    def _gradient_of_chunk(self, own: dict[str, Any]) -> _Tail:
        self._coefficients(own)
        return own["tail"]

    def _block(self, classes: slice) -> _Tail:
        own = {"weight": cut(self._named["weight"], classes), "bias": cut(self._named["bias"], classes)}
        self._weights = None  # before the next are allocated
        product.tail(self._named | own, classes.start or 0, self._copies(self._buffer))
        self._weights = self._quantized_weights(classes)
        if not classes.start:
            self._coefficients({"num_tiles": 0, "chunk_stride": 0})
        return self._buffer

    def _coefficients(self, own: dict[str, Any]) -> None:
        named, count = self._named, self._named["num_rows"]
        named |= {"coefficients": self._new(count, COEFFICIENTS.value), "tail_factors": self._new(count)}
        finalize_loss(*self._grid, named | own)

    def add_grads(self, tile: _Tail, part: slice, classes: slice, grads: Head) -> None:
        named = self._named
        first, end, _ = classes.indices(named["vocab_size"])
        picks.take_out_picks(
            *self._grid, named | self._copies(tile) | {"first_class": first, "num_classes": end - first}
        )
        if self._weights:
            self._add_row_grads(_matrix(tile["by_rows"], named["num_rows"], end - first), first, end, grads)
        if self._trains_classes:
            if not first:
                named["states"] = self._quantized_states(part)
            self._add_class_grads(tile, part, first, end, grads)
        if end == named["vocab_size"]:
            named.clear()

    def _add_row_grads(self, tail: Tensor, first: int, end: int, grads: Head) -> None:
        named, weights, is_last = self._named, self._weights, end == self._named["vocab_size"]
        assert weights
        own = self._multiply(tail, weights, self._new(len(tail), len(weights.matrix), dtype=torch.bfloat16))
        for name, operand in weights.operands.items():
            if not first and not is_last:  # blocks have no adapter
                named["total"] = self._new(named["num_rows"], operand["width"])
            arguments = named | own | operand | {"accumulate": int(first > 0)}
            if is_last:  # the picks are among all classes
                arguments |= {"grad": getattr(grads, name), "operand": named[name.replace("hidden", "weight")]}
            fp8.finish_row_grads(_programs(named["num_rows"], PROGRAM_ROWS.value, operand), self._grid[1], arguments)

    def _add_class_grads(self, tile: _Tail, part: slice, first: int, end: int, grads: Head) -> None:
        named, states = self._named, self._named["states"]
        tail, features = _matrix(tile["by_classes"], end - first, named["num_rows"])[: end - first], len(states.matrix)
        is_first_chunk = not self.walk.from_row_stats and not part.start and part.stop not in (None, self.rows.count)
        is_alone = grads.weight is not None and grads.weight.shape[1] == features and "smoothing" not in named
        if is_first_chunk and is_alone and grads.weight.dtype is torch.bfloat16:  # the next chunk's pass scales it too
            self._earlier_peaks = self._multiply(tail, states, grads.weight)["peaks"]
            return
        room = tile["by_rows"].view(torch.bfloat16)
        for piece in gemms.slices(len(tail), len(room) // features // TILE_CLASSES * TILE_CLASSES):
            count = piece.stop - piece.start
            own = self._multiply(tail[piece], states, room.as_strided((count, features), (features, 1)))
            own |= {"first_class": first + piece.start, "num_classes": count, "earlier_peaks": self._earlier_peaks}
            own["first_tile"] = piece.start // TILE_CLASSES  # among those of the tail
            for name, operand in states.operands.items():
                arguments = own | operand | {"grad": getattr(grads, name), "accumulate": int(bool(part.start))}
                fp8.add_class_grads(_programs(count, fp8.PROGRAM_CLASSES.value, operand), self._grid[1], arguments)
        self._earlier_peaks = None

    def finish(self, grads: Head) -> None:
        """Adds the exact terms to the parameters' gradients, for as many rows at once as the tail has left room for."""
        if not self._trains_classes:
            return
        vars(self).pop("_buffer", None)
        self._weights, walk, device = None, self.walk, self._grid[1]
        room = 2 * round_up(walk.rows) * round_up(walk.classes) + 2 * walk.kept_rows * self._shared["vocab_size"]
        most = room // (2 * (self._shared["hidden_size"] + self._shared["rank"]) + _SORT_BYTES)
        for part in gemms.slices(self.rows.count, max(most, walk.rows)):
            own_picks = self._picks[part]
            classes, order = own_picks[:, CLASSES.value : VALUES.value].reshape(-1).sort(stable=True)
            named = {"picks": own_picks, "sorted_classes": classes, "order": order, "num_picks": len(order)}
            for name, states in self._states(part).items():
                own = {"operand": states, "operand_stride": states.stride(0), "width": states.shape[1]}
                own |= {"grad": getattr(grads, name), "vocab_size": self._shared["vocab_size"]}
                programs = _programs(len(order), fp8.SORTED_PICKS.value, own, fp8.PICKS_FEATURES.value)
                fp8.add_picks(programs, device, named | own)

    def _multiply(self, tail: Tensor, factor: _Factor, out: Tensor) -> dict[str, Any]:
        torch_internals.fp8_mm(tail, factor.matrix.T, self._one, out)
        return {"product": out, "product_stride": out.stride(0), "peaks": factor.peaks}

    @cached_property
    def _one(self) -> Tensor:
        return self.head.hidden.new_ones((), dtype=torch.float32)

    def _quantized_weights(self, classes: slice) -> _Factor | None:
        wanted = self.walk.grad_dtypes
        weights = {"hidden": self.head.weight, "adapter_hidden": self.head.adapter_weight}
        matrices = {name: cut(weight, classes) for name, weight in weights.items() if getattr(wanted, name)}
        return _quantized(matrices, None) if matrices else None

    def _states(self, part: slice) -> dict[str, Tensor]:
        """Returns some rows of each parameter's other factor. A bias's has columns that add up to 1."""
        wanted, named, states = self.walk.grad_dtypes, self._named, {}
        for name, source in (("weight", "hidden"), ("adapter_weight", "adapter_hidden")):
            if getattr(wanted, name):
                states[name] = named[source] if named else self.rows.matrix(part, getattr(self.head, source))
        if wanted.bias:
            count = len(range(self.rows.count)[part])
            states["bias"] = self.head.hidden.new_full((count, BIAS_COLUMNS), 1 / BIAS_COLUMNS)
        return states

    def _quantized_states(self, part: slice) -> _Factor:
        factor = _quantized(self._states(part), self._named["tail_factors"])
        for operand in factor.operands.values() if "smoothing" in self._named else ():
            operand["uniform_grad"] = uniform_grad(self._named["coefficients"], operand["operand"])
        return factor

    def results(self) -> RowResults:
        """Only a backward pass reads the picks."""
        results = super().results()
        if self.grad_output is not None:
            return results
        return results._replace(row_stats=torch.cat((results.row_stats, self._picks[:, : GRADS.value]), 1))


def _matrix(words: Tensor, rows: int, columns: int) -> Tensor:
    """Views a copy of the tail, with its padding."""
    return words.view(torch.float8_e5m2).as_strided((round_up(rows), round_up(columns)), (round_up(columns), 1))


def _quantized(matrices: dict[str, Tensor], row_factors: Tensor | None) -> _Factor:
    """The features that pad the factor stay as they are allocated, since nothing reads their columns of the product."""
    operands, features, like = {}, 0, next(iter(matrices.values()))
    for name, matrix in matrices.items():
        sizes = {"count": len(matrix), "width": matrix.shape[1], "operand_stride": matrix.stride(0)}
        operands[name] = sizes | {"operand": matrix, "first_feature": features}
        features += round_up(matrix.shape[1], _ALIGNMENT)
    peaks = like.new_zeros(features, dtype=torch.float32)
    factor = like.new_empty(features, round_up(len(like)), dtype=torch.float8_e4m3fn)
    for operand in operands.values():
        arguments = operand | {"row_factors": row_factors, "peaks": peaks, "factor": factor}
        for launch in (fp8.find_peaks, fp8.quantize):
            launch(_programs(len(like), TILE_CLASSES, operand), like.get_device(), arguments)
    return _Factor(factor, peaks, operands)


def _programs(rows: int, step: int, operand: dict[str, Any], features: int = fp8.FEATURES.value) -> int:
    return -(-rows // step) * -(-operand["width"] // features)
