"""The back end whose two gradient GEMMs run in 8 bits.

The logits' GEMM and the loss are those of `in_gemm`. But e is stored as e5m2, and so only as the *tail*: the label and
each row's likeliest classes, the *picks*, are taken out of it and added exactly after the GEMMs. The weight and the
hidden states are e4m3, with a scale for each feature.

e5m2 spans 31 binades, so each row is stored relative to a *reference* near its largest logit. A block knows that from
the forward pass. A chunk guesses it from the logits of its own labels, and makes a tile of rows again if it was wrong.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_lossfuse._core.query import NO_GRADS, Head
from thunder_lossfuse._head import gemms
from thunder_lossfuse._head.backend import RowResults
from thunder_lossfuse._head.in_gemm import InGemm, uniform_grad
from thunder_lossfuse._head.rows import cut
from thunder_lossfuse._kernels.head import fp8, picks, product
from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, finalize_loss
from thunder_lossfuse._kernels.head.shared import COEFFICIENTS, FIRST_SHIFT
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, HEAD_ROW_STATS, PICK_SLOTS, SAMPLED_CLASSES, TILE_CLASSES
from thunder_lossfuse._planner.walk import round_up
from thunder_lossfuse._platform import torch_internals

_ALIGNMENT = 16  # of each size of an 8-bit GEMM
_OF_PICKS = {"references": 1, "picked_classes": PICK_SLOTS, "picked_values": PICK_SLOTS}  # with their columns


class _Factor(NamedTuple):
    """The small factor of an 8-bit GEMM."""

    matrix: Tensor  # (features, terms), in e4m3
    peaks: Tensor  # of each feature, which is stored as the largest e4m3
    operands: dict[str, dict[str, Any]]  # the kernels' arguments, by the gradient that each operand gives


class Fp8Tail(InGemm):
    def __post_init__(self) -> None:
        given, wanted = self.row_stats, self.readout.query.grad_dtypes or NO_GRADS
        super().__post_init__()
        if not self.walk.from_row_stats:
            vectors = [self._new(self.rows.count, columns) for columns in _OF_PICKS.values()]
        else:
            vectors = [own.contiguous() for own in given[:, HEAD_ROW_STATS:].split([*_OF_PICKS.values()], 1)]
        self._vectors |= dict(zip(_OF_PICKS, vectors, strict=True))
        self._vectors["picked_classes"] = self._vectors["picked_classes"].view(torch.int32)
        self._has_rows_copy = bool(wanted.hidden or wanted.adapter_hidden)
        self._has_classes_copy = bool(wanted.weight or wanted.bias or wanted.adapter_weight)
        self._weights: _Factor | None = None
        self._constants: list[Tensor] = []

    def _new_buffer(self, rows: int, classes: int) -> Tensor:
        """Holds both copies of the tail. The one by rows later takes the product of the other."""
        features = sum(
            round_up(own, _ALIGNMENT) for own in (self._shared["hidden_size"], self._shared["rank"], BIAS_COLUMNS)
        )
        size = max(round_up(classes) * round_up(rows), 2 * features * TILE_CLASSES)
        return self.head.hidden.new_empty(1 + self._has_classes_copy, size, dtype=torch.int8)

    def _tail(self, buffer: Tensor, classes: int) -> dict[str, Any]:
        rows, classes, own = round_up(self._named["num_rows"]), round_up(classes), {"buffer": buffer}
        if self._has_rows_copy:
            own["rows_bytes"] = buffer.as_strided((rows, classes), (classes, 1))
        if self._has_classes_copy:
            own["classes_bytes"] = buffer.as_strided((classes, rows), (rows, 1), buffer.stride(0))
        return own

    def _exponentials(self, buffer: Tensor | None) -> dict[str, Any]:
        named, vocab_size = self._named, self._named["vocab_size"]
        if self.grad_output is not None:
            self._quantize_weights(slice(None))  # first, as it keeps the GPU busy while the host goes on
        self._label_logits()
        if buffer is not None:
            self._guess_references()
        tail = {} if buffer is None else self._tail(buffer, vocab_size)
        gemm = product.Exponentials(named, self.walk.epilogue, tail, has_offers=True)
        self._share_sums(gemm)
        picks.pick_classes(*self._grid, named | gemm.outputs)
        tiles = -(-named["num_rows"] // TILE_CLASSES)
        is_redone = None if buffer is None else self._new(tiles, dtype=torch.int32)
        picks.review_references(tiles, self._grid[1], named | tail | {"is_redone": is_redone})
        if is_redone is not None:
            gemm.again_in_tiles(is_redone)
        return self._of_tiles(gemm) | tail

    def _guess_references(self) -> None:
        """The classes that are labels somewhere nearby are nearly always among a row's likeliest."""
        named = self._named
        sample = named["labels"][:: -(-named["num_rows"] // SAMPLED_CLASSES)].remainder(named["vocab_size"])
        sampled = self.head.map_classes(lambda operand: operand.index_select(0, sample))
        named["references"].copy_(named["row_stats"][:, FIRST_SHIFT.value, None])
        product.raise_references(
            named | {name: getattr(sampled, name) for name in ("weight", "bias", "adapter_weight")}
        )

    def _gradient_of_chunk(self, own: dict[str, Any]) -> dict[str, Any]:
        self._quantize_weights(slice(None))
        self._coefficients(own)
        return {name: own.get(name) for name in ("buffer", "rows_bytes", "classes_bytes")}

    def _block(self, classes: slice) -> dict[str, Any]:
        if not classes.start:
            self._coefficients({"num_tiles": 0, "chunk_stride": 0})
        self._weights = None
        self._quantize_weights(classes)
        own = {"weight": cut(self._named["weight"], classes), "bias": cut(self._named["bias"], classes)}
        tail = self._tail(self._buffer, len(own["weight"]))
        product.tail(self._named | own, classes.start or 0, tail)
        return tail

    def _coefficients(self, own: dict[str, Any]) -> None:
        named, count = self._named, self._named["num_rows"]
        named |= {"coefficients": self._new(count, COEFFICIENTS.value), "tail_factors": self._new(count)}
        named["picked_grads"] = self._new(count, PICK_SLOTS)
        finalize_loss(*self._grid, named | own)

    def add_grads(self, tile: dict[str, Any], part: slice, classes: slice, grads: Head) -> None:
        named = self._named
        first, end, _ = classes.indices(named["vocab_size"])
        picks.take_out_picks(*self._grid, named | tile | {"first_class": first, "num_classes": end - first})
        if not self._constants:
            starts = range(0, named["vocab_size"] + fp8.PROGRAM_CLASSES.value, fp8.PROGRAM_CLASSES.value)
            arange = torch.arange(
                starts.start, starts.stop, starts.step, dtype=torch.int32, device=self.head.hidden.device
            )
            self._constants = [self._new(()).fill_(1), arange.clamp_(max=named["vocab_size"])]
        if self._has_rows_copy:
            self._add_row_grads(tile["rows_bytes"], first, end, grads)
        if self._has_classes_copy:
            self._add_class_grads(tile, first, end, bool(part.start), grads)
        if end == named["vocab_size"]:
            self._weights = None if self.walk.from_row_stats else self._weights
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
                whole = named["weight" if name == "hidden" else "adapter_weight"]
                arguments |= {"grad": getattr(grads, name), "operand": whole}
            fp8.finish_row_grads(_programs(named["num_rows"], PROGRAM_ROWS.value, operand), self._grid[1], arguments)

    def _add_class_grads(self, tile: dict[str, Any], first: int, end: int, accumulate: bool, grads: Head) -> None:
        named, device = self._named, self._grid[1]
        if not first:
            named["states"] = self._quantize_states()
            named["sorted_classes"], named["order"] = named["picked_classes"].view(-1).sort(stable=True)
            named["first_picks"] = torch.searchsorted(named["sorted_classes"], self._constants[1], out_int32=True)
        states, room = named["states"], tile["buffer"][0].view(torch.bfloat16)
        features = len(states.matrix)
        most = len(room) // features // TILE_CLASSES * TILE_CLASSES
        for piece in gemms.slices(round_up(end - first), most):
            tail = tile["classes_bytes"][piece]
            own = self._multiply(tail, states, room.as_strided((len(tail), features), (features, 1)))
            count = min(len(tail), end - first - piece.start)
            own |= {"first_class": first + piece.start, "num_classes": count, "accumulate": int(accumulate)}
            for name, operand in states.operands.items():
                programs = _programs(count, fp8.PROGRAM_CLASSES.value, operand)
                fp8.finish_class_grads(programs, device, named | own | operand | {"grad": getattr(grads, name)})

    def _multiply(self, tail: Tensor, factor: _Factor, out: Tensor) -> dict[str, Any]:
        torch_internals.fp8_mm(tail.view(torch.float8_e5m2), factor.matrix.T, self._constants[0], out)
        return {"product": out, "product_stride": out.stride(0), "peaks": factor.peaks}

    def _quantize_weights(self, classes: slice) -> None:
        if self._weights is None and self._has_rows_copy:
            weights = {"hidden": self.head.weight, "adapter_hidden": self.head.adapter_weight}
            wanted = [name for name in weights if getattr(self.walk.grad_dtypes, name)]
            self._weights = _quantized({name: weights[name][classes] for name in wanted}, None)

    def _quantize_states(self) -> _Factor:
        named, wanted = self._named, self.walk.grad_dtypes
        states = {"weight": named["hidden"], "adapter_weight": named.get("adapter_hidden")}
        if wanted.bias:
            states["bias"] = named["hidden"].new_full((named["num_rows"], BIAS_COLUMNS), 1 / BIAS_COLUMNS)
        factor = _quantized({name: own for name, own in states.items() if getattr(wanted, name)}, named["tail_factors"])
        for operand in factor.operands.values() if "smoothing" in named else ():
            operand["uniform_grad"] = uniform_grad(named["coefficients"], operand["operand"])
        return factor

    def results(self) -> RowResults:
        """Only blocks read the picks."""
        values, row_stats, kept = super().results()
        if self.grad_output is None:
            row_stats = torch.cat([row_stats, *[self._vectors[name].view(torch.float32) for name in _OF_PICKS]], 1)
        return RowResults(values, row_stats, kept)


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
        fp8.find_peaks(_programs(len(like), fp8.PEAK_ROWS.value, operand), like.get_device(), arguments)
        fp8.quantize(_programs(len(like), TILE_CLASSES, operand), like.get_device(), arguments)
    return _Factor(factor, peaks, operands)


def _programs(rows: int, step: int, operand: dict[str, Any]) -> int:
    return -(-rows // step) * -(-operand["width"] // fp8.FEATURES.value)
