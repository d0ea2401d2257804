"""Makes a trace's results ordinary tensors. Autograd forbids writes to a view that a function returns."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_flatten, tree_map
from thunder.core.trace import TraceCtx, TraceTag, from_trace
from torch import Tensor

from thunder_lossfuse import _torch_internals
from thunder_lossfuse._patterns.edits import recorded, with_operations
from thunder_lossfuse._registry import opaque


def _unviewed(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A view of a tensor that the caller also holds stays one, so that autograd still refuses a write to it."""
    bases = [*map(_torch_internals.viewed, results)]
    if all(map(operator.is_, results, bases)):
        return list(results)
    holders = Counter(map(id, (*bases, *map(_torch_internals.viewed, inputs))))
    pairs = zip(results, bases, strict=True)
    return [result if result is base or holders[id(base)] > 1 else result.detach() for result, base in pairs]


_unview = opaque("lossfuse_ordinary", lambda results, _: [TensorProxy(like=each) for each in results], _unviewed)


def with_ordinary_results(trace: TraceCtx) -> TraceCtx:
    """Of a final trace."""
    if TraceTag.BACKWARD in trace.tags:
        return trace
    *body, last = trace.bound_symbols
    returned, *saved = last.args
    inputs = _tensors(returned["flat_args"])
    results = {name: each for name, each in _tensors(returned["output"]).items() if name not in inputs}
    if not results:
        return trace
    with recorded(trace := from_trace(trace)) as added:
        swaps = dict(zip(results, _unview([*results.values()], [*inputs.values()]), strict=True))
    swapped = tree_map(lambda each: swaps.get(each.name, each) if type(each) is TensorProxy else each, returned)
    return with_operations(trace, [*body, *added, last.from_bsym(args=(swapped, *saved))], "lossfuse results")


def _tensors(values: Any) -> dict[str, TensorProxy]:
    return {each.name: each for each in tree_flatten(values)[0] if type(each) is TensorProxy}
