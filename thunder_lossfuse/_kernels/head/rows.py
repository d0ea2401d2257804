"""The work on each row around the head's GEMMs: its shift before them, its loss between, its label's term after."""

import torch
import triton
import triton.language as tl

from thunder_lossfuse._kernels.head.masks import has_class
from thunder_lossfuse._kernels.head.shared import (
    CAPPED,
    COEFFICIENTS,
    FACTOR,
    FIRST_SHIFT,
    LOGIT,
    MEAN,
    PICKS,
    REFERENCE,
    REMAINDER,
    ROW_STATS,
    SHIFT,
    SUM_EXP,
    SUM_OTHERS,
    UNIFORM,
    UNIQUE_LABEL_GRAD,
    scaled,
    slope,
)
from thunder_lossfuse._kernels.launch import kernel
from thunder_lossfuse._kernels.tiles import INF, exp
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, TILE_CLASSES

PROGRAM_ROWS, _COLUMNS, _SUMS = tl.constexpr(16), tl.constexpr(256), tl.constexpr(128)  # of a program's tiles
_MATRICES = (
    *("all_hidden", "hidden", "scaled_hidden", "adapter_hidden", "grad_hidden", "product", "hidden_size", "rank"),
    *("weight", "adapter_weight", "grad_weight", "mean_weight", "weight_stride", "adapter_stride", "scaled_ones"),
)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_BIAS_COLUMNS, _TILE_CLASSES = tl.constexpr(BIAS_COLUMNS), tl.constexpr(TILE_CLASSES)


@triton.jit
def own_rows(labels: tl.tensor, num_rows: tl.int32, vocab_size: tl.int32) -> tl.tuple:
    """Returns this program's rows, which of them exist, their labels, and which of those are in range."""
    row = tl.program_id(0).to(tl.int64) * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)
    label = tl.load(labels + row, row < num_rows, -1)
    return row, row < num_rows, label, (label >= 0) & (label < vocab_size)


@triton.jit
def among(mask: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return exists if mask is None else tl.load(mask + row, exists, 0) != 0


@triton.jit
def _in_rows(matrix: tl.tensor, row: tl.tensor, stride: tl.int64, column: tl.tensor) -> tl.tensor:
    return matrix + (row * stride)[:, None] + column[None, :]


@kernel(aligned=_MATRICES)
def gather_label_logits(
    all_hidden: tl.tensor,
    index: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    valid: tl.tensor,
    row_stats: tl.tensor,
    overflowed: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
    hidden_size: tl.int32,
    weight_stride: tl.int64,
    first_row: tl.int64,
    has_index: tl.int32,
    scale: tl.tensor,
    cap: tl.tensor,
    mean_weight: tl.tensor,
    mean_bias: tl.tensor,
    adapter_hidden: tl.tensor,
    adapter_weight: tl.tensor,
    rank: tl.int32,
    adapter_stride: tl.int64,
    shard_start: tl.int32,
    all_classes: tl.int32,
    picks: tl.tensor,
    sample: tl.tensor,
    sample_step: tl.int32,
    offset: tl.tensor,
    masks: tl.tensor,
    filler: tl.tensor,
) -> None:
    """Writes each row's logit and shift, and clears `overflowed`. With an index, it also gathers `hidden`.

    For a tail in 8 bits, it takes a `sample` of the labels and clears the references that those will raise.
    Of a split head, it writes this rank's terms of their sums over all ranks.
    """
    row, exists, label, in_range = own_rows(labels, num_rows, vocab_size)
    is_gathered = row < num_rows * has_index
    place = tl.load(index + first_row + row, is_gathered, row)
    terms, mean = tl.zeros((PROGRAM_ROWS, _COLUMNS), tl.float32), tl.zeros((PROGRAM_ROWS,), tl.float32)
    for start in range(0, hidden_size, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        inside = (column < hidden_size)[None, :]
        own = tl.load(_in_rows(all_hidden, place, hidden_size, column), exists[:, None] & inside, 0.0)
        at_label = tl.load(_in_rows(weight, label, weight_stride, column), in_range[:, None] & inside, 0.0)
        tl.store(_in_rows(hidden, row, hidden_size, column), own, is_gathered[:, None] & inside)
        terms += own.to(tl.float32) * at_label.to(tl.float32)
        if mean_weight is not None:
            mean += tl.sum(own.to(tl.float32) * tl.load(mean_weight + column, column < hidden_size, 0.0)[None, :], 1)
    if adapter_weight is not None:
        for start in range(0, rank, _COLUMNS):
            column = start + tl.arange(0, _COLUMNS)
            mask = in_range[:, None] & (column < rank)[None, :]
            own = tl.load(_in_rows(adapter_hidden, row, rank, column), mask, 0.0).to(tl.float32)
            terms += own * tl.load(_in_rows(adapter_weight, label, adapter_stride, column), mask, 0.0).to(tl.float32)
    if mean_bias is not None:
        mean += tl.load(mean_bias)
    if mean_weight is not None:
        tl.store(row_stats + row * ROW_STATS + MEAN, scaled(mean, scale, None) * (vocab_size / all_classes), exists)
    logit = tl.sum(terms, 1)
    if bias is not None:
        logit += tl.load(bias + label, in_range, 0.0).to(tl.float32)
    logit = scaled(logit, scale, cap)
    if offset is not None:
        tl.store(row_stats + row * ROW_STATS + CAPPED, logit, exists)
        logit += tl.load(offset + label, in_range, 0.0)
    if masks is not None:
        logit = tl.where(has_class(masks, row, label, in_range, num_rows), -INF if filler is None else filler, logit)
    is_elsewhere = (label >= -shard_start) & (label < all_classes - shard_start)
    logit = tl.where(in_range, logit, tl.where(is_elsewhere, 0.0, float("nan")))
    # Without a finite logit the row overflows, and so takes its max. An ignored row's e is 0.
    shift = tl.where(among(valid, row, exists), tl.where(tl.abs(logit) < INF, logit, _LOWEST), INF)
    tl.store(row_stats + row * ROW_STATS + LOGIT, logit, exists)
    tl.store(row_stats + row * ROW_STATS + FIRST_SHIFT, shift, exists)
    tl.store(row_stats + row * ROW_STATS + SHIFT, shift, exists)
    tl.store(overflowed, 0, tl.program_id(0) == 0)
    if sample is not None:
        tl.store(
            sample + row // sample_step, tl.where(in_range, label, row % vocab_size), exists & (row % sample_step == 0)
        )
        tl.store(picks + row * PICKS + REFERENCE, _LOWEST, exists)


@triton.jit
def _is_unique(labels: tl.tensor, label: tl.tensor, num_rows: tl.int32) -> tl.tensor:
    """Whether no other row has the label."""
    matches = tl.zeros((PROGRAM_ROWS, _COLUMNS), tl.int32)
    for start in range(0, num_rows, _COLUMNS):
        other = start + tl.arange(0, _COLUMNS)
        matches += (label[:, None] == tl.load(labels + other, other < num_rows, -1)[None, :]).to(tl.int32)
    return tl.sum(matches, 1) == 1


@triton.jit
def _summed(tile_sums: tl.tensor, row: tl.tensor, num_rows: tl.int32, num_tiles: tl.int32) -> tl.tuple:
    """Returns each row's sum over the tiles, its largest term, and the tile of that."""
    parts, running_max = tl.zeros((_SUMS, PROGRAM_ROWS), tl.float32), tl.zeros((_SUMS, PROGRAM_ROWS), tl.float32)
    places = tl.zeros((_SUMS, PROGRAM_ROWS), tl.int32)
    for start in range(0, num_tiles, _SUMS):
        tile = start + tl.arange(0, _SUMS)
        terms = tl.load(
            _in_rows(tile_sums, tile.to(tl.int64), num_rows, row), (tile < num_tiles)[:, None] & (row < num_rows), 0.0
        )
        parts += terms
        places = tl.where(terms > running_max, tile[:, None], places)
        running_max = tl.where(terms > running_max, terms, running_max)
    top = tl.max(running_max, 0)
    return tl.sum(parts, 0), top, tl.max(tl.where(running_max == top[None, :], places, 0), 0)


@kernel(aligned=_MATRICES)
def finalize_loss(
    labels: tl.tensor,
    label_weights: tl.tensor,
    valid: tl.tensor,
    active: tl.tensor,
    row_stats: tl.tensor,
    tile_sums: tl.tensor,
    losses: tl.tensor,
    grad_output: tl.tensor,
    coefficients: tl.tensor,
    chunk: tl.tensor,
    hidden: tl.tensor,
    scaled_hidden: tl.tensor,
    scaled_ones: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
    hidden_size: tl.int32,
    num_tiles: tl.int32,
    chunk_stride: tl.int64,
    grad_output_stride: tl.int32,
    grad_scale: tl.float32,
    scale: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
    shard_start: tl.int32,
    all_classes: tl.int32,
    all_ranks_sums: tl.tensor,
    offset: tl.tensor,
    masks: tl.tensor,
) -> None:
    """With `tile_sums` it completes the row statistics, and may write the losses. It may also write `coefficients`.

    It then makes a `chunk` of e and the scaled operands the factors of the weight's and the bias's gradients. Of a
    split head it has `vocab_size` classes, from whose start the labels count, and the ranks have added up their sums.
    """
    row, exists, label, is_here = own_rows(labels, num_rows, vocab_size)
    in_range = (label >= -shard_start) & (label < all_classes - shard_start)
    own = row_stats + row * ROW_STATS
    logit = tl.load(own + LOGIT, exists)
    label_weight = 1.0 if label_weights is None else tl.load(label_weights + row, exists).to(tl.float32)
    if tile_sums is None:
        sum_others, sum_exp = tl.load(own + SUM_OTHERS, exists), tl.load(own + SUM_EXP, exists)
    else:
        sum_others, top_sum, top_tile = _summed(tile_sums, row, num_rows, num_tiles)
        if all_ranks_sums is not None:
            sum_others = tl.load(all_ranks_sums + row, exists)
        shifted = logit - tl.load(own + SHIFT, exists)
        sum_exp = sum_others + tl.where(in_range, exp(shifted), 0.0)
        tl.store(own + SUM_OTHERS, sum_others, exists)
        tl.store(own + SUM_EXP, sum_exp, exists)
    if losses is not None:
        loss = label_weight * (tl.log(sum_exp) - shifted)
        if smoothing is not None:
            uniform_loss = tl.log(sum_exp) - (tl.load(own + MEAN, exists) - tl.load(own + SHIFT, exists))
            loss = (1 - smoothing) * loss + smoothing * uniform_loss
        tl.store(losses + row, tl.where(among(valid, row, exists), loss, 0.0), exists)

    if chunk is not None and cap is None and masks is None:
        # Eager rounds a probability near 1 without error. So the likeliest classes' e count as they were rounded.
        top_class = top_tile[:, None] * _TILE_CLASSES + tl.arange(0, _TILE_CLASSES)[None, :]
        is_other = exists[:, None] & (top_class < vocab_size) & (top_class != label[:, None])
        top_values = tl.load(chunk + (row * chunk_stride)[:, None] + top_class, is_other, 0.0).to(tl.float32)
        rounding = tl.sum(top_values, 1) - top_sum
        sum_others, sum_exp = sum_others + rounding, sum_exp + rounding

    if coefficients is not None:
        is_active = among(active, row, exists)
        own_grad_output = (
            tl.full((PROGRAM_ROWS,), 1, tl.float32)
            if grad_output is None
            else tl.load(grad_output + row * grad_output_stride, exists)
        )
        weighted = scaled(label_weight * (own_grad_output * grad_scale), scale, None)
        factor = tl.where(in_range & (sum_exp < INF), weighted / sum_exp, float("nan"))
        # e - sum_exp would cancel at a confident label.
        at_label = -sum_others
        if smoothing is not None:
            at_label += smoothing * sum_exp
            uniform = tl.where(is_active, weighted * (-smoothing / all_classes), 0.0)
            tl.store(coefficients + row * COEFFICIENTS + UNIFORM, uniform, exists)
        if cap is not None:
            capped = logit if offset is None else tl.load(own + CAPPED, exists)
            factor, at_label = factor * cap, at_label * slope(capped, cap)
        if masks is not None:
            at_label = tl.where(has_class(masks, row, label, is_here, num_rows), 0.0, at_label)
        factor, at_label = tl.where(is_active, factor, 0.0), tl.where(is_active & is_here, at_label, 0.0)
        exact = factor * at_label
        remainder, unique_label_grad = exact, tl.zeros_like(exact)
        if scaled_hidden is not None or scaled_ones is not None:
            # Rounding the scaled operand would double the error of a class that only its label's term makes up, so that
            # is added afterwards. Labels that share a class go through the GEMM, which sums them in a fixed order.
            is_unique = _is_unique(labels, label, num_rows)
            stored = tl.where(is_unique, 0.0, at_label).to(chunk.dtype.element_ty)
            tl.store(chunk + row * chunk_stride + label, stored, is_here)
            rounded = stored.to(tl.float32)
            remainder, unique_label_grad = factor * (at_label - rounded), tl.where(is_unique, exact, 0.0)
            # The other classes take on the error of that rounding, as they weigh less.
            row_factor = tl.where(rounded == 0, factor, factor * (at_label / rounded))
            if scaled_hidden is not None:
                for start in range(0, hidden_size, _COLUMNS):
                    column = start + tl.arange(0, _COLUMNS)
                    mask = exists[:, None] & (column < hidden_size)[None, :]
                    values = tl.load(_in_rows(hidden, row, hidden_size, column), mask).to(tl.float32)
                    tl.store(_in_rows(scaled_hidden, row, hidden_size, column), values * row_factor[:, None], mask)
            if scaled_ones is not None:  # in two parts, which together have 16 bits
                part = tl.arange(0, _BIAS_COLUMNS)
                high = row_factor.to(scaled_ones.dtype.element_ty).to(tl.float32)[:, None]
                split = tl.where(
                    part[None, :] == 0, high, tl.where(part[None, :] == 1, row_factor[:, None] - high, 0.0)
                )
                tl.store(_in_rows(scaled_ones, row, _BIAS_COLUMNS, part), split, exists[:, None])
        tl.store(coefficients + row * COEFFICIENTS + FACTOR, factor, exists)
        tl.store(coefficients + row * COEFFICIENTS + REMAINDER, remainder, exists)
        tl.store(coefficients + row * COEFFICIENTS + UNIQUE_LABEL_GRAD, unique_label_grad, exists)


@kernel(aligned=_MATRICES)
def finalize_grads(
    labels: tl.tensor,
    active: tl.tensor,
    index: tl.tensor,
    coefficients: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    product: tl.tensor,
    grad_hidden: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    num_rows: tl.int32,
    vocab_size: tl.int32,
    hidden_size: tl.int32,
    weight_stride: tl.int64,
    first_row: tl.int64,
    has_index: tl.int32,
    mean_weight: tl.tensor,
) -> None:
    """Rounds the `product` of e and the weight into `grad_hidden`, and adds the labels' terms to all gradients."""
    row, exists, label, in_range = own_rows(labels, num_rows, vocab_size)
    is_active = among(active, row, exists)
    place = tl.load(index + first_row + row, row < num_rows * has_index, first_row + row)
    if coefficients is not None:
        factor = tl.load(coefficients + row * COEFFICIENTS + FACTOR, exists)
        remainder = tl.load(coefficients + row * COEFFICIENTS + REMAINDER, exists)
        unique_label_grad = tl.load(coefficients + row * COEFFICIENTS + UNIQUE_LABEL_GRAD, exists)
        adds = in_range & (unique_label_grad != 0)
        if grad_bias is not None:
            at_class = grad_bias + label * _BIAS_COLUMNS
            tl.store(at_class, tl.load(at_class, adds) + unique_label_grad, adds)
    for start in range(0, hidden_size, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        inside = (column < hidden_size)[None, :]
        if grad_hidden is not None:
            values = tl.load(_in_rows(product, row, hidden_size, column), exists[:, None] & inside)
            if coefficients is not None:
                at_label = tl.load(_in_rows(weight, label, weight_stride, column), in_range[:, None] & inside, 0.0)
                values = values * factor[:, None] + at_label.to(tl.float32) * remainder[:, None]
                if mean_weight is not None:
                    uniform = tl.load(coefficients + row * COEFFICIENTS + UNIFORM, exists) * vocab_size
                    values += uniform[:, None] * tl.load(mean_weight + column, column < hidden_size)[None, :]
            values = tl.where(is_active[:, None], values, 0.0)
            tl.store(_in_rows(grad_hidden, place, hidden_size, column), values, exists[:, None] & inside)
        if grad_weight is not None:
            mask, target = adds[:, None] & inside, _in_rows(grad_weight, label, hidden_size, column)
            term = tl.load(_in_rows(hidden, row, hidden_size, column), mask).to(tl.float32) * unique_label_grad[:, None]
            tl.store(target, tl.load(target, mask).to(tl.float32) + term, mask)
