"""The trace transform: rewrites before autodiff, and comments that name our operations in the final traces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from thunder.core import dtypes
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, TraceTag, from_trace, tracectx
from thunder.core.transform_common import Transform, dce

from thunder_lossfuse._patterns.absorb import LABEL_LOSSES, Absorber
from thunder_lossfuse._patterns.checkpoints import with_checkpoints_opened
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._patterns.edits import grad_enabled, in_place_of
from thunder_lossfuse._patterns.neighbours import fusible_neighbours, is_input
from thunder_lossfuse._patterns.products import WeightedSum, find_weighted_sum
from thunder_lossfuse._patterns.projection import ProjectionAbsorber
from thunder_lossfuse._patterns.readouts.merge import with_readouts
from thunder_lossfuse._patterns.readouts.weights import with_known_weights
from thunder_lossfuse._patterns.saved import recompute_from_narrow_source, snapshot
from thunder_lossfuse._patterns.steps import DETACH, is_detached
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._rules.cross_entropy import cross_entropy, takes_kernels
from thunder_lossfuse._rules.operators import is_operator
from thunder_lossfuse._sites import own_site, sites_within

_REWRITTEN = "lossfuse patterns"


def rewritten_trace(traces: Sequence[TraceCtx]) -> TraceCtx:
    """Of one compilation's traces, the one after our rewrites; the first if there were none."""
    return next(
        (trace for trace in traces[::-1] if getattr(trace.get_provenance(), "pss", "") == _REWRITTEN), traces[0]
    )


def with_operations(trace: TraceCtx, bsyms: Sequence[BoundSymbol], provenance: str) -> TraceCtx:
    result = from_trace(trace)
    result.bound_symbols = list(bsyms)
    result.set_provenance(TraceProvenance(provenance))
    return result


class LossFuseTransform(Transform):
    def transform_traces_pre_prologue(
        self, prologue_trace: TraceCtx, computation_trace: TraceCtx, epilogue_trace: TraceCtx, **kwargs: Any
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        opened = list(with_checkpoints_opened(computation_trace.bound_symbols))
        trace = dce(with_operations(computation_trace, opened, _REWRITTEN))
        _stop_gradients_at_detach(trace.bound_symbols)
        trains = any(isinstance(arg, TensorProxy) and arg.requires_grad for arg in trace.args)
        flow = Dataflow(trace.bound_symbols)
        for position, bsym in enumerate(trace.bound_symbols):
            if is_operator(bsym.sym):
                flow.replace(position, _rewritten(bsym, position, flow, from_trace(trace), trains))
        trace = dce(with_operations(trace, flow.operations(), _REWRITTEN))
        trace = dce(with_operations(trace, _with_neighbours_considered(trace), _REWRITTEN))
        return prologue_trace, with_operations(trace, trace.bound_symbols, _REWRITTEN), epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        direction = " backward" if TraceTag.BACKWARD in computation_trace.tags else ""
        named, bsyms = set(), []
        for bsym in computation_trace.bound_symbols:
            sites = [site for site in sites_within(bsym) if not site.fallback]
            lines = [
                f"lossfuse: {s.loss}{direction}, {s.source}" for s in sites if bsym.sym.is_fusion or s not in named
            ]
            named.update(sites)
            bsyms.append(bsym.from_bsym(header=lines) if lines else bsym)
        return with_operations(computation_trace, bsyms, "lossfuse comments") if named else computation_trace


class ProjectionTransform(Transform):
    """Runs after the user's transforms, which may quantise, adapt or shard the linear layer that it removes."""

    def transform_traces_pre_prologue(
        self, prologue_trace: TraceCtx, computation_trace: TraceCtx, epilogue_trace: TraceCtx, **kwargs: Any
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx]:
        trace = computation_trace
        if merged := with_readouts(trace):
            trace = dce(with_operations(trace, merged, _REWRITTEN))
            trace = with_operations(trace, with_known_weights(trace), _REWRITTEN)
        flow, changed = Dataflow(trace.bound_symbols), bool(merged)
        for position, bsym in enumerate(trace.bound_symbols):
            if bsym.sym is not cross_entropy:
                continue
            with tracectx(scratch := from_trace(trace)), grad_enabled():
                absorber = ProjectionAbsorber(bsym, flow)
                absorber.absorb()
                if absorber.changed:
                    changed, renamed = True, {variableify(absorber.trace()): bsym.output}
                    flow.replace(position, in_place_of(bsym, scratch.bound_symbols, renamed))
        if changed:
            trace = dce(with_operations(trace, flow.operations(), _REWRITTEN))
            trace = with_operations(trace, trace.bound_symbols, _REWRITTEN)
        return prologue_trace, trace, epilogue_trace


def _stop_gradients_at_detach(bsyms: Sequence[BoundSymbol]) -> None:
    """Thunder differentiates `detach` to zeros at run time, so a loss would compute a gradient just for that."""
    before_a_loss, after_a_loss = (bsyms[::-1], tensor_outputs, tensor_inputs), (bsyms, tensor_inputs, tensor_outputs)
    for ordered, near_side, far_side in (before_a_loss, after_a_loss):
        reached: set[str] = set()
        for bsym in ordered:
            if is_operator(bsym.sym) or any(tensor.name in reached for tensor in near_side(bsym)):
                reached.update(tensor.name for tensor in far_side(bsym))
                if bsym.sym in DETACH:
                    bsym.output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)


def _rewritten(bsym: BoundSymbol, position: int, flow: Dataflow, scratch: TraceCtx, trains: bool) -> list[BoundSymbol]:
    with tracectx(scratch), grad_enabled():
        absorber = Absorber(bsym, flow)
        absorber.absorb()
        if trains and not is_detached(bsym.output):
            for index, operand in enumerate(absorber.operands):
                if operand is None:
                    continue
                # Rearranged labels are new to `flow`, and may be a view of the given ones.
                is_labels = index == 1 and bsym.sym in LABEL_LOSSES
                if flow.is_overwritten_after(bsym.args[1] if is_labels else operand, position):
                    absorber.operands[index], absorber.changed = snapshot(operand), True
                elif bsym.sym is not softmax.softmax and dtypes.is_float_dtype(operand.dtype):
                    recompute_from_narrow_source(operand, flow)
        if not absorber.changed:
            return [bsym]
        result = absorber.trace()
    return in_place_of(bsym, scratch.bound_symbols, {variableify(result): bsym.output})


def _with_neighbours_considered(trace: TraceCtx) -> list[BoundSymbol]:
    """Marks the operators that nvFuser has nothing to fuse with, or merges a neighbour into their kernels."""
    flow = Dataflow(trace.bound_symbols)
    for position, bsym in enumerate(trace.bound_symbols):
        if not is_operator(bsym.sym):
            continue
        neighbours = fusible_neighbours(bsym, flow)
        *operands, options = bsym.args
        options = replace(options, stands_alone=not neighbours)
        if bsym.sym is cross_entropy:
            options = replace(options, labels_are_inputs=is_input(operands[1], flow))
        marked = bsym.from_bsym(args=(*operands, options))
        flow.replace(position, [marked])
        if match := find_weighted_sum(marked, flow):
            _merge(match, all(neighbour is match.product for neighbour in neighbours), flow, from_trace(trace))
    return flow.operations()


def _merge(match: WeightedSum, stands_alone: bool, flow: Dataflow, scratch: TraceCtx) -> None:
    """Only where the kernels would take the merged operation."""
    scores, *_, options = match.loss.args
    if not takes_kernels(scores, replace(options, stands_alone=stands_alone)):
        return
    originals = match.loss.output, match.total.output
    with tracectx(scratch), grad_enabled(), langctx(Languages.CLANG):
        results = match.trace()
    for original in (*originals, match.product.output):
        flow.replace(flow.position(original), [])
    renamed = {variableify(result): original for result, original in zip(results, originals, strict=True)}
    flow.replace(match.position, in_place_of(match.loss, scratch.bound_symbols, renamed))
    if site := own_site(match.loss):
        site.fused.append("weighted sum")
