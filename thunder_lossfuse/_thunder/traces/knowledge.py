"""Walks a trace with the recognition table."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import NumberProxy, TensorProxy, pyval
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx

from thunder_lossfuse._core.tensors import are_dense
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.records import RULES, Kind, Known, Refusal, stands_between
from thunder_lossfuse._recognition.table import recognize
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.traces.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.registry import DERIVED, OPERATORS
from thunder_lossfuse._thunder.traces.sites import walk

# The prims that a program or our own passes leave at the top of a trace, by the names of torch's operations.
_PRIMS = {
    prims.shallow_copy: "contiguous",
    prims.stride_order: "contiguous",
    prims.convert_element_type: "to",
    prims.reshape: "reshape",
    prims.squeeze: "reshape",
    prims.transpose: "permute",
    prims.slice_prim: "__getitem__",
    prims.linear: "linear",
    prims.matmul: "matmul",
    prims.scatter: "scatter",
    prims.scatter_add: "scatter_add",
}
_FILL = "lossfuse_fill"


def with_harmless_rows(values: TensorProxy, is_left_out: TensorProxy) -> TensorProxy:
    """Fills the rows that a selection leaves out, and so stops their gradients. A loss may look behind it."""
    filled = ltorch.masked_fill(values, is_left_out, True if values.dtype is dtypes.bool8 else 1)
    get_tracectx().peek_scope()[-1].tags.add(_FILL)
    return filled


def _names_by_symbol() -> dict[Any, str]:
    """A symbol's own name will not do: a custom autograd function may have any, and another gradient."""
    names = {symbol: symbol.name for symbol in (*OPERATORS.values(), DERIVED)} | _PRIMS | internals.dtensor_symbols
    for name in RULES:
        functions: Any = (getattr(owner, name, None) for owner in (torch, torch.Tensor, F))
        names |= dict.fromkeys([getattr(ltorch, name, None), *map(internals.torch_to_thunder.get, functions)], name)
    return names


def _with_symbolic_bounds(known: Known, work: Sequence[BoundSymbol]) -> Known:
    """Takes those that Thunder has worked out for a slice."""
    slices = [inner.args for inner in work if inner.sym is prims.slice_prim]
    if not (known.step and known.before(Kind.SLICE, Kind.INDEX)) or known.step.bounds or len(slices) != 1:
        return known
    _, starts, ends, strides = slices[0]
    return replace(known, step=replace(known.step, bounds=(starts, ends))) if are_dense(strides) else known


class Knowledge(Dataflow):
    """The dataflow, and what the table knows of each tensor.

    It looks behind none that is named in `whole`, or whose operation has a `Refusal` as a tag.
    """

    def __init__(self, bsyms: Sequence[BoundSymbol], whole: Collection[str] = ()) -> None:
        self._names, self._whole, self._known = _names_by_symbol(), whole, dict[str, Known]()
        super().__init__(bsyms)

    def known(self, tensor: TensorProxy) -> Known:
        return self._known.get(tensor.name) or self._known.setdefault(tensor.name, Known(tensor))

    def replace(self, position: int, bsyms: Sequence[BoundSymbol]) -> None:
        super().replace(position, bsyms)
        for bsym in bsyms:
            given = {tensor.name for tensor in tensor_inputs(bsym)}
            results = [result for result in tensor_outputs(bsym) if result.name not in given]
            # An unused result has become None.
            places = {getattr(result, "name", None): place for place, result in enumerate(bsym.flat_outs)}
            for result in results if bsym.sym is not prims.unpack_trivial else ():
                found = self._recognize(bsym, result, places[result.name])
                if isinstance(found, Known) and result.name in self._whole:
                    found = Refusal(Logits(found, ()).obstacle)
                self._known[result.name] = found if isinstance(found, Known) else found.of(result)

    def _recognize(self, bsym: BoundSymbol, result: TensorProxy, place: int) -> Known | Refusal:
        if refusal := next((tag for tag in bsym.tags if isinstance(tag, Refusal)), None):
            return refusal
        is_fill = bsym.sym is ltorch.masked_fill and _FILL in bsym.tags
        name, args = _FILL if is_fill else self._names.get(bsym.sym), bsym.args
        if bsym.sym in internals.dtensor_symbols and bsym.subsymbols:
            args = bsym.subsymbols[0].args
        elif any(type(tensor) is not TensorProxy for tensor in (result, *tensor_inputs(bsym)[:1])):
            name = None
        if name is None:
            return stands_between(bsym.sym.name)
        is_single = len(bsym.flat_outs) == 1
        work = [inner for inner in walk(bsym) if not inner.subsymbols and tensor_outputs(inner)] if is_single else []
        if bsym.sym is prims.slice_prim:
            args = args[0], tuple(map(slice, *args[1:3], args[3] or [1] * result.ndim))
        elif bsym.sym in (prims.scatter, prims.scatter_add):  # their dimension comes last
            args = args[0], args[3], *args[1:3]
        elif [inner.sym for inner in work] == [prims.shallow_copy]:  # Thunder has found that it changes nothing
            name, args = "contiguous", work[0].args
        kwargs = {key: self._given(value) for key, value in bsym.kwargs.items() if value is not None}
        found = recognize(name, result, self._given(args), kwargs, place)
        return _with_symbolic_bounds(found, work) if isinstance(found, Known) else found

    def _given(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._given, value))
        if isinstance(value, NumberProxy) and not using_symbolic_values():
            return pyval(value)
        return self.known(value) if isinstance(value, TensorProxy) else value
