"""Operations of preference losses, policy losses and mixtures of experts whose backward pass can raise in Thunder."""

import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import dtypes, prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy

from thunder_lossfuse._core.tensors import Shape, are_dense, cast, compute_dtype, sliced, torch_dtype
from thunder_lossfuse._thunder.traces.environment import is_gpu
from thunder_lossfuse._thunder.traces.primitives import PAD
from thunder_lossfuse._thunder.traces.registry import opaque, registry


def _are_floats(*operands: TensorProxy) -> bool:
    return all(type(each) is TensorProxy and dtypes.is_float_dtype(each.dtype) for each in operands)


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
    upstream = prims.get_grad(result)
    share = clang.where(a == b, upstream * 0.5, upstream)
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
    upstream = prims.get_grad(result)
    prims.put_grad(a, upstream)
    prims.put_grad(values, clang.reshape(prims.take(upstream, index, dim), values.shape))
    return result


def _is_symbolic_slice(a: TensorProxy, starts: Shape, ends: Shape, strides: Shape | None = None) -> bool:
    return using_symbolic_values() and _are_floats(a) and are_dense(strides)


_slice = opaque("lossfuse_slice", lambda *args: prims.slice_prim.meta(*args), lambda a, *bounds: sliced(a, bounds[:2]))


def _differentiate_slice(a: TensorProxy, starts: Shape, ends: Shape, strides: Shape | None = None) -> TensorProxy:
    """Thunder pads the gradient by the sizes of the call that was traced."""
    result = _slice(a, starts, ends, strides)
    prims.put_grad(a, PAD(prims.get_grad(result), a.shape, (starts, ends)))
    return result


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
