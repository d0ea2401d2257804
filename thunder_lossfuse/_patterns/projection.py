"""Merges the linear layer that makes the logits into a cross-entropy, or says why not."""

import torch
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_lossfuse._core.options import ProjectionOptions
from thunder_lossfuse._core.tensors import torch_dtype
from thunder_lossfuse._environment import requested_budget
from thunder_lossfuse._patterns import refusals
from thunder_lossfuse._patterns.absorb import Absorber, names_of
from thunder_lossfuse._patterns.dataflow import Dataflow
from thunder_lossfuse._patterns.edits import grad_enabled, in_place_of
from thunder_lossfuse._patterns.heads import as_head, with_added_bias
from thunder_lossfuse._patterns.steps import Kind, Step, is_detached, steps_before
from thunder_lossfuse._rules.cross_entropy import cross_entropy
from thunder_lossfuse._rules.projection import linear_cross_entropy


def with_heads_merged(trace: TraceCtx) -> list[BoundSymbol] | None:
    """None if no layer is merged."""
    flow, changed = Dataflow(trace.bound_symbols), False
    for position, bsym in enumerate(trace.bound_symbols):
        if bsym.sym is not cross_entropy:
            continue
        with tracectx(scratch := from_trace(trace)), grad_enabled():
            absorber = _ProjectionAbsorber(bsym, flow)
            absorber.absorb()
            if absorber.changed:
                changed, renamed = True, {variableify(absorber.trace()): bsym.output}
                flow.replace(position, in_place_of(bsym, scratch.bound_symbols, renamed))
    return flow.operations() if changed else None


class _RefusalError(Exception):
    """The reason, and what the user can do."""


class _ProjectionAbsorber(Absorber):
    """Continues where an `Absorber` stopped. Here ignored rows cost nothing, and no tensor may have another reader."""

    _least_kept = 0.0
    # In a reshape. Should a later call's reshape mix the classes, the labels' new shape fails to fit.
    _takes_symbolic_sizes = True

    def absorb(self) -> None:
        """Changes nothing unless it reaches the linear layer."""
        logits = self.operands[0]
        try:
            self._merge_head()
        except _RefusalError as refusal:
            notes = refusals.notes(str(refusal), logits, self._flow)
            self._site.notes += notes or refusals.notes(str(refusal), self.operands[0], self._flow)

    def _merge_head(self) -> None:
        flow, crossed = self._flow, []
        while True:
            logits = self.operands[0]
            self._require_private(logits)
            if head := as_head(flow.producer(logits)) or with_added_bias(flow.producer(logits), flow):
                break
            if not (steps := steps_before(logits, flow)):
                raise _RefusalError(refusals.of_operation(flow.producer(logits)))
            for step in steps:
                if step.kind is not Kind.DOWNCAST and not self._cross(step, 0, exclusive=True):
                    raise _RefusalError(refusals.of_step(step))
                self.operands[0] = step.source
                crossed.append(step)
        self._require_private(head.product.output)
        if reason := refusals.of_head(head, logits, flow):
            raise _RefusalError(reason)
        if self.options.dim != logits.ndim - 1:
            raise _RefusalError(refusals.CLASSES_MIXED)
        dtype = torch_dtype(logits)
        self.options = ProjectionOptions(
            **vars(self.options),
            operand_dtype=dtype,
            rounding=_rounding(crossed, dtype),
            memory_budget=self._site.memory_budget or requested_budget(),
        )
        self.operator, self.changed = linear_cross_entropy, True
        self.operands[:1] = head.trace_operands(flow)
        self._site.fused[:0] = ["linear", *names_of(crossed[::-1])]

    def _require_private(self, logits: TensorProxy) -> None:
        """Nothing but the way to the loss may see them."""
        flow = self._flow
        if flow.producer(logits) is None:
            raise _RefusalError(refusals.GIVEN)
        if not flow.has_one_reader(logits):
            raise _RefusalError(refusals.of_readers(logits, flow, [self._loss]))
        if is_detached(logits) and not is_detached(self._loss.output):
            raise _RefusalError(refusals.DETACHED)


def _rounding(crossed: list[Step], dtype: torch.dtype) -> torch.dtype | None:
    """A cast that loses bits of the layer's own result is kept. `crossed` runs from the loss to the layer."""
    rounding = None
    for step in crossed:
        result = torch_dtype(step.result)
        narrows = step.kind is Kind.DOWNCAST and torch.promote_types(result, dtype) is not result
        if rounding and (step.kind in (Kind.SCALE, Kind.TANH) or (narrows and result is not rounding)):
            raise _RefusalError("the logits are cast down after a scale or another such cast. Cast once, first")
        rounding = result if narrows else rounding
    return rounding
