"""Gives each operator the operands that it reads and saves, from before the steps that it absorbs."""

from thunder.core import dtypes
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_lossfuse._patterns.absorb import Absorber
from thunder_lossfuse._patterns.dataflow import Dataflow
from thunder_lossfuse._patterns.edits import grad_enabled, in_place_of
from thunder_lossfuse._patterns.steps import Kind, is_detached, step_before
from thunder_lossfuse._rules import softmax
from thunder_lossfuse._rules.operators import is_operator


def with_steps_absorbed(trace: TraceCtx) -> list[BoundSymbol]:
    trains = any(isinstance(arg, TensorProxy) and arg.requires_grad for arg in trace.args)
    flow = Dataflow(trace.bound_symbols)
    for position, bsym in enumerate(trace.bound_symbols):
        if is_operator(bsym.sym):
            flow.replace(position, _rewritten(bsym, flow, from_trace(trace), trains))
    return flow.operations()


def _rewritten(bsym: BoundSymbol, flow: Dataflow, scratch: TraceCtx, trains: bool) -> list[BoundSymbol]:
    with tracectx(scratch), grad_enabled():
        absorber = Absorber(bsym, flow)
        absorber.absorb()
        if trains and not is_detached(bsym.output) and bsym.sym is not softmax.softmax:
            for operand in absorber.operands:
                if operand is not None and dtypes.is_float_dtype(operand.dtype):
                    _recompute_from_narrow_source(operand, flow)
        if not absorber.changed:
            return [bsym]
        result = absorber.trace()
    return in_place_of(bsym, scratch.bound_symbols, {variableify(result): bsym.output})


def _recompute_from_narrow_source(tensor: TensorProxy, flow: Dataflow) -> None:
    """If `tensor` comes cheaply from an upcast, has the backward pass redo that, so the narrow tensor is saved."""
    chain = []
    while (step := step_before(tensor, flow)) and step.kind not in (Kind.DOWNCAST, Kind.SOFTMAX, Kind.LOG_SOFTMAX):
        if flow.is_returned(tensor):
            return  # it stays alive anyway
        chain.append(tensor)
        if step.kind is Kind.UPCAST:
            for wide in chain:
                wide.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
            return
        tensor = step.source
