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

from thunder_lossfuse._core.tensors import cast, detached, reshape
from thunder_lossfuse._recognition.derived import Derived, Later, logits_at, of_operand
from thunder_lossfuse._recognition.layers import heads_of, why_not_in_chunks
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
    flow, attempts, replaces = Knowledge(trace.bound_symbols), list[_Attempt](), set[str]()
    wanted = set(_before_readers(trace.bound_symbols, flow))
    for position, bsym in enumerate(trace.bound_symbols):
        flow.replace(position, [bsym])  # what is known of its operands may have changed
        known = flow.known(bsym.output) if isinstance(bsym.output, TensorProxy) else None
        if known is None or bsym.output.name not in wanted or not (derived := _usable(known, flow)):
            continue
        roots = [source.root for source in derived.sources]
        with recorded(from_trace(trace)) as traced:
            heads = derived.heads([heads_of(root.linear)[0] for root in roots if root.linear])
            result = logits = DERIVED(tuple(map(tuple, heads)), derived.derivation)
            for step in derived.steps:
                result = _after(step, result, known)
            # An operation of its own, which can take the name and leave the derived logits theirs.
            result = detached(result) if known.is_detached else ltorch.contiguous(result)
        flow.replace(position, in_place_of(bsym, traced, [(result, bsym.output)]))
        for root in roots:
            producer = flow.producer(root.tensor)
            assert producer
            producer.tags.add(refusals.HAS_DERIVED_HEADS)
        attempts.append(_Attempt(bsym, [*(root.tensor for root in roots), logits]))
        replaces.update(
            root.tensor.name for root in roots if any(own and own.replaces for own in derived.derivation.edits)
        )
    for position, bsym in enumerate(trace.bound_symbols) if replaces else ():
        _gather_by_dot_products(trace, position, bsym, replaces, flow)
    return flow.operations(), attempts


def _after(step: Later, logits: TensorProxy, result: Known) -> TensorProxy:
    match step.kind:
        case Kind.UPCAST:
            return ltorch.to(logits, result.dtype)
        case Kind.RESHAPE:
            return ltorch.reshape(logits, tuple(result.shape))
        case Kind.SCALE:
            return ltorch.mul(logits, step.scale)
    return ltorch.tanh(logits) if step.kind is Kind.TANH else ltorch.sigmoid(logits)


def _before_readers(bsyms: Sequence[BoundSymbol], flow: Knowledge) -> Iterator[str]:
    """Names the tensors from which a loss or another reader gets its logits."""
    found = set[str]()
    for bsym in reversed(bsyms):
        results = tensor_outputs(bsym)
        is_reader = is_operator(bsym.sym) or any(flow.known(result).fact(Reader) for result in results)
        if is_reader or any(result.name in found for result in results):
            found.update(tensor.name for tensor in refusals.sources_of_logits(bsym))
    return iter(found)


def _usable(known: Known, flow: Knowledge) -> Derived | None:
    derived = known.fact(Derived)
    if derived is None or (known.linear and not why_not_in_chunks(known.linear, known)):
        return None
    tensors = [own.tensor for own in (*derived.constants, *derived.row_scales)]
    if not all(type(own) is TensorProxy and (not own.ndim or own.device == known.tensor.device) for own in tensors):
        return None
    return None if any(refusals.of_layer(source.root, flow) for source in derived.sources) else derived


def _gather_by_dot_products(
    trace: TraceCtx, position: int, bsym: BoundSymbol, roots: set[str], flow: Knowledge
) -> None:
    """A margin is computed from the label's logit, which alone is not worth a pass over a head."""
    known = flow.known(bsym.output) if isinstance(bsym.output, TensorProxy) else None
    if known is None or not (reader := known.fact(Reader)) or reader.name != GATHER or reader.values[1:]:
        return
    (value,), (logits,) = reader.values, reader.logits
    if (
        value.name != "logit"
        or value.width
        or logits.root.tensor.name not in roots
        or not (linear := logits.root.linear)
    ):
        return
    if (logits.row_scale and (logits.scaling.cap or linear.bias)) or not linear.may_teach:
        return
    with recorded(from_trace(trace)) as traced:
        bound = reader.bind()
        head = of_operand(heads_of(linear)[0], logits)
        found = bound.finish(value.of_operand(logits_at(head, bound.label, logits.scaling, reader.dtype)))
        result = reshape(cast(found, known.dtype), known.shape)
        result = detached(result) if known.is_detached else ltorch.contiguous(result)
    flow.replace(position, in_place_of(bsym, traced, [(result, bsym.output)]))


def _losses_kept_from(logits: TensorProxy, flow: Knowledge) -> Iterator[tuple[Site, str]]:
    """Yields each loss that reads these logits whole, with the reason."""
    for loss in flow.operations():
        for operand in tensor_inputs(loss)[:2] if is_operator(loss.sym) else ():
            if (way := refusals.way_from_layer(operand, flow)) and way[0].tensor.name == logits.name:
                yield site_of(loss), refusals.of_way(way, loss, flow)
