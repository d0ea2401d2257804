"""The order of the rewrites, as two of Thunder's transforms."""

from collections.abc import Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform, dce

from thunder_lossfuse import _internals
from thunder_lossfuse._backends.rescue import with_rescue
from thunder_lossfuse._patterns.checkpoints import with_checkpoints_opened
from thunder_lossfuse._patterns.comments import with_comments
from thunder_lossfuse._patterns.detach import stop_gradients_at_detach
from thunder_lossfuse._patterns.edits import with_operations
from thunder_lossfuse._patterns.neighbours import with_neighbours_considered
from thunder_lossfuse._patterns.operands import with_steps_absorbed
from thunder_lossfuse._patterns.projection import with_heads_merged
from thunder_lossfuse._patterns.readouts.merge import with_readouts
from thunder_lossfuse._patterns.readouts.weights import with_known_weights
from thunder_lossfuse._patterns.whole_heads import note_whole_heads

_REWRITTEN = "lossfuse patterns"


def rewritten_trace(traces: Sequence[TraceCtx]) -> TraceCtx:
    """Of one compilation's traces, the one after our rewrites; the first if there were none."""
    return next((trace for trace in traces[::-1] if _internals.pass_that_made(trace) == _REWRITTEN), traces[0])


def _pruned(trace: TraceCtx, bsyms: Sequence[BoundSymbol]) -> TraceCtx:
    """With those of these operations that are needed."""
    pruned = dce(with_operations(trace, bsyms, _REWRITTEN))
    return with_operations(pruned, pruned.bound_symbols, _REWRITTEN)


class LossFuseTransform(Transform):
    def transform_traces_pre_prologue(
        self, prologue_trace: TraceCtx, computation_trace: TraceCtx, epilogue_trace: TraceCtx, **kwargs: Any
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        trace = _pruned(computation_trace, list(with_checkpoints_opened(computation_trace.bound_symbols)))
        stop_gradients_at_detach(trace.bound_symbols)
        trace = _pruned(trace, with_steps_absorbed(trace))
        return prologue_trace, _pruned(trace, with_neighbours_considered(trace)), epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        bsyms = [with_rescue(bsym) for bsym in with_comments(computation_trace)]
        return with_operations(computation_trace, bsyms, "lossfuse comments and rescues")


class ProjectionTransform(Transform):
    """Runs after the user's transforms, which may quantise, adapt or shard the linear layer that it removes."""

    def transform_traces_pre_prologue(
        self, prologue_trace: TraceCtx, computation_trace: TraceCtx, epilogue_trace: TraceCtx, **kwargs: Any
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        trace = computation_trace
        if merged := with_readouts(trace):
            trace = _pruned(trace, merged)
            trace = _pruned(trace, with_known_weights(trace))
        if merged := with_heads_merged(trace):
            trace = _pruned(trace, merged)
        note_whole_heads(trace.bound_symbols)
        return prologue_trace, trace, epilogue_trace
