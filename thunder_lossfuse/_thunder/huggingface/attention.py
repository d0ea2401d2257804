"""Leaves attention to torch, which chooses among its kernels as in eager.

With a mask, Thunder's `sdpa` executor copies that for each head and takes a kernel that needs three times as long.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends import eager_call
from thunder_lossfuse._thunder.repairs.attention import attention, order_of
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import in_place_of, recorded, with_operations
from thunder_lossfuse._thunder.traces.environment import active_executors
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import registry

_REPLACED = ("sdpa", "nvfuser", "torch", "python")  # executors. Any other that takes the call is the user's choice
_TENSORS = ("query", "key", "value", "attn_mask")


def with_attention_in_torch(trace: TraceCtx) -> TraceCtx:
    flow = Knowledge(trace.bound_symbols)
    chosen = [(at, bsym) for at, bsym in enumerate(trace.bound_symbols) if _suits_torch(bsym)]
    for position, bsym in chosen:
        read = [each for consumer in flow.consumers(bsym.output) for each in tensor_outputs(consumer)]
        order = order_of(flow.known(read[0])) if len(read) == 1 else None
        flow.replace(position, _in_torch(bsym, order, from_trace(trace)))
    return with_operations(trace, flow.operations(), "lossfuse attention") if chosen else trace


def _suits_torch(bsym: BoundSymbol) -> bool:
    if bsym.sym is not ltorch.scaled_dot_product_attention or using_symbolic_values():
        return False
    if ProxyTag.RECOMPUTE_IN_BACKWARD in bsym.output.tags:  # a second run would draw another dropout mask
        return False
    tensors = (*tensor_inputs(bsym), bsym.output)
    if any(type(each) is not TensorProxy for each in tensors):
        return False
    others = [each for each in active_executors() if each.name not in _REPLACED and bsym.sym.id in each.implmap]
    return registry in active_executors() and not any(each.can_execute(bsym) for each in others)


def _in_torch(bsym: BoundSymbol, order: tuple[int, ...] | None, scratch: TraceCtx) -> Sequence[BoundSymbol]:
    named = inspect.signature(bsym.sym.meta).bind(*bsym.args, **bsym.kwargs).arguments
    tensors = [tensor for name in _TENSORS if (tensor := named.pop(name, None)) is not None]
    # The trace has cast the other operands already, and autocast adds the mask's cast.
    autocast = internals.autocast_dtype(bsym.output.device.type)
    autocast = autocast if autocast is torch_dtype(bsym.output) else None
    is_random = bool(named.get("dropout_p"))
    call = eager_call.EagerCall(partial(_attention, order, **named), autocast, is_random=is_random, like=bsym.output)
    with recorded(scratch) as traced:
        result = eager_call.trace(call, tensors)
    return in_place_of(bsym, traced, [(result, bsym.output)])


def _attention(order: tuple[int, ...] | None, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    # nvFuser may store a tensor in another order than eager, for which torch has no fast kernel.
    operands: list[Any] = [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]
    return attention(order, *operands, **options)
