"""Stores the upstream gradient of torch's attention as eager does: in the order in which the result is read.

torch keeps cuDNN's backward plan for each layout of the operands. The plan also fixes the upstream gradient's strides,
so a later call that has other ones reads the wrong elements.
"""

from functools import partial

from torch import Tensor

from thunder_lossfuse._recognition.records import Kind, Known, Refusal


def order_of(read: Known | Refusal) -> tuple[int, ...] | None:
    """Returns the permutation that made this tensor from attention's result, if one did."""
    return read.step.dims if isinstance(read, Known) and read.step and read.step.kind is Kind.PERMUTE else None


def with_gradient_in(order: tuple[int, ...] | None, result: Tensor) -> Tensor:
    if order is not None and result.requires_grad:
        result.register_hook(partial(_stored_in, order))
    return result


def _stored_in(order: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.permute(order).contiguous().movedim(tuple(range(len(order))), order)
