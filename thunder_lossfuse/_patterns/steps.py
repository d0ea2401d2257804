"""Recognises the one-input operations that a loss can look through."""

import enum
from dataclasses import dataclass

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _internals
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._sites import walk


class Kind(enum.Enum):
    SAME = "same"  # the same values in the same shape
    UPCAST = "upcast"
    RESHAPE = "view"
    PERMUTE = "transpose"
    SLICE = "slice"
    SCALE = "scale"
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log_softmax"


@dataclass(frozen=True)
class Step:
    kind: Kind
    source: TensorProxy
    result: TensorProxy
    bsym: BoundSymbol  # the prim that does the work, where there is one


DETACH = frozenset(_internals.torch_to_thunder[function] for function in (torch.detach, torch.Tensor.detach))

# Only these are opened. A custom autograd function may consist of the same prims, and yet have another gradient.
_TRANSPARENT = frozenset(
    getattr(ltorch, name)
    for name in (
        *("to", "type_as", "contiguous", "getitem", "mul", "true_divide", "div"),
        *("view", "view_as", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "t"),
    )
)
_ARITHMETIC = frozenset((prims.add, prims.sub, prims.mul, prims.div, prims.neg, prims.tanh, prims.where))
_KINDS = {
    prims.shallow_copy: Kind.SAME,
    prims.stride_order: Kind.SAME,
    prims.convert_element_type: Kind.UPCAST,
    prims.reshape: Kind.RESHAPE,
    prims.transpose: Kind.PERMUTE,
    prims.slice_prim: Kind.SLICE,
    prims.mul: Kind.SCALE,
    prims.div: Kind.SCALE,
    softmax.softmax: Kind.SOFTMAX,
    softmax.log_softmax: Kind.LOG_SOFTMAX,
}


def is_detached(tensor: TensorProxy) -> bool:
    return ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags


def is_computed(tensor: TensorProxy, flow: Dataflow) -> bool:
    """Whether it comes from arithmetic that nvFuser will do inside the loss's kernel, such as a temperature."""
    producer = flow.producer(tensor)
    return producer is not None and any(inner.sym in _ARITHMETIC for inner in walk(producer))


def step_before(tensor: TensorProxy, flow: Dataflow) -> Step | None:
    """The step that made `tensor`, if its source may still be read in the tensor's place."""
    bsym = flow.producer(tensor)
    step = None if bsym is None else _as_step(bsym, tensor)
    if step is None or type(step.source) is not TensorProxy:
        return None
    made_at = flow.position(tensor)
    if flow.is_overwritten_after(step.source, made_at) or flow.is_overwritten_after(tensor, made_at):
        return None
    return step


def _as_step(bsym: BoundSymbol, result: TensorProxy) -> Step | None:
    if bsym.sym in DETACH:
        return Step(Kind.SAME, tensor_inputs(bsym)[0], result, bsym)
    if bsym.sym not in _TRANSPARENT and bsym.sym not in _KINDS:
        return None
    leaves = [inner for inner in walk(bsym) if inner.sym.is_prim and any(map(_is_tensor, inner.flat_outs))]
    working = [leaf for leaf in leaves if leaf.sym is not prims.shallow_copy] or leaves[:1]
    if len(working) != 1 or working[0].sym not in _KINDS or len(tensor_inputs(working[0])) != 1:
        return None
    kind, source = _KINDS[working[0].sym], tensor_inputs(bsym)[0]
    if kind is Kind.UPCAST and source.dtype == result.dtype:
        kind = Kind.SAME
    elif kind is Kind.UPCAST and not _widens(source.dtype, result.dtype):
        return None
    return Step(kind, source, result, working[0])


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorProxy)


def _widens(source: dtypes.dtype, result: dtypes.dtype) -> bool:
    return dtypes.is_float_dtype(source) and dtypes.is_float_dtype(result) and 1 < source.bytes < result.bytes
