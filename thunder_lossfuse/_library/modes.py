"""When the fast paths do not apply: under a tracer, and for derivatives of derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_lossfuse import _torch_internals


def needs_operator(tensors: Sequence[Any]) -> bool:
    return _torch_internals.operations_are_observed() or any(map(_torch_internals.is_traced, tensors))


def needs_torch(upstream: Tensor) -> bool:
    """In a backward pass with `create_graph=True`, or for a batch of upstream gradients."""
    return torch.is_grad_enabled() or _torch_internals.is_batched(upstream)


def gradients_in_torch(
    function: Callable[..., Tensor], args: Sequence[Any], upstream: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Of `function(*args)`, computed again with torch's operations."""
    again, wanted = torch.is_grad_enabled(), [place for place, is_needed in enumerate(needed) if is_needed]
    with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
        # Views, so that a tensor that is given twice has two gradients.
        operands = [each.view_as(each) if place in wanted else each for place, each in enumerate(args)]
        inputs = [operands[place] for place in wanted]
        computed = iter(torch.autograd.grad(function(*operands), inputs, upstream, create_graph=again))
    return [next(computed) if is_needed else None for is_needed in needed]
