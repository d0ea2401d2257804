"""Around the 8-bit GEMMs: their small factors before them, and the exact terms after them.

A factor holds the features of all operands that take part, such as a weight's and then its adapter's. The kernels take
one operand, whose features start at `first_feature`.
"""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, among
from thunder_lossfuse._kernels.head.shared import CLASSES, COEFFICIENTS, GRADS, PICKS, SLOTS, UNIFORM
from thunder_lossfuse._kernels.head.tail import LARGEST_E4M3, TILE, class_at, row_at, tile_dither
from thunder_lossfuse._kernels.launch import kernel

FEATURES = tl.constexpr(128)  # of a program's tile
PROGRAM_CLASSES = tl.constexpr(32)
SORTED_PICKS, PICKS_FEATURES = tl.constexpr(128), tl.constexpr(64)  # that are added at once
_SMALLEST_PEAK = tl.constexpr(1e-35)  # whose inverse has room for `LARGEST_E4M3`
_ALIGNED = (
    *("operand", "operand_stride", "width", "first_feature", "peaks", "factor"),
    *("product", "product_stride", "earlier_peaks", "total", "grad", "uniform_grad", "mean_weight"),
)


@triton.jit
def _own_tile(width: tl.int32, features: tl.constexpr = FEATURES) -> tl.tuple:
    """Returns the number of this program's rows, its features, and which of those exist."""
    across = tl.cdiv(width, features)
    feature = tl.program_id(0) % across * features + tl.arange(0, features)
    return (tl.program_id(0) // across).to(tl.int64), feature, feature < width


@triton.jit
def _scale(peaks: tl.tensor, feature: tl.tensor, is_feature: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(peaks + feature, is_feature, 0.0), _SMALLEST_PEAK) / LARGEST_E4M3


@triton.jit
def _rows_of(
    operand: tl.tensor,
    operand_stride: tl.int64,
    row_factors: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    feature: tl.tensor,
    is_feature: tl.tensor,
) -> tl.tensor:
    own = operand + (row * operand_stride)[:, None] + feature[None, :]
    values = tl.load(own, exists[:, None] & is_feature[None, :], 0.0).to(tl.float32)
    return values if row_factors is None else values * tl.load(row_factors + row, exists, 0.0)[:, None]


@kernel(aligned=_ALIGNED, num_warps=8)
def find_peaks(
    operand: tl.tensor,
    row_factors: tl.tensor,
    peaks: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    operand_stride: tl.int64,
    first_feature: tl.int32,
) -> None:
    """Raises `peaks` to each feature's largest magnitude, which is the same in any order."""
    number, feature, is_feature = _own_tile(width)
    row, own = number * TILE + tl.arange(0, TILE), peaks + first_feature + feature
    so_far = tl.load(own, is_feature, 0.0)
    largest = tl.max(tl.abs(_rows_of(operand, operand_stride, row_factors, row, row < count, feature, is_feature)), 0)
    if row_factors is None:
        largest /= tile_dither(number)
    # Numbers that are not negative have the order of their bits.
    tl.atomic_max(own.to(tl.pointer_type(tl.int32)), largest.to(tl.int32, bitcast=True), largest > so_far, "relaxed")


@kernel(aligned=_ALIGNED, num_warps=8)
def quantize(
    operand: tl.tensor,
    row_factors: tl.tensor,
    peaks: tl.tensor,
    factor: tl.tensor,
    count: tl.int32,
    width: tl.int32,
    operand_stride: tl.int64,
    first_feature: tl.int32,
) -> None:
    """Writes the operand transposed as e4m3. With `row_factors` it is hidden states, and otherwise a weight."""
    number, feature, is_feature = _own_tile(width)
    place = number * TILE + tl.arange(0, TILE)
    row = class_at(place) if row_factors is None else row_at(place)
    values = _rows_of(operand, operand_stride, row_factors, row, row < count, feature, is_feature)
    scale = _scale(peaks + first_feature, feature, is_feature)
    values *= (1 / (scale * tile_dither(number) if row_factors is None else scale))[None, :]
    start = (first_feature + feature).to(tl.int64) * (tl.cdiv(count, TILE) * TILE)
    tl.store(factor + start[None, :] + place[:, None], values.to(tl.float8e4nv), is_feature[None, :])


@kernel(aligned=_ALIGNED)
def finish_row_grads(
    product: tl.tensor,
    peaks: tl.tensor,
    tail_factors: tl.tensor,
    total: tl.tensor,
    accumulate: tl.int32,
    grad: tl.tensor,
    operand: tl.tensor,
    picks: tl.tensor,
    coefficients: tl.tensor,
    mean_weight: tl.tensor,
    active: tl.tensor,
    index: tl.tensor,
    has_index: tl.int32,
    first_row: tl.int64,
    num_rows: tl.int32,
    vocab_size: tl.int32,
    width: tl.int32,
    operand_stride: tl.int64,
    product_stride: tl.int64,
    first_feature: tl.int32,
) -> None:
    """Adds the tail's `product` with a weight to the `total` of earlier blocks. After the last, it completes `grad`."""
    number, feature, is_feature = _own_tile(width)
    row = number * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)
    exists = row < num_rows
    mask, in_total = exists[:, None] & is_feature[None, :], (row * width)[:, None] + feature[None, :]
    values = _rows_of(product + first_feature, product_stride, tail_factors, row, exists, feature, is_feature)
    values *= _scale(peaks + first_feature, feature, is_feature)[None, :]
    if total is not None:
        values += tl.load(total + in_total, mask & (row < num_rows * accumulate)[:, None], 0.0)
    if grad is None:
        tl.store(total + in_total, values, mask)
    else:
        for slot in tl.static_range(SLOTS):
            picked = tl.load(picks + row * PICKS + CLASSES + slot, exists, vocab_size).to(tl.int64)
            weight = _rows_of(operand, operand_stride, None, picked, picked < vocab_size, feature, is_feature)
            values += weight * tl.load(picks + row * PICKS + GRADS + slot, exists)[:, None]
        if mean_weight is not None:
            uniform = tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists) * vocab_size
            values += uniform[:, None] * tl.load(mean_weight + feature, is_feature)[None, :]
        place = tl.load(index + first_row + row, row < num_rows * has_index, first_row + row)
        values = tl.where(among(active, row, exists)[:, None], values, 0.0)
        tl.store(grad + (place * width)[:, None] + feature[None, :], values, mask)


@kernel(aligned=_ALIGNED)
def add_class_grads(
    product: tl.tensor,
    peaks: tl.tensor,
    grad: tl.tensor,
    accumulate: tl.int32,
    earlier_peaks: tl.tensor,
    uniform_grad: tl.tensor,
    first_class: tl.int32,
    first_tile: tl.int32,
    num_classes: tl.int32,
    width: tl.int32,
    product_stride: tl.int64,
    first_feature: tl.int32,
) -> None:
    """Scales the tail's `product` with hidden states into `grad`. With `earlier_peaks`, that holds a bare product."""
    number, feature, is_feature = _own_tile(width)
    row = number * PROGRAM_CLASSES + tl.arange(0, PROGRAM_CLASSES)
    target = grad + ((first_class + row) * width)[:, None] + feature[None, :]
    earlier = tl.load(target, (row < num_classes * accumulate)[:, None] & is_feature[None, :], 0.0).to(tl.float32)
    values = _rows_of(product + first_feature, product_stride, None, row, row < num_classes, feature, is_feature)
    dither = tile_dither(first_tile + number * PROGRAM_CLASSES // TILE)
    if earlier_peaks is not None:
        earlier *= (_scale(earlier_peaks, feature, is_feature) / dither)[None, :]
    values = values * (_scale(peaks + first_feature, feature, is_feature) / dither)[None, :] + earlier
    if uniform_grad is not None:
        values += tl.load(uniform_grad + feature, is_feature)[None, :]
    tl.store(target, values, (row < num_classes)[:, None] & is_feature[None, :])


@triton.jit
def _terms(
    picks: tl.tensor,
    order: tl.tensor,
    operand: tl.tensor,
    operand_stride: tl.int64,
    place: tl.tensor,
    exists: tl.tensor,
    feature: tl.tensor,
    is_feature: tl.tensor,
) -> tl.tensor:
    """Returns the hidden states of some sorted picks, times their gradients."""
    pick = tl.load(order + place, exists, 0)
    grads = tl.load(picks + pick // SLOTS * PICKS + GRADS + pick % SLOTS, exists, 0.0)
    return _rows_of(operand, operand_stride, None, pick // SLOTS, exists, feature, is_feature) * grads[:, None]


@kernel(aligned=_ALIGNED, num_stages=1)
def add_picks(
    picks: tl.tensor,
    sorted_classes: tl.tensor,
    order: tl.tensor,
    operand: tl.tensor,
    grad: tl.tensor,
    num_picks: tl.int32,
    vocab_size: tl.int32,
    width: tl.int32,
    operand_stride: tl.int64,
) -> None:
    """Adds the exact terms of the picks and the labels to their classes' rows of `grad`.

    They are sorted by class. The program that has a class's first term sums them all, in the same order on each run.
    """
    number, feature, is_feature = _own_tile(width, PICKS_FEATURES)
    start = number * SORTED_PICKS
    place = start + tl.arange(0, SORTED_PICKS)
    picked = tl.load(sorted_classes + place, place < num_picks, vocab_size)
    before = tl.load(sorted_classes + place - 1, (place > 0) & (place <= num_picks), -1)
    is_first = (picked != before) & (picked < vocab_size)
    if tl.max(is_first.to(tl.int32)) != 0:
        terms = _terms(picks, order, operand, operand_stride, place, picked < vocab_size, feature, is_feature)
        high = terms.to(tl.bfloat16)  # in two parts, which together have 16 bits
        are_alike = tl.where(picked[:, None] == picked[None, :], 1.0, 0.0).to(tl.bfloat16)
        sums = tl.dot(are_alike, high, tl.dot(are_alike, (terms - high.to(tl.float32)).to(tl.bfloat16)))
        last, later = tl.max(picked), tl.zeros((SORTED_PICKS, PICKS_FEATURES), tl.float32)
        start += SORTED_PICKS
        end = tl.where(last < vocab_size, num_picks, 0)  # the last class may go on past this program's picks
        while tl.load(sorted_classes + start, start < end, -1) == last:
            more = start + tl.arange(0, SORTED_PICKS)
            is_own = tl.load(sorted_classes + more, more < num_picks, -1) == last
            later += _terms(picks, order, operand, operand_stride, more, is_own, feature, is_feature)
            start += SORTED_PICKS
        sums += tl.where((picked == last)[:, None], tl.sum(later, 0)[None, :], 0.0)
        target = grad + (picked.to(tl.int64) * width)[:, None] + feature[None, :]
        mask = is_first[:, None] & is_feature[None, :]
        tl.store(target, tl.load(target, mask).to(tl.float32) + sums, mask)
