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
_FAR_BELOW = tl.constexpr(-1e4)
_NO_EXTRAS = head.Extras()
_SUSPECT_SUM = tl.constexpr(math.exp(_WIDEST_GAP.value) / 2)


@triton.jit
def _through_cap(values: tl.tensor, logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return values if cap is None else values * slope(logits, cap)


@triton.jit
def _add_both(total: tl.tensor, moment: tl.tensor, other_total: tl.tensor, other_moment: tl.tensor) -> tl.tuple:
    return total + other_total, moment + other_moment


@triton.jit
def _best(logits: tl.tensor, from_last: tl.tensor, is_class: tl.tensor, is_ragged: tl.constexpr) -> tl.tensor:
    """The logits are rounded as in eager, so that the first of equal ones wins."""
    bits = logits.to(tl.bfloat16).to(tl.float32).to(tl.int32, bitcast=True)
    keys = (bits ^ ((bits >> 31) & 0x7FFF0000)) | from_last[None, :]
    return tl.max(tl.where(is_class[None, :], keys, -(2**31)) if is_ragged else keys, 1)


@triton.jit(
    do_not_specialize=["rows", "classes", "first_class", "is_retry"],
    do_not_specialize_on_alignment=[
        *("bias", "labels", "statistics", "coefficients", "sums", "overflowed"),
        *head.Extras._fields,
    ],
)
def head_product(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    adapter_states: tl.tensor_descriptor,
    adapter_weight: tl.tensor_descriptor,
    bias: tl.tensor,
    labels: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    first_class: tl.int32,
    width: tl.constexpr,
    rank: tl.constexpr,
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
    moments: tl.tensor,
    logit_sums: tl.tensor,
    best: tl.tensor,
) -> None:
    """With `coefficients` it writes the gradient, with `sums` the exponentials, and otherwise it raises shifts.

    Each program stays on its multiprocessor, and loads the next tile's operands during a tile's epilogue. Triton 3.6
    fails to flatten the loops if the epilogue has a branch.
    """
    tile_rows: tl.constexpr = states.block_shape[0]
    tile_classes: tl.constexpr = weight.block_shape[0]
    tile_width: tl.constexpr = states.block_shape[1]
    padded_width: tl.constexpr = (width + tile_width - 1) // tile_width * tile_width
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
        for at in range(0, width if adapter_weight is None else padded_width + rank, tile_width):
            if adapter_weight is None:
                logits = tl.dot(states.load([row_start, at]), weight.load([class_start, at]).T, logits)
            else:  # in the same loop, as a product of its own would take shared memory
                own_states, own_weight, own = states, weight, at
                if at >= padded_width:
                    own_states, own_weight, own = adapter_states, adapter_weight, at - padded_width
                logits = tl.dot(own_states.load([row_start, own]), own_weight.load([class_start, own]).T, logits)

        row, column = row_start + tl.arange(0, tile_rows), tl.arange(0, tile_classes)
        exists, is_class = row < rows, column < classes - class_start
        shift = tl.load(shifts + row * STATISTICS, exists, INF)
        label = tl.load(labels + row, exists) - (first_class + class_start)
        is_label = column[None, :] == tl.where((label >= 0) & (label < tile_classes), label, -1).to(tl.int32)[:, None]
        if bias is not None:
            logits += tl.load(bias + class_start + column, is_class, 0.0).to(tl.float32)[None, :]
        kept = class_tile.to(tl.int64) * rows + row
        if best is not None:
            tl.store(best + kept, _best(logits, tile_classes - 1 - column, is_class, is_ragged), exists)
        logits = scaled(logits, scale, cap)
        if logit_sums is not None:
            tl.store(
                logit_sums + kept, tl.sum(tl.where(is_class[None, :], logits, 0.0) if is_ragged else logits, 1), exists
            )

        if coefficients is not None:
            factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
            values = exp(logits - tl.where(factor == 0, INF, shift)[:, None]) * factor[:, None]
            at_label = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
            values = tl.where(is_label, at_label[:, None], _through_cap(values, logits, cap))
            if is_smoothed:
                values += tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists)[:, None]
        else:
            is_left_out = is_label | ~is_class[None, :] if is_ragged else is_label
            others = tl.where(is_left_out, -INF, logits)
            if sums is not None:
                if moments is None:
                    exponentials = exp(others - shift[:, None])
                else:  # finite, so that its product with e is 0
                    shifted = tl.where(is_left_out, _FAR_BELOW, logits - shift[:, None])
                    exponentials = exp(shifted)
                # Before the sum, or the logits and their exponentials would both wait in registers.
                values = _through_cap(exponentials, logits, cap).to(states.dtype)
                if moments is None:
                    total = tl.sum(exponentials, 1)
                else:
                    total, moment = tl.reduce((exponentials, exponentials * shifted), 1, _add_both)
                    tl.store(moments + kept, moment, exists)
                tl.store(sums + kept, total, exists)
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
        self,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapter: tuple[Tensor, Tensor] | None,
        labels: Tensor,
        scaling: Scaling,
        first_class: int,
    ) -> None:
        (rows, width), classes, device = states.shape, weight.shape[0], states.get_device()
        self._sums_shape = -(-classes // head.TILE_CLASSES), rows
        programs = min(-(-rows // head.TILE_ROWS) * self._sums_shape[0], _RESIDENTS * _multiprocessors(device))
        factors = *_factors(states, weight), *(_factors(*adapter) if adapter else (None, None))
        sizes = rows, classes, first_class, width, adapter[0].shape[1] if adapter else 0
        self._is_ragged = classes % head.TILE_CLASSES != 0
        self._launch = partial(_launch, programs, device, *factors, bias, labels, *sizes, *scaling_of(scaling))

    def exponentials(
        self, statistics: Tensor, overflowed: Tensor, out: Tensor | None, asked: head.Extras
    ) -> tuple[Tensor, head.Extras]:
        """Writes e, and returns its sum in each tile and row, and the extras.

        The last two launches find nothing to do, unless a logit lies far above its label's. So the host never waits.
        """
        sums, target = statistics.new_empty(self._sums_shape), None if out is None else _target(out)
        extras = _NO_EXTRAS
        if any(asked):
            dtypes = zip(asked, (torch.float32, torch.float32, torch.int32), strict=True)
            extras = head.Extras(*[torch.empty_like(sums, dtype=dtype) if flag else None for flag, dtype in dtypes])
        self._launch(statistics, 0, overflowed, sums, None, target, self._is_ragged, False, *extras)
        self._launch(statistics, 1, overflowed, None, None, None, self._is_ragged, False, *_NO_EXTRAS)
        self._launch(statistics, 1, overflowed, sums, None, target, self._is_ragged, False, *extras)
        return sums, extras

    def gradient(self, statistics: Tensor, coefficients: Tensor, out: Tensor, is_smoothed: bool) -> None:
        """Writes the logits' gradient, given the statistics of the whole rows."""
        self._launch(statistics, 0, None, None, coefficients, _target(out), False, is_smoothed, *_NO_EXTRAS)


def _factors(states: Tensor, weight: Tensor) -> tuple[direct.Tiles, direct.Tiles]:
    return direct.in_tiles(states, head.TILE_ROWS, _TILE_WIDTH), direct.in_tiles(weight, head.TILE_CLASSES, _TILE_WIDTH)


def _target(matrix: Tensor) -> direct.Tiles:
    return direct.in_tiles(matrix, head.TILE_ROWS, head.TILE_CLASSES // 2)


@cache
def _multiprocessors(device: int) -> int:
    """Under the interpreter, few enough for a program to take several tiles."""
    return 1 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
