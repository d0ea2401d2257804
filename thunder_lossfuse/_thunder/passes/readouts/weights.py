"""Works out a readout's grad_outputs in the forward pass, so that it can prepare its gradient.

That is possible if its values reach the trace's results only through one scalar, which is a weighted sum of them and
of their squares. The weights come from walking back from that scalar through the program's own arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import thunder.torch as ltorch
from thunder import clang
from thunder.core import prims
from thunder.core.proxies import TensorProxy, pyval, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.query import Readout
from thunder_lossfuse._core.tensors import are_static, cast, inverse, padded, permute, sum_over
from thunder_lossfuse._thunder.operators import linear_readout, readout, tie
from thunder_lossfuse._thunder.traces.dataflow import Dataflow, Gradients, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import in_order, recorded
from thunder_lossfuse._thunder.traces.primitives import filled, per_row
from thunder_lossfuse._thunder.traces.sites import walk

# Only these are opened. A custom autograd function may consist of the same prims, and yet have another gradient.
_OPENED = {
    getattr(ltorch, name)
    for name in (
        *("to", "torch_type", "type_as", "contiguous", "getitem"),
        *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "transpose", "permute", "movedim", "t"),
        *("add", "sub", "neg", "mul", "true_divide", "div", "pow", "square"),
        *("sum", "mean", "where", "masked_fill", "unsqueeze", "expand"),
        *("stack", "cat"),
    )
}
_COPIES = (prims.shallow_copy, prims.convert_element_type, prims.stride_order, tie)
_MOVES = (*_COPIES, prims.reshape, prims.squeeze, prims.transpose, prims.slice_prim, prims.broadcast_in_dim)


@dataclass(frozen=True)
class _Tail:
    """The prims from a readout's values to a scalar."""

    total: TensorProxy
    prims: list[BoundSymbol]
    carriers: set[str]  # the tensors through which the gradient flows
    constants: dict[str, BoundSymbol]  # the makers of the other tensors inside opened operations


def with_known_weights(trace: TraceCtx) -> list[BoundSymbol]:
    bsyms = trace.bound_symbols
    for handle in [bsym.output[-1] for bsym in bsyms if bsym.sym in (readout, linear_readout)]:
        flow = Dataflow(bsyms)
        operator = flow.producer(handle)
        assert operator is not None
        if tail := _find_tail(operator, bsyms, flow, Gradients(bsyms, trace.args)):
            bsyms = in_order(_with_weights(operator, tail, bsyms, from_trace(trace)), bsyms) or bsyms
    return bsyms


def _find_tail(
    operator: BoundSymbol, bsyms: Sequence[BoundSymbol], flow: Dataflow, gradients: Gradients
) -> _Tail | None:
    """Finds the longest tail, since the grad_output of a later scalar is more often 1."""
    start, pairs = flow.position(operator.output[-1]), zip(operator.output, operator.args[-1].statistics, strict=False)
    frontier = {value.name: value for value, statistic in pairs if statistic.has_grad}
    carriers = set(frontier)
    # Each element of an unmixed tensor is one of the values that can have a slope.
    narrow = zip(operator.output, operator.args[-1].statistics, strict=False)
    unmixed = carriers & {value.name for value, statistic in narrow if not statistic.width}
    dependent = {result.name for result in tensor_outputs(operator)}
    linear: list[BoundSymbol] = []
    constants: dict[str, BoundSymbol] = {}
    passed, found = set(), None
    for bsym in bsyms[start + 1 :]:
        if not any(arg.name in dependent for arg in bsym.flat_proxy_args):
            continue
        if not gradients.flows_through(bsym) or not any(tensor.name in carriers for tensor in tensor_inputs(bsym)):
            dependent.update(result.name for result in bsym.flat_proxy_outs)
            continue
        touched = (*tensor_inputs(bsym), *tensor_outputs(bsym))
        if any(not are_static(*tensor.shape) for tensor in touched):
            break
        if not bsym.sym.is_prim and bsym.sym not in _OPENED:
            break
        for prim in (inner for inner in walk(bsym) if inner.sym.is_prim and tensor_outputs(inner)):
            names, result = {arg.name for arg in prim.flat_proxy_args}, tensor_outputs(prim)[0].name
            if names & carriers:
                if not _is_linear(prim, carriers, unmixed, dependent):
                    return found
                linear.append(prim)
                carriers.add(result)
                unmixed.update([result] if prim.sym in _MOVES and names & unmixed else [])
            elif prim is not bsym:
                constants[result] = prim
            dependent.update([result] if names & dependent else [])
        passed.add(id(bsym))
        frontier |= {result.name: result for result in tensor_outputs(bsym)}
        frontier = {
            name: result
            for name, result in frontier.items()
            if any(id(later) not in passed and gradients.flows_through(later) for later in flow.consumers(result))
        }
        if len(frontier) == 1 and not (total := next(iter(frontier.values()))).ndim:
            found = _Tail(total, list(linear), set(carriers), dict(constants))
    return found


def _is_linear(prim: BoundSymbol, carriers: set[str], unmixed: set[str], dependent: set[str]) -> bool:
    """Whether it is linear with coefficients that do not wait for the readout, or squares one of its values."""
    names = [getattr(arg, "name", None) for arg in prim.args]
    if prim.sym is prims.slice_prim:
        return all(stride == 1 for stride in prim.args[3] or ())
    if prim.sym in (*_MOVES, prims.add, prims.sub, prims.neg, prims.sum, prims.cat):
        return prim.sym is not tie or names[1] not in carriers
    if prim.sym is prims.pow:
        return names[0] in unmixed and not isinstance(prim.args[1], TensorProxy) and pyval(prim.args[1]) == 2
    if prim.sym is prims.mul:
        return names[0] in unmixed if names[0] == names[1] else not {*names} <= dependent
    if prim.sym is prims.div:
        return names[1] not in dependent
    return prim.sym is prims.where and names[0] not in dependent


class _Transposer:
    """The gradient of each carrier is weight + slope·carrier. They are keyed by its name and that power."""

    def __init__(self, tail: _Tail, dtype: object) -> None:
        self._tail, self._dtype = tail, dtype
        self.found: dict[tuple[str, int], TensorProxy] = {(tail.total.name, 0): filled((), 1.0, tail.total, dtype)}
        for prim in reversed(tail.prims):
            for power in (0, 1):
                if (gradient := self.found.get((prim.output.name, power))) is not None:
                    self._pass_back(prim, power, gradient)

    def _pass_back(self, prim: BoundSymbol, power: int, gradient: TensorProxy) -> None:
        if prim.sym is prims.cat:
            return self._pass_to_parts(prim.args[0], prim.args[1], power, gradient)
        places = [at for at, arg in enumerate(prim.args) if getattr(arg, "name", None) in self._tail.carriers]
        if prim.sym is prims.pow or (prim.sym is prims.mul and len(places) == 2):
            self._add(prim.args[0], 1, gradient * 2.0)
            return
        for place in places:
            self._add(prim.args[place], power, self._transposed(prim, place, gradient))

    def _pass_to_parts(self, parts: Sequence[TensorProxy], dim: int, power: int, gradient: TensorProxy) -> None:
        start = 0
        for part in parts:
            if part.name in self._tail.carriers:
                self._add(part, power, clang.slice_in_dim(gradient, start, start + part.shape[dim], dim=dim))
            start += part.shape[dim]

    def _add(self, carrier: TensorProxy, power: int, gradient: TensorProxy) -> None:
        earlier = self.found.get((carrier.name, power))
        self.found[carrier.name, power] = gradient if earlier is None else earlier + gradient

    def _transposed(self, prim: BoundSymbol, place: int, gradient: TensorProxy) -> TensorProxy:
        symbol, shape, settings = prim.sym, prim.args[place].shape, prim.args[1:]
        if symbol is prims.neg or (symbol is prims.sub and place):
            return -gradient
        if symbol in (prims.mul, prims.div):
            factor = self._constant(prim.args[1 - place])
            factor = cast(factor, self._dtype) if isinstance(factor, TensorProxy) else factor
            return gradient * factor if symbol is prims.mul else gradient / factor
        if symbol is prims.where:
            return clang.where(self._constant(prim.args[0]), *((gradient, 0.0) if place == 1 else (0.0, gradient)))
        if symbol is prims.sum:
            return per_row(gradient, shape, tuple(settings[0]))
        if symbol is prims.broadcast_in_dim:
            kept = [dim for dim, size in zip(settings[1], shape, strict=True) if size == gradient.shape[dim]]
            gradient = sum_over(gradient, tuple(dim for dim in range(gradient.ndim) if dim not in kept))
        if symbol is prims.transpose:
            return permute(gradient, inverse([dim % len(shape) for dim in settings[0]]))
        if symbol is prims.slice_prim:
            return padded(gradient, shape, (settings[0], settings[1]))
        return clang.reshape(gradient, shape)

    def _constant(self, value: object) -> Any:
        """Traces a constant again if it was made inside another operation."""
        maker = self._tail.constants.get(value.name) if isinstance(value, TensorProxy) else None
        if maker is None:
            return value
        args, kwargs = tree_map(self._constant, (maker.args, maker.kwargs))
        return maker.sym(*args, **kwargs)


def _with_weights(
    operator: BoundSymbol, tail: _Tail, bsyms: Sequence[BoundSymbol], scratch: TraceCtx
) -> list[BoundSymbol]:
    *operands, options = operator.args
    with recorded(scratch, like=operator, in_prims=True) as traced:
        found = _Transposer(tail, options.dtype).found
        tied = tie(tail.total, operator.output[-1])
    keys = [(value.name, power) for value in operator.output[:-1] for power in (0, 1) if (value.name, power) in found]

    def place(value: TensorProxy, power: int) -> int | None:
        return keys.index((value.name, power)) if (value.name, power) in keys else None

    pairs = zip(options.statistics, operator.output, strict=False)
    statistics = tuple(replace(statistic, weight=place(value, 0), slope=place(value, 1)) for statistic, value in pairs)
    query = replace(options, statistics=statistics, is_summed=bool(keys))
    _, *operands = Readout(query, *operands)._replace(weights=tuple(found[key] for key in keys))
    *weighing, tying = traced
    swapped = partial(BoundSymbol.from_bsym_swap_proxies, swap_map={variableify(tail.total): tied})
    result: list[BoundSymbol] = []
    for bsym in bsyms:
        if bsym is operator:
            result += [*weighing, operator.from_bsym(args=(*operands, query))]
        elif any(tensor.name == tail.total.name for tensor in tensor_inputs(bsym)):
            result.append(swapped(bsym))
        else:
            result += [bsym, tying] if any(made.name == tail.total.name for made in tensor_outputs(bsym)) else [bsym]
    return result
