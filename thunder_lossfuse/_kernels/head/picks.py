"""Each row's likeliest classes, which are taken out of the 8-bit tail and treated exactly.

A row's last slot has its label, and the largest value that was not picked. An empty slot has the class past the last.
"""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.head.rows import own_rows
from thunder_lossfuse._kernels.head.shared import (
    CLASSES,
    COEFFICIENTS,
    FACTOR,
    GRADS,
    PICKS,
    REFERENCE,
    REMAINDER,
    ROW_STATS,
    SHIFT,
    SLOTS,
    SUM_OTHERS,
    VALUES,
)
from thunder_lossfuse._kernels.head.tail import (
    GROUP,
    GROUPS,
    LARGEST_E5M2,
    TILE,
    boost,
    class_at,
    class_place,
    row_place,
)
from thunder_lossfuse._kernels.launch import kernel
from thunder_lossfuse._kernels.tiles import INF

PICKING_ROWS, _TILES = tl.constexpr(4), tl.constexpr(64)  # whose offers a program reads at once
_ROUNDS = tl.constexpr(2**11)  # of so many tiles each, which is enough for 2^24 classes
_SATURATED = tl.constexpr(0x7B)  # the bits of the largest e5m2
_TOO_SMALL = tl.constexpr(2.0**-4)  # as the largest stored value of many rows, it leaves their tails few binades
# Rounding to e5m2 and to e4m3 shrinks values by these factors on average, if their logarithms are spread evenly.
_MEAN_ROUNDING = tl.constexpr(0.9972 * 0.9993)
_LEAST_SHARE = tl.constexpr(2.0**-8)  # of the label's gradient. A smaller pick errs less in 8 bits than that in bf16.


@kernel(aligned=("offers",))
def pick_classes(
    offers: tl.tensor, labels: tl.tensor, picks: tl.tensor, num_rows: tl.int32, vocab_size: tl.int32
) -> None:
    """Each lane keeps the three largest offers that it sees, with the round of each in its low bits."""
    row = tl.program_id(0).to(tl.int64) * PICKING_ROWS + tl.arange(0, PICKING_ROWS)
    exists, num_tiles = row < num_rows, tl.cdiv(vocab_size, TILE)
    in_round, group = tl.arange(0, _TILES)[None, :, None], tl.arange(0, GROUPS)[None, None, :]
    first = tl.zeros((PICKING_ROWS, _TILES, GROUPS), tl.int32)
    second, third = first, first
    for number in tl.range(0, tl.cdiv(num_tiles, _TILES), loop_unroll_factor=2):
        tile = number * _TILES + in_round
        own = offers + (tile.to(tl.int64) * num_rows + row[:, None, None]) * GROUPS + group
        key = tl.load(own, exists[:, None, None] & (tile < num_tiles), 0) & -_ROUNDS | number
        first, key = tl.maximum(first, key), tl.minimum(first, key)
        second, third = tl.maximum(second, key), tl.maximum(third, tl.minimum(second, key))
    slots = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((PICKING_ROWS, SLOTS), tl.int64)
    for slot in range(SLOTS):
        keys = tl.maximum(first, tl.where(slot == SLOTS - 1, third, 0)).to(tl.int64) << 32 | (in_round * GROUPS + group)
        largest = tl.max(tl.max(keys, 2), 1)
        chosen, is_taken = tl.where(slots == slot, largest[:, None], chosen), keys == largest[:, None, None]
        first, second = tl.where(is_taken, second, first), tl.where(is_taken, 0, second)
    key = (chosen >> 32).to(tl.int32)
    group = (key & (_ROUNDS - 1)) * (_TILES * GROUPS) + chosen.to(tl.int32)  # among all of the row
    own = offers + ((group // GROUPS).to(tl.int64) * num_rows + row[:, None]) * GROUPS + group % GROUPS
    offer = tl.load(own, key >= _ROUNDS, 0)
    value, label = (offer & -GROUP).to(tl.float32, bitcast=True), tl.load(labels + row, exists, -1)[:, None]
    picked = tl.where(value > 0, class_at(group * GROUP + (offer & (GROUP - 1))), vocab_size)
    picked = tl.where(slots == SLOTS - 1, tl.where((label >= 0) & (label < vocab_size), label, vocab_size), picked)
    tl.store(picks + row[:, None] * PICKS + CLASSES + slots, picked.to(tl.float32), exists[:, None])
    tl.store(picks + row[:, None] * PICKS + VALUES + slots, value, exists[:, None])


@triton.jit
def _in_rows_copy(by_rows: tl.tensor, row: tl.tensor, own_class: tl.tensor, num_classes: tl.int32) -> tl.tensor:
    return by_rows.to(tl.pointer_type(tl.int8)) + row * (tl.cdiv(num_classes, TILE) * TILE) + class_place(own_class)


@triton.jit
def _in_classes_copy(by_classes: tl.tensor, row: tl.tensor, own_class: tl.tensor, num_rows: tl.int32) -> tl.tensor:
    start = own_class.to(tl.int64) * (tl.cdiv(num_rows, TILE) * TILE)
    return by_classes.to(tl.pointer_type(tl.int8)) + start + row_place(row)


@kernel()
def review_references(
    picks: tl.tensor,
    row_stats: tl.tensor,
    by_rows: tl.tensor,
    by_classes: tl.tensor,
    is_redone: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
) -> None:
    """Moves the references of a tile's rows to their largest values, unless the tail that was stored will do.

    It will not if a value has saturated and is no pick, or if all values are tiny.
    """
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    exists, own = row < num_rows, picks + row * PICKS
    shift, top = tl.load(row_stats + row * ROW_STATS + SHIFT, exists), tl.load(own + VALUES, exists, 0.0)
    moves = exists
    if is_redone is not None:
        factor = boost(shift, tl.load(own + REFERENCE, exists), row)
        largest = tl.max(tl.where(top > 0, top * factor, 0.0))
        is_lost = tl.load(own + VALUES + SLOTS - 1, exists, 0.0) * factor > LARGEST_E5M2
        if largest > LARGEST_E5M2:
            for slot in range(SLOTS - 1):  # a pick hides the others of its group
                saturates = tl.load(own + VALUES + slot, exists, 0.0) * factor > LARGEST_E5M2
                first = class_place(tl.load(own + CLASSES + slot, saturates, 0.0).to(tl.int32)) & -GROUP
                others = class_at(first[:, None] + tl.arange(0, GROUP)[None, :])
                if by_rows is not None:
                    stored = _in_rows_copy(by_rows, row[:, None], others, vocab_size)
                else:
                    stored = _in_classes_copy(by_classes, row[:, None], others, num_rows)
                is_lost |= tl.sum((tl.load(stored, saturates[:, None], 0) >= _SATURATED).to(tl.int32), 1) > 1
        must_redo = tl.max((is_lost | (tl.where(top > 0, largest, INF) < _TOO_SMALL)).to(tl.int32))
        tl.store(is_redone + tl.program_id(0), must_redo)
        moves = row < num_rows * must_redo
    tl.store(own + REFERENCE, tl.where(top > 0, shift + tl.log(top), INF), moves)


@kernel()
def take_out_picks(
    labels: tl.tensor,
    picks: tl.tensor,
    row_stats: tl.tensor,
    coefficients: tl.tensor,
    by_rows: tl.tensor,
    by_classes: tl.tensor,
    tail_factors: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
    first_class: tl.int32,
    num_classes: tl.int32,
) -> None:
    """Zeroes the picks in the stored tail. Writes each slot's gradient, and each row's factor of the tail.

    A pick that is too small to matter stays in the tail, and its slot becomes empty.
    """
    row, exists, _, _ = own_rows(labels, num_rows, vocab_size)
    slot, mask, stats = tl.arange(0, SLOTS)[None, :], exists[:, None], row_stats + row * ROW_STATS
    own = picks + (row * PICKS)[:, None] + slot
    stored = boost(tl.load(stats + SHIFT, exists), tl.load(picks + row * PICKS + REFERENCE, exists), row)
    factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
    tl.store(tail_factors + row, tl.where(stored == 0, factor * 0.0, factor / (stored * _MEAN_ROUNDING)), exists)

    values, picked = tl.load(own + VALUES, mask), tl.load(own + CLASSES, mask).to(tl.int32)
    is_small = values < tl.load(stats + SUM_OTHERS, exists)[:, None] * _LEAST_SHARE
    picked = tl.where(is_small & (values * stored[:, None] <= LARGEST_E5M2) & (slot < SLOTS - 1), vocab_size, picked)
    at_label = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
    tl.store(own + GRADS, tl.where(slot == SLOTS - 1, at_label[:, None], values * factor[:, None]), mask)
    tl.store(own + CLASSES, picked.to(tl.float32), mask)

    picked -= first_class
    is_stored = mask & (picked >= 0) & (picked < num_classes)
    if by_rows is not None:
        tl.store(_in_rows_copy(by_rows, row[:, None], picked, num_classes), 0, is_stored)
    if by_classes is not None:
        tl.store(_in_classes_copy(by_classes, row[:, None], picked, num_rows), 0, is_stored)
