"""Applies the upstream value to a gradient that was computed before it was known."""

import importlib

import torch
from torch import Tensor

from thunder_lossfuse._linear.pieces import pieces


def multiplied(gradient: Tensor, factor: Tensor) -> Tensor:
    """Zeros stay zeros: a sum of no rows that is divided by their count has an infinite upstream gradient."""
    return gradient.to(factor.dtype, copy=True).mul_(factor).masked_fill_(gradient == 0, 0)


def rescaled(prepared: Tensor, factor: Tensor, dtype: torch.dtype, owned: bool, uses_kernels: bool) -> Tensor:
    """As `multiplied`, with no large temporary, and in place if the gradient is `owned`."""
    # `data` has a version counter of its own, so the caller may change the gradient and still run backward again.
    source = prepared.data.contiguous()
    target = source if owned and source.dtype is dtype else torch.empty_like(source, dtype=dtype)
    if uses_kernels and source.numel():
        importlib.import_module("thunder_lossfuse._kernels.rescale").rescale(source, factor, target)
    elif source is not target or (source.numel() and factor != 1):
        for part in pieces(source.numel(), 1):
            target.view(-1)[part] = multiplied(source.view(-1)[part], factor)
    return target
