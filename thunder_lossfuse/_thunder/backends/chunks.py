"""The fused head, as two opaque operations in a trace."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.devices import to_torch_device
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse import _kernels
from thunder_lossfuse._core.query import Head, Readout
from thunder_lossfuse._core.report import WalkLog
from thunder_lossfuse._core.tensors import Tensor, torch_dtype
from thunder_lossfuse._core.trees import map_leaves
from thunder_lossfuse._head import passes
from thunder_lossfuse._head.passes import saved_shape
from thunder_lossfuse._head.shielding import shielded
from thunder_lossfuse._planner.plan import prepared_dtypes
from thunder_lossfuse._thunder.backends.kernels import keywords, register
from thunder_lossfuse._thunder.traces.primitives import Backward, proxy_like
from thunder_lossfuse._thunder.traces.registry import is_gpu, opaque, requested_backend


def _like(operand: TensorProxy, dtype: torch.dtype | None = None) -> TensorProxy:
    return TensorProxy(like=operand, dtype=dtype and dtypes.to_dtype(dtype))


def _heads(readout: Readout) -> tuple[tuple[Tensor, ...], ...]:
    return tuple([tuple(head) for head in (readout.logits, readout.teacher) if isinstance(head, Head)])


def _forward_meta(readout: Readout) -> tuple[Any, ...]:
    query, rows, head = _with_label_counts(readout).query, readout.logits.shape[:-1], readout.logits
    empty = partial(proxy_like, head.hidden)
    if query.loss:
        result = empty(() if query.is_summed else rows, query.loss.dtype)
    else:
        shapes = [(*rows, own.width) if own.width else rows for own in query.statistics]
        result = tuple(map(empty, shapes, map(query.result_dtype, query.statistics)))
    heads, prepared = map_leaves(TensorProxy, _like, _heads(readout)), head.empty_like(prepared_dtypes(query), _like)
    return result, empty(saved_shape(query, rows), query.dtype), heads, *prepared


def _forward(readout: Readout) -> tuple[Any, ...]:
    """Also returns the operands that the backward pass must take."""
    assert readout.query.log
    readout.query.log.walks.clear()
    result, saved, prepared = passes.forward(readout := _with_label_counts(readout))
    results = result if readout.query.loss else readout.query.results(result)
    return results, saved, _heads(shielded(readout, saved)), *prepared


def _backward_meta(readout: Readout, **_: object) -> tuple[TensorProxy | None, ...]:
    return tuple(readout.logits.empty_like(readout.query.grad_dtypes, _like))


def _backward(readout: Readout, grad_output: Tensor | None, saved: Tensor, prepared: tuple[Tensor, ...]) -> Head:
    return passes.backward(_with_label_counts(readout), grad_output, saved, Head(*prepared))


def _with_label_counts(readout: Readout) -> Readout:
    """With symbolic sizes, a token may have more or fewer labels than in the call that was traced."""
    if readout.query.columns == readout.query.narrow_columns:
        return readout
    statistics = tuple(
        replace(own, width=readout.labels[own.label].shape[-1]) if own.width and own.label is not None else own
        for own in readout.query.statistics
    )
    return readout._replace(query=replace(readout.query, statistics=statistics))


FORWARD, BACKWARD = register("head", Readout, _forward_meta, _forward, _backward_meta, _backward)

_CAST = opaque("lossfuse_cast", _like, lambda operand, dtype: operand.to(dtype))


def _cast(operand: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    """Fusing a head's casts gains next to nothing, and the GPU would wait far longer for nvFuser to launch them."""
    return operand if torch_dtype(operand) is dtype else _CAST(operand, dtype)


def trace(readout: Readout) -> tuple[Any, Backward]:
    """Asks for every gradient. `passes.kernel_gradients` withdraws those that nothing reads."""
    query, head = readout.query, readout.logits
    forces_kernels = requested_backend() == "triton" and not _kernels.why_unavailable(
        to_torch_device(head.hidden.device)
    )
    grad_dtypes = head.grad_dtypes(query.operand_dtype)
    query = replace(query, grad_dtypes=grad_dtypes, forces_kernels=forces_kernels, log=WalkLog())
    readout = readout._replace(query=query).with_heads_cast(_cast)
    result, saved, heads, *prepared = FORWARD(**keywords(readout))
    readout = readout._replace(logits=Head(*heads[0]), teacher=Head(*heads[1]) if heads[1:] else readout.teacher)

    def backward(weights: Any, grad_output: TensorProxy | None) -> tuple[Any, ...]:
        own = readout if query.loss else readout.with_top_labels(result)
        if not query.loss and not query.is_summed:
            own = own.with_grad_outputs(
                [weights[asked.weight] if asked.has_grad else None for asked in query.statistics]
            )
        return (BACKWARD(**keywords(own), grad_output=grad_output, saved=saved, prepared=tuple(prepared)),)

    return result, backward


def uses_kernels(operation: BoundSymbol) -> bool:
    return operation.kwargs["query"].query.forces_kernels or is_gpu(operation.kwargs["logits"][0].device)
