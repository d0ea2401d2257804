"""Replaces edited, transposed or joined logits with those of derived heads, where that spares all the logits.

Whether it does shows only once the heads are merged into their losses. So this tries, and undoes what has not paid.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace

from thunder_lossfuse._core.query import are_linear
from thunder_lossfuse._core.tensors import cast, detached, reshape
from thunder_lossfuse._recognition.derived import Derived, Later, layer_behind, logits_at, of_operand
from thunder_lossfuse._recognition.layers import heads_of, why_not_in_chunks
from thunder_lossfuse._recognition.logits import Logits
from thunder_lossfuse._recognition.readers import GATHER
from thunder_lossfuse._recognition.records import Kind, Known, Refusal
from thunder_lossfuse._recognition.values import Reader
from thunder_lossfuse._thunder.passes import refusals
from thunder_lossfuse._thunder.passes.refusals import SEPARATE, WHOLE
from thunder_lossfuse._thunder.traces.dataflow import tensor_inputs, tensor_outputs
from thunder_lossfuse._thunder.traces.edits import in_place_of, recorded
from thunder_lossfuse._thunder.traces.knowledge import Knowledge
from thunder_lossfuse._thunder.traces.registry import DERIVED, is_operator
from thunder_lossfuse._thunder.traces.sites import Site, own_site, site_of

Merge = Callable[[TraceCtx, Sequence[BoundSymbol]], TraceCtx]  # takes the trace, and the operations to put into it


@dataclass
class _Attempt:
    operation: BoundSymbol  # that it replaces
    logits: list[TensorProxy]  # that must all vanish: those of its sources' layers, and then the derived ones

    def first_left_in(self, flow: Knowledge) -> TensorProxy | None:
        return next((logits for logits in self.logits if flow.producer(logits)), None)


def with_heads_derived(trace: TraceCtx, merge: Merge) -> TraceCtx:
    """An operation whose attempt fails gets the reason as a tag, which hides it from the table."""
    sites = {site: copy(site) for bsym in trace.bound_symbols if (site := own_site(bsym))}
    reasons: dict[Site, str] = {}  # from the attempt that came furthest
    while True:
        for site, before in sites.items():
            vars(site).update(vars(before), fused=before.fused.copy(), notes=before.notes.copy())
        bsyms, attempts = _attempted(trace)
        merged = merge(trace, bsyms if attempts else trace.bound_symbols)
        flow = Knowledge(merged.bound_symbols if attempts else ())
        if not (failed := [(own, left) for own in attempts if (left := own.first_left_in(flow)) is not None]):
            break
        for attempt, left in failed:
            found = dict(_losses_kept_from(left, flow)) if left is attempt.logits[-1] else {}
            reasons = found | reasons
            attempt.operation.tags.add(Refusal(next(iter(found.values()), refusals.of_readers(left, flow, ()))))
    for site, reason in reasons.items():
        if "linear" not in site.fused:
            site.notes = [note for note in site.notes if not note.startswith((SEPARATE, WHOLE))] + [SEPARATE + reason]
    return merged


def _attempted(trace: TraceCtx) -> tuple[list[BoundSymbol], list[_Attempt]]:
    bsyms, flow = trace.bound_symbols, Knowledge(trace.bound_symbols)
    wanted = _before_readers(bsyms, flow)
    results = (result for bsym in bsyms for result in tensor_outputs(bsym) if result.name in wanted)
    if not any(flow.known(result).fact(Derived) for result in results):
        return bsyms, []
    attempts, with_entries_replaced = list[_Attempt](), set[str]()
    for position, bsym in enumerate(bsyms):
        flow.replace(position, [bsym])  # what is known of its operands may have changed
        if getattr(bsym.output, "name", None) not in wanted or not (derived := _usable(flow.known(bsym.output), flow)):
            continue
        roots = [source.root.tensor for source in derived.sources]
        for producer in filter(None, map(flow.producer, roots)):
            producer.tags.add(refusals.HAS_DERIVED_HEADS)
        with recorded(from_trace(trace)) as traced:
            logits, result = _traced(derived, flow.known(bsym.output))
        flow.replace(position, in_place_of(bsym, traced, [(result, bsym.output)]))
        attempts.append(_Attempt(bsym, [*roots, logits]))
        if any(edits and edits.replaces for edits in derived.derivation.edits):
            with_entries_replaced.update(root.name for root in roots)
    for position, bsym in enumerate(bsyms):
        if reader := _gather_of(with_entries_replaced, bsym, flow):
            with recorded(from_trace(trace)) as traced:
                result = _by_dot_products(reader)
            flow.replace(position, in_place_of(bsym, traced, [(result, bsym.output)]))
    return flow.operations(), attempts


def _traced(derived: Derived, result: Known) -> tuple[TensorProxy, TensorProxy]:
    """Returns the derived logits, and what stands for the result."""
    heads = derived.heads([heads_of(source.root.linear)[0] for source in derived.sources if source.root.linear])
    value = logits = DERIVED(tuple(map(tuple, heads)), derived.derivation)
    for step in derived.steps:
        value = _after(step, value, result)
    return logits, _as_result(value, result)


def _as_result(value: TensorProxy, result: Known) -> TensorProxy:
    """It is an operation of its own, which can take the result's name."""
    return detached(value) if result.is_detached else ltorch.contiguous(value)


def _after(step: Later, logits: TensorProxy, result: Known) -> TensorProxy:
    match step.kind:
        case Kind.UPCAST:
            return ltorch.to(logits, result.dtype)
        case Kind.RESHAPE:
            return ltorch.reshape(logits, tuple(result.shape))
        case Kind.SCALE:
            return ltorch.mul(logits, step.scale)
    return ltorch.tanh(logits) if step.kind is Kind.TANH else ltorch.sigmoid(logits)


def _before_readers(bsyms: Sequence[BoundSymbol], flow: Knowledge) -> set[str]:
    """Names the tensors from which a loss or another reader gets its logits."""
    found = set[str]()
    for bsym in reversed(bsyms):
        results = tensor_outputs(bsym)
        is_reader = is_operator(bsym.sym) or any(flow.known(result).fact(Reader) for result in results)
        if is_reader or any(result.name in found for result in results):
            found.update(tensor.name for tensor in refusals.sources_of_logits(bsym))
    return found


def _usable(known: Known, flow: Knowledge) -> Derived | None:
    derived = known.fact(Derived)
    if derived is None or (known.linear and not why_not_in_chunks(known.linear, known)):
        return None
    tensors = [own.tensor for own in (*derived.constants, *derived.row_scales)]
    if not all(type(own) is TensorProxy and (not own.ndim or own.device == known.tensor.device) for own in tensors):
        return None
    return None if any(refusals.of_layer(source.root, flow) for source in derived.sources) else derived


def _gather_of(roots: set[str], bsym: BoundSymbol, flow: Knowledge) -> Reader | None:
    """Finds the label's logit from which a margin is computed. Alone, it is not worth a pass over a head."""
    reader = flow.known(bsym.output).fact(Reader) if isinstance(bsym.output, TensorProxy) else None
    if reader is None or reader.name != GATHER or (reader.values[0].name, reader.values[0].width) != ("logit", None):
        return None
    (logits,) = reader.logits
    is_product = logits.root.tensor.name in roots and are_linear(logits.edits)
    return reader if is_product and isinstance(layer_behind(logits.operand), Logits) else None


def _by_dot_products(gather: Reader) -> TensorProxy:
    (value,), bound, result = gather.values, gather.bind(), gather.result
    assert value.p.root.linear
    head = of_operand(heads_of(value.p.root.linear)[0], value.p)
    found = bound.finish(value.of_operand(logits_at(head, bound.label, value.p.scaling, gather.dtype)))
    return _as_result(reshape(cast(found, result.dtype), result.shape), result)


def _losses_kept_from(logits: TensorProxy, flow: Knowledge) -> Iterator[tuple[Site, str]]:
    """Yields each loss that reads these logits whole, with the reason."""
    for loss in flow.operations():
        for operand in tensor_inputs(loss)[:2] if is_operator(loss.sym) else ():
            if (way := refusals.way_from_layer(operand, flow)) and way[0].tensor.name == logits.name:
                yield site_of(loss), refusals.of_way(way, loss, flow)
