"""`lossfuse_ex`: the rules, the lookasides that emit them, and the passes that arrange their backward."""

from typing import Literal, get_args

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor, OperatorExecutor, register_executor

from thunder_lossfuse import _internals, _kernels
from thunder_lossfuse._capture import compilation, dispatch, fx, own_functions
from thunder_lossfuse._library.arguments import check_budget
from thunder_lossfuse._patterns.edits import with_operations
from thunder_lossfuse._patterns.gradient_sum import sink_to_gradient_sums
from thunder_lossfuse._patterns.kernel_gradients import settle_kernel_gradients
from thunder_lossfuse._patterns.wanted_gradients import settle_chunked_gradients, settle_eager_calls
from thunder_lossfuse._registry import registry
from thunder_lossfuse._rules import token_arithmetic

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
        check_budget(memory_budget)
        if backend not in get_args(_Backend):
            raise ValueError(f"backend must be one of {get_args(_Backend)}, not {backend!r}")
        if backend == "triton" and (reason := _kernels.why_no_triton()):
            raise ImportError(f'backend="triton" cannot be used: {reason}')
        super().__init__(registry.name)
        self._backend, self._memory_budget = backend, memory_budget
        self.implmap.update(registry.implmap)
        self.opmap.update(registry.opmap)
        _internals.lookasides(self).update(dispatch.lookasides())

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def memory_budget(self) -> int | None:
        return self._memory_budget

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        bsyms = settle_eager_calls(settle_chunked_gradients(trace.bound_symbols))
        bsyms = settle_kernel_gradients(sink_to_gradient_sums(bsyms))
        return with_operations(trace, bsyms, "lossfuse gradient sums")


token_arithmetic.install()
own_functions.install()
compilation.install()
lossfuse_ex = LossFuseExecutor()
register_executor(lossfuse_ex)
fx.install()
