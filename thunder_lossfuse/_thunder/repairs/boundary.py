"""What the caller sees of shared memory: changed inputs, and results that are views of an input or of each other.

Autograd knows a trace only as one function. So both are left to the epilogue, where torch sees them as in eager.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_flatten, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag, from_trace, tracectx
from torch import Tensor

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.repairs.writes import TensorValues, UnsupportedWriteError
from thunder_lossfuse._thunder.traces.edits import recorded, with_operations
from thunder_lossfuse._thunder.traces.primitives import detached
from thunder_lossfuse._thunder.traces.registry import opaque, registry


def _overwrite(target: Tensor, value: Tensor, with_gradient: bool) -> None:
    with torch.set_grad_enabled(with_gradient):
        target.copy_(value)


def _viewed_by(base: Tensor, steps: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    return reduce(lambda tensor, step: step(tensor), steps, base)


_store = registry.register_operator("lossfuse_store", meta=lambda *_: None, fn=_overwrite)
_view = registry.register_operator("lossfuse_view", meta=lambda base, _: TensorProxy(like=base), fn=_viewed_by)


class Boundary:
    """Collects what the prologue and the computation give the epilogue, and what that does with it."""

    def __init__(self, memory: TensorValues, computation: TraceCtx, epilogue: TraceCtx) -> None:
        self._memory, self._epilogue = memory, epilogue
        self._places = {arg.name: place for place, arg in enumerate(computation.args)}
        self._earlier = len(epilogue.args) - len(computation.output)  # arguments that come from the prologue
        self._results = list(zip(computation.output, epilogue.args[self._earlier :], strict=True))
        # Each with the epilogue's argument for it.
        self._inputs: list[tuple[int, TensorProxy]] = []
        self._outputs: list[tuple[Any, Any]] = []
        self._operations: list[BoundSymbol] = []

    @property
    def outputs(self) -> tuple[Any, ...]:
        return tuple(value for value, _ in self._outputs)

    def store(self, target: TensorProxy, with_gradient: bool) -> None:
        """Overwrites an input with its last value."""
        value = self._memory.read(target)
        given = self._output(value if with_gradient else detached(value))
        self._operations.append(_store.bind(self._input(target), given, with_gradient, output=None))

    def give_results(self, writes: dict[str, BoundSymbol], untrained: Sequence[bool]) -> None:
        """`writes` has one for each input that is stored. The results marked `untrained` must not need a gradient."""
        by_root = defaultdict(list)
        for (result, argument), is_untrained in zip(self._results, untrained, strict=True):
            if type(result) is TensorProxy:
                tensor = self._memory.tensor(result)
                by_root[self._memory.views.root(tensor).name].append((tensor, argument, is_untrained))
            else:
                self._outputs.append((result, argument))
        for root, group in by_root.items():
            self._give_sharing(group, root in self._places, writes.get(root))

    def _give_sharing(self, group: list[tuple[Any, Any, bool]], of_input: bool, write: BoundSymbol | None) -> None:
        """For results that view one tensor, the computation returns only their nearest common base."""
        chains = [self._memory.views.chain(tensor) for tensor, *_ in group]
        shared = list(takewhile(lambda views: len({*map(id, views)}) == 1, zip(*chains, strict=False)))
        chains = chains if of_input else [chain[len(shared) :] for chain in chains]
        unknown = next((view for chain in chains for view in chain if view.in_torch is None), None)
        if unknown and write:
            raise UnsupportedWriteError(write, f"a view of its target, by {unknown.bsym.sym.name}, is returned")
        if unknown or (len(group) == 1 and not of_input):
            for tensor, argument, is_untrained in group:
                if is_untrained and dtypes.is_inexact_dtype(tensor.dtype):
                    self._operations.append(_view.bind(self._last(tensor), [Tensor.detach], output=argument))
                else:
                    self._outputs.append((self._memory.read(tensor), argument))
            return
        base = chains[0][0].base if chains[0] else group[0][0]
        given = self._input(base) if of_input else self._last(base)
        if not of_input and all(is_untrained for *_, is_untrained in group):
            self._operations.append(_view.bind(given, [Tensor.detach], output=(given := self._argument(given))))
        for (_, argument, _), chain in zip(group, chains, strict=True):
            self._operations.append(_view.bind(given, [view.in_torch for view in chain], output=argument))

    def prologue(self, old: TraceCtx) -> TraceCtx:
        *before, last = old.bound_symbols
        inputs, epilogue_args = last.args[0]
        returned = inputs, (*epilogue_args, *(inputs[place] for place, _ in self._inputs))
        return with_operations(old, [*before, last.from_bsym(args=(returned,))], "lossfuse inputs of the epilogue")

    def epilogue(self) -> TraceCtx:
        old = self._epilogue
        body = [bsym for bsym in old.bound_symbols if bsym.sym is not prims.unpack_trivial]
        trace = with_operations(old, [*self._operations, *body], "lossfuse writes and views")
        new = [argument for _, argument in (*self._inputs, *self._outputs)]
        internals.set_arguments(trace, "epilogue", [*old.args[: self._earlier], *new])
        return trace

    def _input(self, tensor: TensorProxy) -> TensorProxy:
        self._inputs.append((self._places[tensor.name], self._argument(tensor)))
        return self._inputs[-1][1]

    def _last(self, tensor: TensorProxy) -> TensorProxy:
        return self._output(self._memory.read(tensor))

    def _output(self, value: TensorProxy) -> TensorProxy:
        self._outputs.append((value, self._argument(value)))
        return self._outputs[-1][1]

    def _argument(self, like: TensorProxy) -> TensorProxy:
        with tracectx(self._epilogue):
            return TensorProxy(like=like, prefix="lossfuse_t")


def _unviewed(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A view of a tensor that the caller also holds stays one, so that autograd still refuses a write to it."""
    bases = [*map(torch_internals.viewed, results)]
    if all(map(operator.is_, results, bases)):
        return list(results)
    holders = Counter(map(id, (*bases, *map(torch_internals.viewed, inputs))))
    pairs = zip(results, bases, strict=True)
    return [result if result is base or holders[id(base)] > 1 else result.detach() for result, base in pairs]


_unview = opaque("lossfuse_ordinary", lambda results, _: [TensorProxy(like=result) for result in results], _unviewed)


def with_ordinary_results(trace: TraceCtx) -> TraceCtx:
    """Detaches a final trace's results from the temporaries that they view, as autograd forbids writes to a view."""
    if TraceTag.BACKWARD in trace.tags:
        return trace
    *body, last = trace.bound_symbols
    returned, *saved = last.args
    inputs = _tensors(returned["flat_args"])
    results = {name: tensor for name, tensor in _tensors(returned["output"]).items() if name not in inputs}
    if not results:
        return trace
    with recorded(trace := from_trace(trace)) as added:
        swaps = dict(zip(results, _unview([*results.values()], [*inputs.values()]), strict=True))
    swapped = tree_map(
        lambda tensor: swaps.get(tensor.name, tensor) if type(tensor) is TensorProxy else tensor, returned
    )
    return with_operations(trace, [*body, *added, last.from_bsym(args=(swapped, *saved))], "lossfuse results")


def _tensors(values: object) -> dict[str, TensorProxy]:
    return {tensor.name: tensor for tensor in tree_flatten(values)[0] if type(tensor) is TensorProxy}
