"""`lossfuse_ex`: the rules, the lookasides that emit them, and the pass that orders their backward."""

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor, OperatorExecutor, register_executor

from thunder_lossfuse import _internals
from thunder_lossfuse._capture import dispatch, fx
from thunder_lossfuse._patterns.gradient_sum import sink_to_gradient_sums
from thunder_lossfuse._patterns.transform import with_operations
from thunder_lossfuse._registry import registry


class LossFuseExecutor(OperatorExecutor, FusionExecutor):
    """It makes no fusions of its own, but only a `FusionExecutor` is shown the backward pass."""

    def __init__(self) -> None:
        super().__init__(registry.name)
        self.implmap.update(registry.implmap)
        self.opmap.update(registry.opmap)
        _internals.lookasides(self).update(dispatch.lookasides())

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        return with_operations(trace, sink_to_gradient_sums(trace.bound_symbols), "lossfuse gradient sums")


lossfuse_ex = LossFuseExecutor()
register_executor(lossfuse_ex)
fx.install()
