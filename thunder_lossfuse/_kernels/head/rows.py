"""The work on each row around the head's GEMMs: its shift before them, its loss between, its label's term after."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._core.tasks import Scaling
from thunder_lossfuse._kernels import direct, head
from thunder_lossfuse._kernels.head.shared import (
    COEFFICIENTS,
    FACTOR,
    FIRST_SHIFT,
    LOGIT,
    LONE,
    MEAN,
    REMAINDER,
    REST,
    SHIFT,
    STATISTICS,
    TOTAL,
    UNIFORM,
    scaled,
    scaling_of,
    slope,
)
from thunder_lossfuse._kernels.logits import INF, exp

_ROWS, _COLUMNS, _SUMS = tl.constexpr(16), tl.constexpr(256), tl.constexpr(128)  # of a program's tiles
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_BIAS_COLUMNS, _TILE_CLASSES = tl.constexpr(head.BIAS_COLUMNS), tl.constexpr(head.TILE_CLASSES)


@dataclass(frozen=True)
class Targets:
    """A value for each row, in contiguous vectors."""

    labels: Tensor
    label_weights: Tensor | None
    valid: Tensor | None  # the rows that are not ignored
    active: Tensor | None  # those of them that have a gradient


@triton.jit
def _own_rows(labels: tl.tensor, rows: tl.int32, classes: tl.int32) -> tl.tuple:
    """Returns this program's rows, which of them exist, their labels, and which of those are in range."""
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    label = tl.load(labels + row, row < rows, -1)
    return row, row < rows, label, (label >= 0) & (label < classes)


@triton.jit
def _among(mask: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return exists if mask is None else tl.load(mask + row, exists, 0) != 0


@triton.jit
def _in_rows(matrix: tl.tensor, row: tl.tensor, stride: tl.int64, column: tl.tensor) -> tl.tensor:
    return matrix + (row * stride)[:, None] + column[None, :]


@triton.jit(
    do_not_specialize=["rows", "classes", "first_row", "has_index"],
    do_not_specialize_on_alignment=["index", "bias", "labels", "valid", "statistics", "overflowed"],
)
def head_start(
    hidden: tl.tensor,
    index: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    valid: tl.tensor,
    statistics: tl.tensor,
    overflowed: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    width: tl.int32,
    weight_stride: tl.int64,
    first_row: tl.int64,
    has_index: tl.int32,
    scale: tl.tensor,
    cap: tl.tensor,
    mean_weight: tl.tensor,
    mean_bias: tl.tensor,
    adapter_states: tl.tensor,
    adapter_weight: tl.tensor,
    rank: tl.int32,
    adapter_stride: tl.int64,
) -> None:
    row, exists, label, in_range = _own_rows(labels, rows, classes)
    is_gathered = row < rows * has_index
    place = tl.load(index + first_row + row, is_gathered, row)
    terms, mean = tl.zeros((_ROWS, _COLUMNS), tl.float32), tl.zeros((_ROWS,), tl.float32)
    for start in range(0, width, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        inside = (column < width)[None, :]
        own = tl.load(_in_rows(hidden, place, width, column), exists[:, None] & inside, 0.0)
        at_label = tl.load(_in_rows(weight, label, weight_stride, column), in_range[:, None] & inside, 0.0)
        tl.store(_in_rows(states, row, width, column), own, is_gathered[:, None] & inside)
        terms += own.to(tl.float32) * at_label.to(tl.float32)
        if mean_weight is not None:
            mean += tl.sum(own.to(tl.float32) * tl.load(mean_weight + column, column < width, 0.0)[None, :], 1)
    if adapter_weight is not None:
        for start in range(0, rank, _COLUMNS):
            column = start + tl.arange(0, _COLUMNS)
            mask = in_range[:, None] & (column < rank)[None, :]
            own = tl.load(_in_rows(adapter_states, row, rank, column), mask, 0.0).to(tl.float32)
            terms += own * tl.load(_in_rows(adapter_weight, label, adapter_stride, column), mask, 0.0).to(tl.float32)
    if mean_bias is not None:
        mean += tl.load(mean_bias)
    if mean_weight is not None:
        tl.store(statistics + row * STATISTICS + MEAN, scaled(mean, scale, None), exists)
    logit = tl.sum(terms, 1)
    if bias is not None:
        logit += tl.load(bias + label, in_range, 0.0).to(tl.float32)
    logit = tl.where(in_range, scaled(logit, scale, cap), float("nan"))
    # Without a finite logit the row overflows, and so takes its max. An ignored row's e is 0.
    shift = tl.where(_among(valid, row, exists), tl.where(tl.abs(logit) < INF, logit, _LOWEST), INF)
    tl.store(statistics + row * STATISTICS + LOGIT, logit, exists)
    tl.store(statistics + row * STATISTICS + FIRST_SHIFT, shift, exists)
    tl.store(statistics + row * STATISTICS + SHIFT, shift, exists)
    tl.store(overflowed, 0, tl.program_id(0) == 0)


@triton.jit
def _is_lone(labels: tl.tensor, label: tl.tensor, rows: tl.int32) -> tl.tensor:
    """Whether no other row has the label."""
    matches = tl.zeros((_ROWS, _COLUMNS), tl.int32)
    for start in range(0, rows, _COLUMNS):
        other = start + tl.arange(0, _COLUMNS)
        matches += (label[:, None] == tl.load(labels + other, other < rows, -1)[None, :]).to(tl.int32)
    return tl.sum(matches, 1) == 1


@triton.jit
def _summed(sums: tl.tensor, row: tl.tensor, rows: tl.int32, tiles: tl.int32) -> tl.tuple:
    """Returns each row's sum over the tiles, its largest term, and the tile of that."""
    parts, largest = tl.zeros((_SUMS, _ROWS), tl.float32), tl.zeros((_SUMS, _ROWS), tl.float32)
    places = tl.zeros((_SUMS, _ROWS), tl.int32)
    for start in range(0, tiles, _SUMS):
        tile = start + tl.arange(0, _SUMS)
        terms = tl.load(_in_rows(sums, tile.to(tl.int64), rows, row), (tile < tiles)[:, None] & (row < rows), 0.0)
        parts += terms
        places, largest = tl.where(terms > largest, tile[:, None], places), tl.where(terms > largest, terms, largest)
    top = tl.max(largest, 0)
    return tl.sum(parts, 0), top, tl.max(tl.where(largest == top[None, :], places, 0), 0)


@triton.jit(
    do_not_specialize=["rows", "classes", "tiles", "chunk_stride", "upstream_stride"],
    do_not_specialize_on_alignment=[
        *Targets.__annotations__,
        "statistics",
        "sums",
        "losses",
        "upstream",
        "coefficients",
    ],
)
def head_settle(
    labels: tl.tensor,
    label_weights: tl.tensor,
    valid: tl.tensor,
    active: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    losses: tl.tensor,
    upstream: tl.tensor,
    coefficients: tl.tensor,
    chunk: tl.tensor,
    states: tl.tensor,
    scaled_states: tl.tensor,
    scaled_ones: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    width: tl.int32,
    tiles: tl.int32,
    chunk_stride: tl.int64,
    upstream_stride: tl.int32,
    multiplier: tl.float32,
    scale: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
) -> None:
    row, exists, label, in_range = _own_rows(labels, rows, classes)
    own = statistics + row * STATISTICS
    logit = tl.load(own + LOGIT, exists)
    label_weight = 1.0 if label_weights is None else tl.load(label_weights + row, exists).to(tl.float32)
    if sums is None:
        rest, total = tl.load(own + REST, exists), tl.load(own + TOTAL, exists)
    else:
        rest, top_sum, top_tile = _summed(sums, row, rows, tiles)
        shifted = logit - tl.load(own + SHIFT, exists)
        total = rest + tl.where(in_range, exp(shifted), 0.0)
        tl.store(own + REST, rest, exists)
        tl.store(own + TOTAL, total, exists)
        loss = label_weight * (tl.log(total) - shifted)
        if smoothing is not None:
            uniform_loss = tl.log(total) - (tl.load(own + MEAN, exists) - tl.load(own + SHIFT, exists))
            loss = (1 - smoothing) * loss + smoothing * uniform_loss
        tl.store(losses + row, tl.where(_among(valid, row, exists), loss, 0.0), exists)

    if chunk is not None and cap is None:
        # Eager rounds a probability near 1 without error. So the likeliest classes' e count as they were rounded.
        top_class = top_tile[:, None] * _TILE_CLASSES + tl.arange(0, _TILE_CLASSES)[None, :]
        is_other = exists[:, None] & (top_class < classes) & (top_class != label[:, None])
        top_values = tl.load(chunk + (row * chunk_stride)[:, None] + top_class, is_other, 0.0).to(tl.float32)
        rounding = tl.sum(top_values, 1) - top_sum
        rest, total = rest + rounding, total + rounding

    if coefficients is not None:
        is_active = _among(active, row, exists)
        own_upstream = (
            tl.full((_ROWS,), 1, tl.float32) if upstream is None else tl.load(upstream + row * upstream_stride, exists)
        )
        weighted = scaled(label_weight * (own_upstream * multiplier), scale, None)
        factor = tl.where(in_range & (total < INF), weighted / total, float("nan"))
        # e - total would cancel at a confident label.
        at_label = -rest
        if smoothing is not None:
            at_label += smoothing * total
            uniform = tl.where(is_active, weighted * (-smoothing / classes), 0.0)
            tl.store(coefficients + row * COEFFICIENTS + UNIFORM, uniform, exists)
        if cap is not None:
            factor, at_label = factor * cap, at_label * slope(logit, cap)
        factor, at_label = tl.where(is_active, factor, 0.0), tl.where(is_active, at_label, 0.0)
        exact = factor * at_label
        remainder, lone = exact, tl.zeros_like(exact)
        if scaled_states is not None or scaled_ones is not None:
            # Rounding the scaled states would double the error of a class that only its label's term makes up, so that
            # is added afterwards. Labels that share a class go through the GEMM, which sums them in a fixed order.
            is_lone = _is_lone(labels, label, rows)
            stored = tl.where(is_lone, 0.0, at_label).to(chunk.dtype.element_ty)
            tl.store(chunk + row * chunk_stride + label, stored, in_range)
            rounded = stored.to(tl.float32)
            remainder, lone = factor * (at_label - rounded), tl.where(is_lone, exact, 0.0)
            # The other classes take on the error of that rounding, as they weigh less.
            for_head = tl.where(rounded == 0, factor, factor * (at_label / rounded))
            if scaled_states is not None:
                for start in range(0, width, _COLUMNS):
                    column = start + tl.arange(0, _COLUMNS)
                    mask = exists[:, None] & (column < width)[None, :]
                    values = tl.load(_in_rows(states, row, width, column), mask).to(tl.float32) * for_head[:, None]
                    tl.store(_in_rows(scaled_states, row, width, column), values, mask)
            if scaled_ones is not None:  # in two parts, which together have 16 bits
                part = tl.arange(0, _BIAS_COLUMNS)
                high = for_head.to(scaled_ones.dtype.element_ty).to(tl.float32)[:, None]
                split = tl.where(part[None, :] == 0, high, tl.where(part[None, :] == 1, for_head[:, None] - high, 0.0))
                tl.store(_in_rows(scaled_ones, row, _BIAS_COLUMNS, part), split, exists[:, None])
        tl.store(coefficients + row * COEFFICIENTS + FACTOR, factor, exists)
        tl.store(coefficients + row * COEFFICIENTS + REMAINDER, remainder, exists)
        tl.store(coefficients + row * COEFFICIENTS + LONE, lone, exists)


@triton.jit(
    do_not_specialize=["rows", "classes", "first_row", "has_index"],
    do_not_specialize_on_alignment=["labels", "active", "index", "coefficients"],
)
def head_finish(
    labels: tl.tensor,
    active: tl.tensor,
    index: tl.tensor,
    coefficients: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    product: tl.tensor,
    for_hidden: tl.tensor,
    for_weight: tl.tensor,
    for_bias: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    width: tl.int32,
    weight_stride: tl.int64,
    first_row: tl.int64,
    has_index: tl.int32,
    mean_weight: tl.tensor,
) -> None:
    row, exists, label, in_range = _own_rows(labels, rows, classes)
    is_active = _among(active, row, exists)
    place = tl.load(index + first_row + row, row < rows * has_index, first_row + row)
    if coefficients is not None:
        factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
        remainder = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
        lone = tl.load(coefficients + row * COEFFICIENTS + LONE, exists)
        adds = in_range & (lone != 0)
        if for_bias is not None:
            at_class = for_bias + label * _BIAS_COLUMNS
            tl.store(at_class, tl.load(at_class, adds) + lone, adds)
    for start in range(0, width, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        inside = (column < width)[None, :]
        if for_hidden is not None:
            values = tl.load(_in_rows(product, row, width, column), exists[:, None] & inside)
            if coefficients is not None:
                at_label = tl.load(_in_rows(weight, label, weight_stride, column), in_range[:, None] & inside, 0.0)
                values = values * factor[:, None] + at_label.to(tl.float32) * remainder[:, None]
                if mean_weight is not None:
                    uniform = tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists) * classes
                    values += uniform[:, None] * tl.load(mean_weight + column, column < width)[None, :]
            values = tl.where(is_active[:, None], values, 0.0)
            tl.store(_in_rows(for_hidden, place, width, column), values, exists[:, None] & inside)
        if for_weight is not None:
            mask, total = adds[:, None] & inside, _in_rows(for_weight, label, width, column)
            term = tl.load(_in_rows(states, row, width, column), mask).to(tl.float32) * lone[:, None]
            tl.store(total, tl.load(total, mask).to(tl.float32) + term, mask)


_start, _settle, _finish = map(direct.launcher, (head_start, head_settle, head_finish))


class RowWork:
    """Launches those kernels for some rows of a head. `states` is contiguous, and the rows of `weight` are."""

    def __init__(
        self,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        scaling: Scaling,
        smoothing: head.Smoothing,
    ) -> None:
        self._states, self._weight, self._bias, self._targets = states, weight, bias, targets
        self._sizes, self._scaling = (states.shape[0], *weight.shape), scaling_of(scaling)
        self._smoothing = smoothing
        self._grid = -(-states.shape[0] // _ROWS.value), states.get_device()

    def start(
        self,
        statistics: Tensor,
        adapter: tuple[Tensor, Tensor] | None,
        hidden: Tensor,
        index: Tensor | None = None,
        first_row: int = 0,
    ) -> Tensor:
        """Writes each row's logit and shift. Returns a cleared flag for an overflow.

        With an `index`, it first fills the states with those rows of `hidden` that the index has from `first_row` on.
        """
        overflowed, targets = statistics.new_empty((), dtype=torch.int32), self._targets
        operands = hidden, self._or_unread(index), self._states, self._weight, self._bias
        sizes = *self._sizes, self._weight.stride(0), first_row, int(index is not None)
        vectors = targets.labels, targets.valid, statistics, overflowed
        more = (*adapter, adapter[0].shape[1], adapter[1].stride(0)) if adapter else (None, None, 0, 0)
        _start(*self._grid, *operands, *vectors, *sizes, *self._scaling, *self._smoothing[1:], *more)
        return overflowed

    def settle(
        self,
        statistics: Tensor,
        sums: Tensor | None,
        losses: Tensor | None,
        upstream: Tensor | float | None,
        chunk: Tensor | None = None,
        scaled_states: Tensor | None = None,
        scaled_ones: Tensor | None = None,
    ) -> Any:
        """With `sums`, it completes the statistics and writes the losses. With `upstream`, it returns coefficients.

        It makes a `chunk` of e and the scaled operands the factors of the weight's and the bias's gradients.
        """
        coefficients = None if upstream is None else statistics.new_empty(self._sizes[0], head.COEFFICIENTS)
        on_device, multiplier = (None, upstream) if isinstance(upstream, float) else (upstream, 1.0)
        vectors = *vars(self._targets).values(), statistics, sums, losses, on_device, coefficients
        matrices = chunk, self._states, scaled_states, scaled_ones
        strides = 0 if chunk is None else chunk.stride(0), 0 if on_device is None else on_device.ndim
        sizes = *self._sizes, 0 if sums is None else sums.shape[0]
        _settle(*self._grid, *vectors, *matrices, *sizes, *strides, multiplier, *self._scaling, self._smoothing.amount)
        return coefficients

    def finish(
        self,
        coefficients: Tensor | None,
        product: Tensor | None,
        gradients: Sequence[Tensor | None],
        index: Tensor | None,
        first_row: int,
    ) -> None:
        """Rounds the fp32 `product` of e and the weight into the hidden states' gradient, and adds the labels' terms.

        The rows go to the places that `index` has from `first_row` on. Without coefficients, the product is complete.
        """
        labels, active = self._targets.labels, self._targets.active
        tensors = labels, active, self._or_unread(index), coefficients, self._states, self._weight, product
        sizes = *self._sizes, self._weight.stride(0), first_row, int(index is not None)
        _finish(*self._grid, *tensors, *gradients, *sizes, self._smoothing.mean_weight)

    def _or_unread(self, index: Tensor | None) -> Tensor:
        """A batch without ignored rows has no index, and must not need another binary."""
        return self._targets.labels if index is None else index
