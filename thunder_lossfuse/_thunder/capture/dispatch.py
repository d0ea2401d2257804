"""Decides who runs a caught call, and traces it accordingly."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core import dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy
from thunder.core.trace import get_tracectx
from thunder.extend import get_executor

from thunder_lossfuse._core.tasks import SoftmaxOptions
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._ops import definitions
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.backends.choice import why_no_chunks
from thunder_lossfuse._thunder.capture import checkers, dtensors, selections, source
from thunder_lossfuse._thunder.capture.functions import CAUGHT, OWN_FUNCTIONS
from thunder_lossfuse._thunder.internals import pinned
from thunder_lossfuse._thunder.operators import log_softmax, logsumexp
from thunder_lossfuse._thunder.repairs.arithmetic import top_k
from thunder_lossfuse._thunder.traces.registry import (
    OPERATORS,
    active_executors,
    earlier_executors,
    is_gpu,
    is_operator,
    registry,
)
from thunder_lossfuse._thunder.traces.sites import Site, walk

# CUDA autocast runs every caught function in fp32; CPU autocast only these.
_FP32_UNDER_CPU_AUTOCAST = ("cross_entropy", "nll_loss", "kl_div")


def lookaside(callee: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    if any(isinstance(arg, selections.Selected) for arg in (*args, *kwargs.values())):
        return selections.call_loss(callee, args, kwargs)
    guarded = {name: internals.guarded(value) for name, value in kwargs.items()}
    return capture(callee, source.of_traced_call(), [*map(internals.guarded, args)], guarded)


def capture(callee: Callable[..., Any], called_at: str, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    if registry not in active_executors():  # a call of `functional`
        get_compile_data().executors_list = (get_executor(registry.name), *active_executors())
    if callee in OWN_FUNCTIONS and kwargs.pop("process_group", None) is not None:
        raise NotImplementedError(
            "thunder.jit cannot trace a loss with a process_group. Call it outside, or use thunderfx"
        )
    function = CAUGHT[callee]
    site = Site(function.loss, called_at)
    if any(map(internals.is_dtensor_proxy, (*args, *kwargs.values()))):
        return _tagged(site, partial(dtensors.trace, callee, site, args, kwargs))

    def loss(*args: object, **kwargs: object) -> Any:
        return _tagged(site, partial(_trace, function.eager if callee in OWN_FUNCTIONS else callee, site, args, kwargs))

    if callee not in OWN_FUNCTIONS or callee.__name__ == function.loss:
        return loss(*args, **kwargs)
    # One that torch lacks runs its definition, which the passes then fuse.
    kwargs = {name: pinned(value) for name, value in kwargs.items()}
    site.memory_budget, site.grad_precision = kwargs.get("memory_budget"), kwargs.get("grad_precision")
    losses = loss if function.loss == "log_softmax" else _log_softmax, loss, loss, _logsumexp, _logaddexp
    layers = ltorch.linear, partial(_wide_linear, site)
    traced = definitions.Functions(TensorProxy, internals.autocast_dtype, *layers, *losses)
    with definitions.computed_with(traced):
        return callee(*args, **kwargs)


def _wide_linear(site: Site, dtype: torch.dtype, input: TensorProxy, *head: TensorProxy) -> TensorProxy:
    """No operation of Thunder's has an fp32 result of narrower factors, so the site tells the fused head."""
    site.widens_logits = True
    is_fused = not why_no_chunks(input.device)
    return (definitions.linear_in if is_fused else definitions.unrounded_linear)(dtype, input, *head)


def _log_softmax(logits: TensorProxy, dim: int) -> TensorProxy:
    return log_softmax(logits, SoftmaxOptions((dim % logits.ndim,), torch_dtype(logits)))


def _logsumexp(logits: TensorProxy, dim: int) -> TensorProxy:
    return logsumexp(logits, SoftmaxOptions((dim % logits.ndim,), torch_dtype(logits)))


def _logaddexp(first: TensorProxy, second: TensorProxy) -> TensorProxy:
    return _logsumexp(ltorch.stack([first, second]), 0)


def _tagged(site: Site, trace: Callable[[], Any]) -> Any:
    """Puts the site on the operators that are traced, or else on the last operation."""
    scope = get_tracectx().peek_scope()
    start, result = len(scope), trace()
    for bsym in [inner for inner in scope[start:] if is_operator(inner.sym)] or scope[start:][-1:]:
        for inner in walk(bsym):
            inner.tags.add(site)
    return result


def _trace(callee: Callable[..., Any], site: Site, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
    function = CAUGHT[callee]
    for executor in earlier_executors():
        if replacement := internals.lookasides(executor).get(callee):
            _yield_to(executor.name, site)
            return replacement(*args, **kwargs)
    if kwargs.get("out") is not None:
        raise NotImplementedError(f"Thunder does not support the out= argument of {site.loss}")
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, TensorProxy)]
    site.fallback = checkers.unsupported_operands(site.loss, tensors)
    if site.fallback:
        return internals.torch_to_thunder[function.eager](*args, **kwargs)

    args = [_autocast(site.loss, pinned(value)) for value in args]
    kwargs = {name: _autocast(site.loss, pinned(value)) for name, value in kwargs.items()}
    dtype = checkers.result_dtype(function.eager, args, kwargs)
    call = function.parse(args, kwargs)
    stock = partial(internals.torch_to_thunder[call.plain.func], *call.plain.args, **call.plain.keywords)
    if claimant := checkers.earlier_claimant(stock):
        _yield_to(claimant.name, site)
        return stock()

    device = tensors[0].device
    if missing := checkers.missing_backend(device):
        effect, reason = missing
        site.notes.append(reason)
        _warn(f"{effect}: {reason}")
    site.fallback = checkers.slower_than_stock(site.loss, device)
    return stock() if site.fallback else call.fused(lambda name, *given: OPERATORS[name](*given), dtype)


def _autocast(loss: str, value: object) -> Any:
    if isinstance(value, TensorProxy):
        is_half = dtypes.is_float_dtype(value.dtype) and value.dtype.bytes < 4
        listed = is_gpu(value.device) or loss in _FP32_UNDER_CPU_AUTOCAST
        if is_half and listed and internals.autocast_dtype(value.device.type):
            return prims.convert_element_type(value, dtypes.float32)
    return value


def _yield_to(executor_name: str, site: Site) -> None:
    site.fallback = f"the executor '{executor_name}' comes earlier in the list and takes it"
    _warn(f"{site.loss} at {site.source} is not fused: {site.fallback}. Put lossfuse_ex first.")


def _warn(message: str) -> None:
    warnings.warn(f"thunder_lossfuse: {message}", stacklevel=1)


def _linear_cross_entropy(
    input: TensorProxy,
    linear_weight: TensorProxy,
    target: TensorProxy,
    *,
    linear_bias: TensorProxy | None = None,
    ignore_index: int | None = None,
    options: object = None,  # of torch's own chunks
    **named: object,
) -> TensorProxy:
    named = {name: internals.pinned(value) for name, value in named.items()}
    given = named | {"linear_bias": linear_bias, "ignore_index": internals.pinned(ignore_index)}
    autocast, operands = internals.autocast_dtype(input.device.type), [input, linear_weight, linear_bias]
    if autocast is None:  # for eager's errors
        checkers.result_dtype(F.linear_cross_entropy, (input, linear_weight, target), given)
    if linear_weight.ndim > 2:  # each class has logits at several positions
        operands[1:] = linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten()
    logits = ltorch.linear(*operands)
    logits = logits.unflatten(-1, linear_weight.shape[:-1]) if linear_weight.ndim > 2 else logits
    return lookaside(
        F.cross_entropy, logits, target, ignore_index=-100 if ignore_index is None else ignore_index, **named
    )


def _eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> TensorProxy:
    """Thunder lacks it. The table knows this form as a diagonal."""
    is_diagonal = ltorch.eq(
        ltorch.arange(n, device=device).unsqueeze(1), ltorch.arange(n if m is None else m, device=device)
    )
    return ltorch.to(is_diagonal, dtype or torch.get_default_dtype())


def fill_diagonal(matrix: TensorProxy, value: Any) -> TensorProxy:
    """Thunder lacks this method too."""
    if matrix.ndim != 2:
        raise NotImplementedError("Under Thunder, fill_diagonal_ takes only a matrix")
    return ltorch.masked_fill_(matrix, _eye(*matrix.shape, dtype=torch.bool, device=matrix.device), value)


LOOKASIDES: dict[Callable[..., Any], Callable[..., Any]] = dict.fromkeys((torch.topk, ltorch.topk), top_k)
LOOKASIDES[torch.eye] = _eye
if hasattr(F, "linear_cross_entropy"):
    LOOKASIDES[F.linear_cross_entropy] = _linear_cross_entropy
