"""Around the 8-bit GEMMs: their small factors before them, and the exact terms after them.

A factor holds the features of all operands that take part, such as a weight's and then its adapter's. The kernels take
one operand, whose features start at `first_feature`.
"""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.head.picks import SLOTS
from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, among
from thunder_lossfuse._kernels.head.shared import COEFFICIENTS, UNIFORM
from thunder_lossfuse._kernels.head.tail import LARGEST_E4M3, TILE, class_at, row_at
from thunder_lossfuse._kernels.launch import kernel

FEATURES = tl.constexpr(128)  # of a program's tile
PEAK_ROWS, PROGRAM_CLASSES = tl.constexpr(512), tl.constexpr(32)
_PICKS = tl.constexpr(32)  # that are added at once
_SMALLEST_PEAK = tl.constexpr(1e-35)  # whose inverse has room for `LARGEST_E4M3`
_ALIGNED = (
    *("operand", "operand_stride", "width", "first_feature", "peaks", "factor"),
    *("product", "product_stride", "total", "grad", "uniform_grad", "mean_weight"),
)


@triton.jit
def _own_tile(width: tl.int32) -> tl.tuple:
    """Returns the number of this program's rows, its features, and which of those exist."""
    across = tl.cdiv(width, FEATURES)
    feature = tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES)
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


@kernel(aligned=_ALIGNED)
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
    largest = tl.zeros((64, FEATURES), tl.float32)
    for start in range(0, PEAK_ROWS, 64):
        row = number * PEAK_ROWS + start + tl.arange(0, 64)
        values = _rows_of(operand, operand_stride, row_factors, row, row < count, feature, is_feature)
        largest = tl.where(tl.abs(values) > largest, tl.abs(values), largest)
    tl.atomic_max(peaks + first_feature + feature, tl.max(largest, 0), is_feature, "relaxed")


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
    values *= 1 / _scale(peaks + first_feature, feature, is_feature)[None, :]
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
    picked_classes: tl.tensor,
    picked_grads: tl.tensor,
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
            picked = tl.load(picked_classes + row * SLOTS + slot, exists, vocab_size).to(tl.int64)
            weight = _rows_of(operand, operand_stride, None, picked, picked < vocab_size, feature, is_feature)
            values += weight * tl.load(picked_grads + row * SLOTS + slot, exists)[:, None]
        if mean_weight is not None:
            uniform = tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists) * vocab_size
            values += uniform[:, None] * tl.load(mean_weight + feature, is_feature)[None, :]
        place = tl.load(index + first_row + row, row < num_rows * has_index, first_row + row)
        values = tl.where(among(active, row, exists)[:, None], values, 0.0)
        tl.store(grad + (place * width)[:, None] + feature[None, :], values, mask)


@kernel(aligned=_ALIGNED, num_stages=1)
def finish_class_grads(
    product: tl.tensor,
    peaks: tl.tensor,
    grad: tl.tensor,
    accumulate: tl.int32,
    operand: tl.tensor,
    sorted_classes: tl.tensor,
    order: tl.tensor,
    first_picks: tl.tensor,
    picked_grads: tl.tensor,
    uniform_grad: tl.tensor,
    first_class: tl.int32,
    num_classes: tl.int32,
    width: tl.int32,
    operand_stride: tl.int64,
    product_stride: tl.int64,
    first_feature: tl.int32,
) -> None:
    """Adds the tail's `product` with hidden states to `grad`, and the exact terms of the picks and the labels.

    Those are sorted by class, so that one program sums a class's terms, in the same order on each run.
    """
    number, feature, is_feature = _own_tile(width)
    row = number * PROGRAM_CLASSES + tl.arange(0, PROGRAM_CLASSES)
    own_picks = first_picks + first_class // PROGRAM_CLASSES + number
    first, end = tl.load(own_picks), tl.load(own_picks + 1)
    target = grad + ((first_class + row) * width)[:, None] + feature[None, :]
    mask = (row < num_classes)[:, None] & is_feature[None, :]
    values = _rows_of(product + first_feature, product_stride, None, row, row < num_classes, feature, is_feature)
    values *= _scale(peaks + first_feature, feature, is_feature)[None, :]
    values += tl.load(target, mask & (row < num_classes * accumulate)[:, None], 0.0).to(tl.float32)
    if uniform_grad is not None:
        values += tl.load(uniform_grad + feature, is_feature)[None, :]
    for start in range(first, end, _PICKS):
        place = start + tl.arange(0, _PICKS)
        pick, picked = tl.load(order + place, place < end, 0), tl.load(sorted_classes + place, place < end, -1)
        own = operand + (pick // SLOTS * operand_stride)[:, None] + feature[None, :]
        hidden = tl.load(own, (place < end)[:, None] & is_feature[None, :], 0.0)
        is_own = (first_class + row).to(tl.int32)[:, None] == picked[None, :]
        grads = tl.where(is_own, tl.load(picked_grads + pick)[None, :], 0.0)
        high = grads.to(hidden.dtype)  # in two parts, which together have 16 bits
        values = tl.dot(high, hidden, tl.dot((grads - high.to(tl.float32)).to(hidden.dtype), hidden, values))
    tl.store(target, values, mask)
