"""The private names of Thunder that the package reads. tests/platform/test_internals.py fails when one moves.

Beside those with an underscore, that is all of Thunder's interpreter, splitter and experimental modules.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import thunder
import thunder.dynamo.utils
import thunder.torch as ltorch
import torch
from thunder import clang
from thunder.core import jit_ext, prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import get_interpreterruntimectx, interpreter_needs_wrap, unwrap, wrap_const
from thunder.core.proxies import AnyProxy, NumberProxy, StringProxy, TensorProxy, proxy, pyval
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, get_tracectx
from thunder.extend import Executor
from thunder.torch.experimental.dtensor_proxy import DTensorProxy, proxify_dtensor
from thunder.torch.experimental.dtensor_torch_and_prims import dtensor_linear, dtensor_reshape
from thunder.torch.experimental.dtensor_utils import run_with_fake_tensor

from thunder_lossfuse._platform import torch_internals

stock_softmax: Symbol = ltorch._softmax
view_symbols: frozenset[Symbol] = frozenset(ltorch._syms_returning_views | ltorch._syms_that_may_return_views)
torch_to_thunder: dict[Callable[..., Any], Callable[..., Any]] = ltorch._torch_to_thunder_function_map
on_fake_tensors: Callable[..., Any] = run_with_fake_tensor  # calls a function with a fake tensor for each proxy
dtensor_symbols: dict[Symbol, str] = {dtensor_linear: "linear", dtensor_reshape: "reshape"}
_PLAIN_FUNCTIONS = {
    symbol: function
    for function, symbol in reversed(torch_to_thunder.items())
    if inspect.isbuiltin(function) or getattr(function, "__module__", "") in ("torch.functional", "torch.nn.functional")
}


def lookasides(executor: Executor) -> dict[Callable[..., Any], Callable[..., Any]]:
    return executor._lookasides


def add_global_lookaside(function: Callable[..., Any], lookaside: Callable[..., Any]) -> None:
    """It applies whatever the executors are, and gets unwrapped arguments as an executor's lookaside does."""
    jit_ext.register_general_jit_lookaside(function)(interpreter_needs_wrap(lookaside))


def add_guard(check: Callable[..., Any], value: object, expected: object) -> None:
    """Lets the trace in progress serve only calls that pass this check of an input."""
    jit_ext.get_jit_ctx().add_constraint((check, value, expected))


def set_arguments(trace: TraceCtx, name: str, args: Sequence[object]) -> None:
    trace.args, trace._siginfo = tuple(args), SigInfo.from_name_and_args(name, args)


def take_untrained_results(count: int) -> list[bool]:
    """Which of a trace's results `thunderfx` knows to need no gradient. Thunder no longer marks them after this.

    It would do so by their places, which change if the trace gets other results.
    """
    options = get_compile_data().compile_options
    trained = options.setdefault("lossfuse_trained_results", options.pop("is_differentiable_outputs", None))
    return [not is_trained for is_trained in trained] if trained and len(trained) == count else [False] * count


def torch_function_of(symbol: Symbol) -> Any:
    """Returns None for a prim, and for what does more than compute tensors, as a collective or a checkpoint."""
    return getattr(symbol.meta, "__torchfn", None) or _PLAIN_FUNCTIONS.get(symbol)


def pass_that_made(trace: TraceCtx) -> str:
    return getattr(trace.get_provenance(), "pss", "")


def with_wrapped_call(region: BoundSymbol, wrap: Callable[[Any], Any]) -> BoundSymbol:
    """Returns the region with `wrap(its function)` as its function, which its symbol would reset at each binding."""
    ((name, function),) = region._call_ctx.items()
    parts = {"inputs": region.args, "outputs": region.output, "bsyms": region.subsymbols}
    return region.from_bsym(sym=region.sym.executor.register_temporary_operation(name, wrap(function), **parts).sym)


def thunderfx_backend(compiled: object) -> Any:
    """The `ThunderCompiler` behind what `thunderfx` returned, or None for anything else."""
    return compiled._backend if isinstance(compiled, thunder.dynamo.compiler.ThunderFXCompiledObject) else None


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Returns the dtype of any autocast that the code being traced runs under for this device type."""
    for device, dtype, enabled in reversed(get_compile_data().autocast_stack.stack):
        # `with torch.autocast` in traced code pushes a torch dtype. The other entries come from the callers' own
        # autocast, and are never popped, so they may be stale.
        if device == device_type and isinstance(dtype, torch.dtype):
            return dtype if enabled else None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def end_autocast(device_type: str) -> None:
    """Turns autocast off for the rest of this compilation. Each call under autocast turns it on again."""
    get_compile_data().autocast_stack.push(device_type, None, False)


def traced_frames() -> Iterator[tuple[str, str, int]]:
    """Module name, file and line of the frames that Thunder's interpreter is running, innermost first."""
    for frame in reversed(get_interpreterruntimectx().frame_stack):
        if frame.positions is not None:
            yield unwrap(frame.globals).get("__name__", ""), frame.code.co_filename, frame.positions.lineno


def pinned(value: object) -> Any:
    """Returns an option's plain value, and guards it. Under `cache="symbolic values"` Thunder checks only its type."""
    if isinstance(value, (tuple, list)):
        return tuple(map(pinned, value))
    if not isinstance(value, (NumberProxy, StringProxy)):
        return value
    if value.history is not None:  # an input, or the size of one
        check = clang.check_string_value if isinstance(value, StringProxy) else clang.check_number_type_and_value
        add_guard(check, value, pyval(value))
    else:
        for scope in get_tracectx().scopes:
            for bsym in scope:
                if any(output.name == value.name for output in bsym.flat_proxy_outs):
                    pinned([arg for arg in bsym.flat_proxy_args if arg.name != value.name])
    return pyval(value)


def guarded(argument: object) -> Any:
    """Guards the items and the length of a lookaside's argument, as Thunder does for its own symbols only."""
    if not isinstance(argument, (tuple, list)):
        return argument
    wrapped = wrap_const(argument)  # the interpreter's own record of it, which knows where it came from
    jit_ext.recursively_proxy(wrapped)
    if jit_ext.should_register_for_prologue(wrapped.provenance):
        add_guard(prims.check_len, AnyProxy(wrapped.value, history=wrapped.provenance), len(argument))
    return wrapped.value


def options_for_torch_compile(options: dict[str, Any]) -> dict[str, Any]:
    """Picks those of `thunderfx`'s options that it passes on to `torch.compile`."""
    return thunder.dynamo.utils.get_torch_compile_kwargs(**options)


def parts_for_inductor(split: torch.nn.Module) -> list[Any]:
    """Each part is a module with a `graph`, and is compiled at its first call."""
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


def is_dtensor_proxy(value: object) -> bool:
    return isinstance(value, DTensorProxy)


def proxy_of(fake: torch.Tensor) -> TensorProxy:
    return proxy(fake) if torch_internals.is_traced(fake) else proxify_dtensor(fake)
