"""Every private name of Thunder that the package uses. tests/test_internals.py fails when one moves.

Beside those with an underscore, that is all of Thunder's interpreter, splitter and experimental modules.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import thunder
import thunder.dynamo.splitter
import thunder.dynamo.utils
import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import get_interpreterruntimectx, interpreter_needs_wrap, unwrap
from thunder.core.jit_ext import (
    get_jit_ctx,
    recursively_proxy,
    register_general_jit_lookaside,
    should_register_for_prologue,
)
from thunder.core.proxies import AnyProxy, TensorProxy, proxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.core.transform_common import Transform
from thunder.executors.passes import del_last_used, transform_for_execution
from thunder.extend import Executor, get_always_executors
from thunder.torch.experimental.dtensor_proxy import DTensorProxy, proxify_dtensor
from thunder.torch.experimental.dtensor_torch_and_prims import dtensor_linear, dtensor_reshape
from thunder.torch.experimental.dtensor_utils import run_with_fake_tensor

from thunder_lossfuse import _torch_internals
from thunder_lossfuse._sites import walk

stock_softmax: Symbol = ltorch._softmax
view_symbols: frozenset[Symbol] = frozenset(ltorch._syms_returning_views | ltorch._syms_that_may_return_views)
torch_to_thunder: dict[Callable[..., Any], Callable[..., Any]] = ltorch._torch_to_thunder_function_map
linear_of_dtensors: Symbol = dtensor_linear
reshape_of_dtensors: Symbol = dtensor_reshape
_PLAIN_FUNCTIONS = {
    symbol: function
    for function, symbol in reversed(torch_to_thunder.items())
    if inspect.isbuiltin(function) or getattr(function, "__module__", "") in ("torch.functional", "torch.nn.functional")
}


def lookasides(executor: Executor) -> dict[Callable[..., Any], Callable[..., Any]]:
    return executor._lookasides


def add_global_lookaside(function: Callable[..., Any], lookaside: Callable[..., Any]) -> None:
    """Whatever the executors. It gets unwrapped arguments, as an executor's does."""
    register_general_jit_lookaside(function)(interpreter_needs_wrap(lookaside))


def add_guard(check: Callable[..., Any], value: Any, expected: Any) -> None:
    """Lets the trace in progress serve only calls that pass this check of an input."""
    get_jit_ctx().add_constraint((check, value, expected))


def after_tracing(change: Callable[[Any, Callable[[], Sequence[Any]]], Any]) -> None:
    """Has `change(traces, real_inputs)` replace the prologue, computation and epilogue that the interpreter makes.

    A transform would come too late, after Thunder's own handling of writes in place, and an executor cannot add one.
    """
    stock = thunder.thunder_general_jit

    def trace(fn: Any, args: Any, kwargs: Any, /, **options: Any) -> Any:
        made = stock(fn, args, kwargs, **options)
        traces = made.prologue_trace, made.computation_trace, made.epilogue_trace
        changed = change(traces, lambda: _unchecked(traces[0])(*args, **kwargs)[0])
        made.prologue_trace, made.computation_trace, made.epilogue_trace = changed
        return made

    thunder.thunder_general_jit = trace


def after_tracing_custom_functions(change: Callable[[TraceCtx, bool], None]) -> None:
    """Has `change(trace, is_backward)` edit the trace of each half of a custom autograd function."""
    stock = thunder.core.jit_ext._convert_pytorchfunc_to_thundertrace

    def convert(*args: Any, **kwargs: Any) -> Any:
        trace, provenance = stock(*args, **kwargs)
        if isinstance(trace, TraceCtx):
            name = kwargs.get("name") or ""
            change(trace, name.startswith("bwd_") or name.endswith("_backward"))
        return trace, provenance

    thunder.core.jit_ext._convert_pytorchfunc_to_thundertrace = convert


def _unchecked(prologue: TraceCtx) -> Callable[..., Any]:
    """A transform of the module may have changed what the checks expect."""
    trace = from_trace(prologue)
    trace.bound_symbols = [bsym for bsym in prologue.bound_symbols if not bsym.sym.name.startswith("check_")]
    return transform_for_execution(trace, (thunder.pythonex,)).python_callable(include_decorators=False)


def set_arguments(trace: TraceCtx, name: str, args: Sequence[Any]) -> None:
    trace.args, trace._siginfo = tuple(args), SigInfo.from_name_and_args(name, args)


def take_untrained_results(count: int) -> list[bool]:
    """Which of a trace's results `thunderfx` knows to need no gradient. Thunder no longer marks them after this.

    It would do so by their places, which change if the trace gets other results.
    """
    options = get_compile_data().compile_options
    trained = options.setdefault("lossfuse_trained_results", options.pop("is_differentiable_outputs", None))
    return [not each for each in trained] if trained and len(trained) == count else [False] * count


def add_tensor_method(name: str, symbol: Symbol, applies: Callable[[], bool]) -> None:
    """An operator of traced tensors, which Python passes over unless it `applies`."""
    stock = getattr(TensorProxy, name, lambda *_: NotImplemented)

    def method(tensor: TensorProxy, operand: Any) -> Any:
        return symbol(tensor, operand) if applies() else stock(tensor, operand)

    add_global_lookaside(applies, applies)  # or the interpreter would trace it
    setattr(TensorProxy, name, method)


def torch_function_of(symbol: Symbol) -> Any:
    """None for a prim, and for what does more than compute tensors, as a collective or a checkpoint."""
    return getattr(symbol.meta, "__torchfn", None) or _PLAIN_FUNCTIONS.get(symbol)


def pass_that_made(trace: TraceCtx) -> str:
    return getattr(trace.get_provenance(), "pss", "")


def with_wrapped_call(region: BoundSymbol, wrap: Callable[[Any], Any]) -> BoundSymbol:
    """The fusion, but that it runs `wrap(its own function)`. Its symbol sets that function at each binding."""
    ((name, function),) = region._call_ctx.items()
    parts = {"inputs": region.args, "outputs": region.output, "bsyms": region.subsymbols}
    return region.from_bsym(sym=region.sym.executor.register_temporary_operation(name, wrap(function), **parts).sym)


def region_in_torch(region: BoundSymbol) -> Callable[..., Any]:
    """A function of the fusion's arguments that runs its operations one by one."""
    trace = TraceCtx()
    trace.kwargs = {}
    set_arguments(trace, "region", region.flat_args)
    trace.bound_symbols = [*region.subsymbols, prims.python_return.bind(tuple(region.flat_outs), output=None)]
    trace.names.update(each.name for bsym in walk(region) for each in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
    return del_last_used(transform_for_execution(trace, get_always_executors())).python_callable()


def thunderfx_backend(compiled: Any) -> Any:
    """The `ThunderCompiler` behind what `thunderfx` returned, or None for anything else."""
    return compiled._backend if isinstance(compiled, thunder.dynamo.compiler.ThunderFXCompiledObject) else None


def add_transform_once(kind: type[Transform], last: bool = False) -> None:
    """Puts a transform first or last in the compilation in progress, leaving the user's own list untouched."""
    build = get_compile_data().apply_transforms_and_build_cache_entry
    cell = build.__closure__[build.__code__.co_freevars.index("transforms")]
    if not any(isinstance(transform, kind) for transform in cell.cell_contents):
        cell.cell_contents = [*cell.cell_contents, kind()] if last else [kind(), *cell.cell_contents]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Of the autocast that the code being traced runs under for this device type, if any."""
    for device, dtype, enabled in reversed(get_compile_data().autocast_stack.stack):
        # `with torch.autocast` in traced code pushes a torch dtype. The other entries come from the callers' own
        # autocast, and are never popped, so they may be stale.
        if device == device_type and isinstance(dtype, torch.dtype):
            return dtype if enabled else None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def end_autocast(device_type: str) -> None:
    """For the rest of the compilation in progress. Each call under autocast turns it on again."""
    get_compile_data().autocast_stack.push(device_type, None, False)


def traced_frames() -> Iterator[tuple[str, str, int]]:
    """Module name, file and line of the frames that Thunder's interpreter is running, innermost first."""
    for frame in reversed(get_interpreterruntimectx().frame_stack):
        if frame.positions is not None:
            yield unwrap(frame.globals).get("__name__", ""), frame.code.co_filename, frame.positions.lineno


def guarded_lookaside_arguments() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The running lookaside's arguments, with cache guards on the items and length of those that are sequences.

    Thunder adds such guards for its own symbols only, and hands an executor's lookaside the unwrapped values.
    """
    frame = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "wrapping_wrapper")
    args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
    recursively_proxy(*args, **kwargs)
    for wrapped in (*args, *kwargs.values()):
        if isinstance(wrapped.value, (tuple, list)) and should_register_for_prologue(wrapped.provenance):
            sequence = AnyProxy(wrapped.value, history=wrapped.provenance)
            add_guard(prims.check_len, sequence, len(wrapped.value))
    return tuple(map(unwrap, args)), {unwrap(name): unwrap(value) for name, value in kwargs.items()}


def wrap_splitter_check(wrap: Callable[[Callable[..., Any], bool], Callable[..., Any]]) -> None:
    """Replaces the check by which `thunderfx` chooses between Thunder and Inductor with `wrap(check, top_level)`."""
    for module, top_level in ((thunder.dynamo.splitter, True), (thunder.dynamo.utils, False)):
        module.is_node_supported_by_thunder = wrap(module.is_node_supported_by_thunder, top_level)


def wrap_splitter(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces `split(graph_module, jit, thunder_options, **options) -> (parts, info)` with `wrap(split)`."""
    thunder.dynamo.compiler._splitter = wrap(thunder.dynamo.compiler._splitter)


def options_for_torch_compile(options: dict[str, Any]) -> dict[str, Any]:
    """Of those that `thunderfx` takes."""
    return thunder.dynamo.utils.get_torch_compile_kwargs(**options)


def parts_for_inductor(split: torch.nn.Module) -> list[Any]:
    """Of a graph that `thunderfx` has split. Each is a module with a `graph`, and is compiled at its first call."""
    return [part for part in split.modules() if isinstance(part, thunder.dynamo.utils.LazyInductorModule)]


def leave_uncompiled(part: Any) -> None:
    part.compiled_fn = part.graph_module


def jitted_parts(subgraph_info: Any) -> Iterator[tuple[Any, Any]]:
    """Each part of a split graph, and its result of `thunder.jit`, or None if Inductor has it."""
    for part, compiled in subgraph_info.submodule_to_compiled_functions.items():
        yield part, compiled.compiled_fn if compiled.compiler is thunder.dynamo.utils.CompilerType.THUNDER else None


def original_parts(subgraph_info: Any) -> dict[torch.nn.Module, Any]:
    """For each compiled part of a split graph, a copy from before any compiler changed it."""
    return {compiled.compiled_fn: part for part, compiled in subgraph_info.submodule_to_compiled_functions.items()}


def is_dtensor_proxy(value: Any) -> bool:
    return isinstance(value, DTensorProxy)


def on_fake_tensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls it with a fake tensor or DTensor for each proxy."""
    return run_with_fake_tensor(function, *args, **kwargs)


def proxy_of(fake: torch.Tensor) -> TensorProxy:
    return proxy(fake) if _torch_internals.is_traced(fake) else proxify_dtensor(fake)
