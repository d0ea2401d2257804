"""The order of the passes."""

from collections.abc import Iterator, Sequence
from functools import partial

import thunder.torch as ltorch
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag
from thunder.core.transform_common import dce

from thunder_lossfuse._thunder import internals
from thunder_lossfuse._thunder.operators import LABEL_LOSSES, kl_div, log_softmax, logsumexp
from thunder_lossfuse._thunder.passes.absorb import absorb_steps, merge_head, with_losses_rewritten
from thunder_lossfuse._thunder.passes.derived import with_heads_derived
from thunder_lossfuse._thunder.passes.neighbours import with_neighbours_considered
from thunder_lossfuse._thunder.passes.readouts.merge import with_readouts
from thunder_lossfuse._thunder.passes.readouts.weights import with_known_weights
from thunder_lossfuse._thunder.passes.refusals import note_whole_heads
from thunder_lossfuse._thunder.repairs.arithmetic import with_scalars_broadcast
from thunder_lossfuse._thunder.repairs.regions import with_rescue
from thunder_lossfuse._thunder.repairs.sizes import with_sizes_hoisted
from thunder_lossfuse._thunder.traces.dataflow import stop_gradients_at_detach, tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import opened, with_operations
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.sites import sites_within, walk

_REWRITTEN = "lossfuse patterns"
_LOSSES = (*LABEL_LOSSES, log_softmax, logsumexp, kl_div)  # a softmax alone is mostly attention


def rewritten_trace(traces: Sequence[TraceCtx]) -> TraceCtx:
    """Finds the trace after our passes among one compilation's, or the first if they did not run."""
    return next((trace for trace in traces[::-1] if internals.pass_that_made(trace) == _REWRITTEN), traces[0])


def _pruned(trace: TraceCtx, bsyms: Sequence[BoundSymbol]) -> TraceCtx:
    """Makes a trace of those operations whose results are needed."""
    pruned = dce(with_operations(trace, bsyms, _REWRITTEN))
    return with_operations(pruned, pruned.bound_symbols, _REWRITTEN)


def with_losses_fused(trace: TraceCtx) -> TraceCtx:
    trace = _pruned(trace, list(with_checkpoints_opened(trace.bound_symbols)))
    stop_gradients_at_detach(trace.bound_symbols)
    trains = any(isinstance(arg, TensorProxy) and arg.requires_grad for arg in trace.args)
    trace = _pruned(trace, with_losses_rewritten(trace, partial(absorb_steps, trains)))
    return _pruned(trace, list(with_neighbours_considered(trace)))


def with_heads_fused(trace: TraceCtx) -> TraceCtx:
    if using_symbolic_values():
        trace = with_operations(trace, list(with_sizes_hoisted(trace)), _REWRITTEN)
    trace = with_heads_derived(trace, _with_heads_merged)
    note_whole_heads(trace.bound_symbols)
    return trace


def _with_heads_merged(trace: TraceCtx, bsyms: Sequence[BoundSymbol]) -> TraceCtx:
    if bsyms is not trace.bound_symbols:
        trace = with_scalars_broadcast(_pruned(trace, bsyms))
    if merged := with_readouts(trace):
        trace = with_scalars_broadcast(_pruned(trace, merged))  # a reader's formula may hold one
        trace = _pruned(trace, with_known_weights(trace))
    return _pruned(trace, with_losses_rewritten(trace, merge_head))


def with_comments_and_rescues(final: TraceCtx) -> TraceCtx:
    direction = " backward" if TraceTag.BACKWARD in final.tags else ""
    named, bsyms = set(), []
    for bsym in final.bound_symbols:
        sites = [site for site in sites_within(bsym) if not site.fallback]
        lines = [f"lossfuse: {s.loss}{direction}, {s.source}" for s in sites if bsym.sym.is_fusion or s not in named]
        named.update(sites)
        bsyms.append(with_rescue(bsym.from_bsym(header=lines) if lines else bsym))
    return with_operations(final, bsyms, "lossfuse comments and rescues")


def with_checkpoints_opened(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    """Opens those that hold a loss or make its logits. `thunderfx` leaves each as one operation, unlike `jit`."""
    flow, logits = Knowledge(bsyms), set[str]()  # and what they are made from, back to the linear layer
    for bsym in reversed(bsyms):
        passes_logits_on = any(
            result.name in logits and not flow.known(result).is_product for result in tensor_outputs(bsym)
        )
        if bsym.sym in _LOSSES or (passes_logits_on and bsym.sym is not ltorch.checkpoint):
            logits.update(tensor.name for tensor in tensor_inputs(bsym)[: 1 + (bsym.sym is kl_div)])
    for bsym in bsyms:
        makes_logits = any(result.name in logits for result in tensor_outputs(bsym))
        is_wanted = bsym.sym is ltorch.checkpoint and (makes_logits or any(b.sym in _LOSSES for b in walk(bsym)))
        yield from with_checkpoints_opened(opened(bsym)) if is_wanted else [bsym]
