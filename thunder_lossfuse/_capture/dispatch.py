"""Decides who runs a caught call, and traces it accordingly."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from thunder.core import dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy
from thunder.core.trace import get_tracectx
from thunder.extend import get_executor

from thunder_lossfuse import _internals
from thunder_lossfuse._capture import checkers, dtensors, eager, source
from thunder_lossfuse._capture.guards import pinned
from thunder_lossfuse._capture.signatures import FUNCTIONS, TRANSLATIONS, TWINS, parse
from thunder_lossfuse._environment import active_executors, earlier_executors, is_gpu
from thunder_lossfuse._registry import registry
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import Site, walk

# CUDA autocast runs every caught function in fp32; CPU autocast only these.
_FP32_UNDER_CPU_AUTOCAST = ("cross_entropy", "nll_loss", "kl_div")


def _lookaside(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, (tuple, list)) for value in (*args, *kwargs.values())):
        args, kwargs = _internals.guarded_lookaside_arguments()
    return capture(callee, source.of_traced_call(), args, kwargs)


def lookasides() -> dict[Callable[..., Any], Callable[..., Any]]:
    return {callee: partial(_lookaside, callee) for callee in FUNCTIONS}


def always_capture(
    function: Callable[..., Any], twin: Callable[..., Any], translate: Callable[..., dict[str, Any]] | None
) -> None:
    """Has Thunder treat `function` as torch's `twin` under `lossfuse_ex`, whether that is in the list or not."""
    TWINS[function] = twin
    if translate:
        TRANSLATIONS[function] = translate
    _internals.add_global_lookaside(function, partial(_lookaside, function))


def capture(callee: Callable[..., Any], called_at: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces one call of a caught function, and tags the operations it becomes with a `Site`."""
    if registry not in active_executors():  # a call of `functional`
        get_compile_data().executors_list = (get_executor(registry.name), *active_executors())
    budget = finish = None
    if callee in TWINS and kwargs.pop("process_group", None) is not None:
        raise NotImplementedError(
            "thunder.jit cannot trace a loss with a process_group. Call it outside, or use thunderfx"
        )
    has_dtensors = dtensors.are_among((*args, *kwargs.values()))
    if not has_dtensors and (translate := TRANSLATIONS.get(callee)):
        named = _by_name(callee, args, kwargs)
        args, kwargs, budget = (), translate(**named), pinned(named.get("memory_budget"))
        finish = kwargs.pop("finish", None)
    twin = TWINS.get(callee, callee)
    site = Site(FUNCTIONS[twin].loss, called_at, memory_budget=budget)
    scope = get_tracectx().peek_scope()
    start = len(scope)
    result = dtensors.trace(callee, site, args, kwargs) if has_dtensors else _trace(twin, site, args, kwargs)
    added = scope[start:]
    ours = [bsym for bsym in added if is_operator(bsym.sym)]
    for bsym in ours or added[-1:]:
        for inner in walk(bsym):
            inner.tags.add(site)
    return result if finish is None else finish(result)


def _by_name(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All its arguments but `process_group`. Its own signature gives the defaults, and refuses what it lacks."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "process_group"}


def _trace(callee: Callable[..., Any], site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = FUNCTIONS[callee]
    for executor in earlier_executors():
        if replacement := _internals.lookasides(executor).get(callee):
            _yield_to(executor.name, site)
            return replacement(*args, **kwargs)

    if kwargs.get("out") is not None:
        raise NotImplementedError(f"Thunder does not support the out= argument of {site.loss}")
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, TensorProxy)]
    site.fallback = checkers.unsupported_operands(site.loss, tensors)
    if site.fallback:
        return _internals.torch_to_thunder[function.eager](*args, **kwargs)

    args = [_autocast(site.loss, pinned(value)) for value in args]
    kwargs = {name: _autocast(site.loss, pinned(value)) for name, value in kwargs.items()}
    dtype = eager.result_dtype(function.eager, args, kwargs)
    call = parse(function, args, kwargs)
    if claimant := checkers.earlier_claimant(call.stock):
        _yield_to(claimant.name, site)
        return call.stock()

    device = tensors[0].device
    if missing := checkers.missing_backend(device):
        effect, reason = missing
        site.notes.append(reason)
        _warn(f"{effect}: {reason}")
    site.fallback = checkers.slower_than_stock(site.loss, device)
    return call.stock() if site.fallback else call.ours(dtype)


def _autocast(loss: str, value: Any) -> Any:
    if isinstance(value, TensorProxy):
        is_half = dtypes.is_float_dtype(value.dtype) and value.dtype.bytes < 4
        listed = is_gpu(value.device) or loss in _FP32_UNDER_CPU_AUTOCAST
        if is_half and listed and _internals.autocast_dtype(value.device.type):
            return prims.convert_element_type(value, dtypes.float32)
    return value


def _yield_to(executor_name: str, site: Site) -> None:
    site.fallback = f"the executor '{executor_name}' comes earlier in the list and takes it"
    _warn(f"{site.loss} at {site.source} is not fused: {site.fallback}. Put lossfuse_ex first.")


def _warn(message: str) -> None:
    warnings.warn(f"thunder_lossfuse: {message}", stacklevel=1)
