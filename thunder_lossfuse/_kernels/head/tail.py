"""How the softmax's tail is stored in 8 bits, and the part of the logits' GEMM that stores it.

Hopper's 8-bit GEMMs want both factors contiguous along the dimension that they sum over, so a tile is stored twice:
by rows for the hidden states' gradient, and by classes for the weight's. A sum may take its terms in any order. So
within each 128, the classes or the rows have the order in which the threads of the GEMM hold them, which makes each
thread's bytes neighbours. The other factor is written in the same order.
"""

import math

import triton
import triton.language as tl

from thunder_lossfuse._kernels.tiles import INTERPRETED, exp
from thunder_lossfuse._planner.hardware import TILE_CLASSES, TILE_GROUPS

TILE = tl.constexpr(TILE_CLASSES)  # rows, and classes
# One thread holds a group of a row's classes in each tile, and offers the largest as a pick.
GROUPS, GROUP = tl.constexpr(TILE_GROUPS), tl.constexpr(TILE_CLASSES // TILE_GROUPS)
LARGEST_E5M2, LARGEST_E4M3 = tl.constexpr(57344.0), tl.constexpr(448.0)
# About this is stored for a logit at its row's reference. A nine times likelier class still fits, and one that is 2^28
# times less likely is not yet 0.
_AT_REFERENCE = tl.constexpr(2.0**12)
_WIDEST_BOOST = tl.constexpr(60.0)  # as a logarithm, so that it stays finite
_GOLDEN_STEP, _LOG_OF_STEP = tl.constexpr(40503), tl.constexpr(math.log(2) / 2**16)  # of a binade in 2^16 steps
WORD = tl.constexpr(4)  # bytes
_PACK = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e5m2x2.f32 low, $2, $1;
    cvt.rn.satfinite.e5m2x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


@triton.jit
def _log_dither(index: tl.tensor) -> tl.tensor:
    return (index.to(tl.int32) * _GOLDEN_STEP & (2**16 - 1)).to(tl.float32) * -_LOG_OF_STEP


@triton.jit
def tile_dither(class_tile: tl.tensor) -> tl.tensor:
    """A further factor from 1/2 to 1 for a tile of classes, so that a row's equal values round apart too.

    The weight's rows and those of its gradient are divided by it.
    """
    return exp(_log_dither(class_tile))


@triton.jit
def boost(shift: tl.tensor, reference: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The factor from a row's e to what is stored. An ignored row has both logits at infinity.

    The rows' factors are dithered over a binade. Otherwise rows with the same softmax would all round the same way.
    """
    dither = _log_dither(row) + 2**15 * _LOG_OF_STEP
    return exp(tl.where(shift - reference < _WIDEST_BOOST, shift - reference, _WIDEST_BOOST) + dither) * _AT_REFERENCE


@triton.jit
def class_place(index: tl.tensor) -> tl.tensor:
    return (index & -TILE) | (index & 6) << 4 | (index & 120) >> 2 | (index & 1)


@triton.jit
def class_at(place: tl.tensor) -> tl.tensor:
    return (place & -TILE) | (place & 96) >> 4 | (place & 30) << 2 | (place & 1)


@triton.jit
def row_place(index: tl.tensor) -> tl.tensor:
    return (index & -TILE) | (index & 48) << 1 | (index & 7) << 2 | (index & 64) >> 5 | (index & 8) >> 3


@triton.jit
def row_at(place: tl.tensor) -> tl.tensor:
    return (place & -TILE) | (place & 96) >> 1 | (place & 28) >> 2 | (place & 2) << 5 | (place & 1) << 3


@triton.jit
def _classes_in_place(tile: tl.tensor) -> tl.tensor:
    return tile.reshape(TILE, GROUP // 2, GROUPS, 2).permute(0, 2, 1, 3).reshape(TILE, TILE)


@triton.jit
def store_offers(offers: tl.tensor, kept: tl.tensor, exists: tl.tensor, num_rows: tl.int32, values: tl.tensor) -> None:
    """An offer is the bits of a group's largest value, but for the lowest ones, which are its place in the group."""
    bits = _classes_in_place(values).reshape(TILE, GROUPS, GROUP).to(tl.int32, bitcast=True)
    # The compiler cannot tell that this is a constant, and so masks and tags in one instruction.
    high_bits = num_rows >> 31 | -GROUP
    largest = tl.max((bits & high_bits) | tl.arange(0, GROUP)[None, None, :], 2)
    tl.store(offers + (kept * GROUPS)[:, None] + tl.arange(0, GROUPS)[None, :], largest, exists[:, None])


@triton.jit
def store_tail(
    by_rows: tl.tensor_descriptor,
    by_classes: tl.tensor_descriptor,
    row_start: tl.int32,
    class_start: tl.int32,
    values: tl.tensor,
) -> None:
    """The descriptors are of words, and take half a tile."""
    if by_rows is not None:
        _store_words(by_rows, row_start, class_start, _classes_in_place(values))
    if by_classes is not None:
        _store_words(by_classes, class_start, row_start, values.reshape(2, 4, 2, 8, TILE).permute(4, 1, 3, 0, 2))


@triton.jit
def _store_words(out: tl.tensor_descriptor, first_row: tl.int32, first_column: tl.int32, tile: tl.tensor) -> None:
    """Converts and packs four values at once, and saturates. Triton 3.6's ptxas garbles bytes that it transposes."""
    even, odd = tile.reshape(TILE, TILE // WORD, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    if INTERPRETED:
        words = _byte(first) | _byte(second) << 8 | _byte(third) << 16 | _byte(fourth) << 24
    else:
        words = tl.inline_asm_elementwise(_PACK, "=r,f,f,f,f", [first, second, third, fourth], tl.int32, True, 1)
    upper, lower = words.reshape(2, TILE // 2, TILE // WORD).permute(1, 2, 0).split()
    out.store([first_row, first_column // WORD], upper)
    out.store([first_row + TILE // 2, first_column // WORD], lower)


@triton.jit
def _byte(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float8e5).to(tl.uint8, bitcast=True).to(tl.int32)
