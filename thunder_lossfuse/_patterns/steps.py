"""Recognises the one-input operations that a loss can look through."""

import enum
from dataclasses import dataclass, replace

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import NumberProxy, ProxyTag, TensorProxy, pyval
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _internals
from thunder_lossfuse._backends.padding import Bounds
from thunder_lossfuse._core.tensors import are_static
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._sites import walk
from thunder_lossfuse._tasks import Scaling, is_moderate


class Kind(enum.Enum):
    SAME = "same"  # the same values in the same shape
    UPCAST = "upcast"
    DOWNCAST = "downcast"
    RESHAPE = "view"
    PERMUTE = "transpose"
    SLICE = "slice"
    SCALE = "scale"
    TANH = "soft cap"
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log_softmax"


VIEWS = (Kind.SAME, Kind.RESHAPE, Kind.PERMUTE, Kind.SLICE)


@dataclass(frozen=True)
class Step:
    kind: Kind
    source: TensorProxy
    result: TensorProxy
    bsym: BoundSymbol  # the prim that does the work, where there is one
    factor: float | None = None  # of a scale, if it is a known, ordinary number

    @property
    def bounds(self) -> Bounds | None:
        """Of a slice, unless it skips elements or has a symbolic size."""
        _, starts, ends, strides = self.bsym.args
        is_plain = are_static(*self.source.shape, *starts, *ends) and all(stride == 1 for stride in strides or ())
        return (starts, ends) if is_plain else None


DETACH = frozenset(_internals.torch_to_thunder[function] for function in (torch.detach, torch.Tensor.detach))

# Only these are opened. A custom autograd function may consist of the same prims, and yet have another gradient.
TRANSPARENT = frozenset(
    getattr(ltorch, name)
    for name in (
        *("to", "torch_type", "type_as", "contiguous", "getitem"),
        *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "transpose", "permute", "movedim", "t"),
    )
)
ARITHMETIC = frozenset((prims.add, prims.sub, prims.mul, prims.div, prims.neg, prims.tanh, prims.where))
_KINDS = {
    prims.shallow_copy: Kind.SAME,
    prims.stride_order: Kind.SAME,
    prims.convert_element_type: Kind.UPCAST,
    # Thunder does not decompose these.
    **{
        _internals.torch_to_thunder[getattr(torch.Tensor, name)]: Kind.UPCAST for name in ("double", "half", "bfloat16")
    },
    prims.reshape: Kind.RESHAPE,
    prims.squeeze: Kind.RESHAPE,
    prims.transpose: Kind.PERMUTE,
    prims.slice_prim: Kind.SLICE,
    softmax.softmax: Kind.SOFTMAX,
    softmax.log_softmax: Kind.LOG_SOFTMAX,
}


def is_detached(tensor: TensorProxy) -> bool:
    return ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags


def is_computed(tensor: TensorProxy, flow: Dataflow) -> bool:
    """Whether it comes from arithmetic that nvFuser will do inside the loss's kernel, such as a bias or a mask."""
    producer = flow.producer(tensor)
    return producer is not None and any(inner.sym in ARITHMETIC for inner in walk(producer))


def step_before(tensor: TensorProxy, flow: Dataflow) -> Step | None:
    """The step that made `tensor`."""
    bsym = flow.producer(tensor)
    step = None if bsym is None else _as_step(bsym, tensor)
    return step if step and type(step.source) is TensorProxy else None


def steps_before(tensor: TensorProxy, flow: Dataflow) -> list[Step]:
    """As `step_before`, last first. An integer index is two steps."""
    if step := step_before(tensor, flow):
        return [step]
    producer = flow.producer(tensor)
    if producer is None or producer.sym is not ltorch.getitem:
        return []
    work = [inner for inner in producer.subsymbols if tensor_outputs(inner)]
    if [inner.sym for inner in work] != [prims.slice_prim, prims.squeeze]:
        return []
    source, (sliced, squeezed) = producer.args[0], work
    return [Step(Kind.RESHAPE, sliced.output, tensor, squeezed), Step(Kind.SLICE, source, sliced.output, sliced)]


def with_step(scaling: Scaling, step: Step) -> Scaling | None:
    """The scaling that also does this scale or tanh first, if there is one."""
    if step.kind is Kind.TANH and scaling.cap is None:
        return Scaling(cap=scaling.scale)
    if step.factor is not None and is_moderate(scaling.scale * step.factor):
        return replace(scaling, scale=scaling.scale * step.factor)
    return None


def _as_step(bsym: BoundSymbol, result: TensorProxy) -> Step | None:
    if bsym.sym in DETACH:
        return Step(Kind.SAME, tensor_inputs(bsym)[0], result, bsym)
    if bsym.sym in (ltorch.mul, ltorch.true_divide, ltorch.div, ltorch.tanh):
        return _as_pointwise_step(bsym, result)
    if bsym.sym not in TRANSPARENT and bsym.sym not in _KINDS:
        return None
    leaves = [inner for inner in walk(bsym) if inner.sym.is_prim and any(map(_is_tensor, inner.flat_outs))]
    working = [leaf for leaf in leaves if leaf.sym is not prims.shallow_copy] or leaves[:1]
    if len(working) != 1 or working[0].sym not in _KINDS or len(tensor_inputs(working[0])) != 1:
        return None
    kind, source = _KINDS[working[0].sym], tensor_inputs(bsym)[0]
    if kind is Kind.UPCAST and source.dtype == result.dtype:
        kind = Kind.SAME
    elif kind is Kind.UPCAST:
        if not all(dtypes.is_float_dtype(each.dtype) and each.dtype.bytes > 1 for each in (source, result)):
            return None
        kind = Kind.UPCAST if source.dtype.bytes < result.dtype.bytes else Kind.DOWNCAST
    return Step(kind, source, result, working[0])


def _as_pointwise_step(bsym: BoundSymbol, result: TensorProxy) -> Step | None:
    source, *others = tensor_inputs(bsym)
    if others or any(value is not None for value in bsym.kwargs.values()) or source.dtype != result.dtype:
        return None
    if not dtypes.is_float_dtype(source.dtype):
        return None
    if bsym.sym is ltorch.tanh:
        return Step(Kind.TANH, source, result, bsym)
    divides = bsym.sym is not ltorch.mul
    if len(bsym.args) != 2 or (divides and bsym.args[0] is not source):
        return None
    number = bsym.args[1] if bsym.args[0] is source else bsym.args[0]
    if isinstance(number, NumberProxy):
        number = None if using_symbolic_values() else pyval(number)
    if not isinstance(number, (int, float)) or not is_moderate(number):
        return Step(Kind.SCALE, source, result, bsym)
    return Step(Kind.SCALE, source, result, bsym, 1 / number if divides else float(number))


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorProxy)
