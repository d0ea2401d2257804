"""Walks over the tiles of a head's logits, and feeds their gradient to the GEMMs."""

import importlib
import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import NO_GRADS, Head, Readout
from thunder_lossfuse._core.split import Split
from thunder_lossfuse._head import gemms, ranks, shards
from thunder_lossfuse._head.after_gemm import CublasBackend, TorchBackend
from thunder_lossfuse._head.backend import Backend, Kept, RowResults, Tile
from thunder_lossfuse._head.rows import ALL, ActiveRows
from thunder_lossfuse._planner.costs import Walked
from thunder_lossfuse._planner.hardware import BIAS_COLUMNS, HARDWARE
from thunder_lossfuse._planner.plan import HeadShape, Plan, make_plan
from thunder_lossfuse._planner.schedule import bucket, schedule
from thunder_lossfuse._planner.walk import Walk

_WITH_TRITON = {"in_gemm": "InGemm", "fp8": "Fp8Tail"}  # each module's back end


def plan_of(readout: Readout) -> Plan:
    head, teacher = readout.logits, readout.teacher
    shape, teacher_shape = _shape_of(head), None if teacher is None else _shape_of(teacher)
    if split := readout.query.split:
        shape = _on_any_rank(split, shape)
        teacher_shape = teacher_shape and _on_any_rank(split, teacher_shape)._replace(is_contiguous=False)
    return make_plan(readout.query, shape, teacher_shape, HARDWARE[head.hidden.device])


def _on_any_rank(split: Split, shape: HeadShape) -> HeadShape:
    """The ranks meet after each chunk, so their plan must not depend on a shard's own size or layout."""
    is_aligned = (shape.hidden_size | shape.rank) * shape.dtype.itemsize % 16 == 0
    sizes = shape.rows, shape.hidden_size, max(split.sizes)
    return HeadShape(*sizes, shape.dtype, shape.rank, shape.has_bias, weights_are_aligned=is_aligned)


def _shape_of(head: Head | Tensor) -> HeadShape:
    if not isinstance(head, Head):
        return HeadShape(math.prod(head.shape[:-1]), 0, head.shape[-1], head.dtype, is_contiguous=head.is_contiguous())
    (vocab_size, hidden_size), (inner, outer) = head.weight.shape, sorted(head.weight.stride())
    suits_gemm = inner == 1 and (outer | head.weight.storage_offset()) % gemms.ALIGNMENT == 0
    # A tensor descriptor's address and row stride are multiples of 16 bytes.
    weights_are_aligned = hidden_is_aligned = True
    for hidden, weight in ((head.hidden, head.weight), (head.adapter_hidden, head.adapter_weight)):
        if weight is not None:
            width, (row_stride, column_stride), start = weight.shape[1], weight.stride(), weight.data_ptr()
            is_dense = start != 0 and column_stride == 1 and row_stride >= width and not weight.is_neg()
            weights_are_aligned &= is_dense and not hidden.is_neg() and hidden.data_ptr() != 0
            weights_are_aligned &= (start | (width | row_stride) * weight.itemsize) % 16 == 0
            hidden_is_aligned &= hidden.data_ptr() % 16 == 0 or not hidden.is_contiguous()
    return HeadShape(
        math.prod(head.hidden.shape[:-1]),
        hidden_size,
        vocab_size,
        head.hidden.dtype,
        0 if head.adapter_weight is None else head.adapter_weight.shape[1],
        head.bias is not None,
        head.hidden.is_contiguous(),
        suits_gemm or hidden_size % gemms.ALIGNMENT != 0,
        weights_are_aligned,
        hidden_is_aligned,
        0 if head.replaced is None else head.replaced.shape[-1],
    )


@cache
def _backend(name: str) -> type[Backend]:
    if name in _WITH_TRITON:
        return getattr(importlib.import_module(f"thunder_lossfuse._head.{name}"), _WITH_TRITON[name])
    return TorchBackend if name == "torch" else CublasBackend


def run(
    plan: Plan,
    readout: Readout,
    rows: ActiveRows,
    grad_output: Tensor | float | None = None,
    row_stats: Any = None,
    kept: Kept | None = None,
    may_keep: bool = False,
) -> tuple[RowResults, Head]:
    """Returns the results of the rows that take part and, given a `grad_output`, the head's gradients.

    That is a number, a scalar, or has a value for each of those rows. So have any `row_stats` of an earlier run.
    A run without one `may_keep` exponentials, which a later one on the same rows takes as `kept`.
    """
    query, head = plan.query, readout.logits
    wanted = NO_GRADS if grad_output is None else query.grad_dtypes or NO_GRADS
    if not rows.count:
        values = head.hidden.new_empty((0,) if query.loss else (0, query.columns), dtype=query.dtype)
        return RowResults(values), head.empty_like(wanted, lambda like, dtype: like.new_zeros(like.shape, dtype=dtype))
    columns = 0 if row_stats is None else row_stats.shape[1]
    flags = rows.index is not None, grad_output is not None, columns, readout.class_weights is not None
    readout, results, split = rows.compact(readout), None, query.split
    if split:
        head = (readout := shards.of_this_rank(split, readout)).logits
    sums: dict[str, Tensor] = {}  # by the operands' names
    try:
        count = rows.count if rows.index is None else bucket(rows.count)
        for walk in schedule(plan, count, *flags, may_keep, kept and kept.walk):
            if kept and not walk.kept_rows:
                kept.take()
            given = None if walk.grad_dtypes is NO_GRADS else grad_output
            if readout.query.precision and given is not None:
                readout.query.precision.note_gradient(walk.why_no_fp8)
            if readout.query.log:
                readout.query.log.walks.append(Walked(plan, walk, rows.count))
            backend = _backend(walk.backend)(walk, readout, head, rows, given, row_stats, kept)
            _walk(backend, sums)
            results = results or backend.results()
            row_stats = results.row_stats
            del backend  # and its buffers, before the next walk's or the rounded gradients are allocated
        if split and ranks.compares_on_device(split, head.hidden.device):  # now, while the GPU is busy
            ranks.compare(split, readout, rows.index)
        grads = []
        for name, dtype in zip(Head._fields, wanted, strict=True):
            total = sums.pop(name).sum(1) if dtype and name == "bias" else sums.pop(name, None)
            if split and dtype and total is not None:
                total = _over_ranks(split, total, dtype, rows) if name.endswith("hidden") else total[: split.size]
            grads.append(total if total is None or total.dtype is dtype else total.to(dtype))
    except torch.OutOfMemoryError as error:
        cure = f"A smaller memory_budget (now {readout.query.memory_budget}) bounds its scratch memory, in bytes"
        error.args = (f"thunder_lossfuse: the fused linear layer ran out of memory. {cure}.\n{error}",)
        raise
    assert results
    return results, Head(*grads)


def _over_ranks(split: Split, grad: Tensor, dtype: torch.dtype, rows: ActiveRows) -> Tensor:
    """Sums the rows that take part, and only then rounds: the label's term on one rank cancels much of the others'."""
    return rows.scatter(ranks.summed(split, rows.gather(grad.ndim - 1, grad)).to(dtype), grad.shape[:-1])


@lru_cache(1024)
def _tiles(count: int, vocab_size: int, walk: Walk) -> list[tuple[slice, slice]]:
    """Only a block of the weight's gradient is summed in fp32 if its rows follow each other."""
    kept = min(walk.kept_rows, count)
    parts = gemms.slices(count, walk.rows, kept) if kept or walk.rows < count else [ALL]
    blocks = gemms.slices(vocab_size, walk.classes) if walk.classes < vocab_size else [ALL]
    if walk.block_sum_dtype:
        return [(part, classes) for classes in blocks for part in parts]
    return [(slice(0, kept), ALL)] * (kept > 0) + [(part, classes) for part in parts for classes in blocks]


def _walk(backend: Backend, sums: dict[str, Tensor]) -> None:
    walk, head, rows = backend.walk, backend.head, backend.rows
    vocab_size, grads, block_sum = head.weight.shape[0], None, None
    products: dict[str, Tensor] = {}
    for part, classes in _tiles(rows.count, vocab_size, walk):
        if (tile := backend.tile(part, classes)) is None:
            continue
        if grads is None:  # not earlier, as the GPU idles until the first GEMM
            sums |= (made := _empty_sums(head, walk.grad_dtypes, rows))
            grads = Head(**made)
            if walk.block_sum_dtype not in (None, walk.grad_dtypes.weight):
                block_sum = torch.empty_like(grads.weight[: walk.classes], dtype=walk.block_sum_dtype)
        if type(tile) is not Tile:
            backend.add_grads(tile, part, classes, grads)
            del tile
            continue
        grad_logits, adds_rows, adds_classes = tile.grad_logits, bool(part.start), bool(classes.start)
        if grads.weight is not None:
            own = grads.weight if classes is ALL else grads.weight[classes]
            gemms.grad_weight(
                tile.extended, tile.hidden, own if block_sum is None else block_sum[: len(own)], adds_rows
            )
            if block_sum is not None and part.stop in (None, rows.count):
                own.copy_(block_sum[: len(own)])
        if grads.bias is not None:
            gemms.grad_weight(tile.extended, tile.ones, grads.bias[classes], adds_rows)
        if walk.fuses_adapter:
            both_grads, factors = _kernels.module("head.adapter").both_grads, (tile.adapter_hidden, head.adapter_weight)
            products["adapter_hidden"] = both_grads(grad_logits, *factors, grads.adapter_weight, adds_rows)
        elif grads.adapter_weight is not None:
            gemms.grad_weight(grad_logits, tile.adapter_hidden, grads.adapter_weight, adds_rows)
        del tile  # its copies of the hidden states make room for their gradient
        for name, weight in (("hidden", head.weight), ("adapter_hidden", head.adapter_weight)):
            if name in made and not (walk.fuses_adapter and name == "adapter_hidden"):
                products[name] = products[name] if adds_classes else backend.product_buffer(part, made[name])
                gemms.grad_hidden(
                    grad_logits, weight if classes is ALL else weight[classes], products[name], adds_classes
                )
        if classes.stop in (None, vocab_size):
            backend.finish_rows(part, Head(**products), grads)
            products.clear()
        del grad_logits
    if grads:
        backend.finish(grads)


def _empty_sums(head: Head, dtypes: Head, rows: ActiveRows) -> dict[str, Tensor]:
    sums = {}
    for name, operand, dtype in zip(Head._fields, head, dtypes, strict=True):
        if dtype:
            has_idle_rows = rows.index is not None and name.endswith("hidden")
            shape = (len(operand), BIAS_COLUMNS) if name == "bias" else operand.shape
            sums[name] = (operand.new_zeros if has_idle_rows else operand.new_empty)(shape, dtype=dtype)
    return sums
