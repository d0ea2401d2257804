"""Each row's likeliest classes, which are taken out of the 8-bit tail and treated exactly.

A row has `SLOTS` classes and values. Its last slot has the label, and the largest value that was not picked. An empty
slot has the class past the last.
"""

import triton
import triton.language as tl

from thunder_lossfuse._kernels.head.rows import PROGRAM_ROWS, own_rows
from thunder_lossfuse._kernels.head.shared import COEFFICIENTS, FACTOR, REMAINDER, ROW_STATS, SHIFT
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
from thunder_lossfuse._planner.hardware import PICK_SLOTS

SLOTS = tl.constexpr(PICK_SLOTS)
_TILES = tl.constexpr(16)  # whose offers a program reads at once
_SATURATED = tl.constexpr(0x7B)  # the bits of the largest e5m2
_TOO_SMALL = tl.constexpr(2.0**-4)  # as the largest stored value of many rows, it leaves their tails few binades


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    return ((key >> 32).to(tl.int32) & -GROUP).to(tl.float32, bitcast=True)


@kernel(aligned=("offers",))
def pick_classes(
    offers: tl.tensor,
    labels: tl.tensor,
    picked_classes: tl.tensor,
    picked_values: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
) -> None:
    """Each lane keeps the three largest offers that it sees, with their groups in the low bits."""
    row, exists, label, is_here = own_rows(labels, num_rows, vocab_size)
    group, num_tiles = tl.arange(0, GROUPS)[None, None, :], tl.cdiv(vocab_size, TILE)
    first = tl.zeros((PROGRAM_ROWS, _TILES, GROUPS), tl.int64)
    second, third = first, first
    for start in range(0, num_tiles, _TILES):
        tile = start + tl.arange(0, _TILES)[None, :, None]
        own = offers + (tile.to(tl.int64) * num_rows + row[:, None, None]) * GROUPS + group
        key = tl.load(own, exists[:, None, None] & (tile < num_tiles), 0).to(tl.int64) << 32 | (tile * GROUPS + group)
        first, key = tl.maximum(first, key), tl.minimum(first, key)
        second, third = tl.maximum(second, key), tl.maximum(third, tl.minimum(second, key))
    for slot in range(SLOTS - 1):
        key = tl.max(tl.max(first, 2), 1)
        is_taken = first == key[:, None, None]
        first, second = tl.where(is_taken, second, first), tl.where(is_taken, 0, second)
        place = key.to(tl.int32) * GROUP + ((key >> 32).to(tl.int32) & (GROUP - 1))
        tl.store(picked_classes + row * SLOTS + slot, tl.where(_value_of(key) > 0, class_at(place), vocab_size), exists)
        tl.store(picked_values + row * SLOTS + slot, _value_of(key), exists)
    left = tl.max(tl.max(tl.maximum(first, third), 2), 1)
    tl.store(picked_classes + row * SLOTS + SLOTS - 1, tl.where(is_here, label, vocab_size), exists)
    tl.store(picked_values + row * SLOTS + SLOTS - 1, _value_of(left), exists)


@kernel()
def review_references(
    picked_classes: tl.tensor,
    picked_values: tl.tensor,
    row_stats: tl.tensor,
    references: tl.tensor,
    rows_bytes: tl.tensor,
    classes_bytes: tl.tensor,
    is_redone: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
) -> None:
    """Moves the references of a tile's rows to their largest values, unless the tail that was stored will do.

    It will not if a value has saturated and is no pick, or if all values are tiny.
    """
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    exists = row < num_rows
    shift, top = tl.load(row_stats + row * ROW_STATS + SHIFT, exists), tl.load(picked_values + row * SLOTS, exists, 0.0)
    moves = exists
    if is_redone is not None:
        factor = boost(shift, tl.load(references + row, exists))
        is_lost = tl.load(picked_values + row * SLOTS + SLOTS - 1, exists, 0.0) * factor > LARGEST_E5M2
        if tl.max(top * factor) > LARGEST_E5M2:
            for slot in range(SLOTS - 1):  # a pick hides the others of its group
                saturates = tl.load(picked_values + row * SLOTS + slot, exists, 0.0) * factor > LARGEST_E5M2
                first = class_place(tl.load(picked_classes + row * SLOTS + slot, saturates, 0)) & -GROUP
                place = first[:, None] + tl.arange(0, GROUP)[None, :]
                if rows_bytes is not None:
                    own = rows_bytes + row[:, None] * (tl.cdiv(vocab_size, TILE) * TILE) + place
                else:
                    own = (
                        classes_bytes
                        + class_at(place).to(tl.int64) * (tl.num_programs(0) * TILE)
                        + row_place(row)[:, None]
                    )
                is_lost |= tl.sum((tl.load(own, saturates[:, None], 0) >= _SATURATED).to(tl.int32), 1) > 1
        largest = tl.max(tl.where(top > 0, top * factor, 0.0))
        must_redo = tl.max((is_lost | ((tl.where(top > 0, largest, INF)) < _TOO_SMALL)).to(tl.int32))
        tl.store(is_redone + tl.program_id(0), must_redo)
        moves = row < num_rows * must_redo
    tl.store(references + row, tl.where(top > 0, shift + tl.log(top), INF), moves)


@kernel()
def take_out_picks(
    labels: tl.tensor,
    picked_classes: tl.tensor,
    picked_values: tl.tensor,
    row_stats: tl.tensor,
    references: tl.tensor,
    coefficients: tl.tensor,
    rows_bytes: tl.tensor,
    classes_bytes: tl.tensor,
    tail_factors: tl.tensor,
    picked_grads: tl.tensor,
    num_rows: tl.int32,
    first_class: tl.int32,
    num_classes: tl.int32,
) -> None:
    """Zeroes the picks in the stored tail. Writes each slot's gradient, and each row's factor of the tail."""
    row, exists, _, _ = own_rows(labels, num_rows, num_classes)
    slot = tl.arange(0, SLOTS)[None, :]
    own, mask = (row * SLOTS)[:, None] + slot, exists[:, None]
    picked = tl.load(picked_classes + own, mask, -1) - first_class
    is_stored, zero = mask & (picked >= 0) & (picked < num_classes), tl.zeros((PROGRAM_ROWS, SLOTS), tl.int8)
    if rows_bytes is not None:
        tl.store(rows_bytes + row[:, None] * (tl.cdiv(num_classes, TILE) * TILE) + class_place(picked), zero, is_stored)
    if classes_bytes is not None:
        start = classes_bytes + picked.to(tl.int64) * (tl.cdiv(num_rows, TILE) * TILE)
        tl.store(start + row_place(row)[:, None], zero, is_stored)
    factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
    at_label = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
    grads = tl.where(slot == SLOTS - 1, at_label[:, None], tl.load(picked_values + own, mask) * factor[:, None])
    tl.store(picked_grads + own, grads, mask)
    shift, reference = tl.load(row_stats + row * ROW_STATS + SHIFT, exists), tl.load(references + row, exists)
    stored = boost(shift, reference)
    tl.store(tail_factors + row, tl.where(stored == 0, factor * 0.0, factor / stored), exists)
