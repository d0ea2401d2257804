"""The three GEMMs on a tile of logits, into given memory. Autocast leaves operations with an `out` alone."""

from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse._core.query import Head, Query
from thunder_lossfuse._planner.hardware import TILE_CLASSES

_PIECES = 16
_SMALLEST_PIECE = 2**14
# cuBLAS is several times slower unless a matrix's width and row stride are multiples of this.
ALIGNMENT = 8
_FEWEST_TO_SPLIT = 32  # classes; of fewer, the odd ones are so large a part of a sum that rounding it apart shows


def logits(head: Head, out: Tensor, query: Query, vocab_size: int) -> Tensor:
    """An adapter's weight lacks any padding that the other has. `out` may be wider than the factors."""
    hidden, is_wide = head.hidden, out.dtype is not head.hidden.dtype
    # cuBLAS may round before it adds a bias to a strided result. Chunks and blocks must then both do so.
    bias_apart = out.is_cuda and query.memory_budget is not None and vocab_size % TILE_CLASSES != 0
    for columns, weight, bias in _by_classes(out, head.weight, head.bias):
        if is_wide:
            _multiply(hidden, weight.T, columns, accumulate=False)
        elif bias is None or bias_apart:
            torch.mm(hidden, weight.T, out=columns)
        else:
            torch.addmm(bias, hidden, weight.T, out=columns)
    if head.bias is not None and (bias_apart or is_wide):
        out += head.bias
    if head.adapter_weight is not None:
        for columns, weight in _by_classes(out[:, : len(head.adapter_weight)], head.adapter_weight):
            _multiply(head.adapter_hidden, weight.T, columns, accumulate=True)
    return out if query.rounding is None else out.copy_(out.to(query.rounding))


def logits_at(head: Head, labels: Tensor, budget: int | None) -> Tensor:
    """Computes only each row's logit at its label. The rows are flat."""
    out = head.hidden.new_zeros(len(labels), 1, 1) if head.bias is None else head.bias[labels].view(-1, 1, 1)
    for hidden, weight in ((head.hidden, head.weight), (head.adapter_hidden, head.adapter_weight)):
        size = max(1, budget // head.weight[0].nbytes) if budget else len(labels)
        for rows in () if weight is None else slices(len(labels), size):
            out[rows].baddbmm_(hidden[rows].unsqueeze(1), weight[labels[rows]].unsqueeze(-1))
    return out.view(-1)


def grad_weight(grad_logits: Tensor, hidden: Tensor, out: Tensor, accumulate: bool) -> Tensor:
    for columns, rows in _by_classes(grad_logits, out):
        _multiply(columns.T, hidden, rows, accumulate)
    return out


def grad_hidden(grad_logits: Tensor, weight: Tensor, out: Tensor, accumulate: bool) -> Tensor:
    """It accumulates only into fp32."""
    total = torch.empty_like(out, dtype=torch.float32) if out.is_cpu and out.itemsize < 4 else out
    for columns, rows in _by_classes(grad_logits, weight):
        _multiply(columns, rows, total, accumulate)
        accumulate = True
    return out if total is out else out.copy_(total)


def _by_classes(tile: Tensor, matrix: Tensor, *others: Any) -> list[tuple[Any, ...]]:
    """Cuts the tile's columns and the others' rows alike, for a GEMM each.

    The few classes past the last multiple come first, so that a sum is rounded while it is small.
    """
    rows, classes = tile.shape
    split = classes - classes % ALIGNMENT
    if tile.is_cpu and min(tile.itemsize, matrix.itemsize) < 4:  # such a GEMM may take copies in fp32
        parts = pieces(classes, max(rows, matrix.shape[1]), tile.numel())
    elif _FEWEST_TO_SPLIT <= split < classes:
        parts = [slice(split, None), slice(split)]
    else:
        return [(tile, matrix, *others)]
    return [(tile[:, part], matrix[part], *[own if own is None else own[part] for own in others]) for part in parts]


def _multiply(first: Tensor, second: Tensor, out: Tensor, accumulate: bool) -> None:
    """`out` may be wider than the factors."""
    if out.dtype is first.dtype:
        out.addmm_(first, second, beta=int(accumulate))
    elif out.is_cpu:
        out.addmm_(first.to(out.dtype), second.to(out.dtype), beta=int(accumulate))
    else:
        # torch refuses an fp32 result of fp16 factors while it may accumulate in fp16.
        switches = torch.backends.cuda.matmul
        if was_allowed := first.dtype is torch.float16 and switches.allow_fp16_accumulation:
            switches.allow_fp16_accumulation = False
        try:
            torch.addmm(out, first, second, out_dtype=out.dtype, beta=int(accumulate), out=out)
        finally:
            if was_allowed:
                switches.allow_fp16_accumulation = True


def as_tile(buffer: Tensor, rows: int, classes: int) -> Tensor:
    """Views the buffer as a matrix with padded rows, which is contiguous if they need no padding."""
    return buffer.as_strided((rows, classes), (classes + -classes % TILE_CLASSES, 1))


def put(tile: Tensor, columns: Tensor, values: Tensor) -> None:
    """Writes to some columns of each row. Those outside the tile go to the last element of its buffer."""
    buffer = tile.as_strided((tile.untyped_storage().nbytes() // tile.itemsize,), (1,), 0)
    starts = torch.arange(len(tile), device=tile.device).unsqueeze(1) * tile.stride(0) + tile.storage_offset()
    places = (starts + columns).where((columns >= 0) & (columns < tile.shape[1]), len(buffer) - 1)
    buffer.index_put_((places,), values.to(tile.dtype))


def slices(count: int, size: int, first: int = 0) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(first, count, size)]


def pieces(rows: int, columns: int, whole: int | None = None) -> list[slice]:
    """Cuts a matrix's rows for the CPU, so that torch's wide temporaries are small beside the matrix, or `whole`."""
    return slices(rows, max(1, max((whole or rows * columns) // _PIECES, _SMALLEST_PIECE) // columns))
