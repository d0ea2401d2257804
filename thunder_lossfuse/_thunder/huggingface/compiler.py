"""`thunderfx`, with remedies for the faults that Hugging Face models meet on a GPU."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
import torch.fx
from thunder.core import prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.core.transform_common import Transform
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject

from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends import eager_call
from thunder_lossfuse._thunder.repairs.attention import attention, order_of
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import PassTransform, in_place_of, recorded, with_operations
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import active_executors, registry
from thunder_lossfuse._thunder.traces.sites import walk

_REPLACED = ("sdpa", "nvfuser", "torch", "python")  # executors. Any other that takes the call is the user's choice
_TENSORS = ("query", "key", "value", "attn_mask")


def compiled(function: Callable[..., Any], **options: Any) -> ThunderFXCompiledObject:
    torch_options = internals.options_for_torch_compile(options)
    backend = _Compiler(**{name: value for name, value in options.items() if name not in torch_options})
    return ThunderFXCompiledObject(backend, torch.compile(function, backend=backend, **torch_options))


def _keep_full_precision(trace: TraceCtx) -> TraceCtx:
    """Thunder's later passes would apply the caller's autocast where the model turns it off, as for rotary angles."""
    operations = (inner for bsym in trace.bound_symbols for inner in walk(bsym))
    products = [inner.output for inner in operations if inner.sym in (prims.matmul, prims.linear)]
    for device_type in {result.device.type for result in products if torch_dtype(result) is torch.float32}:
        internals.end_autocast(device_type)  # its casts are in the trace by now
    return trace


class _Compiler(ThunderCompiler):
    """Gives Inductor's checkpoints eager's strides, which nvFuser need not keep and attention kernels rely on."""

    def __init__(self, transforms: Sequence[Transform] | None = None, **options: object) -> None:
        super().__init__(**options)
        self._transforms = (
            *(transforms or ()),
            PassTransform(with_attention_in_torch),
            PassTransform(_keep_full_precision),
        )

    def __call__(self, gm: torch.fx.GraphModule, sample_args: list[Any], **compile_options: object) -> Any:
        # A new list, since thunderfx appends a transform that is right for this graph only.
        self.thunder_options["transforms"] = list(self._transforms)
        split = super().__call__(gm, sample_args, **compile_options)
        for part in internals.parts_for_inductor(split):
            inputs = part.graph.find_nodes(op="placeholder")
            if any(chosen := [_is_contiguous_input_of_a_checkpoint(node) for node in inputs]):
                part.register_forward_pre_hook(partial(_made_contiguous, chosen))
        return split


def _is_contiguous_input_of_a_checkpoint(node: torch.fx.Node) -> bool:
    """A checkpoint never writes to its input, so a copy will do."""
    example = node.meta.get("example_value")
    only_checkpoints = all(user.target is torch.ops.higher_order.tag_activation_checkpoint for user in node.users)
    return only_checkpoints and isinstance(example, torch.Tensor) and example.is_contiguous()


def _made_contiguous(chosen: list[bool], module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arg.contiguous() if is_chosen else arg for arg, is_chosen in zip(args, chosen, strict=True))


def with_attention_in_torch(trace: TraceCtx) -> TraceCtx:
    """Thunder's `sdpa` executor copies a mask for each head, and takes a kernel that needs three times as long."""
    flow = Knowledge(trace.bound_symbols)
    chosen = [(at, bsym) for at, bsym in enumerate(trace.bound_symbols) if _suits_torch(bsym)]
    for position, bsym in chosen:
        read = [result for consumer in flow.consumers(bsym.output) for result in tensor_outputs(consumer)]
        order = order_of(flow.known(read[0])) if len(read) == 1 else None
        flow.replace(position, _in_torch(bsym, order, from_trace(trace)))
    return with_operations(trace, flow.operations(), "lossfuse attention") if chosen else trace


def _suits_torch(bsym: BoundSymbol) -> bool:
    if bsym.sym is not ltorch.scaled_dot_product_attention or using_symbolic_values():
        return False
    if ProxyTag.RECOMPUTE_IN_BACKWARD in bsym.output.tags:  # a second run would draw another dropout mask
        return False
    tensors = (*tensor_inputs(bsym), bsym.output)
    if any(type(tensor) is not TensorProxy for tensor in tensors):
        return False
    others = [
        executor
        for executor in active_executors()
        if executor.name not in _REPLACED and bsym.sym.id in executor.implmap
    ]
    return registry in active_executors() and not any(other.can_execute(bsym) for other in others)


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


def _attention(order: tuple[int, ...] | None, *tensors: torch.Tensor, **options: object) -> torch.Tensor:
    # nvFuser may store a tensor in another order than eager, for which torch has no fast kernel.
    operands: list[Any] = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    return attention(order, *operands, **options)
