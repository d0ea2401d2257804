"""The replaced entries of some rows, as a bit for each logit. The GEMM's epilogue can read those without a branch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels.launch import kernel
from thunder_lossfuse._planner.hardware import MASK_WORDS, TILE_CLASSES

_WORDS, _TILE_CLASSES, _BITS = map(tl.constexpr, (MASK_WORDS, TILE_CLASSES, TILE_CLASSES // MASK_WORDS))
_ENTRIES = tl.constexpr(512)  # of a program


@triton.jit
def _word_of(masks: tl.tensor, row: tl.tensor, column: tl.tensor, num_rows: tl.int32) -> tl.tensor:
    return masks + (column // _TILE_CLASSES * num_rows + row) * _WORDS + column % _TILE_CLASSES // _BITS


@triton.jit
def has_class(masks: tl.tensor, row: tl.tensor, label: tl.tensor, in_range: tl.tensor, num_rows: tl.int32) -> tl.tensor:
    return (tl.load(_word_of(masks, row, label, num_rows), in_range, 0) >> (label % _BITS)) & 1 != 0


@triton.jit
def in_tile(masks: tl.tensor, place: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Takes each row's place among all tiles' rows. A thread knows the word of each of its columns when it compiles."""
    column = tl.arange(0, _TILE_CLASSES)[None, :]
    words = tl.load(masks + place * _WORDS, exists, 0)[:, None]
    for word in tl.static_range(1, _WORDS):
        words = tl.where(column // _BITS == word, tl.load(masks + place * _WORDS + word, exists, 0)[:, None], words)
    return words & (1 << (column % _BITS)) != 0


@kernel()
def set_mask_bits(
    replaced: tl.tensor, masks: tl.tensor, num_rows: tl.int32, width: tl.int32, vocab_size: tl.int32
) -> None:
    entry = tl.program_id(0).to(tl.int64) * _ENTRIES + tl.arange(0, _ENTRIES)
    row = entry // width
    column = tl.load(replaced + entry, row < num_rows, -1)
    bit = (1 << (column & (_BITS - 1))).to(tl.int32)
    tl.atomic_or(_word_of(masks, row, column, num_rows), bit, (column >= 0) & (column < vocab_size), "relaxed")


def of(replaced: Tensor, vocab_size: int) -> Tensor:
    """Takes contiguous rows of classes. Returns the words of each tile of classes and each row."""
    num_rows, width = replaced.shape
    masks = replaced.new_zeros(-(-vocab_size // TILE_CLASSES), num_rows, MASK_WORDS, dtype=torch.int32)
    named = {"replaced": replaced, "masks": masks, "num_rows": num_rows, "width": width, "vocab_size": vocab_size}
    set_mask_bits(-(-replaced.numel() // _ENTRIES.value), replaced.get_device(), named)
    return masks
