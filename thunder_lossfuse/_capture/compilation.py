"""Joins each of Thunder's compilations that has the executor: repairs its traces, and adds the transforms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import thunder.torch as ltorch
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform

from thunder_lossfuse import _internals
from thunder_lossfuse._capture import source
from thunder_lossfuse._environment import active_executors
from thunder_lossfuse._patterns.transform import LossFuseTransform, ProjectionTransform
from thunder_lossfuse._registry import registry
from thunder_lossfuse._repairs import custom_functions
from thunder_lossfuse._repairs.memory import UnsupportedWriteError
from thunder_lossfuse._repairs.results import with_ordinary_results
from thunder_lossfuse._repairs.traces import repaired

Traces = tuple[TraceCtx, TraceCtx, TraceCtx]

# Thunder's tensors lack these, so Python would bind a new tensor and leave the old one and its views unchanged.
_AUGMENTED_ASSIGNMENTS = {
    "__iand__": ltorch.bitwise_and_,
    "__ior__": ltorch.bitwise_or_,
    "__ixor__": ltorch.bitwise_xor_,
    "__imod__": ltorch.remainder_,
    "__ifloordiv__": ltorch.floor_divide_,
}


class _OrdinaryResults(Transform):
    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        return with_ordinary_results(computation_trace)


def _after_tracing(traces: Traces, real_inputs: Callable[[], Sequence[Any]]) -> Traces:
    if registry not in active_executors():
        return traces
    _internals.add_transform_once(LossFuseTransform)
    _internals.add_transform_once(ProjectionTransform, last=True)
    _internals.add_transform_once(_OrdinaryResults, last=True)
    with _naming_the_line():
        return repaired(*traces, real_inputs)


def _after_tracing_a_custom_function(trace: TraceCtx, is_backward: bool) -> None:
    if registry in active_executors():
        with _naming_the_line():
            custom_functions.remove_writes(trace, is_backward)


@contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except UnsupportedWriteError as error:
        where = source.of_operation(error.write)
        error.args = (f"the write in place at {where} cannot be compiled: {error}. Make a new tensor instead",)
        raise


def install() -> None:
    _internals.after_tracing(_after_tracing)
    _internals.after_tracing_custom_functions(_after_tracing_a_custom_function)
    for name, write in _AUGMENTED_ASSIGNMENTS.items():
        _internals.add_tensor_method(name, write, lambda: registry in active_executors())
