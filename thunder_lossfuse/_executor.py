"""`lossfuse_ex`: the rules, the lookasides that emit them, and the passes that arrange their backward."""

from typing import Literal, get_args

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor, OperatorExecutor, register_executor

from thunder_lossfuse import _internals, _kernels
from thunder_lossfuse._capture import dispatch, fx
from thunder_lossfuse._patterns.gradient_sum import sink_to_gradient_sums
from thunder_lossfuse._patterns.kernel_gradients import settle_kernel_gradients
from thunder_lossfuse._patterns.transform import with_operations
from thunder_lossfuse._patterns.writes import count_fused_writes
from thunder_lossfuse._registry import registry

_Backend = Literal["auto", "nvfuser", "triton"]


# It makes no fusions of its own, but only a `FusionExecutor` is shown the backward pass.
class LossFuseExecutor(OperatorExecutor, FusionExecutor):
    """The executor with a chosen back end. `lossfuse_ex` is `LossFuseExecutor("auto")`.

    Args:
        backend: "triton" for the kernels, "nvfuser" for the decompositions, or "auto" for the faster at each loss.

    Raises:
        ValueError: for any other `backend`.
        ImportError: for "triton" if Triton does not import.
    """

    def __init__(self, backend: _Backend = "auto") -> None:
        if backend not in get_args(_Backend):
            raise ValueError(f"backend must be one of {get_args(_Backend)}, not {backend!r}")
        if backend == "triton" and (reason := _kernels.why_no_triton()):
            raise ImportError(f'backend="triton" cannot be used: {reason}')
        super().__init__(registry.name)
        self._backend = backend
        self.implmap.update(registry.implmap)
        self.opmap.update(registry.opmap)
        _internals.lookasides(self).update(dispatch.lookasides())

    @property
    def backend(self) -> str:
        return self._backend

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        count_fused_writes(trace.bound_symbols)
        bsyms = settle_kernel_gradients(sink_to_gradient_sums(trace.bound_symbols))
        return with_operations(trace, bsyms, "lossfuse gradient sums")


lossfuse_ex = LossFuseExecutor()
register_executor(lossfuse_ex)
fx.install()
