"""Operations around losses that Thunder traces or differentiates wrongly, as in preference and policy losses."""

from collections.abc import Iterator
from typing import Any

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_lossfuse._core.tensors import Shape, are_dense, cast, compute_dtype, sliced, torch_dtype
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.traces.dataflow import Gradients, tensor_inputs
from thunder_lossfuse._thunder.traces.edits import recorded, with_operations
from thunder_lossfuse._thunder.traces.primitives import PAD
from thunder_lossfuse._thunder.traces.registry import is_gpu, opaque, registry
from thunder_lossfuse._thunder.traces.sites import walk

_POINTWISE = frozenset(
    getattr(prims, name)
    for name in (
        *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "where", "lerp"),
        *("atan2", "fmod", "remainder", "nextafter", "zeta"),
    )
)


def _are_floats(*operands: TensorProxy) -> bool:
    return all(type(operand) is TensorProxy and dtypes.is_float_dtype(operand.dtype) for operand in operands)


def _widened(a: TensorProxy) -> TensorProxy:
    return cast(a, compute_dtype(torch_dtype(a)))


@langctx(Languages.CLANG)
def _log_sigmoid(a: TensorProxy) -> TensorProxy:
    wide = _widened(a)
    return cast(clang.where(wide < 0, wide, 0.0) - prims.log1p(prims.exp(-prims.abs(wide))), a.dtype)


@langctx(Languages.CLANG)
def _differentiate_log_sigmoid(a: TensorProxy) -> TensorProxy:
    result = _log_sigmoid(a)
    prims.put_grad(a, cast(_widened(prims.get_grad(result)) / (prims.exp(_widened(a)) + 1.0), a.dtype))
    return result


def _minimum(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    return prims.neg(prims.maximum(prims.neg(a), prims.neg(b)))


@langctx(Languages.CLANG)
def _differentiate_minimum(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    result = _minimum(a, b)
    grad_output = prims.get_grad(result)
    share = clang.where(a == b, grad_output * 0.5, grad_output)
    prims.put_grad(a, clang.where(a > b, 0.0, share))
    prims.put_grad(b, clang.where(b > a, 0.0, share))
    return result


_index_add = opaque(
    "lossfuse_index_add",
    lambda a, *_: TensorProxy(like=a),
    lambda a, index, values, dim: torch.index_add(a, dim, index, values),
)


def _differentiate_index_add(a: TensorProxy, index: TensorProxy, values: TensorProxy, dim: int) -> TensorProxy:
    result = _index_add(a, index, values, dim)
    grad_output = prims.get_grad(result)
    prims.put_grad(a, grad_output)
    prims.put_grad(values, clang.reshape(prims.take(grad_output, index, dim), values.shape))
    return result


def _is_symbolic_slice(a: TensorProxy, starts: Shape, ends: Shape, strides: Shape | None = None) -> bool:
    return using_symbolic_values() and _are_floats(a) and are_dense(strides)


_slice = opaque("lossfuse_slice", lambda *args: prims.slice_prim.meta(*args), lambda a, *bounds: sliced(a, bounds[:2]))


def _differentiate_slice(a: TensorProxy, starts: Shape, ends: Shape, strides: Shape | None = None) -> TensorProxy:
    """Thunder pads the gradient by the sizes of the call that was traced."""
    result = _slice(a, starts, ends, strides)
    prims.put_grad(a, PAD(prims.get_grad(result), a.shape, (starts, ends)))
    return result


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


def top_k(input: TensorProxy, *args: object, **kwargs: object) -> Any:
    """Thunder's result has no `values` or `indices`."""
    return tuple.__new__(
        TopK, ltorch.topk(input, *internals.pinned(args), **{k: internals.pinned(v) for k, v in kwargs.items()})
    )


def install() -> None:
    registry.register_implementation(
        prims.slice_prim, _slice, checker=_is_symbolic_slice, grad_transform=_differentiate_slice
    )
    registry.register_implementation(prims.index_add, _index_add, grad_transform=_differentiate_index_add)
    registry.register_implementation(
        ltorch.logsigmoid,
        checker=lambda a: _are_floats(a) and is_gpu(a.device),
        execution_transform=_log_sigmoid,
        grad_transform=_differentiate_log_sigmoid,
    )
    registry.register_implementation(
        prims.minimum,
        checker=lambda a, b: _are_floats(a, b) and a.device == b.device,
        execution_transform=_minimum,
        grad_transform=_differentiate_minimum,
    )


def with_scalars_broadcast(trace: TraceCtx) -> TraceCtx:
    """Thunder takes a CPU tensor without dimensions for a number, and hands it the whole gradient, unreduced."""
    gradients = Gradients([inner for bsym in trace.bound_symbols for inner in walk(bsym)], trace.args)

    def mended(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        if bsym.sym in _POINTWISE and type(bsym.output) is TensorProxy:
            scalars = [tensor for tensor in tensor_inputs(bsym) if _stands_for_a_number(tensor, bsym.output)]
            # Moving one to a GPU costs a copy, which only a gradient is worth.
            scalars = [
                scalar for scalar in scalars if scalar.device == bsym.output.device or gradients.is_trained(scalar)
            ]
            with recorded(trace) as before:
                spread = {variableify(scalar): _spread(scalar, bsym) for scalar in scalars}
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
    largest, device = max(tensor_inputs(bsym), key=lambda tensor: tensor.ndim), bsym.output.device
    moved = scalar if scalar.device == device else prims.device_put(scalar, device)
    return prims.broadcast_in_dim(moved, tuple(largest.shape), ()) if largest.ndim else moved
