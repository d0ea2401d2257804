"""Removes the writes from the traces that Thunder's interpreter has made, given how the real inputs lie in memory."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, get_tracectx
from thunder.core.transform_common import dce_bsyms, remove_duplicate_number_proxies
from torch import Tensor

from thunder_lossfuse._platform import torch_internals
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.repairs.arithmetic import with_scalars_broadcast
from thunder_lossfuse._thunder.repairs.boundary import Boundary
from thunder_lossfuse._thunder.repairs.views import Views
from thunder_lossfuse._thunder.repairs.writes import (
    TensorValues,
    UnsupportedWriteError,
    raise_if_unknown,
    target_of,
    with_writes_opened,
    without_write,
)
from thunder_lossfuse._thunder.traces.dataflow import Gradients, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import recorded, with_operations
from thunder_lossfuse._thunder.traces.registry import registry


class Sharing(enum.Enum):
    APART = enum.auto()  # in one storage, so autograd counts a write to one as a write to both
    RESHAPE = enum.auto()  # the same elements in the same order, with the same history
    OVERLAP = enum.auto()


def sharing(first: Any, second: Any) -> Sharing | None:
    if not (is_plain(first) and is_plain(second)) or first.untyped_storage() is not second.untyped_storage():
        return None
    if first is second:
        return Sharing.RESHAPE
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if end <= other_start or other_end <= start:
        return Sharing.APART
    are_alike = first.dtype is second.dtype and first.is_contiguous() and second.is_contiguous()
    is_trained = first.requires_grad or second.requires_grad
    has_one_history = not is_trained or torch_internals.viewed(first) is torch_internals.viewed(second)
    is_reshape = are_alike and has_one_history and (start, end) == (other_start, other_end)
    return Sharing.RESHAPE if is_reshape else Sharing.OVERLAP


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Returns the first address of its elements, and the one past the last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + tensor.itemsize * (span if tensor.numel() else 0)


def _layouts(inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    strides = [arg.is_contiguous() or arg.stride() for arg in inputs if is_plain(arg)]
    if not written:
        return strides
    neighbours: dict[Any, list[int]] = {}
    for place, value in enumerate(inputs):
        neighbours.setdefault(is_plain(value) and value.untyped_storage(), []).append(place)
    pairs = ((place, other) for place in written for other in neighbours[inputs[place].untyped_storage()])
    return [*strides, *((place, other, sharing(inputs[place], inputs[other])) for place, other in pairs)]


def _check_layouts(inputs: Sequence[object], written: Sequence[int], expected: list[Any]) -> None:
    if _layouts(inputs, written) != expected:
        raise AssertionError("The inputs lie otherwise in memory than those that the trace was made for")


_check = registry.register_operator(
    "lossfuse_check_layouts", meta=lambda *_: None, fn=_check_layouts, tags=[prims.OpTags.DONT_DCE]
)


def with_layout_guard(prologue: TraceCtx, inputs: Sequence[object], written: Sequence[int]) -> TraceCtx:
    """Thunder's own guards know no strides. `written` are places among the real `inputs`."""
    *before, last = prologue.bound_symbols
    guard = _check.bind(last.args[0][0], written, _layouts(inputs, written), output=None)
    return with_operations(prologue, [*before, guard, last], "lossfuse layout guard")


def repaired(
    prologue: TraceCtx, computation: TraceCtx, epilogue: TraceCtx, real_inputs: Callable[[], Sequence[Any]]
) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
    *body, last = with_writes_opened(computation.bound_symbols)
    trace, memory = from_trace(computation), TensorValues(Views())
    stored: dict[str, BoundSymbol] = {}
    if has_writes := any(target_of(bsym) is not None for bsym in body):
        reals = real_inputs()
        body, stored = _without_writes(body, trace, memory, reals)
        places = [place for place, arg in enumerate(trace.args) if arg.name in stored]
        prologue = with_layout_guard(prologue, reals, places)
    else:
        for bsym in body:
            memory.add(bsym, follow_strides=False)

    boundary = Boundary(memory, computation, epilogue)
    with recorded(trace) as added:
        for target in (arg for arg in trace.args if arg.name in stored):
            is_trained = target.requires_grad or Gradients(body, trace.args).is_trained(memory.read(target))
            boundary.store(target, is_trained and memory.has_new_gradient(target))
        boundary.give_results(stored, internals.take_untrained_results(len(computation.output)))
    body = [*body, *added, last.from_bsym(args=(boundary.outputs,))]
    if has_writes:
        raise_if_unknown(dce_bsyms(body, boundary.outputs))
    trace = with_scalars_broadcast(with_operations(trace, body, "lossfuse writes"))
    return boundary.prologue(prologue), trace, boundary.epilogue()


def _without_writes(
    bsyms: list[BoundSymbol], trace: TraceCtx, memory: TensorValues, reals: Sequence[Any]
) -> tuple[list[BoundSymbol], dict[str, BoundSymbol]]:
    """Returns the operations, and the first write to each input that has one."""
    inputs = {arg.name: (arg, real) for arg, real in zip(trace.args, reals, strict=True) if is_plain(real)}
    stored = _writes_to_inputs(bsyms, inputs)
    overlapping: dict[str, tuple[TensorProxy, BoundSymbol]] = {}  # an input, with the one that is written
    for tensor, real in inputs.values():
        memory.views.add_input(tensor, real)
    with recorded(trace) as start:
        for name, write in list(stored.items()):
            if name not in stored:
                continue
            tensor, real = inputs[name]
            memory.keep_original(tensor)
            for other, other_real in inputs.values():
                relation = None if other is tensor else sharing(real, other_real)
                if relation is Sharing.RESHAPE:
                    memory.make_reshape_of(other, tensor)
                    stored.pop(other.name, None)
                elif relation is not None:
                    memory.keep_original(other)
                    overlapping.update({other.name: (tensor, write)} if relation is Sharing.OVERLAP else {})

    body = [*(bsym for bsym in bsyms if bsym.sym is prims.unpack_trivial), *start]
    for bsym in (bsym for bsym in bsyms if bsym.sym is not prims.unpack_trivial):
        for operand in tensor_inputs(bsym) if overlapping else ():
            written, write = overlapping.get(memory.views.root(memory.tensor(operand)).name, (None, bsym))
            if written is not None and memory.is_written(written):
                raise UnsupportedWriteError(write, "its target overlaps another input that is used afterwards")
        body += without_write(bsym, memory, trace)
    # With symbolic sizes, an operation asks for its result's shape before that exists.
    return remove_duplicate_number_proxies(body), stored


def _writes_to_inputs(bsyms: list[BoundSymbol], inputs: dict[str, tuple[TensorProxy, Any]]) -> dict[str, BoundSymbol]:
    memory = TensorValues(Views())
    found: dict[str, BoundSymbol] = {}
    for tensor, real in inputs.values():
        memory.views.add_input(tensor, real)
    for bsym in bsyms:
        if (target := target_of(bsym)) is None:
            memory.add(bsym, follow_strides=False)
            continue
        memory.identify(bsym.output, target)
        if (root := memory.views.root(memory.tensor(target)).name) in inputs:
            found.setdefault(root, bsym)
    return found


def remove_writes_from_custom_function(function: TraceCtx, is_backward: bool) -> None:
    """Each tensor's name then stands for its last value, since the context saves tensors by their names."""
    *opened, last = with_writes_opened(function.bound_symbols)
    if all(target_of(bsym) is None for bsym in opened):
        return
    outer, memory = get_tracectx(), TensorValues(Views())
    made = {result.name: result for bsym in opened for result in tensor_outputs(bsym)}
    # Nothing reads a backward's grad_outputs or saved tensors after it.
    own = {*made, *(arg.name for arg in function.args if is_backward and isinstance(arg, TensorProxy))}
    body = []
    for bsym in opened:
        if (target := target_of(bsym)) is not None and memory.views.root(memory.tensor(target)).name not in own:
            raise UnsupportedWriteError(bsym, "a custom autograd function changes a tensor from outside it")
        body += without_write(bsym, memory, outer)

    with recorded(outer) as added:
        given = [arg for arg in last.flat_proxy_args if isinstance(arg, TensorProxy) and arg.name not in made]
        results = {variableify(tensor): value for tensor in given if (value := memory.read(tensor)).name != tensor.name}
        changed = [(tensor, value) for tensor in made.values() if (value := memory.read(tensor)).name != tensor.name]
        earlier = {variableify(tensor): TensorProxy(like=tensor, tags=tensor.tags) for tensor, _ in changed}
    body = [bsym.from_bsym_swap_proxies(earlier) for bsym in (*body, *added)]
    body += [
        prims.shallow_copy.bind(earlier.get(variableify(value), value), output=tensor) for tensor, value in changed
    ]
    last = last.from_bsym_swap_proxies(results)
    raise_if_unknown(dce_bsyms(body, last.args))
    function.bound_symbols = [*body, last]
