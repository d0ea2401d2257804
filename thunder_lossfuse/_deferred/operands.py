"""Gives a call of the head operands of its own, so that no later write changes its logits or their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thunder_lossfuse._core.query import Head
from thunder_lossfuse._core.snapshots import snapshot
from thunder_lossfuse._platform import torch_internals


def owned_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Head:
    """`hidden` is the call's own copy already. The head multiplies in `dtype`."""
    cast_weight = weight
    if weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
        # Autocast keeps a parameter's cast until its block ends. A product of no rows shows which tensors it has.
        no_rows = weight.new_empty(0, weight.shape[1], dtype=dtype)
        with _LastProduct() as seen:
            F.linear(no_rows, weight, bias)
        cast_weight, bias = seen.weight, seen.bias
    return Head(
        hidden.detach().to(dtype), snapshot(weight, cast_weight), None if bias is None else bias.detach().clone()
    )


class _LastProduct(torch_internals.DispatchMode):
    """Sees a linear layer's operands after autocast."""

    weight: Tensor
    bias: Tensor | None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.linear.default:  # inference mode does not decompose it
            self.weight, self.bias = args[1], args[2] if len(args) == 3 else None
        elif operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.weight, self.bias = args[-1].t(), args[0] if len(args) == 3 else None
        return operation(*args, **kwargs or {})
