"""Keeps torch's attention from a stale plan of cuDNN's.

torch keeps cuDNN's backward plan for each layout of the operands. The plan also fixes the grad_output's strides,
so a later call that has other ones reads the wrong elements. So that gradient is stored as eager does: in the order in
which the result is read. Where that order is unknown, another kernel than cuDNN's runs.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_lossfuse._recognition.records import Kind, Known, Refusal


def order_of(read: Known | Refusal) -> tuple[int, ...] | None:
    """Returns the permutation that made this tensor from attention's result, if one did."""
    return read.step.dims if isinstance(read, Known) and read.step and read.step.kind is Kind.PERMUTE else None


def attention(order: tuple[int, ...] | None, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the arguments of `F.scaled_dot_product_attention` after the order."""
    if order is None and any(getattr(arg, "requires_grad", False) for arg in (*args, *kwargs.values())):
        with sdpa_kernel(_backends_but_cudnn()):
            return F.scaled_dot_product_attention(*args, **kwargs)
    result = F.scaled_dot_product_attention(*args, **kwargs)
    if order is not None and result.requires_grad:
        result.register_hook(partial(_stored_in, order))
    return result


def _backends_but_cudnn() -> list[SDPBackend]:
    are_enabled = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: True,
    }
    return [backend for backend, is_enabled in are_enabled.items() if is_enabled]


def _stored_in(order: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.permute(order).contiguous().movedim(tuple(range(len(order))), order)
