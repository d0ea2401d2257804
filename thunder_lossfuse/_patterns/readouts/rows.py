"""Views that rearrange or cut the rows of logits, as maps between values for each row."""

import math
from collections.abc import Sequence

import torch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._backends.padding import padded
from thunder_lossfuse._backends.primitives import untransposed
from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._patterns.steps import Kind, Step

ROW_VIEWS = (Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE)


def keeps_classes(step: Step) -> bool:
    """Whether they are the last dimension on both sides of this view, and whole."""
    before, after = step.source.shape, step.result.shape
    if min(len(before), len(after)) < 2 or not are_static(*before, *after) or before[-1] != after[-1]:
        return False
    if step.kind is Kind.PERMUTE:
        return are_static(*step.bsym.args[1]) and step.bsym.args[1][-1] % len(before) == len(before) - 1
    return step.kind is not Kind.SLICE or step.bounds is not None


def _permutation(step: Step) -> tuple[int, ...]:
    return tuple(dim % step.source.ndim for dim in step.bsym.args[1][:-1])


def _bounds(step: Step) -> tuple[Sequence[int], Sequence[int]]:
    """As tuples, because nvFuser's translator joins them with the strides."""
    return tuple(step.bsym.args[1][:-1]), tuple(step.bsym.args[2][:-1])


def forwards(values: TensorProxy, steps: Sequence[Step]) -> TensorProxy:
    """From the rows before the steps to those after them."""
    for step in steps:
        if step.kind is Kind.SLICE:
            values = prims.slice_prim(values, *_bounds(step), (1,) * values.ndim)
        elif step.kind is Kind.PERMUTE:
            values = prims.transpose(values, _permutation(step))
        else:
            values = clang.reshape(values, step.result.shape[:-1])
    return values


def backwards(values: TensorProxy, steps: Sequence[Step]) -> TensorProxy:
    """The reverse, with 0 for the rows that were cut off."""
    for step in reversed(steps):
        rows = step.source.shape[:-1]
        if step.kind is Kind.SLICE:
            values = padded(values, rows, _bounds(step))
        elif step.kind is Kind.PERMUTE:
            values = untransposed(values, _permutation(step))
        else:
            values = clang.reshape(values, rows)
    return values


def origins(source: TensorProxy, steps: Sequence[Step]) -> torch.Tensor:
    """For each row after the steps, its number among the rows of `source`."""
    numbers = torch.arange(math.prod(source.shape[:-1]), device="cpu").view(source.shape[:-1])
    for step in steps:
        if step.kind is Kind.SLICE:
            numbers = numbers[tuple(map(slice, *_bounds(step)))]
        elif step.kind is Kind.PERMUTE:
            numbers = numbers.permute(_permutation(step))
        else:
            numbers = numbers.reshape(step.result.shape[:-1])
    return numbers
