"""The logits' GEMM, whose epilogue takes the exponentials. It needs Hopper's tensor descriptors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_lossfuse._kernels.head.masks import in_tile
from thunder_lossfuse._kernels.head.shared import (
    COEFFICIENTS,
    FACTOR,
    FIRST_SHIFT,
    PICKS,
    REFERENCE,
    REMAINDER,
    ROW_STATS,
    SHIFT,
    UNIFORM,
    scaled,
    slope,
)
from thunder_lossfuse._kernels.head.tail import WORD, boost, store_offers, store_tail, tile_dither
from thunder_lossfuse._kernels.launch import Tiles, kernel
from thunder_lossfuse._kernels.layout import resources
from thunder_lossfuse._kernels.tiles import INF, exp
from thunder_lossfuse._planner.hardware import TILE_CLASSES, TILE_GROUPS
from thunder_lossfuse._planner.walk import round_up

_TILE_ROWS, _TILE_WIDTH = 128, 64
# Programs on a multiprocessor, so that one multiplies during the other's epilogue. Their shared memory only just fits,
# with a tile stored in halves.
_RESIDENTS = 2
_BAND_PROGRAMS = (
    128  # that make one tile of rows again. Where they find nothing to do, more would take longer to start.
)
_GROUP = tl.constexpr(16)  # tiles of rows that go through the classes together, so that they stay in the cache
# Between a logit and its row's shift. e then stays below 2^60, which leaves bf16 and fp32 the range for its sum, and
# for small gradients divided by that.
_WIDEST_GAP = tl.constexpr(41.5)
_FAR_BELOW = tl.constexpr(-1e4)
# For each statistic, what the epilogue keeps of a tile's row: Σ e·(z - shift); Σ z; and the largest logit in bf16 as an
# ordered integer, whose low bits count its column from the last.
_KEPT = {"cross_entropy": "moments", "log_prob_sum": "logit_sums", "argmax": "best"}
_SUSPECT_SUM = tl.constexpr(math.exp(_WIDEST_GAP.value) / 2)


@triton.jit
def _through_cap(values: tl.tensor, logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return values if cap is None else values * slope(logits, cap)


@triton.jit
def _add_both(sum_exp: tl.tensor, moment: tl.tensor, other_sum: tl.tensor, other_moment: tl.tensor) -> tl.tuple:
    return sum_exp + other_sum, moment + other_moment


@triton.jit
def _best(logits: tl.tensor, from_last: tl.tensor, is_class: tl.tensor, is_ragged: tl.constexpr) -> tl.tensor:
    """The logits are rounded as in eager, so that the first of equal ones wins."""
    bits = logits.to(tl.bfloat16).to(tl.float32).to(tl.int32, bitcast=True)
    keys = (bits ^ ((bits >> 31) & 0x7FFF0000)) | from_last[None, :]
    return tl.max(tl.where(is_class[None, :], keys, -(2**31)) if is_ragged else keys, 1)


@kernel(num_warps=4, num_stages=3)
def head_product(
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    adapter_hidden: tl.tensor_descriptor,
    adapter_weight: tl.tensor_descriptor,
    bias: tl.tensor,
    labels: tl.tensor,
    num_rows: tl.int32,
    num_classes: tl.int32,
    first_class: tl.int32,
    hidden_size: tl.constexpr,
    rank: tl.constexpr,
    scale: tl.tensor,
    cap: tl.tensor,
    row_stats: tl.tensor,
    is_retry: tl.int32,
    overflowed: tl.tensor,
    tile_sums: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor_descriptor,
    is_ragged: tl.constexpr,
    is_smoothed: tl.constexpr,
    moments: tl.tensor,
    logit_sums: tl.tensor,
    best: tl.tensor,
    picks: tl.tensor,
    offers: tl.tensor,
    by_rows: tl.tensor_descriptor,
    by_classes: tl.tensor_descriptor,
    band_tiles: tl.int32,
    offset: tl.tensor,
    masks: tl.tensor,
    filler: tl.tensor,
) -> None:
    """With `coefficients` it writes the gradient. Otherwise it takes the exponentials, if it has an output for them.

    Without one it raises the references of any `picks`, or else the shifts.
    After the cap the logits gain the `offset`, and those in the `masks` become the `filler`, or without one -inf.
    A retry skips each band of rows that has not `overflowed`.

    Each program stays on its multiprocessor, and loads the next tile's operands during a tile's epilogue. Triton 3.6
    fails to flatten the loops if the epilogue has a branch.
    """
    tile_rows: tl.constexpr = hidden.block_shape[0]
    tile_classes: tl.constexpr = weight.block_shape[0]
    tile_width: tl.constexpr = hidden.block_shape[1]
    padded_width: tl.constexpr = (hidden_size + tile_width - 1) // tile_width * tile_width
    has_tail: tl.constexpr = by_rows is not None or by_classes is not None
    row_tiles, class_tiles = tl.cdiv(num_rows, tile_rows), tl.cdiv(num_classes, tile_classes)
    programs = tl.num_programs(0) // tl.cdiv(row_tiles, band_tiles)
    band, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    row_tiles = tl.minimum(row_tiles - band * band_tiles, band_tiles)
    tiles, shifts = row_tiles * class_tiles, row_stats + (SHIFT if overflowed is None else FIRST_SHIFT)
    if overflowed is not None:
        tiles = tl.where(tl.load(overflowed + band, is_retry != 0, 1) != 0, tiles, program)
    if tile_sums is not None:
        shifts += is_retry * (SHIFT - FIRST_SHIFT)
    largest_sum = tl.zeros((tile_rows,), tl.float32)

    for tile in tl.range(program, tiles, programs, flatten=True):
        group_start = tile // (class_tiles * _GROUP) * _GROUP
        group_size, in_group = tl.minimum(row_tiles - group_start, _GROUP), tile % (class_tiles * _GROUP)
        class_tile = in_group // group_size
        row_start = (band * band_tiles + group_start + in_group % group_size) * tile_rows
        class_start = class_tile * tile_classes
        logits = tl.zeros((tile_rows, tile_classes), tl.float32)
        for at in range(0, hidden_size if adapter_weight is None else padded_width + rank, tile_width):
            if adapter_weight is None:
                logits = tl.dot(hidden.load([row_start, at]), weight.load([class_start, at]).T, logits)
            else:  # in the same loop, as a product of its own would take shared memory
                own_hidden, own_weight, own = hidden, weight, at
                if at >= padded_width:
                    own_hidden, own_weight, own = adapter_hidden, adapter_weight, at - padded_width
                logits = tl.dot(own_hidden.load([row_start, own]), own_weight.load([class_start, own]).T, logits)

        row, column = row_start + tl.arange(0, tile_rows), tl.arange(0, tile_classes)
        exists, is_class = row < num_rows, column < num_classes - class_start
        shift = tl.load(shifts + row * ROW_STATS, exists, INF)
        label = tl.load(labels + row, exists) - (first_class + class_start)
        is_label = column[None, :] == tl.where((label >= 0) & (label < tile_classes), label, -1).to(tl.int32)[:, None]
        if bias is not None:
            logits += tl.load(bias + class_start + column, is_class, 0.0).to(tl.float32)[None, :]
        kept = class_tile.to(tl.int64) * num_rows + row
        if best is not None:
            tl.store(best + kept, _best(logits, tile_classes - 1 - column, is_class, is_ragged), exists)
        capped = scaled(logits, scale, cap)
        logits = capped
        if offset is not None:
            logits += tl.load(offset + first_class + class_start + column, is_class, 0.0)[None, :]
        if masks is not None:
            is_replaced = in_tile(masks, kept + (first_class // tile_classes).to(tl.int64) * num_rows, exists)
            logits = tl.where(is_replaced, -INF if filler is None else filler, logits)
        if logit_sums is not None:
            tl.store(
                logit_sums + kept, tl.sum(tl.where(is_class[None, :], logits, 0.0) if is_ragged else logits, 1), exists
            )

        if coefficients is not None:
            factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
            values = exp(logits - tl.where(factor == 0, INF, shift)[:, None]) * factor[:, None]
            at_label = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
            values = tl.where(is_label, at_label[:, None], _through_cap(values, capped, cap))
            if is_smoothed:
                values += tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists)[:, None]
        else:
            is_left_out = is_label | ~is_class[None, :] if is_ragged else is_label
            others = tl.where(is_left_out, -INF, logits)
            if tile_sums is not None or has_tail:
                if moments is None:
                    e = exp(others - shift[:, None])
                else:  # finite, so that its product with e is 0
                    shifted = tl.where(is_left_out, _FAR_BELOW, logits - shift[:, None])
                    e = exp(shifted)
                # Before the sum, or the logits and their exponentials would both wait in registers.
                values = _through_cap(e, capped, cap)
                if offers is not None:
                    store_offers(offers, kept, exists, num_rows, values)
                if has_tail:
                    reference = tl.load(picks + row * PICKS + REFERENCE, exists)
                    values *= (boost(shift, reference, row) * tile_dither(class_tile))[:, None]
                else:
                    values = values.to(hidden.dtype)
                if tile_sums is not None:
                    if moments is None:
                        sum_exp = tl.sum(e, 1)
                    else:
                        sum_exp, moment = tl.reduce((e, e * shifted), 1, _add_both)
                        tl.store(moments + kept, moment, exists)
                    tl.store(tile_sums + kept, sum_exp, exists)
                    largest_sum = tl.where(sum_exp > largest_sum, sum_exp, largest_sum)
            else:  # the largest of all tiles wins in any order, so the bits are the same on each run
                tile_max = tl.max(others, 1)
                if picks is not None:
                    tl.atomic_max(picks + row * PICKS + REFERENCE, tl.maximum(tile_max, shift), exists, "relaxed")
                else:
                    is_far = tile_max - shift > _WIDEST_GAP
                    tl.atomic_max(row_stats + row * ROW_STATS + SHIFT, tile_max, is_far, "relaxed")
        if filler is not None and out is not None:  # no gradient reaches a replaced entry
            values = tl.where(is_replaced, 0.0, values)
        if has_tail:
            store_tail(by_rows, by_classes, row_start, class_start, values)
        if out is not None:
            left, right = values.to(out.dtype).reshape(tile_rows, 2, tile_classes // 2).permute(0, 2, 1).split()
            out.store([row_start, class_start], left)
            out.store([row_start, class_start + tile_classes // 2], right)

    if tile_sums is not None:
        tl.store(overflowed + band, 1, tl.max(largest_sum) > _SUSPECT_SUM)


def _launcher(named: dict[str, Any], first_class: int) -> tuple[Callable[[dict[str, Any]], None], dict[str, Any]]:
    """Returns the launch for the logits of `named`'s operands, and its arguments."""
    device, classes, row_tiles = named["hidden"].get_device(), len(named["weight"]), -(-named["num_rows"] // _TILE_ROWS)
    tiles = row_tiles * -(-classes // TILE_CLASSES)
    own = {"num_classes": classes, "first_class": first_class, "is_retry": 0, "band_tiles": row_tiles}
    own |= {"coefficients": None, "is_ragged": classes % TILE_CLASSES != 0, "is_smoothed": False}
    for name in ("hidden", "weight", "adapter_hidden", "adapter_weight")[: 4 if named["rank"] else 2]:
        own[name] = Tiles(named[name], TILE_CLASSES if name.endswith("weight") else _TILE_ROWS, _TILE_WIDTH)
    return partial(head_product, min(tiles, _RESIDENTS * resources(device)[0]), device), named | own


def _stores(named: dict[str, Any], targets: dict[str, Any]) -> dict[str, Tiles]:
    """Takes a `chunk` in bf16, or the buffers for the copies of a tail. Those have whole tiles."""
    if "chunk" in targets:
        return {"out": Tiles(targets["chunk"], _TILE_ROWS, TILE_CLASSES // 2)}
    rows, classes = round_up(named["num_rows"]), round_up(len(named["weight"]))
    shapes = {"by_rows": (rows, classes // WORD.value), "by_classes": (classes, rows // WORD.value)}
    tile = TILE_CLASSES // 2, TILE_CLASSES // WORD.value
    return {name: Tiles(words, *tile, shape=shapes[name]) for name, words in targets.items()}


class Exponentials:
    """Writes e to any `targets`. Has its sum in each tile and row, and what the `epilogue` keeps there.

    A retry reads a flag on the device, and usually finds nothing to do. So the host never waits.
    """

    def __init__(
        self, named: dict[str, Any], epilogue: Sequence[str], targets: dict[str, Any], has_offers: bool = False
    ) -> None:
        self._launch, arguments = _launcher(named, 0)
        self.tile_sums = named["row_stats"].new_empty(-(-named["vocab_size"] // TILE_CLASSES), named["num_rows"])
        self.outputs, self.kept = _stores(named, targets) | {"tile_sums": self.tile_sums}, dict[str, Tensor]()
        for name in epilogue:
            dtype = torch.int32 if name == "argmax" else None
            self.kept[name] = self.outputs[_KEPT[name]] = torch.empty_like(self.tile_sums, dtype=dtype)
        if has_offers:
            self.outputs["offers"] = self.tile_sums.new_empty(*self.tile_sums.shape, TILE_GROUPS, dtype=torch.int32)
        self._launch(arguments | self.outputs)
        # If a logit lies far above its label's, its row's shift is raised.
        self._retry = arguments | self.outputs | {"is_retry": 1}
        self._launch(arguments | {"is_retry": 1, "picks": None})
        self.again()

    def again(self) -> None:
        self._launch(self._retry)

    def again_in_tiles(self, is_redone: Tensor) -> None:
        """Takes a flag for each tile of rows."""
        programs = len(is_redone) * min(_BAND_PROGRAMS, len(self.tile_sums))
        head_product(programs, is_redone.get_device(), self._retry | {"overflowed": is_redone, "band_tiles": 1})


def raise_references(named: dict[str, Any]) -> None:
    """To each row's largest logit. The weight is a sample of the classes, in which no label has its place."""
    launch, arguments = _launcher(named, -(2**30))
    launch(arguments | {"is_ragged": True})


def tail(named: dict[str, Any], first_class: int, targets: dict[str, Any]) -> None:
    """Writes the tail from `first_class` on, given the statistics and the references of the whole rows."""
    launch, arguments = _launcher(named, first_class)
    launch(arguments | _stores(named, targets) | {"is_ragged": named["vocab_size"] % TILE_CLASSES != 0})


def gradient(named: dict[str, Any], first_class: int, out: Tensor) -> None:
    """Writes the gradient of the logits from `first_class` on, given the statistics of the whole rows."""
    launch, arguments = _launcher(named, first_class)
    own = {"coefficients": named["coefficients"], "is_ragged": False, "is_smoothed": "smoothing" in named}
    launch(arguments | own | _stores(named, {"chunk": out}))
