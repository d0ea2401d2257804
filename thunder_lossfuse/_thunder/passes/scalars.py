"""Broadcasts a scalar explicitly.

Thunder passes a CPU tensor without dimensions to arithmetic as it would a number, and then hands it the gradient of the
whole result, unreduced.
"""

from collections.abc import Iterator

from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs
from thunder_lossfuse._thunder.traces.edits import recorded, with_operations
from thunder_lossfuse._thunder.traces.gradient_flow import Gradients
from thunder_lossfuse._thunder.traces.sites import walk

_POINTWISE = frozenset(
    getattr(prims, name)
    for name in (
        *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "where", "lerp"),
        *("atan2", "fmod", "remainder", "nextafter", "zeta"),
    )
)


def with_scalars_broadcast(trace: TraceCtx) -> TraceCtx:
    gradients = Gradients([inner for bsym in trace.bound_symbols for inner in walk(bsym)], trace.args)

    def mended(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        if bsym.sym in _POINTWISE and type(bsym.output) is TensorProxy:
            scalars = [each for each in tensor_inputs(bsym) if _stands_for_a_number(each, bsym.output)]
            # Moving one to a GPU costs a copy, which only a gradient is worth.
            scalars = [each for each in scalars if each.device == bsym.output.device or gradients.is_trained(each)]
            with recorded(trace) as before:
                spread = {variableify(each): _spread(each, bsym) for each in scalars}
            yield from before
            yield bsym.from_bsym_swap_proxies(spread)
        elif bsym.subsymbols and bsym.sym.executor is None:  # a custom autograd function reduces its gradients itself
            yield bsym.from_bsym(subsymbols=[new for inner in bsym.subsymbols for new in mended(inner)])
        else:
            yield bsym

    return with_operations(trace, [new for bsym in trace.bound_symbols for new in mended(bsym)], "lossfuse scalars")


def _stands_for_a_number(operand: TensorProxy, result: TensorProxy) -> bool:
    is_unlike = bool(result.ndim) or operand.device != result.device
    return not operand.ndim and is_unlike and dtypes.is_inexact_dtype(operand.dtype)


def _spread(scalar: TensorProxy, bsym: BoundSymbol) -> TensorProxy:
    """Broadcasts it like the largest operand. The result's symbolic shape cannot be asked for before it exists."""
    largest, device = max(tensor_inputs(bsym), key=lambda each: each.ndim), bsym.output.device
    moved = scalar if scalar.device == device else prims.device_put(scalar, device)
    return prims.broadcast_in_dim(moved, tuple(largest.shape), ()) if largest.ndim else moved
