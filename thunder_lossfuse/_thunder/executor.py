"""`lossfuse_ex`, and how it joins each of Thunder's compilations: lookasides, repairs and passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, get_args

import thunder.torch as ltorch
from thunder.core.recipe import Plugin
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor, FusionExecutor, OperatorExecutor, get_executor, register_executor
from thunder.plugins import register_plugin

from thunder_lossfuse import _kernels
from thunder_lossfuse._ops.checks import checked_budget, permits_fp8
from thunder_lossfuse._thunder import internals, patches
from thunder_lossfuse._thunder.capture import dispatch, selections, source
from thunder_lossfuse._thunder.capture.dispatch import lookaside
from thunder_lossfuse._thunder.capture.functions import OWN_FUNCTIONS, TORCH_FUNCTIONS
from thunder_lossfuse._thunder.fx import split
from thunder_lossfuse._thunder.nvfuser import NVFUSER
from thunder_lossfuse._thunder.passes.kernel_gradients import (
    sink_to_gradient_sums,
    with_kernel_gradients_planned,
    without_unread_gradients,
)
from thunder_lossfuse._thunder.passes.order import with_comments_and_rescues, with_heads_fused, with_losses_fused
from thunder_lossfuse._thunder.repairs import arithmetic, regions
from thunder_lossfuse._thunder.repairs.boundary import with_ordinary_results
from thunder_lossfuse._thunder.repairs.traces import remove_writes_from_custom_function, repaired
from thunder_lossfuse._thunder.repairs.writes import UnsupportedWriteError
from thunder_lossfuse._thunder.traces.edits import PassTransform, with_operations
from thunder_lossfuse._thunder.traces.registry import active_executors, registry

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
_Backend = Literal["auto", "nvfuser", "triton"]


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


def _join_compilations() -> None:
    patches.after_tracing(_after_tracing)
    patches.after_tracing_custom_functions(_after_tracing_a_custom_function)
    patches.spare_random_placeholders()
    if nvfuser := get_executor(NVFUSER):
        regions.keep_from(nvfuser)
    patches.catch_index(
        lambda key: registry in active_executors() and selections.is_mask(key),
        lambda tensor, mask: selections.selected(lookaside, tensor, mask),
    )
    internals.add_global_lookaside(selections.call_method, selections.call_method)
    internals.add_global_lookaside(dispatch.fill_diagonal, dispatch.fill_diagonal)
    for name, write in (*_AUGMENTED_ASSIGNMENTS.items(), ("fill_diagonal_", dispatch.fill_diagonal)):
        patches.add_tensor_method(name, write, lambda: registry in active_executors())


# It makes no fusions of its own, but only a `FusionExecutor` is shown the backward pass.
class LossFuseExecutor(OperatorExecutor, FusionExecutor):
    """The executor with a chosen back end. `lossfuse_ex` is `LossFuseExecutor("auto")`.

    Args:
        backend: "triton" for the kernels, "nvfuser" for the decompositions, or "auto" for the faster at each loss.
        memory_budget: the bytes of scratch memory for a linear layer that is fused into its loss. Less is slower.
            None takes what full speed needs.
        grad_precision: "fp8" lets that layer's gradient GEMMs take the softmax's tail in 8 bits, where that is quicker.

    Raises:
        ValueError: for any other `backend` or `grad_precision`, or a `memory_budget` that is not a positive integer.
        ImportError: for "triton" if Triton does not import.
    """

    def __init__(
        self,
        backend: _Backend = "auto",
        *,
        memory_budget: int | None = None,
        grad_precision: Literal["fp8"] | None = None,
    ) -> None:
        memory_budget = checked_budget(memory_budget)
        permits_fp8(grad_precision)
        if backend not in get_args(_Backend):
            raise ValueError(f"backend must be one of {get_args(_Backend)}, not {backend!r}")
        if backend == "triton" and (reason := _kernels.why_no_triton()):
            raise ImportError(f'backend="triton" cannot be used: {reason}')
        super().__init__(registry.name)
        self._backend, self._memory_budget, self._grad_precision = backend, memory_budget, grad_precision
        self.implmap.update(registry.implmap)
        self.opmap.update(registry.opmap)
        internals.lookasides(self).update({callee: partial(lookaside, callee) for callee in TORCH_FUNCTIONS})
        internals.lookasides(self).update(dispatch.LOOKASIDES)

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def memory_budget(self) -> int | None:
        return self._memory_budget

    @property
    def grad_precision(self) -> str | None:
        return self._grad_precision

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        bsyms = sink_to_gradient_sums(list(without_unread_gradients(trace.bound_symbols)))
        return with_operations(trace, with_kernel_gradients_planned(bsyms), "lossfuse gradient sums")


class LossFusePlugin(Plugin):
    """Puts `lossfuse_ex` ahead of a recipe's executors: `thunder.compile(model, plugins=[LossFusePlugin()])`."""

    def setup_executors(self) -> list[Executor]:
        return [lossfuse_ex]


arithmetic.install()
for _function in OWN_FUNCTIONS:
    internals.add_global_lookaside(_function, partial(lookaside, _function))
_join_compilations()
split.install()
lossfuse_ex = LossFuseExecutor()
register_executor(lossfuse_ex)
register_plugin("lossfuse", LossFusePlugin)
