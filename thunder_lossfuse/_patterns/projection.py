"""Merges the linear layer that makes the logits into the loss, or says why not."""

from collections.abc import Iterator

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_lossfuse._backends.choice import why_no_chunks
from thunder_lossfuse._backends.primitives import is_empty, torch_dtype
from thunder_lossfuse._environment import earlier_executors, is_from_another_graph, requested_budget
from thunder_lossfuse._patterns.absorb import Absorber, names_of
from thunder_lossfuse._patterns.dataflow import Dataflow, tensor_inputs, tensor_outputs
from thunder_lossfuse._patterns.heads import Head, as_head, is_one_value_a_class, with_added_bias
from thunder_lossfuse._patterns.steps import VIEWS, Kind, Step, is_detached, step_before
from thunder_lossfuse._rules.options import ProjectionOptions
from thunder_lossfuse._rules.projection import linear_cross_entropy

_RETURNED = "the logits are returned. Return only the loss; for a Hugging Face model, use loss_only"
_OVERWRITTEN = "the logits are changed in place. Use operations that return a new tensor"
_DETACHED = "the logits are detached, or made under no_grad. Compute the loss under the same no_grad"
_ADDED = "another tensor, such as an adapter's output, is added to the logits. Merge it into the weight or the bias"
_CLASSES_MIXED = "a view mixes the classes with another dimension. Keep the layer's outputs as the classes"
_OUTSIDE = "the logits are made outside this graph. To fuse a linear layer, compile it too and avoid a graph break"
_OBSTACLES = {
    Kind.RESHAPE: _CLASSES_MIXED,
    Kind.SLICE: "a slice cuts the classes, or has a step or a symbolic bound. Slice the weight or the hidden states",
    Kind.SCALE: "the logits' scale is no ordinary constant. Scale the hidden states",
}
_SEARCH_DEPTH = 8  # operations before an obstacle, to tell whether a linear layer is there at all


class _RefusalError(Exception):
    """The reason, and what the user can do."""


class ProjectionAbsorber(Absorber):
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
            if _follows_a_head(logits, self._flow, _SEARCH_DEPTH):
                self._site.notes.append(f"linear stays separate: {refusal}")
            elif is_from_another_graph(self.operands[0].name):
                self._site.notes.append(_OUTSIDE)

    def _merge_head(self) -> None:
        flow, crossed = self._flow, []
        while True:
            logits = self.operands[0]
            self._require_private(logits)
            if head := as_head(flow.producer(logits)) or with_added_bias(flow.producer(logits), flow):
                break
            for step in _steps_before(logits, flow):
                if step.kind is not Kind.DOWNCAST and not self._cross(step, 0, exclusive=True):
                    raise _RefusalError(_OBSTACLES.get(step.kind) or _obstacle(step.bsym))
                self.operands[0] = step.source
                crossed.append(step)
        self._require_private(head.product.output)
        self._require_plain(head, logits)
        if self.options.dim != logits.ndim - 1:
            raise _RefusalError(_CLASSES_MIXED)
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
        if flow.producer(logits) is None or flow.is_overwritten_after(logits, -1):
            raise _RefusalError(_OVERWRITTEN)
        if not flow.has_one_reader(logits):
            readers = [reader.sym for reader in _readers_through_views(logits, flow) if reader is not self._loss]
            others = ", ".join(dict.fromkeys(each.name.removeprefix("lossfuse_") for each in readers))
            used = f"the logits have more than one reader ({others}). Let only the loss read them"
            raise _RefusalError(_RETURNED if prims.python_return in readers else used)
        if is_detached(logits) and not is_detached(self._loss.output):
            raise _RefusalError(_DETACHED)

    def _require_plain(self, head: Head, logits: TensorProxy) -> None:
        flow, product = self._flow, head.product.output
        if reason := why_no_chunks(logits.device):
            raise _RefusalError(reason)
        if any(flow.is_overwritten_after(tensor, flow.position(product)) for tensor in head.tensors):
            raise _RefusalError("its input, weight or bias is changed in place afterwards. Change a copy")
        if any(type(tensor) is not TensorProxy or tensor.device != logits.device for tensor in head.tensors):
            raise _RefusalError("an operand is a tensor subclass, or on another device")
        if not dtypes.is_float_dtype(product.dtype) or product.dtype.bytes < 2 or is_empty(head.weight.shape):
            raise _RefusalError("its weight is empty, or not of fp16, bf16, fp32 or fp64")
        if head.bias is not None and not is_one_value_a_class(head.bias, product):
            raise _RefusalError(_ADDED)
        if any(torch_dtype(each) is not torch_dtype(product) for each in (logits, head.bias) if each is not None):
            raise _RefusalError("a bias of another dtype is added to its result. Give the bias to the layer")
        if claimant := next((each for each in earlier_executors() if each.can_execute(head.product)), None):
            raise _RefusalError(f"the executor '{claimant.name}' comes earlier in the list and takes it")


def _steps_before(logits: TensorProxy, flow: Dataflow) -> list[Step]:
    """Of the operation that made the logits, last first."""
    if step := step_before(logits, flow):
        return [step]
    producer = flow.producer(logits)
    assert producer is not None
    work = [inner for inner in producer.subsymbols if tensor_outputs(inner)]
    if producer.sym is ltorch.getitem and [inner.sym for inner in work] == [prims.slice_prim, prims.squeeze]:
        source, (sliced, squeezed) = producer.args[0], work
        return [Step(Kind.RESHAPE, sliced.output, logits, squeezed), Step(Kind.SLICE, source, sliced.output, sliced)]
    is_added = producer.sym is ltorch.add and len(tensor_inputs(producer)) == 2
    raise _RefusalError(_ADDED if is_added else _obstacle(producer))


def _obstacle(bsym: BoundSymbol) -> str:
    name = bsym.sym.name.removeprefix("lossfuse_")
    return f"{name} stands between it and the loss. Move that to the hidden states, the weight or the labels"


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


def _readers_through_views(tensor: TensorProxy, flow: Dataflow) -> Iterator[BoundSymbol]:
    for reader in flow.readers(tensor):
        step = next((step_before(output, flow) for output in tensor_outputs(reader)), None)
        if step and step.kind in (*VIEWS, Kind.UPCAST, Kind.DOWNCAST):
            yield from _readers_through_views(step.result, flow)
        else:
            yield reader


def _follows_a_head(tensor: TensorProxy, flow: Dataflow, depth: int) -> bool:
    producer = flow.producer(tensor)
    if producer is None or not depth:
        return False
    inputs = tensor_inputs(producer)[:2]
    return as_head(producer) is not None or any(_follows_a_head(each, flow, depth - 1) for each in inputs)
