"""`lossfuse_ex`: the operators, the lookasides that emit them, and the passes that arrange their backward."""

from functools import partial
from typing import Literal, get_args

from thunder.core.recipe import Plugin
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor, FusionExecutor, OperatorExecutor, register_executor
from thunder.plugins import register_plugin

from thunder_lossfuse import _kernels
from thunder_lossfuse._ops.arguments import checked_budget
from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.capture import compilation, heads
from thunder_lossfuse._thunder.capture.dispatch import lookaside
from thunder_lossfuse._thunder.capture.functions import OWN_FUNCTIONS, TORCH_FUNCTIONS
from thunder_lossfuse._thunder.fx import split
from thunder_lossfuse._thunder.operators import token_arithmetic
from thunder_lossfuse._thunder.passes.kernel_gradients import (
    sink_to_gradient_sums,
    with_kernel_gradients_planned,
    without_unread_gradients,
)
from thunder_lossfuse._thunder.traces.edits import with_operations
from thunder_lossfuse._thunder.traces.registry import registry

_Backend = Literal["auto", "nvfuser", "triton"]


# It makes no fusions of its own, but only a `FusionExecutor` is shown the backward pass.
class LossFuseExecutor(OperatorExecutor, FusionExecutor):
    """The executor with a chosen back end. `lossfuse_ex` is `LossFuseExecutor("auto")`.

    Args:
        backend: "triton" for the kernels, "nvfuser" for the decompositions, or "auto" for the faster at each loss.
        memory_budget: the bytes of scratch memory for a linear layer that is fused into its loss. Less is slower.
            None takes what full speed needs.

    Raises:
        ValueError: for any other `backend`, or a `memory_budget` that is not a positive integer.
        ImportError: for "triton" if Triton does not import.
    """

    def __init__(self, backend: _Backend = "auto", *, memory_budget: int | None = None) -> None:
        memory_budget = checked_budget(memory_budget)
        if backend not in get_args(_Backend):
            raise ValueError(f"backend must be one of {get_args(_Backend)}, not {backend!r}")
        if backend == "triton" and (reason := _kernels.why_no_triton()):
            raise ImportError(f'backend="triton" cannot be used: {reason}')
        super().__init__(registry.name)
        self._backend, self._memory_budget = backend, memory_budget
        self.implmap.update(registry.implmap)
        self.opmap.update(registry.opmap)
        internals.lookasides(self).update({callee: partial(lookaside, callee) for callee in TORCH_FUNCTIONS})
        internals.lookasides(self).update(heads.LOOKASIDES)

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def memory_budget(self) -> int | None:
        return self._memory_budget

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        bsyms = sink_to_gradient_sums(list(without_unread_gradients(trace.bound_symbols)))
        return with_operations(trace, with_kernel_gradients_planned(bsyms), "lossfuse gradient sums")


class LossFusePlugin(Plugin):
    """Puts `lossfuse_ex` ahead of a recipe's executors: `thunder.compile(model, plugins=[LossFusePlugin()])`."""

    def setup_executors(self) -> list[Executor]:
        return [lossfuse_ex]


token_arithmetic.install()
for _function in OWN_FUNCTIONS:
    internals.add_global_lookaside(_function, partial(lookaside, _function))
compilation.install()
split.install()
lossfuse_ex = LossFuseExecutor()
register_executor(lossfuse_ex)
register_plugin("lossfuse", LossFusePlugin)
