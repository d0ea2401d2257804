"""Calls around a head that Thunder would trace otherwise than eager runs them."""

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.capture import checkers
from thunder_lossfuse._thunder.capture.dispatch import lookaside


def _linear_cross_entropy(
    input: TensorProxy,
    linear_weight: TensorProxy,
    target: TensorProxy,
    *,
    linear_bias: TensorProxy | None = None,
    ignore_index: int | None = None,
    options: object = None,  # of torch's own chunks
    **named: Any,
) -> TensorProxy:
    named = {name: internals.pinned(value) for name, value in named.items()}
    given = named | {"linear_bias": linear_bias, "ignore_index": internals.pinned(ignore_index)}
    autocast, operands = internals.autocast_dtype(input.device.type), [input, linear_weight, linear_bias]
    if autocast is None:  # for eager's errors
        checkers.result_dtype(F.linear_cross_entropy, (input, linear_weight, target), given)
    if linear_weight.ndim > 2:  # each class has logits at several positions
        operands[1:] = linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten()
    logits = ltorch.linear(*operands)
    logits = logits.unflatten(-1, linear_weight.shape[:-1]) if linear_weight.ndim > 2 else logits
    return lookaside(
        F.cross_entropy, logits, target, ignore_index=-100 if ignore_index is None else ignore_index, **named
    )


class TopK(tuple[TensorProxy, TensorProxy]):
    """A traced function can return no named tuple. Thunder rebuilds a result by its class, which gives a plain one."""

    def __new__(cls, pair: Any) -> Any:
        return tuple(pair)

    @property
    def values(self) -> TensorProxy:
        return self[0]

    @property
    def indices(self) -> TensorProxy:
        return self[1]


def _top_k(input: TensorProxy, *args: Any, **kwargs: Any) -> Any:
    """Thunder's result has no `values` or `indices`."""
    return tuple.__new__(
        TopK, ltorch.topk(input, *internals.pinned(args), **{k: internals.pinned(v) for k, v in kwargs.items()})
    )


LOOKASIDES: dict[Callable[..., Any], Callable[..., Any]] = dict.fromkeys((torch.topk, ltorch.topk), _top_k)
if hasattr(F, "linear_cross_entropy"):
    LOOKASIDES[F.linear_cross_entropy] = _linear_cross_entropy
