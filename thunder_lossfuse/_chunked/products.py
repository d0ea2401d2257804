"""The three GEMMs on a chunk of logits, into given memory. Autocast leaves operations with an `out` alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_PIECES = 16
_SMALLEST_PIECE = 2**14
# cuBLAS is several times slower unless a matrix's width and row stride are multiples of this.
ALIGNMENT = 8
_FEWEST_TO_SPLIT = 32  # classes; of fewer, the odd ones are so large a part of a sum that rounding it apart shows


def logits(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rounding: torch.dtype | None,
    out: Tensor,
    bias_apart: bool,
    adapter: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """An adapter's weight lacks any padding that the other has. `out` may be wider than the factors."""
    is_wide = out.dtype is not states.dtype
    for columns, own_weight, own_bias in _by_classes(out, weight, bias):
        if is_wide:
            _multiply(states, own_weight.T, columns, adds=False)
        elif bias is None or bias_apart:
            torch.mm(states, own_weight.T, out=columns)
        else:
            torch.addmm(own_bias, states, own_weight.T, out=columns)
    if bias is not None and (bias_apart or is_wide):
        out += bias
    if adapter:
        for columns, own_weight in _by_classes(out[:, : len(adapter[1])], adapter[1]):
            _multiply(adapter[0], own_weight.T, columns, adds=True)
    return out if rounding is None else out.copy_(out.to(rounding))


def logits_at(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, budget: int | None) -> Tensor:
    """Computes only each row's logit at its label."""
    states, flat = hidden.reshape(-1, 1, hidden.shape[-1]), labels.reshape(-1)
    out = states.new_zeros(len(flat), 1, 1) if bias is None else bias[flat].view(-1, 1, 1)
    size = max(1, budget // weight[0].nbytes) if budget else len(flat)
    for part, own_states, own_labels in zip(out.split(size), states.split(size), flat.split(size), strict=True):
        part.baddbmm_(own_states, weight[own_labels].unsqueeze(-1))
    return out.view(labels.shape)


def weight_gradient(gradient: Tensor, states: Tensor, out: Tensor, adds: bool) -> None:
    for columns, own_out in _by_classes(gradient, out):
        _multiply(columns.T, states, own_out, adds)


def states_gradient(gradient: Tensor, weight: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """It `adds` only to an fp32 sum."""
    total = torch.empty_like(out, dtype=torch.float32) if _is_widened(gradient) and out.itemsize < 4 else out
    for number, (columns, own_weight) in enumerate(_by_classes(gradient, weight)):
        _multiply(columns, own_weight, total, adds=adds or number > 0)
    return out if total is out else out.copy_(total)


def suits_gemm(weight: Tensor) -> bool:
    """Whether a contiguous copy would be no faster."""
    inner, outer = sorted(weight.stride())
    is_aligned = inner == 1 and outer % ALIGNMENT == 0 and weight.storage_offset() % ALIGNMENT == 0
    return bool(is_aligned) or weight.shape[1] % ALIGNMENT != 0


def _is_widened(chunk: Tensor) -> bool:
    """On the CPU, a half-precision GEMM may take fp32 copies, and none has an fp32 result."""
    return chunk.is_cpu and chunk.itemsize < 4


def _by_classes(chunk: Tensor, *others: Any) -> list[tuple[Any, ...]]:
    """Cuts the chunk's columns and the others' rows alike, for a GEMM each. The first other is a matrix.

    The few classes past the last multiple come first, so that a sum is rounded while it is small.
    """
    rows, classes = chunk.shape
    split = classes - classes % ALIGNMENT
    if _is_widened(chunk) or _is_widened(others[0]):
        parts = pieces(classes, max(rows, others[0].shape[1]), chunk.numel())
    elif _FEWEST_TO_SPLIT <= split < classes:
        parts = [slice(split, None), slice(split)]
    else:
        return [(chunk, *others)]
    return [(chunk[:, part], *[None if each is None else each[part] for each in others]) for part in parts]


def _multiply(first: Tensor, second: Tensor, out: Tensor, adds: bool) -> None:
    """`out` may be wider than the factors."""
    if out.dtype is first.dtype:
        out.addmm_(first, second, beta=int(adds))
    elif out.is_cuda:
        with _fp32_accumulation():
            torch.addmm(out, first, second, out_dtype=out.dtype, beta=int(adds), out=out)
    else:
        out.addmm_(first.to(out.dtype), second.to(out.dtype), beta=int(adds))


@contextmanager
def _fp32_accumulation() -> Iterator[None]:
    """torch refuses an fp32 result of fp16 factors while it may accumulate in fp16."""
    switches = torch.backends.cuda.matmul
    if not switches.allow_fp16_accumulation:
        yield
        return
    switches.allow_fp16_accumulation = False
    try:
        yield
    finally:
        switches.allow_fp16_accumulation = True


def pieces(rows: int, columns: int, whole: int | None = None) -> list[slice]:
    """Cuts a matrix's rows for the CPU, so that torch's wide temporaries are small beside the matrix, or `whole`."""
    size = max(1, max((whole or rows * columns) // _PIECES, _SMALLEST_PIECE) // columns)
    return [slice(start, start + size) for start in range(0, rows, size)]
