"""Joins each of Thunder's compilations that has the executor: repairs its traces, and adds the transforms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import thunder.torch as ltorch
from thunder.core.trace import TraceCtx
from thunder.extend import get_executor

from thunder_lossfuse._thunder import internals, patches
from thunder_lossfuse._thunder.backends import cuts
from thunder_lossfuse._thunder.capture import selections, source
from thunder_lossfuse._thunder.capture.dispatch import lookaside
from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.passes.order import with_comments_and_rescues, with_heads_fused, with_losses_fused
from thunder_lossfuse._thunder.repairs.boundary import with_ordinary_results
from thunder_lossfuse._thunder.repairs.memory import UnsupportedWriteError
from thunder_lossfuse._thunder.repairs.traces import remove_writes_from_custom_function, repaired
from thunder_lossfuse._thunder.traces.edits import PassTransform
from thunder_lossfuse._thunder.traces.environment import active_executors
from thunder_lossfuse._thunder.traces.registry import registry

Traces = tuple[TraceCtx, TraceCtx, TraceCtx]

# Thunder's tensors lack these, so Python would bind a new tensor and leave the old one and its views unchanged.
_AUGMENTED_ASSIGNMENTS = {
    "__iand__": ltorch.bitwise_and_,
    "__ior__": ltorch.bitwise_or_,
    "__ixor__": ltorch.bitwise_xor_,
    "__imod__": ltorch.remainder_,
    "__ifloordiv__": ltorch.floor_divide_,
}
# The user's transforms may quantise, adapt or shard a linear layer, so it is fused only after them.
_FIRST, _LAST = (
    PassTransform(with_losses_fused, with_comments_and_rescues),
    PassTransform(with_heads_fused, with_ordinary_results),
)


def _after_tracing(traces: Traces, real_inputs: Callable[[], Sequence[Any]]) -> Traces:
    if registry not in active_executors():
        return traces
    patches.surround_transforms(_FIRST, _LAST)
    with _naming_the_line():
        return repaired(*traces, real_inputs)


def _after_tracing_a_custom_function(trace: TraceCtx, is_backward: bool) -> None:
    if registry in active_executors():
        with _naming_the_line():
            remove_writes_from_custom_function(trace, is_backward)


@contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except UnsupportedWriteError as error:
        where = source.of_operation(error.write)
        error.args = (f"the write in place at {where} cannot be compiled: {error}. Make a new tensor instead",)
        raise


def install() -> None:
    patches.after_tracing(_after_tracing)
    patches.after_tracing_custom_functions(_after_tracing_a_custom_function)
    patches.spare_random_links()
    if nvfuser := get_executor(NVFUSER):
        cuts.keep_from(nvfuser)
    patches.catch_index(
        lambda key: registry in active_executors() and selections.is_mask(key),
        lambda tensor, mask: selections.selected(lookaside, tensor, mask),
    )
    internals.add_global_lookaside(selections.call_method, selections.call_method)
    for name, write in _AUGMENTED_ASSIGNMENTS.items():
        patches.add_tensor_method(name, write, lambda: registry in active_executors())
