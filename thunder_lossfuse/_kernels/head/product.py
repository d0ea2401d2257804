"""The logits' GEMM, whose epilogue takes the exponentials. It needs Hopper's tensor descriptors."""

import math
from functools import cache, partial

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
    REMAINDER,
    SHIFT,
    STATISTICS,
    UNIFORM,
    scaled,
    scaling_of,
    slope,
)
from thunder_lossfuse._kernels.logits import INF, exp

_TILE_WIDTH, _WARPS, _STAGES = 64, 4, 3
# Programs on a multiprocessor, so that one multiplies during the other's epilogue. Their shared memory only just fits,
# with a tile stored in halves.
_RESIDENTS = 2
_GROUP = tl.constexpr(16)  # tiles of rows that go through the classes together, so that their states stay in the cache
# Between a logit and its row's shift. e then stays below 2^60, which leaves bf16 and fp32 the range for its sum, and
# for small gradients divided by that.
_WIDEST_GAP = tl.constexpr(41.5)
_SUSPECT_SUM = tl.constexpr(math.exp(_WIDEST_GAP.value) / 2)


@triton.jit
def _through_cap(values: tl.tensor, logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return values if cap is None else values * slope(logits, cap)


@triton.jit(
    do_not_specialize=["rows", "classes", "first_class", "is_retry"],
    do_not_specialize_on_alignment=["bias", "labels", "statistics", "coefficients", "sums", "overflowed"],
)
def head_product(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    labels: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    first_class: tl.int32,
    width: tl.constexpr,
    scale: tl.tensor,
    cap: tl.tensor,
    statistics: tl.tensor,
    is_retry: tl.int32,
    overflowed: tl.tensor,
    sums: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor_descriptor,
    is_ragged: tl.constexpr,
    is_smoothed: tl.constexpr,
) -> None:
    """With `coefficients` it writes the gradient, with `sums` the exponentials, and otherwise it raises shifts.

    Each program stays on its multiprocessor, and loads the next tile's operands during a tile's epilogue. Triton 3.6
    fails to flatten the loops if the epilogue has a branch.
    """
    tile_rows: tl.constexpr = states.block_shape[0]
    tile_classes: tl.constexpr = weight.block_shape[0]
    row_tiles, class_tiles = tl.cdiv(rows, tile_rows), tl.cdiv(classes, tile_classes)
    tiles, shifts = row_tiles * class_tiles, statistics + (SHIFT if coefficients is not None else FIRST_SHIFT)
    if overflowed is not None:
        tiles = tl.where(tl.load(overflowed, is_retry != 0, 1) != 0, tiles, tl.program_id(0))
    if sums is not None:
        shifts += is_retry * (SHIFT - FIRST_SHIFT)
    largest_sum = tl.zeros((tile_rows,), tl.float32)

    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        group_start = tile // (class_tiles * _GROUP) * _GROUP
        group_size, in_group = tl.minimum(row_tiles - group_start, _GROUP), tile % (class_tiles * _GROUP)
        class_tile = in_group // group_size
        row_start, class_start = (group_start + in_group % group_size) * tile_rows, class_tile * tile_classes
        logits = tl.zeros((tile_rows, tile_classes), tl.float32)
        for at in range(0, width, states.block_shape[1]):
            logits = tl.dot(states.load([row_start, at]), weight.load([class_start, at]).T, logits)

        row, column = row_start + tl.arange(0, tile_rows), tl.arange(0, tile_classes)
        exists, is_class = row < rows, column < classes - class_start
        shift = tl.load(shifts + row * STATISTICS, exists, INF)
        label = tl.load(labels + row, exists) - (first_class + class_start)
        is_label = column[None, :] == tl.where((label >= 0) & (label < tile_classes), label, -1).to(tl.int32)[:, None]
        if bias is not None:
            logits += tl.load(bias + class_start + column, is_class, 0.0).to(tl.float32)[None, :]
        logits = scaled(logits, scale, cap)

        if coefficients is not None:
            factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
            values = exp(logits - tl.where(factor == 0, INF, shift)[:, None]) * factor[:, None]
            at_label = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
            values = tl.where(is_label, at_label[:, None], _through_cap(values, logits, cap))
            if is_smoothed:
                values += tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists)[:, None]
        else:
            others = tl.where(is_label | ~is_class[None, :] if is_ragged else is_label, -INF, logits)
            if sums is not None:
                exponentials = exp(others - shift[:, None])
                # Before the sum, or the logits and their exponentials would both wait in registers.
                values = _through_cap(exponentials, logits, cap).to(states.dtype)
                total = tl.sum(exponentials, 1)
                tl.store(sums + class_tile.to(tl.int64) * rows + row, total, exists)
                largest_sum = tl.where(total > largest_sum, total, largest_sum)
            else:  # the largest of all tiles wins in any order, so the bits are the same on each run
                largest = tl.max(others, 1)
                tl.atomic_max(statistics + row * STATISTICS + SHIFT, largest, largest - shift > _WIDEST_GAP, "relaxed")
        if out is not None:
            left, right = values.to(out.dtype).reshape(tile_rows, 2, tile_classes // 2).permute(0, 2, 1).split()
            out.store([row_start, class_start], left)
            out.store([row_start, class_start + tile_classes // 2], right)

    if sums is not None:
        tl.store(overflowed, 1, tl.max(largest_sum) > _SUSPECT_SUM)


_launch = direct.launcher(head_product, num_warps=_WARPS, num_stages=_STAGES)


class Product:
    """The logits of some hidden states and of the classes from `first_class` on. They are never stored."""

    def __init__(
        self, states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scaling: Scaling, first_class: int
    ) -> None:
        (rows, width), classes, device = states.shape, weight.shape[0], states.get_device()
        self._sums_shape = -(-classes // head.TILE_CLASSES), rows
        programs = min(-(-rows // head.TILE_ROWS) * self._sums_shape[0], _RESIDENTS * _multiprocessors(device))
        factors = _in_tiles(states, head.TILE_ROWS, _TILE_WIDTH), _in_tiles(weight, head.TILE_CLASSES, _TILE_WIDTH)
        sizes = rows, classes, first_class, width
        self._is_ragged = classes % head.TILE_CLASSES != 0
        self._launch = partial(_launch, programs, device, *factors, bias, labels, *sizes, *scaling_of(scaling))

    def exponentials(self, statistics: Tensor, overflowed: Tensor, out: Tensor | None) -> Tensor:
        """Writes e, and returns its sum in each tile and row.

        The last two launches find nothing to do, unless a logit lies far above its label's. So the host never waits.
        """
        sums, target = statistics.new_empty(self._sums_shape), None if out is None else _target(out)
        self._launch(statistics, 0, overflowed, sums, None, target, self._is_ragged, False)
        self._launch(statistics, 1, overflowed, None, None, None, self._is_ragged, False)
        self._launch(statistics, 1, overflowed, sums, None, target, self._is_ragged, False)
        return sums

    def gradient(self, statistics: Tensor, coefficients: Tensor, out: Tensor, is_smoothed: bool) -> None:
        """Writes the logits' gradient, given the statistics of the whole rows."""
        self._launch(statistics, 0, None, None, coefficients, _target(out), False, is_smoothed)


def _target(matrix: Tensor) -> direct.Tiles:
    return _in_tiles(matrix, head.TILE_ROWS, head.TILE_CLASSES // 2)


def _in_tiles(matrix: Tensor, *tile: int) -> direct.Tiles:
    return direct.Tiles(matrix, list(matrix.shape), [matrix.stride(0), 1], list(tile))


@cache
def _multiprocessors(device: int) -> int:
    """Under the interpreter, few enough for a program to take several tiles."""
    return 1 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
