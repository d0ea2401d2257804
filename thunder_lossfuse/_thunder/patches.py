"""Everything that changes or looks into another library's running code, each with the reason that it must.

Thunder gives an executor lookasides, checkers and a fusion pass, and nothing else. tests/platform/test_internals.py
fails when something here moves.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import thunder
import thunder.dynamo.splitter
import thunder.dynamo.utils
import thunder.executors.torch_autograd
import torch
from thunder.core import jit_ext
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.core.transform_common import Transform
from thunder.executors.passes import transform_for_execution
from thunder.extend import FusionExecutor

from thunder_lossfuse._thunder import internals


def after_tracing(change: Callable[[Any, Callable[[], Sequence[Any]]], Any]) -> None:
    """Has `change(traces, real_inputs)` replace the prologue, computation and epilogue that the interpreter makes.

    A transform would come too late, after Thunder's own handling of writes in place.
    """
    stock = thunder.thunder_general_jit

    def trace(fn: object, args: Any, kwargs: Any, /, **options: object) -> Any:
        made = stock(fn, args, kwargs, **options)
        traces = made.prologue_trace, made.computation_trace, made.epilogue_trace
        changed = change(traces, lambda: _unchecked(traces[0])(*args, **kwargs)[0])
        made.prologue_trace, made.computation_trace, made.epilogue_trace = changed
        return made

    thunder.thunder_general_jit = trace


def _unchecked(prologue: TraceCtx) -> Callable[..., Any]:
    """A transform of the module may have changed what the checks expect."""
    trace = from_trace(prologue)
    trace.bound_symbols = [bsym for bsym in prologue.bound_symbols if not bsym.sym.name.startswith("check_")]
    return transform_for_execution(trace, (thunder.pythonex,)).python_callable(include_decorators=False)


def after_tracing_custom_functions(change: Callable[[TraceCtx, bool], None]) -> None:
    """Has `change(trace, is_backward)` edit each half of a custom autograd function, which no transform is shown."""
    stock = jit_ext._convert_pytorchfunc_to_thundertrace

    def convert(*args: Any, **kwargs: Any) -> Any:
        trace, provenance = stock(*args, **kwargs)
        if isinstance(trace, TraceCtx):
            name = kwargs.get("name") or ""
            change(trace, name.startswith("bwd_") or name.endswith("_backward"))
        return trace, provenance

    jit_ext._convert_pytorchfunc_to_thundertrace = convert


def surround_transforms(first: Transform, last: Transform) -> None:
    """Puts these around the user's transforms, for the function that is being compiled.

    `CompileData.transforms` is the user's own list, which other functions may share, or a tuple. So the closure that
    runs the transforms is given a new list.
    """
    build = get_compile_data().apply_transforms_and_build_cache_entry
    cell = build.__closure__[build.__code__.co_freevars.index("transforms")]
    if first not in cell.cell_contents:
        cell.cell_contents = [first, *cell.cell_contents, last]


def add_tensor_method(name: str, symbol: Callable[..., Any], applies: Callable[[], bool]) -> None:
    """Gives traced tensors a method that they lack, on their class. Unless it `applies`, it declines."""

    def decline(*_: object) -> Any:
        if not name.startswith("__"):
            raise AttributeError(f"Unknown attribute {name}")
        return NotImplemented

    stock = getattr(TensorProxy, name, decline)

    def method(tensor: TensorProxy, operand: object) -> Any:
        return symbol(tensor, operand) if applies() else stock(tensor, operand)

    internals.add_global_lookaside(applies, applies)  # or the interpreter would trace it
    setattr(TensorProxy, name, method)


def catch_index(applies: Callable[[Any], bool], index: Callable[[TensorProxy, Any], Any]) -> None:
    """Has `index(tensor, key)` trace an index whose key it `applies` to. A lookaside would get all, and unguarded."""
    stock = TensorProxy.__getitem__

    def method(tensor: TensorProxy, key: object) -> Any:
        return index(tensor, key) if isinstance(key, torch.Tensor) and applies(key) else stock(tensor, key)

    for function in (applies, index):  # or the interpreter would trace them
        internals.add_global_lookaside(function, function)
    TensorProxy.__getitem__ = method


def add_refusal(
    executor: FusionExecutor, symbol: Symbol, refuses: Callable[..., bool], applies: Callable[[], bool]
) -> None:
    """Tightens another executor's checker. To claim a prim is not enough: that executor takes whatever contains it."""
    stock = executor.implmap[symbol.id].checker

    def checker(*args: object, **kwargs: object) -> bool:
        return not (applies() and refuses(*args, **kwargs)) and stock(*args, **kwargs)

    executor.register_supported(symbol, checker)


def around_splitter(split: Callable[..., Any]) -> None:
    """Has `thunderfx` call `split(its own splitter, graph_module, jit, thunder_options, **options)`.

    It divides a graph between Thunder and Inductor before any code of an executor runs, and never asks one.
    """
    thunder.dynamo.compiler._splitter = partial(split, thunder.dynamo.compiler._splitter)


@contextmanager
def splitter_check(check: Callable[..., Any]) -> Iterator[None]:
    """During one split, a node is judged by `check(the splitter's own check, is_top_level, node, thunder_options)`."""
    stock = thunder.dynamo.utils.is_node_supported_by_thunder
    thunder.dynamo.splitter.is_node_supported_by_thunder = partial(check, stock, True)
    thunder.dynamo.utils.is_node_supported_by_thunder = partial(check, stock, False)
    try:
        yield
    finally:
        thunder.dynamo.splitter.is_node_supported_by_thunder = thunder.dynamo.utils.is_node_supported_by_thunder = stock


def spare_random_placeholders() -> None:
    """Thunder links its two autograd nodes by a meta tensor from `torch.randn`, twice a step.

    torch runs that in Python, for a quarter of a short step's host time. `torch.empty` gives the same tensor.
    """
    with_quick_randn = ModuleType("torch")
    vars(with_quick_randn).update(__getattr__=partial(getattr, torch), randn=_randn)
    thunder.executors.torch_autograd.torch = with_quick_randn


def _randn(*size: Any, **options: Any) -> torch.Tensor:
    return torch.empty(*size, **options) if options.get("device") == "meta" else torch.randn(*size, **options)


def trainer_wants_predictions() -> bool:
    """`Trainer` calls the model alike for a loss and for predictions, so only its own frame tells them apart."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    step = next((frame for frame in frames if frame.f_code.co_name == "prediction_step"), None)
    return step is not None and not step.f_locals.get("prediction_loss_only")


def closure_with(decorator: FunctionType, old: object, new: object) -> tuple[CellType, ...]:
    """For a copy of a decorated function. transformers keeps no other record of a decorator or of its arguments."""
    return tuple(CellType(new) if _holds(cell, old) else cell for cell in decorator.__closure__ or ())


def _holds(cell: CellType, function: object) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # an empty cell
        return False
